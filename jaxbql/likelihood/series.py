"""Which rows are correlated with which: a study's series, each independent of the others given the random effects."""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxbql.data import Data
from jaxbql.errors import ModelError
from jaxbql.likelihood import chain, factored
from jaxbql.likelihood.methods import refuse_rows, resets
from jaxbql.modeling.correlations import Decay, Pattern
from jaxbql.modeling.terms import CENSORED, SKIP

MOST_LINKED = 1000  # censored records of one subject that are correlated with a later one; each is a dimension


def algebra(pattern: Pattern) -> ModuleType:
    """The module that lays out, scores and simulates such series."""
    return chain if pattern.markov else factored


def numbered(*keys: np.ndarray) -> np.ndarray:
    """One number for each combination of the keys."""
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()


def _column(data: Data, model: str, name: str, needed: np.ndarray) -> np.ndarray:
    if (values := data.column(name)) is None:
        raise ModelError(
            f"{model}() has Serial(by={name!r}), but {data.source} has no such column. "
            f"It has: {', '.join(data.columns)}."
        )
    refuse_rows(
        data, needed & np.isnan(values), f"{name} is missing, and Serial reads it. Fill it in, or remove the row."
    )
    return np.nan_to_num(values)


class Series(NamedTuple):
    """The series of one `Serial` or `Joint`."""

    pattern: Pattern
    number: np.ndarray  # for each row, its series, or -1
    place: np.ndarray  # and its place in the pattern

    @classmethod
    def of(cls, data: Data, model: str, pattern: Pattern, place: np.ndarray, endpoint: np.ndarray) -> "Series":
        """`place` is that of each record's law among the correlated ones, or -1. `endpoint` tells series apart."""
        rows, own = data.rows, place >= 0
        if isinstance(pattern, Decay):
            along = rows.time if pattern.by in (None, "TIME") else _column(data, model, str(pattern.by), own)
            return cls(pattern, np.where(own, numbered(resets(data), endpoint), -1), along)
        # Replicates at one time are paired in the order of their rows.
        alike = numbered(resets(data), rows.time, np.where(own, place, -1))
        order = np.argsort(alike, kind="stable")
        ordered, replicate = alike[order], np.empty_like(order)
        replicate[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
        return cls(pattern, np.where(own, numbered(resets(data), rows.time, replicate), -1), np.maximum(place, 0))

    def by_size(self) -> Iterator[np.ndarray]:
        """The rows (series, size) of all series of one size, in the order of their places."""
        rows = np.flatnonzero(self.number >= 0)
        order = np.lexsort((self.place[rows], self.number[rows]))
        rows = rows[order]
        number = self.number[rows]
        sizes = np.bincount(number)[number]
        for size in np.unique(sizes):
            yield rows[sizes == size].reshape(-1, size)

    def arrange(self, data: Data, rows: np.ndarray, role: np.ndarray) -> dict[str, np.ndarray]:
        """What kernels need for subjects whose records (subjects, records) are these rows, in these roles."""
        number = np.where(role == SKIP, -1, self.number[rows])
        censored = (role == CENSORED) & (number >= 0)
        if not self.pattern.markov:
            for marked, most, kind in (
                (number >= 0, factored.MOST_RECORDS, "records"),
                (censored, factored.MOST_CENSORED, "censored records"),
            ):
                series = numbered(np.nonzero(marked)[0], number[marked])
                problem = (
                    f"this series has over {most} {kind}, the limit for a Serial with power= or share=. Leave those "
                    "out, which has no such limit, or thin the records."
                )
                sizes = np.bincount(series)[series]
                long = rows[marked][sizes > most]
                refuse_rows(data, np.isin(np.arange(len(self.number)), long), problem, ModelError)
        return algebra(self.pattern).arrange(number, self.place[rows], censored)

    def refuse_faults(self, data: Data, values: np.ndarray) -> None:
        """Raise unless each subject's `values` (subjects, k) give its series a valid correlation matrix."""
        by_row, checked = values[data.rows.subject], set()
        for rows in self.by_size():
            for own in rows:
                value, place = by_row[own[0]], self.place[own]
                if (key := (value.tobytes(), place.tobytes())) not in checked:
                    checked.add(key)
                    if problem := self.pattern.fault(value) or self._singular(data, value, own):
                        raise ModelError(f"{data.where(own[0])}: {problem}")

    def _singular(self, data: Data, values: np.ndarray, rows: np.ndarray) -> str | None:
        if not isinstance(self.pattern, Decay):
            return None
        if values[2] == 1 and len(ties := np.flatnonzero(np.diff(self.place[rows]) == 0)):
            tie = int(ties[0])
            raise ModelError(
                f"{data.where(rows[tie])} and {data.where(rows[tie + 1])} are at the same "
                f"{self.pattern.by or 'time'}, so Serial would make their residuals equal. Give it a share= below 1, "
                "which leaves each record an independent part."
            )
        if values[1] > 1 and np.linalg.eigvalsh(factored.matrix(self.pattern, values, self.place[rows]))[0] < 1e-13:
            return (
                "the correlation matrix of this series is not positive definite, within rounding. Give Serial a "
                "share= below 1, or a smaller power= or phi."
            )
        return None

    def correlate(self, data: Data, values: np.ndarray, z: np.ndarray) -> None:
        """Give independent standard normal z (draws, rows) this correlation, in place."""
        for rows in self.by_size():
            subjects = data.rows.subject[rows]
            own = values[subjects[:, 0]].T
            z[:, rows] = algebra(self.pattern).correlate(self.pattern, own, self.place[rows], z[:, rows])


def arrange(links: list[Series], data: Data, rows: np.ndarray, role: np.ndarray) -> tuple[dict[str, np.ndarray], int]:
    """`Series.arrange` for each, with a uniform's number for each slot that is "drawn"; and the most that one needs."""
    arrays: dict[str, np.ndarray] = {}
    used = np.zeros((len(rows), 1))
    for k, series in enumerate(links):
        own = series.arrange(data, rows, role)
        drawn = own["drawn"].reshape(len(rows), own["drawn"][0].size)
        own["uniform"] = ((used + drawn.cumsum(1) - 1) * drawn).reshape(own["drawn"].shape)
        used = used + drawn.sum(1, keepdims=True)
        arrays |= {f"series {k} {name}": array for name, array in own.items()}
    if used.max() > MOST_LINKED:
        raise ModelError(
            f"{data.where(rows[used.argmax(), 0])}: this subject has over {MOST_LINKED:,} censored records that are "
            "correlated with a further one, which is the limit. Thin the records, or remove the correlation."
        )
    return arrays, int(used.max())
