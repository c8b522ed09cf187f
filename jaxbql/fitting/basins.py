"""Getting close to the highest maximum, from wherever the user starts.

A structural model can often give the same curves from other parameters, as when absorption and elimination swap
rates. Each such solution is a basin of the likelihood, with a maximum of its own. The subjects reveal them: under a
wide prior, each has a mode in every basin. If a typical value has no random effect, they cannot show that, and
the parameters are also moved blindly.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxbql.fitting.ascent import climb, gain, maximise
from jaxbql.fitting.curvature import enough_subjects, score_products
from jaxbql.fitting.objective import FollowingModes, Objective, Point, TrackingMoments
from jaxbql.fitting.watch import Stage, Watch
from jaxbql.likelihood.study import Study
from jaxbql.quadrature import refinement
from jaxbql.quadrature.placement import ROUGHLY, explore
from jaxbql.quadrature.sites import Placement
from jaxbql.runtime.staging import take

_SCOUTS = 40  # subjects on whom other basins are sought
_NEAR, _CYCLES, _STEPS = 0.3, 8, 15  # the gain that a quick climb leaves, and its limits
_STUCK, _RESTARTS = 3.0, 3  # a climb that leaves more than this goes on from other modes
_WIDENING, _WIDEST_LOG = 3.0, 1.0  # of each SD, for the wide prior; and its limit for a log-normal effect
_LEAST_SHARE = 0.15  # of the scouts that must have a mode in a basin, or of the modes' scatter along a direction
_LEAP = np.log(6)  # a blind move
_FAR_OFF = 4.0  # the mean square of the modes, in prior SDs, at a start that says little about the answer
_STRAYED, _RAN_AWAY = np.log(4), np.log(10)  # moves that make the start a poor guide, and the end suspect
_IN_REACH = 10.0  # in log-likelihood: how far Laplace's approximation and a quick climb can understate a maximum
_CLEARLY_HIGHER = 3.0
_SAME_BASIN = 3.0**2  # squared distance in standard errors


def approach(objective: Objective, point: Point) -> Point:
    """A quick climb, to within about a standard error of the nearest maximum. Laplace's method misses a jump."""
    if any(objective.integrals.engine.traits.sharp):
        objective = objective.by(TrackingMoments())
        point = objective(point.z, refinement.place_coarsely(objective.integrals.engine, point.placement, point.x))
    return _climbed(objective, point)


def _climbed(objective: Objective, point: Point) -> Point:
    for _ in range(_RESTARTS):
        if np.isnan(point.value):
            break
        point = maximise(objective, point, _NEAR, confirm=False, cycles=_CYCLES).point
        stuck = gain(objective, point, score_products(objective, point)) > _STUCK and enough_subjects(point)
        if not (stuck and isinstance(objective.integrator, FollowingModes)):
            break
        point = _on_highest_modes(objective, point)  # Laplace's value has a spike where a mode is about to vanish
    return point


def _on_highest_modes(objective: Objective, point: Point) -> Point:
    return objective(point.z, _explored(objective, point).first_sites())


def _explored(objective: Objective, point: Point) -> Placement:
    rows = np.broadcast_to(point.x, (len(point.values), len(point.x)))
    return explore(objective.integrals.engine, point.placement, rows, ROUGHLY)


def contenders(objective: Objective, start: Point, study: Study) -> list[Point]:
    """A point near each maximum that may be the highest. The first is the nearest to `start` among them."""
    far_off = (start.placement.centres**2).mean() > _FAR_OFF
    first = approach(objective, _on_highest_modes(objective, start) if far_off else start)
    if np.isnan(first.value):
        return [first]
    objective.watch.stage = Stage.SEARCHING
    found, few = [first], np.unique(np.linspace(0, len(start.values) - 1, _SCOUTS).astype(int))
    scouts = replace(objective, weights=objective.weights[few], watch=Watch())

    def on_scouts(point: Point) -> Point:
        return scouts(point.z, point.placement.select(few).first_sites())

    def consider(guess: Point, best: Point) -> None:
        """Keep the maximum that the scouts reach from `guess`, unless they show it to be lower than `best` or known."""
        end = _scouted(scouts, guess, [best, *seen])
        rises = scouts.weights * (end.values - best.values)
        chance = 2 * rises.std() * np.sqrt(len(few) * (1 - len(few) / len(start.values)))
        if np.isnan(end.value) or rises.sum() + chance < -_IN_REACH * len(few) / len(start.values):
            return
        if _is_new(scouts, end, [best, *seen]):
            seen.append(end)
            point = approach(objective, objective.afresh(end.z, start.placement.subjects))
            if _is_new(objective, point, found):
                found.append(point)

    seen: list[Point] = []
    best = on_scouts(first)
    for z in _blind_moves(objective, start, first, study, far_off=far_off):
        consider(scouts.afresh(z, best.placement.subjects), best)
    best = on_scouts(max(found, key=lambda point: point.value))
    for guess in _other_solutions(scouts, best, start, study):
        consider(guess, best)
    highest = max(point.value for point in found)
    return [point for point in found if point.value > highest - _IN_REACH]


def _scouted(scouts: Objective, guess: Point, known: list[Point]) -> Point:
    """The end of a quick climb. Most lead back to a `known` maximum, so a costly one stops as soon as it nears one."""
    if not scouts.costly or np.isnan(guess.value):
        return _climbed(scouts, guess)
    return climb(scouts, guess, None, _NEAR, _STEPS, lambda point: not _is_new(scouts, point, known)).point


def apart(objective: Objective, point: Point, other: Point) -> bool:
    """Whether their typical values differ by more than a few standard errors."""
    move = (point.z - other.z) * objective.space.typical
    return min(move @ score_products(objective, end) @ move for end in (point, other)) > _SAME_BASIN


def _is_new(objective: Objective, point: Point, known: list[Point]) -> bool:
    if np.isnan(point.value):
        return False
    return all(point.value > other.value + _CLEARLY_HIGHER or apart(objective, point, other) for other in known)


def _blind_moves(
    objective: Objective, start: Point, end: Point, study: Study, *, far_off: bool
) -> Iterator[np.ndarray]:
    """Starts with one structural parameter moved, if the start was a poor guide or one has no random effect."""
    space = objective.space
    logarithms = (space.sides > 0) | np.isin(space.free, list(study.exponentiated_theta))
    structural = logarithms & np.isin(space.free, list(study.structural))
    # On the logit scale a fraction goes far in merely nearing its bound, which is too common to pay a solver for.
    moved = np.abs(end.z - start.z) * structural * ~(objective.costly & (space.sides == 2))
    lost = far_off or moved.max() > _STRAYED
    base = end.z
    if moved.max() > _RAN_AWAY:
        base = np.where((moved > _RAN_AWAY) | ~space.typical, start.z, end.z)
        yield base
    unseen = structural & ~np.isin(space.free, list(study.beside_effects))
    if lost or unseen.any():
        for move in _LEAP * np.eye(len(base))[unseen if objective.costly and not lost else structural]:
            yield from (base + move, base - move)


def _other_solutions(scouts: Objective, point: Point, start: Point, study: Study) -> Iterator[Point]:
    """Starts at which the prior is wide, and the scouts sit on other modes that lie in a common direction."""
    space, z = scouts.space, point.z.copy()
    for j, name in enumerate(space.free):
        if name.startswith("sd("):
            widest = np.log(_WIDEST_LOG) if name[3:-1] in study.exponentiated else np.inf
            z[j] = max(z[j], min(max(z[j], start.z[j]) + np.log(_WIDENING), widest))
        elif not space.typical[j]:
            z[j] = 0.0  # no correlation
    wide = scouts.afresh(z, point.placement.subjects)
    if np.isnan(wide.value):
        return
    modes, count = _explored(scouts, wide), len(wide.values)
    centres = modes.nodes.frame.centre
    offsets = centres - modes.centres[modes.owner]
    if len(offsets) - count < _LEAST_SHARE * count:
        return
    _, sizes, directions = np.linalg.svd(offsets, full_matrices=False)
    for direction in directions[sizes**2 > _LEAST_SHARE * (sizes**2).sum()]:
        for sign in (1, -1):
            order = np.lexsort((-sign * centres @ direction, modes.owner))
            furthest = order[modes.first]
            if (furthest != modes.first).mean() >= _LEAST_SHARE:
                yield scouts(z, modes._replace(nodes=take(modes.nodes, order)).first_sites())
