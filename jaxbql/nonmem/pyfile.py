"""Writes the model file. The stream's text enters it only as numbers, as checked names and as comments."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxbql.nonmem.expressions import OPERATORS, Call, Expression, Leaf, Variable, keys, parts, variables
from jaxbql.nonmem.kinetics import MODIFIERS
from jaxbql.nonmem.naming import Effects, Parameter, checked_name, free_name

if TYPE_CHECKING:
    from jaxbql.nonmem.translation import Translation

_WIDTH = 110
_ATOM = 9  # the binding of what needs no parentheses
_CLOSED_FORMS = {2: "one_compartment", 4: "two_compartment", 6: "three_compartment"}
_DV = Leaf("column", "DV")


def comment(text: str, before: str = "  ") -> str:
    """On one line, in printable characters. A rule of dashes or the like is left out."""
    words = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split()).strip(" ;-=*#_")
    return f"{before}# {words}" if words else ""


def _number(value: float) -> str:
    return repr(float(f"{value:.15g}"))


def _spread_out(head: str, items: list[str], tail: str) -> list[str]:
    """On one line if that fits, and else one item a line."""
    line = f"{head}{', '.join(items)}{tail}"
    return [line] if len(line) <= _WIDTH else [head, *(f"    {item}," for item in items), tail]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _parameter(parameter: Parameter) -> str:
    real = parameter.declared
    kind, arguments = "Positive" if real.lower == 0 else "Real", [_number(real.init)]
    arguments += [f"lower={_number(real.lower)}"] * (real.lower not in (0, -np.inf))
    arguments += [f"upper={_number(real.upper)}"] * (real.upper < np.inf) + ["fixed=True"] * real.fixed
    said = comment(parameter.comment).removeprefix("  # ")
    note = parameter.label + (f": {said}" if said not in ("", parameter.name) else "")
    return f"{parameter.name}=bql.{kind}({', '.join(arguments)}),{comment(note)}"


class ModelFile:
    def __init__(self, translation: "Translation") -> None:
        self._translation, self._roots = translation, translation.roots
        self._inputs = {leaf: f"theta.{parameter.name}" for leaf, parameter in translation.parameters.items()}
        for effects in translation.effects:
            self._inputs |= {
                Leaf("eta", k): f"eta.{name}" for k, name in zip(effects.numbers, effects.names, strict=True)
            }
        self._states = self._state_names()
        self._variables = variables(self._roots.values())
        self._names = self._variable_names()

    def _of(self, *roles: str) -> dict[tuple[str, object], Expression]:
        return {key: root for key, root in self._roots.items() if key[0] in roles}

    def _state_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for _, number in self._of("change"):
            assert isinstance(number, int) and self._translation.compartments
            name = checked_name(self._translation.compartments.names[number - 1].lower()) or f"a{number}"
            names[number] = free_name(name, names.values())
        return names

    def _variable_names(self) -> dict[Variable, str]:
        """The stream's own, unless an earlier value under that name is still to be read."""
        place = {variable: k for k, variable in enumerate(self._variables)}
        solved = sum(variable.block in ("PK", "DES") for variable in self._variables)
        last_read = dict(place)

        def read(expression: Expression, when: float) -> None:
            for part in parts(expression):
                if isinstance(part, Variable):
                    last_read[part] = max(last_read[part], int(when))

        # A function's body is run only when the solver or the law calls it.
        for variable in self._variables:
            late = len(place) if _DV in variable.leaves else solved if variable.block == "DES" else place[variable]
            read(variable.value, late)
        for (role, _), root in self._roots.items():
            read(root, solved if role in ("closed", "change", "init", "empty", *MODIFIERS) else len(place))
        names, holders = {}, {"DV": len(place) + 1}
        for variable in self._variables:
            wanted = re.sub(r"\W+", "_", variable.name.replace("DADT(", "DADT")).rstrip("_")
            taken = [name for name, until in holders.items() if until > place[variable]]
            names[variable] = free_name(wanted, taken)
            holders[names[variable]] = last_read[variable]
        return names

    def text(self) -> str:
        translation = self._translation
        body = [*self._assignments(v for v in self._variables if v.block == "PK"), *self._kinetics(), *self._laws()]
        declarations = ["theta=dict(", *_indented(map(_parameter, translation.parameters.values())), "),"]
        if translation.effects:
            declarations += [
                "eta=[",
                *_indented(line for each in translation.effects for line in self._block(each)),
                "],",
            ]
        special = any(isinstance(part, Call) and part.operator in ("PHI", "GAMLN") for part in self._every_part())
        lines = [
            f'"""A NONMEM run as a jaxbql model, at its {"final" if translation.final else "initial"} estimates."""',
            "",  # a comment on one of the first two lines could name an encoding
            *filter(None, (comment(note, "") for note in translation.notes)),
            "",
            *["from types import SimpleNamespace", ""] * bool(self._of("log_prob")),
            *["import jax.numpy as jnp"] * any("jnp." in line for line in body),
            *["from jax.scipy import special"] * special,
            "",
            "import jaxbql as bql",
            "\n",
            "@bql.model(",
            *_indented(declarations),
            ")",
            f"def {translation.name}(theta, eta, subject):",
            *_indented(body),
        ]
        zeros = [
            f'"{name}": 0'
            for each in translation.effects
            for i, j, name in each.pairs()
            if not translation.declared.omega.values[each.numbers[i] - 1, each.numbers[j] - 1]
        ]
        if zeros:
            lines += ["\n", *_spread_out(f"{translation.name} = {translation.name}.fix({{", zeros, "})")]
        return re.sub(r"\n\n+(?=import|from|    )", "\n\n", "\n".join(lines)) + "\n"

    def _every_part(self) -> Iterator[Expression]:
        for expression in [*self._roots.values(), *(variable.value for variable in self._variables)]:
            yield from parts(expression)

    def _block(self, effects: Effects) -> list[str]:
        pairs = zip(effects.names, np.diag(effects.covariance), strict=True)
        arguments = [f"var=dict({', '.join(f'{name}={_number(value)}' for name, value in pairs)})"]
        rows = [f"[{', '.join(f'{value:.10g}' for value in row)}]" for row in effects.correlation]
        if len(rows) == 2:
            arguments.append(f"corr={effects.correlation[0, 1]:.10g}")
        elif len(rows) > 2:
            arguments.append("corr=[\n" + "".join(f"        {row},\n" for row in rows) + "    ]")
        arguments += [f'per="{self._translation.headers[effects.per]}"'] if effects.per else []
        arguments += ["fixed=True"] * effects.block.fixed
        lines = _spread_out(f"bql.{'Block' if len(rows) > 1 else 'Diagonal'}(", arguments, "),")
        shifts = [start - effects.block.starts[0] for start in effects.block.starts]
        numbers = ", ".join(f"ETA({k + shift})" for shift in shifts for k in effects.numbers)
        lines[0] += comment(f"{numbers}: {effects.comment}".rstrip(": \t"))
        return "\n".join(lines).split("\n")

    def _assignments(self, chosen: Iterable[Variable]) -> Iterator[str]:
        for variable in chosen:
            if heading := list(filter(None, (comment(text, "") for text in variable.heading))):
                yield from heading
            yield f"{self._names[variable]} = {self._code(variable.value)}{comment(variable.comment)}"

    def _kinetics(self) -> list[str]:
        def by_number(role: str) -> list[str]:
            entries = [f"{number}: {self._code(root)}" for (_, number), root in self._of(role).items()]
            return [f"{role}={{{', '.join(entries)}}}"] if entries else []

        def by_state(role: str) -> list[str]:
            return [f"{name}={self._code(self._roots[role, number])}" for number, name in self._states.items()]

        doses = [argument for role in MODIFIERS for argument in by_number(role)]
        if closed := self._of("closed"):
            arguments = [f"{name}={self._code(root)}" for (_, name), root in closed.items()]
            volume = self._roots["closed", "v"]
            scale = "" if volume == 1 else f"{self._operand(volume, OPERATORS['*'].binding)} * "
            head = f"central = {scale}bql.pk.{_CLOSED_FORMS[len(closed) // 2 * 2]}("
            return ["", *_spread_out(head, ["subject", *arguments, *doses], ")"), ""]
        if not self._states:
            return []
        rates = [*self._assignments(v for v in self._variables if v.block == "DES")]
        rates += _spread_out("return dict(", by_state("change"), ")")
        arguments = ["rates", "subject", f"init=dict({', '.join(by_state('init'))})", *doses, *by_number("empty")]
        solution = _spread_out("amounts = bql.pk.ode(", arguments + ["stiff=True"] * self._translation.stiff, ")")
        return ["", "def rates(t, state):", *_indented(rates), "", *solution, ""]

    def _laws(self) -> list[str]:
        after = [variable for variable in self._variables if variable.block in ("ERROR", "PRED")]
        lines, laws = [*self._assignments(v for v in after if _DV not in v.leaves)], {}
        for (role, dvid), root in self._of("mean", "log_prob").items():
            if role == "mean":
                scales = [
                    f"{name}={self._code(x)}" for (name, k), x in self._of("sd", "add", "prop").items() if k == dvid
                ]
                laws[dvid] = f"bql.Normal({', '.join([self._code(root), *scales])})"
                continue
            inside = [*self._assignments(v for v in variables([root]) if _DV in v.leaves)]
            inside.append(f"return {self._code(root)}" + ("" if "DV" in keys("column", root) else " + 0 * DV"))
            lines += ["", f"def log_prob_{dvid}(DV):", *_indented(inside), ""]
            laws[dvid] = f"bql.Distribution(SimpleNamespace(log_prob=log_prob_{dvid}))"
        if len(laws) == 1:
            lines.append(f"law = {next(iter(laws.values()))}")
        else:
            lines += _spread_out("law = {", [f"{dvid}: {law}" for dvid, law in laws.items()], "}")
        outputs = [f"{name}={self._code(root)}" for (_, name), root in self._of("output").items()]
        return lines + (_spread_out("return law, dict(", outputs, ")") if outputs else ["return law"])

    def _code(self, part: Expression) -> str:
        if isinstance(part, Variable):
            return self._names[part]
        if isinstance(part, Leaf):
            return self._input(part)
        if not isinstance(part, Call):
            return _number(part)
        _, sign, binding = OPERATORS[part.operator]
        if binding == _ATOM:
            return f"{sign}({', '.join(map(self._code, part.operands))})"
        if len(part.operands) == 1:
            return sign + self._operand(part.operands[0], binding + 1)
        left, right = part.operands
        if part.operator == "**" and isinstance(left, float):  # as a float, since Python's integers do not overflow
            return f"{_number(left) if left >= 0 else f'({_number(left)})'} ** {self._operand(right, binding)}"
        power = part.operator == "**"
        return f"{self._operand(left, binding + power)} {sign} {self._operand(right, binding + (not power))}"

    def _operand(self, part: Expression, least: int) -> str:
        """In parentheses if it binds less tightly than `least`."""
        text, binding = self._code(part), OPERATORS[part.operator].binding if isinstance(part, Call) else _ATOM
        if isinstance(part, float):
            text = text.removesuffix(".0") if abs(part) <= 1000 else text
            binding = OPERATORS["negative"].binding if part < 0 else _ATOM
        return f"({text})" if binding < least else text

    def _input(self, leaf: Leaf) -> str:
        match leaf:
            case "column", "DV":
                return "DV"
            case "column", "TIME":
                return "subject.time"
            case "column", name:
                return f"subject.{self._translation.headers[name]}"
            case "baseline", name:
                return f'bql.baseline(subject, "{self._translation.headers[name]}")'
            case "t", _:
                return "t"
            case "state", number:
                return f"state.{self._states[number]}"
            case "amount", number:
                return f"amounts.{self._states[number]}" if self._states else "central"
        return self._inputs[leaf]
