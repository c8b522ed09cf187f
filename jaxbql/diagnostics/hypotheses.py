"""Tests of a restricted model against a larger one."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.diagnostics.copies import simulated_scores
from jaxbql.errors import ModelError
from jaxbql.fitting.expansion import Expansion
from jaxbql.fitting.outcome import Fit
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result

_LEAST_SIMULATED, _MOST_SIMULATED = 2000, 64_000  # subjects behind the expected information
_SIMULATION_ERROR = 0.03  # of a statistic, as a share of it or of the critical value, whichever is larger
_CRITICAL = 3.84
_MOST_FAILED = 0.01  # share of the simulated subjects
_COLLINEAR = 1e-8  # the least eigenvalue of the scores' correlation matrix


class Test(Result):
    """A chi-squared test. Its last row gives `.statistic`, `.df` and `.p_value`."""

    def __init__(self, title: str, rows: dict[str, dict[str, float]], caution: str = "") -> None:
        from scipy import special

        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("tested")
        table["p_value"] = special.chdtrc(table["df"], table["statistic"].clip(lower=0))
        self.statistic, df, self.p_value = map(float, table[["statistic", "df", "p_value"]].iloc[-1])
        self.df = int(df)
        outcome = "reject" if self.p_value < 0.05 else "do not reject"
        verdict = f"At the 5% level, the data {outcome} the restricted model (p = {self.p_value:.3g}).{caution}"
        evidence = -np.log10(table["p_value"].clip(lower=1e-300))
        super().__init__(
            title,
            table,
            verdict,
            partial(parameter_plots.bars, values=evidence, label="-log10 p", threshold=-np.log10(0.05)),
        )


def score_test(fit: Fit, names: str | Iterable[str], seed: int = 0) -> Test:
    """Test the values at which the fit held these parameters, each alone and all together, without refitting.

    This is Rao's test, with the expected information. The observed information is no substitute: away from the
    unrestricted maximum it can be nearly singular, which inflates the statistic. The expectation is a mean over
    simulated studies, which are added until each statistic's `error` is small.
    """
    names = list(dict.fromkeys(fit.model.require(names)))
    for name in names:
        declared = fit.model.parameters[name]
        if not declared.fixed:
            raise ModelError(
                f"{name} was estimated. To test a value, fit model.fix({{{name!r}: value}}) and test that fit."
            )
        if declared.init in (declared.lower, declared.upper):
            raise ModelError(
                f"{name} is held on its bound, where a score test does not apply. Use likelihood_ratio_test."
            )
    if not names:
        raise ModelError("score_test needs the name of at least one fixed parameter.")
    fit.require_converged("score_test")
    at = Expansion(fit, freed=names)
    if unused := [name for name in names if not at.scores[:, at.names.index(name)].any()]:
        raise ModelError(f"The likelihood does not depend on {unused[0]} at these estimates, so it cannot be tested.")

    tests = {name: [name] for name in names} | ({"all together": names} if len(names) > 1 else {})
    generator, subjects = np.random.default_rng(seed), len(fit.likelihood.scored)
    scores = np.zeros((0, subjects, len(at.names)))
    while True:
        more = max(len(scores), math.ceil(_LEAST_SIMULATED / subjects))
        scores = np.concatenate([scores, simulated_scores(fit, generator, more) @ at.point.jacobian])
        rows = {label: _rao(at, scores, tested, names) for label, tested in tests.items()}
        precise = all(row["error"] <= _SIMULATION_ERROR * max(row["statistic"], _CRITICAL) for row in rows.values())
        if precise or len(scores) * subjects >= _MOST_SIMULATED:
            return Test("Score test", rows)


def _rao(at: Expansion, scores: np.ndarray, tested: list[str], held: list[str]) -> dict[str, float]:
    """A row of the table, from simulated `scores` (studies, subjects, parameters). The rest of `held` stay held."""
    usable = np.isfinite(scores).all(2)
    if usable.mean() < 1 - _MOST_FAILED:
        raise ModelError(
            "score_test simulates from the fit, and many of those integrals fail. Use likelihood_ratio_test."
        )
    scaled = scores[usable] * np.sqrt(scores.shape[1] / usable.sum())
    information, gradient = scaled.T @ scaled, at.point.gradient

    def newton(freed: list[str]) -> np.ndarray:
        kept = np.array([name in freed or name not in held for name in at.names])
        size = np.sqrt(np.diag(information)[kept])
        correlation = information[np.ix_(kept, kept)] / np.outer(size, size)
        if not np.linalg.eigvalsh(correlation).min(initial=1) > _COLLINEAR:
            raise ModelError(
                f"This design cannot tell {', '.join(tested)} apart from the other parameters. Test fewer together, or "
                "check that each covariate varies between subjects."
            )
        step = np.zeros(len(kept))
        step[kept] = np.linalg.solve(correlation, gradient[kept] / size) / size
        return step

    step = newton(tested)
    own = step - newton([])  # the estimated parameters' score is not quite zero, and that is no evidence
    row = {"statistic": own @ gradient, "error": np.linalg.norm((scaled @ own) ** 2), "df": len(tested)}
    if len(tested) > 1:
        return row
    place = at.names.index(tested[0])
    values = at.natural(0 * step), at.natural_scores(gradient), at.natural(step)
    return {name: each[place] for name, each in zip(("held_at", "score", "one_step"), values, strict=True)} | row


def likelihood_ratio_test(first: Fit, second: Fit) -> Test:
    """Compare two nested fits of the same data by the same method, given in either order."""
    small, large = sorted((first, second), key=lambda fit: len(fit.model.space.free))
    df = len(large.model.space.free) - len(small.model.space.free)
    if first.data.digest != second.data.digest or first.method != second.method:
        raise ModelError(
            "These fits score different records, so their likelihoods cannot be compared. Use the same data and method."
        )
    if df == 0:
        raise ModelError(
            "These fits have equally many parameters, so neither is nested in the other. Compare their AIC."
        )
    _refuse_unnested(small, large)
    if first.refined != second.refined or (
        not first.refined and str(first.likelihood.integration) != str(second.likelihood.integration)
    ):
        raise ModelError(
            "These fits use different integration rules, whose errors would enter the test. Use the same for both."
        )
    for fit in (first, second):
        fit.require_converged("likelihood_ratio_test")
    statistic = small.minus2ll - large.minus2ll
    if statistic < -2 * small.tolerance:
        raise ModelError(
            f"The larger model fits worse, by {-statistic:.2f} in -2LL: the models are not nested, or it is at a local "
            "maximum. Start it from the smaller model's estimates."
        )
    added = [name for name in large.model.space.free if name not in small.model.space.free]
    at_bound = any(name.startswith("sd(") for name in added)
    caution = " A variance is tested at its bound, so the p-value is conservative." if at_bound else ""
    return Test("Likelihood-ratio test", {", ".join(added): {"statistic": max(statistic, 0.0), "df": df}}, caution)


def _refuse_unnested(small: Fit, large: Fit) -> None:
    """As far as the names show: the larger model must estimate or hold alike all that the smaller one has."""
    for name, declared in small.model.parameters.items():
        other = large.model.parameters.get(name)
        if not declared.fixed and (other is None or other.fixed):
            problem = f"each estimates a parameter that the other does not, such as {name} in the smaller"
        elif other is not None and other.fixed and other.init != declared.init:
            problem = f"they hold {name} at different values"
        else:
            continue
        raise ModelError(
            f"These fits are not nested: {problem}. Compare their AIC, or write the smaller model as the larger with "
            "some parameters fixed."
        )
