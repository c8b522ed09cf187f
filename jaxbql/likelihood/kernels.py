"""The compiled kernels for one bucket's shape. All of them rest on one subject's `Conditional`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array

from jaxbql.likelihood.conditional import Arrays, Conditional, terms_in
from jaxbql.likelihood.study import Study
from jaxbql.likelihood.tracing import Outputs, Snapshot
from jaxbql.modeling.terms import CENSORED, SKIP
from jaxbql.quadrature import rules, running, weighted
from jaxbql.quadrature.integrand import Traits, pieces
from jaxbql.quadrature.sums import Detail
from jaxbql.quadrature.tasks import Task, perform
from jaxbql.runtime.devices import STEPS, in_use, on_cpu, width
from jaxbql.runtime.lanes import map_last
from jaxbql.runtime.rows import RowKernel
from jaxbql.runtime.staging import Tree

AtNodes = Literal["parts", "predictions", "outputs"]  # what a kernel gives at a tile of given nodes
KernelName = Task | AtNodes | Literal["laws", "tails", "nodes"]
_PATIENT_ROWS = 4  # in a block, where the usual one would be nearly all padding
_VALUES_IN_A_CALL = 2**17  # that a CPU returns from tiles of nodes


class _Layout(NamedTuple):
    block: int  # rows that are worked on together
    capacity: int  # rows in a call
    tiles: int | None  # of nodes at a step, from any of the block's rows; None for one row after another


class Kernels:
    """Two are equal if they compute the same, whatever model object and data they were made for."""

    def __init__(
        self,
        study: Study,
        snapshot: Snapshot,
        layout: Mapping[str, tuple[int, ...]],
        uniforms: int,
        tailless: frozenset[int],
    ) -> None:
        """`layout` gives the shape of each of a subject's arrays, in the order in which a table row holds them."""
        self._snapshot, self._layout, self._d = snapshot, layout, max(study.effects, 1)
        self._conditional = Conditional(study, snapshot, uniforms, tailless)
        blocks = tuple((len(block.names), bool(block.pairs()), block.per) for block in study.model.effects)
        self.key: Hashable = None
        if snapshot.key is not None:
            declared = blocks, study.occasions, tuple(study.model.shapes.values())
            self.key = snapshot.key, tuple(layout.items()), declared, uniforms, tuple(sorted(tailless))
        self.slots = layout["time"][0] + layout.get("valid", (0,))[0]
        self.noisy, self.uniforms = snapshot.noisy, uniforms
        self.patient = study.roomy and study.data.n_subjects == 1
        self._kernels: dict[Hashable, RowKernel] = {}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Kernels) and self.key is not None and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def traits(self) -> Traits:
        return self._conditional.traits

    def kernel(self, name: KernelName, rows: int, tiles: int, *, traced: bool = False) -> RowKernel:
        """For a call with so many rows and, if it is a sum, tiles of nodes. A CPU has one kernel for all sizes."""
        layout = self._cpu_layout(name) if on_cpu() else self._accelerator_layout(name, rows, tiles, traced=traced)
        if (key := (name, layout, in_use())) not in self._kernels:
            # An explicit solver's loop gains nothing from slow compilation.
            quick = (self.noisy and not self._snapshot.usage.stiff) or not _is_task(name)
            function = functools.partial(self._on_rows, name, layout.tiles)
            named = self.key and (self.key, name, layout.tiles)
            self._kernels[key] = RowKernel(named, function, layout.block, layout.capacity, quick=quick)
        return self._kernels[key]

    def _cpu_layout(self, name: KernelName) -> _Layout:
        if name == "tails":
            return _Layout(8, 256, None)
        if not (_is_task(name) or name == "laws"):
            size = self._layout["time"][0] if name in ("parts", "predictions") else self._d
            rows = max(_VALUES_IN_A_CALL // (running.TILE * max(size, 8)), 1)
            return _Layout(1, min(rows, 2 * _PATIENT_ROWS) if self.patient else rows, None)
        if self.patient and _is_task(name):
            return _Layout(_PATIENT_ROWS, 2 * _PATIENT_ROWS, None)
        in_cache = min(1 << max((512 // self.slots).bit_length() - 1, 0), 32)
        return _Layout(32 if isinstance(name, Detail) else in_cache if name == "search" else 2 * in_cache, 256, None)

    def _accelerator_layout(self, name: KernelName, rows: int, tiles: int, *, traced: bool) -> _Layout:
        d = self._d
        if not isinstance(name, Detail):
            block = width(rows, self.slots * {"search": 2 * d + 1, "laws": 1}.get(name, running.TILE))
            return _Layout(block, STEPS * block, None)
        lanes = self.slots * rules.tile_size(d)
        block = rows if traced else STEPS * width(rows, lanes)
        return _Layout(block, block, width(tiles * min(block, rows) // rows, lanes))

    def unpacked(self, row: Array) -> Arrays:
        """From a table's row, which may have further axes."""
        return dict(zip(self._layout, pieces(row, list(self._layout.values())), strict=True))

    def _on_rows(
        self, name: KernelName, tiles: int | None, row: Array, inputs: Tree, live: Array, shared: Tree
    ) -> Tree:
        data = self.unpacked(row)
        if name == "laws":
            x, u = inputs
            return map_last(self._laws, pieces(x, self._conditional.shapes), list(u), data, mapped=(True, True, True))
        if name == "tails":
            return _each_row(self._tails, *inputs, data)
        integrand = self._conditional.integrand
        if name == "nodes":
            x, *where = inputs
            ready = integrand.ready(x, data)
            return _each_row(functools.partial(weighted.log_weights, integrand), ready.x, ready.data, *where)
        if _is_task(name):
            return perform(name, integrand, data, live, shared, inputs, tiles)
        return _each_row(functools.partial(self._at_nodes, name), *inputs, data)

    def _laws(self, x: list[Array], u: list[Array], data: Arrays) -> tuple[Outputs, list[Tree], list[Array]]:
        """What the model gives for its laws, each endpoint's prediction and squared scale, and its named outputs."""
        (outputs, named), families = self._conditional.outputs(x, u, data), self._snapshot.families.values()
        return outputs, [family.summary(parts) for family, parts in zip(families, outputs.laws, strict=True)], named

    def _at_nodes(self, name: KernelName, x: Array, u: Array, data: Arrays) -> Tree:
        def one(u: list[Array]) -> Tree:
            outputs, summaries, named = self._laws(pieces(x, self._conditional.shapes), u, data)
            if name == "outputs":
                return named
            if name == "parts":
                return outputs
            own = [dvid is None or data["dvid"] == dvid for dvid in self._snapshot.families]
            return jnp.select(own, [mean for mean, _ in summaries], jnp.nan * data["time"])

        return map_last(one, list(u), mapped=(True,))

    def _tails(self, x: Array, value: Array, tile: running.Tile, data: Arrays) -> Array:
        """`running_sums` of each record's probabilities of lying below and above its `value`."""
        scored, conditional = terms_in(data), self._conditional
        lacking = {k for k, family in enumerate(self._snapshot.families.values()) if not family.has_tails}
        role = jnp.where((scored.role != SKIP) & jnp.isfinite(value), CENSORED, SKIP)
        below = scored._replace(role=role, near=value, side=jnp.ones_like(value), far=scored.floor)
        above = below._replace(side=-below.side, far=None)

        def terms(u: list[Array]) -> tuple[Array, Array]:
            laws = conditional.outputs(pieces(x, conditional.shapes), u, data)[0]
            own, *tails = (
                sum(conditional.by_endpoint(laws, each, data, lacking), 0 * role) for each in (scored, below, above)
            )
            return own, jnp.stack(tails)

        return running.running_sums(lambda u: map_last(terms, list(u), mapped=(True,)), tile)


def _is_task(name: KernelName) -> TypeGuard[Task]:
    return name == "search" or isinstance(name, Detail)


def _each_row(function: Callable[..., Tree], *arrays: Tree) -> Tree:
    """With the rows on the last axis: one after another on a CPU, and all at once on an accelerator."""
    rows = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), arrays)
    together = None if on_cpu() else len(jax.tree.leaves(rows)[0])
    each = jax.lax.map(lambda row: function(*row), rows, batch_size=together)
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), each)
