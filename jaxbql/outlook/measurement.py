"""The law of a new measurement: the residual law at each node, mixed over a subject's nodes."""

from typing import NamedTuple

import numpy as np

from jaxbql.likelihood.prediction import log_terms_by_draw, values_by_draw
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.quadrature.running import TILE
from jaxbql.quadrature.weighted import Weights

# Corrections to a quantile, as shares of the interval: the most that each may be, and one that leaves next to no error.
_LONGEST_STEPS, _LAST_STEP = 0.1 * 0.7 ** np.arange(8), 0.015
_LEAST_SCALE = 1e-150


class Mixture(NamedTuple):
    quantiles: np.ndarray  # (records, levels)
    below: np.ndarray  # (records,): the probability of lying under the limit
    errors: np.ndarray  # of the quantiles, if they are any rougher than the prediction's


class ScaledLaws(NamedTuple):
    """Of some records, at the nodes."""

    family: Scaled
    prediction: np.ndarray  # (records, nodes)
    scale: np.ndarray
    floor: float  # under which they are cut off


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def of_scaled(
    laws: ScaledLaws, limits: np.ndarray, weights: Weights, levels: np.ndarray, generator: np.random.Generator
) -> Mixture:
    """One draw at each node gives the quantiles roughly, and Newton steps on the mixture's CDF remove that noise."""
    family, prediction, scale, floor = laws
    lost, least = np.zeros((len(prediction), 1)), np.full(prediction.shape[1], -np.inf)
    if floor > -np.inf:
        least = family.residual(floor, prediction, scale)
        lost = np.nan_to_num(family.standard.cdf_and_pdf(least)[0])
    weight = weights.weight / (1 - lost)
    per_scale = weight / np.maximum(scale, _LEAST_SCALE)
    quantiles = weights.quantiles(family.value(family.variates(generator, least), prediction, scale), levels)[0]
    width = np.nan_to_num(quantiles[:, -1] - quantiles[:, 0])

    def at(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cdf, pdf = family.standard.cdf_and_pdf(family.residual(values[:, None], prediction[rows], scale[rows]))
        cdf = np.maximum(cdf - lost[rows], 0) if floor > -np.inf else cdf
        return np.vecdot(cdf, weight[rows]), np.vecdot(pdf, per_scale[rows]) / (values if family.logged else 1)

    for level, own in zip(levels, quantiles.T, strict=True):
        rows = np.arange(len(own))
        for longest in _LONGEST_STEPS:
            # A quantile that falls on a certain value, as before any drug has arrived, has a step of NaN and stays.
            cdf, density = at(own[rows], rows)
            step = np.nan_to_num((level - cdf) / density, posinf=0, neginf=0)
            own[rows] += np.clip(step, -longest * width[rows], longest * width[rows])
            if not len(rows := rows[np.abs(step) > _LAST_STEP * width[rows]]):
                break
    below, rows = np.full(len(limits), np.nan), np.flatnonzero(np.isfinite(limits))
    below[rows] = np.minimum(at(limits[rows], rows)[0], 1)
    return Mixture(quantiles, below, np.zeros(0))


def of_supplied(
    family: Supplied,
    parts: list[np.ndarray],
    slots: np.ndarray,
    limits: np.ndarray,
    weights: Weights,
    levels: np.ndarray,
    generator: np.random.Generator,
) -> Mixture:
    """For the records at `slots` among the parts', whose last axis is the nodes'. What the law cannot give is NaN."""
    count, limit = len(weights.weight), np.full(family.records, np.nan)
    limit[slots] = limits
    role = np.tile(np.where(np.isfinite(limit), CENSORED, SKIP), (TILE, 1))
    under = Terms(role, np.nan_to_num(limit) + 0 * role, np.ones(role.shape), None, None)
    drawn, below = np.full((2, len(slots), count + -count % TILE), np.nan)
    for start in range(0, count, TILE):  # so that one compilation serves any number of nodes
        own = [np.moveaxis(part.take(range(start, start + TILE), axis=-1, mode="clip"), -1, 0) for part in parts]
        if "sample" in family.methods:
            drawn[:, start : start + TILE] = np.asarray(values_by_draw(family, own, generator, TILE)).T[slots]
        if family.has_tails and role.any():
            below[:, start : start + TILE] = np.exp(log_terms_by_draw(family, own, under)).T[slots]
    quantiles, errors = weights.quantiles(drawn[:, :count], levels)
    return Mixture(quantiles, np.where(np.isfinite(limits), below[:, :count] @ weights.weight, np.nan), errors)
