"""A simulated study to try things on."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxbql import pk
from jaxbql.data import Data, read_data
from jaxbql.modeling.laws import Normal
from jaxbql.modeling.model import model
from jaxbql.modeling.parameters import Diagonal, Positive
from jaxbql.outlook.simulating import simulate

TRUTH = {"cl": 5.0, "v": 40.0, "ka": 1.2, "add": 0.05, "prop": 0.15, "sd(cl)": 0.3, "sd(v)": 0.25, "sd(ka)": 0.5}


@model(
    theta=dict(cl=Positive(3.0), v=Positive(30.0), ka=Positive(1.0), add=Positive(0.1), prop=Positive(0.2)),
    eta=Diagonal(sd=dict(cl=0.3, v=0.3, ka=0.3)),
)
def oral(theta: Any, eta: Any, subject: Any) -> Normal:
    """One compartment with first-order absorption, scaled by weight, with additive and proportional error."""
    size = subject.WT / 70
    cl, v = theta.cl * size**0.75 * jnp.exp(eta.cl), theta.v * size * jnp.exp(eta.v)
    conc = pk.one_compartment(subject, cl=cl, v=v, ka=theta.ka * jnp.exp(eta.ka))
    return Normal(conc, add=theta.add, prop=theta.prop)


def design(subjects: int = 100, lloq: float = 0.4, seed: int = 0) -> Data:
    """An oral dose of 100 and ten samples over 36 hours for each subject, with weights and a limit but no values."""
    times = np.array([0, 0.25, 0.5, 1, 2, 4, 6, 8, 12, 24, 36])
    weights = np.random.default_rng([seed, 1]).lognormal(np.log(70), 0.17, subjects).round(1)
    columns = {
        "ID": np.repeat(np.arange(1, subjects + 1), len(times)),
        "TIME": np.tile(times, subjects),
        "AMT": np.tile(100 * (times == 0), subjects),
        "WT": np.repeat(weights, len(times)),
    }
    return read_data(pd.DataFrame(columns), lloq=lloq)


def study(subjects: int = 100, lloq: float = 0.4, seed: int = 0) -> Data:
    """`design` with values simulated from `oral` at `TRUTH`."""
    return dataclasses.replace(simulate(oral, design(subjects, lloq, seed), TRUTH, seed=seed), source="simulated study")
