"""A model bound to a study: subjects sorted into buckets of like size, and padded to each bucket's shape."""

import threading
import zlib
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from jaxbql.data import Data
from jaxbql.errors import DataError, ModelError
from jaxbql.likelihood.across import interpolates, refuse_crossing
from jaxbql.likelihood.covariates import covariate, endpoint_labels, occasions
from jaxbql.likelihood.exponentiated import is_exponentiated
from jaxbql.likelihood.methods import TRUNCATING, record_terms, refuse_rows
from jaxbql.likelihood.mismatches import refuse_mismatches
from jaxbql.likelihood.padding import padded, rounded, split
from jaxbql.likelihood.returned import Link
from jaxbql.likelihood.series import Series, numbered
from jaxbql.likelihood.tracing import Column, Setting, Snapshot, snapshot
from jaxbql.modeling.model import Model
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.subject import NeedsEveryRow
from jaxbql.modeling.terms import CENSORED, Family, Terms
from jaxbql.pk.knots import BY_PERIOD
from jaxbql.pk.schedule import build_schedule, periods
from jaxbql.runtime.jaxprs import among, dependents
from jaxbql.runtime.smoothness import JUMPS, TIMING, reaches

MOST_EFFECTS = 60
MOST_SLOTS = 200_000  # records and dosing events of one subject
_TRACING_FINER = threading.Lock()


class Bucket(NamedTuple):
    subjects: np.ndarray  # (n,)
    rows: np.ndarray  # (n, records): index into data.rows; padding repeats the last
    observed: np.ndarray  # (n, records): a sampled row, not padding or a dose
    arrays: dict[str, np.ndarray]  # each (n,), (n, records) or (n, events)
    snapshot: Snapshot


class Study:
    """All that a likelihood needs besides the BQL method and the rule."""

    def __init__(
        self,
        model: Model,
        data: Data,
        sampled: np.ndarray | None = None,
        *,
        fine: bool = False,
        roomy: bool = False,
        like: "Study | None" = None,
    ) -> None:
        """The model is evaluated on the `sampled` rows, by default the observations.

        With `fine`, ODEs are solved far more finely than the model asks. `roomy` is as in `rounded`. Studies that are
        `like` one with the same function share their traces and kernels.
        """
        if not isinstance(model, Model):
            raise ModelError(f"{model!r} is not a model. Decorate the function with @bql.model(theta=..., eta=...).")
        if not jax.config.read("jax_enable_x64"):
            raise ModelError('jaxbql needs float64. Call jax.config.update("jax_enable_x64", True).')
        self.model, self.data, self._fine, self.roomy = model, data, fine, roomy
        self.sampled = data.rows.evid == 0 if sampled is None else sampled
        self._traces: dict[Hashable, Snapshot] = like._traces if like else {}
        self.kernels: dict[Hashable, Any] = like.kernels if like else {}  # for `engine.build` to reuse
        self._finer: list[Study] = []
        self._columns: dict[Column, tuple[np.ndarray, bool]] = {}
        self.occasion = {block.per: occasions(data, block.per) for block in model.effects if block.per}
        self.occasions = tuple(int(self.occasion[b.per].max()) + 1 if b.per else 1 for b in model.effects)
        self.effects = sum(count * len(block.names) for count, block in zip(self.occasions, model.effects, strict=True))
        if self.effects > MOST_EFFECTS:
            raise ModelError(
                f"A subject has {self.effects} random effects, counting each occasion, over the limit of "
                f"{MOST_EFFECTS}. Merge occasions, or declare fewer effects."
            )
        if not self.sampled.any():
            raise DataError(f"{data.source} has no observation rows. Add rows with EVID = 0.")
        try:
            self.buckets = self._pack(every_row=False)
        except NeedsEveryRow:
            self.buckets = self._pack(every_row=True)
        self.snapshot = self.buckets[0].snapshot  # the buckets' differ only in their shapes
        refuse_mismatches(model.name, data, self.snapshot)
        self.families = self.snapshot.families
        self.endpoint = self._endpoints()
        self.logged, self.has_tails = self._rows_where("logged"), self._rows_where("has_tails")
        self.has_mean, self.discrete = self._rows_where("has_mean"), self._rows_where("discrete")
        self.scaled = np.array([isinstance(family, Scaled) for family in self.families.values()])[self.endpoint]
        self.series = [self._series(link) for link in self.snapshot.links]

    def _rows_where(self, trait: str) -> np.ndarray:
        """Whether each row's family has it."""
        return np.array([getattr(family, trait) for family in self.families.values()])[self.endpoint]

    @cached_property
    def keys(self) -> np.ndarray:
        """What seeds each subject's lattices: its own records, so that neither its ID nor its place matters."""
        rows = self.data.rows
        records = np.nan_to_num(np.column_stack([rows.time, rows.dv, rows.amt, rows.cens])) + 0.0
        parts = np.split(records, np.flatnonzero(np.diff(rows.subject)) + 1)
        keys = np.fromiter((zlib.crc32(part.tobytes()) for part in parts), np.int64)
        # Subjects with equal records get successive keys, or their errors would add up.
        order = np.argsort(keys, kind="stable")
        keys[order] += np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
        return keys

    def finer(self) -> "Study":
        """The same design with its ODEs solved far more finely. It is traced once, for all copies and threads."""
        with _TRACING_FINER:
            if not self._finer:
                self._finer.append(Study(self.model, self.data, fine=True))
        return self._finer[0]

    def terms(self, method: str) -> Terms:
        if not (self.data.rows.cens.any() or np.isfinite(self.data.rows.dv).any()):
            raise DataError(f"{self.data.source} has no values to score. Add a DV column, or name it with dv=.")
        observed = self.data.rows.evid == 0
        if method in TRUNCATING:
            self._refuse_truncating(method, observed)
        terms = record_terms(self.data, method, self.logged)
        problem = (
            f"this record is censored, but the Distribution that {self.model.name}() gives it has no CDF that JAX can "
            'differentiate. Give it log_cdf and log_survival, or cdf; or omit BQL records with method="m4-omit".'
        )
        refuse_rows(self.data, (terms.role == CENSORED) & ~self.has_tails, problem, ModelError)
        return terms

    def _refuse_truncating(self, method: str, observed: np.ndarray) -> None:
        start = f"{method} conditions each record by itself on lying above a limit"
        problem = (
            f"{start}, which does not define a joint law for correlated records. Use m3, or remove the correlation."
        )
        for series in self.series:
            refuse_rows(self.data, series.number >= 0, problem, ModelError)
        problem = f"{start}, which a Distribution must do itself. Use a truncated distribution, with m3 or m4-omit."
        refuse_rows(self.data, observed & ~self.scaled, problem, ModelError)

    def _series(self, link: Link) -> Series:
        places, rows = np.full(len(self.families), -1), self.data.rows
        places[list(link.endpoints)] = link.places
        by_compartment = Column("CMT", first=False) in self.snapshot.columns
        measured = numbered(rows.dvid, rows.cmt) if by_compartment else rows.dvid
        place = np.where(self.sampled & (self.endpoint >= 0), places[self.endpoint], -1)
        return Series.of(self.data, self.model.name, link.pattern, place, measured)

    def rows_by_family(self) -> list[tuple[Family, np.ndarray]]:
        return [(family, self.endpoint == k) for k, family in enumerate(self.families.values())]

    def with_values(self, values: np.ndarray) -> "Study":
        """The same design with other observed values, which needs no new tracing or padding."""
        other = Study.__new__(Study)
        vars(other).update(vars(self), data=self.data.with_values(values))
        vars(other).pop("keys", None)
        return other

    def __reduce__(self) -> tuple[Callable[..., "Study"], tuple[object, ...]]:
        return _traced_again, (self.model, self.data, self.snapshot.key)

    @cached_property
    def exponentiated(self) -> set[str]:
        """The random effects that enter the model as exp(eta), for which a CV has a meaning."""
        names = [name for block in self.model.effects for name in block.names]
        effects = zip(names, self.snapshot.inputs.eta, strict=True)
        return {name for name, var in effects if is_exponentiated(self.snapshot.traced.jaxpr, var)}

    def _theta_where(self, test: Callable[[Var], bool]) -> set[str]:
        declared = zip(self.model.shapes, self.snapshot.inputs.theta, strict=True)
        return set(self.model.require(name for name, var in declared if test(var)))

    @cached_property
    def exponentiated_theta(self) -> set[str]:
        return self._theta_where(partial(is_exponentiated, self.snapshot.traced.jaxpr))

    @cached_property
    def structural(self) -> set[str]:
        """The parameters on which a prediction depends, as opposed to its residual error alone."""
        laws = zip(self.families.values(), self.snapshot.outputs.laws, strict=True)
        located = [part for family, parts in laws for part in (parts[:1] if isinstance(family, Scaled) else parts)]
        return self._theta_where(lambda var: among(located, dependents(self.snapshot.traced.jaxpr, [var])))

    @cached_property
    def beside_effects(self) -> set[str]:
        """The parameters that are part of some random effect's typical value."""
        jaxpr, individual = self.snapshot.traced.jaxpr, self.snapshot.typical.variables
        return self._theta_where(lambda var: among(individual, dependents(jaxpr, [var])))

    @cached_property
    def before_jumps(self) -> set[str]:
        """The parameters that may move a jump in the model, other than the start or end of a dose."""
        if self.snapshot.usage.thresholds:
            return self.structural
        return self._theta_where(lambda var: reaches(self.snapshot.traced.jaxpr, [var], JUMPS - {TIMING}))

    def _varies(self, column: Column) -> bool:
        if column not in self._columns:
            self._columns[column] = covariate(self.data, column.name, self.model.name, first=column.first)
        return self._columns[column][1]

    def _endpoints(self) -> np.ndarray:
        """Each row's place in `families`, or -1 if it is no observation and its DVID has no law."""
        rows = self.data.rows
        if None in self.families:
            return np.zeros_like(rows.dvid)
        matches = rows.dvid[:, None] == np.array(list(self.families))
        if (lawless := (rows.evid == 0) & ~matches.any(1)).any():
            label = endpoint_labels(self.data)[lawless][0]
            problem = f"{self.model.name}() returns no law for this row's DVID, {label}. Add one."
            refuse_rows(self.data, lawless, problem, ModelError)
        return np.where(matches.any(1), matches.argmax(1), -1)

    def _changes_within_periods(self, traced: Snapshot) -> bool:
        """Whether a value that was taken to change only at a reset may change on other rows."""
        if not reaches(traced.traced.jaxpr, traced.traced.jaxpr.invars, {BY_PERIOD}):
            return False
        occasion = [self.occasion.get(block.per or "") for block in self.model.effects for _ in block.names]
        by_row = dict(zip(traced.inputs.eta, occasion, strict=True))
        by_row |= {var: self._columns[column][0] for column, var in traced.column_variables.items()}
        within = np.diff(periods(self.data.rows)) == 0
        changing = [var for var, values in by_row.items() if values is not None and np.diff(values)[within].any()]
        timed = jax.tree.leaves((traced.inputs.time, traced.inputs.doses))
        return reaches(traced.traced.jaxpr, changing + timed, {BY_PERIOD})

    def _trace(self, shape: tuple[int, int], setting: Setting, *, padded: bool) -> Snapshot:
        schedule, rows = setting.schedule, self.data.rows
        key = shape, padded, schedule.features, *map(tuple, (schedule.per_record, schedule.per_event)), setting[2:]
        known = self._traces.get(key)
        fits = known is not None and all(self._varies(column) == varies for column, varies in known.columns.items())
        traced = known if known and fits else snapshot(self.model, shape, setting)
        if not setting.every_row and self._changes_within_periods(traced):
            raise NeedsEveryRow
        if interpolates(traced):
            if not setting.every_row:
                raise NeedsEveryRow
            restarts = np.append(False, (np.diff(rows.time) < 0) & (np.diff(rows.subject) == 0))
            problem = f"time restarts here, so {self.model.name}() cannot interpolate in it. Let the time run on."
            refuse_rows(self.data, restarts, problem, ModelError)
        if traced is not known:
            refuse_crossing(self.model, traced, lambda n: snapshot(self.model, (n, shape[1]), setting), padded=padded)
            self._traces[key] = traced
        return traced

    def _pack(self, *, every_row: bool, delays: bool = False) -> list[Bucket]:
        data, rows = self.data, self.data.rows
        records = np.arange(len(rows.evid)) if every_row else np.flatnonzero(self.sampled)
        schedule = build_schedule(data, records, delays=delays)
        self.limited_delays = schedule.limits_delays()  # subjects
        setting = Setting(schedule, self._varies, 2 * len(data.columns) + 8, data.endpoints, every_row, self._fine)
        sizes = np.stack(
            [np.bincount(of, minlength=data.n_subjects) for of in (rows.subject[records], schedule.event_subject)]
        )
        problem = (
            f"this subject has over {MOST_SLOTS:,} records and dosing events. Use SS for long regimens, or thin it."
        )
        refuse_rows(data, (sizes.sum(0) > MOST_SLOTS)[rows.subject], problem)
        starts = np.cumsum(sizes, axis=1) - sizes

        def bucket(subjects: np.ndarray) -> Bucket:
            most_records, most_events = (rounded(size, roomy=self.roomy) for size in sizes[:, subjects].max(1))
            shape = most_records, most_events
            (record, real), (event, valid) = (padded(starts[k, subjects], sizes[k, subjects], shape[k]) for k in (0, 1))
            index = records[record]
            observed = real & self.sampled[index]
            traced = self._trace(shape, setting, padded=not observed.all())
            arrays = {"time": rows.time[index]}
            arrays |= {f"occasion {name}": values[index] for name, values in self.occasion.items()}
            for number, (column, varying) in enumerate(traced.columns.items()):
                arrays[f"column {number}"] = self._columns[column][0][index if varying else index[:, 0]]
            if None not in traced.families:
                arrays["dvid"] = rows.dvid[index]
            if traced.usage.dosed:
                arrays |= {f"record {name}": values[record] for name, values in schedule.per_record.items()}
                for name, values in schedule.per_event.items():
                    arrays[f"event {name}"] = np.append(values, 0)[np.where(valid[:, :1], event, -1)]
                arrays["valid"] = valid
            return Bucket(subjects, index, observed, arrays, traced)

        buckets = [bucket(np.sort(part)) for part in split(np.argsort(sizes.sum(0), kind="stable"), sizes)]
        if buckets[0].snapshot.usage.delays and len(self.limited_delays) and not delays:
            return self._pack(every_row=every_row, delays=True)
        return buckets


def _traced_again(model: Model, data: Data, key: Hashable) -> Study:
    study = Study(model, data)
    if study.snapshot.key != key:
        raise ModelError(
            f"{model.name}() computes something else now than when it was fitted: a value or helper that it uses has "
            "changed, or this process has another version of JAX. Fit it again."
        )
    return study
