"""A fit in words and a table, for the terminal and for the report's page."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.likelihood.methods import describe_method
from jaxbql.quadrature import rules
from jaxbql.report import page
from jaxbql.report.result import Result, as_text, number

if TYPE_CHECKING:
    from jaxbql.fitting.outcome import Fit

_INDENT = 17
_MOVED = 0.1  # a parameter that differs by less than this share at another maximum is not listed


def facts(fit: "Fit") -> dict[str, str]:
    effects = fit.likelihood.engine.traits.d
    if not fit.likelihood.integrates:
        integration = "none needed, as there are no random effects"
    elif fit.refined:
        kinds = "" if isinstance(rules.ladder(effects)[0], rules.QuasiMonteCarlo) else "Gaussian quadrature and "
        integration = f"adaptive {kinds}quasi-Monte Carlo, refined by subject to a tolerance of {fit.tolerance:g}"
    else:
        integration = str(fit.likelihood.integration)
    errors = {
        "information": "from the observed information",
        "sandwich": "from the sandwich estimator",
        None: "not computed",
    }[None if fit.stopped else fit.covariance]
    if fit.measured_se_error and fit.covariances:
        errors += f" (integration error at most about {max(fit.measured_se_error, 0.001):.1%})"
    if not np.isnan(fit.condition_number):
        errors += f"\ncondition number {number(float(f'{fit.condition_number:.3g}'))}"
    error = "unchecked" if np.isnan(fit.integration_error) else f"at most about {fit.integration_error:.2g}"
    return {
        "Data": str(fit.data),
        "Method": describe_method(fit.data, fit.method, fit.likelihood.terms),
        "Integration": integration,
        "Device": fit.device,
        "Standard errors": errors,
        "-2LL": f"{fit.minus2ll:.3f} (integration error {error})",
        "OFV": f"{fit.ofv:.3f} (NONMEM's convention);  AIC {fit.aic:.2f};  BIC {fit.bic:.2f}",
    } | ({"Other maxima": "\n".join(_other_maxima(fit))} if fit.other_maxima else {})


def _other_maxima(fit: "Fit") -> Iterator[str]:
    for minus2ll, params in fit.other_maxima:
        moved = [name for name in fit.model.theta if not np.isclose(params[name], fit.estimates[name], _MOVED, 0)]
        yield f"-2LL {minus2ll:.2f} with " + ", ".join(
            f"{name} {params[name]:.3g}" for name in moved or fit.model.theta
        )


def _table(fit: "Fit") -> pd.DataFrame:
    table = fit.table().rename(columns={"lower": "95% lower", "upper": "95% upper", "cv%": "CV%", "rse%": "RSE%"})
    table = table.round({"RSE%": 1, "CV%": 1, "shrinkage%": 1})
    unused = {"note": not table["note"].any(), "CV%": table["CV%"].isna().all()}
    return table.drop(columns=[name for name, empty in unused.items() if empty])


def as_plain_text(fit: "Fit") -> str:
    lines = (f"{name:<{_INDENT}}{text}".replace("\n", "\n" + " " * _INDENT) for name, text in facts(fit).items())
    table = as_text(_table(fit), most=len(fit.estimates))
    return "\n".join([f"Fit of {fit.model.name}", *lines, "", table, "", fit.verdict])


def as_page(fit: "Fit", sections: dict[str, Result | str], warning: str = "") -> bytes:
    """A `warning` stands before the fit's own verdict."""
    title = f"Fit of {fit.model.name} to {fit.data.source}"
    verdict = f"{warning} The fit: {fit.verdict}" if warning else fit.verdict
    return page.render(title, facts(fit), _table(fit), verdict, fit.converged and not warning, sections)
