"""The log-likelihood as optimisers see it: on the unconstrained scale z, with each point carrying its nodes."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from jaxbql.fitting.watch import Watch
from jaxbql.modeling.space import Space, with_jacobian
from jaxbql.quadrature import refinement, rules, sites
from jaxbql.quadrature.derivative import Integrals
from jaxbql.quadrature.evaluation import evaluate
from jaxbql.quadrature.placement import EXACTLY, ROUGHLY, explore, follow
from jaxbql.quadrature.sites import Placement
from jaxbql.runtime.staging import put

_LAPLACE_NOISE = 1e-4  # in one subject's value, after a rough search or from a solver
_ROUNDING = 1e-6
_CHEAP_LEVEL = 1  # the finest rule of the ladder on which an optimiser measures curvature


class Integrator(Protocol):
    """A way to get every subject's value and score, (n, 1 + p), at one x (p,)."""

    def advance(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> tuple[Placement, np.ndarray]:
        """The results at x, and the nodes from which to go on."""

    def hold(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> np.ndarray:
        """Results that are smooth enough in x to take differences of."""

    def noise(self, integrals: Integrals, subjects: float) -> float:
        """By how much a change in the total value may disagree with the gradient."""


def _rows(placement: Placement, x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, (len(placement.subjects), len(x)))


class FollowingModes:
    """Laplace's approximation at one mode a subject, each search starting from the last. It gets close quickly."""

    def advance(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> tuple[Placement, np.ndarray]:
        engine, rows = integrals.engine, _rows(placement, x)
        peak = follow(engine, placement.subjects, placement.live, rows, placement.nodes.frame, ROUGHLY)
        failed = np.flatnonzero(np.isnan(peak.log_mass))
        if len(failed) and np.isfinite(x).all():
            fresh = explore(engine, refinement.unplaced(engine, placement.subjects[failed], x), rows[failed], ROUGHLY)
            frame = fresh.first_sites().nodes.frame
            peak = put(
                peak, failed, follow(engine, fresh.subjects, placement.live[failed], rows[failed], frame, ROUGHLY)
            )
        return placement.with_nodes(frame=sites.on_peaks(rows, peak)), np.column_stack([peak.log_mass, peak.score])

    def hold(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> np.ndarray:
        held = evaluate(
            integrals.engine, rules.Laplace(), _rows(placement, x), placement, score=True, tolerance=EXACTLY
        )
        return np.column_stack([held.value, held.score])

    def noise(self, integrals: Integrals, subjects: float) -> float:
        return _LAPLACE_NOISE * subjects


class TrackingMoments:
    """Coarse rules of the ladder, whose nodes are moved when the parameters leave them behind."""

    def advance(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> tuple[Placement, np.ndarray]:
        return refinement.track(integrals.engine, placement, x)

    def hold(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> np.ndarray:
        return refinement.sums_at(integrals.engine, placement, x)[1]

    def noise(self, integrals: Integrals, subjects: float) -> float:
        return refinement.error_tolerance(subjects) / 2


class Anchored(NamedTuple):
    """The function that the fit returns, on nodes that stay anchored."""

    refined: bool  # whether their rules are the ladder's
    anywhere: bool = False  # whether a subject that strays gets fresh nodes, at far greater cost

    def advance(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> tuple[Placement, np.ndarray]:
        if self.anywhere:
            return placement, np.column_stack(replace(integrals, placement=placement).expand(_rows(placement, x), 1))
        return placement, np.column_stack(integrals.on(placement, _rows(placement, x), 1)[0])

    def hold(self, integrals: Integrals, placement: Placement, x: np.ndarray) -> np.ndarray:
        if self.refined:
            cheap = refinement.at_levels(placement, cheap_levels(placement))
            return refinement.sums_at(integrals.engine, cheap, x)[1]
        return np.column_stack(integrals.on(placement, _rows(placement, x), 1, EXACTLY)[0])

    def noise(self, integrals: Integrals, subjects: float) -> float:
        return (_LAPLACE_NOISE if integrals.engine.traits.noisy else _ROUNDING) * subjects


def cheap_levels(placement: Placement) -> np.ndarray:
    return np.minimum(refinement.levels_of(placement), _CHEAP_LEVEL)


class Point(NamedTuple):
    z: np.ndarray
    x: np.ndarray
    jacobian: np.ndarray  # of x by z
    placement: Placement
    value: float  # NaN if any subject's value or score is not finite
    gradient: np.ndarray
    values: np.ndarray  # (subjects,), unweighted
    scores: np.ndarray  # (subjects, len(z)), unweighted


@dataclass(frozen=True)
class Objective:
    integrals: Integrals
    space: Space
    weights: np.ndarray  # one a subject
    integrator: Integrator
    tolerance: float  # on the error in -2LL
    watch: Watch = field(default_factory=Watch)  # sees every point

    @property
    def d(self) -> int:
        return self.integrals.engine.traits.d

    @property
    def costly(self) -> bool:
        """Whether an evaluation takes so long that the information should be measured only to confirm a maximum."""
        return self.integrals.engine.traits.noisy

    @property
    def noise(self) -> float:
        return self.integrator.noise(self.integrals, self.weights.sum())

    def by(self, integrator: Integrator) -> "Objective":
        return replace(self, integrator=integrator)

    def __call__(self, z: np.ndarray, placement: Placement) -> Point:
        """The point at z, starting from these nodes."""
        x, jacobian = kernel_values(self.space, z)
        point = self.point(z, x, jacobian, *self.integrator.advance(self.integrals, placement, x))
        self.watch.saw(z, point.value, exact=not isinstance(self.integrator, FollowingModes))
        return point

    def point(
        self, z: np.ndarray, x: np.ndarray, jacobian: np.ndarray, placement: Placement, results: np.ndarray
    ) -> Point:
        """From each subject's value and score by x, (n, 1 + p)."""
        with np.errstate(all="ignore"):
            values, scores = results[:, 0], results[:, 1:] @ jacobian
            value, gradient = float(self.weights @ values), self.weights @ scores
            finite = np.isfinite(value + (self.weights @ scores**2).sum())
        return Point(z, x, jacobian, placement, value if finite else np.nan, gradient, values, scores)

    def afresh(self, z: np.ndarray, subjects: np.ndarray) -> Point:
        """The point at z for an objective that follows modes, with each search starting from zero."""
        return self(z, refinement.unplaced(self.integrals.engine, subjects, kernel_values(self.space, z)[0]))


def kernel_values(space: Space, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """x at z (..., free), and its derivative."""
    return with_jacobian(lambda z: space.for_kernel(space.constrain(z)), z)


def natural_values(space: Space, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every parameter's value at z (..., free), and its derivative by z."""
    return with_jacobian(space.constrain, z)
