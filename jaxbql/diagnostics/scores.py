"""Influence and tests, from scores alone."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.diagnostics.expansion import Expansion
from jaxbql.errors import ModelError
from jaxbql.estimation.estimate import Estimate
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result


class Influence(Result):
    """`.table()` gives each subject's shifts in SEs; `.shifts` gives them on the natural scale."""

    def __init__(self, fit: Estimate) -> None:
        fit.require_converged("influence")
        fit.model.reserve(["distance"], "influence")
        at = Expansion(fit)
        steps = -np.linalg.solve(at.positive_information, at.scores.T).T
        self.shifts = pd.DataFrame(steps @ at.jacobian.T, pd.Index(fit.data.ids, name="ID"), at.names)
        table = self.shifts / at.se
        table.insert(0, "distance", np.sqrt(-(steps * at.scores).sum(1)))
        ranked = table.sort_values("distance", ascending=False)
        label, name = table[at.names].abs().stack().idxmax()
        verdict = f"Largest single shift: without ID {label}, {name} moves by {table.loc[label, name]:+.2f} SE."
        draw = partial(
            parameter_plots.bars,
            values=ranked["distance"].head(12).rename("ID {}".format),
            label="shift of all estimates on deleting the subject, in SEs",
            threshold=1,
        )
        super().__init__("Influence of each subject", table, verdict, draw)

    def summary(self) -> pd.DataFrame:
        return self._table.nlargest(10, "distance")


def influence(fit: Estimate) -> Influence:
    """Each subject's one-step deletion effect: minus the covariance times its score."""
    return Influence(fit)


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


def score_test(fit: Estimate, names: str | Iterable[str]) -> Test:
    """Test the values at which the fit held these parameters, each alone and all together, without refitting."""
    names = fit.model.require(dict.fromkeys([names] if isinstance(names, str) else names))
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

    def newton(tested: list[str]) -> tuple[np.ndarray, float]:
        kept = np.array([name in tested or name not in names for name in at.names])
        step = np.zeros(len(kept))
        step[kept] = np.linalg.solve(at.positive_information[np.ix_(kept, kept)], at.point.gradient[kept])
        return step, step @ at.point.gradient

    rows, nuisance = {}, newton([])[1]
    for name in names:
        (step, statistic), place = newton([name]), at.names.index(name)
        score = at.natural_scores(at.point.gradient)[place]
        rows[name] = {
            "held_at": fit.params[name],
            "score": score,
            "one_step": at.natural(step)[place],
            "statistic": statistic - nuisance,
            "df": 1,
        }
    if len(names) > 1:
        rows["all together"] = {"statistic": newton(names)[1] - nuisance, "df": len(names)}
    return Test("Score test", rows)


def likelihood_ratio_test(first: Estimate, second: Estimate) -> Test:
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
    caution = " A variance is tested at its bound, so the p-value is conservative." * any(
        name.startswith("sd(") for name in added
    )
    return Test("Likelihood-ratio test", {", ".join(added): {"statistic": max(statistic, 0.0), "df": df}}, caution)
