"""Expressions on the rows of the data: their values, and which of their parts matter on which rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxbql.nonmem.expressions import OPERATORS, Call, Expression, Leaf, Variable, from_data, variables


class Values:
    """Evaluates expressions to arrays (rows,), given `inputs(leaf)`. The `forced` parts take the values given."""

    def __init__(
        self, rows: int, inputs: Callable[[Leaf], ArrayLike], forced: dict[Expression, ArrayLike] | None = None
    ) -> None:
        self.rows, self._inputs, self._forced = rows, inputs, forced or {}
        self._known: dict[Variable, ArrayLike] = {}

    def __call__(self, expression: Expression) -> np.ndarray:
        with np.errstate(all="ignore"):
            for variable in variables([expression], self._known):
                self._known[variable] = self._value(variable.value)
            return np.broadcast_to(self._value(expression), self.rows)

    def _value(self, part: Expression) -> ArrayLike:
        if self._forced and part in self._forced:
            return self._forced[part]
        if isinstance(part, Call):
            return OPERATORS[part.operator].evaluate(*map(self._value, part.operands))
        if isinstance(part, Leaf):
            return self._inputs(part)
        return self._known[part] if isinstance(part, Variable) else part


def reach(roots: Iterable[tuple[Expression, np.ndarray]], values: Values) -> dict[Expression, np.ndarray]:
    """For every part of the roots, the rows on which it affects one of them. Each root comes with its own rows.

    A part has no effect where the data choose another branch, or multiply it by zero.
    """
    roots = list(roots)
    reached: dict[Expression, np.ndarray] = defaultdict(lambda: np.zeros(values.rows, bool))

    def where(part: Expression, truth: bool) -> np.ndarray | bool:
        return (values(part) != 0) == truth if from_data(part) else True

    def mark(part: Expression, rows: np.ndarray) -> None:
        reached[part] |= rows
        if not isinstance(part, Call):
            return
        first, *rest = part.operands
        masks = [rows] * len(part.operands)
        if part.operator == "where":
            masks = [rows, rows & where(first, True), rows & where(first, False)]
        elif part.operator in ("*", "and", "or"):
            # Of two zeros, the first stays in effect.
            truth = part.operator != "or"
            masks = [rows if from_data(first) else rows & where(rest[0], truth), rows & where(first, truth)]
        for operand, mask in zip(part.operands, masks, strict=True):
            mark(operand, mask)

    for root, rows in roots:
        mark(root, rows)
    for variable in reversed(variables(root for root, _ in roots)):
        mark(variable.value, reached[variable])
    return reached
