"""`fit`: one fit from start to finish, alone or among many."""

import math
import numbers
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxbql.data import Data
from jaxbql.data.sources import Source
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting import basins, control
from jaxbql.fitting.ascent import maximise
from jaxbql.fitting.jumps import missed_jumps
from jaxbql.fitting.objective import Anchored, FollowingModes, Objective, Point, kernel_values, natural_values
from jaxbql.fitting.optimizers import maximise_with
from jaxbql.fitting.outcome import Fit
from jaxbql.fitting.rivals import solve_highest
from jaxbql.fitting.solve import Plan, Solution, polished, solve_by_rule, solve_exactly
from jaxbql.fitting.solver_check import solver_problems
from jaxbql.fitting.status import Flag, Problem, Status
from jaxbql.fitting.watch import Stage, Watch
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.nearby import Nearby
from jaxbql.likelihood.prediction import refuse_impossible
from jaxbql.modeling.model import Model
from jaxbql.quadrature import rules
from jaxbql.quadrature.placement import compile_kernels
from jaxbql.quadrature.refinement import error_tolerance
from jaxbql.quadrature.sites import Placement
from jaxbql.quadrature.tasks import Subjects
from jaxbql.runtime import deadline
from jaxbql.runtime.devices import device_name
from jaxbql.runtime.progress import showing

if TYPE_CHECKING:
    import optax

COVARIANCES = ("information", "sandwich", None)
MOST_ESTIMATED = 1000  # the information takes a matrix of this size for each subject


class Job(NamedTuple):
    likelihood: Likelihood
    model: Model  # the likelihood's, perhaps with other starting values or more parameters fixed
    covariance: str | None = None
    weights: np.ndarray | None = None  # one for each subject of the study
    optimizer: "optax.GradientTransformation | None" = None
    placement: Placement | None = None  # refined nodes for every scored subject, at a start that is near the maximum
    search: bool = True  # whether to look for a higher maximum than the nearest
    tolerance: float | None = None  # in -2LL; None for the usual one
    end: float = math.inf  # on the clock of `time.monotonic`

    def run(self, engine: Subjects | None = None, watch: Watch | None = None) -> Fit:
        """`engine` may stand in for the likelihood's own."""
        if self.covariance not in COVARIANCES:
            raise ModelError(f"covariance= is {self.covariance!r}. Choose from {COVARIANCES}.")
        _refuse_too_many(self.model)
        likelihood = self.likelihood.with_nearby(None)
        weights = np.ones(likelihood.data.n_subjects) if self.weights is None else self.weights
        drawn = np.flatnonzero(weights[likelihood.scored] > 0)
        if not len(drawn):
            raise DataError(
                f"{likelihood.data.source} has no record that {likelihood.method} scores. Use m3, or add data."
            )
        integrals = replace(likelihood.integrals, engine=engine or likelihood.engine, subjects=likelihood.scored[drawn])
        weighed = weights[integrals.subjects]
        tolerance = self.tolerance or error_tolerance(weighed.sum())
        objective = Objective(integrals, self.model.space, weighed, FollowingModes(), tolerance, watch or Watch())
        placement, z = self.placement and self.placement.select(drawn), self.model.to_vector()
        start = objective(z, placement.first_sites()) if placement else objective.afresh(z, integrals.subjects)
        if np.isnan(start.value) and not placement:
            self._refuse_start(start)
        with deadline.until(self.end):
            solution = polished(objective, self._solve(objective, start, placement))

        problems = _problems(solution, objective.tolerance)
        if np.isfinite(solution.point.value):
            if names := missed_jumps(objective.by(Anchored(refined=False)), solution.point, likelihood.study):
                problems.insert(0, Problem(Status.MISSED_JUMP, ", ".join(names)))
            u = np.zeros((len(weights), likelihood.engine.traits.d))
            u[integrals.subjects] = solution.point.placement.centres
            problems += solver_problems(likelihood, solution.point.x, u, weights, objective.tolerance)
        return self._fit(solution, problems, tolerance)

    def _solve(self, objective: Objective, point: Point, placement: Placement | None) -> Solution:
        objective.watch.stage, z = Stage.APPROACHING, point.z
        plan = Plan(maximise if self.optimizer is None else partial(maximise_with, self.optimizer), self.covariance, z)
        if placement is not None:
            return solve_exactly(objective, point, plan, placement._replace(anchor=None))
        if not self.likelihood.integrates:
            return solve_by_rule(objective, point, plan)._replace(value_error=0.0, se_error=0.0)
        solve = solve_exactly if self.likelihood.refined else solve_by_rule
        if self.optimizer is not None or not len(z):
            return solve(objective, point, plan)
        if not self.search:
            return solve(objective, basins.approach(objective, point), plan)
        points = basins.contenders(objective, point, self.likelihood.study)
        return solve(objective, points[0], plan) if len(points) == 1 else solve_highest(solve, objective, points, plan)

    def _refuse_start(self, point: Point) -> None:
        data, subjects = (
            self.likelihood.data,
            point.placement.subjects[~np.isfinite(point.values + (point.scores**2).sum(1))],
        )
        refuse_impossible(self.likelihood.study, self.likelihood.terms, point.x, np.isin(data.rows.subject, subjects))
        raise ModelError(
            f"{data.source}, ID {', '.join(map(str, data.ids[subjects[:5]]))} ({len(subjects)} in all): the likelihood "
            f"of {self.model.name}() or its gradient is not finite at the starting values. Start nearer the data or "
            "with a larger residual error, and keep square roots, logs and powers away from zero."
        )

    def _fit(self, solution: Solution, problems: list[Problem], tolerance: float) -> Fit:
        point, found = solution.point, solution.uncertainty
        jacobian = natural_values(self.model.space, point.z)[1]
        matrices = {"information": found.covariance, "sandwich": found.sandwich} if found and found.maximum else {}
        # The nodes of a resample lack the subjects that were not drawn.
        nearby = (
            Nearby(point.x, point.placement, solution.value_error, tolerance=tolerance)
            if self.weights is None
            else None
        )
        return Fit(
            likelihood=self.likelihood.with_nearby(nearby),
            estimates=self._params(point.z),
            minus2ll=-2 * point.value,
            problems=problems,
            covariances={name: jacobian @ matrix @ jacobian.T for name, matrix in matrices.items()},
            covariance=self.covariance,
            flags=found.flags if found else {},
            measured_se_error=solution.se_error,
            other_maxima=[(-2 * rival.value, self._params(rival.z)) for rival in solution.rivals],
            device=device_name(),
            tolerance=tolerance,
        )

    def so_far(self, watch: Watch, why: Status) -> Fit:
        """The best point of a fit that was stopped. Nothing about it was checked, and reading it starts no check."""
        assert watch.z is not None
        tolerance = self.tolerance or error_tolerance(len(self.likelihood.scored))
        nearby = Nearby(kernel_values(self.model.space, watch.z)[0], error=math.nan, tolerance=tolerance)
        return Fit(
            likelihood=self.likelihood.with_nearby(nearby),
            estimates=self._params(watch.z),
            minus2ll=-2 * watch.value,
            problems=[Problem(why, str(watch.stage))],
            covariances={},
            covariance=self.covariance,
            flags={},
            measured_se_error=None,
            other_maxima=[],
            device=device_name(),
            tolerance=tolerance,
        )

    def _params(self, z: np.ndarray) -> dict[str, float]:
        return dict(zip(self.model.parameters, natural_values(self.model.space, z)[0].tolist(), strict=True))


def _refuse_too_many(model: Model) -> None:
    if isinstance(model, Model) and len(model.space.free) > MOST_ESTIMATED:
        raise ModelError(
            f"{model.name}() has {len(model.space.free):,} free parameters, and fit takes at most {MOST_ESTIMATED:,}. "
            "Fix some, or maximise Likelihood(model, data) with optax."
        )


def _problems(solution: Solution, tolerance: float) -> list[Problem]:
    problems = []
    if not math.isfinite(solution.point.value):
        problems.append(Problem(Status.INTEGRAL_FAILED))
    elif solution.stalled:
        return [Problem(Status.STALLED, ", ".join(solution.stalled)), *_unidentifiable(solution)]
    elif not solution.converged:
        problems.append(Problem(Status.STOPPED_SHORT))
    if (solution.value_error or 0) > tolerance:
        problems.append(Problem(Status.ROUGH_VALUE, f"{tolerance:g}"))
    elif not solution.estimate_error <= control.SHIFT_TOLERANCE:
        problems.append(Problem(Status.ROUGH_ESTIMATES, f"{solution.estimate_error:.2g}"))
    problems += _unidentifiable(solution)
    if not problems and not (solution.se_error or 0) <= control.SE_TOLERANCE:
        problems.append(Problem(Status.ROUGH_ERRORS, f"{solution.se_error:.0%}"))
    return problems


def _unidentifiable(solution: Solution) -> list[Problem]:
    flags = solution.uncertainty.flags if solution.uncertainty else {}
    names = [name for name, flag in flags.items() if flag is Flag.UNIDENTIFIABLE]
    return [Problem(Status.UNIDENTIFIABLE, ", ".join(names))] if names else []


def fit(
    model: Model,
    data: Source | Data,
    method: str = "m3",
    integration: rules.Rule | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    progress: bool | None = None,
    covariance: str | None = "information",
    *,
    tolerance: float | None = None,
    time_limit: float | None = None,
) -> Fit:
    """Maximise the marginal likelihood.

    With no `integration`, each subject's rule is refined until the error is under `tolerance` in -2LL, by default
    max(0.1, 0.001 x subjects), a tenth of a standard error in each estimate, and 5% in each standard error.
    `optimizer` is any optax optimiser. `covariance` is "information", "sandwich", or None for no standard errors.
    After `time_limit` seconds, or Ctrl-C, it returns the best point so far, not converged.
    The progress bar shows in a terminal or notebook unless `progress` says otherwise.
    """
    for name, value in dict(tolerance=tolerance, time_limit=time_limit).items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not value > 0):
            raise ModelError(f"{name}= is {value!r}. Give a number above zero, or leave it out.")
    if tolerance is not None and (integration is not None or math.isinf(tolerance)):
        raise ModelError("tolerance= bounds the error of the default integration. Give a finite one, and no rule.")
    _refuse_too_many(model)
    end, watch = time.monotonic() + (time_limit or math.inf), Watch()
    with showing(progress, watch):
        likelihood = Likelihood(model, data, method, integration)
        one_a_bucket = np.unique(likelihood.engine.part, return_index=True)[1]
        compile_kernels(likelihood.engine, likelihood.integration, one_a_bucket, len(model.parameters))
        job = Job(likelihood, model, covariance, optimizer=optimizer, tolerance=tolerance, end=end)
        try:
            return job.run(watch=watch)
        except deadline.OutOfTimeError:
            return job.so_far(watch, Status.OUT_OF_TIME)
        except KeyboardInterrupt:
            if watch.z is None:
                raise
    warnings.warn("The fit was interrupted, and returns its best point so far.", stacklevel=2)
    return job.so_far(watch, Status.INTERRUPTED)
