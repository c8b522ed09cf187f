"""What each observation says: a value, an interval, or nothing."""

import numpy as np
import pandas as pd

from jaxbql.data import cells, names, placeholders
from jaxbql.data.columns import Columns

BELOW = ("BLQ", "BQL", "BLOQ", "BLLOQ", "<LLOQ", "<LOQ", "<LLQ", "<BLQ", "<BQL")
_ABOVE = ("ALQ", "AQL", "ALOQ", "AULOQ", ">ULOQ", ">ULQ")
_SAME_LIMIT = 1e-9  # two limits within this share of each other differ only by rounding


def intervals(cens: np.ndarray, lloq: np.ndarray, uloq: np.ndarray, bound: np.ndarray) -> dict[str, np.ndarray]:
    """The fields lower and upper of `Rows`. `bound` is the far end of a censored value's range, NaN where open."""
    open_end = np.isnan(bound)
    return dict(
        lower=np.where(cens == -1, uloq, np.where((cens == 1) & ~open_end, bound, -np.inf)),
        upper=np.where(cens == 1, lloq, np.where((cens == -1) & ~open_end, bound, np.inf)),
    )


def _words(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, texts = cells.distinct(column)
    return codes, texts.str.upper().str.replace(r"^([<>])=?\s*", r"\1", regex=True)


def written_values(raw: pd.Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """DV's number, as in 2.5 or <0.1; its side: 1 for <0.1 or BLQ, -1 for >500, else 0; and which cells are junk."""
    dv, text = cells.parse(raw)
    side = np.zeros(len(raw), np.int64)
    if text.any():
        codes, words = _words(raw[text])
        limit = cells.parse(words.str[1:].where(words.str[0].isin(["<", ">"])))[0]
        below = words.isin(BELOW) | (words.str.startswith("<") & np.isfinite(limit))
        above = words.isin(_ABOVE) | (words.str.startswith(">") & np.isfinite(limit))
        dv[text], side[text] = limit[codes], (below.to_numpy(int) - above.to_numpy(int))[codes]
    return dv, side, (text & (side == 0)) | np.isinf(dv)


def _values(columns: Columns, checked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dv, side, junk = written_values(columns.raw("dv"))
    columns.refuse_cells(junk & checked, "dv", "Write a number, <limit, >limit or BLQ, or . to skip the row.")
    return np.where(junk, np.nan, dv), side


def flags(columns: Columns, role: str, observed: np.ndarray) -> np.ndarray:
    """The flag for "blq" or "alq" as 1, 0 or NaN, from both of CDISC's columns for it where there are two."""
    if role not in columns:
        return np.full(columns.size, np.nan)
    side, words = ("below", BELOW) if role == "blq" else ("above", _ABOVE)
    columns.refuse_broken(role, observed)
    flag = flag_values(columns.raw(role), words)
    if twin := columns.spare(names.TWINS.get(names.spelling(columns.name(role)))):
        other = flag_values(columns.table.frame[twin], words)
        differ = observed & ~np.isnan(flag) & ~np.isnan(other) & (flag != other)
        columns.refuse(
            differ, f"{{{role}}} but {twin} is {{other}}. Make them agree, or choose with {role}=.", other=other
        )
        flag = np.where(np.isnan(flag), other, flag)
    columns.refuse(
        observed & (flag != 0) & (flag != 1) & ~np.isnan(flag), f"{{{role}}}. Use 1 {side} the limit, else 0."
    )
    return flag


def flag_values(column: pd.Series, raised: tuple[str, ...]) -> np.ndarray:
    flag, text = cells.parse(column)
    if text.any():
        codes, words = _words(column[text])
        meanings = {**dict.fromkeys(("Y", "YES", *raised), 1.0), "N": 0.0, "NO": 0.0}
        flag[text] = words.map(meanings).fillna(np.inf).to_numpy()[codes]
    return flag


def observations(
    columns: Columns, evid: np.ndarray, mdv_bql: str | None, dvid: np.ndarray, suspicious: bool
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, int]]:
    """The fields evid and dv to flagged_missing of `Rows`; each row's LIMIT; and the skipped rows by reason.

    `suspicious`: refuse values such as -99, which the user has not vouched for.
    """
    sample = evid == 0
    mdv = columns.codes("mdv", (0, 1), "Use 1 to skip an observation, else 0.") == 1
    coded = columns.codes("cens", (-1, 0, 1), "Use 1 (below a limit), -1 (above one) or 0.", sample)
    flag, high = flags(columns, "blq", sample), flags(columns, "alq", sample)
    dv, side = _values(columns, sample & ~mdv & (flag != 1) & (high != 1))
    lloq, uloq, bound = (columns.numbers(role, on=sample, infinite=True) for role in ("lloq", "uloq", "limit"))
    lloq, uloq, bound = (np.where(np.isinf(limit), np.nan, limit) for limit in (lloq, uloq, bound))

    below, above = (coded == 1) | (flag == 1) | (side == 1), (coded == -1) | (high == 1) | (side == -1)
    if suspicious:
        # DV counts unless the row is marked as censored and has its limit elsewhere.
        counts = sample & (flag != 1) & (high != 1) & ~(below & ~np.isnan(lloq)) & ~(above & ~np.isnan(uloq))
        suspect = placeholders.suspects(np.where(counts, dv, np.nan), lloq, dvid)
        columns.refuse(
            suspect & ~mdv,
            "{dv}, which looks like a code for a missing value. Pass missing={code} to skip such rows (or a list of "
            "all codes), or missing=[] if they are measurements; if it means below the limit, write BLQ.",
            code=dv,
        )
        dv[suspect] = np.nan
        coded_limit = sample & below & np.isin(lloq, cells.PLACEHOLDERS)
        columns.refuse(coded_limit, "{lloq} on a censored row. Give its limit, or pass missing=[] if this is it.")
    # Rows that another program was to leave out by their EVID, and values that Monolix would read beside a dose.
    skipped = {"BQL on a row with EVID = 2": (evid == 2) & (below | (cells.parse(columns.raw("cens"))[0] == 1))}
    if "evid" not in columns:
        skipped["DV on a dose row"] = np.isin(evid, (1, 4)) & ~mdv & ((np.nan_to_num(dv) != 0) | (side != 0))
    if "dv" not in columns or not (sample & (below | above | ~np.isnan(dv))).any():  # a design
        kept, cens, flagged = sample, np.zeros_like(side), np.zeros_like(sample)
        dv = np.full(columns.size, np.nan)
    else:
        stated = below | above | (coded == 0)
        _refuse_conflicts(columns, sample & ~mdv, coded, flag, high, side)
        below |= ~stated & (flag != 0) & (dv < lloq)
        above |= ~stated & (high != 0) & (dv > uloq)
        cens = np.where(below, 1, -above.astype(np.int64))
        kept = sample & np.where(cens == 0, ~mdv & ~np.isnan(dv), ~mdv | (mdv_bql != "skip"))
        cens, flagged = cens * kept, kept & mdv & (mdv_bql is None)
        skipped |= {"MDV = 1": sample & ~kept & mdv, "DV missing": sample & ~kept & ~mdv}
        lloq = _own_limit(columns, "lloq", lloq, cens == 1, dv, side == 1, coded == 1, mdv)
        uloq = _own_limit(columns, "uloq", uloq, cens == -1, dv, side == -1, coded == -1, mdv)
        dv = np.where(kept & (cens == 0), dv, np.nan)

    lloq = np.where(kept & ~np.isnan(lloq), lloq, -np.inf)
    uloq = np.where(kept & ~np.isnan(uloq), uloq, np.inf)
    ends = intervals(cens, lloq, uloq, bound)
    mend = "Correct the flag or the limit, or pass the flag's column as ignore= to censor by the limit alone."
    diluted = " If the sample was diluted, ignore the limit's column."
    for bad, message in (
        (lloq >= uloq, "the lower limit {low} is not under the upper limit {high}. Correct one of them."),
        (dv < lloq, "{dv}, under the lower limit {low}, but it is marked as quantified. " + mend),
        (dv > uloq, "{dv}, over the upper limit {high}, but it is marked as quantified. " + mend + diluted),
        ((cens == 1) & (bound >= lloq), "{limit}, but the value is below {low}. Lower it, or leave it empty."),
        ((cens == -1) & (bound <= uloq), "{limit}, but the value is above {high}. Raise it, or leave it empty."),
    ):
        columns.refuse(bad, message, low=lloq, high=uloq)
    evid = np.where(sample & ~kept, 2, evid)
    fields = dict(evid=evid, dv=dv, cens=cens, lloq=lloq, uloq=uloq, flagged_missing=flagged, **ends)
    return fields, np.where(kept, bound, np.nan), {why: int(rows.sum()) for why, rows in skipped.items() if rows.any()}


def _refuse_conflicts(
    columns: Columns, on: np.ndarray, coded: np.ndarray, flag: np.ndarray, high: np.ndarray, side: np.ndarray
) -> None:
    """CENS, BLQ, ALQ and the text in DV must agree wherever two of them speak."""
    for bad, clash in (
        (~np.isnan(coded) & ~np.isnan(flag) & ((coded == 1) != (flag == 1)), "{cens} but {blq}"),
        (~np.isnan(coded) & (side != 0) & (coded != side), "{cens} but {dv}"),
        (~np.isnan(flag) & (side != 0) & ((flag == 1) != (side == 1)), "{blq} but {dv}"),
        (~np.isnan(coded) & ~np.isnan(high) & ((coded == -1) != (high == 1)), "{cens} but {alq}"),
        (~np.isnan(high) & (side != 0) & ((high == 1) != (side == -1)), "{alq} but {dv}"),
        ((flag == 1) & (high == 1), "{blq} and {alq}"),
    ):
        columns.refuse(on & bad, clash + ". Make them agree, or pass one column's name as ignore=.")


def _own_limit(
    columns: Columns,
    role: str,
    stated: np.ndarray,
    censored: np.ndarray,
    dv: np.ndarray,
    written: np.ndarray,
    coded: np.ndarray,
    mdv: np.ndarray,
) -> np.ndarray:
    """`stated`, with each censored row's limit: that written in DV (<0.1), else the stated one, else DV under CENS."""
    written = censored & written & ~np.isnan(dv)
    if role in columns.roles:
        differs = written & (np.abs(dv - stated) > _SAME_LIMIT * np.abs(dv))
        columns.refuse(differs, f"{{dv}} but {{{role}}}. Make the two limits agree.")
    limit = np.where(written | (censored & coded & np.isnan(stated)), dv, stated)
    unknown, name = censored & np.isnan(limit), role.upper()
    columns.refuse(
        unknown & mdv,
        f"the row is censored and {{mdv}}, but it has no limit. Pass {role}=, or mdv_bql='skip' to leave it out.",
    )
    columns.refuse(unknown & coded & np.isnan(dv), f"{{cens}} but {{dv}}. Put the limit in DV, or pass {role}=.")
    columns.refuse(unknown, f"the row is censored ({{dv}}) but has no limit. Give it in {name}, or pass {role}=.")
    return limit
