"""Tables and pictures with one row for each observation."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.data import Data, read_data
from jaxbql.data.binning import time_bins
from jaxbql.data.captions import captions
from jaxbql.data.sources import Source
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.at_nodes import NodeValues
from jaxbql.likelihood.prediction import Predicted
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.outlook import timing
from jaxbql.outlook.tables import by_record
from jaxbql.report import record_plots, subject_plots
from jaxbql.report.result import Result

_MUCH_SHRINKAGE = 30  # percent
_CURVE_POINTS, _LEAST_STEPS = 240, 6  # for a subject, and between two of its doses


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
    columns = {
        "TAD": timing.time_after_dose(fit.data),
        "PRED": typical,
        "IPRED": own,
        "IWRES": residual,
        "P_BQL": below,
    }
    return by_record(fit.data, limits | columns)


class Residuals(Result):
    """`.summary()` has each endpoint's residual shrinkage: one less the SD of its IWRES."""

    def __init__(self, fit: Fit) -> None:
        table = _record_table(fit)
        if table["PRED"].isna().all():
            raise ModelError(
                "residuals needs predictions, but this Distribution has no mean. Judge the model by npde or vpc."
            )
        spread = table.groupby("DVID")["IWRES"].agg(records="count", mean="mean", sd="std")
        self._spread = spread.assign(**{"shrinkage%": (100 * (1 - spread["sd"])).round(1)})
        shrinkage = self._spread["shrinkage%"].dropna()
        each = [f"{value:.0f}%" + (f" for DVID {dvid}" if len(spread) > 1 else "") for dvid, value in shrinkage.items()]
        words = [f"Residual shrinkage is {', '.join(each)}."] if each else []
        if (shrinkage > _MUCH_SHRINKAGE).any():
            words.append("With so much, individual predictions follow the data whether or not the model is right.")
        if table["CENS"].any():
            words.append("A censored record has no IWRES, and leaving those out skews the rest; trust npde and vpc.")
        draw = partial(record_plots.goodness, table=table.dropna(subset="PRED"), captions=captions(fit.data))
        super().__init__("Goodness of fit", table, " ".join(words), draw)

    def summary(self) -> pd.DataFrame:
        return self._spread


def residuals(fit: Fit) -> Residuals:
    """Each observation's PRED, IPRED, IWRES and probability of being BQL, the last three at its subject's mode."""
    return Residuals(fit)


class Profiles(Result):
    """`.table()` has the subjects' observations, and `.curves` their predictions at many times between."""

    def __init__(self, fit: Fit, ids: Sequence[str | float] | None) -> None:
        data, table = fit.data, _record_table(fit)
        runs = by_record(data, timing.phases(data))["run"]
        if ids is None:
            ranked = (table["CENS"] != 0).groupby(table["ID"], sort=False).mean().sort_values(kind="stable").index
            each = table["DVID"].nunique() * runs.max()
            count = 9 if each == 1 else max(16 // each, 2)
            ids = ranked[np.unique(np.linspace(0, len(ranked) - 1, count).round().astype(int))]
        labels = list(map(str, [ids] if np.ndim(ids) == 0 else ids))
        if unknown := [label for label in labels if label not in set(table["ID"].astype(str))]:
            raise DataError(f"{data.source} has no observations for ID {unknown[0]!r}. Choose from fit.data.ids.")
        table = table[table["ID"].astype(str).isin(labels)]
        self.curves = _curves(fit, np.flatnonzero(np.isin(data.ids.astype(str), labels)))
        draw = partial(
            subject_plots.profiles, table=table.assign(run=runs), curves=self.curves, captions=captions(data)
        )
        super().__init__("Individual profiles", table, "", draw)


def _curves(fit: Fit, subjects: np.ndarray) -> pd.DataFrame:
    """From each subject's first row to its last sample; at its records alone if the model says nothing between them."""
    study, rows = fit.likelihood.study, fit.data.rows
    times = []
    for run in timing.runs_of(fit.data) if timing.follows_time(study) else []:
        sampled = rows.time[run.rows][rows.evid[run.rows] == 0]
        if run.subject in subjects and len(sampled):
            edges = timing.breaks(fit.data, run, rows.time[run.rows.start], sampled[-1])
            steps = max(_CURVE_POINTS // len(edges), _LEAST_STEPS)
            dense = timing.graded(fit.data, run, edges, steps, 2)
            times.append((run, np.append(dense, edges[-1:] if not dense.size else [])))
    study = timing.at_times(study, times)[0] if times else study
    values, curves = NodeValues(study, fit.x), np.full((2, len(study.endpoint)), np.nan)
    nodes = [np.column_stack([0 * mode, mode]) for mode in fit.modes[subjects]]
    for subject, own in zip(subjects, values("predictions", subjects, nodes), strict=True):
        slots, places = values.records(subject)
        curves[:, places] = own[slots].T
    columns = timing.phases(study.data) | {"PRED": curves[0], "IPRED": curves[1]}
    table = by_record(study.data, columns, study.sampled & np.isin(study.data.rows.subject, subjects))
    return table.drop(columns=["DV", "CENS"]).sort_values(["period", "TIME"], kind="stable", ignore_index=True)


def individual_profiles(fit: Fit, ids: Sequence[str | float] | None = None) -> Profiles:
    """Observations, limits and curves for these subjects; by default a few, from least censored to most."""
    return Profiles(fit, ids)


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
    draw = partial(record_plots.censoring, records=records, bins=table, captions=captions(data))
    return Result("Where the BQL records lie", table, verdict, draw)
