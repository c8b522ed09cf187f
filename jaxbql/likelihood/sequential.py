"""The joint probability of correlated censored records, taken one record at a time.

Given those before it, each record's variate is normal, and is restricted to the record's interval. Two ways lead on:

- Carry its mean and variance, as if it stayed normal. That is smooth, and exact unless two censored records are
  linked. It stands in where there are no uniforms: for modes, Laplace's approximation and grids.
- Draw it, from a uniform that is a further dimension of the lattice (Genz, 1992). The product of the probabilities
  is then unbiased. Each draw is shifted toward where the later records want it (Botev, 2017), by a pull that the
  first way gives. Without that, the variance would grow quickly with the length of a run.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbql.modeling.scaled import in_lower_tail
from jaxbql.modeling.tails import StandardNormal, normal_quantile
from jaxbql.modeling.terms import log_share_above
from jaxbql.runtime.staging import AnyArray

_NORMAL = StandardNormal()
_NO_LIMIT = 1e6  # in SDs


class Limits(NamedTuple):
    """Intervals of standardised residuals: below `near` where `side` is 1, above it where -1."""

    near: Array
    side: Array
    far: AnyArray  # this and `closed` are None if no record has a second limit
    closed: AnyArray

    def only(self, binding: Array) -> "Limits":
        """With every interval but the `binding` ones opened to the whole line."""
        closed = None if self.closed is None else self.closed & binding
        return self._replace(near=jnp.where(binding, self.near, self.side * _NO_LIMIT), closed=closed)


class Restricted:
    """A variate N(mean, sd^2) within its limits. Results are for e = (variate - mean) / sd."""

    def __init__(self, limits: Limits, mean: Array, sd: Array) -> None:
        self._closed, self._side = limits.closed, limits.side
        self._upper, self._sign = (limits.near - mean) * (limits.side / sd), limits.side
        if limits.far is None:
            self.log_chance = _NORMAL.log_cdf(self._upper)
            return
        lower = (limits.far - mean) * (limits.side / sd)
        self._lower, self._upper, mirrored = in_lower_tail(lower, self._upper, limits.closed)
        self._sign = jnp.where(mirrored, -limits.side, limits.side)
        self._log_less, whole = _NORMAL.log_cdf(self._lower), _NORMAL.log_cdf(self._upper)
        self.log_chance = whole + log_share_above(self._log_less, whole, limits.closed)

    def moments(self) -> tuple[Array, Array]:
        """Mean and variance."""
        at_upper = jnp.exp(_NORMAL.log_pdf(self._upper) - self.log_chance)
        mean, square = -at_upper, 1 - self._upper * at_upper
        if self._closed is not None:
            at_lower = jnp.exp(jnp.where(self._closed, _NORMAL.log_pdf(self._lower) - self.log_chance, -jnp.inf))
            mean, square = mean + at_lower, square + self._lower * at_lower
        return self._sign * mean, jnp.clip(square - mean**2, 0.0, 1.0)

    def draw(self, uniform: Array) -> Array:
        if self._closed is None:
            return self._sign * normal_quantile(self.log_chance + jnp.log(uniform))
        log_part = self.log_chance + jnp.log(jnp.where(self._sign == self._side, uniform, 1 - uniform))
        log_cdf = jnp.where(self._closed, jnp.logaddexp(self._log_less, log_part), log_part)
        return self._sign * normal_quantile(jnp.minimum(log_cdf, -1e-17))


def shifted_draw(limits: Limits, mean: Array, sd: Array, shift: Array, uniform: Array) -> tuple[Array, Array]:
    """A log weight whose exponential averages to the interval's probability, and e, drawn about `shift`."""
    restricted = Restricted(limits, mean + sd * shift, sd)
    drawn = restricted.draw(uniform)
    return restricted.log_chance - shift * (shift / 2 + drawn), shift + drawn
