"""The rows on which a prediction is wanted: those without a value, and further ones at any times."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbql.data import cells
from jaxbql.data.dataset import Data, Rows

_DOSING = ("amt", "rate", "ii", "addl", "ss")


class Samples(NamedTuple):
    run: np.ndarray  # as in `clock_runs`
    time: np.ndarray
    dvid: np.ndarray
    cmt: np.ndarray


def sampling_rows(data: Data) -> tuple[Data, np.ndarray]:
    """The rows with EVID 0 or 2, and the study with a number for each name in DVID on any of them."""
    rows = data.rows
    sampled = (rows.evid == 0) | (rows.evid == 2)
    if "dvid" not in data.roles or not (data.endpoints or (rows.evid != 0).all()):
        return data, sampled
    column = data.frame[data.roles["dvid"]].iloc[rows.position]
    codes, texts = cells.distinct(column)
    named = sampled & cells.parse(column)[1]
    return with_endpoints(data, texts.iloc[np.unique(codes[named])].tolist()), sampled


def with_endpoints(data: Data, names: list[str]) -> Data:
    """The study with these further names for its endpoints, which no observation need have."""
    known = {name.casefold(): name for name in data.endpoints}
    keys = pd.Index([*dict.fromkeys([*known, *map(str.casefold, names)])])
    if len(keys) == len(known):
        return data
    dvid = data.rows.dvid
    if "dvid" in data.roles:
        codes, texts = cells.distinct(data.frame[data.roles["dvid"]].iloc[data.rows.position])
        dvid = np.maximum(keys.get_indexer(texts.str.casefold())[codes] + 1, 1)
    spellings = {name.casefold(): name for name in names} | known
    return replace(data, endpoints=tuple(spellings[key] for key in keys), rows=data.rows._replace(dvid=dvid))


def clock_runs(data: Data) -> np.ndarray:
    """A number for each row, which rises at each new subject and wherever time restarts."""
    rows = data.rows
    return rows.subject + np.cumsum((np.diff(rows.time, prepend=0) < 0) & (np.diff(rows.subject, prepend=-1) == 0))


def with_samples(data: Data, new: Samples) -> tuple[Data, np.ndarray]:
    """The study with further rows of EVID 2, and the places of those in its `rows`.

    Each follows the rows at its own time, and has the covariates that hold then. Only a subject's first run may be
    given a time before its first row.
    """
    rows, runs, count = data.rows, clock_runs(data), len(data.rows.time)
    clock, wanted = runs + 1j * rows.time, new.run + 1j * new.time  # complex numbers sort by their real part first
    after = np.searchsorted(clock, wanted, side="right")
    afresh = np.append((rows.evid >= 3) | (rows.ss == 1), False)[after]
    beside = np.where(data.carry_forward | afresh | (clock[after - 1] == wanted), after - 1, after)
    beside = np.clip(beside, np.searchsorted(runs, new.run), np.searchsorted(runs, new.run, side="right") - 1)
    places = np.append(2 * np.arange(count) + 1, 2 * after)
    order = np.lexsort((np.append(rows.time, new.time), np.append(runs, new.run), places))
    source, added = np.append(np.arange(count), beside)[order], order >= count

    own = dict(time=new.time, dvid=new.dvid, cmt=new.cmt) | dict.fromkeys(_DOSING, 0)
    blank = dict(evid=2, duration=0, dv=np.nan, cens=0, flagged_missing=False)
    blank |= dict(lower=-np.inf, upper=np.inf, lloq=-np.inf, uloq=np.inf)

    def merged(old: np.ndarray, value: object) -> np.ndarray:
        return np.append(old, np.broadcast_to(np.asarray(value, old.dtype), new.time.shape))[order]

    fields = {name: merged(getattr(rows, name), value) for name, value in (own | blank).items()}
    frame = data.frame.iloc[rows.position[source]].copy()
    for role in data.roles.keys() & {*own, "evid", "mdv"}:  # a model may read them, and then sees a sample
        header = data.roles[role]
        if role == "dvid" and data.endpoints:
            frame[header] = np.where(added, np.array(data.endpoints, object)[fields["dvid"] - 1], frame[header])
        else:
            frame[header] = np.where(added, fields[role] if role in own else 0, cells.parse(frame[header])[0])
    roles = data.roles
    if data.endpoints and "dvid" not in roles:
        frame["DVID"], roles = np.array(data.endpoints, object)[fields["dvid"] - 1], roles | {"dvid": "DVID"}
    all_rows = Rows(subject=rows.subject[source], position=np.arange(len(source)), **fields)
    result = replace(data, rows=all_rows, frame=frame, roles=roles, bound=None, planned_lloq=None)
    return result, np.argsort(order)[count:]


def lower_limits(data: Data, earlier: Data | None) -> np.ndarray:
    """Each row's lower limit: its own, or its endpoint's latest in its subject, or the usual one in `earlier` data."""
    rows, stated = data.rows, data.assay_limits()[0]
    limit = np.where(np.isfinite(stated), stated, np.nan)
    if data.planned_lloq is not None:
        limit = np.where(rows.evid == 2, data.planned_lloq, limit)
    for dvid in np.unique(rows.dvid):
        own = rows.dvid == dvid
        places = np.where(own & ~np.isnan(limit), np.arange(len(own)), -1)
        latest = np.maximum.accumulate(places)
        known = (latest >= 0) & (rows.subject[latest] == rows.subject)
        usual = (
            np.nan if earlier is None else _usual_limit(earlier, data.endpoints[dvid - 1] if data.endpoints else dvid)
        )
        limit = np.where(own, np.where(known, limit[latest], usual), limit)
    return limit


def endpoint_number(data: Data, label: str | int) -> int:
    """Its value in `rows.dvid`; 0 for a name that these data lack."""
    names = [name.casefold() for name in data.endpoints]
    if not isinstance(label, str):
        return label
    return names.index(label.casefold()) + 1 if label.casefold() in names else 0


def _usual_limit(data: Data, label: str | int) -> float:
    endpoint = endpoint_number(data, label)
    limits = data.assay_limits()[0]
    values, counts = np.unique(limits[np.isfinite(limits) & (data.rows.dvid == endpoint)], return_counts=True)
    return values[counts.argmax()] if len(values) else np.nan
