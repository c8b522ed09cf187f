"""From a model or a fit, and data that may be new to it, to the study that answers a question."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbql.data import Data, read_data
from jaxbql.data.sampling import endpoint_number, with_endpoints
from jaxbql.data.sources import Source
from jaxbql.errors import DataError, ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.prediction import kernel_vector
from jaxbql.likelihood.study import Study
from jaxbql.modeling.model import Model


def model_of(source: Model | Fit) -> Model:
    """A fit stands for its model at the estimates."""
    if not isinstance(source, Model | Fit):
        raise ModelError(f"{source!r:.60} is neither a fit nor a model. Give a fit, or a function under @bql.model.")
    return source.model if isinstance(source, Fit) else source


def vector_of(source: Model | Fit, params: Mapping[str, float] | None = None) -> np.ndarray:
    return source.x if isinstance(source, Fit) and params is None else kernel_vector(model_of(source), params)


def caution(source: Model | Fit) -> str:
    """For the end of a verdict."""
    return " The fit behind this has NOT converged." if isinstance(source, Fit) and not source.converged else ""


def data_for(source: Model | Fit, data: Source | Data | None) -> Data:
    """By default a fit's own. New data are read as those were, as far as they have the same columns."""
    if not isinstance(source, Fit):
        if data is None:
            raise DataError(f"{model_of(source).name}() is a model, not a fit, so it has no data. Give them.")
        return read_data(data)
    if data is None or data is source.data:
        return source.data
    fitted = source.data
    new = read_data(data, carry_forward=fitted.carry_forward and not isinstance(data, Data))
    unnamed: dict[str, Any] = {
        role: header for role, header in fitted.roles.items() if header in new.columns and role not in new.roles
    }
    if unnamed and not isinstance(data, Data):
        new = read_data(data, carry_forward=fitted.carry_forward, **unnamed)
    lacks_samples = not np.isin(new.rows.evid, (0, 2)).any()
    new = with_endpoints(new, list(fitted.endpoints)) if new.endpoints or lacks_samples else new
    if new.logged or not fitted.logged:
        return new
    bases = {
        endpoint_number(new, fitted.endpoints[k - 1] if fitted.endpoints else k): b for k, b in fitted.logged.items()
    }
    return replace(new, logged=bases)


def with_every_subject(data: Data, sampled: np.ndarray) -> np.ndarray:
    """`sampled`, and the last row of any subject that has none of those, on which its parameters can be read."""
    subject = data.rows.subject
    return sampled | ((np.diff(subject, append=-1) != 0) & (np.bincount(subject, sampled) == 0)[subject])


def refuse_taken(study: Study, taken: Collection[str], task: str) -> None:
    for name in study.snapshot.named:
        if name in taken:
            raise ModelError(f"The table of {task} has its own {name!r}. Give that output another name.")
