"""Profile likelihoods and the intervals that they give."""

import bisect
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.errors import ModelError
from jaxbql.fitting.intervals import normal_quantile, wald_interval
from jaxbql.fitting.job import Job
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.quadrature.rules import Laplace
from jaxbql.repeats.replicates import (
    INTERRUPTED,
    OUTCOME_COLUMNS,
    Replicate,
    replicate_table,
    tally,
)
from jaxbql.repeats.spread import Workers, run_jobs
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result, number

_ROUNDS = 6
_NEAR_TARGET = 0.1  # standard errors from a fitted point within which an end is interpolated
_LEVEL = 1e-3  # a profile that rises less than this between its last points has levelled off
_STEPS = 2.0 ** np.arange(-60, 61)  # whatever its unit, a parameter is felt at one of these


class Profile(Result):
    """`.interval` is (lower, upper). An end that the likelihood never excludes is the parameter's bound."""

    def __init__(self, fit: Fit, name: str, table: pd.DataFrame, level: float, interval: tuple[float, float]) -> None:
        self.interval, self._name = interval, name
        lower, upper = (number(end) or "not found" for end in interval)
        verdict = f"{100 * level:g}% profile interval for {name}: {lower} to {upper}. {tally(table)}"
        if table["rise"].min() < -2 * fit.tolerance:
            verdict += " The profile found a higher likelihood than the fit's; refit from its best row."
        draw = partial(
            parameter_plots.profile, table=table, name=name, threshold=normal_quantile(level) ** 2, interval=interval
        )
        super().__init__(f"Profile likelihood of {name}", table, verdict, draw)

    def summary(self) -> pd.DataFrame:
        return self._table[[self._name, "rise", "converged"]]


def profile(
    fit: Fit, name: str, *, level: float = 0.95, executor: Workers = None, progress: bool | None = None
) -> Profile:
    """Refit with `name` held at values on both sides, further out or closer in until the interval's ends are found."""
    target, entries = normal_quantile(level), fit.model.require([name])
    if entries != [name]:
        raise ModelError(f"{name} is an array. Name one of its entries, as in profile(fit, {entries[0]!r}).")
    declared, best = fit.model.parameters[name], fit.estimates[name]
    if declared.fixed:
        raise ModelError(f"{name} is fixed, so it has no profile. Use score_test, or fit model.free({name!r}).")
    fit.require_converged("profile")
    fit.model.reserve([*OUTCOME_COLUMNS, "distance", "rise"], "profile")
    model, bounds = fit.model, (declared.lower, declared.upper)
    inward, room = (1, best - bounds[0]) if best - bounds[0] <= bounds[1] - best else (-1, bounds[1] - best)
    se = fit.standard_errors[name] if 0 < fit.standard_errors[name] < room else _felt_step(fit, name, inward)

    def at(distance: float) -> float:
        """The value this many standard errors away.

        Near a bound, the log or logit scale would overshoot away from it by orders of magnitude.
        """
        if name in fit.flags or (se >= room and distance * inward > 0):
            return best + distance * se
        return float(wald_interval(best, distance * min(se, 2 * room), declared)[1])

    def held(value: float) -> Job:
        return Job(fit.likelihood, model.fix({name: value}), search=False, tolerance=fit.tolerance)

    own = Replicate.of(fit)._replace(converged=True)
    table = replicate_table([own], list(fit.estimates)).assign(distance=0.0, rise=0.0)
    distances = [side * target * part for side in (-1, 1) for part in (0.3, 0.6, 0.85, 1.1, 1.4)]
    ends = [np.nan, np.nan]
    for _ in range(_ROUNDS):
        distances = [distance for distance in distances if bounds[0] < at(distance) < bounds[1]]
        if not distances or (table["status"] == INTERRUPTED).any():
            break
        makers = [partial(held, at(distance)) for distance in distances]
        rows = replicate_table(
            run_jobs(makers, Replicate.of, fit.data.n_subjects, f"profiling {name}", executor, progress),
            list(fit.estimates),
        )
        rows = rows.assign(**{name: list(map(at, distances))}, distance=distances, rise=rows["minus2ll"] - fit.minus2ll)
        table, distances = pd.concat([table, rows]).sort_values("distance", ignore_index=True), []
        for k, side in enumerate((-1, 1)):
            crossing, more = _crossing(table[table["converged"] & (side * table["distance"] >= 0)][::side], target)
            reached = table["converged"].iloc[-k]  # otherwise the furthest fit failed, and says nothing
            ends[k] = at(crossing) if np.isfinite(crossing) else bounds[k] if reached else np.nan
            distances += [d for d in more if not np.isclose(table["distance"], d).any()]
    return Profile(fit, name, table.drop(columns="distance"), level, (ends[0], ends[1]))


def _felt_step(fit: Fit, name: str, way: int) -> float:
    """A stand-in for a standard error: about how far `name` alone must move this `way` to change -2LL by 1."""
    declared, best = fit.model.parameters[name], fit.estimates[name]
    laplace = Likelihood.of(fit.likelihood.study, fit.method, Laplace())

    def minus2ll(step: float) -> float:
        return -2 * float(laplace(fit.estimates | {name: best + way * step}))

    steps = _STEPS[(declared.upper - declared.lower) / 2 > _STEPS]
    level = minus2ll(0.0)
    felt = bisect.bisect(steps, False, key=lambda step: not abs(minus2ll(step) - level) < 1)
    return float(steps[min(felt, len(steps) - 1)])


def _crossing(rows: pd.DataFrame, target: float) -> tuple[float, list[float]]:
    """Where the root of the rise, which is nearly linear, reaches `target` along these rows; and where to look next."""
    distance, root = rows["distance"].to_numpy(), np.sqrt(rows["rise"].clip(lower=0).to_numpy(float))
    if root.max() < target:
        level = len(root) > 2 and abs(root[-1] ** 2 - root[-2] ** 2) < _LEVEL
        return np.nan, [] if level else [1.5 * distance[-1], 2.5 * distance[-1]]
    pair = slice(int(np.argmax(root >= target)) - 1, int(np.argmax(root >= target)) + 1)
    crossing = float(np.interp(target, root[pair], distance[pair]))
    return crossing, [crossing] if np.abs(root[pair] - target).min() > _NEAR_TARGET else []
