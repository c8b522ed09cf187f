"""Tests of shifts in the means of the random effects, from a fit's posteriors alone.

The score and information for any such shift follow from each subject's posterior mean and covariance. Each test is
Neyman's C(alpha): what the typical values could do in the shift's place is projected out first.
"""

import numpy as np

from jaxbql.fitting.outcome import Fit
from jaxbql.quadrature import refinement
from jaxbql.quadrature.polish import exact_at
from jaxbql.quadrature.posterior import shift_scores

_LEAST_INFORMATION = 0.01  # on a direction, as a share of what its effects have each alone


class Shifts:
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
        self._root = root + np.diag(np.diag(root) == 0)
        self._to_u = np.linalg.inv(self._root)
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

    def test(self, directions: np.ndarray, rescaled: np.ndarray) -> dict[str, float]:
        """`rescaled` (d,) marks the draws of the effect whose SD a refit would estimate again."""
        basis = self._efficient(self._orthonormal(directions))
        basis = basis @ self._whitening(basis)
        scores = np.einsum("nd,ndk->k", self._score, basis)
        row = dict.fromkeys(("one_step", "df", "statistic", "predicted_fall"), np.nan) | {"df": len(scores)}
        if len(scores):
            row |= {"statistic": scores @ scores, "predicted_fall": self._fall(basis, rescaled)}
        if len(scores) == directions.shape[2] == 1:
            own = self._efficient(self._to_u @ directions)
            row["one_step"] = (self._score * own[..., 0]).sum() / self._between(own, own).item()
        return row

    def _fall(self, basis: np.ndarray, rescaled: np.ndarray) -> float:
        """In -2LL, if each subject's likelihood were normal in its effects, with the posterior's moments.

        A score statistic levels off near the number of subjects, because it holds the effect's SD at a value that
        includes what the covariate explains. This lets that SD shrink, and so ranks strong covariates as refits do.
        """
        from scipy import optimize

        unit = np.eye(len(rescaled))
        moments = np.concatenate([self._information, self._score[..., None]], axis=2)
        precision, pull = np.split(np.linalg.solve(unit - self._information, moments), [-1], axis=2)

        def minus2ll(factor: float, directions: np.ndarray) -> float:
            root = self._to_u @ (np.where(rescaled, factor, 1)[:, None] * self._root)
            widened = unit + precision @ root @ root.T
            solved = np.linalg.solve(widened, np.concatenate([pull, precision @ directions], axis=2))
            products = np.einsum("ndk,ndm->km", directions, solved)
            gain = products[:, 0] @ np.linalg.lstsq(products[:, 1:], products[:, 0])[0]
            return np.linalg.slogdet(widened)[1].sum() - ((pull[..., 0] @ root) * (solved[..., 0] @ root)).sum() - gain

        both = np.concatenate([self._nuisance, basis], axis=2)
        best = optimize.minimize_scalar(minus2ll, bounds=(0, 1), args=(both,), options=dict(xatol=1e-3)).fun
        return minus2ll(1, self._nuisance) - min(best, minus2ll(1, both))
