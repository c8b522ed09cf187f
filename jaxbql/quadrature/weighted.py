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

# A quantile's error falls as the weights get more even, so the nodes lie closer in than those of an integral.
_WIDTH, _TAIL = np.float64(0.75), np.float64(0.12)
_MAY_FAIL = 6.0  # SDs of its frame, beyond which the integrand may be undefined at a node
_NEGLIGIBLE = np.log(1e-9)  # of the heaviest node's weight
_TIED = 1e-9  # relative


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


def samples(
    run: Callable[..., np.ndarray], placement: Placement, x: np.ndarray, points: int, draw: int
) -> list[Sample]:
    """For each subject, two shifts of `points` points on each of its frames, which were fitted at x.

    `run` is that of an engine. The shifts are new for each `draw`.
    """
    nodes, tiles = placement.nodes, points // TILE
    site, shift, number = np.indices((len(placement.owner), 2, tiles)).reshape(3, -1)
    rule = lattice.of_sizes(np.full(len(site), points), placement.dimensions)
    rule = rule._replace(width=np.full(len(site), _WIDTH), tail=np.full(len(site), _TAIL))
    seed = nodes.seed[site] + (1 + shift + 2 * draw) * NEXT_SEED
    tile = Tile(nodes.frame.centre[site], nodes.frame.scale[site], rule, seed, number)
    inputs = np.broadcast_to(x, (len(site), len(x))), tile, nodes.rivals[site], nodes.shared[site]
    results = run("nodes", placement.subjects[placement.owner[site]], site >= 0, inputs, (), np.full(len(site), TILE))
    found = []
    for own in np.split(results, 2 * tiles * placement.first[1:]):
        table = own.swapaxes(0, 1).reshape(own.shape[1], -1)
        found.append(Sample(table[:-1], table[-1], np.repeat(shift[: len(own)] == 0, TILE)))
    return found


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

    @np.errstate(invalid="ignore")
    def quantiles(self, values: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(k, levels), and their errors as for a normal distribution. They are NaN if any value or weight is."""
        from scipy import special

        found, gaps = np.full((2, len(values), len(levels)), np.nan)
        for k, own in enumerate(values):
            order = own.argsort()
            below = self.weight[order].cumsum()
            if not np.isnan(own[order[-1]]) and below[-1] > 0:
                ordered = own[order]
                found[k] = ordered[below.searchsorted(levels * below[-1])]
                ends = ordered.searchsorted(found[k] * (1 + _TIED * np.sign(found[k])), side="right")
                gaps[k] = self._gap[order].cumsum()[ends - 1]
        return found, gaps * np.sqrt(2 * np.pi) * np.exp(special.ndtri(levels) ** 2 / 2)

    def draws(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """The places of `count` nodes, each as likely as its weight."""
        below = self.weight.cumsum()
        return np.minimum(below.searchsorted(generator.random(count)), len(below) - 1)
