"""A table with one row for each record."""

import numpy as np
import pandas as pd

from jaxbql.data import Data
from jaxbql.likelihood.covariates import endpoint_labels


def by_record(data: Data, columns: dict[str, np.ndarray], among: np.ndarray | None = None) -> pd.DataFrame:
    """Observations in file order, with these columns (in the order of `data.rows`). A censored DV is its limit."""
    rows = data.rows
    value = np.where(rows.cens == 1, rows.upper, np.where(rows.cens == -1, rows.lower, rows.dv))
    basics = {
        "ID": data.ids[rows.subject],
        "TIME": rows.time,
        "DVID": endpoint_labels(data),
        "DV": value,
        "CENS": rows.cens,
    }
    kept = np.flatnonzero(rows.evid == 0 if among is None else among)
    kept = kept[np.argsort(rows.position[kept])]
    return pd.DataFrame({name: values[kept] for name, values in (basics | columns).items()})
