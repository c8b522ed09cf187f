"""How standardised residuals are correlated, given the random effects. The formulas work in NumPy and in JAX."""

import numbers
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbql.errors import ModelError
from jaxbql.runtime.staging import AnyArray, namespace

_NO_PHI = 1e-150  # below this, a derivative by phi can overflow


def decayed(phi: AnyArray, distance: AnyArray) -> AnyArray:
    """phi ** distance, with a finite derivative at phi = 0 and at an infinite distance."""
    xp = namespace(phi + distance)
    usual = (phi > _NO_PHI) & xp.isfinite(distance)
    power = xp.exp(xp.log(xp.where(phi > _NO_PHI, phi, 1.0)) * xp.where(usual, distance, 0.0))
    return xp.where(usual, power, xp.where(distance == 1, phi, 1.0 * (distance == 0)))


@dataclass(frozen=True)
class Decay:
    """The pattern of `Serial`. Its values are phi, power and share, and a record's place is its time or `by`."""

    by: str | None
    markov: bool  # whether power and share are 1, so that a residual depends on the earlier ones through the last alone

    def in_range(self, values: AnyArray) -> AnyArray:
        phi, power, share = values
        return (phi >= 0) & (phi < 1) & (power > 0) & (power <= 2) & (share >= 0) & (share <= 1)

    def between(self, values: AnyArray, one: AnyArray, other: AnyArray) -> AnyArray:
        """The correlation of two different records at these places."""
        (phi, power, share), xp = values, namespace(values)
        return share * decayed(phi, xp.where(one == other, 0.0, xp.where(one == other, 1.0, abs(one - other)) ** power))

    def fault(self, values: np.ndarray) -> str | None:
        if self.in_range(values):
            return None
        return (
            "Serial has phi = {:g}, power = {:g} and share = {:g}, but needs 0 <= phi < 1, 0 < power <= 2 and "
            "0 <= share <= 1. Declare such a parameter with its bounds, as in Real(0.5, lower=0, upper=1)."
        ).format(*values)


@dataclass(frozen=True)
class AtOneTime:
    """The pattern of `Joint`. Its values are a matrix, row by row, and a record's place is its endpoint's in that."""

    size: int
    markov = False

    def _matrix(self, values: AnyArray) -> AnyArray:
        lower = namespace(values).tril(values.reshape(self.size, self.size), -1)
        return lower + lower.T + np.eye(self.size)

    def in_range(self, values: AnyArray) -> AnyArray:
        """Whether the matrix is positive definite, as it is if every pivot is positive."""
        rest, positive = self._matrix(values), True
        for _ in range(self.size):
            positive &= rest[0, 0] > 0
            rest = rest[1:, 1:] - rest[1:, :1] * rest[0, 1:] / namespace(rest).where(positive, rest[0, 0], 1.0)
        return positive

    def between(self, values: AnyArray, one: AnyArray, other: AnyArray) -> AnyArray:
        return self._matrix(values)[one.astype(int), other.astype(int)]

    def fault(self, values: np.ndarray) -> str | None:
        if not (np.abs(values) <= 1 + 1e-9).all():
            return (
                f"Joint has a correlation of {values[np.abs(values).argmax()]:g}, which is not between -1 and 1. "
                "Declare it with its bounds, as in Real(0, lower=-1, upper=1)."
            )
        if not np.allclose(self._matrix(values).ravel(), values):
            return "the matrix of Joint is no correlation matrix. Make it symmetric, with ones on its diagonal."
        if not self.in_range(values):
            return "the correlation matrix of Joint is not positive definite. Start the correlations nearer 0."
        return None


Pattern = Decay | AtOneTime


class Correlation(NamedTuple):
    """What a law carries. The laws that share one array of `values` are correlated with each other."""

    pattern: Pattern
    values: Array
    place: int = 0  # of this law among those


@dataclass(frozen=True, eq=False)
class Serial:
    """Two records of one endpoint, with no reset between them, have the correlation share * phi ** distance ** power.

    The distance is in time, or in the column named `by`. A `share` below 1 leaves an independent part.
    """

    phi: ArrayLike
    power: ArrayLike = 1
    share: ArrayLike = 1
    by: str | None = None

    def correlation(self) -> Correlation:
        if not isinstance(self.by, str | None):
            raise ModelError('Serial takes the name of a column for by=, as in by="VISIT".')
        values = [jnp.asarray(value, float) for value in (self.phi, self.power, self.share)]
        if any(value.ndim for value in values):
            raise ModelError(
                "Serial needs one phi, power and share for a subject, not one a record. Give each endpoint a law of "
                "its own, and take a column that varies through bql.baseline."
            )
        markov = all(isinstance(value, numbers.Real) and value == 1 for value in (self.power, self.share))
        return Correlation(Decay(self.by and self.by.upper(), markov), jnp.stack(values))


def between_endpoints(corr: ArrayLike, size: int) -> Correlation:
    matrix = jnp.asarray(corr, float)
    if matrix.shape not in ((), (size, size)):
        raise ModelError(f"corr= of Joint has shape {matrix.shape}. Give one number, or a {size} x {size} matrix.")
    matrix = matrix if matrix.ndim else jnp.where(np.eye(size), 1.0, matrix)
    return Correlation(AtOneTime(size), matrix.ravel())
