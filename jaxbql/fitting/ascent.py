"""Maximising an objective by BFGS, in coordinates that the subjects' scores or the information whiten."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxbql.fitting.curvature import Curvature, curvature, enough_subjects, information, score_products, whitening
from jaxbql.fitting.objective import Anchored, Objective, Point
from jaxbql.fitting.uncertainty import flat

MOST_CYCLES = 60  # each measures the information, then takes a few steps
_MOST_STEPS = 40  # before the first cycle
_MEMORY = 10  # steps
_LONGEST_STEP = 1.0  # on the log or logit scale
_MOST_BACKTRACKS = 12
_SUFFICIENT_RISE, _OVERSHOOT = 1e-4, 0.9  # Wolfe's constants
_SPENT = 1e-5  # a bounded parameter whose scores add up to less has reached its bound
_ESCAPES = (1.0, 2.0, 3.0, 4.5, 6.0, 8.0, 11.0)  # moves away from a bound, on the log or logit scale
_WORTH_ESCAPING = 2e-3  # in log-likelihood
_DIP, _COSTLY_DIP = 1.0, 0.1  # in log-likelihood: after such a fall, a ray is taken to be past any maximum
_ADRIFT, _MIDDLE = 4.0, 6.0  # on the logit scale
_SADDLE_RIDGE = 1e-4
_FEW_RIDGE = 0.02  # of the score products' diagonal, where too few subjects leave them nearly singular

# Gains, which are falls in -2LL that a Newton step promises.
_ROUGH = 0.1  # a climb to a tolerance above this may stop at a spike
_BY_SCORES = 3e-4  # the score products are trusted this far
_CLOSE = 1e-3  # from here the information no longer changes
_PROGRESS, _IDLE_CYCLES = 1e-3, 2  # a climb ends after this many cycles in a row that each gain less
_FLAT_RIDGE = 2.0  # a costly one also ends once it has gained less than this while it moved along a ridge:
_FAR_ALONG, _ALONGSIDE = np.log(10), 0.3  # so far in one typical value, and so far upward in another


class Ascent(NamedTuple):
    point: Point
    converged: bool
    curvature: Curvature | None  # at or very near the point, if it was measured
    stalled: tuple[str, ...] = ()  # the parameters that had yet to settle, if it ended for want of progress


def metric(objective: Objective, point: Point, matrix: np.ndarray) -> np.ndarray:
    """Whitening for `matrix`, with more curvature on the log and logit scales.

    Near its bound such a parameter has the curvature |gradient|, which the score products lack. The floor keeps a
    nearly flat one still until the others have settled.
    """
    bounded = objective.space.sides > 0
    slopes = bounded * np.abs(point.gradient)
    extra = slopes + bounded * np.clip(slopes.max() / 10, 1e-6, 1)
    if np.linalg.eigvalsh(matrix)[0] < 0:
        inverse = np.linalg.inv(whitening(matrix))
        matrix = inverse.T @ inverse
    return whitening(matrix + np.diag(extra))


def gain(objective: Objective, point: Point, matrix: np.ndarray) -> float:
    """The fall in -2LL that a Newton step promises: the squared distance to the optimum in standard errors."""
    return float(((point.gradient @ metric(objective, point, matrix)) ** 2).sum())


def _updated(inverse: np.ndarray, history: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """An inverse Hessian after BFGS's update for each step and fall in the gradient, scaled first to suit the last."""
    if history:
        step, change = history[-1]
        inverse = inverse * (step @ change) / (change @ inverse @ change)
    for step, change in history:
        projection = np.eye(len(step)) - np.outer(step, change) / (step @ change)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ change)
    return inverse


def climb(
    objective: Objective,
    point: Point,
    matrix: np.ndarray | None,
    tolerance: float,
    steps: int,
    until: Callable[[Point], bool] = lambda point: False,
) -> Ascent:
    """At most this many steps, from the information `matrix` or else from each point's own score products.

    It is abandoned at a step that reaches a point which meets `until`.
    """
    trail = [point]
    history: list[tuple[np.ndarray, np.ndarray]] = []
    boost, memory = 1.0, _MEMORY if enough_subjects(point) else max(_MEMORY, 2 * len(point.z))
    for _ in range(steps):
        white = metric(objective, point, _by_scores(objective, point) if matrix is None else matrix)
        direction = _updated(white @ white.T, history[-memory:]) @ point.gradient
        if max(((point.gradient @ white) ** 2).sum(), point.gradient @ direction) < tolerance:
            return Ascent(point, True, None)
        full = boost * direction * ~_spent(objective, point)
        trial = _search_line(objective, point, full)
        if trial is None and not history:
            break
        if trial is None:
            history.clear()
            continue
        # Laplace's value has spikes where a subject's Hessian is nearly singular; a rough climb need not follow one.
        shortened = not np.allclose(trial.z, point.z + full)
        if tolerance > _ROUGH and shortened and trial.value - point.value < 2.5 * tolerance:
            return Ascent(trial, True, None)
        step, change = trial.z - point.z, point.gradient - trial.gradient
        if step @ change > 0:
            history.append((step, change))
            boost = 1.0
        else:  # the slope grew, so the maximum is further off than any curvature says
            boost *= 3
        point = trial
        if until(point):
            break
        if objective.costly and (names := _ridge(objective, trail, point)):
            return Ascent(point, False, None, names)
        trail.append(point)
    return Ascent(point, False, None)


def _ridge(objective: Objective, trail: list[Point], point: Point) -> tuple[str, ...]:
    """The typical values that have gone far together for little gain. One that sinks alone is bound for zero."""
    space = objective.space
    since = next((earlier for earlier in trail if 2 * (point.value - earlier.value) < _FLAT_RIDGE), point)
    move = (point.z - since.z) * (space.sides == 1) * space.typical
    moving = np.flatnonzero(np.abs(move) > _ALONGSIDE)
    together = np.abs(move).max() > _FAR_ALONG and move.max() > _ALONGSIDE and len(moving) > 1
    return tuple(space.free[j] for j in moving) if together else ()


def _restless(objective: Objective, point: Point, matrix: np.ndarray) -> tuple[str, ...]:
    """The parameters that a Newton step would move most, in their standard errors."""
    white = metric(objective, point, matrix)
    move = np.abs(white @ (point.gradient @ white)) / np.linalg.norm(white, axis=1)
    return tuple(name for name, size in zip(objective.space.free, move, strict=True) if size >= move.max() / 2)


def _by_scores(objective: Objective, point: Point) -> np.ndarray:
    products = score_products(objective, point)
    return products if enough_subjects(point) else products + _FEW_RIDGE * np.diag(np.diag(products))


def _spent(objective: Objective, point: Point) -> np.ndarray:
    """Parameters that have reached their bound for every purpose. Only `_escape` moves them."""
    return (objective.space.sides > 0) & (np.abs(point.scores).sum(0) < _SPENT)


def _limited(objective: Objective, step: np.ndarray) -> np.ndarray:
    return step / max(1, np.abs(step * (objective.space.sides > 0)).max() / _LONGEST_STEP)


def _search_line(objective: Objective, point: Point, step: np.ndarray) -> Point | None:
    """Backtrack until the value rises or, where the rise is within the noise, until the slopes show that it did."""
    step = _limited(objective, step)
    if not point.gradient @ step > 0:
        return None
    for _ in range(_MOST_BACKTRACKS):
        trial, slope = objective(point.z + step, point.placement), point.gradient @ step
        rise = trial.value - point.value
        if rise > max(_SUFFICIENT_RISE * slope, objective.noise):
            return trial
        if rise > -objective.noise and trial.gradient @ step > -_OVERSHOOT * slope:
            return trial
        step = step * (0.1 if np.isnan(rise) else np.clip(slope / (2 * max(slope - rise, slope)), 0.1, 0.5))
    return None


def _escape(objective: Objective, point: Point, matrix: np.ndarray, *, saddle: bool) -> Point | None:
    """A higher point off a plateau or a saddle, where the gradient vanishes although the point is no maximum."""
    # A fraction can be unfelt in the middle of its range too, as a correlation by the second is between hours.
    fraction = objective.space.sides == 2
    inward = np.diag(np.where(fraction & (point.z > 0), -1.0, 1.0))
    stuck = flat(objective, matrix) & ((point.scores != 0).any(0) | fraction)
    ways = [*inward[stuck], *-inward[stuck & fraction & (np.abs(point.z) < _MIDDLE)]]
    rays = [[length * way for length in _ESCAPES] for way in ways]
    if saddle:
        upward = [column for column in whitening(matrix, _SADDLE_RIDGE).T if column @ matrix @ column < -0.5]
        rays += [[_limited(objective, sign * column / 2)] for column in upward for sign in (1, -1)]
    best, margin = None, max(_WORTH_ESCAPING, objective.noise)
    for ray in rays:
        for move in ray:
            trial = objective(point.z + move, point.placement)
            if not trial.value > point.value - max(_COSTLY_DIP if objective.costly else _DIP, 2 * objective.noise):
                break
            if trial.value > (point.value + margin if best is None else best.value):
                best = trial
            if trial.value > point.value + 1:  # off the plateau; further out, a solver may grind on absurd values
                break
    return best


def adrift(objective: Objective, anchor: Point, point: Point) -> bool:
    """Whether a fraction has gone so far toward a bound that anchored nodes, which follow it, must be renewed.

    Their error would give it a slope for ever, long after the likelihood has ceased to feel it.
    """
    space = objective.space
    moves = np.abs(point.z - anchor.z) * (space.sides == 2) * space.typical
    return isinstance(objective.integrator, Anchored) and bool(objective.d and (moves > _ADRIFT).any())


def maximise(
    objective: Objective, point: Point, tolerance: float, *, confirm: bool, cycles: int = MOST_CYCLES
) -> Ascent:
    """Climb until `gain` is under `tolerance`. With `confirm`, judge that by the observed information."""
    if not len(point.z):
        return Ascent(point, True, Curvature(np.zeros((0, 0)), np.zeros((len(point.scores), 0, 0))))
    too_far = partial(adrift, objective, point)
    if enough_subjects(point) or objective.costly:
        roughly = max(tolerance, _BY_SCORES) if confirm else tolerance
        first = climb(objective, point, None, roughly, _MOST_STEPS, too_far)
        if first.stalled or too_far(first.point):
            return first
        point = first.point
        if first.converged and not confirm:
            higher = _escape(objective, point, score_products(objective, point), saddle=False)
            if higher is None:
                return Ascent(point, True, None)
            point = higher
    idle = 0
    for _ in range(cycles):
        measured = curvature(objective, point)
        matrix = measured.total(objective.weights)
        if not np.isfinite(matrix).all():
            break
        close = gain(objective, point, matrix) < max(tolerance, _CLOSE)
        higher = _escape(objective, point, matrix, saddle=True) if close else None
        reached = higher or climb(objective, point, matrix, tolerance, 3 if close else 6).point
        if close and higher is None:
            return Ascent(reached, True, measured)
        idle = idle + 1 if 2 * (reached.value - point.value) < _PROGRESS else 0
        if reached is point or idle > _IDLE_CYCLES:
            return Ascent(point, False, measured, _restless(objective, point, matrix))
        point = reached
        if too_far(point):
            break
    return Ascent(point, False, None)


def correct(objective: Objective, point: Point, steps: int) -> Ascent:
    """At most this many steps from a predicted optimum, after freeing any parameter that no longer suits its bound."""
    matrix = None if enough_subjects(point) else information(objective, point)
    freed = _escape(objective, point, score_products(objective, point), saddle=False)
    return climb(objective, freed or point, matrix, _CLOSE, steps)
