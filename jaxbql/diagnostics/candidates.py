"""Columns as candidate covariates: which of them, and in what form."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxbql.data import Data, cells
from jaxbql.errors import DataError, ModelError
from jaxbql.likelihood.study import Study

FORMS = ("power", "linear", "categories")
_MOST_CODES, _MOST_CATEGORIES = 5, 20  # whole numbers that are taken for categories, and categories of any kind
_MOST_CANDIDATES = 1000


class Candidate(NamedTuple):
    name: str
    form: str
    values: np.ndarray  # by row: numbers, or each category's place in `levels`; NaN where missing
    levels: list[str]

    def first_in(self, group: np.ndarray) -> np.ndarray:
        """By row, the first value that its group has."""
        return pd.Series(self.values).groupby(group).transform("first").to_numpy()

    def regressors(self, values: np.ndarray) -> np.ndarray:
        """(n, df), centred. A missing value is put at the centre, where it says nothing of the slope."""
        known = ~np.isnan(values)
        if self.form == "categories":
            columns = (values[:, None] == np.unique(values[known])[1:]).astype(float)
        else:
            columns = (np.log(values) if self.form == "power" else values)[:, None]
        return np.where(known[:, None], columns - columns[known].sum(0) / max(known.sum(), 1), 0)


def candidate(data: Data, name: str, form: str | None = None) -> Candidate:
    """By default, text and a few whole numbers are categories, and other values that are all positive a power."""
    if form not in (None, *FORMS):
        raise ModelError(f"The form of {name} is {form!r}. Choose from {', '.join(FORMS)}.")
    labels = data.labels(name)
    codes, levels = pd.factorize(labels, sort=True)
    text = labels.dtype == object
    if text and (
        form in ("power", "linear") or (form is None and np.isfinite(cells.parse(pd.Series(levels))[0]).mean() > 0.5)
    ):
        data.column(name)  # which names the first cell that is no number
    if form is None:
        coded = text or len(levels) <= 2 or (len(levels) <= _MOST_CODES and (levels == np.round(levels)).all())
        form = "categories" if coded else "power" if (levels > 0).all() else "linear"
    if form == "categories":
        if len(levels) > _MOST_CATEGORIES:
            raise DataError(f"{name} has {len(levels)} categories, over the limit of {_MOST_CATEGORIES}. Group them.")
        return Candidate(name, form, np.where(codes < 0, np.nan, codes), [cells.show(v, quote=False) for v in levels])
    values = labels.astype(float)
    if (bad := np.isinf(values) | ((values <= 0) & (form == "power"))).any():
        raise DataError(
            f"{data.where(int(bad.argmax()))}: {name} is {values[bad][0]:g}, which the form {form} cannot take."
        )
    return Candidate(name, form, values, [])


def named_candidates(data: Data, covariates: str | Iterable[str] | Mapping[str, str]) -> list[Candidate]:
    forms = (
        covariates
        if isinstance(covariates, Mapping)
        else dict.fromkeys([covariates] if isinstance(covariates, str) else covariates)
    )
    if not 0 < len(forms) <= _MOST_CANDIDATES:
        raise ModelError(f"covariates= names {len(forms):,} columns. Give from 1 to {_MOST_CANDIDATES:,}.")
    return [candidate(data, name, form) for name, form in forms.items()]


def usual_candidates(study: Study) -> list[Candidate]:
    """The columns without a role that differ between subjects, and hold still within a subject or an occasion."""
    data, found = study.data, []
    groups = [data.rows.subject, *(data.rows.subject * (own.max() + 1) + own for own in study.occasion.values())]
    read = {column.name for column in study.snapshot.columns}
    for name in data.columns[:_MOST_CANDIDATES]:
        if name in data.roles.values() or name.upper() in map(str.upper, study.occasion):
            continue
        try:
            each = candidate(data, name)
        except DataError:  # such as free text
            continue
        known = ~np.isnan(each.values)
        steady = any((each.first_in(group) == each.values)[known].all() for group in groups)
        differs = len(np.unique(each.first_in(groups[-1])[known])) > 1
        if differs and (steady or name.upper() in read):
            found.append(each)
    return found
