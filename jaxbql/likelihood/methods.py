"""BQL methods. Each is a small rule that says what every record contributes."""

import numpy as np

from jaxbql.data import Data
from jaxbql.errors import DataError, ModelError
from jaxbql.modeling.terms import CENSORED, DENSITY, SKIP, Terms

NO_DRUG = -1e300  # a simulated log of zero, which is below any limit
TRUNCATING = ("m2", "m4-beal")  # these change the law of every record; the others only how a BQL record counts
_IF_LOGGED = "if the values are logarithms, say so with read_data(..., logged=10) or logged='e'"

DESCRIPTIONS = {
    "m3": "BQL records count by their probability of lying below the limit",
    "m4-omit": "BQL records are omitted (Beal's M1)",
    "m2": "BQL records are omitted, and the others are conditioned on lying above the limit",
    "m4-beal": "BQL records count by their probability, and every record is conditioned on being positive",
    "m5": "BQL records are replaced by half the limit",
    "m6": "the first BQL record of a run is replaced by half the limit, and the rest are omitted",
    "m7": "BQL records are replaced by zero",
}


def canonical(method: object) -> str:
    name = str(method).strip().lower().replace("_", "-")
    if name == "m4":
        raise ModelError(
            'method "m4" has two meanings. Use "m4-omit" to leave the BQL records out (Beal\'s M1), or "m4-beal" for '
            "M3 conditioned on a positive value (M4 in Beal 2001, NONMEM practice and pharmpy)."
        )
    if name != "m1" and name not in DESCRIPTIONS:
        raise ModelError(f"There is no method {method!r}. Choose from: {', '.join(DESCRIPTIONS)}.")
    return "m4-omit" if name == "m1" else name


def refuse_rows(data: Data, bad: np.ndarray, problem: str, error: type[ValueError] = DataError) -> None:
    if bad.any():
        raise error(f"{data.where(int(bad.argmax()))}: {problem}")


def record_terms(data: Data, method: str, logged: np.ndarray) -> Terms:
    """Terms for every row of `data`. `logged` marks the rows whose law is log-normal."""
    rows = data.rows
    below, above, quantified = rows.cens == 1, rows.cens == -1, ~np.isnan(rows.dv)
    role = np.where(quantified, DENSITY, np.where(below | above, CENSORED, SKIP)) * (rows.evid == 0)
    near = np.where(below, rows.upper, np.where(above, rows.lower, np.where(quantified, rows.dv, 1.0)))
    far = np.where(above, rows.upper, rows.lower)
    floor = np.full(len(role), -np.inf)

    logarithm = ~np.isnan(data.log_base)  # where the data's own values are logs, zero lies at minus infinity
    problem = "the data are declared as logged, but the law is LogNormal, which logs them again. Use Normal."
    refuse_rows(data, logarithm & logged & (role != SKIP), problem, ModelError)

    if method in ("m4-omit", "m2"):
        role[below] = SKIP
    flagged = rows.flagged_missing & (role != SKIP)
    refuse_rows(
        data,
        flagged,
        f"{flagged.sum()} {'censored' if (flagged & above).any() else 'BQL'} rows, from this one on, have MDV = 1, but "
        f'{method} scores them. Read the data with mdv_bql="include" to score them, or mdv_bql="skip" to drop them.',
    )
    if method == "m2":
        floor = np.where(role != SKIP, rows.lloq, floor)
        problem = "m2 needs the lower limit of every record that it keeps. Add an LLOQ column, or pass lloq=."
        refuse_rows(data, (role != SKIP) & np.isinf(floor), problem)
    elif method == "m4-beal":
        problem = f"m4-beal assumes positive values, but this value or limit is not. Use m3, or {_IF_LOGGED}."
        refuse_rows(data, ~logarithm & (role != SKIP) & (near <= 0) & (below | (near < 0)), problem)
        floor[~logarithm] = 0.0
        far[below] = np.maximum(far, floor)[below]
    elif method in ("m5", "m6", "m7"):
        problem = f"{method} substitutes a value between zero and the limit, but this limit is not positive."
        refuse_rows(data, ~logarithm & below & (near <= 0), f"{problem} Use m3, or {_IF_LOGGED}.")
        problem = "m7 substitutes zero, which has no logarithm, as logged data or a log-normal law need. Use m3 or m5."
        refuse_rows(data, below & (logged | logarithm) & (method == "m7"), problem, ModelError)
        half = np.where(logarithm, near - np.log(2) / np.log(data.log_base), near / 2)
        role[below], near[below] = DENSITY, 0.0 if method == "m7" else half[below]
        if method == "m6":
            role[_continues_run(data, below)] = SKIP

    problem = "a log-normal law needs values and limits above zero. Mark the record as BQL, or use Normal."
    refuse_rows(data, logged & (role != SKIP) & (near <= 0), problem)
    far, floor = (np.where(logged & (limit <= 0), -np.inf, limit) for limit in (far, floor))
    return Terms(role, near, np.where(above, -1.0, 1.0), far, floor)


def terms_for_values(data: Data, method: str, terms: Terms, values: np.ndarray, scaled: np.ndarray) -> Terms:
    """Terms (studies, rows) for new `values` on the records that `terms` scores, as `method` takes them to arise.

    A method that omits or replaces BQL records treats what is left as never censored from below. `scaled` marks
    the rows whose law is no `Distribution`.
    """
    lloq, uloq = data.assay_limits()
    below, above = (values < lloq) & (method in ("m3", "m4-beal")), values > uloq
    certain = scaled & ((values == 0) | (values == NO_DRUG))  # such a value has no spread, and so no score
    role = np.where(below | above, CENSORED, np.where(certain, SKIP, DENSITY)) * (terms.role != SKIP)
    near = np.where(below, lloq, np.where(above, uloq, np.where(role == SKIP, 1.0, values)))
    far = np.where(above, np.inf, np.where(below, terms.floor, -np.inf))
    return Terms(role, near, np.where(above, -1.0, 1.0), far, np.broadcast_to(terms.floor, values.shape))


def describe_method(data: Data, method: str, terms: Terms) -> str:
    """What the method does, with the values that it put in place of BQL records."""
    values = terms.near[(data.rows.cens == 1) & (terms.role == DENSITY)]
    if not data.rows.cens.any() and method not in TRUNCATING:
        return f"{method}, but no record is censored"
    if not len(values):
        return f"{method}: {DESCRIPTIONS[method]}"
    low, high = f"{values.min():.4g}", f"{values.max():.4g}"
    imputed = low if low == high else f"{low} to {high}"
    scale = "on the log scale" if data.logged else "taking the values as not logged"
    return f"{method}: {DESCRIPTIONS[method]} (imputed: {imputed}, {scale})"


def resets(data: Data) -> np.ndarray:
    """A number for each row, which rises at each new subject and each reset."""
    return data.rows.subject + np.cumsum(data.rows.evid >= 3)


def _continues_run(data: Data, below: np.ndarray) -> np.ndarray:
    """BQL rows whose subject's previous observation of the same endpoint is BQL too, with no reset between them."""
    rows = data.rows
    period = resets(data)
    order = np.flatnonzero(rows.evid == 0)
    order = order[np.lexsort((rows.dvid[order], period[order]))]
    this, last = order[1:], order[:-1]
    return this[below[this] & below[last] & (period[this] == period[last]) & (rows.dvid[this] == rows.dvid[last])]
