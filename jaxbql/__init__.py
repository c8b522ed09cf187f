"""Exact, differentiable likelihoods for nonlinear mixed-effects models with censored records.

Importing the package switches JAX to float64, which the likelihood needs.
"""

import jax

from jaxbql import examples, pk
from jaxbql.data import Data, read_data
from jaxbql.diagnostics.accuracy import integration_check
from jaxbql.diagnostics.comparison import compare_fits
from jaxbql.diagnostics.deletion import influence
from jaxbql.diagnostics.dependence import autocorrelation
from jaxbql.diagnostics.hypotheses import likelihood_ratio_test, score_test
from jaxbql.diagnostics.omission import omission_impact
from jaxbql.diagnostics.prediction_errors import npde
from jaxbql.diagnostics.predictive_check import vpc
from jaxbql.diagnostics.records import bql_pattern, individual_profiles, residuals
from jaxbql.diagnostics.screening import screen_covariates
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.job import fit
from jaxbql.fitting.outcome import Fit, load_fit
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.modeling.correlations import Serial
from jaxbql.modeling.distribution import Distribution
from jaxbql.modeling.laws import Joint, LogNormal, Normal, StudentT
from jaxbql.modeling.model import Model, model
from jaxbql.modeling.parameters import Block, Diagonal, Positive, Real
from jaxbql.modeling.subject import baseline
from jaxbql.nonmem.run import Run, read_nonmem
from jaxbql.outlook.forecasting import forecast
from jaxbql.outlook.individual import individuals
from jaxbql.outlook.predicting import predict
from jaxbql.outlook.simulating import simulate
from jaxbql.quadrature.bare import integrate
from jaxbql.quadrature.rules import FixedNodes, GaussHermite, Laplace, QuasiMonteCarlo
from jaxbql.repeats.many import compare_methods, fit_many
from jaxbql.repeats.profiling import profile
from jaxbql.repeats.resampling import bootstrap
from jaxbql.repeats.simulation import simulation_study

jax.config.update("jax_enable_x64", True)

__all__ = [
    "Block",
    "Data",
    "DataError",
    "Diagonal",
    "Distribution",
    "Fit",
    "FixedNodes",
    "GaussHermite",
    "Joint",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "Model",
    "ModelError",
    "Normal",
    "Positive",
    "QuasiMonteCarlo",
    "Real",
    "Run",
    "Serial",
    "StudentT",
    "autocorrelation",
    "baseline",
    "bootstrap",
    "bql_pattern",
    "compare_fits",
    "compare_methods",
    "examples",
    "fit",
    "fit_many",
    "forecast",
    "individual_profiles",
    "individuals",
    "influence",
    "integrate",
    "integration_check",
    "likelihood_ratio_test",
    "load_fit",
    "model",
    "npde",
    "omission_impact",
    "pk",
    "predict",
    "profile",
    "read_data",
    "read_nonmem",
    "residuals",
    "score_test",
    "screen_covariates",
    "simulate",
    "simulation_study",
    "vpc",
]
