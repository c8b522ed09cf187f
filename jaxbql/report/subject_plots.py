"""Plots of subjects' curves, forecasts and random effects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.report.record_plots import marks
from jaxbql.report.result import Captions
from jaxbql.report.style import BLUE, GREY, INK, RED, legend_on_top, log_scale, panels, smoother, suits_log

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_FORECASTS, _MOST_QUANTITIES = 12, 36


def _limits(axes: Axes, rows: pd.DataFrame) -> None:
    for limit in rows.columns.intersection(["LLOQ", "ULOQ"]):
        if rows[limit].nunique() == 1:
            axes.axhline(rows[limit].max(), linestyle=":", color=RED, linewidth=1, label="limit")
        elif rows[limit].notna().any():
            axes.plot(rows["TIME"], rows[limit], ":", color=RED, linewidth=1, drawstyle="steps-mid", label="limit")


def _by_subject(figure: Figure, table: pd.DataFrame, captions: Captions) -> list[tuple[Axes, tuple, pd.DataFrame]]:
    """A labelled panel for each subject, endpoint and `run` of the clock."""
    groups = list(table.groupby(["ID", "DVID", "run"], sort=False))
    order = {label: place for place, label in enumerate(table["ID"].unique())}
    groups.sort(key=lambda group: (order[group[0][0]], *group[0][1:]))
    restarts, several = table["run"].max() > 1, table["DVID"].nunique() > 1
    columns = 2 if len(groups) <= 4 else 4 if restarts or several else 3
    size = (6.5, 2.8) if len(groups) == 1 else (8.9 / columns - 0.65, 2.4 if columns == 2 else 1.4)
    found = []
    for axes, (key, rows) in zip(panels(figure, len(groups), columns, size, legend=True), groups, strict=True):
        title = f"ID {key[0]}, period {key[2]}" if restarts else f"ID {key[0]}"
        axes.set(title=title, xlabel=captions.time, ylabel=captions.value(key[1]))
        axes.locator_params(nbins=4)
        _limits(axes, rows.sort_values("TIME", kind="stable"))
        marks(axes, rows.dropna(subset="DV"), "TIME", "DV", size=4.5, alpha=1)
        found.append((axes, key, rows))
    return found


def profiles(figure: Figure, table: pd.DataFrame, curves: pd.DataFrame, captions: Captions) -> None:
    by_panel = curves.groupby(["ID", "DVID", "run"])
    for axes, key, rows in _by_subject(figure, table, captions):
        own = by_panel.get_group(key)
        for _, part in own.groupby("period"):
            axes.plot(part["TIME"], part["PRED"], "--", color=GREY, linewidth=1, label="population")
            axes.plot(part["TIME"], part["IPRED"], color=INK, linewidth=1, label="individual")
        if suits_log(table.loc[table["DVID"] == key[1], "DV"]):
            axes.set_ylim(rows["DV"].min() / 4, max(rows["DV"].max(), own[["IPRED", "PRED"]].max().max()) * 1.6)
            log_scale(axes, "y")
    legend_on_top(figure)


def forecasts(figure: Figure, table: pd.DataFrame, captions: Captions, level: float) -> None:
    """Bands where the rows are dense enough to show the curve, and bars where a line between them would mislead."""
    shown = table[table["ID"].isin(table["ID"].unique()[:_MOST_FORECASTS])]
    for axes, _, rows in _by_subject(figure, shown, captions):
        for _, own in rows.sort_values("TIME", kind="stable").groupby("period"):
            dense = len(own) >= 25
            for prefix, alpha, what in (("DV_", 0.2, "new measurement"), ("", 0.45, "individual prediction")):
                time, lower, upper = own["TIME"], own[f"{prefix}lower"], own[f"{prefix}upper"]
                label = f"{what}, {100 * level:g}%"
                if dense:
                    axes.fill_between(time, lower, upper, color=BLUE, alpha=alpha, linewidth=0, label=label, zorder=1)
                else:
                    axes.vlines(time, lower, upper, color=BLUE, alpha=alpha, linewidth=7, label=label, zorder=1)
            axes.plot(own["TIME"], own["median"], "-" if dense else "_", color=INK, linewidth=1, label="median")
    legend_on_top(figure)


def bands(figure: Figure, table: pd.DataFrame, captions: Captions) -> None:
    groups = table.groupby("DVID")
    for axes, (dvid, rows) in zip(panels(figure, len(groups), 2, (3.7, 2.7), legend=True), groups, strict=True):
        axes.vlines(rows["TIME"], rows["p5"], rows["p95"], color=BLUE, alpha=0.4, linewidth=5, label="5% to 95%")
        axes.plot(rows["TIME"], rows["p50"], "o", color=INK, markersize=3, label="median individual prediction")
        axes.set(xlabel=captions.time, ylabel=captions.value(dvid))
    legend_on_top(figure)


def distributions(
    figure: Figure, quantities: Mapping[str, tuple[np.ndarray, np.ndarray]], prior_sd: Mapping[str, float]
) -> None:
    """Each quantity's conditional draws and modes; for a random effect also the normal density that the model gives."""
    shown = list(quantities.items())[:_MOST_QUANTITIES]
    for axes, (name, (draws, modes)) in zip(
        panels(figure, len(shown), 4, (1.65, 1.3), legend=True), shown, strict=True
    ):
        draws = draws[np.isfinite(draws)]
        if len(draws) and np.ptp(draws) > 1e-9 * np.abs(draws).max():
            axes.hist(draws, bins=25, density=True, color=BLUE, alpha=0.5, label="conditional draws")
        axes.plot(modes, np.full(len(modes), 0.03), "|", color=INK, transform=axes.get_xaxis_transform(), label="modes")
        if sd := prior_sd.get(name):
            z = np.linspace(-3.5, 3.5, 100)
            axes.plot(sd * z, np.exp(-(z**2) / 2) / (sd * np.sqrt(2 * np.pi)), color=RED, label="the model's density")
        axes.set(xlabel=name, yticks=[])
        axes.locator_params(axis="x", nbins=4)
    legend_on_top(figure)


def against_covariates(figure: Figure, pairs: list[tuple[str, str, float, pd.DataFrame]], columns: int) -> None:
    """For each covariate, effect and p-value, a table of `covariate` and `draw`. Categories are text."""
    grid = panels(figure, len(pairs), columns, (min(9.3 / columns - 0.7, 2.6), 1.4), legend=True)
    for axes, (covariate, effect, p_value, rows) in zip(grid, pairs, strict=True):
        along = rows["covariate"]
        if pd.api.types.is_numeric_dtype(along):
            smoother(axes, along, rows["draw"])
        else:
            along, levels = along.cat.codes, along.cat.categories
            axes.plot(rows["draw"].groupby(along).mean(), "D", color=RED, markersize=5, zorder=3, label="mean")
            axes.set_xticks(range(len(levels)), levels)
            along = along + np.resize(np.linspace(-0.2, 0.2, 23), len(along))
        (dots,) = axes.plot(along, rows["draw"], "o", color=BLUE, markersize=3, label="conditional draws", zorder=1)
        dots.set(alpha=0.3, markeredgewidth=0, rasterized=len(rows) > 1000)
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.locator_params(axis="y", nbins=4)
        axes.set(title=f"p = {p_value:.2g}" if np.isfinite(p_value) else "not tested", xlabel=covariate, ylabel=effect)
    legend_on_top(figure)
