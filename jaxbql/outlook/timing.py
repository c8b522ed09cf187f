"""A model's predictions between the rows of its data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbql.data import Data
from jaxbql.data.sampling import Samples, clock_runs, with_samples
from jaxbql.likelihood.methods import resets
from jaxbql.likelihood.study import Study
from jaxbql.likelihood.tracing import Column
from jaxbql.pk.schedule import build_schedule, infusion_lengths
from jaxbql.runtime.smoothness import JUMPS, reaches

_APART_BY_SUMS, _APART_BY_STORAGE = 1e-8, 1e-14  # ten times what the schedule takes for a tie


class Run(NamedTuple):
    """A subject's rows until its time restarts."""

    number: int
    subject: int
    rows: slice


class Channel(NamedTuple):
    """One kind of prediction."""

    label: object  # its DVID as the data give it
    dvid: int
    cmt: int


def runs_of(data: Data) -> list[Run]:
    numbers, starts = np.unique(clock_runs(data), return_index=True)
    ends = np.append(starts[1:], len(data.rows.time))
    return [
        Run(*each[:2], slice(*each[2:])) for each in zip(numbers, data.rows.subject[starts], starts, ends, strict=True)
    ]


def phases(data: Data) -> dict[str, np.ndarray]:
    """For each row, counted from 1 within its subject: its run of the clock, and its period between resets."""
    first = np.searchsorted(data.rows.subject, data.rows.subject)
    return {name: own - own[first] + 1 for name, own in dict(run=clock_runs(data), period=resets(data)).items()}


def channels_of(study: Study) -> list[Channel]:
    """One for each law, and for each DVID or CMT on the observations that one law tells apart."""
    data, rows = study.data, study.data.rows
    pairs = np.unique(np.column_stack([rows.dvid, rows.cmt])[rows.evid == 0], axis=0).tolist() or [[1, 0]]
    if Column("CMT", first=False) not in study.snapshot.columns:
        pairs = list(dict(pairs).items())
    known = {dvid for dvid, _ in pairs}
    pairs += [(dvid, 0) for dvid in study.families if dvid not in known and dvid is not None]
    named = len(data.endpoints)
    return [
        Channel(data.endpoints[dvid - 1] if named else dvid, dvid, cmt)
        for dvid, cmt in sorted(map(tuple, pairs))
        if (None in study.families or dvid in study.families) and dvid <= (named or dvid)
    ]


def follows_time(study: Study) -> bool:
    """Whether the model says anything between its records, as one of visits or of a measured regressor does not."""
    trace = study.snapshot
    varying = {column.name for column, varies in trace.columns.items() if varies} - {"DVID", "CMT"}
    by_visit = reaches(trace.traced.jaxpr, [trace.inputs.time], JUMPS | {"eq", "gather"})
    return trace.usage.dosed or not (varying or by_visit)


def breaks(data: Data, run: Run, start: float, end: float) -> np.ndarray:
    """The times from `start` to `end`, with both, at which the data start or stop a dose or reset the system."""
    rows = data.rows
    acting = ~np.isin(rows.evid[run.rows], (0, 2))
    events = run.rows.start + np.flatnonzero(acting)
    found = [np.array([start, end])]
    for row, length in zip(events, infusion_lengths(rows, events), strict=True):
        starts = rows.time[row] + rows.ii[row] * np.arange(rows.addl[row] + 1)
        found += [starts, starts + length]
    times = np.unique(np.concatenate(found))
    return times[(times >= start) & (times <= end)]


def graded(data: Data, run: Run, edges: np.ndarray, steps: int, power: int) -> np.ndarray:
    """(spans, steps + 1): times just inside each span between `edges`, close together after its start."""
    origin = data.rows.time[run.rows.start]
    apart = _APART_BY_SUMS * abs(edges[-1] - origin) + _APART_BY_STORAGE * np.abs(edges).max()
    spans = np.column_stack([edges[:-1] + apart, edges[1:] - apart])
    if edges[0] <= origin:  # no repeated dose can fall on the first row
        spans[:1, 0] = edges[0]
    starts, ends = spans[spans[:, 0] < spans[:, 1]].T
    return starts[:, None] + (ends - starts)[:, None] * np.linspace(0, 1, steps + 1) ** power


def at_times(study: Study, times: Sequence[tuple[Run, np.ndarray]]) -> tuple[Study, list[np.ndarray]]:
    """The study sampled at these times alone, and for each run the rows (channels, times) that hold them."""
    channels = channels_of(study)
    sizes = [len(channels) * own.size for _, own in times]
    run = np.repeat([run.number for run, _ in times], sizes)
    time = np.concatenate([np.tile(own.ravel(), len(channels)) for _, own in times])
    kind = np.concatenate([np.repeat([channel[1:] for channel in channels], own.size, axis=0) for _, own in times])
    data, places = with_samples(study.data, Samples(run, time, *kind.T))
    sampled = np.zeros(len(data.rows.time), bool)
    sampled[places] = True
    by_run = [own.reshape(len(channels), -1) for own in np.split(places, np.cumsum(sizes)[:-1])]
    return Study(study.model, data, sampled, like=study), by_run


def time_after_dose(data: Data) -> np.ndarray:
    """For every row, with ADDL counted. It is NaN before the first dose, and again after a reset."""
    rows = data.rows
    schedule = build_schedule(data, np.arange(len(rows.time)))
    event, none = schedule.per_event, np.zeros(len(schedule.event_subject))
    starts = (event.get("end", none) == 0) & (event.get("spare", none) <= 0) & (event["amt"] > 0)
    decides = starts | (event.get("reset", none) > 0)
    places = np.where(decides, np.arange(len(none)), -1)
    latest = np.append(-1, np.maximum.accumulate(places))
    first = np.searchsorted(schedule.event_subject, rows.subject)
    own = latest[first + schedule.per_record["passed"]]
    given = np.append(np.where(starts, event["time"], np.nan), np.nan)
    return np.where(own >= first, rows.time - given[own], np.nan)
