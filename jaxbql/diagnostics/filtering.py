"""Each record's predictive distribution, from nodes that follow the posterior as a subject's records come in.

Nodes that are placed for the first few records serve the next ones too, by reweighting, until too few carry weight.
A long series thus needs only a few placements, and its cost grows in proportion to its records.
"""

from functools import partial

import numpy as np

from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.engine import Engine, build
from jaxbql.modeling.terms import SKIP, Terms
from jaxbql.quadrature import lattice, refinement
from jaxbql.quadrature.placement import NEXT_SEED
from jaxbql.quadrature.rules import FEW_EFFECTS
from jaxbql.quadrature.running import TILE, Tile
from jaxbql.quadrature.sites import Placement

_SHIFTS = 4  # of a lattice; their scatter gives the error
_TOLERANCE, _COSTLY_TOLERANCE = 0.01, 0.03  # on the standard error of a normal quantile
_LEAST_EFFECTIVE = 100  # nodes that carry the weight
_MOST_POINTS = 2**14
_FURTHEST = 38.0  # a quantile beyond this is certainty
_NOTABLE = 0.01  # a mode's share of the posterior
_COVERED = 4.0  # SDs of a frame, beyond the root of the dimension
_SLOTS_AT_ONCE = 2**21


def filtered_tails(fit: Fit, terms: Terms, value: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """(2, rows): for the `wanted` rows, the log probabilities of lying below and above `value`, up to a shared term.

    They are NaN where these nodes cannot meet the tolerance.
    """
    study, subject, x = fit.likelihood.study, fit.data.rows.subject, fit.x
    result, left = np.full((2, len(value)), np.nan), wanted.copy()
    if not left.any():
        return result
    engine, subjects = build(study, terms), np.unique(subject[wanted])
    placement, points = refinement.unplaced(engine, subjects, x), np.full(len(subjects), TILE)
    costly = engine.traits.noisy or engine.traits.d > FEW_EFFECTS
    tolerance = _COSTLY_TOLERANCE if costly else _TOLERANCE
    while left.any():
        going, places = np.unique(subject[left], return_index=True)
        first, own = np.flatnonzero(left)[places], np.searchsorted(subjects, going)
        ends = np.zeros(study.data.n_subjects, int)
        ends[going] = first
        prefixes = build(study, terms, None, partial(_before, ends))
        part = refinement.track(prefixes, refinement.at_levels(placement.select(own), 0 * own), x)[0]
        placement = placement.with_part(own, refinement.redrawn(part, _SHIFTS))

        tails, good = _judged(_sums(fit, engine, part, points[own], value), tolerance)
        result[:, left & good] = tails[:, left & good]
        left &= ~good
        stalled = left[first] & (points[own] < _MOST_POINTS) & ~np.isnan(tails[:, first]).any(0)
        left[first] = stalled
        points[own] = np.where(stalled, 4 * points[own], np.maximum(points[own] // 2, TILE))
    result[:, np.isin(subject, _lost(engine, placement, x))] = np.nan
    return result


def _before(ends: np.ndarray, terms: Terms, rows: np.ndarray, subjects: np.ndarray) -> Terms:
    return terms._replace(role=np.where(rows < ends[subjects, None], terms.role, SKIP))


def _sums(fit: Fit, engine: Engine, placement: Placement, points: np.ndarray, value: np.ndarray) -> np.ndarray:
    """`running_sums` (shifts, 3, rows) over whole lattices with about this many points for each subject."""
    sums, frames = np.full((_SHIFTS, 3, len(value)), np.nan), placement.nodes.frame
    for bucket in fit.likelihood.study.buckets:
        for size in np.unique(points):
            own = np.flatnonzero(np.isin(placement.subjects, bucket.subjects) & (points == size))
            tiles, slots = size // TILE, bucket.rows.shape[1]
            step = max(_SLOTS_AT_ONCE // (_SHIFTS * tiles * slots), 1)
            for some in (own[start : start + step] for start in range(0, len(own), step)):
                which, shift, number = np.indices((len(some), _SHIFTS, tiles)).reshape(3, -1)
                site, place = some[which], np.searchsorted(bucket.subjects, placement.subjects[some])
                rule = lattice.of_sizes(points[site], engine.traits.dimensions)
                seed = placement.nodes.seed[site] + (1 + shift) * NEXT_SEED
                tile = Tile(frames.centre[site], frames.scale[site], rule, seed, number)
                inputs = np.broadcast_to(fit.x, (len(site), len(fit.x))), value[bucket.rows[place[which]]], tile
                each = engine.run("tails", placement.subjects[site], site >= 0, inputs, (), np.full(len(site), TILE))
                with np.errstate(invalid="ignore"):
                    whole = np.logaddexp.reduce(each.reshape(len(some), _SHIFTS, tiles, 3, slots), axis=2)
                observed = bucket.observed[place]
                sums[..., bucket.rows[place][observed]] = np.moveaxis(whole, 0, 2)[..., observed]
    return sums


def _judged(sums: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """The two tails (2, rows) from all shifts together, and whether they meet the tolerance."""
    from scipy import special

    with np.errstate(invalid="ignore", over="ignore"):
        squares, *tails = np.logaddexp.reduce(sums)
        effective = np.exp(2 * np.logaddexp(*tails) - squares)
        _, below, above = sums.swapaxes(0, 1)
        smaller = np.minimum(below, above) - np.logaddexp(below, above)
        quantiles = np.where(below < above, 1, -1) * np.maximum(special.ndtri_exp(smaller), -_FURTHEST)
        error = quantiles.std(0, ddof=1) / _SHIFTS**0.5
    return np.array(tails), (error <= tolerance) & (effective >= _LEAST_EFFECTIVE)


def _lost(engine: Engine, last: Placement, x: np.ndarray) -> np.ndarray:
    """The subjects whose whole posterior has a mode that their `last` nodes do not reach."""
    whole = refinement.place_afresh(engine, last.subjects, x)
    sites, totals = refinement.sums_at(engine, whole, x)
    frames, owner = last.nodes.frame, whole.owner
    gaps = np.linalg.solve(frames.scale[owner], (whole.nodes.frame.centre - frames.centre[owner])[..., None])
    reached = np.linalg.norm(gaps[..., 0], axis=1) < _COVERED + engine.traits.d**0.5
    minor = sites.log_mass - totals[owner, 0] < np.log(_NOTABLE)
    return last.subjects[owner[~(reached | minor)]]
