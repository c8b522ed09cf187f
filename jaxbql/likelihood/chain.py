"""Residuals that form a Markov chain, as under the default `Serial`, at a cost in proportion to the records.

A quantified record depends on the quantified one before it. Given all of those, a censored record depends on the
record before it and the next quantified one.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbql.likelihood.sequential import Limits, Restricted, shifted_draw
from jaxbql.modeling.correlations import Pattern, decayed
from jaxbql.modeling.tails import StandardNormal
from jaxbql.quadrature.integrand import Uniforms
from jaxbql.runtime.staging import AnyArray


def arrange(series: np.ndarray, place: np.ndarray, censored: np.ndarray) -> dict[str, np.ndarray]:
    """Each record's neighbours, from arrays (subjects, records). `series` is -1 where a record is not scored.

    "earlier" and "since" are by record; the rest are by censored record. Distances are infinite where there is none.
    """
    order = np.lexsort((place, series))
    series, place, censored = (np.take_along_axis(array, order, 1) for array in (series, place, censored))
    here, last = np.broadcast_to(np.arange(order.shape[1]), order.shape), order.shape[1] - 1
    quantified = (series >= 0) & ~censored

    def neighbour(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which record lies at this place in the order, and how far away."""
        inside = np.clip(index, 0, last)
        real = (index == inside) & (np.take_along_axis(series, inside, 1) == series) & (series >= 0)
        distance = np.abs(np.take_along_axis(place, inside, 1) - place)
        return np.take_along_axis(order, inside, 1), np.where(real, distance, np.inf)

    latest = np.maximum.accumulate(np.where(quantified, here, -1), axis=1)
    earlier, since = neighbour(np.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1))
    by_record = {"earlier": earlier, "since": np.where(quantified, since, np.inf), "quantified": quantified}
    arrays = {name: np.take_along_axis(array, np.argsort(order), 1) for name, array in by_record.items()}

    previous, before = neighbour(here - 1)
    backward = np.where(quantified, here, last + 1)[:, ::-1]
    following, after = neighbour(np.minimum.accumulate(backward, axis=1)[:, ::-1])
    linked = censored & np.roll(censored, 1, 1) & np.isfinite(before)
    by_slot = dict(record=order, previous=previous, following=following, censored=censored, linked=linked)
    by_slot |= dict(drawn=np.roll(linked, -1, 1), before=before, after=after)
    slots = np.argsort(~censored, axis=1, kind="stable")[:, : censored.sum(1).max()]
    arrays |= {name: np.take_along_axis(array, slots, 1) for name, array in by_slot.items()}
    return arrays | {name: np.where(arrays["censored"], arrays[name], np.inf) for name in ("before", "after")}


def prepare(pattern: Pattern, values: Array, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """A chain needs no factor."""
    return {}


def log_likelihood(values: Array, limits: Limits, arrays: Mapping[str, Array], uniforms: Uniforms | None) -> Array:
    """Of one subject's standardised residuals. A quantified one is its `limits.near`."""
    z, phi = limits.near, values[0]
    earlier, previous, following, record = (
        arrays[name].astype(int) for name in ("earlier", "previous", "following", "record")
    )
    carried = decayed(phi, arrays["since"])
    rest = 1 - carried**2
    densities = StandardNormal().log_pdf((z - carried * z[earlier]) / jnp.sqrt(rest)) - jnp.log(rest) / 2
    log_density = jnp.where(arrays["quantified"], densities, 0.0).sum()
    if not len(record):
        return log_density

    before, after, linked = decayed(phi, arrays["before"]), decayed(phi, arrays["after"]), arrays["linked"] > 0
    free = (1 - after**2) / (1 - (before * after) ** 2)
    known = jnp.where(linked, 0.0, before * free) * z[previous]
    known += after * (1 - before**2 * free) * z[following]
    own = jax.tree.map(lambda array: array[record], limits).only(arrays["censored"] > 0)
    slope, variance = jnp.where(linked, before * free, 0.0), (1 - before**2) * free
    return log_density + _log_chance(own, known, slope, variance, uniforms)


def _log_chance(limits: Limits, known: Array, slope: Array, variance: Array, uniforms: Uniforms | None) -> Array:
    """Of variates within their limits, where each is N(known + slope x the one before, variance)."""

    def carry_moments(last: tuple[Array, Array], item: tuple) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        limits, known, slope, variance = item
        mean, sd = known + slope * last[0], jnp.sqrt(variance + slope**2 * last[1])
        restricted = Restricted(limits, mean, sd)
        move, kept = restricted.moments()
        return (mean + sd * move, sd**2 * kept), (restricted.log_chance, move / sd, kept)

    def pull_back(later: Array, item: tuple) -> tuple[Array, Array]:
        slope, pull, kept = item
        return slope * (pull + kept * later), later

    def draw(last: Array, item: tuple) -> tuple[Array, Array]:
        limits, known, slope, sd, pull, uniform = item
        log_weight, e = shifted_draw(limits, known + slope * last, sd, sd * pull, uniform)
        return known + slope * last + sd * e, log_weight

    def by_drawing(uniform: AnyArray) -> Array:
        later = lax.scan(pull_back, zero, (slope, pulls, kept), reverse=True)[1]
        return lax.scan(draw, zero, (limits, known, slope, jnp.sqrt(variance), later, uniform))[1].sum()

    zero = jnp.zeros(())
    log_chances, pulls, kept = lax.scan(carry_moments, (zero, zero), (limits, known, slope, variance))[1]
    if uniforms is None:
        return log_chances.sum()
    return lax.cond(uniforms.present, by_drawing, lambda _: log_chances.sum(), uniforms.values)


def correlate(pattern: Pattern, values: np.ndarray, place: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Independent z (draws, series, records) made into series with these `values` (k, series) and ascending places."""
    z, carried = z.copy(), decayed(values[0, :, None], np.diff(place))
    for j, weight in enumerate(carried.T, 1):
        z[..., j] = weight * z[..., j - 1] + np.sqrt(1 - weight**2) * z[..., j]
    return z
