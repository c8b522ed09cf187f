"""Error control: each subject's rule is checked against a finer, unrelated one, and raised until the total is small.

This runs on the host alone. A subject's level is its rule's place in `rules.ladder`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbql.quadrature import rules, sites
from jaxbql.quadrature.evaluation import evaluate
from jaxbql.quadrature.lattice import Dimensions, Lattice
from jaxbql.quadrature.modes import Peak
from jaxbql.quadrature.placement import CLOSELY, MISFIT, NEXT_SEED, ROUGHLY, explore, follow, moved, place, settle
from jaxbql.quadrature.posterior import roughness
from jaxbql.quadrature.sites import Anchor, Placement
from jaxbql.quadrature.sums import Detail, Sum
from jaxbql.quadrature.tasks import Subjects, weigh
from jaxbql.runtime.staging import choose, group_maxima, put, take

FEW_SUBJECTS = 30  # with fewer, the errors of their integrals do not average out, and a finer rule costs little
_ROUGH = 10.0  # times the tolerance, for nodes that do not give the last word on the value
_MOST_DRAWS = 12
_THIN_SHEETS = 5  # effects, up to which `refine` draws again
_MARGIN = 1.3  # rules are raised until this many times their gaps would pass, so that a fresh draw usually does
_SUBJECTS_FOR_SLACK, _MOST_SLACK = 25, 4.0  # anchored nodes may be off by the tolerance for each so many subjects
_REACH = 0.5, 0.8  # of a correction, in the standard errors that one subject alone would give
_TINY = 1e-200
_MOST_CORRECTION = 0.015  # of one subject's value; a rule that is further off cannot be trusted to change little
_TOO_ROUGH_FOR_A_GRID = 1.5  # see `posterior.roughness`
_LOST = 4.0  # a misfit, for each dimension, at which the nodes say nothing of where the posterior is
_WORTH_MOVING = 0.05  # a misfit under the finer rule at which both rules start again on its moments


class Comparison(NamedTuple):
    """By subject, some results under the rule at `level`, and under the next."""

    level: np.ndarray
    coarse: np.ndarray  # (n, ...)
    fine: np.ndarray

    @property
    def gap(self) -> np.ndarray:
        return self.fine - self.coarse


Criterion = Callable[[Comparison], np.ndarray]  # marks the subjects that need a finer rule


def error_tolerance(subjects: float) -> float:
    """The error in -2LL that refined nodes stay under, unless the user gives another."""
    return max(0.1, 0.001 * subjects)


def slack(d: int) -> float:
    """How many times the usual tolerance the ladder may leave in the value, for `polish` to remove."""
    return 1.0 if d <= rules.FEW_EFFECTS else _ROUGH


def ladder_tolerance(tolerance: float, subjects: float, d: int, *, rough: bool = False) -> float:
    """The error in -2LL that the ladder may leave. `rough` nodes only have to get close to the maximum."""
    return max(tolerance, _ROUGH * error_tolerance(subjects)) if rough or slack(d) > 1 else tolerance


def total_error(gaps: np.ndarray, d: int) -> np.ndarray:
    """A bound on the finer rules' total error, from the gaps (n, ...): their sum shows a bias, their scatter chance.

    A lattice's bias falls with its size, so the finer one has a third of the sum. The whole is counted in few
    dimensions, where that costs little and a posterior can be a thin sheet, on which the bias falls slowly.
    """
    return np.hypot(gaps.sum(0) / (1 if d <= rules.FEW_EFFECTS else 3), np.linalg.norm(gaps, axis=0))


def over_budget(gaps: np.ndarray, d: int) -> np.ndarray:
    """For gaps (n, k) in units of each total's tolerance, the subjects that give most of a total that exceeds it."""
    squares = gaps[:, total_error(gaps, d) > 1] ** 2
    return (squares >= 0.999 * squares.mean(0)).any(1)  # not quite 1, so that rounding cannot spare equal subjects


def at_levels(placement: Placement, level: np.ndarray) -> Placement:
    """The same frames with each subject's rule from the ladder."""
    return placement.with_nodes(lattice=_lattices(level[placement.owner], placement.dimensions))


def redrawn(placement: Placement, draw: int) -> Placement:
    """The same rules with other lattice shifts."""
    return placement.with_nodes(seed=placement.nodes.seed + draw * NEXT_SEED)


def levels_of(placement: Placement) -> np.ndarray:
    d = placement.nodes.frame.centre.shape[1]
    sizes = [rules.size(rule, d) if isinstance(rule, rules.QuasiMonteCarlo) else 0 for rule in rules.ladder(d)]
    return group_maxima(
        np.searchsorted(sizes, placement.nodes.lattice.points), placement.owner, len(placement.subjects)
    )


def _lattices(level: np.ndarray, dimensions: Dimensions) -> Lattice:
    each = [rules.lattice_of(rule, dimensions) for rule in rules.ladder(dimensions.effects)[: level.max() + 1]]
    return Lattice(*(np.array(field)[level] for field in zip(*each, strict=True)))


def _with_margin(too_rough: Criterion) -> Criterion:
    return lambda check: too_rough(check._replace(coarse=check.fine - _MARGIN * check.gap))


def refine(
    d: int, check: Comparison, measure: Callable[[np.ndarray, np.ndarray, int], np.ndarray], too_rough: Criterion
) -> Comparison:
    """Raise the subjects that `too_rough` marks, while any has a finer rule left.

    `measure(rows, levels, draw)` gives the results of the subjects at these places under these rules, with lattice
    shifts that are new for each `draw`. As in `refine_nodes`, the finer results are a draw that has chosen nothing.
    With many effects, a subject's gap comes from many nodes and luck matters less, so the first draw is kept.
    """
    again = d <= _THIN_SHEETS
    for draw in range(1, _MOST_DRAWS):
        if not len(raisable(d, check, too_rough)):
            break
        while len(rows := raisable(d, check, _with_margin(too_rough) if again else too_rough)):
            level = check.level[rows] + 1
            check = put(check, rows, Comparison(level, check.fine[rows], measure(rows, level + 1, draw - 1)))
        if again:
            check = check._replace(fine=measure(np.arange(len(check.level)), check.level + 1, draw))
    return check


def raisable(d: int, comparison: Comparison, too_rough: Criterion) -> np.ndarray:
    return np.flatnonzero(too_rough(comparison) & (comparison.level + 2 < len(rules.ladder(d))))


def sums_at(engine: Subjects, placement: Placement, x: np.ndarray) -> tuple[Sum, np.ndarray]:
    """At one x (p,), each site's sum, and each subject's value followed by its score, (n, 1 + p)."""
    rule, owner = rules.ladder(engine.traits.d)[0], placement.owner
    rows = np.broadcast_to(x, (len(owner), len(x)))
    total = weigh(engine, rule, placement.subjects[owner], placement.live, rows, placement.nodes, Detail.FRAME)
    return total, np.column_stack(placement.totals(total.log_mass, total.score))


def place_coarsely(engine: Subjects, start: Placement, x: np.ndarray, level: int = 0) -> Placement:
    """A rule of the ladder on the moments about every mode at x (p,), sought from the first sites of `start`."""
    rows = np.broadcast_to(x, (len(start.subjects), len(x)))
    placement = explore(engine, start.first_sites().with_nodes(seed=engine.keys[start.subjects]), rows, ROUGHLY)
    placement = at_levels(placement, np.full(len(rows), level))
    total = sums_at(engine, placement, x)[0]
    rough = group_maxima(roughness(total.moments), placement.owner, len(rows)) > _TOO_ROUGH_FOR_A_GRID
    rough &= level == 0 and not isinstance(rules.ladder(engine.traits.d)[0], rules.QuasiMonteCarlo)
    placement = at_levels(placement._replace(nodes=moved(engine, placement.nodes, x, total)), level + rough)
    return resettle(engine, placement, x, rough[placement.owner] | (total.misfit > MISFIT + total.noise))


def resettle(engine: Subjects, placement: Placement, x: np.ndarray, which: np.ndarray) -> Placement:
    """Move the marked sites to their moments at x (p,). Those that will not settle get a finer rule, and try again."""
    rule, rows = rules.ladder(engine.traits.d)[0], np.broadcast_to(x, (len(placement.subjects), len(x)))
    placement, moving = settle(engine, rule, placement, rows, which)
    level = levels_of(placement)
    moving &= level[placement.owner] == 0
    if not moving.any():
        return placement
    level[placement.owner[moving]] = 1
    return settle(engine, rule, at_levels(placement, level), rows, moving)[0]


def track(engine: Subjects, placement: Placement, x: np.ndarray) -> tuple[Placement, np.ndarray]:
    """For an optimiser on its way: values and scores (n, 1 + p) at x, after moving the nodes it has left behind."""
    total, results = sums_at(engine, placement, x)
    failed = np.isnan(total.log_mass + total.misfit)
    behind = failed | (total.misfit > MISFIT + total.noise)
    if not behind.any():
        return placement, results
    nodes = choose(behind, moved(engine, placement.nodes, x, total), placement.nodes)
    lost = np.flatnonzero(failed | (total.misfit > _LOST * engine.traits.d))
    if len(lost):
        subjects, rows = placement.subjects[placement.owner[lost]], np.broadcast_to(x, (len(lost), len(x)))
        start = choose(failed[lost], take(placement.nodes.frame, lost), take(nodes.frame, lost))
        peak = follow(engine, subjects, placement.live[lost], rows, start, ROUGHLY)
        nodes = nodes._replace(frame=put(nodes.frame, lost, sites.on_peaks(rows, peak)))
    placement = resettle(engine, placement._replace(nodes=nodes), x, failed | (total.misfit > 4 * MISFIT + total.noise))
    again = np.unique(placement.owner[behind])
    return placement, put(results, again, sums_at(engine, placement.select(again), x)[1])


class Refined(NamedTuple):
    """Frames fitted at x, and each subject's value and score there under two rules, (n, 1 + p)."""

    x: np.ndarray
    nodes: Placement  # with the coarser of those rules
    check: Comparison

    def error(self, weights: np.ndarray) -> float:
        """Of the finer rules, in -2LL."""
        return float(total_error(2 * weights * self.check.gap[:, 0], self.nodes.centres.shape[1]))

    def anchored(self, engine: Subjects, weights: np.ndarray, *, quick: bool = True) -> Placement:
        """Nodes that are quick to evaluate, with the correction that makes them match the finer rules at x.

        Only the change in their error matters then, and over a few standard errors of a large study that is a small
        part of it. Without `quick` they are the coarser rules of the check. Further from x a subject gets the finer
        rule, and far from x it gets that afresh, or the default fixed rule if that is finer still.
        """
        check, d = self.check, engine.traits.d
        allowed = error_tolerance(weights.sum()) * np.clip(len(weights) / _SUBJECTS_FOR_SLACK, 1, _MOST_SLACK)
        rows = np.arange(len(weights))
        level = np.where(quick and len(weights) >= FEW_SUBJECTS, 0, check.level)
        own, misfit = np.empty_like(check.fine), np.empty(len(weights))
        while len(rows):
            part = at_levels(self.nodes.select(rows), level[rows])
            held = evaluate(
                engine, rules.ladder(d)[0], np.broadcast_to(self.x, (len(rows), len(self.x))), part, score=True
            )
            own[rows], misfit[rows] = np.column_stack([held.value, held.score]), held.misfit
            gap = (check.fine - own)[:, :1]
            rough = over_budget(2 * weights[:, None] * gap / (allowed * slack(d)), d)
            rough |= np.abs(gap[:, 0]) > _MOST_CORRECTION * slack(d)
            rows = np.flatnonzero(rough & (level < check.level))
            level[rows] += 1
        dimensions = self.nodes.dimensions
        finer = _lattices(check.level + 1, dimensions)
        usual = sites.lattices(rules.resolve(None, *dimensions), level, dimensions)
        # Subjects reach differently far, so that the value moves from one rule to the other in many tiny steps.
        reach = np.interp(engine.keys[self.nodes.subjects] % 1000, (0, 1000), _REACH)[:, None]
        anchor = Anchor(
            x=np.broadcast_to(self.x, (len(level), len(self.x))),
            value=check.fine[:, 0],
            misfit=misfit,
            gap=(check.fine - own)[:, 0],
            slope=(check.fine - own)[:, 1:],
            reach=reach / np.sqrt(np.mean(check.fine[:, 1:] ** 2, axis=0) + _TINY),
            finer=finer,
            spare=choose(finer.points > usual.points, finer, usual),
        )
        return at_levels(self.nodes, level)._replace(anchor=anchor)


def refine_nodes(engine: Subjects, placement: Placement, x: np.ndarray, too_rough: Criterion) -> Refined:
    """From nodes on the moments at x, raise the rules until `too_rough` marks no subject.

    Two rules can agree because both missed a narrow arm of the posterior, and raising only the subjects whose rules
    disagree would keep just those. So the result is always a fresh draw of the lattices, which has chosen nothing.
    """
    for draw in range(_MOST_DRAWS):
        total, check = _compared(engine, placement, x)
        if draw == _MOST_DRAWS - 1 or not len(raisable(engine.traits.d, check, too_rough)):
            break
        placement = _raised(engine, placement, x, total, check, too_rough)
        placement = redrawn(placement, 1)
    return Refined(x, placement, check)


def refine_each(engine: Subjects, placement: Placement, x: np.ndarray, too_rough: Criterion) -> Comparison:
    """As `refine_nodes`, for results that are used one by one: only the subjects that were raised are drawn again."""
    total, check = _compared(engine, placement, x)
    result, rows = check, np.arange(len(check.level))
    for _ in range(_MOST_DRAWS - 1):
        if not len(rough := raisable(engine.traits.d, check, too_rough)):
            break
        part, own, rows = placement.select(rough), np.flatnonzero(np.isin(placement.owner, rough)), rows[rough]
        placement = redrawn(_raised(engine, part, x, take(total, own), take(check, rough), too_rough), 1)
        total, check = _compared(engine, placement, x)
        result = put(result, rows, check)
    return result


def _compared(engine: Subjects, placement: Placement, x: np.ndarray) -> tuple[Sum, Comparison]:
    """The sites' sums under the next finer rules, and the subjects' results under their own rules and those."""
    level = levels_of(placement)
    total, fine = sums_at(engine, at_levels(placement, level + 1), x)
    return total, Comparison(level, sums_at(engine, placement, x)[1], fine)


def _raised(
    engine: Subjects, placement: Placement, x: np.ndarray, total: Sum, check: Comparison, too_rough: Criterion
) -> Placement:
    """The nodes under rules that meet `too_rough` with a margin. `total` has the sites' sums behind `check.fine`."""
    while len(rows := raisable(engine.traits.d, check, _with_margin(too_rough))):
        own, level = np.flatnonzero(np.isin(placement.owner, rows)), check.level[rows] + 1
        part, seen, coarse = at_levels(placement.select(rows), level), take(total, own), check.fine[rows]
        off = np.unique(part.owner[seen.misfit > _WORTH_MOVING])
        if len(off):
            better = moved(engine, part.nodes, x, seen)
            part = part._replace(nodes=choose(np.isin(part.owner, off), better, part.nodes))
            coarse = put(coarse, off, sums_at(engine, part.select(off), x)[1])
        seen, fine = sums_at(engine, at_levels(part, level + 1), x)
        placement, total = placement.with_part(rows, part), put(total, own, seen)
        check = put(check, rows, Comparison(level, coarse, fine))
    return placement


def value_within(tolerance: float, weights: np.ndarray, d: int) -> Criterion:
    """Keeps the error in -2LL under `tolerance`."""
    return lambda check: over_budget(2 * weights[:, None] * check.gap[:, :1] / tolerance, d)


def place_afresh(engine: Subjects, subjects: np.ndarray, x: np.ndarray) -> Placement:
    """`place_coarsely` from nothing."""
    return place_coarsely(engine, unplaced(engine, subjects, x), x)


def highest_modes(engine: Subjects, x: np.ndarray) -> np.ndarray:
    """Of every subject, (n, d)."""
    start = unplaced(engine, np.arange(len(engine.keys)), x)
    return explore(engine, start, start.nodes.frame.anchor, CLOSELY).centres


def nearest_modes(engine: Subjects, x: np.ndarray, start: np.ndarray | None = None) -> Peak:
    """What one search for each subject reaches, from `start` (n, d) or from zero; NaN where it fails."""
    placement = unplaced(engine, np.arange(len(engine.keys)), x)
    frame = placement.nodes.frame if start is None else placement.nodes.frame._replace(centre=start)
    peak = follow(engine, placement.subjects, placement.live, frame.anchor, frame, CLOSELY)
    return peak._replace(centre=sites.on_peaks(frame.anchor, peak).centre)


def anchor_rule(engine: Subjects, rule: rules.Rule, subjects: np.ndarray, x: np.ndarray) -> Placement:
    """The nodes of one given rule, placed at x (p,) to serve near it."""
    rows = np.broadcast_to(x, (len(subjects), len(x)))
    placement = place(engine, rule, rows, subjects, np.ones(len(subjects), bool))
    if rules.centring(rule) is rules.Centring.PRIOR:
        return placement
    held = evaluate(engine, rule, rows, placement, score=True)
    same, none = sites.lattices(rule, subjects, placement.dimensions), np.zeros(rows.shape)
    return placement._replace(
        anchor=Anchor(rows, held.value, held.misfit, none.sum(1), none, none + np.inf, same, same)
    )


def unplaced(engine: Subjects, subjects: np.ndarray, x: np.ndarray) -> Placement:
    """One site a subject, on the prior."""
    rows = np.broadcast_to(x, (len(subjects), len(x)))
    return sites.on_prior(subjects, np.ones(len(subjects), bool), rows, engine.keys[subjects], engine.traits.dimensions)
