"""What happens on each row, to whom, and in what order."""

import numpy as np
import pandas as pd

from jaxbql.data import cells
from jaxbql.data.columns import MAX_CODE, Columns
from jaxbql.data.names import spelling
from jaxbql.errors import DataError

MAX_ADDL = 100_000
MAX_DOSES = 100_000_000
_SAME_AMOUNT = 0.01  # the share by which rate x duration may miss the amount, as files round all three


def event_kinds(columns: Columns) -> np.ndarray:
    """EVID. Where none is given, a row is a dose if it has an amount or starts a constant infusion."""
    evid = columns.codes(
        "evid",
        (0, 1, 2, 3, 4),
        "Use 0 (observation), 1 (dose), 2 (other), 3 (reset) or 4 (reset and dose); a compartment belongs in CMT.",
    )
    amt = columns.numbers("amt", 0)
    columns.refuse(amt < 0, "{amt}. A dose cannot be negative.")
    if (blank := np.isnan(evid)).any():
        ss, rate, ii = (columns.numbers(role, 0) for role in ("ss", "rate", "ii"))
        evid = np.where(blank, (amt > 0) | ((ss == 1) & (rate != 0) & (ii == 0)), evid)
    columns.refuse(
        (amt > 0) & (evid != 1) & (evid != 4),
        "{amt} but {evid}. Give a dose a row of its own with EVID = 1, or empty the amount.",
    )
    return evid.astype(np.int64)


def dosing(columns: Columns, dose: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of `Rows` from amt to cmt. Dosing cells on other rows than `dose` are not read."""
    amt, rate, duration, ii = (columns.numbers(role, 0, dose) for role in ("amt", "rate", "duration", "ii"))
    ss = np.nan_to_num(columns.codes("ss", (0, 1, 2), "Use 0, 1 (steady state) or 2 (added to what is there).", dose))
    addl = columns.whole("addl", 0, MAX_ADDL, "For a regimen that has run for ever, use SS = 1.", dose)
    columns.refuse(
        columns.numbers("cmt", 0) < 0,
        "{cmt}, which in NONMEM switches a compartment off and empties it. Make CMT positive, flag those rows in "
        "another column, and give that to pk.ode as empty=. read_nonmem does so for a control stream.",
    )
    cmt = columns.whole("cmt", 0, MAX_CODE, "Compartments are numbered from 1.")
    if "cmt" not in columns and spelling(columns.name("dvid")) == "CMT":
        routed = columns.numbers("dvid", 1, dose) > 1
        columns.refuse(routed, "{dvid} on a dose, but dvid= has taken that column. Pass it as cmt= too, or cmt=1.")
    constant = (ss == 1) & (amt == 0) & (ii == 0) & ((rate > 0) | (rate == -1))
    for bad, message in (
        (dose & ~constant & np.isnan(columns.numbers("amt")), "{evid} but {amt}. Fill it in, or name it with amt=."),
        ((rate < 0) & (rate != -1) & (rate != -2), "{rate}. Use 0, a rate, -1 (modelled rate) or -2 (duration)."),
        (duration < 0, "{duration}. An infusion's length cannot be negative."),
        (ii < 0, "{ii}. A dosing interval cannot be negative."),
        ((addl > 0) & (ii == 0), "{addl} but {ii}. Give the dosing interval."),
        ((ss > 0) & (ii == 0) & ~constant, "{ss} but {ii}. Give the dosing interval."),
        (
            (amt == 0) & (rate > 0) & ~constant,
            "{rate} but {amt}. Give the amount, or SS = 1 and II = 0 for a constant infusion.",
        ),
        (
            (rate > 0) & (duration > 0) & ~constant & (np.abs(rate * duration - amt) > _SAME_AMOUNT * amt),
            "{rate} and {duration}, but {amt}. Keep one of the first two, or pass the other's name as ignore=.",
        ),
    ):
        columns.refuse(bad, message)
    if (total := int(dose.sum() + addl.sum())) > MAX_DOSES:
        raise DataError(
            f"{columns.table.source} has {total:,} doses once ADDL is expanded; the limit is {MAX_DOSES:,}. "
            "Use SS = 1 for long regimens, or split the data by subject."
        )
    duration = np.where(rate == 0, duration, 0.0)  # as in NONMEM, a RATE decides; a model can still read the column
    cmt = np.where(dose & (cmt == 0), 1, cmt)
    return dict(amt=amt, rate=rate, duration=duration, ii=ii, addl=addl, ss=ss.astype(np.int64), cmt=cmt)


def subjects(columns: Columns, dosed: bool, repeated_ids: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Each row's subject number, and the subjects' labels in order of first appearance."""
    if "id" not in columns:
        if dosed or "time" in columns:
            raise DataError(
                f"{columns.table.source} has no ID column. Name it with id=, or pass id=1 for a single subject. "
                f"Its columns are {', '.join(columns.table.frame.columns)}."
            )
        return np.arange(columns.size), np.arange(1, columns.size + 1)
    columns.refuse_broken("id")
    subject, ids = pd.factorize(cells.labels(columns.raw("id"), keep_text=True))
    columns.refuse(subject < 0, "{id}. Fill it in on every row, or start a comment row with #.")
    starts = np.diff(subject, prepend=-1) != 0
    if starts.sum() == len(ids) or repeated_ids == "merge":
        return subject, ids
    blocks = pd.Series(subject[starts])
    visit = blocks.groupby(blocks).cumcount() + 1
    block = np.cumsum(starts) - 1
    if repeated_ids is None:
        columns.refuse(
            starts & (visit.to_numpy()[block] > 1),
            f"this ID returns after other subjects' rows. Pass repeated_ids='merge' for {len(ids):,} subjects, one an "
            f"ID as in Monolix, or repeated_ids='split' for {len(blocks):,}, one a block as in NONMEM.",
        )
    labels = pd.Series(ids[blocks]).astype(str)
    return block, labels.where(visit == 1, labels + "#" + visit.astype(str)).to_numpy(dtype=object)


def timeline(columns: Columns, subject: np.ndarray, evid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's time, and the order of events: by subject, then by time between resets, then as in the file."""
    dose = (evid == 1) | (evid == 4)
    order = np.argsort(subject, kind="stable")
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    if "time" not in columns:
        if dose.any():
            raise DataError(
                f"{columns.table.source} has doses but no TIME column. Name it with time=. "
                f"Its columns are {', '.join(columns.table.frame.columns)}."
            )
        return (back - np.searchsorted(subject[order], subject)).astype(float), order
    time = columns.numbers("time")
    columns.refuse(np.isnan(time), "{time}. Fill it in on every row, or start a comment row with #.")
    t, first = time[order], np.diff(subject[order], prepend=-1) != 0
    reset = (evid[order] >= 3) & ~first
    starts = first | reset
    if (starts[1:] | (t[1:] >= t[:-1])).all():
        return time, order
    segment = np.cumsum(starts) - 1
    latest = pd.Series(t).groupby(segment).cummax().to_numpy()
    late = t < latest
    columns.refuse(
        dose & late[back],
        "{time} on a dose, after a row at {latest}. If time restarts here, give the dose EVID = 4; otherwise sort "
        "the rows by time.",
        latest=latest[back],
    )
    before_own_reset = reset[starts][segment] & (t < t[starts][segment])
    # A sample taken before the next period's dose and listed just above it would be sorted into the wrong period.
    before_next_reset = late & np.append(reset[1:] & (t[:-1] <= t[1:]) & (t[1:] < latest[:-1]), False)
    columns.refuse(
        (before_own_reset | before_next_reset)[back],
        "{time}, which is out of order next to a reset, so its period is unclear. Put it in order; a sample before "
        "a period's first dose needs an EVID = 3 row above it.",
    )
    return time, order[np.lexsort((t, segment))]
