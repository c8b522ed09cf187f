"""The dose rows of a study as sorted events, built once on the host.

An event is a moment at which the input changes: a dose starts, an infusion ends, the system is reset or put at steady
state. A period is a run of rows that share a history; a subject's first row, a reset and SS = 1 each begin one.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxbql.data.dataset import Data, Rows

BOLUS, RATE, DURATION, MODEL_RATE, MODEL_DURATION = range(5)
LONGEST_DELAY = 32  # dosing intervals, of a steady-state dose whose washout is sampled for longer than that
_AMPLE = 1e9  # the room of a regimen whose repeats reach its last record
_TIED_BY_SUMS = 1e-9  # of the time since a dose: what repeating a rounded interval can add up to
_TIED_BY_STORAGE = 1e-15  # of the time itself: a few roundings


class Places:
    """The first row of each route, for messages. All instances are alike, so that no row keys a compilation."""

    def __init__(self, rows: dict[tuple[int, int], str]) -> None:
        self.rows = rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Places)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Places"


class Features(NamedTuple):
    """Static facts of a data set, so that code for what it lacks is never traced."""

    routes: tuple[tuple[int, int], ...]  # every (compartment, kind of dose) that occurs
    resets: bool
    steady: int  # no subject has more steady-state rows; a power of two, so that similar studies share kernels
    repeats: bool  # some dose has ADDL
    superposed: bool  # some dose has SS = 2
    crossover: bool  # there are resets, and no period has more than one dose, which is a bolus
    carry_forward: bool
    places: Places

    def compartments(self, *kinds: int) -> list[int]:
        """The compartments that receive doses of these kinds, or of any kind."""
        return sorted({cmt for cmt, kind in self.routes if kind in kinds or not kinds})

    @property
    def infused(self) -> list[int]:
        return self.compartments(RATE, DURATION, MODEL_RATE, MODEL_DURATION)


class Schedule(NamedTuple):
    """Every subject's events. Indices are relative to the subject, and arrays that no feature needs are left out.

    Records have `passed` (how many events precede them), `origin` (the time of the subject's first row) and `clock`.
    The clock runs on across resets and gives tied entries distinct values; it serves only to order them.

    Events have `time` and `clock` (the dose's own, also for an infusion's end), `amt`, `cmt`, `row`; with infusions
    `rate`, `duration` and `end`; with resets `reset`, `horizon` (a delay that outlasts the period) and `record` (the
    period's last); with steady state `steady`, `ii`, `spare` (how many intervals past the row's last dose) and `room`
    (the most there are).
    """

    features: Features
    per_record: dict[str, np.ndarray]
    per_event: dict[str, np.ndarray]
    event_subject: np.ndarray

    def limits_delays(self) -> np.ndarray:
        """The subjects in which a steady-state dose that is delayed for long enough would run out of repeats."""
        room = self.per_event.get("room", np.full(len(self.event_subject), _AMPLE))
        return np.unique(self.event_subject[(room > 0) & (room < _AMPLE)])


class Dosing(NamedTuple):
    """One subject's padded share of a `Schedule`, in float64. `valid` is 0 on padded events."""

    features: Features
    per_record: dict[str, Array]
    per_event: dict[str, Array]
    valid: Array


class _Events(NamedTuple):
    row: np.ndarray  # the row that asks for the event
    time: np.ndarray
    before: np.ndarray  # the first row that sees it
    stage: np.ndarray  # among events before one row: _IMPLIED, then _MARKER, then _STATED
    repeat: np.ndarray  # 0 for the stated dose, then 1, 2, ...

    def take(self, index: np.ndarray) -> "_Events":
        return _Events(*(field[index] for field in self))

    def join(self, other: "_Events") -> "_Events":
        return _Events(*map(np.concatenate, zip(self, other, strict=True)))


_IMPLIED, _MARKER, _STATED = range(3)


def periods(rows: Rows) -> np.ndarray:
    """Each row's period, numbered through the whole study."""
    return np.cumsum((np.diff(rows.subject, prepend=-1) != 0) | (rows.evid >= 3) | (rows.ss == 1)) - 1


def build_schedule(data: Data, records: np.ndarray, *, delays: bool = False) -> Schedule:
    """The events that can affect `records`, an ascending index into `data.rows`.

    `delays` says that the model's parameters move the doses in time, so that a steady state needs spare repeats.
    """
    rows = data.rows
    period = periods(rows)
    first = np.diff(rows.subject, prepend=-1) != 0
    reset = (np.diff(period, prepend=-1) != 0) & ~first
    last = np.full(len(rows.time), -1)  # by period, the row of its last record
    last[period[records]] = records
    doses = np.flatnonzero((rows.evid == 1) | (rows.evid == 4))
    features = _features(data, doses, period, resets=bool(reset.any()))

    events, room = _doses(rows, doses, period, last, delays)
    if features.resets or features.steady:
        row = np.flatnonzero(reset | (rows.ss > 0))
        events = events.join(_Events(row, rows.time[row], row, np.full_like(row, _MARKER), np.zeros_like(row)))
    events = events.take(events.before <= last[period[events.row]])

    subject_start, period_start = np.flatnonzero(first), np.flatnonzero(first | reset)
    period_end = rows.time[np.append(period_start, len(first))[1:] - 1]
    width = np.ceil(period_end - rows.time[period_start]) + 1
    offset = np.cumsum(width) - width
    offset -= offset[period[subject_start[rows.subject[period_start]]]] - 1

    def clock(row: np.ndarray, time: np.ndarray, rank: np.ndarray) -> np.ndarray:
        value = offset[period[row]] + (time - rows.time[period_start[period[row]]])
        return (value.view(np.int64) + rank - 4 * subject_start[rows.subject[row]]).view(np.float64)

    per_event = {"clock": clock(events.row, events.time, 4 * events.before + events.stage)}
    moment = events.time
    if features.infused:
        start = np.flatnonzero((events.stage != _MARKER) & ((rows.rate != 0) | (rows.duration > 0))[events.row])
        ends = events.take(start)
        stop = ends.time + infusion_lengths(rows, ends.row)
        moment = np.append(moment, stop)
        per_event["clock"] = np.append(per_event["clock"], per_event["clock"][start])
        per_event["end"] = np.arange(len(moment)) >= len(events.row)
        before = _first_after(rows, period, ends.row, stop)
        events = events.join(ends._replace(before=before, stage=np.full_like(start, _IMPLIED)))
    order = np.lexsort((moment, 4 * events.before + events.stage))
    events, per_event = events.take(order), {name: value[order] for name, value in per_event.items()}

    row, marker = events.row, events.stage == _MARKER
    event_subject = rows.subject[row]
    per_event |= {"time": events.time, "amt": np.where(marker & (rows.ss[row] == 0), 0, rows.amt[row])}
    if len(features.compartments()) > 1:
        per_event["cmt"] = rows.cmt[row]
    if len(records) == len(first):
        per_event["row"] = row - subject_start[event_subject]
    if features.infused:
        per_event |= {"rate": rows.rate[row], "duration": rows.duration[row]}
    if features.resets:
        per_event |= {"reset": marker & reset[row], "horizon": period_end[period[row]] - events.time + 0.5}
        earliest = np.searchsorted(records, subject_start[event_subject])
        per_event["record"] = np.searchsorted(records, last[period[row]]) - earliest
    if features.steady:
        steady = rows.ss[row] > 0
        per_event |= {"steady": marker & steady, "ii": rows.ii[row] * steady, "room": room[row]}
        per_event["spare"] = events.repeat - rows.addl[row]

    subject = rows.subject[records]
    earlier = np.searchsorted(event_subject, np.arange(len(subject_start)))
    per_record = {
        "passed": np.searchsorted(events.before, records, side="right") - earlier[subject],
        "origin": rows.time[subject_start][subject],
        "clock": clock(records, rows.time[records], 4 * records + 3),
    }
    return Schedule(features, per_record, per_event, event_subject)


def _features(data: Data, doses: np.ndarray, period: np.ndarray, *, resets: bool) -> Features:
    rows, rate = data.rows, data.rows.rate[doses]
    without_rate = np.where(rows.duration[doses] > 0, DURATION, BOLUS)
    kind = np.where(rate == 0, without_rate, np.where(rate > 0, RATE, 2 - rate)).astype(int)
    codes, index = np.unique(5 * rows.cmt[doses] + kind, return_index=True)
    places = {divmod(int(code), 5): data.where(int(row)) for code, row in zip(codes, doses[index], strict=True)}
    most = int(np.bincount(rows.subject, rows.ss > 0).max())
    steady = most and 1 << (most - 1).bit_length()
    repeats, superposed = bool(rows.addl.any()), bool((rows.ss == 2).any())
    crossover = bool(resets and not (steady or repeats or kind.any()) and np.diff(period[doses]).all())
    return Features(tuple(places), resets, steady, repeats, superposed, crossover, data.carry_forward, Places(places))


def _doses(
    rows: Rows, doses: np.ndarray, period: np.ndarray, last: np.ndarray, delays: bool
) -> tuple[_Events, np.ndarray]:
    """The stated doses, their repeats up to the period's last record, and by row the room for spare ones.

    A steady-state regimen whose lag and duration pass II goes on giving drug after its last interval. Spare repeats
    hold a place for that; the model's parameters decide which of them act.
    """
    doses = doses[(rows.ss[doses] == 0) | (rows.amt[doses] > 0)]  # a constant infusion stops at its own row
    zeros = np.zeros_like(doses)
    stated = _Events(doses, rows.time[doses], doses, zeros + _STATED, zeros)
    room = np.full(len(rows.time), _AMPLE)
    row = doses[(rows.ii[doses] > 0) & ((rows.addl[doses] > 0) | (rows.ss[doses] > 0))]
    if not len(row):
        return stated, room

    ii = rows.ii[row]
    overlap = np.ceil(infusion_lengths(rows, row) / ii)
    spare = np.where(rows.ss[row] > 0, 2 * overlap + (LONGEST_DELAY if delays else 1), 0)
    final = np.maximum(last[period[row]], row)
    span = rows.time[final] - rows.time[row]
    fit = np.floor(span / ii)
    room[row] = np.where(fit > rows.addl[row] + spare, spare, _AMPLE)
    repeats = np.minimum(rows.addl[row] + spare, fit).astype(int)
    row = np.repeat(row, repeats)
    count = np.arange(1, len(row) + 1) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    time = rows.time[row] + count * rows.ii[row]
    before = _first_after(rows, period, row, time)
    time = np.maximum(time, rows.time[before - 1])
    return stated.join(_Events(row, time, before, np.full_like(row, _IMPLIED), count)), room


def infusion_lengths(rows: Rows, row: np.ndarray) -> np.ndarray:
    """The lengths of infusions as far as the data state them, else 0."""
    rate = rows.rate[row]
    return np.divide(rows.amt[row], rate, out=rows.duration[row].astype(float), where=rate > 0)


def _first_after(rows: Rows, period: np.ndarray, row: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The first row past `time` in the period of `row`. Times that differ by rounding alone count as tied."""
    slack = _TIED_BY_SUMS * (time - rows.time[row]) + _TIED_BY_STORAGE * np.abs(time)
    # Complex numbers sort by their real part, then by their imaginary part.
    return np.searchsorted(period + 1j * rows.time, period[row] + 1j * (time + slack), side="right")
