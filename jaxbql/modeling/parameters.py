"""Declarations of population parameters and random effects."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxbql.errors import ModelError

Numbers: TypeAlias = Any  # a number, or a list or array of them


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """As in w[0,1], with the last index running fastest. A scalar keeps its name."""
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)] if shape else [name]


@dataclass(frozen=True, init=False)
class Real:
    """A population parameter that starts at `init` and stays between its bounds, or stays at `init` if `fixed`.

    Given an array, it is an array of parameters. Each bound is then one number, or an array too.
    """

    init: Any  # this and the bounds are floats, or arrays of one shape
    lower: Any
    upper: Any
    fixed: bool

    def __init__(
        self, init: Numbers, lower: Numbers | None = None, upper: Numbers | None = None, *, fixed: bool = False
    ) -> None:
        given = init, -math.inf if lower is None else lower, math.inf if upper is None else upper
        try:
            if init is None or not np.size(init):
                raise ValueError("there is no value")
            arrays = [np.broadcast_to(np.array(each, float), np.shape(init)) for each in given]
        except (TypeError, ValueError) as error:
            raise ModelError(f"A parameter's value and bounds must be numbers, or arrays alike: {error}") from None
        init, lower, upper = (array if array.ndim else float(array) for array in arrays)
        vars(self).update(init=init, lower=lower, upper=upper, fixed=bool(fixed))

    def entries(self, name: str) -> dict[str, "Real"]:
        """One scalar parameter for each entry, by the name that tables give it."""
        each = zip(*map(np.ravel, (self.init, self.lower, self.upper)), strict=True)
        scalars = (Real(*numbers, fixed=self.fixed) for numbers in each)
        return dict(zip(entry_names(name, np.shape(self.init)), scalars, strict=True))

    def check(self, name: str) -> None:
        if np.ndim(self.init):
            raise ModelError(f"{name} is given an array, but is a single number. Only theta can hold arrays.")
        inside = self.lower <= self.init <= self.upper if self.fixed else self.lower < self.init < self.upper
        if not (inside and math.isfinite(self.init)):
            raise ModelError(
                f"{name} starts at {self.init:g}, which is not between its bounds {self.lower:g} and {self.upper:g}. "
                "Start it inside them, or fix it to hold it on one."
            )


class Positive(Real):
    """A population parameter above zero, estimated on the log scale."""

    def __init__(self, init: Numbers, upper: Numbers | None = None, *, fixed: bool = False) -> None:
        super().__init__(init, 0.0, upper, fixed=fixed)


class Diagonal:
    """Independent normal random effects, by name and starting `sd` or `var`.

    With `per`, they are drawn afresh for each value that this column takes within a subject.
    """

    def __init__(
        self,
        *,
        sd: Mapping[str, float] | None = None,
        var: Mapping[str, float] | None = None,
        per: str | None = None,
        fixed: bool = False,
    ) -> None:
        given, kind = sd if var is None else var, type(self).__name__
        if (sd is None) == (var is None) or not isinstance(given, Mapping) or not given:
            raise ModelError(f"{kind} needs either sd= or var=, as in {kind}(sd=dict(cl=0.3, v=0.3)).")
        if not isinstance(fixed, bool):
            raise ModelError(f'{kind} takes fixed=True or False. To hold only some, use model.fix({{"sd(cl)": 0.3}}).')
        self.names, self.per = tuple(given), per
        self.parameters: dict[str, Real] = {}
        for name, value in given.items():
            Positive(value, fixed=fixed).check(f"{'sd' if var is None else 'var'}({name})")
            self.parameters[f"sd({name})"] = Positive(value if var is None else math.sqrt(value), fixed=fixed)

    def pairs(self) -> dict[tuple[int, int], str]:
        """The name of the correlation at each (row, column) below the diagonal."""
        return {}


class Block(Diagonal):
    """Correlated normal random effects. `corr` starts every pair at one number, or is their correlation matrix."""

    def __init__(
        self,
        *,
        sd: Mapping[str, float] | None = None,
        var: Mapping[str, float] | None = None,
        corr: ArrayLike = 0.0,
        per: str | None = None,
        fixed: bool = False,
    ) -> None:
        super().__init__(sd=sd, var=var, per=per, fixed=fixed)
        size, matrix = len(self.names), np.asarray(corr, float)
        if matrix.ndim == 0:
            matrix = np.where(np.eye(size), 1.0, matrix)
        if matrix.shape != (size, size) or not (np.allclose(matrix, matrix.T) and np.allclose(np.diag(matrix), 1)):
            raise ModelError(
                f"corr= for {', '.join(self.names)} must be one number, or a symmetric {size} x {size} matrix with "
                "ones on its diagonal."
            )
        self.parameters |= {name: Real(matrix[at], -1, 1, fixed=fixed) for at, name in self.pairs().items()}

    def pairs(self) -> dict[tuple[int, int], str]:
        names = self.names
        return {(i, j): f"corr({names[j]},{names[i]})" for j in range(len(names)) for i in range(j + 1, len(names))}
