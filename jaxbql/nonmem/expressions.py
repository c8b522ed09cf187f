"""What a stream's code computes, as trees that can be evaluated on the data, rewritten and printed as Python."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from scipy import special

Key = TypeVar("Key")
Kind = Literal["column", "baseline", "theta", "eta", "eps", "sd", "corr", "amount", "state", "t", "carried", "refused"]

_MOST_NODES, _DEEPEST = 3000, 150  # in one expression; Python parses no deeper one
_ORDER = itertools.count()


class Leaf(NamedTuple):
    """An input. "amount" is a compartment's at a record and "state" inside $DES; "sd" and "corr" are those of EPS.

    "refused" holds a message, which is raised only if the likelihood turns out to depend on it.
    """

    kind: Kind
    key: Any = None


@dataclass(frozen=True)
class Call:
    """Made by `call`."""

    operator: str
    operands: tuple["Expression", ...]
    leaves: frozenset[Leaf] = field(compare=False)
    number: float | None = field(compare=False)  # its value, if it is a constant
    size: int = field(compare=False)
    depth: int = field(compare=False)


@dataclass(eq=False)
class Variable:
    """One assignment. A variable that is assigned twice is two of these."""

    name: str
    value: "Expression" = field(repr=False)
    block: str  # PK, DES, ERROR or PRED
    line: int
    comment: str = ""
    heading: tuple[str, ...] = ()  # the comment lines above it
    conditional: bool = False  # it stood in an IF
    order: int = field(default_factory=lambda: next(_ORDER))

    def __post_init__(self) -> None:
        self.leaves: frozenset[Leaf] = leaves(self.value)
        self.number: float | None = constant(self.value)
        self._variants: dict[Expression, Variable] = {self.value: self}

    def with_value(self, value: "Expression") -> "Variable":
        """One object for each value, so that endpoints share what they compute alike."""
        if value not in self._variants:
            self._variants[value] = replace(self, value=value)
        return self._variants[value]


Expression: TypeAlias = float | bool | Leaf | Call | Variable


class Operator(NamedTuple):
    evaluate: Callable[..., Any]
    python: str  # a function, or the sign between two operands
    binding: int = 9  # as in Python: the higher, the tighter


OPERATORS = {
    "<": Operator(np.less, "<", 1),
    "<=": Operator(np.less_equal, "<=", 1),
    ">": Operator(np.greater, ">", 1),
    ">=": Operator(np.greater_equal, ">=", 1),
    "==": Operator(np.equal, "==", 1),
    "!=": Operator(np.not_equal, "!=", 1),
    "or": Operator(np.logical_or, "|", 2),
    "and": Operator(np.logical_and, "&", 3),
    "+": Operator(np.add, "+", 4),
    "-": Operator(np.subtract, "-", 4),
    "*": Operator(np.multiply, "*", 5),
    "/": Operator(np.divide, "/", 5),
    "negative": Operator(np.negative, "-", 6),
    "**": Operator(np.power, "**", 7),
    "not": Operator(np.logical_not, "jnp.logical_not"),
    "PHI": Operator(special.ndtr, "special.ndtr"),
    "GAMLN": Operator(special.gammaln, "special.gammaln"),
    **{
        name: Operator(getattr(np, function), f"jnp.{function}")
        for name, function in dict(
            where="where", MIN="minimum", MAX="maximum", MOD="fmod", INT="trunc", ABS="abs", SQRT="sqrt"
        ).items()
    },
    **{
        name: Operator(getattr(np, name.lower()), f"jnp.{name.lower()}")
        for name in ("EXP", "LOG", "LOG10", "SIN", "COS", "TAN", "ASIN", "ACOS", "ATAN", "SINH", "COSH", "TANH")
    },
}


def leaves(expression: Expression) -> frozenset[Leaf]:
    if isinstance(expression, Call | Variable):
        return expression.leaves
    return frozenset([expression] if isinstance(expression, Leaf) else [])


def keys(kind: Kind, *expressions: Expression) -> list[Any]:
    """Which inputs of one kind they read."""
    return sorted({leaf.key for expression in expressions for leaf in leaves(expression) if leaf.kind == kind})


def reads_only(expression: Expression, *kinds: Kind) -> bool:
    return all(leaf.kind in kinds for leaf in leaves(expression))


def from_data(expression: Expression) -> bool:
    return reads_only(expression, "column", "baseline")


def constant(expression: Expression) -> float | None:
    if isinstance(expression, Leaf):
        return None
    return expression.number if isinstance(expression, Call | Variable) else float(expression)


def resolved(expression: Expression) -> Expression:
    """What a variable that only renames another stands for."""
    while isinstance(expression, Variable) and isinstance(expression.value, Variable | Leaf):
        expression = expression.value
    return expression


def call(operator: str, *operands: Expression) -> Expression:
    """The operator applied, or something simpler that has the same value."""
    if (simpler := _simplified(operator, *operands)) is not None:
        return simpler
    inner = [operand for operand in operands if isinstance(operand, Call)]
    size, depth = 1 + sum(each.size for each in inner), 1 + max((each.depth for each in inner), default=0)
    if size > _MOST_NODES or depth > _DEEPEST:
        return Leaf("refused", "this statement is too long. Split it into several.")
    numbers, number = list(map(constant, operands)), None
    if None not in numbers:
        with np.errstate(all="ignore"):
            value = OPERATORS[operator].evaluate(*numbers)
        if value.dtype == bool:
            return bool(value)
        if not np.isfinite(number := float(value)):
            return Leaf("refused", f"a part of this statement is {number} whatever the parameters. Correct it.")
    return Call(operator, operands, frozenset().union(*map(leaves, operands)), number, size, depth)


def _simplified(*statement: Any) -> Expression | None:
    """From an operator and its operands."""
    match statement:
        case "where", bool(condition), yes, no:
            return yes if condition else no
        case "where", _, yes, no if yes == no:
            return yes
        case ("and", bool(known), other) | ("and", other, bool(known)):
            return other if known else False
        case ("or", bool(known), other) | ("or", other, bool(known)):
            return True if known else other
        case ("+", 0.0, other) | ("+" | "-", other, 0.0) | ("*", 1.0, other) | ("*" | "/" | "**", other, 1.0):
            return other
        case ("*", 0.0, _) | ("*", _, 0.0) | ("/", 0.0, _) | ("negative", 0.0):
            return 0.0
        case "-", 0.0, other:
            return call("negative", other)
        case "-", float(left), float(right) if left == right:
            return 0.0
        case "negative", float(number):
            return -number
        case "EXP", 0.0:
            return 1.0
    return None


def total(terms: Iterable[Expression]) -> Expression:
    result: Expression = 0.0
    for term in terms:
        result = call("+", result, term)
    return result


def parts(expression: Expression) -> Iterator[Expression]:
    """It and all that is in it, without looking inside variables."""
    waiting = [expression]
    while waiting:
        yield (part := waiting.pop())
        if isinstance(part, Call):
            waiting += reversed(part.operands)


def variables(roots: Iterable[Expression], known: Container[Variable] = ()) -> list[Variable]:
    """Those on which the roots depend, in the order of the stream. The search stops at the `known` ones."""
    found: dict[Variable, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        for part in parts(waiting.pop()):
            if isinstance(part, Variable) and part not in found and part not in known:
                found[part] = None
                waiting.append(part.value)
    return sorted(found, key=lambda variable: variable.order)


Rule = Callable[[Expression, Variable | None], Expression]


def rewritten(
    roots: Mapping[Key, Expression], rule: Rule, blocks: Container[str] | None = None
) -> dict[Key, Expression]:
    """With `rule(part, the variable that holds it)` in place of every part, from the inside out.

    Given `blocks`, the variables of other blocks stay as they are.
    """
    new: dict[Expression, Expression] = {}

    def visit(part: Expression, owner: Variable | None) -> Expression:
        if isinstance(part, Call):
            return rule(call(part.operator, *(visit(operand, owner) for operand in part.operands)), owner)
        return rule(new.get(part, part), owner)

    for variable in variables(roots.values()):
        if blocks is None or variable.block in blocks:
            value = visit(variable.value, variable)
            if isinstance(value, float | Variable) and type(value) is not type(variable.value):
                new[variable] = value  # nothing is left of its statement
            else:
                new[variable] = variable.with_value(value)
    return {key: visit(root, None) for key, root in roots.items()}


def substituted(roots: Mapping[Key, Expression], values: Mapping[Leaf, Expression]) -> dict[Key, Expression]:
    return rewritten(roots, lambda part, _: values.get(part, part) if isinstance(part, Leaf) else part)
