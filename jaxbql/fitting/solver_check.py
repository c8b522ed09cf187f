"""A second opinion on a fit's ODE solutions, from a far finer solve."""

import numpy as np

from jaxbql.fitting.status import Problem, Status
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.prediction import Predicted
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.terms import DENSITY, SKIP

_WIDE_RANGE = 1e5  # the default absolute tolerance is 1e-10 of the peak, which may come before the first sample


def solver_problems(
    likelihood: Likelihood, x: np.ndarray, u: np.ndarray, weights: np.ndarray, tolerance: float
) -> list[Problem]:
    """A problem if a finer solve at the effects u (subjects, d) moves -2LL by more than `tolerance`.

    The check costs a compilation, so it is made only where error control can be misled: by rates that read the time
    or compare a state, or by values so far below their peak that they near the absolute tolerance.
    """
    study = likelihood.study
    if not (study.snapshot.usage.switches or (study.snapshot.noisy and _spans_orders(likelihood))):
        return []
    usual, fine = (Predicted(each, x, u) for each in (study, study.finer()))
    gaps = np.where(weights > 0, weights * (_conditional(likelihood, fine) - _conditional(likelihood, usual)), 0.0)
    # A fit can split a solver's error evenly between records, and leave the sum of their terms as it should be.
    shifts = np.where(weights > 0, weights * _squared_shifts(likelihood, usual, fine), 0.0)
    if (error := np.maximum(np.hypot(2 * gaps.sum(), 2 * np.linalg.norm(gaps)), shifts.sum())) <= tolerance:
        return []
    change = f"moves -2LL by about {error:.2g}" if np.isfinite(error) else "fails"
    worst = study.data.ids[(np.abs(gaps) + shifts).argmax()]
    return [Problem(Status.ROUGH_SOLVER, f"{change}, most for ID {worst}")]


def _spans_orders(likelihood: Likelihood) -> bool:
    """Whether some endpoint's values and limits are positive and span a wide range, or are declared logs of such."""
    terms, base = likelihood.terms, likelihood.data.log_base
    with np.errstate(invalid="ignore", divide="ignore"):
        logs = np.where(np.isnan(base), np.log(terms.near), terms.near * np.log(base))
    groups = (logs[rows & (terms.role != SKIP)] for _, rows in likelihood.study.rows_by_family())
    return any(len(group) and np.isfinite(group).all() and np.ptp(group) > np.log(_WIDE_RANGE) for group in groups)


def _conditional(likelihood: Likelihood, predicted: Predicted) -> np.ndarray:
    """Each subject's log-likelihood given these predictions, taking its records as independent."""
    rows = likelihood.data.rows
    return np.bincount(rows.subject, np.where(rows.evid == 0, predicted.log_terms(likelihood.terms), 0.0))


def _squared_shifts(likelihood: Likelihood, usual: Predicted, fine: Predicted) -> np.ndarray:
    """Each subject's sum of squared changes in the predictions of its measured values, in residual SDs."""
    squares = np.zeros(len(usual.value))
    for family, rows in likelihood.study.rows_by_family():
        own = rows & (likelihood.terms.role == DENSITY)
        if isinstance(family, Scaled):
            squares[own] = family.residual(fine.value[own], usual.value[own], usual.scale[own]) ** 2
    return np.bincount(likelihood.data.rows.subject, squares)
