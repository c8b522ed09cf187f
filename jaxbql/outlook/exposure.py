"""AUC, Cmax and trough over a window, from predictions on a grid that follows the doses."""

from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import NamedTuple

import numpy as np

from jaxbql.errors import ModelError
from jaxbql.likelihood.at_nodes import NodeValues
from jaxbql.likelihood.study import Study
from jaxbql.outlook import timing
from jaxbql.quadrature.running import TILE

MEASURES = ("AUC", "Cmax", "Cmin", "Ctrough")
MOST_ROWS = 10_000  # of one subject, at which thousands of nodes are evaluated
_TOLERANCE = 0.003  # on the relative gap between the grid and half of it, in AUC and Cmax
_POWER = 3  # of the grading, for the fast phase that follows a dose
_FIRST_STEPS, _LEAST_STEPS = 64, 16  # in the whole window, and between two doses
_PILOTS = 32  # subjects on which the grid is chosen


class Key(NamedTuple):
    """One of a subject's quantities. Where a name has several, they count from 1 and start at these times."""

    name: str
    number: int = 1
    time: float = np.nan


class _Grid(NamedTuple):
    number: int  # of the run, within its subject
    start: float
    times: np.ndarray  # (spans, steps + 1)
    rows: np.ndarray  # (channels, times)


class Exposure:
    """The window applies anew wherever a subject's time restarts, and begins no earlier than the first row then."""

    def __init__(self, study: Study, x: np.ndarray, window: object) -> None:
        start, end = _checked(window)
        if not timing.follows_time(study):
            raise ModelError(f"{study.model.name}() predicts only at its records, so it has no exposure over a window.")
        data, channels, runs = study.data, timing.channels_of(study), timing.runs_of(study.data)
        self._suffixes = [f"({channel.label})" if len(channels) > 1 else "" for channel in channels]
        self._bases = [data.logged.get(channel.dvid) for channel in channels]
        self.names = [name + suffix for suffix in self._suffixes for name in MEASURES]
        spans, counts = [], np.zeros(data.n_subjects, int)
        for run in runs:
            counts[run.subject] += 1
            bound = study.snapshot.usage.dosed or counts[run.subject] > 1
            if (first := max(start, data.rows.time[run.rows.start]) if bound else start) < end:
                spans.append((run, counts[run.subject], timing.breaks(data, run, first, end)))
        if not spans:
            raise ModelError(f"window= ends at {end:g}, before any subject's first row. Give it in the data's times.")
        pieces = np.bincount([run.subject for run, *_ in spans], [len(edges) - 1 for *_, edges in spans])
        most = len(channels) * int(pieces.max())  # between doses, for one subject
        if most * (_LEAST_STEPS + 1) > MOST_ROWS:
            raise ModelError(f"window= holds over {MOST_ROWS // (_LEAST_STEPS + 1)} doses and endpoints. Shorten it.")

        steps = max(_FIRST_STEPS >> (most // len(channels) - 1).bit_length(), _LEAST_STEPS)
        while True:
            times = [(run, timing.graded(data, run, edges, steps, _POWER)) for run, _, edges in spans]
            self.study, rows = timing.at_times(study, times)
            self.values = NodeValues(self.study, x)
            self._grids = defaultdict(list)
            for (run, number, edges), (_, own), places in zip(spans, times, rows, strict=True):
                self._grids[run.subject].append(_Grid(number, edges[0], own, places))
            self.error = self._pilot_error()
            if not self.error > _TOLERANCE or most * (2 * steps + 1) > MOST_ROWS:
                break
            factor = 4 if self.error > 4 * _TOLERANCE and most * (4 * steps + 1) <= MOST_ROWS else 2
            steps *= factor

    @property
    def caution(self) -> str:
        """For the end of a verdict."""
        return f" AUC and Cmax may be off by {self.error:.1%}: shorten the window." if self.error > _TOLERANCE else ""

    def at_nodes(self, subjects: np.ndarray, nodes: list[np.ndarray]) -> list[dict[Key, np.ndarray]]:
        return [self.of(subject, *own) for subject, own in self._predictions(subjects, nodes)]

    def of(self, subject: int, rows: np.ndarray, predictions: np.ndarray) -> dict[Key, np.ndarray]:
        """From predictions (rows, draws) on these ascending rows of `study`, which include all of the subject's."""
        found: dict[Key, np.ndarray] = {}
        for grid, suffix, curves in self._curves(subject, rows, predictions):
            values = _area(grid.times, curves), curves.max((0, 1)), curves.min((0, 1)), curves[-1, -1]
            keys = (Key(name + suffix, grid.number, grid.start) for name in MEASURES)
            found |= dict(zip(keys, values, strict=True))
        return found

    def _predictions(
        self, subjects: np.ndarray, nodes: list[np.ndarray]
    ) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
        for subject, own in zip(subjects, self.values("predictions", subjects, nodes), strict=True):
            slots, rows = self.values.records(subject)
            yield subject, (rows, own[slots])

    def _curves(
        self, subject: int, rows: np.ndarray, predictions: np.ndarray
    ) -> Iterator[tuple[_Grid, str, np.ndarray]]:
        """For each run and channel, an array (spans, steps + 1, draws) on the measured scale."""
        for grid in self._grids[subject]:
            for suffix, base, own in zip(self._suffixes, self._bases, grid.rows, strict=True):
                curves = predictions[np.searchsorted(rows, own)].reshape(*grid.times.shape, -1)
                yield grid, suffix, base**curves if base else curves

    @np.errstate(invalid="ignore", divide="ignore")
    def _pilot_error(self) -> float:
        """The largest among some subjects, each averaged over the population's effects."""
        subjects = np.array(list(self._grids))
        subjects = subjects[:: -(-len(subjects) // _PILOTS)]
        u = np.random.default_rng(0).standard_normal((max(self.study.effects, 1), TILE))
        errors = [0.0]
        for subject, own in self._predictions(subjects, [u] * len(subjects)):
            for grid, _, curves in self._curves(subject, *own):
                peaks = (curves[:, first::2].max((0, 1)) for first in (0, 1))
                area, size = _area(grid.times, curves), _area(grid.times, np.abs(curves))
                gaps = (
                    (area - _area(grid.times[:, ::2], curves[:, ::2])) / size,
                    np.subtract(*peaks) / np.abs(curves).max((0, 1)),
                )
                errors += [np.abs(np.nan_to_num(gap)).mean() for gap in gaps]
        return max(errors)


def _checked(window: object) -> tuple[float, float]:
    ends = list(window) if isinstance(window, tuple | list | np.ndarray) else []
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ModelError(f"window= is {window!r}. Give a start and a later end, as in window=(0, 24).")
    return float(ends[0]), float(ends[1])


def _area(times: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Simpson's rule in the variable in which the times are evenly spaced."""
    steps = times.shape[1] - 1
    weights = np.resize([2.0, 4.0], steps + 1) * np.linspace(0, 1, steps + 1) ** (_POWER - 1)
    weights[-1] /= 2
    return np.einsum("s,t,stn->n", times[:, -1] - times[:, 0], weights / weights.sum(), curves)
