"""NONMEM's objective functions at given parameters: FO, FOCE, FOCEI and Laplace. They serve to check, not to fit."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.prediction import Predicted
from jaxbql.likelihood.returned import with_outputs
from jaxbql.likelihood.tracing import Declared
from jaxbql.modeling.laws import Normal
from jaxbql.modeling.model import Model
from jaxbql.modeling.subject import Subject
from jaxbql.quadrature.modes import Peak
from jaxbql.quadrature.placement import ROUGHLY, explore
from jaxbql.quadrature.refinement import unplaced

_STEP, _NOISY_STEP = 1e-5, 1e-4  # of the differences by a random effect, in its SDs
_FAR_OUT, _DIRECTIONS = 8.0, 32  # prior SDs; and how many more starts modes that far out get


def without_interaction(model: Model, censored: bool) -> Model:
    """The model whose measured records have the residual variance that they would have at eta = 0."""

    def function(theta: Declared, eta: Declared, subject: Subject) -> Any:
        zeros = Declared({name: jnp.zeros(()) for block in model.effects for name in block.names}, model.name, "eta")
        results = (model.function(theta, effects, subject) for effects in (eta, zeros))
        laws, typical = (with_outputs(model, result, len(subject.time))[0] for result in results)

        def held(law: Any, other: Any) -> Any:
            if isinstance(law := copy(law), Normal):
                law.variance = (
                    jnp.where(subject.CENS != 0, law.variance, other.variance) if censored else other.variance
                )
            return law

        return (
            {key: held(laws[key], typical[key]) for key in laws} if isinstance(laws, Mapping) else held(laws, typical)
        )

    function.__name__ = model.name
    return replace(model, function=function)


def further_starts(likelihood: Likelihood, x: np.ndarray) -> list[np.ndarray]:
    """Arrays (n, d) that between them lead to every mode that a wide search finds."""
    start = unplaced(likelihood.engine, np.arange(likelihood.data.n_subjects), x)
    found = explore(likelihood.engine, start, start.nodes.frame.anchor, ROUGHLY)
    rank, starts = np.arange(len(found.owner)) - np.searchsorted(found.owner, found.owner), []
    for k in range(rank.max() + 1):
        starts.append(np.zeros_like(found.centres))
        starts[-1][found.owner[rank == k]] = found.nodes.frame.centre[rank == k]
    radius = np.linalg.norm(found.centres, axis=1, keepdims=True)
    if np.median(radius) > _FAR_OUT:  # there the axes, along which that search starts, lie far apart
        directions = np.random.default_rng(0).standard_normal((_DIRECTIONS, found.centres.shape[1]))
        starts += [radius * direction / np.linalg.norm(direction) for direction in directions]
    return starts


def constants(likelihood: Likelihood) -> np.ndarray:
    """What NONMEM's objective leaves out of each subject's -2 log likelihood."""
    data = likelihood.data
    measured = ~np.isnan(data.rows.dv) & likelihood.study.scaled
    return np.bincount(data.rows.subject, measured) * np.log(2 * np.pi)


def exact(likelihood: Likelihood) -> tuple[float, float]:
    """The objective without approximation at the model's values, and its integration error."""
    params = likelihood.model.init
    refined = likelihood.near(params)
    return float(-2 * refined(params) - constants(likelihood).sum()), refined.integration_error or 0.0


def objective(method: str, likelihood: Likelihood, x: np.ndarray, peak: Peak) -> np.ndarray:
    """Each subject's. NONMEM takes censored records and other likelihoods only under Laplace's approximation."""
    rows = likelihood.data.rows
    normal = not rows.cens.any() and likelihood.study.scaled[rows.evid == 0].all()
    if method == "Laplace" or not normal:
        return -2 * peak.log_mass - constants(likelihood)
    return linearised(likelihood, x, np.zeros_like(peak.centre) if method == "FO" else peak.centre)


def linearised(likelihood: Likelihood, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Each subject's objective, with the predictions taken as linear in the standardised effects about u (n, d).

    About zero that is FO. About the modes it is FOCE, or FOCEI if the variances v depend on the effects. With slopes
    g of the predictions, the information is H = I + sum(g g' / v + v' v'' / 2 v^2), and the objective is
    sum(log v + r^2 / v) + u'u + log det H. Away from the modes, what a Newton step would gain is taken off.
    """
    study, rows, d = likelihood.study, likelihood.data.rows, u.shape[1]
    step = _NOISY_STEP if study.snapshot.noisy else _STEP
    offsets = step * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)])
    predicted, used = Predicted(study, x, u + offsets[:, None]), rows.evid == 0
    mean, log_variance = predicted.value[:, used], 2 * np.log(predicted.scale[:, used])
    sd = predicted.scale[0, used]
    slopes, growth = ((each[1 : d + 1] - each[d + 1 :]).T / (2 * step) for each in (mean / sd, log_variance))
    residual = (rows.dv[used] - mean[0]) / sd

    def by_subject(terms: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(u), *terms.shape[1:]))
        np.add.at(sums, rows.subject[used], terms)
        return sums

    information = np.eye(d) + by_subject(
        slopes[:, :, None] * slopes[:, None] + growth[:, :, None] * growth[:, None] / 2
    )
    objective = by_subject(log_variance[0] + residual**2) + (u**2).sum(1) + np.linalg.slogdet(information)[1]
    if u.any():
        return objective
    score = by_subject(slopes * residual[:, None])
    return objective - (score * np.linalg.solve(information, score[..., None])[..., 0]).sum(1)
