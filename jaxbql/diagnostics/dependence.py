"""What correlation the model leaves among a subject's records."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from jaxbql.diagnostics.prediction_errors import Npde
from jaxbql.errors import ModelError
from jaxbql.fitting.outcome import Fit
from jaxbql.likelihood.covariates import endpoint_labels
from jaxbql.likelihood.methods import resets
from jaxbql.report import parameter_plots
from jaxbql.report.result import Result

_LAGS, _LEAST_PAIRS = 5, 10


class Autocorrelation(Result):
    """`.table()` has a row for each endpoint and lag. Lag 0 pairs two endpoints that were measured at one time."""

    def __init__(self, fit: Fit, npde: Npde) -> None:
        from scipy import special

        rows = fit.data.rows
        records = pd.DataFrame(dict(DVID=endpoint_labels(fit.data), period=resets(fit.data), TIME=rows.time))
        records = records.assign(z=npde.by_row).dropna()
        records["z"] = records.groupby("DVID")["z"].transform(lambda z: (z - z.mean()) / z.std())
        found = [(*key, len(each), each.mean()) for key, each in _products(records) if len(each) >= _LEAST_PAIRS]
        if not found:
            raise ModelError(f"autocorrelation needs at least {_LEAST_PAIRS} pairs of records within subjects.")
        table = pd.DataFrame(found, columns=["DVID", "lag", "pairs", "correlation"])
        table["band"] = 1.96 / np.sqrt(table["pairs"])
        table["p_value"] = 2 * special.ndtr(-table["correlation"].abs() * np.sqrt(table["pairs"]))
        draw = partial(parameter_plots.correlations, table=table)
        super().__init__("Autocorrelation of the residuals", table, _judge(table[table["lag"] <= 1]), draw)


def _products(records: pd.DataFrame) -> Iterator[tuple[tuple[str, int], pd.Series]]:
    endpoints = dict(list(records.groupby("DVID")))
    for (dvid, own), lag in itertools.product(endpoints.items(), range(1, _LAGS + 1)):
        yield (str(dvid), lag), (own["z"] * own.groupby("period")["z"].shift(lag)).dropna()
    for one, other in itertools.combinations(endpoints, 2):
        first, second = (endpoints[dvid].groupby(["period", "TIME"])["z"].first() for dvid in (one, other))
        yield (f"{one} with {other}", 0), (first * second).dropna()


def _judge(nearest: pd.DataFrame) -> str:
    words = []
    for row in nearest[nearest["p_value"] < 0.05 / max(len(nearest), 1)].itertuples():
        which = f" of DVID {row.DVID}" if len(nearest) > 1 else ""
        if row.lag == 0:
            words.append(f"The residuals{which} are correlated at equal times ({row.correlation:+.2f}): try Joint.")
        else:
            advice = "check the structural model, then try Serial" if row.correlation > 0 else "check the model"
            words.append(f"Successive residuals{which} are correlated ({row.correlation:+.2f}): {advice}.")
    return " ".join(words) or "Neighbouring records show no correlation beyond what the model has."


def autocorrelation(fit: Fit, seed: int = 0) -> Autocorrelation:
    """The correlation of NPDE that lie 1 to 5 records apart, and of two endpoints' at one time.

    Under the true model NPDE are independent, those of censored records too, so each should be near zero.
    """
    return Autocorrelation(fit, Npde(fit, seed))
