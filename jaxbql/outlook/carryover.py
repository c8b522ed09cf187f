"""What a subject's residuals so far say of its further ones, where they are correlated."""

from typing import NamedTuple

import numpy as np

from jaxbql.likelihood.factored import matrix
from jaxbql.modeling.correlations import Pattern


class Carried(NamedTuple):
    """The normal law of further standardised residuals (records, nodes), given the known ones."""

    mean: np.ndarray
    sd: np.ndarray  # (records, 1)
    log_weight: np.ndarray  # (nodes,): its exponential averages to the probability of the censored records


def carried_over(
    pattern: Pattern,
    values: np.ndarray,
    known: np.ndarray,
    ends: np.ndarray,
    further: np.ndarray,
    generator: np.random.Generator,
) -> Carried:
    """For one series with records at the places `known`, whose residuals lie between `ends` (2, known, nodes).

    The quantified records come first, with equal ends. Each censored one is drawn within its interval, given those
    before it (Genz, 1992).
    """
    from scipy import linalg

    root = np.linalg.cholesky(matrix(pattern, values, known))
    innovations, log_weight = np.zeros_like(ends[0]), np.zeros(ends.shape[2])
    for k, row in enumerate(root):
        low, high = (ends[:, k] - row[:k] @ innovations[:k]) / row[k]
        if np.array_equal(low, high, equal_nan=True):
            innovations[k] = low
        else:
            innovations[k], log_chance = _between(low, high, generator)
            log_weight += log_chance
    loadings = linalg.solve_triangular(root, pattern.between(values, known[:, None], further[None]), lower=True).T
    sd = np.sqrt(np.maximum(1 - (loadings**2).sum(1, keepdims=True), 0))
    return Carried(loadings @ np.nan_to_num(innovations, posinf=0, neginf=0), sd, log_weight)


@np.errstate(invalid="ignore", divide="ignore")
def _between(low: np.ndarray, high: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal draws within these intervals, and their log probabilities."""
    from scipy import special

    mirrored = low + high > 0  # the lower tail keeps the digits
    less, whole = (special.log_ndtr(np.where(mirrored, -other, end)) for end, other in ((low, high), (high, low)))
    share = -np.expm1(less - whole)
    drawn = special.ndtri_exp(whole + np.log1p(-share * generator.random(len(low))))
    return np.where(mirrored, -drawn, drawn), np.nan_to_num(whole + np.log(share), nan=-np.inf, neginf=-np.inf)
