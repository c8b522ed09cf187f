"""`Run.check`: the converted model and data against what NONMEM itself reported."""

import math
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.likelihood.effects import Effects
from jaxbql.likelihood.marginal import Likelihood
from jaxbql.likelihood.prediction import Predicted, kernel_vector
from jaxbql.modeling.model import Model
from jaxbql.nonmem import approximations
from jaxbql.nonmem.datafile import as_numbers
from jaxbql.nonmem.estimation import Estimation
from jaxbql.nonmem.results import Results, rounding
from jaxbql.nonmem.translation import Translation
from jaxbql.quadrature.modes import Peak
from jaxbql.quadrature.refinement import nearest_modes
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OBJECTIVE = 0.1
_THREE_DIGITS = 1.0  # what the objective may rise by, where the estimates are rounded so far
_MODES = 0.05  # of each random effect's SD
_OWN_DIGITS = 6  # of our solver
_SAMPLING = 4  # SDs of a sampled objective over its last iterations
_LAST_ITERATIONS = 10
_FLAT, _FEW = 3.0, 0.1  # a posterior SD, in prior SDs; and the most subjects that may be set aside, as a share
_MOST_MODES, _BY_NO_CHANCE = 10, 0.005  # so few to choose from, and so close a match, that it is hardly luck


class _Row(NamedTuple):
    check: str
    nonmem: float
    jaxbql: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return bool(abs(self.jaxbql - self.nonmem) <= self.allowed)


class Check(Result):
    """`.passed` is true if there was something to compare besides counts, and all of it agrees.

    For PRED and the modes, the table has the record or subject whose difference is the largest share of its allowance.
    """

    def __init__(
        self, translation: Translation, model: Model, data: Data, results: Results, estimation: Estimation
    ) -> None:
        self._translation, self._results, self._data, self.method = translation, results, data, estimation.name
        self._panels: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        table, compartments = translation.table, translation.compartments
        own = dict(records=table.size, observations=int((data.rows.evid == 0).sum()), subjects=data.n_subjects)
        rows = [_Row(name, count, own[name], 0) for name, count in results.counts.items()]

        if translation.interacts and not estimation.interaction and estimation.comparable:
            model = approximations.without_interaction(model, "CENS" in data.columns)
        self._likelihood, self._x = Likelihood(model, data), kernel_vector(model, None)
        self._solver_error = 0.0
        if compartments and any(role == "change" for role, _ in translation.roots):
            self._solver_error = 10.0 ** -min(compartments.digits or _OWN_DIGITS, _OWN_DIGITS)
        self._explanation = ""
        compared = self._predictions() if results.estimates else []
        if self.method in ("FO", "FOCE", "FOCEI", "Laplace"):
            compared += self._at_modes(estimation)
        else:
            compared += self._objective(estimation)

        rows += compared
        self.passed = bool(compared) and all(row.agrees for row in rows)
        frame = pd.DataFrame(rows, columns=_Row._fields).astype(dict.fromkeys(_Row._fields[1:], float))
        frame.insert(3, "difference", frame["jaxbql"] - frame["nonmem"])
        frame["agrees"] = [row.agrees for row in rows]
        verdict = self._judge(rows, bool(compared), estimation)
        super().__init__("Check against NONMEM's output", frame.set_index("check"), verdict, self._draw_pairs)

    @cached_property
    def ofv(self) -> float:
        """Under the run's own approximation, which sets it at once; after any other method, the exact value."""
        return approximations.exact(self._likelihood)[0]

    def summary(self) -> pd.DataFrame:
        table = self._table.astype(object)
        table[["nonmem", "jaxbql"]] = self._table[["nonmem", "jaxbql"]].map(lambda value: f"{value:.8g}")
        table[["difference", "allowed"]] = self._table[["difference", "allowed"]].map(lambda value: f"{value:.2g}")
        return table.assign(agrees=np.where(self._table["agrees"], "yes", "NO"))

    def _predictions(self) -> list[_Row]:
        table, data, study, x = self._translation.table, self._data, self._likelihood.study, self._x
        found = self._results.table_with("PRED", table.size)
        measured = ~np.isnan(data.rows.dv) & study.scaled  # on the others, NONMEM's PRED is a likelihood
        if found is None or not measured.any():
            return []
        cells = found[1]["PRED"].iloc[table.lines.get_indexer(data.frame.index[data.rows.position[measured]])]
        # NONMEM used the estimates in full, so each is moved by what rounding may have taken from it.
        typical = len(study.model.theta)
        with np.errstate(divide="ignore"):
            unit = 0.5 * 10.0 ** (np.floor(np.log10(abs(x[:typical]))) + 1 - self._results.digits)
        moved = x + np.eye(typical + 1, len(x), -1) * np.append(0, unit)[:, None]
        at_zero = np.zeros((len(moved), data.n_subjects, max(study.effects, 1)))
        ours, *others = Predicted(study, moved, at_zero).value[:, measured]
        theirs = as_numbers(cells)
        scale = pd.Series(abs(theirs)).groupby(data.rows.dvid[measured]).transform("median").to_numpy()
        allowed = rounding(cells) + sum(abs(each - ours) for each in others) + 1e-12 * scale
        allowed += 10 * self._solver_error * (abs(theirs) + scale)
        self._panels["PRED"] = theirs, ours
        worst = _worst(theirs, ours, allowed)
        line = data.frame.index[data.rows.position[measured][worst]]
        return [_Row(f"PRED (worst of {len(ours):,}: line {line})", theirs[worst], ours[worst], allowed[worst])]

    def _objective(self, estimation: Estimation) -> list[_Row]:
        if self._results.ofv is None or self._results.estimates is None or not estimation.comparable:
            return []
        return [_Row(f"objective ({self.method})", self._results.ofv, self.ofv, self._allowance())]

    def _at_modes(self, estimation: Estimation) -> list[_Row]:
        """Sets `ofv`. The search for each mode starts at NONMEM's, or at zero as NONMEM's own does."""
        likelihood, x, study = self._likelihood, self._x, self._likelihood.study
        effects = Effects(study)
        root, theirs = effects.root(x), self._their_modes(effects) if estimation.at_modes else None
        start = np.zeros((self._data.n_subjects, max(study.effects, 1)))
        if theirs is not None:
            start = np.linalg.solve(root, np.nan_to_num(theirs).T).T
        peak, rows = nearest_modes(likelihood.engine, x, start), []
        if theirs is not None and (known := ~np.isnan(theirs)).any():
            ours, sd = peak.centre @ root.T, np.broadcast_to(np.linalg.norm(root, axis=1), theirs.shape)
            self._panels["modes"] = theirs[known], ours[known]
            worst = _worst(theirs[known], ours[known], _MODES * sd[known])
            subject, effect = np.argwhere(known)[worst]
            name = f"modes (worst: {effects.labels[effect]} of ID {self._data.ids[subject]})"
            rows.append(_Row(name, theirs[subject, effect], ours[subject, effect], _MODES * sd[subject, effect]))

        each = approximations.objective(self.method, likelihood, x, peak)
        self.ofv = float(each.sum())
        for row in self._objective(estimation):
            if not row.agrees and self.method != "FO" and study.effects:
                row = self._without_flat_modes(row, each, peak)
                if theirs is None and not self._explanation:
                    row = self._at_other_modes(row, each)
            rows.append(row)
        return rows

    def _without_flat_modes(self, row: _Row, each: np.ndarray, peak: Peak) -> _Row:
        """At a mode with almost no curvature, the logarithm of that curvature moves with the last digit of anything."""
        flat = np.linalg.norm(np.nan_to_num(peak.scale), 2, axis=(1, 2)) > _FLAT
        if not flat.any() or flat.mean() > _FEW:
            return row
        theirs, ids = self._results.objectives(len(each)), ", ".join(map(str, self._data.ids[flat]))
        self._explanation = f" The mode of ID {ids} is almost flat, so that its objective is not determined."
        if theirs is None:
            self._explanation += " With the run's .phi file, the other subjects could be compared."
            return row
        self._explanation += f" With it, ours is {row.jaxbql:.3f} and NONMEM's {row.nonmem:.3f}."
        return _Row(f"objective ({self.method}, without ID {ids})", theirs[~flat].sum(), each[~flat].sum(), row.allowed)

    def _at_other_modes(self, row: _Row, each: np.ndarray) -> _Row:
        """Without NONMEM's modes, see whether it had the best of every subject's but for one or two."""
        likelihood, x = self._likelihood, self._x
        peaks = (nearest_modes(likelihood.engine, x, u) for u in approximations.further_starts(likelihood, x))
        found = np.array([each, *(approximations.objective(self.method, likelihood, x, peak) for peak in peaks)])
        best = np.nanmin(found, axis=0, initial=np.inf)
        rises = {
            (round(float(found[at] - best[at[1]]), 3), int(at[1]))
            for at in zip(*np.nonzero(found > best + _OBJECTIVE), strict=True)
        }
        least = sorted(rises)[:_MOST_MODES]
        for choice in [(), *combinations(least, 1), *combinations(least, 2)]:
            subjects, ours = [subject for _, subject in choice], best.sum() + sum(rise for rise, _ in choice)
            if abs(ours - row.nonmem) < _BY_NO_CHANCE and len(set(subjects)) == len(choice):
                but = f", but for ID {' and '.join(map(str, self._data.ids[subjects]))}" if choice else ""
                self._explanation = (
                    f" Some subjects have several modes, and NONMEM's objective is that at each one's best{but}. "
                    f"At the modes that our search reaches from zero, it is {row.jaxbql:.3f}."
                )
                return _Row(f"objective ({self.method}, at other modes)", row.nonmem, ours, _BY_NO_CHANCE)
        return row

    def _their_modes(self, effects: Effects) -> np.ndarray | None:
        """(subjects, draws) as `effects` lists them, and NaN where NONMEM has none."""
        translation, data = self._translation, self._data
        modes = self._results.modes(translation.table.first) if self._results.estimates and effects.names else None
        if modes is None or len(modes) != data.n_subjects:
            return None
        declared = {
            name: (k, each.block)
            for each in translation.effects
            for name, k in zip(each.names, each.numbers, strict=True)
        }
        records = translation.table.lines.get_indexer(data.frame.index[data.rows.position])
        columns = []
        for name, first_rows in zip(effects.names, effects.first_rows.T, strict=True):
            number, block = declared[name]
            repeats = translation.occasions.get(block.starts[0])
            repeat = 0 if repeats is None else repeats[records[first_rows]]
            numbers = number + np.array(block.starts)[repeat] - block.starts[0]
            columns.append(np.where(first_rows >= 0, modes[np.arange(len(modes)), numbers - 1], np.nan))
        return np.array(columns).T

    def _allowance(self) -> float:
        allowed = _THREE_DIGITS if self._results.digits <= 3 else _OBJECTIVE
        if self.method == "IMP":
            last = self._results.history[-_LAST_ITERATIONS:]
            noise = last.std(ddof=1) if len(last) > 2 else math.sqrt(self._data.n_subjects) / 10
            allowed += _SAMPLING * noise
        return allowed

    def _judge(self, rows: list[_Row], compared: bool, estimation: Estimation) -> str:
        if failed := [row.check for row in rows if not row.agrees]:
            advice = self._explanation or " First see that the stream, the data and the results belong to one run."
            return f"CHECK FAILED: the converted run differs from NONMEM's in {', '.join(failed)}.{advice}"
        if not compared:
            lack = (
                "no results were found"
                if self._results.estimates is None
                else f"{self.method} gives no objective to compare"
            )
            return (
                f"CHECK FAILED: nothing proves the conversion, since {lack}. Name the listing with results= or "
                "--results, or add a $TABLE with PRED or an evaluation step to the run."
            )
        kinds = [row.check.split(" (")[0] if row.allowed else "counts" for row in rows]
        names = " and ".join(", ".join(dict.fromkeys(kinds)).rsplit(", ", 1))
        rest = "" if estimation.comparable else f" The objective of {self.method} has no counterpart to compare."
        return f"The converted run reproduces NONMEM's {names}.{rest}{self._explanation}"

    def _draw_pairs(self, figure: "Figure") -> None:
        table = self._table[self._table["allowed"] > 0]
        shares = (table["difference"].abs() / table["allowed"]).rename(lambda name: name.split(" (")[0])
        parameter_plots.agreement(figure, shares, self._panels)


def _worst(theirs: np.ndarray, ours: np.ndarray, allowed: np.ndarray) -> int:
    return int(np.nan_to_num(abs(ours - theirs) / np.maximum(allowed, 1e-300), nan=np.inf).argmax())
