"""`predict`: the model's values for the population, or at given effects."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxbql.data import Data
from jaxbql.data.sampling import sampling_rows
from jaxbql.data.sources import Source
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.effects import Effects
from jaxbql.likelihood.prediction import Predicted, require_finite
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model
from jaxbql.outlook import timing
from jaxbql.outlook.binding import data_for, model_of, refuse_taken, vector_of, with_every_subject

Etas: TypeAlias = Mapping[str, ArrayLike] | pd.DataFrame
_MOST_ROWS = 20_000_000


def predict(
    model: Model | Fit,
    data: Source | Data | None = None,
    params: Mapping[str, float] | None = None,
    *,
    times: ArrayLike | None = None,
    eta: Etas | None = None,
) -> pd.DataFrame:
    """The sampling rows (EVID 0 and 2) in file order, with `PRED`, the prediction at eta = 0, and the outputs.

    `params` default to the model's own values or a fit's estimates, and `data` to a fit's own. With `times`, the rows
    are those times for every subject and endpoint. With `eta`, such as `fit.etas` or a dict by name, `IPRED` and the
    outputs are at those effects.
    """
    data, x = data_for(model, data), vector_of(model, params)
    study = Study(model_of(model), *sampling_rows(data)) if times is None else _at(model_of(model), data, times)
    refuse_taken(study, ("ID", "TIME", "DVID", "PRED", "IPRED"), "predict")
    u = np.zeros((1 if eta is None else 2, data.n_subjects, max(study.effects, 1)))
    if eta is not None:
        x, u[1] = _with_effects(study, x, eta)
    predicted, wanted = Predicted(study, x, u), study.sampled & (study.endpoint >= 0)
    # The log of no drug is fine, and so is a Distribution without a mean.
    checked = study.has_mean & (wanted if times is not None else study.data.rows.evid == 0)
    require_finite(study, np.where(predicted.value == -np.inf, 0, predicted.value), "at these parameters", checked)
    columns = dict(zip(("PRED", "IPRED"), predicted.value, strict=False))
    columns |= {name: values[-1] for name, values in predicted.named().items()}
    order, frame = np.argsort(study.data.rows.position), study.data.to_frame()
    if times is not None:
        frame = frame.drop(
            columns=["EVID", "AMT", "RATE", "II", "ADDL", "SS", "DV", "CENS", "MDV", "LLOQ", "ULOQ"], errors="ignore"
        )
    for name, values in columns.items():
        frame[name] = values[order]
    return frame[wanted[order]].reset_index(drop=True)


def _at(model: Model, data: Data, times: ArrayLike) -> Study:
    try:
        wanted = np.unique(np.asarray(times, float))
    except (TypeError, ValueError):
        wanted = np.zeros(0)
    if not (len(wanted) and np.isfinite(wanted).all()):
        raise ModelError(f"times= is {times!r:.60}. Give one or more finite numbers, as in np.linspace(0, 24, 100).")
    if len(wanted) * data.n_subjects > _MOST_ROWS:
        raise ModelError(f"times= makes over {_MOST_ROWS:,} rows. Give fewer times, or fewer subjects at once.")
    data, sampled = sampling_rows(data)
    runs, rows = timing.runs_of(data), data.rows
    later = [k > 0 and runs[k - 1].subject == run.subject for k, run in enumerate(runs)]
    own = [
        wanted[wanted >= rows.time[run.rows.start]] if late else wanted for run, late in zip(runs, later, strict=True)
    ]
    return timing.at_times(Study(model, data, with_every_subject(data, sampled)), list(zip(runs, own, strict=True)))[0]


def _with_effects(study: Study, x: np.ndarray, eta: Etas) -> tuple[np.ndarray, np.ndarray]:
    """x with independent effects of unit variance, and the u (subjects, d) that then equals `eta`."""
    effects, ids = Effects(study), study.data.ids
    if isinstance(eta, pd.DataFrame):
        eta = eta.set_index("ID") if "ID" in eta else eta
        eta = eta.set_axis(eta.index.astype(str))
        if not eta.index.is_unique or not (known := np.isin(ids.astype(str), eta.index)).all():
            which = f"ID {ids[~known][0]} has none" if eta.index.is_unique else "an ID has several"
            raise ModelError(f"eta= needs one row for each ID, as fit.etas has, but {which}.")
        eta = {name: column.to_numpy() for name, column in eta.loc[ids.astype(str)].items()}
    if not isinstance(eta, Mapping):
        raise ModelError("eta= takes a table such as fit.etas, or a dict by name such as dict(cl=0.3).")
    u = np.zeros((len(ids), max(study.effects, 1)))
    for name, values in eta.items():
        own = [k for k, each in enumerate(zip(effects.names, effects.labels, strict=True)) if name in each]
        if not own and str(name).partition("[")[0] not in effects.names:
            raise ModelError(f"eta= names {name!r}, but the random effects are: {', '.join(effects.labels) or 'none'}.")
        for k in own:
            try:
                u[:, effects.entries[k]] = np.where(effects.seen[:, k], np.asarray(values, float), 0)
            except (TypeError, ValueError):
                raise ModelError(f"eta= gives {name} as {values!r:.40}. Give one number, or one a subject.") from None
    if not np.isfinite(u).all():
        raise ModelError(f"eta= has a value for ID {ids[~np.isfinite(u).all(1)][0]} that is not finite. Fill it in.")
    unit = np.append(x[: len(study.model.theta)], np.zeros(len(x) - len(study.model.theta)))
    sds = study.model.space.root_places(study.occasions).diagonal()
    unit[sds[sds >= 0]] = 1
    return unit, u
