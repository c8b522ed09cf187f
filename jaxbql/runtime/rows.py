"""Run one compiled kernel over any number of rows, on every core or device.

A row is one subject at one parameter vector. Every call has the same shapes and a count of the rows in use, so more
subjects, more parameter vectors or more replicates compile nothing.
"""

import functools
import math
import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jaxbql.runtime.cache import executable

_CALL_WORK = 2e7  # node-record evaluations in one CPU call: a fraction of a second, so that Ctrl-C is prompt


@functools.cache
def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def device_name() -> str:
    devices = jax.devices()
    if on_cpu() and len(devices) == 1:
        return f"CPU ({cores()} cores)"
    return devices[0].device_kind if len(devices) == 1 else f"{len(devices)} x {devices[0].device_kind}"


@functools.cache
def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(cores(), 2), "jaxbql")


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`map` on threads; XLA releases the interpreter lock while it compiles or runs."""
    items = list(items)
    if len(items) > cores():
        return list(_pool(os.getpid()).map(function, items))
    others = _pool(os.getpid()).map(function, items[1:])
    return [function(items[0]), *others]


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("rows",))


@functools.cache
def _sharding(spec: PartitionSpec) -> Sharding:
    return NamedSharding(_mesh(), spec) if jax.device_count() > 1 else make_single_device_sharding(jax.devices()[0])


def resident(tree: Any) -> Any:
    """Arrays placed once on every device."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree, _sharding(PartitionSpec()))


class Table:
    """One float64 row of data a subject, held on the device in pages of a fixed size."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.page_size = int(
            np.clip(2 ** (17 if on_cpu() else 21) // matrix.shape[1], 16, 2**10 if on_cpu() else 2**15)
        )
        self._pages: dict[int, Array] = {}

    def page(self, number: int) -> Array:
        if number not in self._pages:
            page = np.zeros((self.page_size, self.matrix.shape[1]))
            part = self.matrix[number * self.page_size :][: self.page_size]
            page[: len(part)] = part
            self._pages[number] = resident(page)
        return self._pages[number]


def block_size(cpu_rows: int, lanes: int) -> int:
    """Rows worked on at once: few on a CPU, to stay in cache; on an accelerator, as many as its memory allows.

    `lanes` is the number of values that one row holds in each intermediate array.
    """
    if on_cpu():
        return cpu_rows
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**32)
    return int(2 ** np.clip(np.log2(memory / (4096 * lanes)) // 1, 3, 13))


class _Packing(NamedTuple):
    """How a tree of arrays (rows, ...) lies in one float64 matrix, which crosses to or from a device in one piece."""

    tree: Any
    kinds: tuple[tuple[tuple[int, ...], str], ...]  # each leaf's shape after the first axis, and its type

    @classmethod
    def of(cls, arrays: Any, xp: Any) -> tuple["_Packing", Any]:
        leaves, tree = jax.tree.flatten(arrays)
        packing = cls(tree, tuple((leaf.shape[1:], leaf.dtype.char) for leaf in leaves))
        return packing, xp.concatenate(
            [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves], axis=1, dtype=float
        )

    def unpack(self, matrix: Any) -> Any:
        leaves, start = [], 0
        for shape, kind in self.kinds:
            part = matrix[:, start : (start := start + math.prod(shape))].reshape(len(matrix), *shape)
            leaves.append(part if kind == "d" else part.astype(kind))
        return self.tree.unflatten(leaves)


class RowKernel:
    """`function(data, inputs, live, shared)` over blocks of rows.

    It gets and returns arrays with the block's rows on the last axis; `live` is False on the padding. Callers give
    and get rows on the first axis. `key` names the function for the cache, or is None to keep it out.
    """

    def __init__(self, key: Hashable | None, function: Callable[..., Any], block: int, *, quick: bool = False) -> None:
        self.key, self.block, self._quick = key, block, quick
        self.capacity = max(block, 256)

        @jax.jit
        def on_block(*arrays: Any, shared: Any) -> Any:
            result = function(*jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), arrays), shared)
            return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), result)

        self._on_block = on_block
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, table: Table, subjects: np.ndarray, inputs: Any, shared: Any = (), *, work: float = 1) -> Any:
        """Results for `table` rows `subjects`, as NumPy arrays. `work` is a row's node-record evaluations."""
        pages, places = np.divmod(subjects, table.page_size)
        packing, matrix = _Packing.of((np.ones(len(places), bool), places, inputs), np)
        devices, size = jax.device_count(), self.capacity
        if on_cpu():
            size = min(size, math.ceil(len(places) / max(cores(), devices)), math.ceil(_CALL_WORK / work))
            size += -size % self.block if size > self.block or work * self.block < _CALL_WORK else 0
        order = np.argsort(pages, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(pages[order])) + 1) if pages.any() else [order]
        calls = [rows[i : i + size * devices] for rows in groups for i in range(0, len(rows), size * devices)]
        compiled = self._prepare(table.page(int(pages[0])), shared, packing, matrix.shape[1])

        def run(rows: np.ndarray) -> tuple[_Packing, np.ndarray]:
            given = np.empty((devices, self.capacity, matrix.shape[1]))
            shares = np.array_split(rows, devices) if devices > 1 else [rows]
            for part, share in zip(given, shares, strict=True):
                part[len(share) :] = matrix[rows[-1]]
                part[len(share) :, 0] = False
                part[: len(share)] = matrix[share]
            ((layout, result),) = compiled(table.page(int(pages[rows[0]])), shared, given).items()
            return layout, np.concatenate(
                [part[: len(share)] for part, share in zip(np.asarray(result), shares, strict=True)]
            )

        results = in_parallel(run, calls) if on_cpu() and devices == 1 else list(map(run, calls))
        whole = np.empty((len(order), results[0][1].shape[1]))
        for rows, (_, result) in zip(calls, results, strict=True):
            whole[rows] = result
        return results[0][0].unpack(whole)

    def traced(self, data: Any, inputs: Any, shared: Any = ()) -> Any:
        """The same results inside a JAX transformation, from one row of `data` for each row of `inputs`."""
        count = len(data)
        block = min(self.block, count)
        rows = np.arange(count + -count % block).reshape(-1, block)
        blocks = (*jax.tree.map(lambda array: array[np.minimum(rows, count - 1)], (data, inputs)), rows < count)
        results = lax.map(lambda arrays: self._on_block(*arrays, shared=shared), blocks)
        return jax.tree.map(lambda array: array.reshape(rows.size, *array.shape[2:])[:count], results)

    def _prepare(self, page: Array, shared: Any, packing: _Packing, width: int) -> Any:
        shapes = (page.shape, *(leaf.shape for leaf in jax.tree.leaves(shared)))
        if shapes not in self._compiled:
            loop = functools.partial(self._loop, packing)
            whole, split = PartitionSpec(), PartitionSpec("rows")
            if jax.device_count() > 1:
                loop = jax.shard_map(
                    loop, mesh=_mesh(), in_specs=(whole, whole, split), out_specs=split, check_vma=False
                )
            given = jax.ShapeDtypeStruct(
                (jax.device_count(), self.capacity, width), np.float64, sharding=_sharding(split)
            )
            key = None if self.key is None else (self.key, self.block, shapes)
            self._compiled[shapes] = executable(
                key, lambda: jax.jit(loop).lower(page, shared, given), quick=self._quick
            )
        return self._compiled[shapes]

    def _loop(self, packing: _Packing, page: Array, shared: Any, given: Array) -> dict[_Packing, Array]:
        """One device's rows. The result's key tells the host how to unpack it, also when it comes from the cache."""

        def compute(start: Any) -> dict[_Packing, Array]:
            live, places, inputs = packing.unpack(lax.dynamic_slice_in_dim(given[0], start, self.block))
            return dict([_Packing.of(self._on_block(page[places], inputs, live, shared=shared), jnp)])

        def step(number: Array, results: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                results, compute(number * self.block)[layout], number * self.block, 0
            )

        ((layout, shape),) = jax.eval_shape(compute, 0).items()
        blocks = given[0, :: self.block, 0].sum().astype(int)
        return {layout: lax.fori_loop(0, blocks, step, jnp.zeros((self.capacity, shape.shape[1])))[None]}
