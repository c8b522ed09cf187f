"""What the data call their times and values, with any units, for the axes of plots."""

import numpy as np

from jaxbql.data import cells, names
from jaxbql.data.dataset import Data
from jaxbql.report.result import Captions

_UNIT_COLUMNS = {"time": ("RRLTU", "FRLTU", "TIMEU"), "dv": ("AVALU", "DVU", "UNIT", "UNITS")}


def captions(data: Data, among: np.ndarray | None = None) -> Captions:
    """For the endpoints on these rows, by default the observations."""
    rows = data.rows
    observed, time = rows.evid == 0 if among is None else among, data.roles.get("time", "TIME")
    if any("converted to hours from" in note for note in data.notes):
        time = "time from the first record (h)"
    numbers = np.unique(rows.dvid[observed]).tolist()
    values = {}
    for number in numbers:
        label = data.endpoints[number - 1] if data.endpoints else number
        name = data.roles.get("dv", "DV") + _unit(data, "dv", observed & (rows.dvid == number))
        values[label] = name if len(numbers) == 1 else f"{name}, {label if data.endpoints else f'DVID {label}'}"
    return Captions(time + _unit(data, "time", observed), values)


def _unit(data: Data, role: str, rows: np.ndarray) -> str:
    """As in " (ng/mL)", if a column of units has one text on these rows."""
    for header in data.columns:
        if names.spelling(header) in _UNIT_COLUMNS[role]:
            column = data.frame[header].iloc[data.rows.position[rows]]
            units = set(cells.distinct(column[cells.parse(column)[1]])[1]) - {""}
            if len(units) == 1:
                return f" ({units.pop()})"
    return ""
