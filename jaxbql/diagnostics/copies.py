"""Likelihoods of copies of subjects, each scoring records of its own. They reuse the fit's kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.engine import build
from jaxbql.likelihood.methods import terms_for_values
from jaxbql.likelihood.prediction import simulate_values
from jaxbql.modeling.terms import SKIP, Terms
from jaxbql.quadrature.refinement import Comparison, place_afresh, refine_each, slack
from jaxbql.quadrature.rules import FEW_EFFECTS

_SLOTS_AT_ONCE = 2**19
_TOLERANCE = 5e-3  # between the last two rules; the finer one is several times closer
_COSTLY_LEVEL = 1  # a solver with many effects goes no finer
_FAILED = 1.0  # a gap that is still this large gives NaN


def for_each_copy(
    fit: Fit, terms: Terms, subjects: np.ndarray, edit: Callable[[Terms, np.ndarray, np.ndarray], Terms]
) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood, and its score by x, of one copy for each entry of `subjects`.

    `edit(terms, rows, which)` gets each copy's records and the copies' places in `subjects`, as a column.
    """
    sizes = np.bincount(fit.data.rows.subject)[subjects] + 20
    values, scores = np.zeros(len(subjects)), np.zeros((len(subjects), len(fit.x)))
    traits = fit.likelihood.engine.traits
    tolerance, capped = _TOLERANCE * slack(traits.d), traits.noisy and traits.d > FEW_EFFECTS

    def too_rough(check: Comparison) -> np.ndarray:
        return (np.abs(check.gap[:, 0]) > tolerance) & ~(capped & (check.level >= _COSTLY_LEVEL))

    def edit_part(part: np.ndarray, own: Terms, rows: np.ndarray, which: np.ndarray) -> Terms:
        return edit(own, rows, part[which, None])

    chunks = np.cumsum(sizes) // _SLOTS_AT_ONCE
    for part in (np.flatnonzero(chunks == chunk) for chunk in np.unique(chunks)):
        engine = build(fit.likelihood.study, terms, subjects[part], partial(edit_part, part))
        start = place_afresh(engine, np.arange(len(part)), fit.x)
        check = refine_each(engine, start, fit.x, too_rough)
        results = np.where(np.abs(check.gap[:, :1]) > _FAILED, np.nan, check.fine)
        values[part], scores[part] = results[:, 0], results[:, 1:]
    return values, scores


def simulated_scores(fit: Fit, generator: np.random.Generator, studies: int) -> np.ndarray:
    """Scores by x (studies, scored subjects, p) in studies of the same design, drawn from the fitted likelihood."""
    likelihood, terms = fit.likelihood, fit.likelihood.terms
    values = simulate_values(likelihood.study, fit.x, generator, studies, terms.floor)
    simulated = terms_for_values(fit.data, fit.method, terms, values, likelihood.study.scaled)

    def edit(own: Terms, rows: np.ndarray, which: np.ndarray) -> Terms:
        new = Terms(*(field[which // len(likelihood.scored), rows] for field in simulated))
        return new._replace(role=np.where(own.role == SKIP, SKIP, new.role))  # padding stays unscored

    value, scores = for_each_copy(fit, terms, np.tile(likelihood.scored, studies), edit)
    return np.where(np.isfinite(value)[:, None], scores, np.nan).reshape(studies, len(likelihood.scored), -1)
