"""What a subject's residuals so far say of its further ones, where they are correlated."""

from typing import NamedTuple, cast

import numpy as np

from jaxbql.likelihood.engine import Engine, build
from jaxbql.likelihood.factored import matrix
from jaxbql.likelihood.study import Study
from jaxbql.modeling.correlations import Decay, Pattern
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.outlook.conditioning import Posterior


class Carryover:
    """For the sampled rows of `study`. The censored records that are correlated are drawn here, at each node."""

    def __init__(self, study: Study, posterior: Posterior) -> None:
        self._study, self._posterior, rows = study, posterior, study.data.rows
        self._ends = np.where(rows.cens != 0, [rows.lower, rows.upper], rows.dv)

    def engine(self) -> Engine | None:
        """One that weighs the nodes by all other records; None without a correlation."""
        if not self._study.series:
            return None
        linked = np.any([series.number >= 0 for series in self._study.series], axis=0)

        def edit(terms: Terms, rows: np.ndarray, _: np.ndarray) -> Terms:
            return terms._replace(role=np.where(linked[rows] & (terms.role == CENSORED), SKIP, terms.role))

        return build(self._posterior.study, self._posterior.terms, edit=edit)

    def laws(
        self,
        rows: np.ndarray,
        prediction: np.ndarray,
        scale: np.ndarray,
        correlations: list[np.ndarray],
        generator: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For one subject's rows, new measurements' centres and scales (rows, nodes); and the nodes' further weight."""
        study, role, ends = self._study, self._posterior.terms.role[rows], self._ends[:, rows]
        families = list(study.families.values())
        own = [cast(Scaled, families[k]) for k in study.endpoint[rows]]  # as all that are correlated are
        centre, narrowed, log_weight = prediction.copy(), scale.copy(), np.zeros(prediction.shape[1])
        for series, values in zip(study.series, correlations, strict=True):
            number, place = series.number[rows], series.place[rows]
            for each in np.unique(number[(number >= 0) & (role != SKIP)]):
                known = np.flatnonzero((number == each) & (role != SKIP))
                known = np.array(sorted(known, key=lambda k: role[k] == CENSORED))
                # Under Joint, a sample that is measured again is a new one, with no partner.
                further = np.flatnonzero((number == each) & ((role == SKIP) | isinstance(series.pattern, Decay)))
                z = np.stack([_standardised(own[k], ends[:, k], prediction[k], scale[k]) for k in known], axis=1)
                carried = _carried(series.pattern, values[:, 0], place[known], z, place[further], generator)
                for k, mean, sd in zip(further, carried.mean, carried.sd, strict=True):
                    centre[k], narrowed[k] = own[k].value(mean, prediction[k], scale[k]), sd * scale[k]
                log_weight += carried.log_weight
        return centre, narrowed, log_weight


def _standardised(family: Scaled, ends: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """(2, nodes). Only an open end, or one of 0 on the log scale, gives NaN."""
    return np.where(np.isnan(z := family.residual(ends[:, None], prediction, scale)), [[-np.inf], [np.inf]], z)


class Carried(NamedTuple):
    """The normal law of further standardised residuals (records, nodes), given the known ones."""

    mean: np.ndarray
    sd: np.ndarray  # (records, 1)
    log_weight: np.ndarray  # (nodes,): its exponential averages to the probability of the censored records


def _carried(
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
