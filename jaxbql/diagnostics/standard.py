"""The diagnostics that a report shows."""

from collections.abc import Callable
from functools import cache, partial

from jaxbql.diagnostics.accuracy import integration_check
from jaxbql.diagnostics.deletion import influence
from jaxbql.diagnostics.dependence import Autocorrelation
from jaxbql.diagnostics.omission import omission_impact
from jaxbql.diagnostics.prediction_errors import npde
from jaxbql.diagnostics.predictive_check import vpc
from jaxbql.diagnostics.records import bql_pattern, individual_profiles, residuals
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.report.result import Result


def standard_diagnostics(fit: Fit, seed: int) -> dict[str, Result | str]:
    """Each by name or, where one does not apply, the reason."""
    errors = cache(partial(npde, seed=seed))
    checks: dict[str, Callable[[Fit], Result]] = {
        "omission": omission_impact,
        "pattern": bql_pattern,
        "vpc": partial(vpc, seed=seed),
        "npde": errors,
        "autocorrelation": lambda fit: Autocorrelation(fit, errors(fit)),
        "residuals": residuals,
        "individuals": individual_profiles,
        "influence": influence,
        "integration": integration_check,
    }
    if fit.method not in ("m3", "m4-omit"):
        del checks["omission"]
    results: dict[str, Result | str] = {}
    for name, check in checks.items():
        try:
            results[name] = check(fit)
        except (DataError, ModelError) as error:
            results[name] = str(error)
    return results
