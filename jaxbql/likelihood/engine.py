"""Subjects on the device with their kernels: the one door through which every evaluation passes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxbql.likelihood.kernels import KernelName, Kernels
from jaxbql.likelihood.series import arrange
from jaxbql.likelihood.study import Bucket, Study
from jaxbql.likelihood.tracing import Snapshot
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.quadrature.integrand import Traits
from jaxbql.quadrature.sums import Detail
from jaxbql.runtime.packing import Table
from jaxbql.runtime.staging import AnyArray, Tree, choose, is_traced, stack, take

Edit = Callable[[Terms, np.ndarray, np.ndarray], Terms]
_SOLVER_WORK = 100  # a record of an ODE model costs about as much as this many in closed form


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Part:
    """The subjects of one bucket."""

    kernels: Kernels = field(metadata={"static": True})
    table: Table


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Engine:
    parts: list[Part]
    part: AnyArray  # for each subject, which part holds it
    place: AnyArray  # and its row in that part's table
    keys: AnyArray  # which seed its lattices
    empty: AnyArray  # whether it has nothing to score, and so adds exactly 0

    @property
    def traits(self) -> Traits:
        return self.parts[0].kernels.traits

    def run(
        self, task: KernelName, subjects: AnyArray, live: AnyArray, inputs: Tree, shared: Tree, nodes: AnyArray
    ) -> Tree:
        """A kernel's results for these subjects, with rows first. `nodes` is roughly how many each row evaluates."""
        holder, places = self.part[subjects], self.place[subjects]
        if is_traced(live):
            results = None
            for number, part in enumerate(self.parts):
                kernel = part.kernels.kernel(task, len(live), len(live), traced=True)
                own = kernel.traced(part.table, places, inputs, shared, live & (holder == number))
                results = own if results is None else choose(holder == number, own, results)
            return results

        def one(part: Part, places: np.ndarray, inputs: Tree, live: np.ndarray, nodes: np.ndarray) -> Tree:
            work = nodes * part.kernels.slots * (_SOLVER_WORK if part.kernels.noisy else 1)
            tiles = (-(-nodes // shared.table.shape[-1])).sum() if isinstance(task, Detail) else 0
            return part.kernels.kernel(task, len(live), int(tiles))(part.table, places, inputs, shared, live, work)

        if len(self.parts) == 1:
            return one(self.parts[0], places, inputs, live, nodes)
        groups = {number: np.flatnonzero(holder == number) for number in np.unique(holder)}
        results = [
            one(self.parts[number], *take((places, inputs, live, nodes), rows)) for number, rows in groups.items()
        ]
        return take(stack(results), np.argsort(np.concatenate(list(groups.values()))))


def build(study: Study, terms: Terms | None, subjects: np.ndarray | None = None, edit: Edit | None = None) -> Engine:
    """An engine whose subjects are these of the study's, by default all, with repeats allowed.

    `edit(terms, rows, which)` may change what each copy scores: `terms` and `rows` (indices into data.rows) are
    (copies, records), and `which` gives the copies' places in `subjects`. Without `terms` it can only predict.
    """
    subjects = np.arange(study.data.n_subjects) if subjects is None else subjects
    part, place, empty = np.zeros((3, len(subjects)), int)
    tables: list[tuple[Snapshot, dict[str, np.ndarray]]] = []
    uniforms, censored = 0, np.zeros(len(study.families), bool)
    for bucket in study.buckets:
        which = np.flatnonzero(np.isin(subjects, bucket.subjects))
        if not len(which):
            continue
        own = np.searchsorted(bucket.subjects, subjects[which])
        arrays = {name: values[own] for name, values in bucket.arrays.items()}
        if terms is not None:
            rows = bucket.rows[own]
            padded = Terms(*(field[rows] for field in terms))
            padded = padded._replace(role=np.where(bucket.observed[own], padded.role, SKIP))
            padded = padded if edit is None else edit(padded, rows, which)
            scoring, needed = _scoring(study, bucket, terms, padded, rows)
            arrays, uniforms = arrays | scoring, max(uniforms, needed)
            empty[which] = (padded.role == SKIP).all(1)
            censored_rows = rows[padded.role == CENSORED]
            censored[study.endpoint[censored_rows]] = True
        part[which], place[which] = len(tables), np.arange(len(which))
        tables.append((bucket.snapshot, arrays))

    supplied = [isinstance(family, Supplied) for family in study.families.values()]
    tailless, parts = frozenset(np.flatnonzero(supplied & ~censored).tolist()), []
    for snapshot, arrays in tables:
        kernels = Kernels(study, snapshot, {name: each.shape[1:] for name, each in arrays.items()}, uniforms, tailless)
        if kernels.key is not None:
            kernels = study.kernels.setdefault((kernels, kernels.patient), kernels)
        columns = [each.reshape(len(each), each[0].size) for each in arrays.values()]
        parts.append(Part(kernels, Table(np.concatenate(columns, axis=1, dtype=float), kernels.patient)))
    return Engine(parts, part, place, study.keys[subjects], empty.astype(bool))


def _scoring(
    study: Study, bucket: Bucket, terms: Terms, own: Terms, rows: np.ndarray
) -> tuple[dict[str, np.ndarray], int]:
    """The arrays that score copies with their `own` terms on these rows, and the uniforms that one of them may need.

    They leave out what no record uses, and with it that code. What the study's `terms` use stays, so that edited copies
    share its kernels.
    """
    arrays = {
        name: values
        for name, values in own._asdict().items()
        if np.isfinite(getattr(terms, name)).any() or np.isfinite(values).any()
    }
    if not study.series:
        return arrays, 0
    roles = np.vstack([own.role, np.where(bucket.observed, terms.role[bucket.rows], SKIP)])
    layout, uniforms = arrange(study.series, study.data, np.vstack([rows, bucket.rows]), roles)
    return arrays | take(layout, slice(len(rows))), uniforms


def join(engines: Sequence[Engine]) -> Engine:
    """One engine with all of their subjects in turn. Parts that run the same kernels share one table."""
    groups: dict[Hashable, list[Part]] = {}
    part, place = [], []
    for engine in engines:
        numbers, offsets = [], []
        for piece in engine.parts:
            group = groups.setdefault(piece.kernels, [])
            numbers.append(list(groups).index(piece.kernels))
            offsets.append(sum(len(earlier.table.matrix) for earlier in group))
            group.append(piece)
        part.append(np.array(numbers)[engine.part])
        place.append(np.array(offsets)[engine.part] + engine.place)
    parts = [
        Part(group[0].kernels, Table(np.concatenate([p.table.matrix for p in group]))) for group in groups.values()
    ]
    keys, empty = (np.concatenate([getattr(engine, name) for engine in engines]) for name in ("keys", "empty"))
    return Engine(parts, np.concatenate(part), np.concatenate(place), keys, empty)
