"""Tables and pictures with one row for each observation."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.data import Data, read_data
from jaxbql.data.sources import Source
from jaxbql.diagnostics.binning import time_bins
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.covariates import endpoint_labels
from jaxbql.likelihood.prediction import Predicted
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.report import record_plots
from jaxbql.report.result import Result


def by_record(data: Data, columns: dict[str, np.ndarray], among: np.ndarray | None = None) -> pd.DataFrame:
    """Observations in file order, with these columns (in the order of `data.rows`). A censored DV is its limit."""
    rows = data.rows
    value = np.where(rows.cens == 1, rows.upper, np.where(rows.cens == -1, rows.lower, rows.dv))
    basics = {
        "ID": data.ids[rows.subject],
        "TIME": rows.time,
        "DVID": endpoint_labels(data),
        "DV": value,
        "CENS": rows.cens,
    }
    kept = np.flatnonzero(rows.evid == 0 if among is None else among)
    kept = kept[np.argsort(rows.position[kept])]
    return pd.DataFrame({name: values[kept] for name, values in (basics | columns).items()})


def modelled_rows(fit: Fit) -> np.ndarray:
    """The observations that the fitted law describes. Under m2 it is a law of quantified records alone."""
    return fit.likelihood.terms.role != SKIP if fit.method == "m2" else fit.data.rows.evid == 0


def _record_table(fit: Fit) -> pd.DataFrame:
    study, (lloq, uloq) = fit.likelihood.study, fit.data.assay_limits()
    predicted, floor = Predicted(study, fit.x, np.stack([0 * fit.modes, fit.modes])), fit.likelihood.terms.floor
    (typical, own), scale, dv = predicted.value, predicted.scale[1], fit.data.rows.dv
    with np.errstate(divide="ignore", invalid="ignore"):
        residual = np.where(study.logged, np.log(dv / own), dv - own) / scale
    limited = np.isfinite(lloq) & study.has_tails
    floor = np.where(fit.method == "m4-beal", floor, -np.inf)  # which rules out the values under zero
    under = Terms(np.where(limited & (lloq > floor), CENSORED, SKIP), lloq, np.ones(len(dv)), floor, floor)
    below = np.exp(predicted.log_terms(under)[1]) * (lloq > floor) if limited.any() else np.nan
    below = np.where(limited, below, np.nan)
    limits = {name: np.where(np.isfinite(limit), limit, np.nan) for name, limit in (("LLOQ", lloq), ("ULOQ", uloq))}
    return by_record(fit.data, limits | {"PRED": typical, "IPRED": own, "IWRES": residual, "P_BQL": below})


def residuals(fit: Fit) -> Result:
    """Each observation's PRED, IPRED, IWRES and probability of being BQL, the last three at its subject's mode."""
    table = _record_table(fit)
    if table["PRED"].isna().all():
        raise ModelError(
            "residuals needs predictions, but this Distribution has no mean. Judge the model by npde or vpc."
        )
    verdict = "A censored record has no IWRES, and leaving those out skews the rest; judge the model by npde and vpc."
    return Result(
        "Observed against predicted",
        table,
        verdict if table["CENS"].any() else "",
        partial(record_plots.goodness, table=table.dropna(subset="PRED")),
    )


def individual_profiles(fit: Fit, ids: Sequence[str | float] | None = None) -> Result:
    """Observations, limits and predictions for these subjects; by default nine, from least censored to most."""
    table = _record_table(fit)
    if ids is None:
        ranked = (table["CENS"] != 0).groupby(table["ID"], sort=False).mean().sort_values(kind="stable").index
        ids = ranked[np.unique(np.linspace(0, len(ranked) - 1, 9).round().astype(int))]
    if unknown := [label for label in ids if str(label) not in set(table["ID"].astype(str))]:
        raise DataError(f"{fit.data.source} has no observations for ID {unknown[0]!r}. Choose from fit.data.ids.")
    table = table[table["ID"].astype(str).isin([str(label) for label in ids])]
    return Result("Individual profiles", table, "", partial(record_plots.individuals, table=table))


def bql_pattern(data: Fit | Source | Data) -> Result:
    """Where the BQL records lie in time, for a data set or a fit."""
    data = data.data if isinstance(data, Fit) else read_data(data)
    records = by_record(data, {})
    bins = records.groupby("DVID")["TIME"].transform(lambda time: time_bins(time.to_numpy()))
    groups = records.assign(below=records["CENS"] == 1).groupby([records["DVID"], bins.rename("bin")])
    table = groups.agg(TIME=("TIME", "median"), records=("DV", "size"), bql=("below", "mean"))
    table = table.reset_index().drop(columns="bin")
    share = (records["CENS"] == 1).groupby(records["ID"]).mean()
    verdict = (
        f"{data.counts.below} of {len(records)} observations ({data.counts.below / len(records):.0%}) are BQL, in "
        f"{(share > 0).sum()} of {len(share)} subjects; {(share == 1).sum()} have only BQL records."
    )
    return Result(
        "Where the BQL records lie", table, verdict, partial(record_plots.censoring, records=records, bins=table)
    )
