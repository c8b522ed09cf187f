"""Wald intervals that respect a parameter's bounds."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.fitting.objective import natural_values
from jaxbql.modeling.parameters import Real
from jaxbql.modeling.space import Space


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval of this level reaches."""
    if not 0 < level < 1:
        raise ModelError(f"level is {level}. Give a fraction, such as 0.95.")
    return NormalDist().inv_cdf((1 + level) / 2)


def wald_interval(value: ArrayLike, reach: ArrayLike, declared: Real) -> tuple[np.ndarray, np.ndarray]:
    """`value` -+ `reach`, carried to the parameter's unconstrained scale and back so that it respects the bounds."""
    space = Space({"value": declared}, ["value"], [])
    with np.errstate(all="ignore"):
        z = space.unconstrain(np.asarray(value, float)[..., None])
        step = np.asarray(reach)[..., None] / natural_values(space, z)[1][..., 0]
        return space.constrain(z - step)[..., 0][()], space.constrain(z + step)[..., 0][()]
