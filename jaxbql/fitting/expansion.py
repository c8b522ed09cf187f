"""The exact likelihood's scores and information at a fit's estimates, from which one-step answers follow."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxbql.fitting import control
from jaxbql.fitting.curvature import Curvature, curvature, score_products
from jaxbql.fitting.objective import Anchored, Objective, natural_values
from jaxbql.fitting.uncertainty import Uncertainty
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.nearby import Nearby
from jaxbql.quadrature.refinement import error_tolerance, slack

if TYPE_CHECKING:
    from jaxbql.fitting.outcome import Fit


class Expansion:
    """On the unconstrained scale, over the estimated parameters that have standard errors, and those in `freed`.

    `method` may differ from the fit's own.
    """

    def __init__(self, fit: "Fit", method: str | None = None, freed: Collection[str] = ()) -> None:
        likelihood = fit.likelihood
        if (method or fit.method) != fit.method or not fit.refined:
            # Scores need far fewer points than the value's last digits.
            tolerance = slack(likelihood.engine.traits.d) * error_tolerance(len(likelihood.scored))
            likelihood = Likelihood.of(likelihood.study, method or fit.method, None, Nearby(fit.x, tolerance=tolerance))
        model = fit.model.fix({name: fit.estimates[name] for name in fit.flags}).free(freed)
        self.space, self.names = model.space, model.space.free
        self.integrates = likelihood.integrates
        weights = np.ones(len(likelihood.scored))
        self.objective = Objective(likelihood.integrals, self.space, weights, Anchored(self.integrates), fit.tolerance)
        self.point = self.objective(model.to_vector(), likelihood.placement)
        self.scores = np.zeros((fit.data.n_subjects, len(self.names)))
        self.scores[likelihood.scored] = self.point.scores
        self._estimated = [list(fit.estimates).index(name) for name in self.names]
        self._covariance = fit.covariances.get("information") if likelihood is fit.likelihood and not freed else None
        self.jacobian = natural_values(self.space, self.point.z)[1][self._estimated]

    @cached_property
    def _curvature(self) -> Curvature:
        return curvature(self.objective, self.point)

    def _checked(self, *, sandwich: bool) -> tuple[np.ndarray, Uncertainty, float]:
        return control.checked_information(self.objective, self.point, self._curvature, self.point.z, sandwich=sandwich)

    @cached_property
    def information(self) -> np.ndarray:
        if self._covariance is not None:  # the fit has measured and checked it
            to_z = np.linalg.inv(self.jacobian)
            return np.linalg.inv(to_z @ self._covariance[np.ix_(self._estimated, self._estimated)] @ to_z.T)
        matrix = self._curvature.total(self.objective.weights)
        # Away from a maximum there are no standard errors by which to judge a finer rule.
        return self._checked(sandwich=False)[0] if self.integrates and _is_positive(matrix) else matrix

    def rest_on(self, other: "Expansion", differing: np.ndarray) -> None:
        """Take the information from `other`, and measure only what the `differing` subjects change, unchecked."""
        own, others = (each._curvature.total(differing[each.objective.integrals.subjects]) for each in (self, other))
        self.information = other.information + own - others

    def checked_se(self, *, sandwich: bool) -> tuple[np.ndarray, float]:
        """Standard errors on the natural scale, and their relative error."""
        _, found, error = self._checked(sandwich=sandwich)
        return np.sqrt(
            np.diag(self.jacobian @ (found.sandwich if sandwich else found.covariance) @ self.jacobian.T)
        ), error

    @cached_property
    def positive_information(self) -> np.ndarray:
        """The information or, so far from the optimum that it is indefinite, the score products."""
        return self.information if _is_positive(self.information) else score_products(self.objective, self.point)

    @cached_property
    def se(self) -> np.ndarray:
        """On the natural scale."""
        return np.sqrt(
            np.diag(self.jacobian @ np.linalg.pinv(self.positive_information, hermitian=True) @ self.jacobian.T)
        )

    def natural(self, step: np.ndarray) -> np.ndarray:
        """The parameters after a step (..., free)."""
        return natural_values(self.space, self.point.z + step)[0][..., self._estimated]

    def natural_scores(self, scores: np.ndarray) -> np.ndarray:
        """Scores (..., free) by z, as scores by the natural parameters."""
        return scores @ np.linalg.inv(self.jacobian)


def _is_positive(matrix: np.ndarray) -> bool:
    return bool(np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix).min(initial=1) > 0)
