"""How the stream scores each observation: its endpoint, that endpoint's law, and whether it is censored."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from jaxbql.data.names import HEADERS
from jaxbql.nonmem.declarations import Matrix
from jaxbql.nonmem.event_table import EventTable
from jaxbql.nonmem.expressions import (
    Call,
    Expression,
    Leaf,
    Variable,
    call,
    from_data,
    keys,
    leaves,
    parts,
    reads_only,
    rewritten,
    variables,
)
from jaxbql.nonmem.kinetics import Roots
from jaxbql.nonmem.on_rows import Values, reach
from jaxbql.nonmem.residual import normal_law, spread_of
from jaxbql.nonmem.stream import Stream

MOST_ENDPOINTS = 12
_AFTER_KINETICS = ("ERROR", "PRED")
_GUARD = 2e-6  # streams add up to this much to a probability, to keep its logarithm finite
_SAME_LIMIT = 1e-10  # of the sizes of the terms that a limit is computed from

Probe = Callable[[int, dict[Expression, float] | None], Values]  # values at one of several sets of inputs


class Scoring(NamedTuple):
    laws: Roots  # by role and DVID: the arguments of `Normal`, or else "log_prob"
    dvid: np.ndarray
    cens: np.ndarray
    limit: np.ndarray  # NaN on the rows that are not censored
    column: str  # that tells the endpoints apart, if any does


def specialised(
    value: Expression, table: EventTable, columns: Collection[str], rows: np.ndarray, blocks: Collection[str]
) -> Expression:
    """With a constant for every part that reads only these columns and is the same on all these rows."""
    values = Values(table.size, table.read)

    def fold(part: Expression, _: Variable | None) -> Expression:
        if isinstance(part, Variable) and part.value in (0, 1) and part.block in blocks:  # a switch, as in H1 = 0
            return part.value
        if leaves(part) and reads_only(part, "column") and all(name in columns for name in keys("column", part)):
            distinct = np.unique(values(part)[rows])
            if len(distinct) == 1 and np.isfinite(distinct[0]):
                return distinct[0].item()
        return part

    return rewritten({0: value}, fold, blocks)[0]


class Scorer:
    def __init__(
        self, stream: Stream, table: EventTable, sigma: Matrix, y: Expression, flag: Expression, line: int
    ) -> None:
        """`flag` is F_FLAG: 0 where `y` is a prediction, 1 where it is a likelihood and 2 where -2 log of one."""
        self._stream, self._table, self._sigma, self._y, self._flag, self._line = stream, table, sigma, y, flag, line
        kinds = Values(table.size, table.read)(flag) if from_data(flag) else np.nan
        self._kind = np.where(table.observed & ~table.restored, kinds, -1)
        if not np.isin(self._kind, (-1, 0, 1, 2)).all():
            raise stream.error(line, "F_FLAG must be 0, 1 or 2, by the data alone. Let a data item decide it.")
        self._selectors = {"DV", "EVID", "MDV", *keys("column", flag)}
        if table.restored.any():  # those rows take the measured records' law, whatever the code does for imputed ones
            self._selectors |= set(HEADERS["blq"])

    def scoring(self, probe: Probe) -> Scoring:
        table, column = self._table, self._endpoint_column()
        codes = table.columns[column] if column else np.ones(table.size)
        cens, limit = table.restored.astype(int), table.limit.copy()
        endpoints: list[tuple[int, np.ndarray, dict[str, Expression]]] = []
        for code in np.unique(codes[table.observed]):
            own = table.observed & (codes == code)
            measured, others = own & (self._kind == 0), own & (self._kind > 0)
            if measured.any():
                law = self._normal(column, measured)
                side, at = self._censoring(law, others, probe)
                cens, limit, others = cens + side, np.where(side != 0, at, limit), others & (side == 0)
                endpoints.append((int(code), own & ~others, law))
            elif (own & table.restored).any():
                raise table.error(own & table.restored, "no measured record is like this BQL one. Remove it.")
            for kind in np.unique(self._kind[others]):
                rows = others & (self._kind == kind)
                y = specialised(self._y, table, (self._selectors | {column}) - {"DV"}, rows, _AFTER_KINETICS)
                endpoints.append((int(code), rows, {"log_prob": call("LOG", y) if kind == 1 else call("/", y, -2.0)}))

        numbers = [code for code, _, _ in endpoints]
        if len(set(numbers)) < len(numbers) or min(numbers) < 0:
            numbers = list(range(1, len(numbers) + 1))
        dvid = np.where(np.isin(codes, numbers), codes, numbers[0])
        laws: Roots = {}
        for number, (_, rows, law) in zip(numbers, endpoints, strict=True):
            dvid[rows] = number
            laws |= {(role, number): part for role, part in law.items()}
        return Scoring(laws, dvid, cens, limit, column)

    def _normal(self, column: str, rows: np.ndarray) -> dict[str, Expression]:
        y = specialised(self._y, self._table, self._selectors | {column}, rows, _AFTER_KINETICS)
        law = normal_law(y, self._sigma)
        if len(law) == 1:
            raise self._stream.error(
                self._line, f"Y has no residual error for {self._table.place(rows)}. Add an EPS, or set F_FLAG."
            )
        if "DV" in keys("column", *law.values()):
            raise self._stream.error(
                self._line, "the prediction or its error depends on DV itself. Write that likelihood with F_FLAG = 1."
            )
        return law

    def _endpoint_column(self) -> str:
        """The column, if any, by which the code after $PK chooses what is predicted."""
        table, rows = self._table, self._table.observed & ~self._table.restored
        own = [v for v in variables([self._y, self._flag]) if v.block in _AFTER_KINETICS]
        read = {part.key for v in own for part in parts(v.value) if isinstance(part, Leaf) and part.kind == "column"}
        for name in sorted(read - {"DV", "TIME", "ID"}, key=lambda name: (name != "DVID", name != "CMT", name)):
            codes = table.columns[name]
            distinct = np.unique(codes[rows])
            if not 1 < len(distinct) <= MOST_ENDPOINTS or (distinct % 1).any() or abs(distinct).max() > 1e6:
                continue
            if name not in ("DVID", "CMT") and not np.diff(codes[rows])[np.diff(table.subject[rows]) == 0].any():
                continue
            if len({self._signature(name, rows & (codes == code)) for code in distinct} - {None}) > 1:
                return name
        return ""

    def _signature(self, column: str, rows: np.ndarray) -> frozenset[Leaf] | None:
        """What is predicted on these rows; None if they may be censored records of another endpoint."""
        if (measured := rows & (self._kind == 0)).any():
            y = specialised(self._y, self._table, self._selectors | {column}, measured, _AFTER_KINETICS)
            mean = normal_law(y, self._sigma)["mean"]
            return frozenset(leaf for leaf in leaves(mean) if leaf.kind in ("amount", "theta"))
        return None if self._phis(rows) else frozenset()

    def _phis(self, rows: np.ndarray) -> dict[Call, np.ndarray]:
        """Each use of PHI that affects Y on some of these rows, and on which."""
        reached = reach([(self._y, rows)], Values(self._table.size, self._table.read))
        return {
            part: on for part, on in reached.items() if isinstance(part, Call) and part.operator == "PHI" and on.any()
        }

    def _censoring(self, law: dict[str, Expression], rows: np.ndarray, probe: Probe) -> tuple[np.ndarray, np.ndarray]:
        """CENS and the limit, on those `rows` whose likelihood is the probability that `law` gives to one side of it.

        That is tested on numbers, so that it does not matter how the stream spells it.
        """
        cens, limit = np.zeros(len(rows), int), np.full(len(rows), np.nan)
        phis = self._phis(rows)
        alone = sum(phis.values()) == 1
        for phi, own in phis.items():
            forced = np.array([[0.3], [0.6]])
            y = np.array([probe(k, {phi: chance})(self._y) for k, chance in enumerate(forced[:, 0])])
            with np.errstate(all="ignore"):
                chance = np.where(self._kind == 2, np.exp(-y / 2), y)
                sign = (abs(chance - forced) < _GUARD).all(0).astype(int) - (abs(1 - chance - forced) < _GUARD).all(0)
                wanted = law["mean"], spread_of(law), phi.operands[0]
                mean, sd, z = np.array([[probe(k, None)(part) for k in range(3)] for part in wanted])
                for side in (1, -1):
                    limits = mean + side * sign * sd * z
                    steady = np.ptp(limits, axis=0) <= _SAME_LIMIT * (abs(mean) + abs(limits)).min(0)
                    found = own & alone & (sign != 0) & steady & (cens == 0)
                    cens[found], limit[found] = side, [float(f"{value:.11g}") for value in limits[0, found]]
        return cens, limit
