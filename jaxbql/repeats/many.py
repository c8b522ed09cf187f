"""`fit_many` and `compare_methods`: whole fits of many data sets, starts or BQL methods."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import pandas as pd

from jaxbql.data import Data, read_data
from jaxbql.data.sources import Source
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.job import Job
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.methods import DESCRIPTIONS, canonical
from jaxbql.likelihood.prediction import refuse_start
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model, Value
from jaxbql.quadrature import rules
from jaxbql.repeats.spread import Workers, run_jobs
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result, number


@dataclass(frozen=True, repr=False)
class FailedFit:
    """Stands in a list of fits for one that could not be made."""

    verdict: str
    params: dict[str, Value]
    converged = False
    minus2ll = ofv = integration_error = se_error = math.nan

    @property
    def se(self) -> dict[str, Value]:
        return self.params

    def __repr__(self) -> str:
        return self.verdict


def _fit_all(
    model: Model, jobs: Sequence[Job | str], label: str, executor: Workers, progress: bool | None
) -> list[Fit | FailedFit]:
    ready = [job for job in jobs if isinstance(job, Job)]
    subjects = max((job.likelihood.data.n_subjects for job in ready), default=1)
    outcomes = iter(run_jobs([job._replace for job in ready], _whole, subjects, label, executor, progress))
    fits = (next(outcomes) if isinstance(job, Job) else job for job in jobs)
    missing = model.named(model.complete(None) * math.nan)
    return [FailedFit(f"NOT fitted. {fit}", missing) if isinstance(fit, str) else fit for fit in fits]


def _whole(fit: Fit) -> Fit:
    return fit


def fit_many(
    model: Model,
    datasets: Source | Data | Iterable[Source | Data],
    *,
    starts: Sequence[Mapping[str, Value]] | None = None,
    method: str = "m3",
    integration: rules.Rule | None = None,
    covariance: str | None = "information",
    executor: Workers = None,
    progress: bool | None = None,
) -> list[Fit | FailedFit]:
    """Fit each data set, or one data set from each of `starts`, together. Check each fit's `.converged`."""
    method = canonical(method)
    single = isinstance(datasets, str | os.PathLike | Data | pd.DataFrame)
    datasets = [datasets] if single else list(cast(Iterable[Source | Data], datasets))
    starts = [{}] * len(datasets) if starts is None else list(starts)
    if len(datasets) not in (1, len(starts)):
        raise ModelError(
            f"There are {len(starts)} starts for {len(datasets)} data sets. Give one data set, or a start for each."
        )

    def prepare(data: Source | Data) -> Likelihood | str:
        try:
            return Likelihood(model, data, method, integration)
        except (DataError, ModelError) as error:
            return str(error)

    def job(likelihood: Likelihood | str, start: Mapping[str, Value]) -> Job | str:
        declared = model.parameters
        fixed = [
            name
            for name, value in model.by_entry(start).items()
            if declared[name].fixed and value != declared[name].init
        ]
        if fixed:
            raise ModelError(
                f"A start changes {fixed[0]}, which is fixed. Use profile, or fit model.fix(...) for each value."
            )
        try:
            return likelihood if isinstance(likelihood, str) else Job(likelihood, model.with_init(start), covariance)
        except ModelError as error:
            return str(error)

    likelihoods = [prepare(data) for data in datasets] * (len(starts) if len(datasets) == 1 else 1)
    return _fit_all(model, list(map(job, likelihoods, starts)), "fitting", executor, progress)


class MethodComparison(Result):
    """`.fits` holds each method's fit, and `.skipped` the reason for each method that does not apply."""

    def __init__(self, fits: dict[str, Fit], skipped: dict[str, str]) -> None:
        self.fits, self.skipped = fits, skipped
        (name, first), free = next(iter(fits.items())), next(iter(fits.values())).model.space.free
        tables = {
            method: fit.table().loc[free, ["estimate", "se", "lower", "upper", "note"]] for method, fit in fits.items()
        }
        for method, table in tables.items():
            table.insert(4, "shift_se", (table["estimate"] - tables[name]["estimate"]) / tables[name]["se"])
            table["converged"] = fits[method].converged
        table = pd.concat(tables, names=["method"]).swaplevel().loc[free]
        moved = {
            method: own.index[own["shift_se"].abs() >= 1] for method, own in tables.items() if fits[method].converged
        }
        lines = [
            f"{method} moves {', '.join(names)} by a standard error or more from {name}."
            for method, names in moved.items()
            if len(names)
        ]
        if not lines and first.converged:
            lines = [f"No method moves an estimate by a standard error from {name}."]
        lines += [f"{method}: {fit.verdict}" for method, fit in fits.items() if not fit.converged]
        lines += [f"{method} was skipped. {reason}" for method, reason in skipped.items()]
        lines += ["The methods score different data, so their likelihoods are not comparable."]
        super().__init__(
            "Estimates (SE) by BQL method", table, "\n".join(lines), partial(parameter_plots.forest, table=table)
        )

    def summary(self) -> pd.DataFrame:
        cells = self._table.apply(
            lambda row: f"{number(row['estimate'])} ({row['note'] or format(row['se'], '.2g')})", axis=1
        )
        return cells.unstack("method", sort=False)


def compare_methods(
    model: Model,
    data: Source | Data,
    methods: Sequence[str] | None = None,
    *,
    integration: rules.Rule | None = None,
    executor: Workers = None,
    progress: bool | None = None,
) -> MethodComparison:
    """Fit under each of `methods`, by default every one that applies, and set the estimates side by side."""
    study, jobs = Study(model, read_data(data)), dict[str, Job | str]()
    for method in method_names(methods or list(DESCRIPTIONS)):
        try:
            likelihood = Likelihood.of(study, method, integration)
            refuse_start(study, likelihood.terms)
            jobs[method] = Job(likelihood, model, "information")
        except (DataError, ModelError) as error:
            if methods or method == "m3":
                raise
            jobs[method] = str(error)
    results = dict(zip(jobs, _fit_all(model, list(jobs.values()), "fitting", executor, progress), strict=True))
    fits = {method: fit for method, fit in results.items() if isinstance(fit, Fit)}
    skipped = {
        method: fit.verdict.removeprefix("NOT fitted. ") for method, fit in results.items() if method not in fits
    }
    if not fits:
        raise ModelError(next(iter(skipped.values())))
    return MethodComparison(fits, skipped)


def method_names(methods: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(canonical, [methods] if isinstance(methods, str) else methods)))
