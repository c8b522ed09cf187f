"""Plots with one mark for each parameter, subject, method or replicate."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.report.style import BLUE, GREY, INK, RED, SERIES, legend_on_top, panels, room_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _bars(axes: Axes, values: pd.Series, colours: str | np.ndarray = BLUE) -> None:
    axes.barh(range(len(values)), values.fillna(0), color=colours, height=0.65)
    axes.set_yticks(range(len(values)), [str(label) for label in values.index])
    axes.invert_yaxis()
    axes.axvline(0, color=INK, linewidth=0.8)


def _height(rows: int) -> float:
    return max(1.6, 0.24 * rows)


def bars(figure: Figure, values: pd.Series, label: str, threshold: float | None = None) -> None:
    (axes,) = panels(figure, 1, 1, (5, _height(len(values))), left=room_for(values.index))
    _bars(axes, values, np.where(values.abs() > (threshold or np.inf), RED, BLUE))
    if threshold is not None:
        axes.axvline(threshold, color=GREY, linestyle="--", linewidth=0.8)
    axes.set_xlabel(label)


def omission(figure: Figure, shifts: pd.Series, records: pd.DataFrame, title: str, time: str) -> None:
    left, right = panels(figure, 2, 2, (3.5, max(2.5, _height(len(shifts)))), left=room_for(shifts.index))
    left.axvspan(-1, 1, color=GREY, alpha=0.15, linewidth=0)
    _bars(left, shifts, np.where(shifts.abs().round(1) >= 1, RED, BLUE))
    left.set(title=title, xlabel="shift in standard errors")
    left.locator_params(axis="x", nbins=5)
    dots = right.scatter(
        records["TIME"], records["pull"], c=records["probability"], s=14, vmin=0, vmax=1, cmap="viridis"
    )
    right.set(title="Where the BQL records' information lies", xlabel=time, ylabel="one record's pull, in SEs")
    bar = figure.colorbar(dots, ax=right, fraction=0.05, pad=0.03, ticks=[0, 1])
    bar.set_label("P(BQL | quantified records)", labelpad=-4)


def forest(figure: Figure, table: pd.DataFrame) -> None:
    """`table` is indexed by parameter and method, with estimate, lower and upper."""
    groups = table.groupby(level="parameter", sort=False)
    methods = table.index.unique("method")
    grid = panels(figure, len(groups), 3, (2.2, _height(len(methods)) * 0.8), left=room_for(methods))
    for place, (axes, (name, rows)) in enumerate(zip(grid, groups, strict=True)):
        rows, places = rows.droplevel("parameter").reindex(methods), np.arange(len(methods))
        colours = [SERIES[k % len(SERIES)] for k in places]
        axes.axvline(rows["estimate"].iloc[0], color=GREY, linestyle="--", linewidth=0.8)
        axes.hlines(places, rows["lower"], rows["upper"], colors=colours)
        axes.scatter(rows["estimate"], places, c=colours, s=18, zorder=3)
        axes.set_yticks(places, [""] * len(methods) if place % 3 else methods)
        axes.set(title=name, ylim=(len(methods) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=4)


def histograms(figure: Figure, replicates: pd.DataFrame, table: pd.DataFrame) -> None:
    for axes, name in zip(panels(figure, len(table), 4, (1.7, 1.3), legend=True), table.index, strict=True):
        axes.hist(replicates[name], bins=20, color=BLUE, alpha=0.6)
        axes.axvline(table.loc[name, "estimate"], color=INK, label="estimate")
        for end in ("lower", "upper"):
            axes.axvline(table.loc[name, end], color=RED, linestyle="--", label="percentile interval")
        axes.set_title(name)
        axes.locator_params(nbins=3)
    legend_on_top(figure)


def profile(figure: Figure, table: pd.DataFrame, name: str, threshold: float, interval: tuple[float, float]) -> None:
    (axes,) = panels(figure, 1, 1, (4.5, 2.8))
    shown = table[table["converged"] & (table["rise"] < 6 * threshold)]
    axes.plot(shown[name], shown["rise"], "o-", color=BLUE, markersize=4)
    axes.axhline(threshold, color=GREY, linestyle="--")
    for end in filter(np.isfinite, interval):
        axes.axvline(end, color=RED, linestyle=":")
    axes.set(xlabel=name, ylabel="rise in -2LL")


def operating(figure: Figure, table: pd.DataFrame, level: float) -> None:
    """Bias and coverage, from a table indexed by method and parameter."""
    names, methods = table.index.unique("parameter"), table.index.unique("method")
    both = panels(figure, 2, 2, (3.2, _height(len(names)) * 1.3), left=room_for(names), legend=True)
    for axes, column, reference in zip(both, ("bias%", "coverage%"), (0, 100 * level), strict=True):
        axes.axvline(reference, color=GREY, linestyle="--", linewidth=0.8)
        for k, method in enumerate(methods):
            places = np.arange(len(names)) + 0.5 * (k + 0.5) / len(methods) - 0.25
            axes.plot(table.loc[method, column], places, "o", color=SERIES[k % len(SERIES)], markersize=5, label=method)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel=column.replace("%", " (%)"), ylim=(len(names) - 0.5, -0.5))
    legend_on_top(figure)


def correlations(figure: Figure, table: pd.DataFrame) -> None:
    groups = table.groupby("DVID", sort=False)
    for axes, (dvid, rows) in zip(panels(figure, len(groups), 3, (2.3, 1.8), left=0.8), groups, strict=True):
        axes.bar(rows["lag"], 2 * rows["band"], 1, -rows["band"], color=GREY, alpha=0.25)
        axes.bar(rows["lag"], rows["correlation"], 0.3, color=np.where(rows["p_value"] < 0.05, RED, BLUE))
        axes.axhline(0, color=INK, linewidth=0.8)
        axes.set(title=f"DVID {dvid}" if len(groups) > 1 else "", xticks=rows["lag"].tolist())
        axes.set(xlabel="records apart (grey: 95% band)", ylabel="correlation of NPDE")


def agreement(figure: Figure, shares: pd.Series, pairs: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Differences as shares of what is allowed, then each named quantity's values here against NONMEM's."""
    first, *others = panels(figure, 1 + len(pairs), 3, (2.4, 2.2), left=room_for(shares.index))
    _bars(first, shares, np.where(shares <= 1, BLUE, RED))
    first.axvline(1, color=GREY, linestyle="--", linewidth=0.8)
    first.set(xlabel="difference over what is allowed", xlim=(0, None))
    for axes, (name, (theirs, ours)) in zip(others, pairs.items(), strict=True):
        axes.axline((theirs[0], theirs[0]), slope=1, color=GREY, linewidth=0.8)
        axes.scatter(theirs, ours, s=6, color=BLUE, rasterized=True)
        axes.set(title=name, xlabel="NONMEM", ylabel="jaxbql")
