"""The diagnostics that a report shows."""

from collections.abc import Callable
from functools import cache, partial

from jaxbql.diagnostics.accuracy import integration_check
from jaxbql.diagnostics.candidates import usual_candidates
from jaxbql.diagnostics.deletion import influence
from jaxbql.diagnostics.dependence import Autocorrelation
from jaxbql.diagnostics.omission import omission_impact
from jaxbql.diagnostics.prediction_errors import npde
from jaxbql.diagnostics.predictive_check import needs_correction, vpc
from jaxbql.diagnostics.records import bql_pattern, individual_profiles, residuals
from jaxbql.diagnostics.screening import screen_covariates
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.outlook.individual import individuals
from jaxbql.report.result import Result


def standard_diagnostics(fit: Fit, seed: int) -> dict[str, Result | str]:
    """Each by name or, where one cannot be made, the reason. Those with nothing to show are left out."""
    errors = cache(partial(npde, seed=seed))
    checks: dict[str, Callable[[Fit], Result]] = {
        "omission": omission_impact,
        "pattern": bql_pattern,
        "vpc": lambda fit: vpc(fit, seed, prediction_corrected=needs_correction(fit)),
        "npde": errors,
        "autocorrelation": lambda fit: Autocorrelation(fit, errors(fit)),
        "residuals": residuals,
        "profiles": individual_profiles,
        "individuals": individuals,
        "covariates": partial(screen_covariates, seed=seed),
        "influence": influence,
        "integration": integration_check,
    }
    study = fit.likelihood.study
    applies = {
        "omission": fit.data.counts.below and fit.method in ("m3", "m4-omit"),
        "pattern": fit.data.counts.below,
        "individuals": study.effects or study.snapshot.named,
        "covariates": study.effects and usual_candidates(study),
    }
    results: dict[str, Result | str] = {}
    for name, check in checks.items():
        try:
            if applies.get(name, True):
                results[name] = check(fit)
        except (DataError, ModelError) as error:
            results[name] = str(error)
    return results
