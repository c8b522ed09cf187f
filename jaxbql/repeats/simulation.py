"""Simulation studies: what each BQL method would give under the user's own design."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.data import Data, read_data
from jaxbql.data.sources import Source
from jaxbql.fitting.intervals import normal_quantile, wald_interval
from jaxbql.fitting.job import Job
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.prediction import kernel_vector, simulate_values
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model
from jaxbql.outlook.binding import model_of
from jaxbql.quadrature import rules
from jaxbql.repeats.many import method_names
from jaxbql.repeats.replicates import (
    OUTCOME_COLUMNS,
    Replicate,
    check_count,
    replicate_generator,
    replicate_table,
    tally,
)
from jaxbql.repeats.spread import Workers, run_jobs
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result


class SimulationStudy(Result):
    """`.replicates` and `.errors` hold every fit's estimates and standard errors, by method and replicate."""

    def __init__(self, model: Model, replicates: pd.DataFrame, errors: pd.DataFrame, bql: float, level: float) -> None:
        self.replicates, self.errors = replicates, errors
        rows, methods = {}, replicates.index.unique("method")
        for method in methods:
            good = replicates.loc[method, "converged"]
            for name in model.space.free:
                true, estimates = model.parameters[name].init, replicates.loc[method, name][good].to_numpy(float)
                se = errors.loc[method, name][good].to_numpy(float)
                lower, upper = wald_interval(estimates, normal_quantile(level) * se, model.parameters[name])
                covered = pd.Series((lower <= true) & (true <= upper))[np.isfinite(se)]
                error, percent = pd.Series(estimates - true), 100 / (abs(true) or np.nan)
                rows[method, name] = {
                    "true": true,
                    "bias": error.mean(),
                    "bias%": percent * error.mean(),
                    "rmse": (error**2).mean() ** 0.5,
                    "rmse%": percent * (error**2).mean() ** 0.5,
                    "coverage%": 100 * covered.mean(),
                    "intervals": len(covered),
                }
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["method", "parameter"])
        verdict = "\n".join(f"{method}: {tally(replicates.loc[method])}" for method in methods)
        title = f"Simulation study with about {bql:.0%} BQL; coverage of {100 * level:g}% intervals"
        super().__init__(title, table, verdict, partial(parameter_plots.operating, table=table, level=level))


def simulation_study(
    model: Model | Fit,
    data: Source | Data,
    n: int = 200,
    methods: Sequence[str] = ("m3", "m4-omit", "m5"),
    seed: int = 0,
    *,
    params: Mapping[str, float] | None = None,
    integration: rules.Rule | None = None,
    level: float = 0.95,
    executor: Workers = None,
    progress: bool | None = None,
) -> SimulationStudy:
    """Simulate the design `n` times at `params`, by default the model's values, and fit each by every method."""
    n, methods, _ = check_count(n), method_names(methods), normal_quantile(level)
    model = model_of(model)
    model.reserve(OUTCOME_COLUMNS, "simulation_study")
    study, x = Study(model, read_data(data)), kernel_vector(model, params)
    truth, entropy = model.with_init(params or {}), np.random.SeedSequence(seed).entropy

    def job(replicate: int, method: str) -> Job:
        values = simulate_values(study, x, replicate_generator(entropy, replicate), 1)[0]
        return Job(Likelihood.of(study.with_values(values), method, integration), truth, "information")

    counts = [job(0, method).likelihood.data.counts for method in methods][-1]  # refuses a method that cannot apply
    index = pd.MultiIndex.from_product([range(n), methods], names=["replicate", "method"])
    outcomes = run_jobs(
        [partial(job, *key) for key in index], Replicate.of, study.data.n_subjects, "simulating", executor, progress
    )
    errors = [{} if isinstance(outcome, str) else outcome.se for outcome in outcomes]
    tables = replicate_table(outcomes, list(truth.parameters)), pd.DataFrame(errors, columns=list(truth.parameters))
    bql = counts.below / (counts.below + counts.above + counts.quantified)
    replicates, se = (table.set_index(index.swaplevel()) for table in tables)
    return SimulationStudy(truth, replicates, se, bql, level)
