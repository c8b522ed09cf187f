"""`forecast`: a patient's predictions and further measurements, given the samples so far."""

from typing import TYPE_CHECKING, cast

import numpy as np

from jaxbql.data import Data
from jaxbql.data.captions import captions
from jaxbql.data.sampling import lower_limits, sampling_rows
from jaxbql.data.sources import Source
from jaxbql.fitting.intervals import normal_quantile
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.at_nodes import NodeValues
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
from jaxbql.outlook.measurement import ScaledLaws
from jaxbql.outlook.tables import by_record
from jaxbql.quadrature.weighted import Sample, Weights
from jaxbql.report import subject_plots
from jaxbql.report.result import Result
from jaxbql.runtime.devices import in_parallel
from jaxbql.runtime.staging import AnyArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("lower", "median", "upper", "DV_lower", "DV_median", "DV_upper", "P_BQL")
_SPREADS = (
    0.3,
    2.0,
)  # SDs of a forecast's logarithm, between which the tolerance narrows so as to hold the relative error


class _Forecaster:
    """One subject's rows of the table, from its nodes."""

    def __init__(self, source: Model | Fit, posterior: Posterior, levels: np.ndarray) -> None:
        self._posterior, self._levels = posterior, levels
        self.study = Study(posterior.study.model, *sampling_rows(posterior.data), roomy=True, like=posterior.study)
        self.values = NodeValues(self.study, posterior.x)
        self.limits = lower_limits(self.study.data, source.data if isinstance(source, Fit) else None)
        self._tolerance = conditioning.COSTLY_TOLERANCE if posterior.costly else conditioning.TOLERANCE

    def __call__(self, subjects: np.ndarray, samples: list[Sample]) -> list[tuple[np.ndarray, float]]:
        nodes = [sample.u for sample in samples]
        parts = self.values("parts", subjects, nodes)
        scaled = all(isinstance(family, Scaled) for family in self.study.families.values())
        means = [None] * len(nodes) if scaled else self.values("predictions", subjects, nodes)
        return in_parallel(lambda each: self._one(*each), list(zip(subjects, samples, parts, means, strict=True)))

    @np.errstate(invalid="ignore", divide="ignore")
    def _one(self, subject: int, sample: Sample, outputs: Outputs, means: AnyArray) -> tuple[np.ndarray, float]:
        (slots, rows), bucket = self.values.records(subject), self.values.bucket(subject)
        families, endpoint = list(bucket.snapshot.families.values()), self.study.endpoint[rows]
        generator = np.random.default_rng(self._posterior.engine.keys[subject])
        prediction, scale = np.zeros((2, len(rows), len(sample.first)))
        for k, (family, parts) in enumerate(zip(families, outputs.laws, strict=True)):
            own = endpoint == k
            mean, variance = (part[slots[own]] if part.ndim > 1 else part for part in _summary(family, parts, means))
            prediction[own], scale[own] = mean, np.sqrt(variance)
        centre, scale, log_weight = self._given_residuals(rows, families, prediction, scale, outputs, generator)
        weights = Weights(sample.log_weight + log_weight, sample.first)

        table = np.zeros((len(rows), len(_COLUMNS)))
        table[:, :3], gaps = weights.quantiles(prediction, self._levels)
        errors = [0.0, typical_error(gaps * self._strictness(table[:, :3]))]
        for k in np.unique(endpoint):
            family, own = families[k], endpoint == k
            wanted = self.limits[rows[own]], weights, self._levels, generator
            if isinstance(family, Supplied):
                mixture = measurement.of_supplied(family, outputs.laws[k], slots[own], *wanted)
            else:
                floor = self._posterior.terms.floor[rows[own][0]]
                mixture = measurement.of_scaled(
                    ScaledLaws(cast(Scaled, family), centre[own], scale[own], floor), *wanted
                )
            table[own, 3:] = np.column_stack([mixture.quantiles, mixture.below])
            errors.append(typical_error(mixture.errors))
        failed = not np.isfinite(weights.weight).all()
        return table, np.nan if failed else np.nanmax(errors) / self._tolerance

    def _strictness(self, quantiles: np.ndarray) -> np.ndarray:
        """A factor on the errors of a wide forecast, which keeps them small beside its values too."""
        reach = normal_quantile(2 * self._levels[2] - 1)
        lower, upper = np.abs(np.log(quantiles[:, ::2] / quantiles[:, [1]])).T / reach
        return np.clip(np.nan_to_num(np.column_stack([lower, (lower + upper) / 2, upper])), *_SPREADS) / _SPREADS[0]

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


def _summary(family: Family, parts: list[np.ndarray], means: AnyArray) -> list[np.ndarray]:
    """A prediction and a squared scale, which a `Distribution` does without."""
    return parts if isinstance(family, Scaled) else [means, np.zeros(1)]


def _standardised(family: Scaled, ends: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """(2, nodes). Only an open end, or one of 0 on the log scale, gives NaN."""
    return np.where(np.isnan(z := family.residual(ends[:, None], prediction, scale)), [[-np.inf], [np.inf]], z)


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
