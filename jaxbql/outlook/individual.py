"""`individuals`: each subject's random effects, outputs and exposure, given its records."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.data.sources import Source
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.at_nodes import NodeValues
from jaxbql.likelihood.effects import Effects
from jaxbql.modeling.model import Model
from jaxbql.outlook import conditioning
from jaxbql.outlook.binding import caution, refuse_taken
from jaxbql.outlook.conditioning import Posterior, interval_levels, typical_error
from jaxbql.outlook.exposure import Exposure, Key
from jaxbql.quadrature.refinement import FEW_SUBJECTS
from jaxbql.quadrature.weighted import Sample, Weights
from jaxbql.report import subject_plots
from jaxbql.report.result import Result
from jaxbql.runtime.devices import in_parallel
from jaxbql.runtime.jaxprs import shape_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ["mode", "mean", "sd", "lower", "median", "upper"]
_FEW_SUBJECTS_TOLERANCE = 0.002
_MOST_DRAWS, _MOST_DRAWN = 100_000, 20_000_000  # for one subject, and in all
_PLOTTED_DRAWS = 2000


class Individuals(Result):
    """`.table()` has a row for each subject and quantity. `.draws(n)` gives conditional draws of them all."""

    def __init__(self, source: Model | Fit, data: Source | Data | None, level: float, window: object) -> None:
        self._levels, self._posterior = interval_levels(level), Posterior(source, data)
        study, x = self._posterior.study, self._posterior.x
        self._effects, self._outputs = Effects(study), NodeValues(study, x)
        self._exposure = None if window is None else Exposure(study, x, window)
        self._effect_names = [f"eta({name})" for name in self._effects.names]
        refuse_taken(study, ["ID", "draw", *self._effect_names, *getattr(self._exposure, "names", ())], "individuals")
        if not (study.effects or study.snapshot.named or self._exposure):
            raise ModelError(f"{study.model.name}() has no random effect and no output. Return law, dict(cl=cl).")

        by_record = sum(bool(shape_of(var)) for var in study.snapshot.named.values())
        self._slots = study.effects + len(study.snapshot.named) + by_record * self._outputs.slots
        self._slots += self._exposure.values.slots if self._exposure else 0
        self._tolerance = conditioning.COSTLY_TOLERANCE if self._posterior.costly else conditioning.TOLERANCE
        first = conditioning.FIRST_POINTS
        if study.data.n_subjects < FEW_SUBJECTS:  # who can afford more
            self._tolerance = conditioning.TOLERANCE if self._posterior.costly else _FEW_SUBJECTS_TOLERANCE
            first *= 4
        summaries, errors = self._posterior.summarised(self._summarise, self._slots, first=first)

        keys = [key for own, _ in summaries.values() for key in own]
        self._numbered = {key.name for key in keys if key.number > 1}
        self._numbered |= {name for name, k in zip(self._effect_names, self._effects.occasions, strict=True) if k}
        table = pd.DataFrame(np.vstack([values for _, values in summaries.values()]), columns=_COLUMNS)
        table.insert(0, "ID", study.data.ids.repeat([len(own) for own, _ in summaries.values()]))
        table.insert(1, "name", list(map(self._label, keys)))
        if np.isfinite(times := [key.time for key in keys]).any():
            table["TIME"] = times
        self._names = np.array([key.name for key in keys])
        verdict = (
            f"Intervals hold {100 * level:g}% of each subject's distribution, given its records and the population's "
            f"parameters. The numerical error is about {100 * self._tolerance:g}% of an SD or less."
        )
        verdict += self._posterior.caution(errors) + (self._exposure.caution if self._exposure else "")
        integrated = table["ID"].isin(study.data.ids[np.isfinite(errors)])
        if undefined := table["name"][integrated & table["median"].isna()].unique().tolist():
            verdict += f" The model gives no finite {', '.join(undefined[:5])} for some subjects, which are NaN."
        super().__init__("Individual effects and outputs", table, verdict + caution(source), self._draw_all)

    def _label(self, key: Key) -> str:
        return f"{key.name}[{key.number}]" if key.name in self._numbered else key.name

    def _quantities(self, subjects: np.ndarray, nodes: list[np.ndarray]) -> list[dict[Key, np.ndarray]]:
        """Each subject's, at its nodes (d, n)."""
        effects, study, time = self._effects, self._posterior.study, self._posterior.data.rows.time
        root, found = effects.root(self._posterior.x), []
        for subject, u in zip(subjects, nodes, strict=True):
            each = zip(self._effect_names, effects.occasions, effects.first_rows[subject], root @ u, strict=True)
            found.append({Key(name, k or 1, time[row] if k else np.nan): own for name, k, row, own in each if row >= 0})
        if study.snapshot.named:
            for subject, own, outputs in zip(subjects, found, self._outputs("outputs", subjects, nodes), strict=True):
                slots, rows = self._outputs.records(subject)
                for name, values in zip(study.snapshot.named, outputs, strict=True):
                    if values.ndim > 1:
                        own |= _where_it_changes(name, values[slots], time[rows])
                    else:
                        own[Key(name)] = values
        if self._exposure:
            found = [own | more for own, more in zip(found, self._exposure.at_nodes(subjects, nodes), strict=True)]
        return found

    def _summarise(
        self, subjects: np.ndarray, samples: list[Sample]
    ) -> list[tuple[tuple[list[Key], np.ndarray], float]]:
        modes = self._posterior.modes[subjects]
        nodes = [np.hstack([mode[:, None], sample.u]) for mode, sample in zip(modes, samples, strict=True)]

        def one(pair: tuple[dict[Key, np.ndarray], Sample]) -> tuple[tuple[list[Key], np.ndarray], float]:
            quantities, sample = pair
            weights = Weights(sample.log_weight, sample.first)
            values = np.array(list(quantities.values())).reshape(len(quantities), 1 + len(sample.first))
            moments, moment_errors = weights.moments(values[:, 1:])
            quantiles, errors = weights.quantiles(values[:, 1:], self._levels)
            summary = np.hstack([values[:, :1], moments, quantiles])
            return (list(quantities), summary), typical_error(moment_errors, errors) / self._tolerance

        return in_parallel(one, list(zip(self._quantities(subjects, nodes), samples, strict=True)))

    def draws(self, n: int = 100, seed: int | None = 0) -> pd.DataFrame:
        """`n` rows for each subject, drawn from its conditional distribution, with a column for each quantity."""
        most = min(_MOST_DRAWS, _MOST_DRAWN // self._posterior.data.n_subjects)
        if not isinstance(n, int | np.integer) or not 1 <= n <= most:
            raise ModelError(f"n is {n!r}. Give a whole number from 1 to {most:,}.")
        return self._table_at(self._posterior.draws(n, np.random.default_rng(seed)))

    def _table_at(self, u: np.ndarray) -> pd.DataFrame:
        ids, n = self._posterior.data.ids, u.shape[2]
        columns = {label: np.full((len(ids), n), np.nan) for label in self._table["name"].unique()}
        for subjects in conditioning.in_groups(np.arange(len(ids)), max(n, 256) * self._slots):
            for subject, quantities in zip(subjects, self._quantities(subjects, list(u[subjects])), strict=True):
                for key, values in quantities.items():
                    if (label := self._label(key)) in columns:
                        columns[label][subject] = values
        table = {"ID": ids.repeat(n), "draw": np.tile(np.arange(n), len(ids))}
        return pd.DataFrame(table | {label: values.ravel() for label, values in columns.items()})

    def summary(self) -> pd.DataFrame:
        """For a few subjects the table. For more, each quantity across them, with the subjects' own spread."""
        if len(self._table) <= 48:
            return self._table
        groups = self._table.assign(variance=self._table["sd"] ** 2).groupby(self._names, sort=False)
        table = groups.agg(
            subjects=("ID", "nunique"), mean=("mean", "mean"), lowest=("median", "min"), highest=("median", "max")
        )
        table.insert(2, "sd", np.sqrt(groups["mean"].var(ddof=0) + groups["variance"].mean()))
        table.insert(3, "sd_of_modes", groups["mode"].std())
        return table.rename_axis("name")

    def _draw_all(self, figure: "Figure") -> None:
        count = -(-_PLOTTED_DRAWS // self._posterior.data.n_subjects)
        draws = self._table_at(self._posterior.draws(count, np.random.default_rng(0), rough=True))
        prior = np.linalg.norm(self._effects.root(self._posterior.x), axis=1)
        panels = {
            name: (draws[rows["name"].unique()].to_numpy().ravel(), rows["mode"].to_numpy())
            for name, rows in self._table.groupby(self._names, sort=False)
        }
        subject_plots.distributions(figure, panels, dict(zip(self._effect_names, prior, strict=True)))


def _where_it_changes(name: str, values: np.ndarray, times: np.ndarray) -> dict[Key, np.ndarray]:
    """An output's values (records, nodes) on the first record, and on each on which it takes new ones."""
    new = np.flatnonzero(np.append(True, (values[1:] != values[:-1]).any(1))[: len(values)])
    return {Key(name, number, times[record]): values[record] for number, record in enumerate(new, 1)}


def individuals(
    fit: Model | Fit,
    data: Source | Data | None = None,
    level: float = 0.9,
    *,
    window: tuple[float, float] | None = None,
) -> Individuals:
    """Each subject's mode, mean, SD and interval of every random effect and output, given its records.

    `data` may hold new subjects. Censored records count by their probability, whatever method made the fit.
    `window=(start, end)` adds the AUC, Cmax, Cmin and Ctrough of each endpoint's prediction over those times.
    """
    return Individuals(fit, data, level, window)
