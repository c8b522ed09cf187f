"""`simulate`: new subjects under a design, once or in replicates that may each have parameters of their own."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, overload, runtime_checkable

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.data.binning import time_bins
from jaxbql.data.captions import captions
from jaxbql.data.sources import Source
from jaxbql.errors import ModelError
from jaxbql.fitting.objective import natural_values
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.prediction import Predicted, new_effects, simulate_values, values_about
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model
from jaxbql.outlook import timing
from jaxbql.outlook.binding import data_for, model_of, refuse_taken, vector_of
from jaxbql.outlook.exposure import Exposure
from jaxbql.outlook.tables import by_record
from jaxbql.report import subject_plots
from jaxbql.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 50_000_000  # in all the replicates
_VALUES_AT_ONCE = 2**22
_MOST_TRIES = 100


@runtime_checkable
class Resampled(Protocol):
    """What `bootstrap` returns."""

    replicates: pd.DataFrame


class Simulations(Result, Sequence[Data]):
    """A sequence of studies. `.table()` has all of their records, and `.params` each one's parameters."""

    def __init__(
        self, study: Study, natural: np.ndarray, generator: np.random.Generator, window: object, origin: str
    ) -> None:
        self._study, count = study, len(natural)
        self.params = pd.DataFrame(natural, columns=list(study.model.parameters)).rename_axis("replicate")
        x, u = study.model.space.for_kernel(natural), new_effects(study, generator, count)
        exposure = None if window is None else Exposure(study, np.median(x, axis=0), window)
        records = by_record(study.data, {"row": np.arange(len(study.endpoint))})
        rows = records.pop("row").to_numpy()
        refuse_taken(study, ("replicate", *records, "IPRED", *(exposure.names if exposure else ())), "simulate")
        size = _VALUES_AT_ONCE // len((exposure.study if exposure else study).endpoint)
        size = 1 if study.series and np.ptp(x, axis=0).any() else max(size, 1)
        parts = []
        for own in (slice(start, start + size) for start in range(0, count, size)):
            predicted = Predicted(study, x[own], u[own])
            part = {"DV": values_about(study, predicted, generator), "IPRED": predicted.value} | predicted.named()
            parts.append(part | (_by_row(study, exposure, x[own], u[own]) if exposure else {}))
        columns = {name: np.vstack([part[name] for part in parts]) for name in parts[0]}
        self._values, (lloq, uloq) = columns["DV"], study.data.assay_limits()
        columns["CENS"] = np.where(self._values < lloq, 1, -(self._values > uloq).astype(int))
        columns["DV"] = np.clip(self._values, lloq, uloq)

        table = records.iloc[np.tile(np.arange(len(rows)), count)].reset_index(drop=True)
        table.insert(0, "replicate", np.arange(count).repeat(len(rows)))
        for name, values in columns.items():
            table[name] = values[:, rows].ravel()
        verdict = f"{count:,} replicates with new subjects, {origin}.{exposure.caution if exposure else ''}"
        super().__init__("Simulation", table, verdict, self._draw_bands)

    def __len__(self) -> int:
        return len(self._values)

    @overload
    def __getitem__(self, replicate: int) -> Data: ...
    @overload
    def __getitem__(self, replicate: slice) -> list[Data]: ...
    def __getitem__(self, replicate: int | slice) -> Data | list[Data]:
        values, data = self._values[replicate], self._study.data
        return list(map(data.with_values, values)) if isinstance(replicate, slice) else data.with_values(values)

    def summary(self) -> pd.DataFrame:
        """The individual predictions' percentiles at each time, and the share of the values that is BQL."""
        table = self._table.assign(bql=self._table["CENS"] == 1)
        times = table[table["replicate"] == 0].groupby("DVID")["TIME"]
        bins = times.transform(lambda time: time_bins(time.to_numpy()))
        groups = table.groupby([table["DVID"], np.tile(bins, len(self))])
        columns = {f"p{level}": groups["IPRED"].quantile(level / 100) for level in (5, 50, 95)}
        summary = pd.DataFrame({"TIME": groups["TIME"].median(), **columns, "BQL fraction": groups["bql"].mean()})
        return summary.droplevel(1).reset_index()

    def _draw_bands(self, figure: "Figure") -> None:
        subject_plots.bands(figure, self.summary(), captions(self._study.data))


def _by_row(study: Study, exposure: Exposure, x: np.ndarray, u: np.ndarray) -> dict[str, np.ndarray]:
    """Each measure (replicates, rows), on all the rows that share its subject and clock."""
    predictions, grid = Predicted(exposure.study, x, u).value.T, exposure.study.data.rows.subject
    subject, runs = study.data.rows.subject, timing.phases(study.data)["run"]
    found = {name: np.full((len(u), len(subject)), np.nan) for name in exposure.names}
    for each in range(study.data.n_subjects):
        rows, own = (
            np.arange(*np.searchsorted(grid, [each, each + 1])),
            np.arange(*np.searchsorted(subject, [each, each + 1])),
        )
        for key, values in exposure.of(each, rows, predictions[rows]).items():
            on_clock = own[runs[own] == key.number]
            found[key.name][:, on_clock] = values[:, None]
    return found


def _from_covariance(fit: Fit, generator: np.random.Generator, count: int) -> np.ndarray:
    """Normal on the unconstrained scale, so that every bound holds. A parameter without a standard error stays."""
    fit.require_converged("uncertainty=True")
    if not fit.covariances or fit.covariance is None:
        raise ModelError("uncertainty=True needs standard errors. Fit with a covariance=, or give a bootstrap here.")
    model = fit.model.fix({name: fit.estimates[name] for name in fit.flags})
    free, z = model.space.free, model.to_vector()
    to_z = np.linalg.inv(natural_values(model.space, z)[1][[list(fit.estimates).index(name) for name in free]])
    covariance = to_z @ fit.cov.loc[free, free].to_numpy() @ to_z.T
    size = np.sqrt(np.diag(covariance))  # parameters may differ in scale by many orders
    spreads, axes = np.linalg.eigh(covariance / np.outer(size, size))
    root = size[:, None] * axes * np.sqrt(np.maximum(spreads, 0))
    natural, lacking = np.zeros((count, len(fit.estimates))), np.ones(count, bool)
    for _ in range(_MOST_TRIES):  # beside a fixed correlation, the free ones may have no valid matrix
        with np.errstate(invalid="ignore", over="ignore"):
            natural[lacking] = model.space.constrain(z + generator.standard_normal((lacking.sum(), len(z))) @ root.T)
            lacking = ~np.isfinite(model.space.for_kernel(natural)).all(1)
        if not lacking.any():
            return natural
    raise ModelError("This fit's covariance gives hardly any valid parameters. Give a bootstrap as uncertainty=.")


def _from_bootstrap(model: Model, replicates: pd.DataFrame, generator: np.random.Generator, count: int) -> np.ndarray:
    if list(replicates.columns[-len(model.parameters) :]) != list(model.parameters) or replicates.index.nlevels > 1:
        raise ModelError(f"uncertainty= is no bootstrap of {model.name}(). Give what bootstrap(fit) returns.")
    good = replicates.loc[replicates["converged"], list(model.parameters)].to_numpy(float)
    if len(good) < 2:
        raise ModelError(f"uncertainty= has {len(good)} fits that converged. Give a bootstrap with more.")
    return good[np.resize(generator.permutation(len(good)), count)]


@overload
def simulate(
    model: Model | Fit,
    data: Source | Data | None = None,
    params: Mapping[str, float] | None = None,
    seed: int | None = None,
    *,
    n: None = None,
    uncertainty: bool | Resampled = False,
) -> Data: ...
@overload
def simulate(
    model: Model | Fit,
    data: Source | Data | None = None,
    params: Mapping[str, float] | None = None,
    seed: int | None = None,
    *,
    n: int,
    uncertainty: bool | Resampled = False,
    window: tuple[float, float] | None = None,
) -> Simulations: ...
def simulate(
    model: Model | Fit,
    data: Source | Data | None = None,
    params: Mapping[str, float] | None = None,
    seed: int | None = None,
    *,
    n: int | None = None,
    uncertainty: bool | Resampled = False,
    window: tuple[float, float] | None = None,
) -> Data | Simulations:
    """The same design with new subjects and values, censored at each record's own limits; with `n`, that many.

    With `uncertainty`, each replicate has its own parameters: from a fit's covariance if it is True, or from the
    result of `bootstrap`. `window=(start, end)` adds each subject's exposure to the replicates' table.
    """
    study, generator = Study(model_of(model), data_for(model, data)), np.random.default_rng(seed)
    most = _MOST_ROWS // len(study.endpoint)
    if n is not None and (not isinstance(n, int | np.integer) or isinstance(n, bool) or not 1 <= n <= most):
        raise ModelError(f"n is {n!r}. Give a whole number of replicates, from 1 to {most:,} for this design.")
    if n is None and window is not None:
        raise ModelError("window= adds to the table of replicates. Give n= too, as in n=1.")
    if uncertainty is False or uncertainty is None:
        vector_of(model, params)  # which checks them
        natural, origin = np.tile(study.model.complete(params), (n or 1, 1)), "all at the same parameters"
    elif params is not None or not (
        isinstance(uncertainty, Resampled) or (uncertainty is True and isinstance(model, Fit))
    ):
        raise ModelError("uncertainty= takes True, for a fit, or the result of bootstrap; and then no params.")
    elif isinstance(uncertainty, Resampled):
        natural = _from_bootstrap(study.model, uncertainty.replicates, generator, n or 1)
        origin = "each at the parameters of a bootstrap fit"
    else:
        assert isinstance(model, Fit)
        natural, origin = _from_covariance(model, generator, n or 1), "each at its own draw of the estimates"
    if n is None:
        return study.data.with_values(simulate_values(study, study.model.space.for_kernel(natural[0]), generator, 1)[0])
    return Simulations(study, natural, generator, window, origin)
