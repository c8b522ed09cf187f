"""`forecast`: a patient's predictions and further measurements, given the samples so far."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.data.captions import captions
from jaxbql.data.sampling import sampling_rows
from jaxbql.data.sources import Source
from jaxbql.fitting.intervals import normal_quantile
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.at_nodes import NodeValues
from jaxbql.likelihood.covariates import endpoint_labels
from jaxbql.likelihood.engine import build
from jaxbql.likelihood.methods import refuse_rows
from jaxbql.likelihood.study import Study
from jaxbql.likelihood.tracing import Outputs
from jaxbql.modeling.correlations import Decay
from jaxbql.modeling.model import Model
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import CENSORED, SKIP, Family, Terms
from jaxbql.outlook import conditioning, measurement, timing
from jaxbql.outlook.binding import caution
from jaxbql.outlook.carryover import carried_over
from jaxbql.outlook.conditioning import Posterior, interval_levels, typical_error
from jaxbql.outlook.exposure import MOST_ROWS
from jaxbql.outlook.tables import by_record
from jaxbql.quadrature.weighted import Sample, Weights
from jaxbql.report import subject_plots
from jaxbql.report.result import Result
from jaxbql.runtime.devices import in_parallel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("lower", "median", "upper", "DV_lower", "DV_median", "DV_upper", "P_BQL")
_SPREADS = 0.3, 1.0  # a forecast's CV, between which the tolerance narrows so as to hold the relative error


class _Forecaster:
    """One subject's rows of the table, from its nodes."""

    def __init__(self, source: Model | Fit, posterior: Posterior, levels: np.ndarray) -> None:
        self._posterior, self._levels = posterior, levels
        self.study = Study(posterior.study.model, *sampling_rows(posterior.data), roomy=True, like=posterior.study)
        self.values = NodeValues(self.study, posterior.x)
        self.limits = _limits(self.study.data, source.data if isinstance(source, Fit) else None)
        self._tolerance = conditioning.COSTLY_TOLERANCE if posterior.costly else conditioning.TOLERANCE

    def __call__(self, subjects: np.ndarray, samples: list[Sample]) -> list[tuple[np.ndarray, float]]:
        nodes = [sample.u for sample in samples]
        parts = self.values("parts", subjects, nodes)
        scaled = all(isinstance(family, Scaled) for family in self.study.families.values())
        means = [None] * len(nodes) if scaled else self.values("predictions", subjects, nodes)
        return [self._one(*each) for each in zip(subjects, samples, parts, means, strict=True)]

    @np.errstate(invalid="ignore", divide="ignore")
    def _one(
        self, subject: int, sample: Sample, outputs: Outputs, means: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        (slots, rows), bucket = self.values.records(subject), self.values.bucket(subject)
        families, endpoint = list(bucket.snapshot.families.values()), self.study.endpoint[rows]
        generator, shape = (
            np.random.default_rng(self._posterior.engine.keys[subject]),
            (bucket.rows.shape[1], len(sample.first)),
        )
        prediction, scale = np.zeros((2, len(rows), shape[1]))
        for k, (family, parts) in enumerate(zip(families, outputs.laws, strict=True)):
            given = (parts[0], np.sqrt(parts[1])) if isinstance(family, Scaled) else (means, np.nan)
            prediction[endpoint == k], scale[endpoint == k] = (
                np.broadcast_to(part, shape)[slots[endpoint == k]] for part in given
            )
        centre, scale, log_weight = self._given_residuals(rows, families, prediction, scale, outputs, generator)
        weights = Weights(sample.log_weight + log_weight, sample.first)

        def scaled_row(row: int) -> tuple[np.ndarray, np.ndarray]:
            quantiles, errors = weights.quantiles(prediction[row : row + 1], self._levels)
            further = np.full(4, np.nan)
            if isinstance(family := families[endpoint[row]], Scaled):
                floor = self._posterior.terms.floor[rows[row]] if not family.logged else -np.inf
                law = family, centre[row], scale[row], self.limits[rows[row]], floor
                further = np.append(*measurement.of_scaled(*law, weights, self._levels, children[row])[:2])
            return np.append(quantiles, further), errors[0]

        children = generator.spawn(len(rows))
        table, errors = map(np.array, zip(*in_parallel(scaled_row, range(len(rows))), strict=True))
        spread = np.nan_to_num(
            (table[:, 2] - table[:, 0]) / (2 * normal_quantile(2 * self._levels[2] - 1) * np.abs(table[:, 1]))
        )
        all_errors = [typical_error(errors * (np.clip(spread, *_SPREADS) / _SPREADS[0])[:, None])]
        for k, (family, parts) in enumerate(zip(families, outputs.laws, strict=True)):
            if isinstance(family, Supplied) and (own := endpoint == k).any():
                law = family, parts, slots[own], self.limits[rows[own]]
                mixture = measurement.of_supplied(*law, weights, self._levels, generator)
                table[own, 3:] = np.column_stack(mixture[:2])
                all_errors.append(typical_error(mixture.errors))
        return table, np.fmax.reduce(all_errors) / self._tolerance

    def _given_residuals(
        self,
        rows: np.ndarray,
        families: list[Family],
        prediction: np.ndarray,
        scale: np.ndarray,
        outputs: Outputs,
        generator: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """New measurements' centres and scales under any correlation, and the log weight of its censored records."""
        if not self.study.series:
            return prediction, scale, 0.0
        stated, role = self.study.data.rows, self._posterior.terms.role[rows]
        ends = np.where(stated.cens != 0, [stated.lower, stated.upper], stated.dv)[:, rows]
        laws = [families[k] for k in self.study.endpoint[rows]]
        centre, narrowed, log_weight = prediction.copy(), scale.copy(), np.zeros(prediction.shape[1])
        for series, values in zip(self.study.series, outputs.correlations, strict=True):
            number, place = series.number[rows], series.place[rows]
            for each in np.unique(number[(number >= 0) & (role != SKIP)]):
                known = np.flatnonzero((number == each) & (role != SKIP))
                known = known[np.argsort(role[known] == CENSORED, kind="stable")]
                # Under Joint, a sample that is measured again is a new one, with no partner.
                further = np.flatnonzero((number == each) & ((role == SKIP) | isinstance(series.pattern, Decay)))
                z = np.stack([_standardised(laws[k], ends[:, k], prediction[k], scale[k]) for k in known], axis=1)
                carried = carried_over(series.pattern, values[:, 0], place[known], z, place[further], generator)
                for k, mean, sd in zip(further, carried.mean, carried.sd, strict=True):
                    centre[k], narrowed[k] = laws[k].value(mean, prediction[k], scale[k]), sd * scale[k]
                log_weight += carried.log_weight
        return centre, narrowed, log_weight


def _standardised(family: Scaled, ends: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """(2, nodes). Only an open end, or one of 0 on the log scale, gives NaN."""
    return np.where(np.isnan(z := family.residual(ends[:, None], prediction, scale)), [[-np.inf], [np.inf]], z)


def _limits(data: Data, fitted: Data | None) -> np.ndarray:
    """Each row's lower limit: its own, or else its endpoint's latest in its subject, or its usual one in `fitted`."""
    rows, labels = data.rows, endpoint_labels(data)
    limit = np.where(np.isfinite(own := data.assay_limits()[0]), own, np.nan)
    if data.planned_lloq is not None:
        limit = np.where(rows.evid == 2, data.planned_lloq, limit)
    if np.isnan(limit[(rows.evid == 0) | (rows.evid == 2)]).any():
        limit = pd.Series(limit).groupby([rows.subject, rows.dvid]).ffill().to_numpy(copy=True)
    if fitted is not None:
        known, names = fitted.assay_limits()[0], np.char.lower(endpoint_labels(fitted).astype(str))
        for label in np.unique(labels[np.isnan(limit)]):
            values, counts = np.unique(known[np.isfinite(known) & (names == str(label).lower())], return_counts=True)
            limit[np.isnan(limit) & (labels == label)] = values[counts.argmax()] if len(values) else np.nan
    return limit


def forecast(fit: Model | Fit, data: Source | Data, level: float = 0.9) -> Result:
    """For every sampling row, an interval for the individual prediction and one for a new measurement, with `P_BQL`.

    Rows that have a value or are censored are conditioned on. Rows without one, and any doses, say what is to come.
    """
    posterior = Posterior(fit, data)
    forecaster = _Forecaster(fit, posterior, interval_levels(level))
    study, subject = forecaster.study, posterior.data.rows.subject
    wanted = study.sampled & (study.endpoint >= 0)
    counts = np.bincount(subject, wanted)
    refuse_rows(
        study.data, (counts > MOST_ROWS)[subject], f"this subject has over {MOST_ROWS:,} sampling rows. Thin them."
    )
    engine = None
    if study.series:
        linked = np.any([series.number >= 0 for series in study.series], axis=0)

        def edit(terms: Terms, rows: np.ndarray, _: np.ndarray) -> Terms:
            return terms._replace(role=np.where(linked[rows] & (terms.role == CENSORED), SKIP, terms.role))

        engine = build(posterior.study, posterior.terms, edit=edit)
    results, errors = posterior.summarised(forecaster, 2 * forecaster.values.slots * (counts > 0), engine)
    values = np.full((len(subject), len(_COLUMNS)), np.nan)
    values[wanted] = np.vstack(list(results.values()))
    table = by_record(study.data, {"LLOQ": forecaster.limits} | dict(zip(_COLUMNS, values.T, strict=True)), wanted)

    known = posterior.data.counts
    verdict = (
        f"Given {known.quantified} quantified and {known.below + known.above} censored samples. The {100 * level:g}% "
        "intervals take the population's parameters as known."
    )
    if (undefined := wanted & study.has_mean & np.isnan(values[:, 1]) & np.isfinite(errors)[subject]).any():
        verdict += (
            f" The model gives no finite result, and the forecast is NaN, at {study.data.where(undefined.argmax())}."
        )

    def draw(figure: "Figure") -> None:
        phases = by_record(study.data, timing.phases(study.data), wanted)[["run", "period"]]
        subject_plots.forecasts(figure, table.join(phases), captions(study.data), level)

    return Result("Forecast", table, verdict + posterior.caution(errors) + caution(fit), draw)
