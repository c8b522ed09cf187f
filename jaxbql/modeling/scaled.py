"""The family of `Normal`, `LogNormal` and `StudentT`: exact log densities and log CDFs, chosen by masks.

A mask does not stop a NaN gradient, so every input is made safe before it is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbql.modeling.tails import StandardNormal, StandardT
from jaxbql.modeling.terms import CENSORED, SKIP, Terms, log_share_above
from jaxbql.runtime.staging import AnyArray

NO_VARIANCE = 1e-80  # below this, third derivatives overflow


class Standardised(NamedTuple):
    """`Terms` on the scale of the standard variate, one value a record."""

    near: Array
    far: AnyArray  # None if no record has one
    floor: AnyArray  # the same
    log_scale: Array  # a value's log density is the variate's, less this
    certain: Array  # whether the law has no spread, as before any drug has arrived under proportional or log error
    if_certain: Array  # the log term then: 0, or -inf


@dataclass(frozen=True)
class Scaled:
    """A value, or its logarithm, is the prediction's plus a scale times a standard variate.

    Its parts are the prediction and the squared scale.
    """

    standard: StandardNormal | StandardT
    logged: bool = False
    has_tails = has_mean = True
    discrete = False

    def summary(self, parts: Sequence[Array]) -> tuple[Array, Array]:
        return parts[0], parts[1]

    def standardised(self, parts: Sequence[Array], terms: Terms) -> Standardised:
        (prediction, variance), used = parts, terms.role != SKIP
        sharp = variance <= NO_VARIANCE
        certain = sharp | (prediction <= 0 if self.logged else prediction == -jnp.inf)
        variance = jnp.where(sharp | (~used if variance.ndim else False), 1.0, variance)
        precision = 1 / jnp.sqrt(variance)

        def transformed(value: Array, valid: Array) -> Array:
            value = jnp.where(valid, value, 1.0)
            return jnp.log(value) if self.logged else value

        def limit(value: AnyArray) -> AnyArray:
            return None if value is None else (transformed(value, used & jnp.isfinite(value)) - location) * precision

        location, near = transformed(prediction, used & ~certain), transformed(terms.near, used)
        inside = (terms.role == CENSORED) & (terms.side * (terms.near - prediction) >= 0)
        if terms.far is not None:
            inside &= terms.side * (prediction - terms.far) >= 0
        return Standardised(
            near=(near - location) * precision,
            far=limit(terms.far),
            floor=limit(terms.floor),
            log_scale=jnp.log(variance) / 2 + (near if self.logged else 0.0),
            certain=certain,
            if_certain=jnp.where(inside, 0.0, -jnp.inf),
        )

    def log_terms(self, parts: Sequence[Array], terms: Terms) -> Array:
        law, z = self.standard, self.standardised(parts, terms)
        used, censored, upper = terms.role != SKIP, terms.role == CENSORED, terms.side * z.near
        if terms.far is None:
            probability = law.log_cdf(upper)
        else:
            closed = censored & jnp.isfinite(terms.far)
            lower, upper, _ = in_lower_tail(terms.side * z.far, upper, closed)
            whole = law.log_cdf(upper)
            probability = whole + log_share_above(law.log_cdf(lower), whole, closed)
        result = jnp.where(censored, probability, law.log_pdf(z.near) - z.log_scale)
        if terms.floor is not None:
            result -= jnp.where(jnp.isfinite(terms.floor), law.log_cdf(-z.floor), 0.0)
        return jnp.where(used, jnp.where(z.certain, z.if_certain, result), 0.0)

    def variates(self, generator: np.random.Generator, least: np.ndarray) -> np.ndarray:
        """Standard variates, each conditioned on lying above its entry of `least` where that is finite."""
        z = self.standard.sample(generator, least.shape)
        if (under := (z < least) & np.isfinite(least)).any():
            z[under] = self.standard.sample_above(generator, least[under])
        return z

    def value(self, z: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.maximum(prediction, 0) * np.exp(scale * z) if self.logged else prediction + scale * z

    def residual(self, value: np.ndarray | float, prediction: np.ndarray, scale: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return (np.log(value / prediction) if self.logged else value - prediction) / scale


def in_lower_tail(lower: Array, upper: Array, closed: Array) -> tuple[Array, Array, Array]:
    """A symmetric law's intervals, mirrored where that keeps the digits of their probability; and which were."""
    mirrored = closed & (lower + upper > 0)
    return jnp.where(mirrored, -upper, lower), jnp.where(mirrored, -lower, upper), mirrored
