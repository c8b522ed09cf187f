"""What NONMEM leaves to its own machinery: keeping values finite where they are not wanted, and choosing a solver."""

import numpy as np

from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import Call, Expression, Leaf, Variable, call, constant, keys, rewritten
from jaxbql.nonmem.kinetics import Roots
from jaxbql.nonmem.on_rows import Values

_TINY = 1e-60  # its fourth power is still a number
_NUDGE = 1e-6
# The fastest rate times the mean time between records, from which the implicit method takes less work. The explicit
# one solves a depot exactly, which keeps it ahead for longer.
_STIFF, _STIFF_WITH_DEPOT = 30, 150
_SAMPLED_ROWS = 200


def guarded(roots: Roots, extremes: list[Values]) -> Roots:
    """With a floor under each logarithm, root, power and divisor that reaches zero in one of the `extremes`.

    JAX evaluates both branches of an IF, and every record's law on every record; a NaN there would spoil the gradient.
    Plain statements before the kinetics are left alone, since a zero there is a fault that should show.
    """

    def guard(part: Expression, owner: Variable | None) -> Expression:
        if not isinstance(part, Call) or (owner and owner.block in ("PK", "PRED") and not owner.conditional):
            return part
        first, last = part.operands[0], part.operands[-1]
        if part.operator == "/" and any((values(last) == 0).any() for values in extremes):
            return call("/", first, call("where", call("==", last, 0.0), _TINY, last))
        fractional = part.operator == "**" and not (constant(last) or 0.5).is_integer()
        if (fractional or part.operator in ("LOG", "LOG10", "SQRT")) and any((v(first) <= 0).any() for v in extremes):
            return call(part.operator, call("MAX", first, _TINY), *part.operands[1:])
        return part

    # A likelihood's own logarithm stays as it is: a record with no probability must not pass.
    inner = {key: root.operands[0] for key, root in roots.items() if key[0] == "log_prob" and isinstance(root, Call)}
    inner = {key: operand for key, operand in inner.items() if getattr(roots[key], "operator", None) == "LOG"}
    return {key: call("LOG", root) if key in inner else root for key, root in rewritten(roots | inner, guard).items()}


def is_stiff(roots: Roots, table: EventTable, typical: Values) -> bool:
    """From the rates' Jacobian at the initial amounts. A depot does not count: the explicit solver lets it run dry."""
    changes = {number: root for (role, number), root in roots.items() if role == "change"}
    rows = np.flatnonzero(table.advancing)
    if not changes or not len(rows):
        return False
    reads = {number: set(keys("state", change)) for number, change in changes.items()}
    depots: set[int] = set()
    for _ in changes:
        depots |= {k for k in reads if reads[k] <= depots | {k} and any(k in reads[j] for j in reads if j != k)}
    others, rows = [k for k in changes if k not in depots], rows[:: max(len(rows) // _SAMPLED_ROWS, 1)]

    def rates(nudged: int | None) -> np.ndarray:
        amounts = {Leaf("state", k): typical(roots["init", k]) + _NUDGE * (1 + (k == nudged)) for k in changes}
        values = Values(table.size, lambda leaf: amounts[leaf] if leaf in amounts else typical(leaf))
        return np.array([values(changes[k])[rows] for k in others])

    with np.errstate(all="ignore"):
        jacobian = np.array([rates(k) - rates(None) for k in others]).T / _NUDGE
    if not others or not np.isfinite(jacobian).all():
        return False
    gaps = np.diff(table.get("TIME"), prepend=0)[rows].clip(min=0)
    return bool((abs(np.linalg.eigvals(jacobian)).max(1) * gaps).mean() > (_STIFF_WITH_DEPOT if depots else _STIFF))
