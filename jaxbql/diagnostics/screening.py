"""`screen_covariates`: score tests of candidate covariates against every random effect."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.diagnostics.candidates import Candidate, named_candidates, usual_candidates
from jaxbql.diagnostics.shifts import Shifts
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.effects import Effects
from jaxbql.outlook.conditioning import Posterior
from jaxbql.report import subject_plots
from jaxbql.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTTED_COVARIATES, _PLOTTED_DRAWS = 4, 400


class CovariateScreen(Result):
    """`.table()` has a row for each covariate and random effect, the strongest first."""

    def __init__(self, fit: Fit, candidates: list[Candidate], seed: int) -> None:
        from scipy import special

        self._fit, self._seed, self._effects = fit, seed, Effects(fit.likelihood.study)
        self._candidates = {each.name: each for each in candidates}
        varies = np.linalg.norm(self._effects.root(fit.x), axis=1) > 0
        self._names = list(dict.fromkeys(np.array(self._effects.names)[varies].tolist()))
        if not self._names:
            raise ModelError(f"{fit.model.name}() has no random effect to screen covariates against. Use score_test.")
        shifts = Shifts(fit, np.concatenate([self._directions(name, None) for name in self._names], axis=2))
        rows = [
            {"covariate": each.name, "effect": name, "form": each.form}
            | shifts.test(self._directions(name, each), self._rescaled(name))
            for each in candidates
            for name in self._names
        ]
        table = pd.DataFrame(rows)
        table["p_value"] = special.chdtrc(table["df"], table["statistic"])
        ordered = table["p_value"].sort_values()
        table["p_adjusted"] = (ordered * (ordered.count() - np.arange(len(ordered)))).cummax().clip(upper=1)  # Holm's
        table["rank"] = special.chdtrc(table["df"], table["predicted_fall"].clip(lower=0))
        table = table.sort_values(["rank", "predicted_fall"], ascending=[True, False], ignore_index=True)
        table = table.drop(columns="rank")
        super().__init__("Covariate screen", table, _judge(table), self._draw_all)

    def _rescaled(self, name: str) -> np.ndarray:
        own = np.array(self._effects.entries)[np.array(self._effects.names) == name]
        return np.isin(np.arange(len(self._effects.names)), own) & (f"sd({name})" in self._fit.model.space.free)

    def _values(self, name: str, candidate: Candidate | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each draw of this effect: its subject's place among the scored, its own in `Effects`, and its covariate."""
        study, effects = self._fit.likelihood.study, self._effects
        first = effects.first_rows[self._fit.likelihood.scored]
        subject, draw = np.nonzero((first >= 0) & (np.array(effects.names) == name))
        if candidate is None:
            return subject, draw, np.ones(len(draw))
        per = next(block.per for block in study.model.effects if name in block.names)
        group = study.data.rows.subject * len(effects.names) + (study.occasion[per] if per else 0)
        return subject, draw, candidate.first_in(group)[first[subject, draw]]

    def _directions(self, name: str, candidate: Candidate | None) -> np.ndarray:
        """Without a candidate, that of the effect's intercept."""
        subject, draw, values = self._values(name, candidate)
        regressors = candidate.regressors(values) if candidate else values[:, None]
        likelihood = self._fit.likelihood
        directions = np.zeros((len(likelihood.scored), likelihood.engine.traits.d, regressors.shape[1]))
        directions[subject, np.array(self._effects.entries)[draw]] = regressors
        return directions

    def _draw_all(self, figure: "Figure") -> None:
        fit, scored = self._fit, self._fit.likelihood.scored
        u = Posterior(fit, None, fit.method).draws(
            -(-_PLOTTED_DRAWS // len(scored)), np.random.default_rng(self._seed), rough=True
        )
        etas, p_values = (
            self._effects.root(fit.x) @ u[scored],
            self._table.set_index(["covariate", "effect"])["p_value"],
        )
        shown, pairs = self._table["covariate"].unique()[:_PLOTTED_COVARIATES], []
        for name, each in ((name, self._candidates[label]) for name in self._names for label in shown):
            subject, draw, values = self._values(name, each)
            known = ~np.isnan(values)
            along = values[known].repeat(u.shape[2])
            covariate = pd.Categorical.from_codes(along.astype(int), each.levels) if each.levels else along
            rows = pd.DataFrame({"covariate": covariate, "draw": etas[subject[known], draw[known]].ravel()})
            pairs.append((each.name, f"eta({name})", p_values[each.name, name], rows))
        subject_plots.against_covariates(figure, pairs, 3 if len(shown) == 3 else 4)


def _judge(table: pd.DataFrame) -> str:
    found, tests = table[table["p_adjusted"] < 0.05], table["p_value"].count()
    pairs = [f"{row.covariate} on {row.effect}" for row in found.head(6).itertuples()]
    words = f"Allowing for {tests} tests, no covariate stands out at the 5% level."
    if pairs:
        words = (
            f"Allowing for {tests} tests, the data ask for {', '.join(pairs)}{' and more' if len(found) > 6 else ''}. "
            "Add the first, refit and screen again, since one effect can show in several tests."
        )
    if tests < len(table):
        words += " A pair without a test is in the model already, or the data say nothing of it."
    return words


def screen_covariates(
    fit: Fit, covariates: str | Iterable[str] | Mapping[str, str] | None = None, seed: int = 0
) -> CovariateScreen:
    """Test each covariate as a shift in the mean of each random effect, without refitting.

    `covariates` names columns, or maps them to "power", "linear" or "categories". By default they are the columns that
    have no role and hold still within a subject or occasion. `seed` is that of the conditional draws in the plot.
    """
    fit.require_converged("screen_covariates")
    candidates = (
        usual_candidates(fit.likelihood.study) if covariates is None else named_candidates(fit.data, covariates)
    )
    if not candidates:
        raise ModelError(f"{fit.data.source} has no spare column that describes its subjects. Name one in covariates=.")
    return CovariateScreen(fit, candidates, seed)
