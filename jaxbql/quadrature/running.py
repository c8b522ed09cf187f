"""Sums over one tile of a lattice for every prefix of a subject's records at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbql.quadrature import lattice
from jaxbql.quadrature.lattice import Lattice
from jaxbql.quadrature.sums import spread_out
from jaxbql.runtime.staging import AnyArray

TILE = 256  # points


class Tile(NamedTuple):
    centre: AnyArray  # (d,)
    scale: AnyArray  # (d, d)
    lattice: Lattice
    seed: AnyArray  # of the lattice's shift
    number: AnyArray  # which of the lattice's tiles this is


def running_sums(terms_at: Callable[[Array], tuple[Array, Array]], tile: Tile) -> Array:
    """Logs of sums over the nodes (1 + k, records), with each node weighted by the records before that one.

    `terms_at(u)` gives the records' log terms (records, nodes), and the logs of k functions to sum (k, records, nodes).
    The first row holds the sum of the squared weights. All are relative to a constant that the lattice's tiles share.
    """
    shift = lattice.shifts(tile.seed[None], tile.lattice)[:, 0]
    z, log_weight = lattice.nodes(tile.lattice, shift, tile.number * TILE + jnp.arange(TILE, dtype=float), len(shift))
    points = spread_out(tile.centre, tile.scale, z, log_weight, adaptive=True)
    terms, functions = terms_at(points.u)
    first = points.log_weight - points.u_squared / 2
    weights = jax.lax.scan(lambda weight, term: (weight + term, weight), first, terms)[1]
    summands = jnp.concatenate([2 * weights[None], weights + functions])
    top = jnp.maximum(summands.max(-1), jnp.finfo(float).min)
    return top + jnp.log(jnp.exp(summands - top[..., None]) @ jnp.ones(TILE))
