"""How arrays cross to a device: the subjects' data once, in pages, and each call's inputs in one matrix."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxbql.runtime.devices import in_use, on_cpu, resident
from jaxbql.runtime.staging import AnyArray, Tree, namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Table:
    """One float64 row of data a subject. Its pages have a fixed size, so more subjects need no new kernel."""

    matrix: AnyArray
    alone: bool = field(default=False, metadata={"static": True})  # it is one patient's, with kernels of its own

    @property
    def page_size(self) -> int:
        values, most_rows = (2**17, 2**10) if on_cpu() else (2**21, 2**15)
        return 1 if self.alone else min(max(values // self.matrix.shape[1], 16), most_rows)

    @cached_property
    def _pages(self) -> dict[Hashable, AnyArray]:
        return {}

    def page(self, number: int) -> jax.Array:
        if (key := (number, in_use())) not in self._pages:
            page = np.zeros((self.page_size, self.matrix.shape[1]))
            part = self.matrix[number * self.page_size :][: self.page_size]
            page[: len(part)] = part
            self._pages[key] = resident(page)
        return self._pages[key]


class Packing(NamedTuple):
    """How a tree of arrays (rows, ...) lies in one float64 matrix."""

    tree: PyTreeDef
    kinds: tuple[tuple[tuple[int, ...], str], ...]  # each leaf's shape after the first axis, and its type

    @classmethod
    def of(cls, arrays: Tree) -> tuple["Packing", AnyArray]:
        leaves, tree = jax.tree.flatten(arrays)
        packing = cls(tree, tuple((leaf.shape[1:], leaf.dtype.char) for leaf in leaves))
        columns = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]
        return packing, namespace(leaves[0]).concatenate(columns, axis=1, dtype=float)

    def unpack(self, matrix: AnyArray) -> Tree:
        leaves, start = [], 0
        for shape, kind in self.kinds:
            part = matrix[:, start : (start := start + math.prod(shape))].reshape(len(matrix), *shape)
            leaves.append(part if kind == "d" else part.astype(kind))
        return self.tree.unflatten(leaves)
