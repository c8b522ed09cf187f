"""`forecast`: a patient's predictions and further measurements, given the samples so far."""

from typing import TYPE_CHECKING, cast

import numpy as np

from jaxbql.data import Data
from jaxbql.data.captions import captions
from jaxbql.data.sampling import lower_limits, sampling_rows
from jaxbql.data.sources import Source
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.intervals import normal_quantile
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.at_nodes import NodeValues
from jaxbql.likelihood.methods import refuse_rows
from jaxbql.likelihood.study import Study
from jaxbql.likelihood.tracing import Outputs
from jaxbql.modeling.model import Model
from jaxbql.modeling.scaled import Scaled
from jaxbql.modeling.supplied import Supplied
from jaxbql.modeling.terms import Family
from jaxbql.outlook import conditioning, measurement, timing
from jaxbql.outlook.binding import caution, data_for
from jaxbql.outlook.carryover import Carryover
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
_NO_LAW = "the model has no law for this row's DVID."
_SPREADS = (
    0.3,
    2.0,
)  # SDs of a forecast's logarithm, between which the tolerance narrows so as to hold the relative error


class _Forecaster:
    """One subject's rows of the table, from its nodes."""

    def __init__(self, source: Model | Fit, posterior: Posterior, levels: np.ndarray) -> None:
        self._posterior, self._levels = posterior, levels
        self.study = Study(posterior.study.model, *sampling_rows(posterior.data), roomy=True, like=posterior.study)
        self.values, self.carryover = NodeValues(self.study, posterior.x), Carryover(self.study, posterior)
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
        centre, scale, log_weight = self.carryover.laws(rows, prediction, scale, outputs.correlations, generator)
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
        least, median, most = quantiles.T
        lower, upper = (np.abs(np.log(end / median)) / reach for end in (least, most))
        spreads = np.column_stack([lower, (lower + upper) / 2, upper])
        return np.nan_to_num(spreads).clip(*_SPREADS) / _SPREADS[0]


def _summary(family: Family, parts: list[np.ndarray], means: AnyArray) -> list[np.ndarray]:
    """A prediction and a squared scale, which a `Distribution` does without."""
    return parts if isinstance(family, Scaled) else [means, np.zeros(1)]


def forecast(fit: Model | Fit, data: Source | Data, level: float = 0.9) -> Result:
    """For every sampling row, an interval for the individual prediction and one for a new measurement, with `P_BQL`.

    Rows that have a value or are censored are conditioned on. Rows without one, and any doses, say what is to come.
    """
    levels, data = interval_levels(level), data_for(fit, data)
    if not np.isin(data.rows.evid, (0, 2)).any():
        raise DataError(f"{data.source} has only doses. Add a row without a value for each time to forecast.")
    posterior = Posterior(fit, data)
    forecaster = _Forecaster(fit, posterior, levels)
    study, subject = forecaster.study, data.rows.subject
    wanted = study.sampled & (study.endpoint >= 0)
    counts = np.bincount(subject, wanted)
    refuse_rows(data, (counts > MOST_ROWS)[subject], f"this subject has over {MOST_ROWS:,} sampling rows. Thin them.")
    refuse_rows(data, study.sampled & ~wanted.any(), f"{_NO_LAW} Correct it.", ModelError)
    slots = 2 * forecaster.values.slots * (counts > 0)
    results, errors = posterior.summarised(forecaster, slots, forecaster.carryover.engine())
    values = np.full((len(subject), len(_COLUMNS)), np.nan)
    values[wanted] = np.vstack(list(results.values()))
    table = by_record(study.data, {"LLOQ": forecaster.limits} | dict(zip(_COLUMNS, values.T, strict=True)), wanted)

    verdict = (
        f"Given {data.counts.quantified} quantified and {data.counts.below + data.counts.above} censored samples. The "
        f"{100 * level:g}% intervals take the population's parameters as known."
    )
    undefined = wanted & study.has_mean & np.isnan(values[:, 1]) & np.isfinite(errors)[subject]
    for rows, problem in (
        (undefined, "the model gives no finite result, so the forecast is NaN."),
        (study.sampled & ~wanted, f"{_NO_LAW} Such rows are left out."),
    ):
        verdict += f" {data.where(int(rows.argmax()))}: {problem}" if rows.any() else ""

    def draw(figure: "Figure") -> None:
        phases = by_record(study.data, timing.phases(study.data), wanted)[["run", "period"]]
        subject_plots.forecasts(figure, table.join(phases), captions(study.data, wanted), level)

    return Result("Forecast", table, verdict + posterior.caution(errors) + caution(fit), draw)
