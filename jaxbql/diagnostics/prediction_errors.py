"""Normalised prediction distribution errors that are exactly standard normal under censoring."""

from functools import partial

import numpy as np
import pandas as pd

from jaxbql.data.binning import time_bins
from jaxbql.data.captions import captions
from jaxbql.diagnostics.copies import for_each_copy
from jaxbql.diagnostics.filtering import filtered_tails
from jaxbql.diagnostics.records import modelled_rows
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.methods import TRUNCATING
from jaxbql.likelihood.prediction import Predicted, is_certain
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.outlook.tables import by_record
from jaxbql.outlook.timing import time_after_dose
from jaxbql.report import record_plots
from jaxbql.report.result import Result

_ROUNDING = 0.05  # residual SDs
_SHORT_SERIES = 16  # records, up to which a whole integral for each is the quicker way


class Npde(Result):
    """`.table()` has a row for each observation, with its `PD` and `NPDE`; `.summary()` tests them by endpoint."""

    def __init__(self, fit: Fit, seed: int) -> None:
        from scipy import special

        study = fit.likelihood.study
        described = modelled_rows(fit) & study.has_tails
        if not described.any():
            raise ModelError("npde needs a CDF, which this Distribution lacks. Judge the model by vpc.")
        predicted = Predicted(study, fit.x)
        terms = fit.likelihood.under(fit.method if fit.method in TRUNCATING else "m3").terms
        low, high = _at_both_ends(fit, terms, *_intervals(fit, terms, predicted), predicted)
        # Both tails are carried, because one minus a tiny probability has no digits left.
        below, above = low + np.random.default_rng(seed).random(len(described)) * (high - low)
        with np.errstate(invalid="ignore"):
            errors = np.where(below < above, 1, -1) * special.ndtri(np.maximum(np.minimum(below, above), 1e-300))
        columns = {"TAD": time_after_dose(fit.data), "PRED": predicted.value, "PD": below, "NPDE": errors}
        table = by_record(fit.data, columns, described)
        self.by_row = np.where(described, errors, np.nan)  # in the order of `data.rows`

        tests = table.groupby("DVID")["NPDE"].agg(records="count", mean="mean", variance="var")
        tests["p_mean"] = 2 * special.ndtr(-tests["mean"].abs() * np.sqrt(tests["records"]))
        smaller = special.chdtr(tests["records"] - 1, (tests["records"] - 1) * tests["variance"])
        tests["p_variance"] = 2 * np.minimum(smaller, 1 - smaller)
        tests["p_trend"] = table.groupby("DVID")[["TIME", "NPDE"]].apply(_trend)
        self._tests = tests
        p_values = tests.filter(like="p_")
        faults = [name.removeprefix("p_") for name in p_values if p_values[name].min() < 0.05 / p_values.size]
        verdict = (
            f"The NPDE depart from N(0, 1) in their {' and '.join(faults)}: the model does not describe these data."
        )
        verdict = verdict if faults else "The NPDE are consistent with N(0, 1), with no trend in time."
        if failed := table["NPDE"].isna().sum():
            verdict += f" The integral failed for {failed} records, which are NaN."
        if lacking := (modelled_rows(fit) & ~described).sum():
            verdict += f" {lacking} records have no NPDE, because their Distribution has no CDF."
        draw = partial(record_plots.npde, table=table, captions=captions(fit.data))
        super().__init__("Normalised prediction distribution errors", table, verdict, draw)

    def summary(self) -> pd.DataFrame:
        return self._tests


def _trend(rows: pd.DataFrame) -> float:
    """The p-value that the NPDE have one mean in all time bins."""
    from scipy import special

    bins = (rows["NPDE"] - rows["NPDE"].mean()).groupby(time_bins(rows["TIME"].to_numpy()))
    return special.chdtrc(len(bins) - 1, (bins.mean() ** 2 * bins.count()).sum()) if len(bins) > 1 else np.nan


def _intervals(fit: Fit, terms: Terms, predicted: Predicted) -> tuple[np.ndarray, np.ndarray]:
    """Where each record's value lies. A whole number takes up the half steps on both sides of it."""
    rows, study = fit.data.rows, fit.likelihood.study
    # A value reported as exactly the floor of its law was rounded to it. There its NPDE would be infinite.
    spread = np.where(study.logged, rows.dv, 1.0) * predicted.scale
    measured = np.where(rows.dv == terms.floor, rows.dv + _ROUNDING * spread, rows.dv)
    ends = np.where(rows.cens != 0, [rows.lower, rows.upper], measured)
    whole = np.select(
        [rows.cens == 1, rows.cens == -1], [np.ceil(ends) - 0.5, np.floor(ends) + 0.5], np.add(ends, [[-0.5], [0.5]])
    )
    low, high = np.where(study.has_tails, np.where(study.discrete, whole, ends), [[-np.inf], [np.inf]])
    return low, high


def _at_both_ends(
    fit: Fit, terms: Terms, low: np.ndarray, high: np.ndarray, predicted: Predicted
) -> tuple[np.ndarray, np.ndarray]:
    """`_tails` at the two ends of each record's interval. One pass serves unless they are finite and differ."""
    logged = fit.likelihood.study.logged
    low, high = (np.where((logged & (end <= 0)) | (end <= terms.floor), -np.inf, end) for end in (low, high))
    first = _tails(fit, terms, np.where(np.isfinite(low), low, high), predicted)
    again = np.isfinite(low) & (high != low)
    second = _tails(fit, terms, np.where(again, high, np.inf), predicted)
    return np.where(np.isfinite(low), first, [[0.0], [1.0]]), np.where(again, second, first)


def _tails(fit: Fit, terms: Terms, value: np.ndarray, predicted: Predicted) -> np.ndarray:
    """(2, rows): the probabilities of lying below and above `value`, given the subject's earlier records."""
    wanted = (terms.role != SKIP) & np.isfinite(value)
    subject, costly = fit.data.rows.subject, fit.likelihood.engine.traits.noisy
    long = np.bincount(subject, terms.role != SKIP)[subject] > _SHORT_SERIES
    # Running sums need a product over the records, which a correlation does not leave.
    joint = filtered_tails(fit, terms, value, wanted & (long | costly) & (not fit.likelihood.study.series))
    hard = np.flatnonzero(wanted & np.isnan(joint).any(0))
    joint[:, hard] = _by_copies(fit, terms, value, hard, predicted)
    with np.errstate(invalid="ignore"):
        return np.where(wanted, np.exp(joint - np.logaddexp(*joint)), [value == np.inf, value != np.inf])


def _by_copies(fit: Fit, fitted: Terms, value: np.ndarray, focus: np.ndarray, predicted: Predicted) -> np.ndarray:
    """(2, len(focus)): the log probability of each side and the earlier records, from a whole integral for each."""
    copies, side = np.repeat(focus, 2), np.tile([1.0, -1.0], len(focus))

    def edit(terms: Terms, index: np.ndarray, which: np.ndarray) -> Terms:
        here = (index == copies[which]) & (terms.role != SKIP)
        return terms._replace(
            role=np.where(here, CENSORED, np.where(index > copies[which], SKIP, terms.role)),
            near=np.where(here, value[index], terms.near),
            side=np.where(here, side[which], terms.side),
            far=np.where(here, np.where(side[which] > 0, terms.floor, np.inf), terms.far),
        )

    joint = for_each_copy(fit, fitted, fit.data.rows.subject[copies], edit)[0]
    return np.where(_one_sided(fit, value, predicted)[copies] & np.isnan(joint), -np.inf, joint).reshape(-1, 2).T


def _one_sided(fit: Fit, value: np.ndarray, predicted: Predicted) -> np.ndarray:
    """Rows on which one side of `value` cannot occur: the law has no spread, or its support ends there."""
    study, none = fit.likelihood.study, np.full(len(value), np.inf)
    supplied = ~study.scaled & np.isfinite(value)
    if not supplied.any():
        return is_certain(study, predicted)
    sides = (
        Terms(np.where(supplied, CENSORED, SKIP), value, np.full(len(value), side), -side * none, -none)
        for side in (1.0, -1.0)
    )
    return is_certain(study, predicted) | (sum(map(predicted.log_terms, sides)) == -np.inf)


def npde(fit: Fit, seed: int = 0) -> Npde:
    """Each record's predictive CDF given its subject's earlier records, as a normal quantile.

    A censored record takes a uniform draw within its interval, and later records are conditioned on the interval
    alone, so the errors are independent and standard normal under the true model.
    """
    return Npde(fit, seed)
