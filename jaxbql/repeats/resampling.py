"""The nonparametric bootstrap, by subject weights."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.errors import DataError
from jaxbql.fitting.intervals import normal_quantile
from jaxbql.fitting.job import Job
from jaxbql.fitting.outcome import Fit
from jaxbql.repeats.replicates import (
    OUTCOME_COLUMNS,
    Entropy,
    Replicate,
    check_count,
    replicate_generator,
    replicate_table,
    tally,
)
from jaxbql.repeats.spread import Workers, run_jobs
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result


class Bootstrap(Result):
    """`.replicates` has a row for each replicate, with its status; `.weights(k)` counts its draws of each subject."""

    def __init__(self, fit: Fit, replicates: pd.DataFrame, level: float, weights: Callable[[int], np.ndarray]) -> None:
        self.replicates, self.weights = replicates, weights
        good = replicates.loc[replicates["converged"], fit.model.space.free].astype(float)
        columns = {
            "estimate": pd.Series(fit.estimates)[good.columns],
            "median": good.median(),
            "se": good.std(),
            "lower": good.quantile((1 - level) / 2),
            "upper": good.quantile((1 + level) / 2),
        }
        table = pd.DataFrame(columns).rename_axis("parameter")
        draw = partial(parameter_plots.histograms, replicates=good, table=table)
        super().__init__(f"Bootstrap with {100 * level:g}% percentile intervals", table, tally(replicates), draw)


def bootstrap(
    fit: Fit,
    n: int = 200,
    seed: int = 0,
    *,
    strata: str | None = None,
    level: float = 0.95,
    executor: Workers = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit `n` resamples of the subjects, drawn within each value of the column `strata` if it is given."""
    n, likelihood, _ = check_count(n), fit.likelihood, normal_quantile(level)
    fit.require_converged("bootstrap")
    fit.model.reserve(OUTCOME_COLUMNS, "bootstrap")
    weights = partial(_weights, _groups(fit, strata), fit.data.n_subjects, np.random.SeedSequence(seed).entropy)
    placement = likelihood.placement if fit.refined and likelihood.integrates else None
    job = Job(likelihood.with_nearby(None), fit.model, placement=placement, search=False, tolerance=fit.tolerance)
    makers = [lambda k=k: job._replace(weights=weights(k)) for k in range(n)]
    outcomes = run_jobs(makers, Replicate.of, fit.data.n_subjects, "bootstrap", executor, progress)
    return Bootstrap(fit, replicate_table(outcomes, list(fit.estimates)), level, weights)


def _groups(fit: Fit, strata: str | None) -> list[np.ndarray]:
    """The subjects that have observations, by stratum."""
    rows = fit.data.rows
    observed = np.flatnonzero(rows.evid == 0)
    labels = fit.data.labels(strata)[observed] if strata else 0
    pairs = pd.DataFrame({"subject": rows.subject[observed], "label": labels}, observed).drop_duplicates()
    if (bad := pairs["subject"].duplicated() | pairs["label"].isna()).any():
        raise DataError(
            f"{fit.data.where(bad.idxmax())}: {strata} is missing or changes. Give each subject one stratum."
        )
    return [group.to_numpy() for _, group in pairs.groupby("label", sort=False)["subject"]]


def _weights(groups: list[np.ndarray], subjects: int, seed: Entropy, replicate: int) -> np.ndarray:
    generator = replicate_generator(seed, replicate)
    drawn = np.concatenate([generator.choice(group, len(group)) for group in groups])
    return np.bincount(drawn, minlength=subjects).astype(float)
