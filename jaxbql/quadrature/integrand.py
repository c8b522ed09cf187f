"""The function to integrate, evaluated with its gradient at many points at once."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbql.quadrature.lattice import Dimensions
from jaxbql.runtime.lanes import map_last
from jaxbql.runtime.staging import AnyArray, Tree, namespace


class Traits(NamedTuple):
    """What is known of an integrand before it is evaluated."""

    root: tuple[tuple[int, ...], ...]  # (d, d): where in x each entry of L lies, for effects eta = L u; -1 for a zero
    sharp: tuple[bool, ...]  # (d,): whether the integrand may jump along this effect
    families: tuple[int, ...]  # (d,): equal for the draws of one effect on several occasions
    kinked: bool  # whether its gradient may jump, along an effect or a parameter
    noisy: bool  # whether it comes from an iterative solver, whose error is far above rounding
    uniforms: int = 0  # further dimensions that it takes from a lattice

    @property
    def d(self) -> int:
        return len(self.root)

    @property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.d, self.uniforms)

    def root_at(self, x: AnyArray) -> AnyArray:
        """L (d, d, n) at x (p, n)."""
        return namespace(x).pad(x, ((0, 1), (0, 0)))[np.array(self.root)]


class Uniforms(NamedTuple):
    """A node's further coordinates, over which the integrand is averaged too. Without them it may only approximate."""

    values: AnyArray  # (k,), between 0 and 1
    present: AnyArray  # False for a node of a grid


class Ready(NamedTuple):
    """What the integrand reads of each row, computed once for all of its nodes. Rows are on the last axis."""

    x: Array  # (q, n), condensed
    data: Tree
    lift: Callable[[Array], Array]  # from derivatives (m, q, n) by that x to those (m, p, n) by the whole


def pieces(x: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """The first axis of x cut into arrays of these shapes."""
    if not any(shapes):
        return list(x)
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [piece.reshape(shape + x.shape[1:]) for piece, shape in zip(jnp.split(x, ends[:-1]), shapes, strict=True)]


class Integrand:
    """The log of what is averaged over u ~ N(0, I), at parameters x. Each function is of one subject.

    Args:
        conditional: `(x, u, data, uniforms)` to a scalar. x is condensed and in pieces, and u is a list of scalars.
        typical: `(x, data)` to d scalars m, such that the integrand depends on x mostly through the individual
            parameters m + L u. Any smooth function is valid; a good one makes the derivatives less noisy.
        shapes: of those pieces, unless all are scalars.
        condense: `(x, data)` to the vector through which alone `conditional` depends on x.
        prepare: `(x, data)` to the data that `conditional` gets. No derivative passes through it.
    """

    def __init__(
        self,
        conditional: Callable[[list[Array], list[Array], Tree, Uniforms | None], Array],
        typical: Callable[[Array, Tree], Array],
        traits: Traits,
        shapes: Sequence[tuple[int, ...]] = (),
        condense: Callable[[Array, Tree], Array] | None = None,
        prepare: Callable[[Array, Tree], Tree] | None = None,
    ) -> None:
        self.traits, self._typical, self._shapes = traits, jax.jit(typical), shapes
        self._condense, self._prepare = condense, prepare
        self._value = jax.jit(conditional)
        self._value_and_grad = jax.jit(jax.value_and_grad(self._value, (1, 0)))

    def ready(self, x: Array, data: Tree) -> Ready:
        """At x (p, n)."""
        prepared = jax.vmap(self._prepare, -1, -1)(x, data) if self._prepare else data
        if self._condense is None:
            return Ready(x, prepared, lambda slopes: slopes)
        condense = jax.vmap(self._condense, -1, -1)
        condensed, pull = jax.vjp(lambda x: condense(x, data), x)
        return Ready(condensed, prepared, lambda slopes: jax.vmap(pull)(slopes)[0])

    def values(self, x: Array, u: Array, data: Tree, uniforms: Uniforms | None) -> Array:
        """Values (n,) at u (d, n), for one subject's x (q,) and data from `ready`."""
        return self._at_nodes(self._value, x, u, data, uniforms)

    def slopes(self, x: Array, u: Array, data: Tree, uniforms: Uniforms | None = None) -> tuple[Array, Array]:
        """Values (n,) and gradients (d + q, n), by u and then x, at u (d, n).

        x is (q,) with one subject's data, or (q, n) with data that has the same last axis.
        """
        value, (by_u, by_x) = self._at_nodes(self._value_and_grad, x, u, data, uniforms)
        slopes = jnp.concatenate([slope.reshape(-1, len(value)) for slope in by_u + by_x])
        return value, jnp.where(jnp.isfinite(value), slopes, 0.0)

    def _at_nodes(
        self, function: Callable[..., Tree], x: Array, u: Array, data: Tree, uniforms: Uniforms | None
    ) -> Tree:
        def one(x: list[Array], u: list[Array], data: Tree, values: AnyArray, present: AnyArray) -> Tree:
            return function(x, u, data, None if values is None else Uniforms(values, present))

        mapped = x.ndim > 1, True, x.ndim > 1, True, False
        return map_last(one, pieces(x, self._shapes), list(u), data, *(uniforms or (None, None)), mapped=mapped)

    def typical(self, x: Array, data: Tree) -> Array:
        """m (d, n) at x (p, n)."""
        return jax.vmap(self._typical, -1, -1)(x, data)

    def typical_slopes(self, x: Array, data: Tree) -> Array:
        """The derivative of m by x, (d, p, n)."""
        return jax.vmap(jax.jacrev(self._typical), -1, -1)(x, data)
