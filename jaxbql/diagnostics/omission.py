"""What omitting the BQL records does to the estimates."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.data.captions import captions
from jaxbql.diagnostics.copies import for_each_copy
from jaxbql.errors import ModelError
from jaxbql.fitting.ascent import correct, gain
from jaxbql.fitting.curvature import enough_subjects, score_products
from jaxbql.fitting.expansion import Expansion
from jaxbql.fitting.objective import Anchored, natural_values
from jaxbql.fitting.outcome import Fit
from jaxbql.modeling.terms import SKIP, Terms
from jaxbql.outlook.tables import by_record
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CORRECTIONS = 10
_MOST_LEFT = 0.25  # of the gain in -2LL, after the corrections
_TOO_LARGE = 3  # standard errors


class OmissionImpact(Result):
    """`.table()` is by parameter; `.subjects` and `.records` give the dropped score by subject and by BQL record."""

    def __init__(self, fit: Fit) -> None:
        if fit.method not in ("m3", "m4-omit"):
            raise ModelError(
                f'omission_impact compares "m3" with "m4-omit", so it needs a fit by one of them, not {fit.method}.'
            )
        fit.require_converged("omission_impact")
        self._fit, self._m3 = fit, fit.likelihood.under("m3")
        kept, omitted = Expansion(fit, "m3"), Expansion(fit, "m4-omit")
        own, other = (kept, omitted) if fit.method == "m3" else (omitted, kept)
        self._own, self._below = own, (fit.data.rows.cens == 1) & (fit.data.rows.evid == 0)
        affected = np.bincount(fit.data.rows.subject, self._below) > 0
        if own.objective.costly:
            other.rest_on(own, affected)
        dropped = np.where(affected[:, None], kept.scores - omitted.scores, 0.0)

        # The fit's own score is zero, so the other method's is the dropped score, with one sign or the other.
        pull = dropped.sum(0) * (-1 if fit.method == "m3" else 1)
        one_step = own.natural(np.linalg.solve(other.positive_information, pull))
        estimate = own.natural(0 * pull)
        predicted, left = _corrected(fit, own, other, one_step) if pull.any() else (estimate, 0.0)
        shift = predicted - estimate
        self.subjects = pd.DataFrame(own.natural_scores(dropped), pd.Index(fit.data.ids, name="ID"), own.names)
        table = pd.DataFrame(
            {
                "estimate": estimate,
                "dropped_score": self.subjects.sum().to_numpy(),
                "predicted": predicted,
                "shift": shift,
                "shift%": 100 * shift / np.where(estimate == 0, np.nan, np.abs(estimate)),
                "shift_se": shift / own.se,
                "one_step_se": (one_step - estimate) / own.se,
                "bql_information%": 100 * (1 - np.diag(omitted.information) / np.diag(kept.information)),
            },
            pd.Index(own.names, name="parameter"),
        )
        self.trusted = bool(left < _MOST_LEFT and table["shift_se"].abs().max() < _TOO_LARGE)
        self._change = "omitting the BQL records" if fit.method == "m3" else "including the BQL records (M3)"
        super().__init__(f"Predicted effect of {self._change}", table, self._judge(table["shift_se"]), self._draw_both)

    def summary(self) -> pd.DataFrame:
        rounding = {"shift%": 1, "shift_se": 2, "one_step_se": 2, "bql_information%": 1}
        return self._table.drop(columns="shift").round(rounding)

    def _judge(self, shifts: pd.Series) -> str:
        if not self._below.any():
            return "There are no BQL records, so omitting them changes nothing."
        change, ranked = (
            self._change[0].upper() + self._change[1:],
            shifts.loc[shifts.abs().sort_values(ascending=False).index],
        )

        def listed(least: float) -> str:
            return ", ".join(f"{name} ({value:+.1f} SE)" for name, value in ranked[ranked.abs() >= least].items())

        if shifts.isna().any():
            words = "The shift could not be predicted."
        elif listed(0.95):
            words = f"{change} matters: it would move {listed(0.95)}."
        elif listed(0.5):
            words = f"{change} matters somewhat: it would move {listed(0.5)}."
        else:
            words = f"{change} changes little: no estimate would move by half a standard error."
        caution = (
            " The shift is too large for a one-step prediction to be trusted. The table corrects it, but refit with"
            " compare_methods before you rely on it."
        )
        return words if self.trusted else words + caution

    @cached_property
    def records(self) -> pd.DataFrame:
        """Each BQL record's probability given its subject's quantified records, and the score of its logarithm.

        `pull` is how far that score alone would move the estimates, in standard errors.
        """
        fit, own, focus = self._fit, self._own, np.flatnonzero(self._below)

        def edit(terms: Terms, rows: np.ndarray, which: np.ndarray) -> Terms:
            stays = (rows == copies[which]) & (which < len(focus))
            return terms._replace(role=np.where(self._below[rows] & ~stays, SKIP, terms.role))

        # After a copy that keeps each BQL record come copies that keep none, one for each subject.
        _, first, base = np.unique(fit.data.rows.subject[focus], return_index=True, return_inverse=True)
        copies = np.append(focus, focus[first])
        results = for_each_copy(fit, self._m3.terms, fit.data.rows.subject[copies], edit)
        value, score = (part[: len(focus)] - part[len(focus) + base] for part in results)
        score = score @ own.point.jacobian
        pull = np.sqrt((score * np.linalg.solve(own.positive_information, score.T).T).sum(1))
        columns = {"probability": np.exp(np.minimum(value, 0)), "pull": pull}
        columns |= {f"score {name}": entry for name, entry in zip(own.names, own.natural_scores(score).T, strict=True)}
        place = np.cumsum(self._below) - 1
        return by_record(fit.data, {name: np.append(entry, 0)[place] for name, entry in columns.items()}, self._below)

    def _draw_both(self, figure: "Figure") -> None:
        title, time = f"Effect of {self._change}", captions(self._fit.data).time
        parameter_plots.omission(figure, self._table["shift_se"], self.records, title, time)


def _corrected(fit: Fit, own: Expansion, other: Expansion, one_step: np.ndarray) -> tuple[np.ndarray, float]:
    """The prediction after a few steps along the score that remains at `one_step`, and the gain that is still left.

    One step alone can be off by half, mostly for variances. The corrections reuse the nodes and form no Hessian.
    """
    space = fit.model.space
    objective = replace(other.objective, space=space, integrator=Anchored(other.integrates, anywhere=True))
    start = objective(fit.model.to_vector(), other.point.placement)
    point = objective(fit.model.to_vector(fit.estimates | dict(zip(own.names, one_step, strict=True))), start.placement)
    point = correct(objective, point if point.value > start.value else start, _CORRECTIONS).point
    values = dict(zip(fit.estimates, natural_values(space, point.z)[0], strict=True))
    # Under a fixed rule the estimates are not the exact optimum, and that gap is no effect of the BQL records.
    gap = own.natural(np.linalg.solve(own.positive_information, own.point.gradient)) - own.natural(0 * one_step)
    left = gain(objective, point, score_products(objective, point)) if enough_subjects(point) else 0.0
    return np.array([values[name] for name in own.names]) - (0 if fit.refined else gap), left


def omission_impact(fit: Fit) -> OmissionImpact:
    """From an M3 or `m4-omit` fit, predict the other method's estimates from the dropped score, without refitting."""
    return OmissionImpact(fit)
