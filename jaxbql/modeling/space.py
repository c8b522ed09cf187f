"""The three forms of a model's parameters, and the maps between them.

`z` is the unconstrained vector of free parameters that optimisers move. Natural values are what tables print. `x` is
what kernels read: theta, then each block's Cholesky factor, so that eta = L u with u standard normal. The maps work
on NumPy arrays (complex ones too) and on JAX tracers, with any leading axes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxbql.modeling.parameters import Diagonal, Real
from jaxbql.runtime.staging import AnyArray


def _namespace(array: AnyArray) -> ModuleType:
    return jnp if isinstance(array, jax.Array) else np


class Space:
    def __init__(self, parameters: Mapping[str, Real], theta: Sequence[str], effects: Sequence[Diagonal]) -> None:
        self.parameters, self.theta, self.effects = parameters, theta, effects
        self.free = [name for name, parameter in parameters.items() if not parameter.fixed]
        bounds = np.array([[parameters[name].lower, parameters[name].upper] for name in self.free]).reshape(-1, 2)
        self.sides = np.isfinite(bounds).sum(1)  # how many bounds each free parameter has
        finite, (lower, upper) = np.isfinite(bounds[:, 0]), np.nan_to_num(bounds, posinf=0, neginf=0).T
        # The bound from which each is measured, in which direction, and how far the other bound lies.
        self._origin, self._way = np.where(finite, lower, upper), np.where(finite, 1.0, -1.0)
        self._width = (upper - lower) * (self.sides == 2)
        fixed = np.array([parameter.fixed for parameter in parameters.values()], bool)
        self._free_places, self._places = np.flatnonzero(~fixed), np.argsort(np.argsort(fixed, kind="stable"))
        self._held = np.array([parameter.init for parameter in parameters.values() if parameter.fixed])
        self.typical = self._free_places < len(theta)  # which free parameters are entries of theta

    def constrain(self, z: AnyArray) -> AnyArray:
        """Natural values, in declaration order on the last axis."""
        xp = _namespace(z)
        z = xp.asarray(z)
        grown = xp.exp(xp.where(self.sides > 0, z, 0.0))
        between = self._width / (1 + 1 / grown) if self._width.any() else 0.0
        free = self._origin + xp.where(self.sides == 0, z, xp.where(self.sides == 1, self._way * grown, between))
        held = xp.broadcast_to(self._held, z.shape[:-1] + self._held.shape)
        natural = xp.concatenate([free, held], axis=-1)[..., self._places]
        # So far a free correlation holds its partial correlation, any set of which is positive definite.
        values = self._of_effects(natural)
        for block in self.effects:
            _cholesky(block, values, xp, partial=self.free)
        return self._after_theta(natural, list(values.values()))

    def unconstrain(self, natural: AnyArray) -> AnyArray:
        xp, values = _namespace(natural), self._of_effects(natural)
        for block in self.effects:
            root = _cholesky(block, values, xp)
            for (i, j), name in block.pairs().items():
                values[name] = root[i][j] / xp.sqrt(1 - sum(entry**2 for entry in root[i][:j]))
        free = self._after_theta(natural, list(values.values()))[..., self._free_places]
        reach = xp.where(self.sides > 0, self._way * (free - self._origin), 1.0)
        return xp.where(self.sides == 0, free, xp.log(reach / xp.where(self.sides == 2, self._width - reach, 1.0)))

    def for_kernel(self, natural: AnyArray) -> AnyArray:
        """x, with one entry a parameter on its last axis."""
        values, entries = self._of_effects(natural), []
        for block in self.effects:
            root = _cholesky(block, values, _namespace(natural))
            entries += [values[f"sd({block.names[i]})"] * root[i][j] for i, j in _entries(block)]
        return self._after_theta(natural, entries)

    def _of_effects(self, natural: AnyArray) -> dict[str, AnyArray]:
        names = (name for block in self.effects for name in block.parameters)
        return {name: natural[..., place] for place, name in enumerate(names, len(self.theta))}

    def _after_theta(self, natural: AnyArray, entries: list[AnyArray]) -> AnyArray:
        """`natural` with these entries in place of the random effects' parameters."""
        pieces = [natural[..., : len(self.theta)], *(entry[..., None] for entry in entries)]
        return _namespace(natural).concatenate(pieces, axis=-1)

    def etas(
        self, factors: Sequence[AnyArray], u: Sequence[AnyArray], occasions: Sequence[int]
    ) -> dict[str, list[AnyArray]]:
        """Each random effect's value on each of its block's occasions. `factors` is the part of x after theta."""
        entries, draws = iter(factors), iter(u)
        result: dict[str, list[AnyArray]] = {name: [] for block in self.effects for name in block.names}
        for block, count in zip(self.effects, occasions, strict=True):
            root = {at: next(entries) for at in _entries(block)}
            for _ in range(count):
                draw = [next(draws) for _ in block.names]
                for i, name in enumerate(block.names):
                    first, *rest = (entry * draw[j] for (row, j), entry in root.items() if row == i)
                    result[name].append(sum(rest, first))
        return result

    def root_places(self, occasions: Sequence[int]) -> np.ndarray:
        """(d, d): where in x each entry of L lies, or -1 for a zero. Without effects there is one, of no variance."""
        d = sum(count * len(block.names) for block, count in zip(self.effects, occasions, strict=True))
        places, entry, corner = np.full((max(d, 1),) * 2, -1), len(self.theta), 0
        for block, count in zip(self.effects, occasions, strict=True):
            rows, columns = np.array(list(_entries(block))).T
            for _ in range(count):
                places[corner + rows, corner + columns] = entry + np.arange(len(rows))
                corner += len(block.names)
            entry += len(rows)
        return places


def _entries(block: Diagonal) -> Iterator[tuple[int, int]]:
    yield from ((i, i) for i in range(len(block.names)))
    yield from block.pairs()


def _cholesky(
    block: Diagonal, values: dict[str, AnyArray], xp: ModuleType, partial: Sequence[str] = ()
) -> list[list[AnyArray]]:
    """Rows of the correlation matrix's factor. Entries of `values` named in `partial` become plain correlations."""
    pairs = block.pairs()
    root: list[list[AnyArray]] = []
    for i in range(len(block.names)):
        row: list[AnyArray] = [] if pairs else [0.0] * i
        left: AnyArray = 1.0
        for j in range(len(row), i):
            name, explained = pairs[i, j], sum(a * b for a, b in zip(row, root[j], strict=False))
            if name in partial:
                row.append(values[name] * xp.sqrt(left))
                values[name] = explained + row[j] * root[j][j]
            else:
                row.append((values[name] - explained) / root[j][j])
            left = left - row[j] ** 2
        root.append([*row, xp.sqrt(xp.where(xp.real(left) < 0, np.nan, left)) if i and pairs else 1.0])
    return root


def with_jacobian(function: Callable[[np.ndarray], np.ndarray], at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values (..., m) and derivatives (..., m, n) of an analytic NumPy map at (..., n), exact by the complex step."""
    n = at.shape[-1]
    with np.errstate(all="ignore"):
        result = function(at[..., None, :] + 1e-100j * np.eye(n + 1, n))
    result = np.broadcast_to(result, (*at.shape[:-1], n + 1, result.shape[-1]))
    return result[..., n, :].real, result[..., :n, :].imag.swapaxes(-1, -2) * 1e100
