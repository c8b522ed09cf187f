"""Which rows of the data file are BQL records that the run left out, or took as measured."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxbql.data import cells
from jaxbql.data.censoring import BELOW, flag_values, written_values
from jaxbql.data.names import HEADERS
from jaxbql.errors import DataError
from jaxbql.nonmem.datafile import DataFile, Removal, as_numbers
from jaxbql.nonmem.translation import Translation

AS_MEASURED = "taken as measured"
_MOST_CODES = 10  # a column with more values than this holds no reasons for leaving rows out


class BqlRecords:
    """Arrays have an entry for each line in `file.cells`."""

    def __init__(self, file: DataFile, translation: Translation, options: Mapping[str, Any]) -> None:
        self._file, self._translation, self._options = file, translation, options
        lines, table, scoring = file.cells.index, translation.table, translation.scoring

        def spread(values: np.ndarray) -> np.ndarray:
            return lines.isin(table.lines[values])

        self._records = (
            ~file.comments & ~np.isnan(self._numbers("ID")) & (file.cells[file.places["ID"]] != "").to_numpy()
        )
        normal = np.isin(scoring.dvid, [dvid for role, dvid in scoring.laws if role == "mean"])
        self._measured = spread(table.observed & normal & (scoring.cens == 0))
        self._scored = spread(table.observed)
        self._dv, self._side, _ = written_values(file.cells[file.places["DV"]])
        self.limits = self._limits()
        self._flag = self._flag_column()

    def _numbers(self, label: str) -> np.ndarray:
        file = self._file
        return as_numbers(file.cells[file.places[label]]) if label in file.names.values() else np.zeros(len(file.cells))

    def _column(self, role: str) -> pd.Series | None:
        given = self._options.get(role)
        if isinstance(given, str):
            if (column := self._file.column(given)) is None:
                raise DataError(f"{self._file.path.name} has no column {given!r} for {role}=. Give a label of $INPUT.")
            return column
        return next((column for name in HEADERS[role] if (column := self._file.column(name)) is not None), None)

    def _flag_column(self) -> np.ndarray | None:
        column = self._column("blq")
        column = self._column("cens") if column is None else column
        return None if column is None else flag_values(column, BELOW) == 1

    def _limits(self) -> np.ndarray:
        given, limits = self._options.get("lloq"), np.full(len(self._dv), np.nan)
        if isinstance(given, Mapping) and all(isinstance(limit, Real) for limit in given.values()):
            column = self._translation.scoring.column
            codes = self._numbers(column) if column else np.ones(len(limits))
            limits = pd.Series(codes).map(given).to_numpy(float)
        elif isinstance(given, Real):
            limits[:] = given
        elif not isinstance(given, str | None):
            raise DataError(f"lloq= takes a number, a column's label or {{endpoint: number}}, not {given!r:.60}.")
        elif (stated := self._column("lloq")) is not None:
            limits = cells.parse(stated)[0]
        return np.where((self._side == 1) & ~np.isnan(self._dv), self._dv, limits)

    def table(self) -> pd.DataFrame:
        """By line: ID, TIME, the limit, and what the run did with the row. A row that is no sample has no limit."""
        file, sample = self._file, self._samples()
        under = self._dv < self.limits
        self._refuse_misfit(under & self._measured)
        # An MDV row with nothing or 0 in DV may just be missing, unless something else says that it is BQL.
        hinted = sample & under & ((self._dv != 0) | ~file.kept)
        flagged = self._records & ((self._side == 1) | (hinted if self._flag is None else self._flag))
        reason = np.full(len(flagged), "", object)
        reason[file.kept & sample & ~self._scored] = "MDV = 1"
        reason[self._measured] = AS_MEASURED
        wanted = flagged | (self._measured & under)
        for removal in file.removals:
            reason[removal.rows] = removal.words
            wanted &= ~removal.rows | self._only_bql(removal, flagged)
        # Doses and other rows come back only with a subject that was left out whole.
        subject = self._numbers("ID")
        wanted &= (reason != "") & (sample | ~np.isin(subject, subject[file.kept]))
        if (unknown := wanted & sample & np.isnan(self.limits)).any():
            raise DataError(
                f"{file.path.name} line {file.cells.index[unknown][0]}: {unknown.sum():,} BQL records, from this one "
                "on, have no limit of quantification. Give it on the scale of DV, as in --read lloq=0.1, or name its "
                "column, as in --read lloq=LOQ."
            )
        shown = {label: file.cells[file.places[label]] for label in ("ID", "TIME") if label in file.places}
        table = pd.DataFrame(shown | dict(limit=np.where(sample, self.limits, np.nan), reason=reason))
        return table[wanted].rename_axis("line")

    def _samples(self) -> np.ndarray:
        """A row with EVID = 2 counts if it is in a compartment that was sampled."""
        if not self._translation.table.dosed:
            return self._records
        evid, cmt = self._numbers("EVID"), self._numbers("CMT")
        dose = (self._numbers("AMT") != 0) | (self._numbers("RATE") != 0)
        return self._records & ~dose & ((evid == 0) | ((evid == 2) & np.isin(cmt, cmt[self._scored])))

    def _only_bql(self, removal: Removal, flagged: np.ndarray) -> np.ndarray:
        """Where this removal is for being BQL: it removes nothing else, or nothing else with that row's code."""
        removed = removal.rows & self._records
        codes = self._file.cells[self._file.places[removal.label]] if removal.label else None
        if codes is None or removal.label == "TIME" or codes[self._records].nunique() > _MOST_CODES:
            return np.full(len(flagged), flagged[removed].all())
        return ~codes.isin(codes[removed & ~flagged]).to_numpy()

    def _refuse_misfit(self, under: np.ndarray) -> None:
        """A limit that measured values fall under is more likely in the wrong unit than a sign of imputed values."""
        unflagged = under if self._flag is None else under & ~self._flag
        logged = self._translation.logged or self._options.get("logged")
        if unflagged.any() and (logged or unflagged.sum() > self._measured.sum() / 2):
            raise DataError(
                f"{self._file.path.name} line {self._file.cells.index[unflagged][0]}: {unflagged.sum():,} measured "
                f"values lie under the limit {self.limits[unflagged][0]:g}. Give the limit on the scale of DV"
                + (", which holds logarithms." if logged else ".")
            )

    def stated(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The converted records with each sample's limit, so that simulated values are censored as the data were."""
        limits = pd.Series(self.limits, self._file.cells.index).reindex(frame.index)
        censored = frame.get("CENS", 0 * frame["MDV"]) == 1
        return frame.assign(LLOQ=frame["DV"].where(censored, limits.where(frame["DV"] >= limits)))
