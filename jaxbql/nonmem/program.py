"""Runs abbreviated code on symbols. What it leaves is each variable's final expression, for one record."""

import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from jaxbql.nonmem import syntax
from jaxbql.nonmem.declarations import Declarations, Matrix
from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import OPERATORS, Expression, Leaf, Variable, call, constant
from jaxbql.nonmem.stream import Line, Stream
from jaxbql.nonmem.syntax import Statement

_SIGNS = {
    **{".EQ.": "==", ".NE.": "!=", ".LT.": "<", ".LE.": "<=", ".GT.": ">", ".GE.": ">=", "/=": "!="},
    **{".EQN.": "==", ".NEN.": "!=", ".AND.": "and", ".OR.": "or"},
}
_LOGICAL = {"and", "or", "not", "==", "!=", "<", "<=", ">", ">="}
_DEEPEST = 300  # levels in a statement's tree
_SMALL_Z = 2.8e-103  # below which NONMEM's protected functions change their argument
_WHILE_ESTIMATING = dict(ICALL=2.0, COMACT=0.0, NPDE_MODE=0.0, IREP=0.0, F_FLAG=0.0)
_NOT_AVAILABLE = {
    **dict.fromkeys(("MIXNUM", "MIXEST", "MIXP"), "Convert each subpopulation as a run of its own."),
    **dict.fromkeys(("MPAST", "MNEXT", "MNOW"), "Compare T with that time in $DES."),
    **dict.fromkeys(("DOSTIM", "DOSREC"), "Give each dose a record of its own, and use TIME."),
    **dict.fromkeys(("OMEGA", "OMEGAF"), "Fix the variance at 1, and scale the ETA by a THETA."),
}
# Variables that change the likelihood by being set.
_NOT_SETTABLE = {
    **dict.fromkeys(("YLO", "YUP"), 'Remove it, and fit the converted model with lloq= and method="m2".'),
    **dict.fromkeys(("XSCALE", "TSCALE"), "Scale TIME in the data."),
    **dict.fromkeys(("I_SS", "ISSMOD"), "Set A_0 to the steady amounts."),
    **dict.fromkeys(("A_U", "A_UFLG"), "Use a dose or a reset in the data."),
    **dict.fromkeys(("CORRL2", "RPTO", "RPTON", "SKIP_", "PRED_IGNORE_DATA"), "Remove it, and edit the data to match."),
}


class Program:
    def __init__(self, stream: Stream, declared: Declarations, table: EventTable) -> None:
        self.stream, self._declared, self._table = stream, declared, table
        self.known: dict[str, Expression] = dict(_WHILE_ESTIMATING)
        self.block, self.compartments, self.first_record_only = "PK", 0, False
        self.exits: list[int] = []  # the lines of EXIT statements
        self.recursive: set[str] = set()  # the variables that are computed from themselves
        self._read: set[Expression] = set()
        self._line, self._conditional = 0, False

    def run(self, record: str, block: str | None = None) -> None:
        """The code of a record, which may stand in for another `block`'s."""
        self.block = block or record
        self._run(syntax.statements(self.stream, record))

    def formula(self, text: str, line: int) -> Expression:
        """The value of an expression, or of an assignment, that a library routine implies."""
        self._run([syntax.parse(self.stream, Line(line, text if "=" in text else f"RESULT__={text}", ""))])
        variable = self.known[text.partition("=")[0] if "=" in text else "RESULT__"]
        assert isinstance(variable, Variable)
        return variable.value

    def define(self, name: str, value: Expression, line: int) -> Variable:
        self.known[name] = variable = Variable(name, value, self.block, line)
        return variable

    def _run(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._line = statement.line
            if statement.kind == "assignment":
                self._assign(statement)
            elif statement.kind == "command":
                self._command(str(statement.parts[0]))
            elif statement.kind == "loop":
                problem = Leaf("refused", "a DO WHILE loop cannot be converted. Write its passes out.")
                for name in self._assigned(statement):
                    self.define(name, problem, statement.line)
            else:
                self._branch(statement)

    def _assigned(self, statement: Statement) -> Iterator[str]:
        if statement.kind == "assignment":
            array = str(statement.parts[0].children[0])
            yield from [array, *(name for name in list(self.known) if name.startswith(f"{array}("))]
        for _, inside in statement.branches:
            for each in inside:
                yield from self._assigned(each)

    def _assign(self, statement: Statement) -> None:
        target, tree = statement.parts
        array, *indices = target.children
        if array in _NOT_SETTABLE:
            raise self.stream.error(statement.line, f"{array} cannot be converted. {_NOT_SETTABLE[array]}")
        if array in self._table.names or array in ("THETA", "ETA", "EPS", "ERR"):
            raise self.stream.error(statement.line, f"{array} is an input, but is set here. Use a variable for it.")
        name = self._entry(array, [self._number(index) for index in indices])
        if name is None:
            raise self.stream.error(statement.line, f"{array} needs a plain whole number as its index. Give one.")
        if any(reference.children[0] == array for reference in tree.find_data("reference")):
            self.recursive.add(name)
        variable = self.define(name, self._number(tree), statement.line)
        variable.comment, variable.heading = statement.comment, statement.heading
        variable.conditional = self._conditional
        if name == "CALLFL" and self.block == "PK":
            self.first_record_only = variable.number == 1

    def _command(self, text: str) -> None:
        word = re.split(r"\W", text)[0]
        if word == "EXIT":
            self.exits.append(self._line)
        elif word in ("CALL", "RETURN") or (word == "INCLUDE" and "RESERVED" not in text):
            raise self.stream.error(self._line, f"{word} cannot be converted. Write what it does as assignments.")

    def _branch(self, statement: Statement) -> None:
        before, outside, otherwise = self.known, self._conditional, self.known
        branches: list[tuple[Expression, dict[str, Expression]]] = []
        for tree, inside in statement.branches:
            self.known = before
            condition = True if tree is None else self._value(tree, logical=True)
            if condition is False:
                continue
            self.known, self._conditional = dict(before), outside or condition is not True or bool(branches)
            self._run(inside)
            if condition is True:
                otherwise = self.known
                break
            branches.append((condition, self.known))
        self.known, self._conditional = dict(otherwise), outside
        scopes = [*(known for _, known in branches), otherwise] if branches else []
        heading = statement.heading
        for name in dict.fromkeys(name for known in scopes for name in known if known[name] is not before.get(name)):
            *values, value = (self._outcome(name, known, before) for known in scopes)
            for (condition, _), own in zip(branches[::-1], values[::-1], strict=True):
                value = call("where", condition, own, value)
            last = [known[name] for known in scopes if known.get(name) is not before.get(name)]
            first = last[0]
            assert isinstance(first, Variable)
            comment = (first.comment if len(last) == 1 else "") or statement.comment
            if isinstance(default := before.get(name), Variable) and self._absorbed(default):
                heading = (*default.heading, *heading)
            self.known[name] = Variable(name, value, self.block, first.line, comment, heading, conditional=True)
            heading = ()

    def _outcome(self, name: str, known: dict[str, Expression], before: dict[str, Expression]) -> Expression:
        """A variable at the end of a branch. One that nothing there has read needs no line of its own."""
        value = known.get(name, Leaf("carried", (name, "unset")))
        if not isinstance(value, Variable):
            return value
        fresh = value is not before.get(name) and value not in self._read
        return value.value if fresh or self._absorbed(value) else value

    def _absorbed(self, variable: Variable) -> bool:
        """Whether it only gives a default for an IF, as in X = 0."""
        return isinstance(variable.value, float) and variable not in self._read and not variable.comment

    def _number(self, tree: Any, depth: int = 0) -> Expression:
        return self._value(tree, logical=False, depth=depth)

    def _value(self, tree: Any, *, logical: bool, depth: int = 0) -> Expression:
        if depth > _DEEPEST:
            raise self.stream.error(self._line, "this statement is too long. Split it into several.")
        operator, operands = None, []
        if tree.data == "binary":
            operator, operands = _SIGNS.get(tree.children[1], str(tree.children[1])), tree.children[::2]
        elif tree.data == "unary":
            operator, operands = {"-": "negative", "+": "+", ".NOT.": "not"}[tree.children[0]], tree.children[1:]
        if (operator in _LOGICAL) != logical or (operator and operator not in OPERATORS):
            wanted = "a comparison" if logical else "a number"
            raise self.stream.error(self._line, f"{wanted} is needed in a place that has none. Correct it.")
        if operator:
            values = [self._value(each, logical=operator in ("and", "or", "not"), depth=depth + 1) for each in operands]
            return values[0] if operator == "+" and len(values) == 1 else call(operator, *values)
        if tree.data == "number":
            number = float(tree.children[0].replace("D", "E"))
            return number if np.isfinite(number) else Leaf("refused", "a number here is too large. Correct it.")
        name, *arguments = tree.children
        if labelled := self._labelled(name, arguments):
            return labelled
        return self._reference(str(name), [self._number(each, depth + 1) for each in arguments])

    def _labelled(self, name: str, arguments: list[Any]) -> Expression | None:
        """As in THETA(CL), after $THETA CL=(0,1)."""
        labels = dict(ETA=self._declared.omega.labels, EPS=self._declared.sigma.labels).get(name, {})
        if name == "THETA":
            labels = {theta.label: number for number, theta in enumerate(self._declared.thetas, 1)}
        if len(arguments) == 1 and arguments[0].data == "reference" and arguments[0].children[0] in labels:
            return self._reference(name, [float(labels[arguments[0].children[0]])])
        return None

    @staticmethod
    def _entry(array: str, indices: list[Expression]) -> str | None:
        numbers = list(map(constant, indices))
        if not all(number is not None and number.is_integer() and 0 < number < 1e6 for number in numbers):
            return None
        return f"{array}({','.join(f'{number:g}' for number in numbers)})" if numbers else str(array)

    def _reference(self, name: str, arguments: list[Expression]) -> Expression:
        entry = self._entry(name, arguments)
        if entry in self.known:
            self._read.add(self.known[entry])
            return self.known[entry]
        if name in _NOT_AVAILABLE:
            return Leaf("refused", f"{name} cannot be converted. {_NOT_AVAILABLE[name]}")
        if not arguments:
            return self._input(name)
        if (result := _function(name, arguments)) is not None:
            return result
        if entry is None:
            return Leaf("refused", f"{name} is no known function, and has no plain number as its index. Correct it.")
        numbers = [int(constant(each) or 0) for each in arguments]
        if (result := self._parameter(name, *numbers)) is not None:
            return result
        return Leaf("carried", (entry, "read"))

    def _input(self, name: str) -> Expression:
        table = self._table
        if name in table.names or (name in ("EVID", "MDV") and name in table.columns):
            once = self.first_record_only and self.block in ("PK", "DES")
            return Leaf("baseline" if once else "column", table.names.get(name, name))
        if name == "NEWIND":
            return table.add(name, np.where(table.first, np.minimum(table.subject, 1), 2))
        if name == "A_0FLG":
            return table.add(name, table.starts)
        return Leaf("t") if name == "T" and self.block == "DES" else Leaf("carried", (name, "read"))

    def _parameter(self, name: str, *numbers: int) -> Expression | None:
        declared = self._declared
        sizes = dict(THETA=len(declared.thetas), ETA=len(declared.omega.values), A=self.compartments)
        sizes |= dict.fromkeys(("EPS", "ERR", "SIGMA"), len(declared.sigma.values))
        if name not in sizes or not sizes[name] + (name != "A"):
            return None
        if max(numbers) > sizes[name] or len(numbers) > 1 + (name == "SIGMA"):
            return Leaf("refused", f"{name}({max(numbers)}) is not declared. Declare it, or correct the number.")
        number = numbers[0]
        match name:
            case "THETA":
                return Leaf("theta", number)
            case "ETA":
                return Leaf("eta", number) if declared.omega.values[number - 1, number - 1] else 0.0
            case "SIGMA":
                return covariance(declared.sigma, number, numbers[-1])
            case "A" if self.block == "PK":
                return Leaf("refused", "$PK reads an amount from the record before. Move that code to $DES.")
            case "A":
                return Leaf("state" if self.block == "DES" else "amount", number)
        return Leaf("eps", number)


def residual_sd(sigma: Matrix, number: int) -> Expression:
    block, original = sigma.place(number)
    variance = float(sigma.values[number - 1, number - 1])
    return variance if block.fixed and variance in (0, 1) else Leaf("sd", original)


def covariance(sigma: Matrix, i: int, j: int) -> Expression:
    """Of two EPS."""
    if i == j:
        return call("**", residual_sd(sigma, i), 2.0)
    if not sigma.values[i - 1, j - 1]:
        return 0.0
    pair = tuple(sorted(sigma.place(number)[1] for number in (i, j)))
    return call("*", call("*", Leaf("corr", pair), residual_sd(sigma, i)), residual_sd(sigma, j))


def _function(name: str, arguments: list[Expression]) -> Expression | None:
    """Fortran's, also as DEXP or ALOG; and NONMEM's protected ones."""
    name = {"ALOG": "LOG", "ALOG10": "LOG10", "DMAX1": "MAX", "DMIN1": "MIN", "AINT": "INT"}.get(name, name)
    name = name[1:] if name[0] == "D" and name[1:] in OPERATORS else name
    statement: list[Any] = [name, *arguments]
    match statement:
        case "MIN" | "MAX", _, _, *_:
            return reduce(lambda a, b: call(name, a, b), arguments)
        case "MOD", a, b:
            return call(name, a, b)
        case "PEXP", x:
            return call("EXP", call("MIN", x, 100.0))
        case "PLOG" | "PLOG10", x:
            return call(name[1:], call("MAX", x, _SMALL_Z))
        case "PSQRT", x:
            return call("SQRT", call("MAX", x, 0.0))
        case _, x if name in OPERATORS and name not in ("MIN", "MAX", "MOD"):
            return call(name, x)
    return None
