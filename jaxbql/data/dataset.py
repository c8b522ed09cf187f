"""A validated study: one array a field, one entry a row."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbql.data import cells, names
from jaxbql.data.censoring import intervals
from jaxbql.data.endpoints import spelled
from jaxbql.data.export import describe, nonmem_frame, rewritten
from jaxbql.errors import DataError


class Rows(NamedTuple):
    """Every kept row, grouped by subject and in event order within each. All arrays have shape (rows,)."""

    subject: np.ndarray  # int: index into Data.ids, ascending
    position: np.ndarray  # int: index into Data.frame, which is in file order
    time: np.ndarray  # ascending within a subject, except that it may restart at a reset
    evid: np.ndarray  # int: 0 observation, 1 dose, 2 other (skipped observations too), 3 reset, 4 reset and dose
    amt: np.ndarray  # this and the five below are 0 where they do not apply
    rate: np.ndarray  # 0 bolus, positive infusion, -1 the model's rate, -2 the model's duration
    duration: np.ndarray  # an infusion's length from a duration column
    ii: np.ndarray
    addl: np.ndarray  # int
    ss: np.ndarray  # int: 0, 1 or 2
    cmt: np.ndarray  # int: 1 on a dose row without one, 0 on another row without one
    dvid: np.ndarray  # int: 1 without the column; for a name, its place in Data.endpoints, from 1
    dv: np.ndarray  # NaN unless the row is a quantified observation
    cens: np.ndarray  # int: 1 below a limit, -1 above one, else 0
    lower: np.ndarray  # a censored value lies in (lower, upper); -inf and inf where open, and on other rows
    upper: np.ndarray
    lloq: np.ndarray  # the limits that the file or the keywords state for this row; -inf and inf where none is
    uloq: np.ndarray
    flagged_missing: np.ndarray  # bool: a BQL row marked MDV = 1 whose fate the user has not chosen; its evid is 0


class Counts(NamedTuple):
    """What a study holds."""

    subjects: int
    doses: int  # dose rows; ADDL is not expanded
    quantified: int
    below: int
    above: int
    skipped: dict[str, int]  # rows by reason


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """A study as `read_data` understood it."""

    source: str  # the file's name, for messages
    ids: np.ndarray  # one label a subject, in order of first appearance
    rows: Rows
    frame: pd.DataFrame  # the kept rows in file order under their own headers; the index holds their line numbers
    carry_forward: bool = False  # a covariate holds until the next row, rather than since the one before
    unit: str = "line"  # what the index of `frame` counts; a DataFrame's "row" is its own integer label or position
    roles: dict[str, str] = field(default_factory=dict)  # keyword of `read_data`: header
    skipped: dict[str, int] = field(default_factory=dict)
    bound: np.ndarray | None = None  # LIMIT in the order of `rows`, also on quantified rows; NaN where there is none
    endpoints: tuple[str, ...] = ()  # the names in DVID on observations, sorted without regard to case; () for numbers
    logged: dict[int, float] = field(default_factory=dict)  # `rows.dvid`: base, where values and limits are logarithms
    notes: tuple[str, ...] = ()  # what the reader converted
    planned_lloq: np.ndarray | None = None  # as stated on any row, also one without a value; NaN where none is
    _numbers: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def where(self, row: int) -> str:
        """The place of an entry of `rows`, as in "study.csv line 214 (ID 17)"."""
        number = self.frame.index[self.rows.position[row]]
        return f"{self.source} {self.unit} {number} (ID {self.ids[self.rows.subject[row]]})"

    def column(self, name: str) -> np.ndarray | None:
        """A numeric column in the order of `rows`, NaN where missing; None if there is no such column."""
        if name not in self._numbers:
            if (header := self._header(name)) is None:
                return None
            values, text = (part[self.rows.position] for part in cells.parse(self.frame[header]))
            if (junk := text | np.isinf(values)).any():
                row = int(junk.argmax())
                cell = self.frame[header].iloc[self.rows.position[row]]
                coding = f"Code this text column as numbers, as in frame[{header!r}] = frame[{header!r}] == {cell!r}."
                mend = cells.advice(cell, coding) if np.isnan(values).all() else cells.advice(cell)
                raise DataError(f"{self.where(row)}: {header} is {cells.show(cell)}, not a finite number. {mend}")
            values.flags.writeable = False
            self._numbers[name] = values
        return self._numbers[name]

    def baseline(self, name: str) -> np.ndarray:
        """Each subject's first value of a numeric column, in event order and on any kind of row; ordered as `ids`."""
        values = self.column(name)
        if values is None:
            raise DataError(f"{self.source} has no column {name!r}. Its columns are {', '.join(self.columns)}.")
        first = pd.Series(values).groupby(self.rows.subject).first().to_numpy(copy=True)
        if (absent := np.isnan(first)).any():
            place = self.where(int(absent[self.rows.subject].argmax()))
            raise DataError(f"{place}: {name} is missing on every row of this ID. Fill it in on at least one.")
        return first

    def median(self, name: str) -> float:
        """The median of `baseline(name)`, in which each subject counts once."""
        return float(np.median(self.baseline(name)))

    def labels(self, name: str) -> np.ndarray:
        """Any column in the order of `rows`, as integers, floats or text. Missing is NaN, or None among text."""
        header = self._header(name) or names.require(name, self.columns, self.source)
        if header == self.roles.get("id"):
            return self.ids[self.rows.subject]
        if self.endpoints and header == self.roles["dvid"]:
            return spelled(self.frame[header], self.endpoints)[self.rows.position]
        if (broken := cells.broken(self.frame[header])[self.rows.position]).any():
            row = int(broken.argmax())
            cell = self.frame[header].iloc[self.rows.position[row]]
            raise DataError(f"{self.where(row)}: {header} is {cells.show(cell)}. {cells.advice(cell)}")
        return cells.labels(self.frame[header])[self.rows.position]

    def _header(self, name: str) -> str | None:
        role = next((role for role, usual in names.HEADERS.items() if usual[0] == name.upper()), "")
        return names.find(name, self.columns, self.source) or self.roles.get(role)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The headers."""
        return tuple(self.frame.columns)

    @property
    def n_subjects(self) -> int:
        return len(self.ids)

    @cached_property
    def log_base(self) -> np.ndarray:
        """The base on the rows of a logged endpoint and NaN elsewhere, in the order of `rows`."""
        base = np.full(len(self.rows.dvid), np.nan)
        for number, value in self.logged.items():
            base[self.rows.dvid == number] = value
        return base

    @cached_property
    def counts(self) -> Counts:
        rows = self.rows
        kinds = np.isin(rows.evid, (1, 4)), ~np.isnan(rows.dv), rows.cens == 1, rows.cens == -1
        doses, quantified, below, above = (int(kind.sum()) for kind in kinds)
        return Counts(self.n_subjects, doses, quantified, below, above, dict(self.skipped))

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the IDs, the events in `rows`, `carry_forward`, `endpoints` and `logged`; not of covariates."""
        state = hashlib.sha256(repr((self.ids.astype(str).tolist(), self.carry_forward)).encode())
        for name, values in self.rows._asdict().items():
            if name != "position":  # adding 0 and rewriting NaN leave each value one bit pattern
                state.update(np.where(np.isnan(values), np.nan, values + 0.0).astype("<f8").tobytes())
        if self.endpoints or self.logged:  # saved fits hold digests, so what is unused must leave no trace
            state.update(repr(([name.casefold() for name in self.endpoints], sorted(self.logged.items()))).encode())
        return state.hexdigest()

    def __repr__(self) -> str:
        return describe(self)

    def to_frame(self) -> pd.DataFrame:
        """The study in the NONMEM layout and in file order. A censored row has its limit in DV."""
        return nonmem_frame(self)

    def assay_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper limits at which to censor new values, in the order of `rows`; infinite where none is known.

        An observation without a stated limit borrows one from the censored rows of its endpoint: its own subject's,
        unless its value lies beyond that, and otherwise the most lenient in the study.
        """
        return self._assay_limits

    @cached_property
    def _assay_limits(self) -> tuple[np.ndarray, np.ndarray]:
        return _borrow(self.rows, self.rows.lloq, 1), -_borrow(self.rows, -self.rows.uloq, -1)

    def with_values(self, values: np.ndarray) -> "Data":
        """This study with `values` (in the order of `rows`) as its observations, censored at `assay_limits()`."""
        values, observed = np.asarray(values, dtype=float), self.rows.evid == 0
        if values.shape != observed.shape:
            raise DataError(f"with_values needs shape {observed.shape}, one value a row, not {values.shape}.")
        if (bad := observed & ~np.isfinite(values)).any():
            raise DataError(f"{self.where(int(bad.argmax()))}: the new value is {values[bad][0]}. It must be finite.")
        values, (lloq, uloq) = np.where(observed, values, np.nan), self.assay_limits()
        cens = np.where(values < lloq, 1, -(values > uloq).astype(np.int64))
        bound = np.full(len(values), np.nan) if self.bound is None else self.bound
        bound = np.where((cens != 0) & (cens * (values - bound) <= 0), np.nan, bound)
        rows = self.rows._replace(
            dv=np.where(cens == 0, values, np.nan),
            cens=cens,
            lloq=lloq,
            uloq=uloq,
            flagged_missing=np.zeros_like(observed),
            **intervals(cens, lloq, uloq, bound),
        )
        frame, roles = rewritten(self, rows, bound)
        return replace(self, rows=rows, frame=frame, roles=roles, bound=None if self.bound is None else bound)


def _borrow(rows: Rows, stated: np.ndarray, side: int) -> np.ndarray:
    """Fill the gaps in lower limits; with `side` -1, in upper limits whose sign has been turned."""
    limit, censored = stated.copy(), rows.cens == side
    value = side * np.where(rows.cens == -side, rows.lower if side == 1 else rows.upper, rows.dv)
    for dvid in np.unique(rows.dvid[censored]):
        known, gap = censored & (rows.dvid == dvid), (rows.evid == 0) & (rows.dvid == dvid) & np.isinf(stated)
        lowest = np.full(rows.subject[-1] + 1, np.inf)
        np.minimum.at(lowest, rows.subject[known], stated[known])
        own = lowest[rows.subject[gap]]
        limit[gap] = np.where(own <= value[gap], own, lowest.min())
    return limit
