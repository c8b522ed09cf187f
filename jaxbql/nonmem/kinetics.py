"""$SUBROUTINES and $MODEL: the compartments, and what PREDPP does with the variables that $PK sets."""

import re
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import Expression, Leaf, Variable, call, constant, keys, total
from jaxbql.nonmem.program import Program
from jaxbql.nonmem.stream import Option, Stream, expanded, unquoted

# What the model file must compute, by role and number or name. The roles here are "closed" (an argument of a closed
# form), "change" (a state's rate), "init", "empty", and "lag", "f", "rate" and "duration".
Roots: TypeAlias = dict[tuple[str, Any], Expression]

MOST_COMPARTMENTS = 100
_SHADE = 1e-8  # ten times the share of an interval that still counts as a tie
MODIFIERS = dict(lag="ALAG", f="F", rate="R", duration="D")
_LIBRARY = {1: (0, 1), 2: (1, 1), 3: (0, 2), 4: (1, 2), 10: (0, 1), 11: (0, 3), 12: (1, 3)}  # depots, and the others
_LINEAR, _DIFFERENTIAL = (5, 7), (6, 8, 9, 13, 14, 15)

# By the number of compartments besides a depot, and TRANS. c is the central compartment; p and r are the peripheral
# ones. Assignments come first, and lead to the rate constants of TRANS1.
_RATE_CONSTANTS = "cl:K v:1 q:K{c}{p} vp:K{c}{p}/K{p}{c} q2:K{c}{r} vp2:K{c}{r}/K{r}{c}"
_FROM_EXPONENTS = "K=ALPHA*BETA/K{p}{c} K{c}{p}=ALPHA+BETA-K{p}{c}-K " + _RATE_CONSTANTS
_TRANS = {
    **{(size, 1): _RATE_CONSTANTS for size in (1, 2, 3)},
    (1, 2): "cl:CL v:V",
    (2, 3): "cl:CL v:V q:Q vp:VSS-V",
    (2, 4): "cl:CL v:V{c} q:Q vp:V{p}",
    (2, 5): "K{p}{c}=(AOB*BETA+ALPHA)/(AOB+1) " + _FROM_EXPONENTS,
    (2, 6): _FROM_EXPONENTS,
    (3, 4): "cl:CL v:V{c} q:Q{p} vp:V{p} q2:Q{r} vp2:V{r}",
    (3, 6): "K=ALPHA*BETA*GAMMA/(K{p}{c}*K{r}{c}) "
    "K{c}{r}=(ALPHA*BETA+(ALPHA+BETA)*GAMMA+K{r}{c}*(K{r}{c}-ALPHA-BETA-GAMMA)-K*K{p}{c})/(K{p}{c}-K{r}{c}) "
    "K{c}{p}=ALPHA+BETA+GAMMA-K-K{c}{r}-K{p}{c}-K{r}{c} " + _RATE_CONSTANTS,
}
_MODEL_OPTIONS = ("COMPARTMENTS", "NCOMPARTMENTS", "NCOMPS", "NCM", "NPARAMETERS", "NPARAMS", "NEQUILIBRIUM")
_ATTRIBUTES = ("DEFDOSE", "DEFOBSERVATION", "INITIALOFF", "NOOFF", "NODOSE", "EQUILIBRIUM", "EXCLUDE")


class Compartments:
    """They are numbered from 1. The last is the output compartment."""

    def __init__(self, stream: Stream, table: EventTable) -> None:
        self._stream, self._table, self.line = stream, table, stream.required("SUBROUTINES").line
        self.advan, self.trans, self.digits = self._routines()
        self.off: set[int] = set()  # at the start
        self._undosed: set[int] = set()
        self.central = None  # of a library model
        if self.advan in _LIBRARY:
            depots, others = _LIBRARY[self.advan]
            self.names = ["DEPOT"] * depots + ["CENTRAL", "PERIPH1", "PERIPH2"][:others]
            self.central = self.default_sample = depots + 1
            self.default_dose = 1
        else:
            self._read_model()
        self.names.append("OUTPUT")
        self.output = len(self.names)
        self.off.add(self.output)
        if "TIME" not in table.columns:
            raise stream.error(stream.required("INPUT").line, "$INPUT has no TIME, which $PK needs. Label that column.")
        signed = table.get("CMT")
        numbers = np.where(np.isin(abs(signed), (100, 1000)), self.output, abs(signed))
        if (bad := ~np.isin(numbers, range(self.output + 1))).any():
            raise table.error(bad, f"CMT is {signed[bad][0]:g}, but the model has no such compartment. Correct it.")
        self.cmt = np.where(table.doses & (numbers == 0), self.default_dose, numbers).astype(int)
        self._switched_off = signed < 0

    def _routines(self) -> tuple[int, int, int | None]:
        stream = self._stream
        chosen: dict[str, int] = {}
        text = " ".join(f"{key} {value}" for key, value, _ in stream.options("SUBROUTINES")).upper()
        for word, number in re.findall(r"([^\s0-9]+)\s*([0-9]{0,3})", text):
            name = expanded(word, ("ADVAN", "TRANS", "TOL", "ATOL", "SSTOL", "SSATOL", "SS", "DOUBLE", "DP"))
            if not name:
                raise stream.error(self.line, f"the routine {word!r:.40} cannot be converted. Use abbreviated code.")
            chosen |= {name: int(number)} if number else {}
        advan, trans = chosen.get("ADVAN", 0), chosen.get("TRANS", 1)
        if advan not in (*_LIBRARY, *_LINEAR, *_DIFFERENTIAL):
            raise stream.error(self.line, f"ADVAN{advan or ''} cannot be converted. Use one from ADVAN1 to ADVAN15.")
        if trans != 1 and (advan == 10 or (_LIBRARY.get(advan, (0, 0))[1], trans) not in _TRANS):
            raise stream.error(self.line, f"ADVAN{advan} has no TRANS{trans}. Correct one of them.")
        return advan, trans, chosen.get("TOL")

    def _read_model(self) -> None:
        stream, count, self.names = self._stream, 0, []
        marked: dict[str, int] = {}
        line, waiting = stream.required("MODEL").line, stream.options("MODEL")[::-1]
        while waiting:
            key, value, place = waiting.pop()
            name = expanded(key, _MODEL_OPTIONS)
            if not value and waiting and not (waiting[-1].value or expanded(waiting[-1].key, _MODEL_OPTIONS)):
                value = waiting.pop().key
            if name is None or (name == "NEQUILIBRIUM" and value != "0"):
                raise stream.error(place, f"{key or value!r:.40} in $MODEL cannot be converted. Remove it.")
            if name[0] == "C":
                marked |= dict.fromkeys(self._add_compartment(Option(key, value, place)), len(self.names))
            elif name[1] == "C":
                count = stream.count(value, place, MOST_COMPARTMENTS)
        self.names += [""] * (count - len(self.names))
        if not 0 < len(self.names) <= MOST_COMPARTMENTS:
            raise stream.error(line, f"$MODEL needs 1 to {MOST_COMPARTMENTS} compartments. Declare them with COMP.")
        named = {name: number for number, name in reversed(list(enumerate(self.names, 1)))}
        first = next((k for k in range(1, len(self.names) + 1) if k not in self._undosed), 1)
        self.default_dose = marked.get("DEFDOSE", named.get("DEPOT", first))
        self.default_sample = marked.get("DEFOBSERVATION", named.get("CENTRAL", 1))

    def _add_compartment(self, option: Option) -> list[str]:
        words = re.findall(r"""'[^']*'|"[^"]*"|[^\s,()]+""", option.value.upper())
        attributes = [attribute for word in words if (attribute := expanded(word, _ATTRIBUTES))]
        if {"EQUILIBRIUM", "EXCLUDE"} & set(attributes):
            raise self._stream.error(option.line, "an equilibrium compartment cannot be converted. Solve it in $DES.")
        self.names.append(next((unquoted(word) for word in words if not expanded(word, _ATTRIBUTES)), ""))
        if "INITIALOFF" in attributes:
            self.off.add(len(self.names))
        if "NODOSE" in attributes:
            self._undosed.add(len(self.names))
        return attributes

    def prediction(self, program: Program) -> Expression:
        """F: the sampled compartment's amount over its scale."""

        def scaled(number: int) -> Expression:
            names = [f"S{number}", *["SC"] * (number == self.central), *["S0"] * (number == self.output)]
            return call("/", Leaf("amount", number), next((program.known[s] for s in names if s in program.known), 1.0))

        samples = self._table.observed
        first, *others = np.unique(np.where(self.cmt == 0, self.default_sample, self.cmt)[samples]).tolist() or [1]
        if self.default_sample in others:
            others[others.index(self.default_sample)], first = first, self.default_sample
        result = scaled(first)
        for number in others:
            for written in np.unique(self._table.get("CMT")[samples & (self.cmt == number)]).tolist():
                result = call("where", call("==", Leaf("column", "CMT"), written), scaled(number), result)
        return result

    def changes(self, program: Program) -> tuple[Roots, dict[int, Expression]]:
        """The arguments of a closed form, if there is one, and each compartment's rate of change."""
        closed: Roots = {}
        if self.advan in _DIFFERENTIAL:
            self._stream.required("DES")
            program.run("DES")
            changes = {k: program.known.get(f"DADT({k})", 0.0) for k in range(1, self.output)}
            changes[self.output] = call("negative", total(changes.values()))
        else:
            if self.advan in _LINEAR:
                flows = self._rate_constants(program)
            elif self.advan == 10:
                program.block = "DES"
                flows = {(1, 2): program.formula("VM/(KM+A(1))", self.line)}
            else:
                closed = self._closed_form(program)
                flows = self._flows({name: value for (_, name), value in closed.items()})
            changes = dict.fromkeys(range(1, self.output + 1), 0.0)
            for (source, target), rate in flows.items():
                flow = call("*", rate, Leaf("state", source))
                changes[source], changes[target] = call("-", changes[source], flow), call("+", changes[target], flow)
        share = next((program.known[name] for name in ("F0", "FO", f"F{self.output}") if name in program.known), 1.0)
        return closed, changes | {self.output: call("*", share, changes[self.output])}

    def _closed_form(self, program: Program) -> Roots:
        depots, size = _LIBRARY[self.advan]
        steps = _TRANS[size, self.trans].format(c=depots + 1, p=depots + 2, r=depots + 3).split()
        for assignment in (step for step in steps if "=" in step):
            program.formula(assignment, self.line)
        arguments = [step.split(":") for step in steps if ":" in step][: 2 * size] + [["ka", "KA"]] * depots
        return {("closed", name): program.formula(text, self.line) for name, text in arguments}

    def _flows(self, given: dict[str, Expression]) -> dict[tuple[int, int], Expression]:
        central = self.default_sample
        flows = {(1, 2): given["ka"]} if "ka" in given else {}
        flows[central, self.output] = call("/", given["cl"], given["v"])
        for number, (q, vp) in enumerate([("q", "vp"), ("q2", "vp2")], central + 1):
            if q in given:
                flows[central, number] = call("/", given[q], given["v"])
                flows[number, central] = call("/", given[q], given[vp])
        return flows

    def _rate_constants(self, program: Program) -> dict[tuple[int, int], Expression]:
        """K12, K10 and K1T2."""
        flows: dict[tuple[int, int], Expression] = {}
        for name, value in program.known.items():
            if match := re.fullmatch(r"K([0-9]{1,3})T([0-9]{1,4})", name):
                pairs = [(match[1], match[2])]
            else:
                cuts = range(2, len(name)) if re.fullmatch(r"K[0-9]{2,6}", name) else []
                pairs = [(name[1:cut], name[cut:]) for cut in cuts if name[cut:] == str(int(name[cut:]))]
            links = [(int(i), int(j) or self.output) for i, j in pairs]
            links = [(i, j) for i, j in links if 0 < i < self.output and j <= self.output and i != j]
            if len(links) > 1 and isinstance(value, Variable):
                raise self._stream.error(value.line, f"{name} could link two pairs of compartments. Write it as KiTj.")
            flows |= dict.fromkeys(links, value)
        return flows

    def roots(
        self, known: dict[str, Expression], closed: Roots, changes: dict[int, Expression], read: list[int]
    ) -> Roots:
        """All that is needed for the amounts in the compartments `read`, where `known` is what $PK sets."""
        table, roots = self._table, {}
        for number in np.unique(self.cmt[table.doses]).tolist():
            rates = table.get("RATE")[table.doses & (self.cmt == number)]
            for role, prefix in MODIFIERS.items():
                name, code = f"{prefix}{number}", dict(rate=-1, duration=-2).get(role)
                if code and code in rates and name not in known:
                    raise self._stream.error(self.line, f"a dose has RATE = {code}, but $PK sets no {name}. Set it.")
                if name in known and (not code or code in rates):
                    roots[role, number] = known[name]
        init = {k: known[f"A_0({k})"] for k in changes if f"A_0({k})" in known}
        if closed and read == [self.central] and not init and not self._switched_off.any():
            return closed | roots

        needed = list(read)
        for number in needed:
            needed += [other for other in keys("state", changes[number]) if other not in needed]
        for number in range(1, max([*needed, *self.cmt[table.doses]], default=0) + 1):
            roots["change", number], roots["init", number] = 0.0, 0.0
            if number in needed:
                roots["change", number], roots["init", number] = changes[number], init.get(number, 0.0)
                roots |= self._switching(number, roots)
        return roots if needed else {}

    def intervals(self, roots: Roots, read: list[int]) -> np.ndarray:
        """II. NONMEM gives an ADDL dose before a sample at the same time, and jaxbql after it.

        Where that would change a prediction, II is made a shade shorter, so that the dose comes first.
        """
        table, ii = self._table, self._table.get("II").copy()
        varying = [number for (role, number), root in roots.items() if role in MODIFIERS and keys("column", root)]
        felt = np.isin(self.cmt, varying) | (np.isin(self.cmt, read) & (table.get("RATE") == 0))
        time, ends = table.get("TIME"), np.searchsorted(table.subject, table.subject, side="right")
        for row in np.flatnonzero(felt & table.doses & (table.get("ADDL") > 0) & (ii > 0)):
            repeats = (time[row : ends[row]] - time[row]) / ii[row]
            tied = np.isclose(repeats, repeats.round(), rtol=_SHADE, atol=0)
            if (tied & (repeats > 0.5) & (repeats < table.get("ADDL")[row] + 0.5)).any():
                ii[row] *= 1 - _SHADE
        return ii

    def _switching(self, number: int, roots: Roots) -> Roots:
        """A negative CMT empties a compartment, which stays empty until a dose or EVID = 2 turns it on."""
        table, change, own = self._table, roots["change", number], self.cmt == number
        off = own & self._switched_off
        switching: Roots = {}
        if off.any():
            lasting = (table.get("ADDL") != 0) | (table.get("RATE") != 0) | (table.get("SS") != 0)
            if (own & table.doses & (lasting | (("lag", number) in roots))).any():
                raise table.error(
                    off, "CMT turns off a compartment that has lagged, repeated or infused doses. Use a reset instead."
                )
            switching["empty", number] = table.add(f"EMPTY{number}", off)
        elif number not in self.off or keys("state", change) == [number]:  # nothing flows in before its first dose
            return {}
        turned_on = own & (table.doses | (table.evid == 2))
        events = np.select([off, turned_on, table.starts], [0, 1, number not in self.off], np.nan)
        after = pd.Series(events).ffill().to_numpy()
        during = np.where(table.starts, after, np.roll(after, 1))
        if constant(change) != 0 and not during[table.advancing].all():
            switching["change", number] = call("*", table.add(f"ON{number}", during), change)
        return switching
