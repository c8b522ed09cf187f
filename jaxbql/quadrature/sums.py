"""A rule's weighted sum in a given frame, formed on the log scale. Subjects are on the last axis."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbql.quadrature import frames, lattice, modes
from jaxbql.quadrature.frames import Frame, Position
from jaxbql.quadrature.integrand import Integrand, Uniforms
from jaxbql.quadrature.lattice import Lattice
from jaxbql.quadrature.matrices import apply, diagonal, identity_like, product, transpose, whiten
from jaxbql.quadrature.posterior import Moments
from jaxbql.quadrature.rules import Grid
from jaxbql.quadrature.tiles import Totals, in_turn, side_by_side
from jaxbql.runtime.staging import AnyArray, Tree

_FAILED_MASS = 1e-8  # the integrand may be undefined on nodes that together weigh less than this
_REMOTE_FROM_FRAME, _REMOTE_FROM_PRIOR = 8.0, 7.0  # SDs; beyond both, a node adds nothing but could stall a solver
_LEAST_SPREAD = 1e-4  # keeps the misfit finite when one node has all the weight
_MOST_UNROLLED = 10  # moments are matrix-vector products, which compile to inline code, up to this many


class Detail(enum.IntEnum):
    """How much a sum reports. Each includes those before it."""

    VALUE = 0
    SCORE = 1
    FRAME = 2


class Nodes(NamedTuple):
    """The nodes about one mode of one subject."""

    frame: Frame
    lattice: Lattice
    seed: AnyArray  # of the lattice's shift
    rivals: AnyArray  # (m, d + 1, d + 1): see `modes.rivalry`
    shared: AnyArray  # whether the subject has other modes


class Points(NamedTuple):
    u: Array  # (d, n)
    log_weight: Array
    z_squared: Array  # the squared distance from the frame's centre, in its SDs
    u_squared: Array  # and from the prior's
    unlikely: Array  # under the prior


class Sum(NamedTuple):
    log_mass: AnyArray
    mean: AnyArray  # (d, n): of the posterior
    misfit: AnyArray  # twice the KL divergence of its normal approximation from the nodes': a squared distance
    noise: AnyArray  # the misfit that chance alone would give a lattice
    score: AnyArray  # (p, n): the derivative of `log_mass` by x, with the nodes' motion; or None
    moments: AnyArray  # `Moments`, from which a better frame follows; or None


def weighted_sum(
    detail: Detail,
    integrand: Integrand,
    data: Tree,
    live: Array,
    grid: Grid,
    x: Array,
    nodes: Nodes,
    *,
    width: int | None,
) -> Sum:
    """The log of the sum over nodes of weight x joint density at x (p, n), with what else the same nodes give.

    The nodes come in tiles. A CPU takes one at a time, and an accelerator `width` of them, from any of the rows.
    """
    d, ready = integrand.traits.d, integrand.ready(x, data)
    at, pull = jax.vjp(functools.partial(frames.position, integrand, nodes.frame, data), x)
    shift = lattice.shifts(nodes.seed, nodes.lattice)
    size, on_lattice = grid.table.shape[-1], nodes.lattice.points > 0
    tiles = jnp.where(live, jnp.where(on_lattice, -(-nodes.lattice.points // size), grid.tiles), 0)
    rows = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), (ready.x, ready.data, nodes, at, shift))
    one, shape = functools.partial(_tile, detail, integrand, grid), _shape(detail, d, len(ready.x))
    totals = in_turn(one, shape, tiles, rows) if width is None else side_by_side(one, shape, tiles, rows, width)
    top, moments, squares, normal, failed = (jnp.moveaxis(array, 0, -1) for array in totals)

    total = jnp.where(moments[0, 0] == 0, 1.0, moments[0, 0])
    means, products = moments[0, 1:] / total, moments[1:, 1:] / total
    covariance = products - means[: len(products), None] * means
    z, q, s = slice(d), slice(d, 2 * d), slice(len(means) - len(ready.x), None)
    spread = covariance[z, z] + _LEAST_SPREAD * identity_like(at.scale)
    log_mass = jnp.where(failed > _FAILED_MASS * normal, jnp.nan, top + jnp.log(moments[0, 0] / normal) + at.log_volume)
    mean = at.centre + apply(at.scale, means[z])
    misfit = (means[z] ** 2 + diagonal(spread) - 1 - jnp.log(jnp.abs(whiten(spread)[1]))).sum(0)
    noise = jnp.where(nodes.lattice.points > 0, d * (d + 3) / 2 * squares / total**2, 0.0)
    result = Sum(log_mass, mean, jnp.maximum(misfit, 0), jnp.minimum(noise, d), None, None)
    if detail is Detail.VALUE:
        return result

    by_scale = transpose(products[z, q]) - at.centre[:, None] * means[z] - product(at.scale, products[z, z])
    (through_nodes,) = pull(Position(means[q] - mean, by_scale, jnp.ones_like(total)))
    score = ready.lift(means[None, s])[0] + through_nodes
    result = result._replace(score=jnp.where(jnp.isnan(log_mass), jnp.nan, score))
    if detail is Detail.SCORE:
        return result

    sparse = (squares / total**2) ** 2 / 2
    typical = integrand.typical_slopes(x, data)
    covariance = jnp.concatenate([covariance[:, : s.start], ready.lift(covariance[:, s])], axis=1)
    return result._replace(moments=Moments(mean, means[q], at.scale, covariance, sparse, typical))


def _shape(detail: Detail, d: int, p: int) -> tuple[int, int]:
    """Of `Totals.moments`, the weighted sums of products among 1, z, and the q, c and s of `Moments`."""
    rows = 1 + (3 * d if detail is Detail.FRAME else d)
    return rows, {Detail.VALUE: rows, Detail.SCORE: rows + d + p, Detail.FRAME: rows + p}[detail]


def spread_out(centre: Array, scale: Array, z: Array, log_weight: Array, *, adaptive: Array | bool) -> Points:
    """The points z (d, n) in a frame. Remote ones get no weight, and are evaluated at the centre."""
    d = len(centre)
    u = sum((scale[:, k, None] * z[k] for k in range(d)), centre[:, None])
    z_squared, u_squared = jnp.ones(d) @ z**2, jnp.ones(d) @ u**2
    unlikely = u_squared > _REMOTE_FROM_PRIOR**2 + 2 * d + centre @ centre
    remote = adaptive & unlikely & (z_squared > _REMOTE_FROM_FRAME**2 + 2 * d)
    u, log_weight = jnp.where(remote, centre[:, None], u), jnp.where(remote, -jnp.inf, log_weight)
    return Points(u, log_weight, z_squared, u_squared, unlikely)


def _tile(
    detail: Detail,
    integrand: Integrand,
    grid: Grid,
    number: Array,
    least: Array,
    row: tuple[Array, Tree, Nodes, Position, Array],
) -> Totals:
    """One tile's sums for one subject, with a `top` of at least `least`."""
    x, data, nodes, at, shift = row
    d, size, on_lattice = len(at.centre), grid.table.shape[-1], nodes.lattice.points > 0
    tile = jnp.asarray(grid.table)[number]
    index = number * size + jnp.arange(size, dtype=float)
    z, log_weight = lax.cond(
        on_lattice, lambda: lattice.nodes(nodes.lattice, shift, index, d), lambda: (tile[:d], tile[d])
    )
    uniforms = None
    if integrand.traits.uniforms:
        uniforms = Uniforms(lattice.uniforms(nodes.lattice, shift, index, d), on_lattice)
    u, log_weight, z_squared, u_squared, unlikely = spread_out(
        at.centre, at.scale, z, log_weight, adaptive=grid.adaptive
    )
    log_share, share_slope = lax.cond(nodes.shared, modes.share, lambda _, u: (0 * u[0], 0 * u), nodes.rivals, u)
    ones = jnp.ones_like(z[:1])
    if detail is Detail.VALUE:
        value, table = integrand.values(x, u, data, uniforms), jnp.concatenate([ones, z])
    else:
        value, slopes = integrand.slopes(x, u, data, uniforms)
        slopes = jnp.where(unlikely & ~jnp.isfinite(slopes), 0.0, slopes)  # as when an unused branch overflows
        q = slopes[:d] + share_slope
        c = [z * sum(at.scale[j, :, None] * (q - u)[j] for j in range(d))] if detail is Detail.FRAME else []
        table = jnp.concatenate([ones, z, q, *c, slopes[d:]])
    kernel = jnp.exp(log_weight - z_squared / 2)
    term = jnp.where(jnp.isnan(value), -jnp.inf, value) + log_share + log_weight - u_squared / 2
    top = jnp.maximum(least, term.max())
    weight, (rows, _) = jnp.exp(term - top), _shape(detail, d, len(x))
    if rows <= _MOST_UNROLLED:
        moments = jnp.stack([table @ (entry * weight) for entry in table[:rows]])
    else:
        moments = (table[:rows] * weight) @ table.T
    return Totals(top, moments, *jnp.stack([weight**2, kernel, jnp.where(jnp.isnan(value), kernel, 0.0)]) @ ones[0])
