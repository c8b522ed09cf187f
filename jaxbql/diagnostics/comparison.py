"""Several fits side by side."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result, number

_CRITERIA = ("-2LL", "change in -2LL", "estimated", "AIC", "BIC")


class FitComparison(Result):
    """`.table()` has a column for each fit: its criteria, and then its estimates. `.se` has their standard errors."""

    def __init__(self, fits: dict[str, Fit]) -> None:
        (name, first), tables = next(iter(fits.items())), {label: fit.table() for label, fit in fits.items()}
        self._fits, self._notes = fits, pd.DataFrame({label: table["note"] for label, table in tables.items()})
        alike = {label: fit for label, fit in fits.items() if _comparable(first, fit)}
        criteria = {}
        for label, fit in fits.items():
            fit.model.reserve(_CRITERIA, "compare_fits")
            change = fit.minus2ll - first.minus2ll if label in alike else np.nan
            criteria[label] = [fit.minus2ll, change, len(fit.model.space.free), fit.aic, fit.bic]
        order = sorted(
            dict.fromkeys(each for fit in fits.values() for each in fit.estimates),
            key=lambda each: not any(each in fit.model.theta for fit in fits.values()),
        )
        estimates, self.se = (
            pd.DataFrame({label: table[column] for label, table in tables.items()}).loc[order]
            for column in ("estimate", "se")
        )
        table = pd.concat([pd.DataFrame(criteria, list(_CRITERIA)), estimates]).rename_axis("quantity")

        sound = {label: fit for label, fit in alike.items() if fit.converged}
        words = [f"{label} has NOT converged." for label, fit in fits.items() if not fit.converged]
        if len(sound) > 1:
            aic, bic = (min(sound, key=lambda label: getattr(sound[label], which)) for which in ("aic", "bic"))
            words.insert(0, f"AIC favours {aic}, and " + ("so does BIC." if bic == aic else f"BIC {bic}."))
        if others := [label for label in fits if label not in alike]:
            words.append(f"Not comparable with {name}, having other records, method or rule: {', '.join(others)}.")
        intervals = pd.concat(tables, names=["method"]).swaplevel().loc[order]
        super().__init__("Fits side by side", table, " ".join(words), partial(parameter_plots.forest, table=intervals))

    def summary(self) -> pd.DataFrame:
        """With each estimate's standard error in brackets."""
        cells = self._table.map(lambda value: "" if np.isnan(value) else f"{value:.2f}")
        cells.loc["estimated"] = self._table.loc["estimated"].map("{:.0f}".format)
        for label, fit in self._fits.items():
            for name, value in fit.estimates.items():
                remark = self._notes.loc[name, label] or number(float(f"{self.se.loc[name, label]:.2g}"))
                cells.loc[name, label] = f"{number(value)} ({remark})" if remark else number(value)
        return cells


def _comparable(one: Fit, other: Fit) -> bool:
    """Whether their likelihoods are of the same records, with no integration error between them."""
    rules = [None if fit.refined else str(fit.likelihood.integration) for fit in (one, other)]
    same_terms = one.method == other.method
    return one.data.digest == other.data.digest and same_terms and rules[0] == rules[1]


def compare_fits(fits: Mapping[str, Fit] | Sequence[Fit]) -> FitComparison:
    """Criteria and estimates of several fits, given by name or in a list. Changes in -2LL are from the first."""
    each = list(fits.values() if isinstance(fits, Mapping) else fits if isinstance(fits, Sequence) else ())
    if not each or not all(isinstance(fit, Fit) for fit in each):
        raise ModelError("compare_fits takes a dict or a list of fits, as in compare_fits(dict(base=one, full=other)).")
    names = list(map(str, fits)) if isinstance(fits, Mapping) else [fit.model.name for fit in each]
    if len(set(names)) < len(names):
        names = [f"{place}: {name}" for place, name in enumerate(names, 1)]
    return FitComparison(dict(zip(names, each, strict=True)))
