"""The entry point: keywords in, a validated `Data` out."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from jaxbql.data import dates, elapsed, events, exclusions, occasions, placeholders, sources
from jaxbql.data.cells import count, parse
from jaxbql.data.censoring import observations
from jaxbql.data.columns import Columns
from jaxbql.data.dataset import Data, Rows
from jaxbql.data.endpoints import Endpoints
from jaxbql.data.names import CDISC, HEADERS, MARKED_ID, ROLES, spelling
from jaxbql.errors import DataError

Column = str | float | None
Limit = Column | Mapping[int, float] | Mapping[str, float]
Base = float | Literal["e"]

_CHOICES = {
    "mdv_bql": ("include", "skip", None),
    "repeated_ids": ("merge", "split", None),
    "carry_forward": (True, False),
    "decimal": (",", ".", None),
    "date_order": (*dates.ORDERS, None),
}


def read_data(
    source: sources.Source | sources.Table | Data,
    *,
    id: Column = None,
    time: Column = None,
    date: Column = None,
    occasion: Column = None,
    dv: Column = None,
    cens: Column = None,
    blq: Column = None,
    alq: Column = None,
    lloq: Limit = None,
    uloq: Limit = None,
    limit: Limit = None,
    evid: Column = None,
    mdv: Column = None,
    amt: Column = None,
    rate: Column = None,
    duration: Column = None,
    ii: Column = None,
    addl: Column = None,
    ss: Column = None,
    cmt: Column = None,
    dvid: Column = None,
    exclude: Column = None,
    ignore: str | Iterable[str] = (),
    logged: Base | Mapping[int, Base] | Mapping[str, Base] | None = None,
    missing: float | str | Iterable[float | str] | None = None,
    date_order: Literal["dmy", "mdy", "ymd", "ydm"] | None = None,
    mdv_bql: Literal["include", "skip"] | None = None,
    repeated_ids: Literal["merge", "split"] | None = None,
    carry_forward: bool = False,
    comment: str | None = None,
    decimal: Literal[",", "."] | None = None,
    encoding: str = "utf-8",
    sheet: str | int = 0,
    **unknown: object,
) -> Data:
    """Read a study in the NONMEM layout from delimited text, Excel, SAS or a DataFrame.

    Each keyword from `id` to `exclude` names a column, in any case, or gives a constant; without it the column is found
    by its usual headers. `lloq`, `uloq` and `limit` also take {DVID: constant}.

    ignore: columns that get no role, whatever their header. A model can still read them.
    logged: the values and limits are logarithms to this base, such as 10 or "e"; or {DVID: base}.
    missing: numbers or words that stand for an empty cell, such as -99; [] vouches that there are none.
    date_order: the order of day, month and year, where neither the header nor the dates settle it.
    mdv_bql: whether censored rows marked MDV = 1 are scored ("include") or left out ("skip").
    repeated_ids: whether an ID that returns after another is the same subject ("merge") or a new one ("split").
    carry_forward: a covariate holds from its row to the next, rather than since the row before as in NONMEM.
    comment: the characters that start a comment row, besides #.
    decimal, encoding, sheet: the decimal mark and encoding of a text file, and the sheet of a workbook.

    A `Data` is returned as it is; with keywords, its `to_frame()` is read again.
    """
    arguments = dict(locals())
    defaults = read_data.__kwdefaults__ or {}
    for keyword in unknown:
        close = difflib.get_close_matches(ROLES.get(keyword.upper(), keyword.lower()), defaults, 1)
        hint = f"Did you mean {close[0]}=?" if close else f"It takes {', '.join(defaults)}."
        raise DataError(f"read_data has no keyword {keyword}=. {hint}")
    for option, choices in _CHOICES.items():
        if arguments[option] not in choices:
            allowed = " or ".join(repr(choice) for choice in choices if choice is not None)
            raise DataError(f"{option}= takes {allowed}, not {arguments[option]!r}.")
    if not isinstance(comment, str | None):
        raise DataError(f"comment= takes the characters that start a comment row, such as 'C', not {comment!r:.60}.")
    given = {role: arguments[role] for role in HEADERS if arguments[role] is not None}
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    if isinstance(source, Data):
        if not (given or ignore or mdv_bql or carry_forward) and logged is None and missing is None:
            return source
        logged = _logged_as_before(source, "dvid" in given) if logged is None else logged
        carry_forward, repeated_ids = carry_forward or source.carry_forward, "merge"
        frame = source.to_frame().set_axis(source.frame.index)
        table = sources.Table(source.source, source.unit, frame)
    else:
        named = [name for name in given.values() if isinstance(name, str)]
        ids = [spelling(id)] if isinstance(id, str) else (*HEADERS["id"], *CDISC["id"], MARKED_ID)
        table = sources.load(source, named, ids, encoding, decimal, sheet, comment)

    marks = None if missing is None else placeholders.listed(missing)
    columns = Columns(placeholders.emptied(table, marks) if marks else table, given, ignore)
    excluded = exclusions.exclude(columns)
    notes = elapsed.convert_lengths(columns)
    kinds = events.event_kinds(columns)
    dose = (kinds == 1) | (kinds == 4)
    subject, labels = events.subjects(columns, bool(dose.any()), repeated_ids)
    notes += elapsed.convert_moments(columns, subject, kinds, date_order, stated="date" in given)
    if (restart := occasions.washouts(columns, subject, kinds)).any():
        origin, kinds = occasions.with_resets(columns, kinds, restart)
        subject, dose = subject[origin], dose[origin]
        notes.append(f"{count(int(restart.sum()), 'washout')} where time restarts with {columns.name('occasion')}")
    times, order = events.timeline(columns, subject, kinds)
    endpoints = Endpoints(columns, kinds == 0)
    columns.constants |= {role: endpoints.spread(role, by) for role, by in given.items() if isinstance(by, Mapping)}
    suspicious = marks != [] and (not isinstance(source, Data) or "dv" in given)
    fields, bound, skipped = observations(columns, kinds, mdv_bql, endpoints.keys, suspicious)
    fields |= events.dosing(columns, dose)
    observed = fields["evid"] == 0
    numbers, endpoint_names = endpoints.numbered(observed)
    fields |= dict(subject=subject, time=times, dvid=numbers)
    earlier = source.skipped if isinstance(source, Data) else {"comment": table.comments}
    planned = parse(columns.raw("lloq"))[0][order] if "lloq" in columns and (fields["evid"] == 2).any() else None
    if (np.diff(order) != 1).any():
        fields, bound = {name: values[order] for name, values in fields.items()}, bound[order]
    return Data(
        source=table.source,
        ids=labels,
        rows=Rows(position=order, **fields),
        frame=columns.table.frame,
        carry_forward=bool(carry_forward),
        unit=table.unit,
        roles=columns.roles,
        skipped=dict(Counter(skipped) + Counter(excluded) + Counter(earlier)),
        bound=bound if "limit" in columns else None,
        notes=(*(source.notes if isinstance(source, Data) else ()), *notes),
        endpoints=endpoint_names,
        logged={} if logged is None else _bases(numbers[observed], endpoints.log_base(logged)[observed]),
        planned_lloq=planned,
    )


def _bases(dvid: np.ndarray, base: np.ndarray) -> dict[int, float]:
    numbers, first = np.unique(dvid, return_index=True)
    return {int(number): float(b) for number, b in zip(numbers, base[first], strict=True) if not np.isnan(b)}


def _logged_as_before(data: Data, regrouped: bool) -> float | dict[int, float] | dict[str, float] | None:
    """The `logged=` that says again what `data` was told. `regrouped`: its endpoints are about to change."""
    if not data.logged:
        return None
    bases = np.unique(data.log_base[data.rows.evid == 0])
    if len(bases) == 1:
        return float(bases[0])
    if regrouped:
        raise DataError(f"{data.source} was declared as logged by endpoint. With dvid=, pass logged= again.")
    if data.endpoints:
        return {data.endpoints[number - 1]: base for number, base in data.logged.items()}
    return dict(data.logged)
