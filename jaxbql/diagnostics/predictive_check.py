"""The visual predictive check, with censored values treated as the intervals they are."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.data.binning import time_bins
from jaxbql.data.captions import captions
from jaxbql.diagnostics.records import modelled_rows
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.covariates import covariate, endpoint_labels
from jaxbql.likelihood.methods import resets
from jaxbql.likelihood.prediction import Predicted, simulate_values
from jaxbql.outlook.tables import by_record
from jaxbql.outlook.timing import time_after_dose
from jaxbql.report import record_plots
from jaxbql.report.result import Result, number

_VALUES_AT_ONCE = 2**22
_MOST_STRATA = 24
_BEYOND = 1e200  # stands for an open end, because interpolating with infinity gives NaN


class Vpc(Result):
    def summary(self) -> pd.DataFrame:
        table = self._table.assign(observed=self._table["shown"])
        table = table.drop(columns=["observed_lower", "observed_upper", "shown", "first", "last"])[_informative(table)]
        return table if table["stratum"].any() else table.drop(columns="stratum")


def _informative(table: pd.DataFrame) -> pd.Series:
    """All rows but the BQL fractions of a stratum in which none is observed or expected."""
    fractions = table["statistic"] == "BQL fraction"
    some = fractions & ((table["observed_upper"] > 0) | (table["simulated_upper"] > 0))
    return ~fractions | some.groupby(table["stratum"]).transform("any")


def vpc(
    fit: Fit,
    seed: int = 0,
    *,
    n: int = 500,
    bins: int | Sequence[float] | None = None,
    strata: str | None = None,
    x: str = "TIME",
    percentiles: Sequence[float] = (5, 50, 95),
    prediction_corrected: bool | Literal["scale", "shift"] = False,
    log: bool | None = None,
    log_x: bool = False,
) -> Vpc:
    """Observed percentiles and BQL fractions by bin, against their 95% intervals in `n` simulated studies.

    An observed percentile that censoring leaves open is NaN, and is shown by its bounds. Endpoints are always
    separate; `strata` names a column that splits them further. `log` chooses the value axis, by default to suit.
    Prediction correction scales values whose residual error grows with them and shifts the others, unless it is
    "scale" or "shift".
    """
    if not (isinstance(n, int | np.integer) and 20 <= n <= 100_000 and all(0 < p < 100 for p in percentiles)):
        raise ModelError("vpc needs n from 20 to 100,000 and percentiles between 0 and 100.")
    if prediction_corrected not in (False, True, None, "scale", "shift"):
        raise ModelError(f"prediction_corrected= is {prediction_corrected!r}. Give True, False, 'scale' or 'shift'.")
    data, study, rows = fit.data, fit.likelihood.study, fit.data.rows
    along, x_label = _axis(data, x)
    cells = _cells(fit, along, bins, strata)
    if prediction_corrected and not (study.has_mean & ~study.discrete)[modelled_rows(fit)].all():
        raise ModelError("Prediction correction does not apply to whole numbers, or without a mean. Use strata=.")
    factor, offset = _correction(fit, cells, prediction_corrected) if prediction_corrected else (1.0, 0.0)

    def statistics(values: np.ndarray, below: np.ndarray) -> np.ndarray:
        """(cells, percentiles + 2, studies), from arrays (studies, rows)."""
        values = values * factor + offset
        return np.array(
            [
                [*np.percentile(values[:, own], percentiles, axis=1), values[:, own].mean(1), below[:, own].mean(1)]
                for _, own in cells
            ]
        )

    ends = np.where(rows.cens != 0, np.clip([rows.lower, rows.upper], -_BEYOND, _BEYOND), rows.dv)
    observed = statistics(ends, np.tile(rows.cens == 1, (2, 1))).reshape(-1, 2)
    observed = np.where(np.abs(observed) > _BEYOND**0.5, np.copysign(np.inf, observed), observed)
    generator, simulated = np.random.default_rng(seed), []
    for part in np.array_split(np.arange(n), min(n, -(-n * len(along) // _VALUES_AT_ONCE))):
        values = simulate_values(study, fit.x, generator, len(part), fit.likelihood.terms.floor)
        simulated.append(statistics(values, values < data.assay_limits()[0]))
    lower, median, upper = np.percentile(np.concatenate(simulated, axis=2).reshape(-1, n), [2.5, 50, 97.5], axis=1)

    names = [*(f"p{p:g}" for p in percentiles), "mean", "BQL fraction"]
    places = [(stratum, *np.percentile(along[own], [50, 0, 100]), len(own)) for stratum, own in cells]
    labels = [(*place, name) for place in places for name in names]
    table = pd.DataFrame(labels, columns=["stratum", x, "first", "last", "records", "statistic"]).assign(
        observed=np.where(observed[:, 0] == observed[:, 1], observed[:, 0], np.nan),
        observed_lower=observed[:, 0],
        observed_upper=observed[:, 1],
        shown=[_shown(*pair) for pair in observed.tolist()],
        simulated_lower=lower,
        simulated=median,
        simulated_upper=upper,
        outside=(observed[:, 1] < lower) | (observed[:, 0] > upper),
    )
    # The percentiles of whole numbers move in steps, and those of a binary response say nothing.
    discrete = np.repeat([study.discrete[own[0]] for _, own in cells], len(names))
    binary = discrete & (table.groupby("stratum")["simulated_upper"].transform("max") <= 1)
    stepped, mean = table["statistic"].str.startswith("p"), table["statistic"] == "mean"
    table = table[~(mean & ~discrete) & ~(stepped & binary)].reset_index(drop=True)
    shown = table[_informative(table)]
    kinds = shown["outside"].groupby(shown["statistic"] == "BQL fraction")
    counts = [f"{own.sum()} of {len(own)} {'BQL fractions' if bql else 'observed percentiles'}" for bql, own in kinds]
    verdict = (
        f"{' and '.join(counts)} lie outside their 95% simulation intervals. Under the right model, about one in "
        "twenty does."
    )
    binned, stratum = np.zeros(len(along), bool), np.empty(len(along), object)
    for name, own in cells:
        binned[own], stratum[own] = True, name
    lloq = np.where(np.isfinite(lloq := data.assay_limits()[0]) & (not prediction_corrected), lloq, np.nan)
    extras = {"stratum": stratum, "LLOQ": lloq, "factor": factor + 0 * along, "offset": offset + 0 * along}
    records = by_record(data, extras | {x: along}, binned)
    records["DV"] = records["DV"] * records["factor"] + records["offset"]
    prefix = "corrected " if prediction_corrected else ""
    records["caption"] = prefix + records["DVID"].map(captions(data).value)
    draw = partial(record_plots.vpc, table=shown, records=records, x=x, label=x_label, log=log, log_x=log_x)
    title = "Prediction-corrected visual" if prediction_corrected else "Visual"
    return Vpc(f"{title} predictive check ({n} simulated studies)", table, verdict, draw)


def _axis(data: Data, x: str) -> tuple[np.ndarray, str]:
    """Each row's place along the horizontal axis, and its caption. Before any dose, the time after dose is 0."""
    if x.upper() == "TIME":
        return data.rows.time, captions(data).time
    if x.upper() == "TAD" and data.column(x) is None:
        return np.nan_to_num(time_after_dose(data)), captions(data).after_dose
    return covariate(data, x, "vpc")[0], x


def needs_correction(fit: Fit) -> bool:
    """Whether doses and covariates spread the records of a bin so far that a plain VPC would mostly show them."""
    study = fit.likelihood.study
    if not (study.has_mean & ~study.discrete)[modelled_rows(fit)].all():
        return False
    typical, cells = Predicted(study, fit.x).value, _cells(fit, fit.data.rows.time, None, None)
    u = np.random.default_rng(0).standard_normal((fit.data.n_subjects, fit.likelihood.engine.traits.d))
    varied = Predicted(study, fit.x, u)
    with np.errstate(invalid="ignore"):
        chance = (varied.value - typical) ** 2 + varied.scale**2 * np.where(study.logged, varied.value**2, 1)
        return bool(np.mean([typical[own].var() > chance[own].mean() for _, own in cells]) > 0.5)


def _cells(
    fit: Fit, along: np.ndarray, bins: int | Sequence[float] | None, strata: str | None
) -> list[tuple[str, np.ndarray]]:
    """The name of each bin's stratum, and its rows."""
    observed = np.flatnonzero(modelled_rows(fit))
    columns = {"DVID": endpoint_labels(fit.data)} | ({strata: fit.data.labels(strata)} if strata else {})
    keys = pd.DataFrame(columns).iloc[observed]
    groups = keys.groupby(list(keys), dropna=False)
    if len(groups) > _MOST_STRATA:
        raise ModelError(
            f"strata={strata!r} makes {len(groups)} panels, over the limit of {_MOST_STRATA}. Group its values first."
        )
    cells = []
    for values, group in groups:
        name = ", ".join(
            f"{key} {number(value)}"
            for key, value in zip(keys, values, strict=True)
            if key == strata or keys[key].nunique() > 1
        )
        own = group.index.to_numpy()
        codes = time_bins(along[own], bins, resets(fit.data)[own] if along is fit.data.rows.time else None)
        cells += [(name, own[codes == code]) for code in np.unique(codes)]
    return cells


def _correction(fit: Fit, cells: list[tuple[str, np.ndarray]], how: bool | str) -> tuple[np.ndarray, np.ndarray]:
    """A factor and an offset that carry each row's PRED to its bin's median."""
    typical = Predicted(fit.likelihood.study, fit.x).value
    scaled = np.full(len(typical), how == "scale") if isinstance(how, str) else _error_is_relative(fit)
    factor, offset = np.ones(len(typical)), np.zeros(len(typical))
    for _, own in cells:
        median = np.median(typical[own])
        if scaled[own[0]]:
            alike = own[np.sign(typical[own]) * np.sign(median) > 0]
            factor[alike] = median / typical[alike]
        else:
            offset[own] = np.where(np.isfinite(typical[own] + median), median - typical[own], 0)
    return factor, offset


def _error_is_relative(fit: Fit) -> np.ndarray:
    """The rows of the endpoints whose law is log-normal, or whose residual SD grows with the prediction.

    An SD may be any expression, so this is seen by moving each parameter a little.
    """
    study, dvid = fit.likelihood.study, fit.data.rows.dvid
    u = np.full((fit.data.n_subjects, fit.likelihood.engine.traits.d), 0.1)
    here, agreement = Predicted(study, fit.x, u), np.zeros(len(dvid))
    for move in np.diag(1e-3 * np.where(fit.x == 0, 1.0, fit.x)):
        there = Predicted(study, fit.x + move, u)
        with np.errstate(invalid="ignore"):
            agreement += np.nan_to_num(np.sign((abs(there.value) - abs(here.value)) * (there.scale - here.scale)))
    return study.logged | ((np.bincount(dvid, agreement)[dvid] > 0) & np.isnan(fit.data.log_base))


def _shown(lower: float, upper: float) -> str:
    if lower == upper:
        return number(lower)
    return (
        f"<{number(upper)}"
        if lower == -np.inf
        else f">{number(lower)}"
        if upper == np.inf
        else f"{number(lower)} to {number(upper)}"
    )
