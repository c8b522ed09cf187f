"""A float64 logarithm that a CPU vectorises, because XLA's own is a scalar call on older JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@jax.custom_jvp
def vector_log(x: Array) -> Array:
    """log(x) from the exponent bits and a series."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.int64)
    exponent = jnp.minimum((bits - np.float64(0.5**0.5).view(np.int64)) >> 52, 1022)
    # A product, not a mask of the bits: JAX differentiates this code itself when a loop has dropped the rule below.
    mantissa = x * lax.bitcast_convert_type((1023 - exponent) << 52, np.float64)  # in [0.707, 1.414)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = jnp.full_like(x, 2 / 21)
    for odd in range(19, 0, -2):
        series = series * (ratio * ratio) + 2 / odd
    regular = exponent.astype(np.float64) * np.log(2) + ratio * series
    # Dividing by 1 last marks the result as costly, so that XLA stores it instead of repeating it in each consumer.
    special = jnp.where(x == 0, -1.0, jnp.where(x > 0, 1.0, 0.0))
    usual = (x > 0) & (x < np.inf)
    return jnp.where(usual, regular, special) / jnp.where(usual, 1.0, 0.0)


vector_log.defjvps(lambda tangent, _, x: tangent / x)
