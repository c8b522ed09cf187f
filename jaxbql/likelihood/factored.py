"""Residuals with any correlation matrix, as under `Joint` or a `Serial` with `power` or `share`.

Each series' matrix is factored once for a subject, quantified records first. That gives the density of those, and
the normal distribution of the censored ones given them.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbql.likelihood.sequential import Limits, Restricted, shifted_draw
from jaxbql.modeling.correlations import Pattern
from jaxbql.modeling.tails import StandardNormal
from jaxbql.quadrature.integrand import Uniforms
from jaxbql.quadrature.matrices import whiten
from jaxbql.runtime.staging import AnyArray, namespace

MOST_RECORDS, MOST_CENSORED = 500, 100  # in one series: the cost grows as their cubes


def arrange(series: np.ndarray, place: np.ndarray, censored: np.ndarray) -> dict[str, np.ndarray]:
    """Arrays (subjects, series, slots), from arrays (subjects, records). `series` is -1 where a record is not scored.

    "record", "place" and "real" have slots for the quantified records and then the censored, "drawn" for those alone.
    """
    subject, record = np.nonzero(series >= 0)
    order = np.lexsort((place[subject, record], censored[subject, record], series[subject, record], subject))
    subject, record = subject[order], record[order]
    kind = censored[subject, record]
    number = np.unique(subject * (series.max() + 1) + series[subject, record], return_inverse=True)[1]
    within = number - number[np.searchsorted(subject, subject)]
    rank = np.arange(len(record)) - np.searchsorted(2 * number + kind, 2 * number + kind)
    head, tail = rank[~kind].max(initial=0) + 1, rank[kind].max(initial=-1) + 1
    arrays = np.zeros((3, len(series), within.max(initial=0) + 1, head + tail))
    arrays[:, subject, within, rank + head * kind] = record, place[subject, record], np.ones(len(record))
    drawn = np.pad(arrays[2], ((0, 0), (0, 0), (0, 1)))[..., head + 1 :]
    return {"record": arrays[0], "place": arrays[1], "real": arrays[2], "drawn": drawn}


def matrix(pattern: Pattern, values: AnyArray, place: AnyArray) -> AnyArray:
    """The correlations (..., n, n) of records at these places (..., n), in NumPy or JAX."""
    between = pattern.between(values, place[..., :, None], place[..., None, :])
    return namespace(between).where(np.eye(place.shape[-1]), 1.0, between)


def prepare(pattern: Pattern, values: Array, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """What follows from the factors, and its derivatives by `values`, so that no node differentiates a factor."""
    real, head = arrays["real"] > 0, arrays["real"].shape[1] - arrays["drawn"].shape[1]

    def correlations(values: Array) -> Array:
        both = real[:, :, None] & real[:, None]
        return jnp.where(both, matrix(pattern, values, arrays["place"]), np.eye(len(real.T)))

    def results(root: Array, inverse: Array) -> dict[str, Array]:
        first = inverse[:, :head, :head]
        return {
            "weights": jnp.concatenate([first, root[:, head:, :head] @ first], axis=1),
            "root": root[:, head:, head:],
            "log_size": -jnp.log(jnp.diagonal(first, axis1=1, axis2=2)).sum(),
        }

    def slopes(step: Array) -> dict[str, Array]:
        """For M = L L', dL = L H, where H is the lower half of L^-1 dM L^-T."""
        change = inverse @ jax.jvp(correlations, (values,), (step,))[1] @ inverse.mT
        half = change * (np.tri(len(real.T)) - np.eye(len(real.T)) / 2)
        return jax.jvp(results, (root, inverse), (root @ half, -half @ inverse))[1]

    # Not by LAPACK: JAX spreads a batch of its calls over the threads that run our kernels, and can deadlock.
    upper, pivots = whiten(correlations(values).T)
    inverse = jnp.where((pivots > 0).all(), upper.T, jnp.nan)
    root = jnp.tril(correlations(values) @ inverse.mT)
    each = jax.vmap(slopes)(jnp.eye(len(values)))
    return results(root, inverse) | {f"{name} slopes": slope for name, slope in each.items()}


def log_likelihood(values: Array, limits: Limits, arrays: Mapping[str, Array], uniforms: Uniforms | None) -> Array:
    """Of one subject's standardised residuals. A quantified one is its `limits.near`."""
    change = values - lax.stop_gradient(values)  # zero, with the derivative of `values`

    def moving(value: Array, slopes: Array) -> Array:
        return value + sum(step * slope for step, slope in zip(change, slopes, strict=True))

    record, real, head = arrays["record"].astype(int), arrays["real"] > 0, arrays["weights"].shape[-1]
    z = jnp.where(real[:, :head], limits.near[record[:, :head]], 0.0)
    weighted = moving(
        jnp.einsum("sij,sj->si", arrays["weights"], z),
        jnp.einsum("vsij,sj->vsi", arrays["weights slopes"], lax.stop_gradient(z)),
    )
    log_density = jnp.where(real[:, :head], StandardNormal().log_pdf(weighted[:, :head]), 0.0).sum()
    log_density -= moving(arrays["log_size"], arrays["log_size slopes"])
    if record.shape[1] == head:
        return log_density
    own = jax.tree.map(lambda array: array[record[:, head:]], limits).only(real[:, head:])
    root, each = moving(arrays["root"], arrays["root slopes"]), (0, 0, 0, uniforms and Uniforms(0, None))
    return log_density + jax.vmap(_log_chance, each)(own, weighted[:, head:], root, uniforms).sum()


def _log_chance(limits: Limits, means: Array, root: Array, uniforms: Uniforms | None) -> Array:
    """Of variates N(means, root root') within their limits."""
    units = np.eye(len(means))

    def carry_moments(state: tuple[Array, Array], item: tuple) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        (means, covariance), (limits, unit) = state, item
        column = (covariance * unit[:, None]).sum(0)
        sd = jnp.sqrt((column * unit).sum())
        restricted, gain = Restricted(limits, (means * unit).sum(), sd), column / sd
        move, kept = restricted.moments()
        state = means + gain * move, covariance - (1 - kept) * gain[:, None] * gain
        return state, (restricted.log_chance, move / sd, (1 - kept) / sd * gain)

    def pull_back(later: Array, item: tuple) -> tuple[Array, None]:
        unit, pull, relief = item
        return later + unit * (pull - (relief * later).sum()), None

    def draw(later: Array, means: Array, item: tuple) -> tuple[Array, Array]:
        limits, unit, column, uniform = item
        shift = (column * (1 - unit) * later).sum()
        log_weight, e = shifted_draw(limits, (means * unit).sum(), (column * unit).sum(), shift, uniform)
        return means + column * e, log_weight

    def by_drawing(uniform: AnyArray) -> Array:
        later = lax.scan(pull_back, jnp.zeros_like(means), (units, pulls, reliefs), reverse=True)[0]
        return lax.scan(partial(draw, later), means, (limits, units, root.T, uniform))[1].sum()

    log_chances, pulls, reliefs = lax.scan(carry_moments, (means, root @ root.T), (limits, units))[1]
    if uniforms is None:
        return log_chances.sum()
    return lax.cond(uniforms.present, by_drawing, lambda _: log_chances.sum(), uniforms.values)


def correlate(pattern: Pattern, values: np.ndarray, place: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Independent z (draws, series, records) made into series with these `values` (k, series) and ascending places."""
    roots = (np.linalg.cholesky(matrix(pattern, *each)) for each in zip(values.T, place, strict=True))
    return np.stack([own @ root.T for own, root in zip(z.swapaxes(0, 1), roots, strict=True)], axis=1)
