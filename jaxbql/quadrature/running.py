"""Sums over one tile of a lattice for every prefix of a subject's records at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbql.quadrature import lattice
from jaxbql.quadrature.lattice import Lattice
from jaxbql.quadrature.sums import Points, spread_out
from jaxbql.runtime.staging import AnyArray

TILE = 256  # points


class Tile(NamedTuple):
    centre: AnyArray  # (d,)
    scale: AnyArray  # (d, d)
    lattice: Lattice
    seed: AnyArray  # of the lattice's shift
    number: AnyArray  # which of the lattice's tiles this is

    @property
    def places(self) -> Array:
        return self.number * TILE + jnp.arange(TILE, dtype=float)

    @property
    def shift(self) -> Array:
        return lattice.shifts(self.seed[None], self.lattice)[:, 0]

    def points(self) -> Points:
        z, log_weight = lattice.nodes(self.lattice, self.shift, self.places, len(self.centre))
        return spread_out(self.centre, self.scale, z, log_weight, adaptive=True)


def running_sums(terms_at: Callable[[Array], tuple[Array, Array]], tile: Tile) -> Array:
    """Logs of sums over the nodes (1 + k, records), with each node weighted by the records before that one.

    `terms_at(u)` gives the records' log terms (records, nodes), and the logs of k functions to sum (k, records, nodes).
    The first row holds the sum of the squared weights. All are relative to a constant that the lattice's tiles share.
    """
    points = tile.points()
    terms, functions = terms_at(points.u)
    first = points.log_weight - points.u_squared / 2
    weights = jax.lax.scan(lambda weight, term: (weight + term, weight), first, terms)[1]
    summands = jnp.concatenate([2 * weights[None], weights + functions])
    top = jnp.maximum(summands.max(-1), jnp.finfo(float).min)
    return top + jnp.log(jnp.exp(summands - top[..., None]) @ jnp.ones(TILE))
