"""The records that NONMEM used, as numbers, with what NM-TRAN adds to them: elapsed times, EVID and MDV."""

import numpy as np
import pandas as pd

from jaxbql.data import read_data
from jaxbql.data.sources import Table
from jaxbql.errors import DataError
from jaxbql.nonmem.datafile import DATES, DataFile, as_numbers
from jaxbql.nonmem.expressions import Leaf

_CLOCK_DECIMALS = 2  # NM-TRAN rounds the hours that it computes from clock times


class EventTable:
    """Arrays have an entry for each record, in the order of the file."""

    def __init__(self, file: DataFile, dosed: bool, date_order: str | None, limits: pd.Series | None = None) -> None:
        """`dosed`: the run has $PK. `limits` gives, by line, the limit of each further row to take as a BQL sample."""
        limits = pd.Series(dtype=float) if limits is None else limits
        cells = file.cells[file.kept | file.cells.index.isin(limits.index)]
        self.source, self.lines, self.size, self.names = file.path.name, cells.index, len(cells), file.names
        self.dosed, self.limit = dosed, limits.reindex(self.lines).to_numpy()
        self.restored = ~np.isnan(self.limit)
        self.columns: dict[str, np.ndarray] = {}
        written = {name: cells[file.places[name]] for name in dict.fromkeys(file.names.values())}
        clocks = {name for name in ("TIME", "II") if name in written and written[name].str.contains(":").any()}
        used = self.lines.isin(file.cells.index[file.kept])  # on other rows, text is a missing value
        for name, column in written.items():
            values = np.where(self.restored, self.limit, as_numbers(column)) if name == "DV" else as_numbers(column)
            if name not in clocks and (bad := np.isnan(values) & used).any():
                raise self.error(
                    bad,
                    f"{name} is {column[bad].iloc[0]!r:.40}, not a number. Correct it, or leave the line out with "
                    "IGNORE, or the column with DROP. Cells are split at commas, tabs and spaces.",
                )
            self.columns[name] = values
        if (nameless := (written["ID"] == "").to_numpy()).any():
            raise self.error(nameless, "the record has no ID. Fill it in, or start the line with #.")
        self.first = np.diff(self.columns["ID"], prepend=np.nan) != 0
        self.subject = self.first.cumsum() - 1
        self._add_kinds()
        self.starts = self.first | (self.evid >= 3)
        if date := next((label for label in DATES if label in file.places), None):
            written[date] = cells[file.places[date]]
        if "TIME" in written and (date or "TIME" in clocks):
            self._to_hours("TIME", {name: written[name] for name in ("TIME", date) if name}, date_order)
        if "II" in clocks:
            self._to_hours("II", {"II": written["II"]}, None)
        for name, (divisor, decimals) in file.divisors.items():
            self.columns[name] = np.round(self.columns[name] / divisor, decimals)

    def _add_kinds(self) -> None:
        mdv = np.where(self.restored, 0, self.get("MDV"))
        self.evid = np.where(mdv == 0, 0, 2)
        if self.dosed:
            dose = (self.get("AMT") != 0) | (self.get("RATE") != 0) | (self.get("SS") != 0)
            self.evid = np.where(self.restored, 0, self.columns.get("EVID", np.where(dose, 1, self.evid)))
            self.columns["EVID"] = self.evid
        self.observed = (self.evid == 0) & (mdv == 0)
        self.columns["MDV"] = np.where(mdv == 0, ~self.observed, mdv)
        self.doses = (self.evid == 1) | (self.evid == 4)

    def _to_hours(self, name: str, written: dict[str, pd.Series], date_order: str | None) -> None:
        """By `read_data`, on rows that hold nothing else."""
        frame = pd.DataFrame(dict(ID=self.subject, EVID=np.where(self.evid >= 3, 3, 2)) | written, self.lines)
        date = next((label for label in DATES if label in written), None)
        order = date_order or ("mdy" if date == "DATE" else None)
        data = read_data(Table(self.source, "line", frame), date=date, date_order=order)  # type: ignore[arg-type]
        hours = data.frame[name].fillna(0).to_numpy(float)
        self.columns[name] = np.round(hours, _CLOCK_DECIMALS)

    def get(self, name: str) -> np.ndarray:
        return self.columns.get(name, np.zeros(self.size))

    def add(self, name: str, values: np.ndarray) -> Leaf:
        """A further column, under this name or the nearest that is free."""
        while name in self.columns and not np.array_equal(self.columns[name], values):
            name += "_"
        self.columns[name] = np.asarray(values, float)
        return Leaf("column", name)

    def read(self, leaf: Leaf) -> np.ndarray:
        """The values of a "column" or a "baseline"."""
        return self.columns[leaf.key][self.first][self.subject] if leaf.kind == "baseline" else self.columns[leaf.key]

    @property
    def advancing(self) -> np.ndarray:
        """The records whose parameters act on the compartments: after time has passed, or in a steady state."""
        return (~self.starts & (np.diff(self.get("TIME"), prepend=0) > 0)) | (self.get("SS") > 0)

    def place(self, rows: np.ndarray) -> str:
        return f"{self.source} line {self.lines[rows.argmax()]}"

    def error(self, rows: np.ndarray, message: str) -> DataError:
        return DataError(f"{self.place(rows)}: {message}")
