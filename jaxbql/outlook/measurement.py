"""The law of a new measurement: the residual law at each node, mixed over a subject's nodes."""

from typing import NamedTuple

import numpy as np

from jaxbql.likelihood.prediction import log_terms_by_draw, values_by_draw
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import CENSORED, SKIP, Terms
from jaxbql.quadrature.running import TILE
from jaxbql.quadrature.weighted import Weights

_LONGEST_STEP = 0.1  # of a correction to a quantile, as a share of the interval
_LEAST_SCALE = 1e-150


class Mixture(NamedTuple):
    quantiles: np.ndarray  # (records, levels)
    below: np.ndarray  # (records,): the probability of lying under the limit
    errors: np.ndarray  # of the quantiles, if they are any rougher than the prediction's


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def of_scaled(
    family: Scaled,
    prediction: np.ndarray,
    scale: np.ndarray,
    limit: np.ndarray,
    floor: float,
    weights: Weights,
    levels: np.ndarray,
    generator: np.random.Generator,
) -> Mixture:
    """For one record's predictions and scales at the nodes. Its law is cut off under `floor`.

    One draw at each node gives the quantiles roughly, and a Newton step on the mixture's own CDF removes that noise.
    """
    lost, least = np.zeros(1), np.full(len(prediction), -np.inf)
    if floor > -np.inf:
        least = family.residual(floor, prediction, scale)
        lost = np.nan_to_num(family.standard.cdf_and_pdf(least)[0])
    drawn = family.value(family.variates(generator, least), prediction, scale)
    rough = weights.quantiles(drawn[None], levels)[0][0]
    cdf, pdf = family.standard.cdf_and_pdf(family.residual(np.append(rough, limit)[:, None], prediction, scale))
    weight = weights.weight / (1 - lost)
    cdf = np.maximum(cdf - lost, 0)
    density = pdf[:-1] @ (weight / np.maximum(scale, _LEAST_SCALE)) / (rough if family.logged else 1)
    # A quantile that falls on a certain value, as before any drug has arrived, has a step of NaN and stays.
    step = np.nan_to_num((levels - cdf[:-1] @ weight) / density, posinf=0, neginf=0)
    longest = _LONGEST_STEP * np.nan_to_num(rough[-1] - rough[0])
    below = np.nan_to_num(cdf[-1]) @ weight if np.isfinite(limit + rough[-1]) or rough[-1] < limit else np.nan
    return Mixture(rough + np.clip(step, -longest, longest), np.minimum(below, 1.0), np.zeros(0))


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
