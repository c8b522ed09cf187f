"""From a stream and its records to all that the model file and its data file need."""

import keyword
import re
from typing import Any

import numpy as np

from jaxbql.nonmem import numerics
from jaxbql.nonmem.carrying import carried_values
from jaxbql.nonmem.declarations import Declarations, Estimates
from jaxbql.nonmem.estimation import Estimation
from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import Call, Expression, Leaf, Variable, keys, leaves, parts, substituted, variables
from jaxbql.nonmem.kinetics import Compartments, Roots
from jaxbql.nonmem.naming import named_effects, named_parameters
from jaxbql.nonmem.on_rows import Values
from jaxbql.nonmem.plain_data import plain_table
from jaxbql.nonmem.program import Program
from jaxbql.nonmem.same_blocks import as_first_repeat, occasions_of
from jaxbql.nonmem.scoring import Scorer, specialised
from jaxbql.nonmem.stream import Stream
from jaxbql.nonmem.syntax import calling_protocol

_IN_TABLES = ("ID", "TIME", "DVID", "DV", "PRED", "IPRED", "IWRES", "Y")  # no names for outputs


class Translation:
    def __init__(self, stream: Stream, declared: Declarations, final: Estimates | None, table: EventTable) -> None:
        self._stream, self.declared, self.table, self.final = stream, declared, table, final is not None
        self._values = final or declared.initial
        self._program = Program(stream, declared, table)
        self.compartments = Compartments(stream, table) if table.dosed else None
        if not table.observed.any():
            raise table.error(~table.observed, "from here on, no record is an observation. Check $INPUT, EVID and MDV.")

        roots = self._run_code()
        self._line = getattr(roots["y", 0], "line", 1)
        roots = substituted(roots, carried_values(self._program, table, self._with_rows(roots)))
        self._refuse(roots)
        scorer = Scorer(stream, table, declared.sigma, roots.pop(("y", 0)), roots.pop(("flag", 0)), self._line)
        self.scoring = scorer.scoring(self._probe)
        roots |= self.scoring.laws
        # By the first ETA of a SAME block: which of its repeats each row has, and the column that says so.
        self.occasions: dict[int, np.ndarray] = {}
        per = {}
        for block in (block for block in declared.omega.blocks if len(block.starts) > 1):
            first = block.starts[0]
            per[first], self.occasions[first] = occasions_of(block, stream, table, self._with_rows(roots))
            roots = substituted(roots, as_first_repeat(block))
        extremes = [self._at(amount, eta) for amount, eta in ((0.0, 0.0), (1.0, -3.0), (1e6, 3.0))]
        roots = numerics.guarded(roots, extremes)
        self._refuse(roots)

        self.roots = roots | _outputs(roots)
        self.parameters = named_parameters(declared, self._values, list(roots.values()))
        self.effects = named_effects(declared, self._values.omega, list(roots.values()), per)
        self.stiff = numerics.is_stiff(roots, table, self._at(0.0, 0.0))
        self.name = _model_name(stream)
        columns = {*keys("column", *roots.values()), *keys("baseline", *roots.values()), *per.values()}
        self.frame, self.headers = plain_table(table, self.compartments, self.scoring, roots, columns - {"DV"})

    def _run_code(self) -> Roots:
        """Y, F_FLAG and the kinetics."""
        stream, program, compartments = self._stream, self._program, self.compartments
        if compartments is None:
            record = stream.required("PRED")
            program.run("PRED")
        else:
            record, program.compartments = stream.required("ERROR"), compartments.output
            program.first_record_only = "ONCE" in calling_protocol(stream.required("PK"))
            program.run("PK")
            self._refuse_new_times()
            before = dict(program.known)
            closed, changes = compartments.changes(program)
            program.known, program.block = dict(before), "ERROR"
            program.known.setdefault("T", Leaf("column", "TIME"))
            program.run("DES", "ERROR")  # $ERROR may read what $DES leaves
            program.define("F", compartments.prediction(program), record.line)
            program.run("ERROR")
        if "Y" not in program.known:
            raise stream.error(record.line, f"${record.name} does not set Y. Set it.")
        y, flag = program.known["Y"], Estimation(stream).flag or program.known["F_FLAG"]
        roots: Roots = {("y", 0): y, ("flag", 0): flag}
        if compartments is not None:
            roots |= compartments.roots(before, closed, changes, keys("amount", y))
            for key in [key for key in roots if key[0] == "init"]:
                roots[key] = specialised(roots[key], self.table, ["A_0FLG"], self.table.starts, ["PK"])
        return roots

    def _refuse_new_times(self) -> None:
        """With CALLFL = 0, a record at the same time as the one before it keeps that one's parameters."""
        table, known, record = self.table, self._program.known, self._stream.required("PK")
        if getattr(known.get("CALLFL"), "number", None) == 0 or "NEW" in calling_protocol(record):
            tied = ~table.first & (np.diff(table.get("TIME"), prepend=0) == 0)
            for name in keys("column", *known.values()):
                if (differs := tied & (np.diff(table.columns[name], prepend=0) != 0)).any():
                    raise self._stream.error(
                        record.line,
                        f"$PK is not called for {table.place(differs)}, where {name} changes. Remove CALLFL.",
                    )

    def _with_rows(self, roots: Roots) -> list[tuple[Expression, np.ndarray]]:
        """Each root, and the rows on which its value matters."""
        table, every = self.table, np.ones(self.table.size, bool)
        rows = dict.fromkeys(("y", "flag"), table.observed & ~table.restored)
        rows |= dict(change=table.advancing, closed=table.advancing, init=table.starts, lag=table.doses)
        # An ADDL or lagged dose takes these from a later row.
        late = table.get("ADDL").any() or any(role == "lag" for role, _ in roots)
        rows |= dict.fromkeys(("f", "rate", "duration"), every if late else table.doses)
        rows["empty"] = every

        def own(role: str, key: Any) -> np.ndarray:
            if (role, key) == ("closed", "v"):  # it also turns the concentration into an amount
                return every
            return rows[role] if role in rows else table.observed & (self.scoring.dvid == key)

        return [(root, own(*key)) for key, root in roots.items()]

    def _refuse(self, roots: Roots) -> None:
        if problems := keys("refused", *roots.values()):
            for variable in variables(roots.values()):
                if own := [part for part in parts(variable.value) if isinstance(part, Leaf) and part.kind == "refused"]:
                    raise self._stream.error(variable.line, own[0].key)
            raise self._stream.error(self._line, problems[0])
        for variable in variables(roots.values()):
            if variable.block in ("PK", "DES") and (keys("eps", variable) or "DV" in keys("column", variable)):
                raise self._stream.error(variable.line, f"{variable.name} reads DV or an EPS. Move that to $ERROR.")

    def _inputs(self, leaf: Leaf, amount: float, eta: float, scale: float) -> Any:
        theta, omega, sigma = self._values
        match leaf:
            case "column" | "baseline", _:
                return self.table.read(leaf)
            case "theta", number:
                return theta[number - 1] * scale
            case "eta", number:
                return eta * np.sqrt(omega[number - 1, number - 1])
            case "sd", number:
                return np.sqrt(sigma[number - 1, number - 1]) * scale
            case "amount" | "state" | "t", number:
                return amount * (1 + (number or 0) / 7)
        return 0.3 * scale if leaf.kind == "corr" else 0.0

    def _at(self, amount: float, eta: float, scale: float = 1.0, forced: Any = None) -> Values:
        """With about this amount in each compartment, each ETA so many SDs out, and the estimates times `scale`."""
        return Values(self.table.size, lambda leaf: self._inputs(leaf, amount, eta, scale), forced)

    def _probe(self, k: int, forced: Any) -> Values:
        return self._at(3.0**k, 0.3 * k, 1 - 0.03 * k, forced)

    @property
    def logged(self) -> dict[int, Any]:
        """By DVID, the base of the logarithm that the stream takes of its prediction."""
        bases = {dvid: _log_base(root) for (role, dvid), root in self.roots.items() if role == "mean"}
        return {dvid: base for dvid, base in bases.items() if base}

    @property
    def interacts(self) -> bool:
        """Whether a residual error depends on the random effects."""
        scales = [root for (role, _), root in self.roots.items() if role in ("sd", "add")]
        return any(role == "prop" for role, _ in self.roots) or bool(keys("eta", *scales) or keys("amount", *scales))

    @property
    def notes(self) -> list[str]:
        stream, declared = self._stream, self.declared
        thetas, etas = keys("theta", *self.roots.values()), keys("eta", *self.roots.values())
        title = "".join(record.lines[0].text for record in stream.all("PROBLEM"))
        notes = [f"{stream.path.name}: {title}".rstrip(": \t")]
        idle = [f"THETA({k})" for k in range(1, len(declared.thetas) + 1) if k not in thetas]
        numbers = range(1, len(declared.omega.values) + 1)
        idle += [f"ETA({k})" for k in numbers if declared.omega.place(k)[1] not in etas]
        if idle:
            notes.append(f"Left out, since the likelihood does not depend on them: {', '.join(idle)}.")
        if "II" in self.frame and (self.frame["II"] != self.table.columns["II"]).any():
            notes.append("In the data, II is a shade shorter where an ADDL dose must precede a sample at its own time.")
        if exits := sorted(set(self._program.exits)):
            notes.append(f"EXIT, which only steers NONMEM's search, is left out at line {', '.join(map(str, exits))}.")
        return notes


def _model_name(stream: Stream) -> str:
    """In small letters, and unlike any other name in the file."""
    name = re.sub(r"[^a-z0-9]+", "_", stream.path.stem.lower()).strip("_")
    usable = name[:1].isalpha() and not keyword.iskeyword(name) and name not in ("bql", "jnp", "special", "dict")
    return (name if usable else f"run_{name}")[:40].rstrip("_")


def _outputs(roots: Roots) -> Roots:
    """The individual parameters: the last value of each variable that reads an ETA itself."""
    everything = variables(roots.values())
    last = {v.name: v for v in everything if v.block in ("PK", "PRED")}
    direct = {v.name for v in everything if any(isinstance(p, Leaf) and p.kind == "eta" for p in parts(v.value))}
    chosen = [v for name, v in last.items() if name in direct and name.isidentifier() and name not in _IN_TABLES]
    return {("output", v.name): v for v in chosen if "DV" not in keys("column", v)}


def _log_base(mean: Expression) -> str | int | None:
    waiting = [mean]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Variable):
            waiting.append(part.value)
        elif isinstance(part, Call) and part.operator == "where":
            waiting += [operand for operand in part.operands[1:] if keys("amount", operand)]
        elif isinstance(part, Call) and part.operator in ("LOG", "LOG10") and leaves(part):
            return "e" if part.operator == "LOG" else 10
        else:
            return None
    return None
