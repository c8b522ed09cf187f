"""A hold on XLA's fusion of cheap operations, which can repeat them many times over."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxbql.runtime.devices import on_cpu
from jaxbql.runtime.staging import Tree

Store = Callable[[Tree], Tree]


def storing(size: Array) -> Store:
    """A function that returns its array or number, in a way that makes XLA store an array and its derivatives.

    XLA stores a quotient. Any cheaper result it would compute again, with all earlier stages, wherever it is used.
    `size` is any traced scalar that is not negative, so that the compiler cannot tell that the divisor is 1.
    """
    one = jnp.where(size >= 0, 1.0, jnp.nan)
    return lambda value: value / one if isinstance(value, Array) else value


def apart(function: Callable[[Array], Array], value: Array) -> Array:
    """`function(value)` in a loop of its own. On a CPU, a loop that grows too long is no longer vectorised."""
    return lax.optimization_barrier(function(lax.optimization_barrier(value))) if on_cpu() else function(value)
