"""The model at thousands of effects for each of a few subjects."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxbql.likelihood.engine import build
from jaxbql.likelihood.kernels import AtNodes
from jaxbql.likelihood.study import Bucket, Study
from jaxbql.quadrature.running import TILE
from jaxbql.runtime.staging import Tree


class NodeValues:
    def __init__(self, study: Study, x: np.ndarray) -> None:
        self.study, self._x, self._engine = study, x, build(study, None)
        self.slots = np.array([bucket.rows.shape[1] for bucket in study.buckets])[self._engine.part]  # by subject

    def bucket(self, subject: int) -> Bucket:
        return self.study.buckets[self._engine.part[subject]]

    def records(self, subject: int) -> tuple[np.ndarray, np.ndarray]:
        """The subject's sampled rows that have a law: their places in its arrays, and in `data.rows`."""
        bucket, place = self.bucket(subject), self._engine.place[subject]
        rows = bucket.rows[place]
        slots = np.flatnonzero(bucket.observed[place] & (self.study.endpoint[rows] >= 0))
        return slots, rows[slots]

    def __call__(self, what: AtNodes, subjects: np.ndarray, nodes: Sequence[np.ndarray]) -> list[Tree]:
        """For each subject, at its standardised effects (d, n), arrays with those n on their last axis."""
        found: dict[int, Tree] = {}
        holder = self._engine.part[subjects]
        for part in np.unique(holder):
            own = np.flatnonzero(holder == part).tolist()
            tiles = [_in_tiles(nodes[k]) for k in own]
            counts = np.array(list(map(len, tiles)))
            rows = subjects[own].repeat(counts)
            inputs = np.broadcast_to(self._x, (len(rows), len(self._x))), np.concatenate(tiles)
            results = self._engine.run(what, rows, rows >= 0, inputs, (), np.full(len(rows), TILE))
            for k, end, count in zip(own, counts.cumsum(), counts, strict=True):
                found[k] = _joined(results, slice(end - count, end), nodes[k].shape[1])
        return [found[k] for k in range(len(subjects))]


def _in_tiles(u: np.ndarray) -> np.ndarray:
    """(tiles, d, TILE), filled up with the first node."""
    filled = np.hstack([u, u[:, :1].repeat(-u.shape[1] % TILE, 1)])
    return filled.reshape(len(u), -1, TILE).swapaxes(0, 1)


def _joined(results: Tree, tiles: slice, count: int) -> Tree:
    def joined(array: np.ndarray) -> np.ndarray:
        own = np.moveaxis(array[tiles], 0, -2)
        return own.reshape(*own.shape[:-2], own.shape[-2] * TILE)[..., :count]

    return jax.tree.map(joined, results)
