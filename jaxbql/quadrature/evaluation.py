"""`evaluate`: each subject's log integral at x on nodes already placed, and whether those nodes still serve there."""

from typing import NamedTuple

import numpy as np

from jaxbql.quadrature import rules, sites
from jaxbql.quadrature.placement import CLOSELY, follow
from jaxbql.quadrature.rules import Centring, Laplace, Rule
from jaxbql.quadrature.sites import Anchor, Placement
from jaxbql.quadrature.sums import Detail
from jaxbql.quadrature.tasks import Subjects, weigh
from jaxbql.runtime.staging import AnyArray, choose, group_maxima, namespace, take

_MOST_TILT = 0.02  # of a subject's value by its anchor's slope, which is a local correction

# Within the next three limits, a mode that was negligible at the anchor cannot have come to matter.
_MOST_MOVE = 1.5  # of a posterior's centre, in prior SDs
_MOST_CHANGE = 5.0  # in a subject's log integral
_MOST_WIDENING = 1.75  # of a random effect's SD, as a factor
_MOST_MISFIT = 0.6  # and within this one, the nodes cover the posterior
_MINOR = 0.01  # a mode with less than this share of the mass counts in proportion


class Evaluation(NamedTuple):
    value: AnyArray  # (n,)
    score: AnyArray  # (n, p), or None. For a grid on the modes it is only Laplace's.
    misfit: AnyArray  # (n,): the root of `Sum.misfit`, for the worst of the modes that matter
    strayed: AnyArray  # (n,): whether x is too far from the anchor for this subject's nodes


def evaluate(
    engine: Subjects, rule: Rule, x: AnyArray, placement: Placement, *, score: bool, tolerance: float = CLOSELY
) -> Evaluation:
    """At x (n, p), one row a subject. `tolerance` is that of the search, for a rule that sits on the modes."""
    xp, owner, nodes = namespace(x), placement.owner, placement.nodes
    anchor = placement.anchor
    if anchor is not None:
        beyond = (xp.abs(x - anchor.x) > anchor.reach).any(1)
        nodes = nodes._replace(lattice=choose(beyond[owner], take(anchor.finer, owner), nodes.lattice))
    rows = placement.subjects[owner], placement.live, x[owner]
    if rules.centring(rule) is Centring.MODE:
        peak = follow(engine, *rows, nodes.frame, tolerance)
        log_mass, slopes, centre, misfit = peak.log_mass, peak.score, peak.centre, 0.0
        if isinstance(rule, Laplace):
            log_mass = _highest_alone(placement, peak.height, log_mass)
        else:
            nodes = nodes._replace(frame=sites.on_peaks(x[owner], peak))
            log_mass = weigh(engine, rule, *rows, nodes, Detail.VALUE).log_mass
    else:
        total = weigh(
            engine, rule, *rows, nodes, Detail.SCORE if score else Detail.VALUE, snug=placement.anchor is not None
        )
        log_mass, slopes, centre, misfit = total.log_mass, total.score, total.mean, total.misfit

    value, slopes = placement.totals(log_mass, slopes if score else None)
    with np.errstate(invalid="ignore", over="ignore"):
        matters = xp.minimum(1, xp.exp(log_mass - value[owner]) / _MINOR)

        def worst(squares: AnyArray) -> AnyArray:
            return xp.sqrt(
                group_maxima(xp.where(placement.live & (matters > 0), matters * squares, 0.0), owner, len(x))
            )

        misfit, move = worst(misfit), worst(((centre - placement.nodes.frame.centre) ** 2).sum(1))
        if anchor is None:
            return Evaluation(value, slopes, misfit, xp.zeros(len(x), bool))
        value, slopes = choose(beyond, (value, slopes), _corrected(anchor, x, value, slopes))
        serves = (misfit < anchor.misfit + _MOST_MISFIT) & (move < _MOST_MOVE)
        serves &= xp.abs(value - anchor.value) < _MOST_CHANGE
    sds = np.setdiff1d(np.diagonal(engine.traits.root), -1)
    serves &= (xp.abs(x[:, sds]) <= _MOST_WIDENING * xp.abs(anchor.x[:, sds])).all(1)
    return Evaluation(value, slopes, misfit, ~serves)


def _highest_alone(placement: Placement, height: AnyArray, log_mass: AnyArray) -> AnyArray:
    """`log_mass` on each subject's highest site, and -inf on its others."""
    xp, owner, count = namespace(height), placement.owner, len(placement.subjects)
    if len(owner) == count:
        return log_mass
    height = xp.where(placement.live & ~xp.isnan(log_mass), height, -np.inf)
    rank = xp.where(height == group_maxima(height, owner, count)[owner], -xp.arange(len(owner)), -len(owner))
    return xp.where(rank == group_maxima(rank, owner, count)[owner], log_mass, -np.inf)


def _corrected(anchor: Anchor, x: AnyArray, value: AnyArray, score: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The coarse rule, shifted and tilted to match the finer one in value and score at the anchor."""
    tilt = namespace(x).tanh((anchor.slope * (x - anchor.x)).sum(1) / _MOST_TILT)
    if score is not None:
        score = score + (1 - tilt[:, None] ** 2) * anchor.slope
    return value + anchor.gap + _MOST_TILT * tilt, score
