"""Variables that keep their value from the record before. Where it follows from the data, it becomes a column."""

import numpy as np

from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import Expression, Leaf, Variable, keys, leaves, parts, reads_only, variables
from jaxbql.nonmem.on_rows import Values, reach
from jaxbql.nonmem.program import Program
from jaxbql.nonmem.syntax import calling_protocol

_RANDOM = ("eta", "eps", "amount", "state")
_STALE = (0.0, 1e3 * np.pi)  # two stand-ins for what the subject before has left behind


def carried_values(
    program: Program, table: EventTable, roots: list[tuple[Expression, np.ndarray]]
) -> dict[Leaf, Expression]:
    """What stands for each "carried" leaf of the roots, which come with the rows on which they matter."""
    reached = reach(roots, Values(table.size, table.read))
    replacements: dict[Leaf, Expression] = {}
    for name, how in keys("carried", *(root for root, _ in roots)):
        leaf, last = Leaf("carried", (name, how)), program.known.get(name)
        users = [v for v in variables(root for root, _ in roots) if leaf in parts(v.value)]
        line = users[0].line if users else program.stream.records[-1].line
        if not reached[leaf].any():
            replacements[leaf] = 0.0
        elif last is None:
            users = users or [Variable(name, 0.0, "PK", program.stream.required("SUBROUTINES").line)]
            raise program.stream.error(users[0].line, f"{name} is needed, but nothing sets it. Set it.")
        elif name == "Y":
            raise program.stream.error(line, f"Y is not set for {table.place(reached[leaf])}. Add an ELSE.")
        elif how == "unset" and name not in program.recursive and any(each.kind in _RANDOM for each in leaves(last)):
            replacements[leaf] = 0.0  # NM-TRAN's rule for a random variable whose conditions all fail
        else:
            usual, other = (_before(program, table, name, line, stale) for stale in _STALE)
            if (unclear := reached[leaf] & (usual != other)).any():
                raise program.stream.error(
                    line,
                    f"{name} is not set for {table.place(unclear)}, so it would keep another subject's value. Give it "
                    f"a first value, as in IF (NEWIND.NE.2) {name} = 0.",
                )
            replacements[leaf] = table.add(f"LAST_{name}".replace("(", "_").replace(",", "_").rstrip(")"), usual)
    return replacements


def _before(program: Program, table: EventTable, name: str, line: int, stale: float) -> np.ndarray:
    """The variable's value at the end of the record before each one."""
    names = [name]
    for each in names:
        last = program.known.get(each)
        if not (isinstance(last, Variable) and _follows_from_data(program, last)):
            raise program.stream.error(
                line,
                f"{name} is carried from one record to the next, and depends on a parameter, on DV or on when NONMEM "
                "calls its code. Set it on every record, or make it a data item or a compartment.",
            )
        names += [other for other, _ in keys("carried", last) if other not in names]

    before = {each: np.full(table.size, stale) for each in names}
    for _ in range(np.bincount(table.subject).max()):  # each pass settles at least one more record of every subject
        values = Values(table.size, lambda leaf: before[leaf.key[0]] if leaf.kind == "carried" else table.read(leaf))
        after = {each: np.where(table.first, stale, np.roll(values(program.known[each]), 1)) for each in names}
        if all(np.array_equal(after[each], before[each], equal_nan=True) for each in names):
            break
        before.update(after)
    return np.nan_to_num(before[name])


def _follows_from_data(program: Program, last: Variable) -> bool:
    calls = program.known.get("CALLFL") is not None or any(map(calling_protocol, program.stream.all(last.block)))
    inside_solver = any(line.number == last.line for record in program.stream.all("DES") for line in record.lines)
    return reads_only(last, "column", "carried") and "DV" not in keys("column", last) and not (calls or inside_solver)
