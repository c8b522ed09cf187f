"""The last digits of the value, from many points and no derivatives.

With more than three effects, the value needs far more points than the estimates and their errors do. So it is
measured once, at the end, on two independent shifts of a lattice. Their mean is reported and their gap gives its error.
If that is too large, further pairs are pooled with them.
"""

from typing import NamedTuple

import numpy as np

from jaxbql.quadrature import lattice, rules
from jaxbql.quadrature.refinement import Refined, ladder_tolerance, redrawn, refine_nodes, value_within
from jaxbql.quadrature.sites import Placement
from jaxbql.quadrature.sums import Detail
from jaxbql.quadrature.tasks import Subjects, weigh
from jaxbql.runtime.staging import choose

_COVER = 2.5  # the stated error, in standard deviations
_AIM = 0.8  # of the tolerance, so that one round is usually enough
_RATE = 1.25  # a lattice's variance falls at least as this power of its size; a random sample's has 1
_MOST_ROUNDS = 6
_UNUSED_DRAWS = 100  # later than any that has chosen the nodes
_WORTH_COMPILING = {False: 5e5, True: 1e5}  # points that repay compiling for values alone, without and with a solver


class Polish(NamedTuple):
    values: np.ndarray  # by subject
    error: float  # in -2LL
    points: np.ndarray | None  # of each subject's largest lattice; None if the ladder's values were good enough

    def applied(self, placement: Placement, held: np.ndarray) -> Placement:
        """Anchored nodes that gave the values `held`, shifted to give these, and as fine as these when far away."""
        anchor = placement.anchor
        if anchor is None or self.points is None:
            return placement
        finer, shift = lattice.of_sizes(2 * self.points, placement.dimensions), self.values - held
        spare = choose(finer.points > anchor.spare.points, finer, anchor.spare)
        return placement._replace(
            anchor=anchor._replace(value=anchor.value + shift, gap=anchor.gap + shift, finer=finer, spare=spare)
        )


def exact_at(engine: Subjects, start: Placement, x: np.ndarray, tolerance: float) -> tuple[Refined, Polish]:
    """From nodes on the moments at x (p,), refined ones and values within `tolerance`."""
    weights, d = np.ones(len(start.subjects)), engine.traits.d
    refined = refine_nodes(engine, start, x, value_within(ladder_tolerance(tolerance, len(weights), d), weights, d))
    return refined, polish(engine, refined, x, weights, tolerance)


def polish(engine: Subjects, refined: Refined, x: np.ndarray, weights: np.ndarray, tolerance: float) -> Polish:
    """Values at x, which is at or near `refined.x`, with an error in -2LL under `tolerance`."""
    d, check, error = engine.traits.d, refined.check, refined.error(weights)
    if not tolerance < error <= ladder_tolerance(tolerance, weights.sum(), d):
        return Polish(check.fine[:, 0], error, None)
    sizes = np.array([rules.size(rule, d) for rule in rules.ladder(d)])
    # A subject's variance under one lattice is its roughness over points ** _RATE.
    latest = roughness = check.gap[:, 0] ** 2 * sizes[check.level] ** _RATE
    least, most = sizes[check.level + 1] // 2, np.zeros(len(weights), int)
    pooled, log_sum = np.zeros(len(weights)), np.full(len(weights), -np.inf)  # over all draws, by points ** _RATE
    for draw in range(_UNUSED_DRAWS, _UNUSED_DRAWS + 2 * _MOST_ROUNDS, 2):
        points = _allotted(roughness, least, pooled, weights, _AIM * tolerance)
        one, other = (_values(engine, redrawn(refined.nodes, draw + k), x, points) for k in range(2))
        pooled, most = pooled + 2 * points**_RATE, np.maximum(most, points)
        log_sum = np.logaddexp(log_sum, np.logaddexp(one, other) + _RATE * np.log(points))
        earlier, latest = latest, (one - other) ** 2 / 2 * points**_RATE
        roughness = (earlier + latest) / 2  # since a pair can agree by luck
        error = _error(roughness / pooled, weights)
        if not error > tolerance or (points == rules.FINEST).all():
            break
    return Polish(log_sum - np.log(pooled), error, most)


def _error(variances: np.ndarray, weights: np.ndarray) -> float:
    """In -2LL."""
    return float(2 * _COVER * np.sqrt(weights**2 @ variances))


def _allotted(
    roughness: np.ndarray, points: np.ndarray, pooled: np.ndarray, weights: np.ndarray, goal: float
) -> np.ndarray:
    """`points` for a further pair, doubled where that removes most variance for its cost, until `goal` should hold."""
    points = points.copy()
    likely = (roughness + np.median(roughness)) / 2  # a small gap is as often luck as smoothness
    while _error(roughness / (pooled + 2 * points**_RATE), weights) > goal and (points < rules.FINEST).any():
        now, doubled = (likely / (pooled + 2 * size**_RATE) for size in (points, 2 * points))
        worth = weights**2 * (now - doubled) / points * (points < rules.FINEST)
        points[(worth >= 0.8 * worth.max()) & (points < rules.FINEST)] *= 2
    return points


def _values(engine: Subjects, placement: Placement, x: np.ndarray, points: np.ndarray) -> np.ndarray:
    d, owner = engine.traits.d, placement.owner
    nodes = placement.nodes._replace(lattice=lattice.of_sizes(points[owner], placement.dimensions))
    detail = Detail.VALUE if points.sum() > _WORTH_COMPILING[engine.traits.noisy] else Detail.FRAME
    rows = placement.subjects[owner], placement.live, np.broadcast_to(x, (len(owner), len(x)))
    return placement.totals(weigh(engine, rules.ladder(d)[0], *rows, nodes, detail).log_mass, None)[0]
