"""Each subject's random effects given its records, summarised to a stated error."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np

from jaxbql.data import Data
from jaxbql.data.sources import Source
from jaxbql.fitting.intervals import normal_quantile
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.engine import Engine, build
from jaxbql.likelihood.methods import record_terms
from jaxbql.likelihood.prediction import refuse_correlations, refuse_impossible
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model
from jaxbql.outlook.binding import data_for, model_of, vector_of, with_every_subject
from jaxbql.quadrature import refinement, weighted
from jaxbql.quadrature.rules import FEW_EFFECTS
from jaxbql.quadrature.sites import Placement
from jaxbql.quadrature.weighted import Sample, Weights

Summary = TypeVar("Summary")
TOLERANCE, COSTLY_TOLERANCE = 0.01, 0.03  # on a summary's standard error, in SDs of what it summarises
FIRST_POINTS, _MOST_POINTS = 2**11, 2**18  # in each shift of a lattice
_LEAST_POINTS = 2**9
_LEAST_EFFECTIVE = 500  # nodes behind conditional draws
_VALUES_AT_ONCE, _MOST_VALUES = 2**22, 2**26  # nodes times records, of several subjects and of one


class Posterior:
    """By default under M3 whatever method made the estimates, but with the truncated law after m4-beal."""

    def __init__(self, source: Model | Fit, data: Source | Data | None, method: str | None = None) -> None:
        self.x, self.data = vector_of(source), data_for(source, data)
        method = method or ("m4-beal" if isinstance(source, Fit) and source.method == "m4-beal" else "m3")
        rows = self.data.rows
        sampled = with_every_subject(self.data, rows.evid == 0)
        like = source.likelihood.study if isinstance(source, Fit) else None
        fitted = like is not None and self.data is like.data
        if isinstance(source, Fit) and fitted and (sampled == (rows.evid == 0)).all():
            likelihood = source.likelihood.under(method)
            self.study, self.terms, self.engine = likelihood.study, likelihood.terms, likelihood.engine
        else:
            self.study = Study(model_of(source), self.data, sampled, roomy=not fitted, like=like)
            has_values = rows.cens.any() or np.isfinite(rows.dv).any()
            self.terms = self.study.terms(method) if has_values else record_terms(self.data, "m3", self.study.logged)
            self.engine = build(self.study, self.terms)
            refuse_correlations(self.study, self.x)
        self._fit = source if isinstance(source, Fit) and self.engine is source.likelihood.engine else None
        traits = self.engine.traits
        self.costly = traits.noisy or traits.d > FEW_EFFECTS

    @cached_property
    def _placement(self) -> Placement:
        start = refinement.unplaced(self.engine, np.arange(self.data.n_subjects), self.x)
        if self.engine.empty.all():
            return start
        placement = refinement.place_coarsely(self.engine, start, self.x, level=int(not self.costly))
        if len(failed := np.flatnonzero(np.isnan(placement.centres).any(1))):
            refuse_impossible(self.study, self.terms, self.x, np.isin(self.data.rows.subject, failed))
        return placement

    @cached_property
    def modes(self) -> np.ndarray:
        if self._fit and not self._fit.stopped:  # a stopped fit's need not be the highest
            return self._fit.modes
        return self._placement.centres if self.engine.empty.all() else refinement.highest_modes(self.engine, self.x)

    def summarised(
        self,
        summarise: Callable[[np.ndarray, list[Sample]], list[tuple[Summary, float]]],
        slots: np.ndarray,
        engine: Engine | None = None,
        first: int = FIRST_POINTS,
    ) -> tuple[dict[int, Summary], np.ndarray]:
        """For each subject that has `slots`, a summary from `first` points or more; and each subject's error.

        `summarise(subjects, samples)` gives summaries with their errors, as multiples of the tolerance. It holds
        `slots` values for each of a subject's nodes. `engine` may weigh them by fewer records, for `summarise` to add
        the rest.
        """
        results: dict[int, Summary] = {}
        errors, points = np.zeros(len(slots)), np.full(len(slots), first)
        cost, left = 2 * slots * np.bincount(self._placement.owner), slots > 0
        most = np.clip(2 ** np.log2(_MOST_VALUES / np.maximum(cost, 1)).astype(int), _LEAST_POINTS, _MOST_POINTS)
        while left.any():
            points, placement = np.minimum(points, most), self._placement
            missed: weighted.Frames = {}
            for size in np.unique(points[left]).tolist():
                own = np.flatnonzero(left & (points == size))
                for subjects in in_groups(own, size * cost[own]):
                    samples = weighted.samples((engine or self.engine).run, placement.select(subjects), self.x, size)
                    found = summarise(subjects, samples if engine else [sample.trimmed() for sample in samples])
                    for subject, sample, (summary, error) in zip(subjects, samples, found, strict=True):
                        results[subject], errors[subject] = summary, error
                        if error > 1 and not engine:
                            missed |= weighted.better_frames(placement, subject, sample)
            self._placement = weighted.with_frames(placement, missed)
            left &= (errors > 1) & (points < most)
            points = points * np.where(errors > 1.5, 4, 2)
        return dict(sorted(results.items())), errors

    def draws(self, count: int, generator: np.random.Generator, *, rough: bool = False) -> np.ndarray:
        """Of u, (subjects, d, count); NaN where the integral fails. `rough` ones, for a plot, need fewer nodes."""
        enough = count if rough else max(2 * count, _LEAST_EFFECTIVE)

        def drawn(sample: Sample) -> tuple[np.ndarray, float]:
            weights = Weights(sample.log_weight, sample.first)
            u = sample.u[:, weights.draws(generator, count)]
            return u if weights.effective > 0 else np.nan * u, enough / weights.effective

        first = max(1 << (2 * enough).bit_length(), _LEAST_POINTS)
        slots = np.full(self.data.n_subjects, self.engine.traits.d)
        return np.array(list(self.summarised(lambda _, each: list(map(drawn, each)), slots, first=first)[0].values()))

    def caution(self, errors: np.ndarray) -> str:
        """For the end of a verdict, from the errors of `summarised`."""
        words = ""
        for bad, problem in (
            (np.isnan(errors), "The integral FAILED, and the results are NaN,"),
            (errors > 1, f"The numerical error is up to {np.nanmax(errors, initial=0):.1f} times its tolerance"),
        ):
            if bad.any():
                words += f" {problem} for ID {', '.join(map(str, self.data.ids[bad][:5]))} ({bad.sum()} in all)."
        return words


def in_groups(subjects: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """That fit the memory, where each subject needs so many values."""
    starts = np.diff(values.cumsum() // _VALUES_AT_ONCE).nonzero()[0] + 1
    return np.split(subjects, starts)


def typical_error(*errors: np.ndarray) -> float:
    """The root mean square of the gaps between two shifts, since each alone says little. NaN if all of them are."""
    gaps = np.concatenate([each.ravel() for each in errors])
    known = gaps[~np.isnan(gaps)]
    return float(np.sqrt(np.mean(known**2))) if len(known) else np.nan if len(gaps) else 0.0


def interval_levels(level: float) -> np.ndarray:
    """Those of a central interval's lower end, of the median and of its upper end."""
    normal_quantile(level)
    return np.array([1 - level, 1, 1 + level]) / 2
