"""Score tests of candidate covariates against every random effect, from the fit's posteriors alone.

A covariate effect shifts the mean of a random effect. The score and information for any such shift follow from each
subject's posterior mean and covariance, so no model is written or fitted. Each test is Neyman's C(alpha): what the
typical values could do in the covariate's place is projected out first.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.diagnostics.candidates import Candidate, named_candidates, usual_candidates
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.effects import Effects
from jaxbql.outlook.conditioning import Posterior
from jaxbql.quadrature import refinement
from jaxbql.quadrature.polish import exact_at
from jaxbql.quadrature.posterior import shift_scores
from jaxbql.report import subject_plots
from jaxbql.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_INFORMATION = 0.01  # on a direction, as a share of what its effects have each alone
_PLOTTED_COVARIATES, _PLOTTED_DRAWS, _NODES_FOR_DRAWS = 4, 400, 2**9


class _Shifts:
    """Tests of directions (scored subjects, d, m), in which parameters would move the means of the effects."""

    def __init__(self, fit: Fit, intercepts: np.ndarray) -> None:
        engine, scored, x = fit.likelihood.engine, fit.likelihood.scored, fit.x
        tolerance = refinement.slack(engine.traits.d) * refinement.error_tolerance(len(scored))
        refined = exact_at(engine, refinement.place_afresh(engine, scored, x), x, tolerance)[0]
        nodes = refinement.at_levels(refined.nodes, refined.check.level + 1)
        sites, totals = refinement.sums_at(engine, nodes, x)
        share = np.exp(sites.log_mass - totals[nodes.owner, 0])
        self._score, self._information = shift_scores(engine.traits, sites.moments, share, nodes.owner)
        root = engine.traits.root_at(x[:, None])[..., 0]
        self._to_u = np.linalg.inv(root + np.diag(np.diag(root) == 0))
        self._unit = np.sqrt(np.abs(np.diagonal(self._information, 0, 1, 2)).mean(0))[:, None]

        estimated = [k for k, name in enumerate(fit.model.theta) if name in fit.model.space.free]
        typical = np.nan_to_num(sites.moments.typical[nodes.first][..., estimated])
        directions = self._orthonormal(np.concatenate([typical, intercepts], axis=2))
        self._nuisance = directions @ self._whitening(directions)

    def _orthonormal(self, directions: np.ndarray) -> np.ndarray:
        """A basis of them on the scale of u, where an effect that has its usual information counts as one."""
        directions = self._to_u @ directions
        scaled = (self._unit * directions).reshape(-1, directions.shape[2])
        sizes = np.linalg.norm(scaled, axis=0)
        _, spreads, axes = np.linalg.svd(scaled[:, sizes > 0] / sizes[sizes > 0], full_matrices=False)
        kept = spreads > 1e-8
        return directions[..., sizes > 0] / sizes[sizes > 0] @ (axes[kept].T / spreads[kept])

    def _between(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.einsum("ndk,ndm->km", one, self._information @ other)

    def _whitening(self, directions: np.ndarray) -> np.ndarray:
        """The combinations of them that have unit information, without those that have next to none."""
        values, vectors = np.linalg.eigh(self._between(directions, directions))
        return vectors[:, values > _LEAST_INFORMATION] / np.sqrt(values[values > _LEAST_INFORMATION])

    def _efficient(self, directions: np.ndarray) -> np.ndarray:
        return directions - self._nuisance @ self._between(self._nuisance, directions)

    def test(self, directions: np.ndarray) -> dict[str, float]:
        basis = self._efficient(self._orthonormal(directions))
        scores = np.einsum("nd,ndk->k", self._score, basis @ self._whitening(basis))
        row = {"df": len(scores), "statistic": scores @ scores if len(scores) else np.nan, "one_step": np.nan}
        if len(scores) == directions.shape[2] == 1:
            own = self._efficient(self._to_u @ directions)
            row["one_step"] = (self._score * own[..., 0]).sum() / self._between(own, own).item()
        return row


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
        shifts = _Shifts(fit, np.concatenate([self._directions(name, None) for name in self._names], axis=2))
        rows = [
            {"covariate": each.name, "effect": name, "form": each.form} | shifts.test(self._directions(name, each))
            for each in candidates
            for name in self._names
        ]
        table = pd.DataFrame(rows)
        table["p_value"] = special.chdtrc(table["df"], table["statistic"])
        table = table.sort_values(["p_value", "statistic"], ascending=[True, False], ignore_index=True)
        holm = table["p_value"] * (table["p_value"].count() - table.index)
        table["p_adjusted"] = holm.cummax().clip(upper=1)
        super().__init__("Covariate screen", table, _judge(table), self._draw_all)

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
        count = -(-_PLOTTED_DRAWS // len(scored))
        u = Posterior(fit, None).draws(count, np.random.default_rng(self._seed), _NODES_FOR_DRAWS)
        etas, p_values = (
            self._effects.root(fit.x) @ u[scored],
            self._table.set_index(["covariate", "effect"])["p_value"],
        )
        shown, pairs = self._table["covariate"].unique()[:_PLOTTED_COVARIATES], []
        for name, each in ((name, self._candidates[label]) for name in self._names for label in shown):
            subject, draw, values = self._values(name, each)
            known = ~np.isnan(values)
            along = values[known].repeat(count)
            covariate = pd.Categorical.from_codes(along.astype(int), each.levels) if each.levels else along
            rows = pd.DataFrame({"covariate": covariate, "draw": etas[subject[known], draw[known]].ravel()})
            pairs.append((each.name, f"eta({name})", p_values[each.name, name], rows))
        subject_plots.against_covariates(figure, pairs, len(shown) if len(shown) > 1 else 3)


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
