"""Plots with one mark for each record or time bin. A censored record is a triangle at its limit."""

from __future__ import annotations

from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.report.style import BLUE, GREY, INK, RED, legend_on_top, log_scale, panels, suits_log

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = ((0, "o", BLUE, "quantified"), (1, "v", RED, "below the limit"), (-1, "^", RED, "above the limit"))
_MOST_VECTOR_MARKS = 3000


def _marks(axes: Axes, rows: pd.DataFrame, x: str, y: str, size: float = 3.0, alpha: float = 0.5) -> None:
    for cens, marker, colour, label in _KINDS:
        if len(own := rows[rows["CENS"] == cens]):
            (marks,) = axes.plot(own[x], own[y], marker, color=colour, label=label, markersize=size + abs(cens))
            marks.set(alpha=alpha, markeredgewidth=0, rasterized=len(own) > _MOST_VECTOR_MARKS)


def _endpoints(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    groups = table.groupby("DVID")
    return [(f"DVID {dvid}" if len(groups) > 1 else "", rows) for dvid, rows in groups]


def censoring(figure: Figure, records: pd.DataFrame, bins: pd.DataFrame) -> None:
    endpoints = _endpoints(records)
    grid = panels(figure, 2 * len(endpoints), 2, (3.5, 2.3), legend=True)
    for (title, rows), (_, shares), left, right in zip(endpoints, _endpoints(bins), grid[::2], grid[1::2], strict=True):
        _marks(left, rows, "TIME", "DV")
        left.set(title=title, xlabel="time", ylabel="value")
        if suits_log(rows["DV"]):
            log_scale(left, "y")
        right.plot(shares["TIME"], 100 * shares["bql"], "o-", color=RED, markersize=4)
        right.set(title=title, xlabel="time", ylabel="BQL (%)", ylim=(-3, 103))
    legend_on_top(figure)


def goodness(figure: Figure, table: pd.DataFrame) -> None:
    endpoints = _endpoints(table)
    grid = iter(panels(figure, 3 * len(endpoints), 3, (2.3, 2.3), legend=True))
    for title, rows in endpoints:
        for column, label in (("PRED", "population prediction"), ("IPRED", "individual prediction")):
            axes, logged = next(grid), suits_log(rows["DV"])
            # Predictions for BQL records can be vanishingly small, and would squeeze the rest into a corner.
            ends = rows[[column, "DV"]].min().min(), rows[[column, "DV"]].max().max()
            ends = (max(ends[0], rows["DV"].min() / 10), ends[1]) if logged else ends
            _marks(axes, rows.assign(**{column: rows[column].clip(lower=ends[0])}), column, "DV")
            axes.plot(ends, ends, color=INK, linewidth=0.8)
            axes.set(title=title, xlabel=label, ylabel="observed")
            if logged:
                log_scale(axes, "x")
                log_scale(axes, "y")
        axes = next(grid)
        _marks(axes, rows, "TIME", "IWRES")
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.set(title=title, xlabel="time", ylabel="IWRES")
    legend_on_top(figure)


def individuals(figure: Figure, table: pd.DataFrame) -> None:
    groups, several = table.groupby(["ID", "DVID"], sort=False), table["DVID"].nunique() > 1
    for axes, ((label, dvid), rows) in zip(
        panels(figure, len(groups), 3, (2.3, 1.4), legend=True), groups, strict=True
    ):
        rows = rows.sort_values("TIME", kind="stable")
        axes.plot(rows["TIME"], rows["PRED"], "--", color=GREY, linewidth=1, label="population")
        axes.plot(rows["TIME"], rows["IPRED"], color=INK, linewidth=1, label="individual")
        for limit in ("LLOQ", "ULOQ"):
            if rows[limit].notna().any():
                axes.plot(rows["TIME"], rows[limit], ":", color=RED, linewidth=1, drawstyle="steps-mid", label="limit")
        _marks(axes, rows, "TIME", "DV", size=4.5, alpha=1)
        axes.set(title=f"ID {label}, DVID {dvid}" if several else f"ID {label}", xlabel="time")
        axes.locator_params(nbins=4)
        if suits_log(table.loc[table["DVID"] == dvid, "DV"]):
            axes.set_ylim(rows["DV"].min() / 4, rows[["DV", "IPRED", "PRED"]].max().max() * 1.6)
            log_scale(axes, "y")
    legend_on_top(figure)


def npde(figure: Figure, table: pd.DataFrame) -> None:
    rows = table[np.isfinite(table["NPDE"])].sort_values("NPDE")
    rows["normal"] = [NormalDist().inv_cdf((k + 0.5) / len(rows)) for k in range(len(rows))]
    labels = {"normal": "standard normal quantile", "TIME": "time", "PRED": "population prediction"}
    for axes, (column, label) in zip(panels(figure, 3, 3, (2.3, 2.3), legend=True), labels.items(), strict=True):
        _marks(axes, rows, column, "NPDE")
        if column == "normal":
            axes.axline((0, 0), slope=1, color=INK, linewidth=0.8)
        else:
            for height in (-1.96, 0, 1.96):
                axes.axhline(height, color=INK, linewidth=0.8, linestyle="--" if height else "-")
        axes.set(xlabel=label, ylabel="NPDE")
    legend_on_top(figure)


def vpc(figure: Figure, table: pd.DataFrame, x: str, label: str, log: bool | None, log_x: bool) -> None:
    strata = table.groupby("stratum", sort=False)
    grid = panels(figure, 2 * len(strata), 2, (3.7, 2.7), legend=True)
    for (title, rows), left, right in zip(strata, grid[::2], grid[1::2], strict=True):
        values = rows[rows["statistic"] != "BQL fraction"]
        for statistic, own in values.groupby("statistic", sort=False):
            _band(left, own, x, median=statistic == ("mean" if (values["statistic"] == "mean").any() else "p50"))
        for marker, side, open_side in (("v", "upper", "lower"), ("^", "lower", "upper")):
            if len(hidden := values[np.isinf(values[f"observed_{open_side}"])]):
                left.plot(
                    hidden[x], hidden[f"observed_{side}"], marker, color=RED, markersize=5, label="beyond the limit"
                )
        left.vlines(values[x], values["observed_lower"], values["observed_upper"], color=INK)
        left.set(title=title, xlabel=x.lower(), ylabel=label)
        seen = values[["observed_lower", "observed_upper"]].to_numpy()
        seen = seen[np.isfinite(seen) & (seen != 0)]
        if suits_log(seen) if log is None else log:
            left.set_ylim(seen[seen > 0].min() / 5, max(seen.max(), values["simulated_upper"].max()) * 1.3)
            log_scale(left, "y")
        _band(right, rows[rows["statistic"] == "BQL fraction"], x, median=True)
        right.set(title=title, xlabel=x.lower(), ylabel="BQL fraction", ylim=(-0.03, 1.03))
        if log_x:
            log_scale(left, "x")
            log_scale(right, "x")
    legend_on_top(figure)


def _band(axes: Axes, rows: pd.DataFrame, x: str, *, median: bool) -> None:
    colour, label = (BLUE, "simulated 95% interval") if median else (GREY, "simulated, outer percentiles")
    axes.fill_between(
        rows[x], rows["simulated_lower"], rows["simulated_upper"], color=colour, alpha=0.3, linewidth=0, label=label
    )
    axes.plot(
        rows[x], rows["observed"], "o-" if median else "o--", color=INK, markersize=3, linewidth=1, label="observed"
    )
