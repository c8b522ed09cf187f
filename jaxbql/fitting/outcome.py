"""`Fit`: the result of a fit, and what follows from it without further optimisation."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.data.sources import Source
from jaxbql.errors import ModelError
from jaxbql.files import write_atomically
from jaxbql.fitting import printout, saving
from jaxbql.fitting.expansion import Expansion
from jaxbql.fitting.intervals import normal_quantile, wald_interval
from jaxbql.fitting.status import Flag, Problem, Status
from jaxbql.likelihood.effects import Effects
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.modeling.model import Model, Value
from jaxbql.modeling.terms import DENSITY
from jaxbql.quadrature.refinement import highest_modes, nearest_modes
from jaxbql.report.result import Result

_INSIDE = 1 - 1e-12  # a factor on correlations that leaves their matrix just positive definite


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates with their uncertainty. Print it for the whole story."""

    likelihood: Likelihood  # the function that was maximised
    estimates: dict[str, float]  # by scalar parameter, as tables list them
    minus2ll: float
    problems: list[Problem]  # every reason not to trust it
    covariances: dict[str, np.ndarray]  # "information" and "sandwich", over all parameters; empty if not computed
    covariance: str | None  # which of them `cov` and `se` report
    flags: dict[str, Flag]
    measured_se_error: float | None
    other_maxima: list[tuple[float, dict[str, float]]]  # -2LL and parameters, where they come close to the fit's
    device: str
    tolerance: float  # the error allowed in -2LL

    @cached_property
    def params(self) -> dict[str, Value]:
        """The estimates, with each array whole."""
        return self._named(self.estimates)

    def _named(self, by_entry: dict[str, float]) -> dict[str, Value]:
        return self.likelihood.model.named(np.array(list(by_entry.values())))

    @cached_property
    def model(self) -> Model:
        """The model with the estimates as its values. One that has rounded to its bound is moved just inside."""
        model = self.likelihood.model
        bounds = {name: (model.parameters[name].lower, model.parameters[name].upper) for name in model.space.free}
        inside = {name: np.clip(self.estimates[name], *np.nextafter(ends, ends[::-1])) for name, ends in bounds.items()}
        try:
            return model.with_init(inside)
        except ModelError:  # a correlation matrix on the edge of being singular
            pairs = [name for block in model.effects for name in block.pairs().values() if name in inside]
            return model.with_init(inside | {name: inside[name] * _INSIDE for name in pairs})

    @property
    def data(self) -> Data:
        return self.likelihood.data

    @property
    def method(self) -> str:
        return self.likelihood.method

    @property
    def ofv(self) -> float:
        """NONMEM's objective function value: -2LL less log 2 pi for each measured value not under a `Distribution`."""
        measured = (self.likelihood.terms.role == DENSITY) & self.likelihood.study.scaled
        return self.minus2ll - int(measured.sum()) * math.log(2 * math.pi)

    @property
    def aic(self) -> float:
        return self.minus2ll + 2 * len(self.model.space.free)

    @property
    def bic(self) -> float:
        """With the number of subjects that have a scored record as the sample size."""
        return self.minus2ll + len(self.model.space.free) * math.log(len(self.likelihood.scored))

    @property
    def refined(self) -> bool:
        """Whether the rules were refined to the tolerances, rather than fixed by `integration=`."""
        return self.likelihood.refined

    @property
    def integration_error(self) -> float:
        """How far `minus2ll` may be from the exact value. Under a fixed rule it is measured on first use."""
        error = self.likelihood.integration_error
        return math.nan if error is None else error

    @cached_property
    def se_error(self) -> float:
        """The largest numerical error among the standard errors, as a fraction; NaN if there are none.

        Under a fixed rule it is measured on first use, against the exact information at these estimates.
        """
        if not self.covariances or self.covariance is None:
            return math.nan
        if self.measured_se_error is not None:
            return self.measured_se_error
        exact = Expansion(self)
        se, error = exact.checked_se(sandwich=self.covariance == "sandwich")
        return float(np.abs([self.standard_errors[name] for name in exact.names] / se - 1).max(initial=0) + error)

    @property
    def converged(self) -> bool:
        """Whether this is a unique maximum, within every tolerance. A variance at zero does not spoil it."""
        return not self.problems

    @property
    def stopped(self) -> bool:
        """Whether Ctrl-C or the time limit ended it. `minus2ll` is then only the optimiser's last approximation."""
        return any(problem.status in (Status.OUT_OF_TIME, Status.INTERRUPTED) for problem in self.problems)

    def require_converged(self, task: str) -> None:
        """Refuse a `task` that builds on the estimates, unless they are sound."""
        if any(problem.status is not Status.ROUGH_ERRORS for problem in self.problems):
            raise ModelError(f"{task} needs a converged fit. {' '.join(map(str, self.problems))}")

    @property
    def verdict(self) -> str:
        words = ["Converged."] if self.converged else ["NOT converged.", *map(str, self.problems)]
        if names := [name for name, flag in self.flags.items() if flag is Flag.BOUNDARY]:
            words.append(f"At the boundary, with no standard error: {', '.join(names)}. profile() gives an interval.")
        if not self.refined and self.integration_error > self.tolerance:
            words.append(
                f"This rule misses the exact -2LL by up to {self.integration_error:.2g}; leave integration= out "
                "for the exact fit."
            )
        return " ".join(words)

    @cached_property
    def cov(self) -> pd.DataFrame:
        """On the natural scale: zero for a fixed parameter, NaN for one that has no standard error."""
        names, missing = list(self.estimates), np.isnan(list(self.standard_errors.values()))
        matrix = self.covariances.get(self.covariance or "", np.zeros((len(names),) * 2))
        return pd.DataFrame(np.where(np.logical_or.outer(missing, missing), np.nan, matrix), names, names)

    @cached_property
    def condition_number(self) -> float:
        """The largest eigenvalue of the estimates' correlation matrix over the smallest; NaN without one."""
        names = [name for name, se in self.standard_errors.items() if se > 0]
        se = np.array([self.standard_errors[name] for name in names])
        values = np.linalg.eigvalsh(self.cov.loc[names, names].to_numpy() / np.outer(se, se))
        return (float(values[-1] / values[0]) if values[0] > 0 else math.inf) if names else math.nan

    @cached_property
    def se(self) -> dict[str, Value]:
        """Zero for a fixed parameter, and NaN for one that has no standard error."""
        return self._named(self.standard_errors)

    @cached_property
    def standard_errors(self) -> dict[str, float]:
        """`se` by scalar parameter."""
        matrix, se = self.covariances.get(self.covariance or ""), {}
        for i, (name, declared) in enumerate(self.likelihood.model.parameters.items()):
            known = math.nan if matrix is None or name in self.flags else math.sqrt(abs(matrix[i, i]))
            se[name] = 0.0 if declared.fixed else known
        return se

    @cached_property
    def x(self) -> np.ndarray:
        """The parameters as kernels read them."""
        return self.likelihood.model.space.for_kernel(np.array(list(self.estimates.values())))

    @cached_property
    def modes(self) -> np.ndarray:
        """Each subject's highest mode, on the standard-normal scale. A stopped fit spends no time seeking others."""
        if self.stopped:
            return nearest_modes(self.likelihood.engine, self.x).centre
        return highest_modes(self.likelihood.engine, self.x)

    @cached_property
    def etas(self) -> pd.DataFrame:
        """Conditional modes of the random effects, one row a subject; `name[k]` is the subject's k-th occasion."""
        effects = Effects(self.likelihood.study)
        values = np.where(effects.seen, self.modes @ effects.root(self.x).T, np.nan)
        return pd.DataFrame(values, pd.Index(self.data.ids, name="ID"), effects.labels)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Estimates with Wald intervals, formed on the log or logit scale for a bounded parameter."""
        quantile, rows = normal_quantile(level), {}
        log_normal = {f"sd({effect})" for effect in self.likelihood.study.exponentiated}
        etas = self.etas[~self.likelihood.engine.empty]
        for name, value in self.estimates.items():
            declared, se = self.model.parameters[name], self.standard_errors[name]
            lower, upper = (value, value) if declared.fixed else wald_interval(value, quantile * se, declared)
            draws = etas[[c for c in etas if name == f"sd({c.split('[')[0]})"]].to_numpy().ravel()
            spread = np.nanstd(draws, ddof=1) if len(draws) > 1 and value > 0 and not np.isnan(draws).all() else np.nan
            rows[name] = {
                "estimate": value,
                "se": se,
                "rse%": 100 * se / abs(value) if value else np.nan,
                "lower": lower,
                "upper": upper,
                "cv%": 100 * math.sqrt(math.expm1(value**2)) if name in log_normal and value < 20 else np.nan,
                "shrinkage%": 100 * (1 - spread / (value or 1)),
                "note": "fixed" if declared.fixed else str(self.flags.get(name, "")),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("parameter")

    def __repr__(self) -> str:
        return printout.as_plain_text(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the fit as JSON, whole or not at all. `load_fit` reads it."""
        return write_atomically(path, saving.dumps(self))

    def diagnostics(self, seed: int = 0) -> dict[str, Result | str]:
        """Every standard diagnostic by name or, where one does not apply, the reason."""
        from jaxbql.diagnostics.standard import standard_diagnostics

        return standard_diagnostics(self, seed)

    def report(self, path: str | os.PathLike[str], sections: dict[str, Result | str] | None = None) -> Path:
        """Write one self-contained HTML page with the estimates and `sections`, by default `diagnostics()`."""
        return write_atomically(path, printout.as_page(self, self.diagnostics() if sections is None else sections))


def load_fit(path: str | os.PathLike[str], model: Model, data: Source | Data) -> Fit:
    """A fit that `Fit.save` wrote. It is refused unless `model` and `data` are those that were fitted."""
    return saving.load(Path(path), model, data, Fit)
