"""A posterior as weighted nodes, for summaries that are no sums: quantiles and draws.

Two shifts of a lattice lie on each mode. Together they give a summary, and the gap between them gives its error.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbql.quadrature import lattice, modes
from jaxbql.quadrature.integrand import Integrand, Uniforms
from jaxbql.quadrature.placement import NEXT_SEED
from jaxbql.quadrature.running import TILE, Tile
from jaxbql.quadrature.sites import Placement
from jaxbql.runtime.staging import Tree

_WIDEST = 1.0  # of a lattice, in three dimensions or more: uneven weights cost a quantile more than they do an integral
_LEAST_EFFECTIVE = 5.0  # nodes for each dimension, by which a frame's own covariance counts beside a measured one
_MAY_FAIL = 6.0  # SDs of its frame, beyond which the integrand may be undefined at a node
_NEGLIGIBLE = np.log(1e-7)  # of the heaviest node's weight
_TIED = 1e-9  # relative
_NEARBY = np.linspace(-0.5, 0.5, 41)  # levels about a quantile's own, as normal quantiles


def _averaging(reach: float) -> np.ndarray:
    """Weights on `_NEARBY` that give the value at its middle of any cubic."""
    bell = np.maximum(1 - (_NEARBY / reach) ** 2, 0) ** 2
    second, fourth = bell @ _NEARBY**2, bell @ _NEARBY**4
    weights = bell * (1 - _NEARBY**2 * second / fourth)
    return weights / weights.sum()


_WIDE, _NARROW = _averaging(0.5), _averaging(0.3)


def log_weights(integrand: Integrand, x: Array, data: Tree, tile: Tile, rivals: Array, shared: Array) -> Array:
    """(d + 1, TILE): one tile's nodes and then their log weights, for one subject's x and data from `ready`."""
    points, d, uniforms = tile.points(), len(tile.centre), None
    if integrand.traits.uniforms:
        uniforms = Uniforms(lattice.uniforms(tile.lattice, tile.shift, tile.places, d), jnp.asarray(True))
    value = integrand.values(x, points.u, data, uniforms)
    value = jnp.where(jnp.isnan(value) & (points.z_squared > _MAY_FAIL**2 + 2 * d), -jnp.inf, value)
    log_share = lax.cond(shared, lambda: modes.share(rivals, points.u)[0], lambda: jnp.zeros(TILE))
    log_volume = jnp.log(jnp.abs(jnp.diagonal(tile.scale))).sum()
    return jnp.vstack([points.u, value + log_share + log_volume + points.log_weight - points.u_squared / 2])


class Sample(NamedTuple):
    """One subject's nodes."""

    u: np.ndarray  # (d, n)
    log_weight: np.ndarray  # NaN where the integrand failed
    first: np.ndarray  # whether a node is of the first shift

    def trimmed(self) -> "Sample":
        """Without the nodes that weigh nothing."""
        kept = np.flatnonzero(~(self.log_weight < self.log_weight.max() + _NEGLIGIBLE))
        return Sample(self.u.take(kept, axis=1), self.log_weight[kept], self.first[kept])


def samples(run: Callable[..., np.ndarray], placement: Placement, x: np.ndarray, points: int) -> list[Sample]:
    """For each subject, two shifts of `points` points on each of its frames in turn. `run` is that of an engine."""
    nodes, tiles = placement.nodes, points // TILE
    site, shift, number = np.indices((len(placement.owner), 2, tiles)).reshape(3, -1)
    rule = lattice.of_sizes(np.full(len(site), points), placement.dimensions)
    if placement.dimensions.effects > 2:
        rule = rule._replace(width=np.minimum(rule.width, _WIDEST))
    seed = nodes.seed[site] + (1 + shift) * NEXT_SEED
    tile = Tile(nodes.frame.centre[site], nodes.frame.scale[site], rule, seed, number)
    inputs = np.broadcast_to(x, (len(site), len(x))), tile, nodes.rivals[site], nodes.shared[site]
    results = run("nodes", placement.subjects[placement.owner[site]], site >= 0, inputs, (), np.full(len(site), TILE))
    found = []
    for own in np.split(results, 2 * tiles * placement.first[1:]):
        table = own.swapaxes(0, 1).reshape(own.shape[1], -1)
        found.append(Sample(table[:-1], table[-1], np.repeat(shift[: len(own)] == 0, TILE)))
    return found


Frames = dict[int, tuple[np.ndarray, np.ndarray]]  # a centre and a scale, by site


def better_frames(placement: Placement, place: int, sample: Sample) -> Frames:
    """For the subject at `place`, on what its whole `sample` saw, such as a long thin arm."""
    sites, frame = range(*np.searchsorted(placement.owner, [place, place + 1])), placement.nodes.frame
    by_site = zip(sites, np.split(sample.u, len(sites), axis=1), np.split(sample.log_weight, len(sites)), strict=True)
    found = {}
    for site, u, log_weight in by_site:
        if np.isfinite(log_weight.max()):
            weight = np.exp(log_weight - log_weight.max())
            weight /= weight.sum()
            mean, centre, scale = u @ weight, frame.centre[site], frame.scale[site]
            trust, offsets = 1 / (1 + _LEAST_EFFECTIVE * len(u) * (weight @ weight)), u - mean[:, None]
            covariance = (offsets * weight) @ offsets.T + (1 - trust) * scale @ scale.T
            found[site] = centre + trust * (mean - centre), np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    return found


def with_frames(placement: Placement, frames: Frames) -> Placement:
    frame = placement.nodes.frame
    centre, scale = frame.centre.copy(), frame.scale.copy()
    for site, own in frames.items():
        centre[site], scale[site] = own
    return placement.with_nodes(frame=frame._replace(centre=centre, scale=scale))


class Weights:
    """Summaries of values (k, nodes). Each comes with its error, in standard deviations of those values."""

    @np.errstate(invalid="ignore", divide="ignore")
    def __init__(self, log_weight: np.ndarray, first: np.ndarray) -> None:
        weight = np.exp(log_weight - log_weight.max())
        self.weight, share = weight / weight.sum(), weight[first].sum() / weight.sum()
        self._gap = self.weight * np.where(
            first, 0.5 / share, -0.5 / (1 - share)
        )  # half of one shift's less the other's

    @np.errstate(invalid="ignore", over="ignore")
    def moments(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the SD (k, 2), and their errors."""
        offsets = values - values[:, :1]  # so that a constant has an SD of exactly 0
        shift = np.einsum("kn,n->k", offsets, self.weight)
        offsets -= shift[:, None]
        squares = offsets**2
        sd = np.sqrt(np.einsum("kn,n->k", squares, self.weight))
        mean = values[:, 0] + shift
        unit = np.where(sd > _TIED * np.abs(mean), sd, np.inf)
        errors = (
            np.einsum("kn,n->k", offsets, self._gap) / unit,
            np.einsum("kn,n->k", squares, self._gap) / (2 * unit**2),
        )
        return np.column_stack([mean, sd]), np.column_stack(errors)

    @np.errstate(invalid="ignore", divide="ignore")
    def quantiles(self, values: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(k, levels), and their errors as for a normal distribution. They are NaN if any value or weight is.

        A lattice's error in a quantile changes sign many times between nearby levels. So where the quantiles are
        smooth in their level, as two widths of averaging show by agreeing, their local average is far more precise.
        """
        from scipy import special

        z = special.ndtri(levels)[:, None] + _NEARBY
        wanted, (found, gaps) = special.ndtr(z), np.full((2, len(values), *z.shape), np.nan)
        for k, own in enumerate(values):
            order = own.argsort()
            below, ordered = self.weight[order].cumsum(), own[order]
            if not np.isnan(ordered[-1]) and below[-1] > 0:
                found[k] = ordered[below.searchsorted(wanted * below[-1])]
                ends = ordered.searchsorted(found[k] * (1 + _TIED * np.sign(found[k])), side="right")
                gaps[k] = self._gap[order].cumsum()[ends - 1]
        gaps *= np.sqrt(2 * np.pi) * np.exp(z**2 / 2)
        plain, plain_error = found[..., len(_NEARBY) // 2], np.sqrt((gaps**2).mean(2))
        offsets, steps = found - plain[..., None], np.diff(found)
        slope = np.median(steps, axis=2) / (_NEARBY[1] - _NEARBY[0])
        error = np.hypot(gaps @ _WIDE, offsets @ (_WIDE - _NARROW) / slope)
        smooth = (error < plain_error) & (steps > 0).all(2)
        return np.where(smooth, plain + offsets @ _WIDE, plain), np.where(smooth, error, plain_error)

    @property
    def effective(self) -> float:
        """The number of equally weighted nodes that would do as well."""
        return 1 / (self.weight @ self.weight)

    def draws(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """The places of `count` nodes, each as likely as its weight."""
        below = self.weight.cumsum()
        return np.minimum(below.searchsorted(generator.random(count)), len(below) - 1)
