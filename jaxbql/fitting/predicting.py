"""From parameters to values: `predict` and `simulate`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxbql.data import Data, read_data
from jaxbql.data.sources import Source
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.prediction import Predicted, kernel_vector, require_finite, simulate_values
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model


def model_of(source: Model | Fit) -> Model:
    """A fit stands for its model at the estimates."""
    return source.model if isinstance(source, Fit) else source


def predict(model: Model | Fit, data: Source | Data, params: Mapping[str, float] | None = None) -> pd.DataFrame:
    """The observation rows in file order, with `PRED`: the prediction at eta = 0.

    `params` default to the model's own values: its starting ones or, for a fit or `fit.model`, the estimates.
    """
    study = Study(model_of(model), read_data(data))
    values, rows = Predicted(study, kernel_vector(study.model, params)).value, study.data.rows
    # The log of no drug is fine, and so is a Distribution without a mean.
    require_finite(study, np.where(values == -np.inf, 0, values), "at these parameters", study.has_mean)
    order = np.argsort(rows.position)
    return study.data.to_frame().assign(PRED=values[order])[rows.evid[order] == 0].reset_index(drop=True)


def simulate(
    model: Model | Fit, data: Source | Data, params: Mapping[str, float] | None = None, seed: int | None = None
) -> Data:
    """The same design with new subjects and values, censored at each record's own limits."""
    study = Study(model_of(model), read_data(data))
    return study.data.with_values(
        simulate_values(study, kernel_vector(study.model, params), np.random.default_rng(seed), 1)[0]
    )
