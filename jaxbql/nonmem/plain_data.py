"""A run's records as a table that `read_data` takes without being told anything about its columns."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxbql.data.names import ANALYTE, CDISC_ROLES, ROLES, UNSUPPORTED
from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import keys
from jaxbql.nonmem.kinetics import Compartments, Roots
from jaxbql.nonmem.scoring import Scoring

_WITH_A_ROLE = {*ROLES, *CDISC_ROLES, *UNSUPPORTED, ANALYTE, "C"}


def plain_table(
    table: EventTable, compartments: Compartments | None, scoring: Scoring, roots: Roots, read: Collection[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table, and the header of each column that the model must `read`.

    A column gets an underscore if its header would give it a role that it lacks in NONMEM, or if the column that plays
    that role had to differ from it.
    """
    frame = {name: table.columns[name] for name in ("ID", "TIME") if name in table.columns} | {"EVID": table.evid}
    if compartments is not None:
        frame |= _dosing(table, compartments, roots, len(set(scoring.dvid)))
    measured = np.where(table.observed, table.columns["DV"], np.nan)
    frame |= dict(DV=np.where(scoring.cens != 0, scoring.limit, measured), MDV=table.columns["MDV"])
    frame |= dict(DVID=scoring.dvid) if len(set(scoring.dvid)) > 1 else {}
    frame |= dict(CENS=scoring.cens) if scoring.cens.any() else {}

    reserved = _WITH_A_ROLE - ({"OCC"} if table.dosed else set())  # OCC acts only where time goes back
    relabelled = len(set(table.columns["ID"])) < table.first.sum()
    headers = {}
    for name, values in table.columns.items():
        headers[name] = name
        alike = name in frame and np.array_equal(frame[name], values) and not (name == "ID" and relabelled)
        if not alike and (name in read or (name in table.names and name not in frame)):
            taken = {*frame, *reserved, *table.columns.keys() - {name}}
            while headers[name] in taken:
                headers[name] += "_"
            frame[headers[name]] = values
    return pd.DataFrame({name: _narrowed(values) for name, values in frame.items()}, table.lines), headers


def _dosing(table: EventTable, compartments: Compartments, roots: Roots, endpoints: int) -> dict[str, np.ndarray]:
    amounts, cmt = keys("amount", *roots.values()), compartments.cmt
    columns = {name: table.get(name) for name in ("AMT", "RATE", "II", "ADDL", "SS")}
    columns |= dict(II=compartments.intervals(roots, amounts), SS=np.where(columns["SS"] == 3, 1, columns["SS"]))
    columns = {name: values for name, values in columns.items() if name in table.columns}
    if "CMT" in table.columns or compartments.default_dose != 1:
        # A sample keeps its CMT only if that says what the model predicts for it.
        sampled = set(cmt[table.observed]) - {0}
        columns["CMT"] = cmt if sampled <= set(amounts) and len(sampled) <= endpoints else np.where(table.doses, cmt, 0)
    return columns


def _narrowed(values: np.ndarray) -> np.ndarray:
    whole = np.isfinite(values).all() and not (values % 1).any() and abs(values).max() < 2**53
    return values.astype(np.int64) if whole else values
