"""Plots with one mark for each record or time bin. A censored record is a triangle at its limit."""

from __future__ import annotations

from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxbql.report.result import Captions
from jaxbql.report.style import BLUE, GREY, INK, RED, legend_on_top, log_scale, panels, smoother, suits_log

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = ((0, "o", BLUE, "quantified"), (1, "v", RED, "below the limit"), (-1, "^", RED, "above the limit"))
_MOST_VECTOR_MARKS = 3000
_MOST_LIMITS = 3


def marks(axes: Axes, rows: pd.DataFrame, x: str, y: str, size: float = 3.0, alpha: float = 0.5) -> None:
    for cens, marker, colour, label in _KINDS:
        if len(own := rows[rows["CENS"] == cens]):
            (drawn,) = axes.plot(own[x], own[y], marker, color=colour, label=label, markersize=size + abs(cens))
            drawn.set(alpha=alpha, markeredgewidth=0, rasterized=len(own) > _MOST_VECTOR_MARKS)


def _title(table: pd.DataFrame, dvid: object) -> str:
    return f"DVID {dvid}" if table["DVID"].nunique() > 1 else ""


def _time_axes(table: pd.DataFrame, captions: Captions) -> dict[str, str]:
    """By column. Time after dose has a panel only where it is not the time over again."""
    differs = table["TAD"].notna() & ~np.isclose(table["TAD"], table["TIME"])
    return {"TIME": captions.time} | ({"TAD": captions.after_dose} if differs.any() else {})


def censoring(figure: Figure, records: pd.DataFrame, bins: pd.DataFrame, captions: Captions) -> None:
    """Endpoints without BQL records are left out, unless none has any."""
    affected = records.loc[records["CENS"] == 1, "DVID"].unique()
    groups = (records[records["DVID"].isin(affected)] if len(affected) else records).groupby("DVID")
    grid = iter(panels(figure, len(groups) + len(affected), 2, (3.5, 2.3), legend=True))
    for dvid, rows in groups:
        marks(axes := next(grid), rows, "TIME", "DV")
        axes.set(title=_title(records, dvid), xlabel=captions.time, ylabel=captions.value(dvid))
        if suits_log(rows["DV"]):
            log_scale(axes, "y")
        if len(affected):
            shares, axes = bins[bins["DVID"] == dvid], next(grid)
            axes.plot(shares["TIME"], 100 * shares["bql"], "o-", color=RED, markersize=4)
            axes.set(title=_title(records, dvid), xlabel=captions.time, ylabel="BQL (%)", ylim=(-3, 103))
    legend_on_top(figure)


def goodness(figure: Figure, table: pd.DataFrame, captions: Captions) -> None:
    groups, along = table.groupby("DVID"), _time_axes(table, captions) | {"IPRED": "individual prediction"}
    each = 2 + len(along)
    columns = 4 if each == 4 else 3
    grid = iter(panels(figure, each * len(groups), columns, (9.4 / columns - 0.6, 2.0), legend=True))
    for dvid, rows in groups:
        logged, quantified = suits_log(rows["DV"]), rows[rows["CENS"] == 0]
        for column, label in (("PRED", "population prediction"), ("IPRED", "individual prediction")):
            # Predictions for BQL records can be vanishingly small, and would squeeze the rest into a corner.
            axes, ends = next(grid), (rows[[column, "DV"]].min().min(), rows[[column, "DV"]].max().max())
            ends = (max(ends[0], rows["DV"].min() / 10), ends[1]) if logged else ends
            marks(axes, rows.assign(**{column: rows[column].clip(lower=ends[0])}), column, "DV")
            axes.plot(ends, ends, color=INK, linewidth=0.8)
            smoother(axes, quantified[column].clip(lower=ends[0]), quantified["DV"], log=logged)
            axes.set(title=_title(table, dvid), xlabel=label, ylabel=captions.value(dvid))
            if logged:
                log_scale(axes, "x")
                log_scale(axes, "y")
        for column, label in along.items():
            _about_zero(axes := next(grid), quantified, column, "IWRES")
            axes.set(title=_title(table, dvid), xlabel=label)
    legend_on_top(figure)


def _about_zero(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> None:
    marks(axes, rows, x, y)
    for height in (-1.96, 0, 1.96):
        axes.axhline(height, color=INK, linewidth=0.8, linestyle="--" if height else "-")
    smoother(axes, rows[x], rows[y])
    axes.set_ylabel(y)


def npde(figure: Figure, table: pd.DataFrame, captions: Captions) -> None:
    groups = table[np.isfinite(table["NPDE"])].sort_values("NPDE").groupby("DVID")
    along = _time_axes(table, captions) | {"PRED": "population prediction"}
    each = 1 + len(along)
    grid = iter(panels(figure, each * len(groups), each, (8.9 / each - 0.6, 2.1), legend=True))
    for dvid, rows in groups:
        normal = [NormalDist().inv_cdf((k + 0.5) / len(rows)) for k in range(len(rows))]
        marks(axes := next(grid), rows.assign(normal=normal), "normal", "NPDE")
        axes.axline((0, 0), slope=1, color=INK, linewidth=0.8)
        axes.set(title=_title(table, dvid), xlabel="standard normal quantile", ylabel="NPDE")
        for column, label in along.items():
            _about_zero(axes := next(grid), rows, column, "NPDE")
            axes.set(title=_title(table, dvid), xlabel=label)
    legend_on_top(figure)


def vpc(
    figure: Figure, table: pd.DataFrame, records: pd.DataFrame, x: str, label: str, log: bool | None, log_x: bool
) -> None:
    """`records` has each observation's stratum, place `x`, DV, CENS and LLOQ, and a `caption` for its values."""
    strata = table.groupby("stratum", sort=False)
    fractions = table["statistic"] == "BQL fraction"
    with_bql = table["stratum"][fractions].unique()
    count = len(strata) + len(with_bql)
    grid = iter(panels(figure, count, 2, (3.7, 2.7) if count > 1 else (6.5, 3.2), legend=True))
    for title, rows in sorted(strata, key=lambda group: group[0] not in with_bql):
        own, values = records[records["stratum"] == title], rows[~fractions[rows.index]]
        drawn = [next(grid) for _ in range(1 + (title in with_bql))]
        _percentiles(drawn[0], values, own, x, log)
        drawn[0].set_ylabel(own["caption"].iloc[0])
        for axes in drawn[1:]:
            _band(axes, rows[fractions[rows.index]], x, median=True)
            axes.set(ylabel="BQL fraction", ylim=(-0.03, 1.03))
        for axes in drawn:
            axes.set(title=title, xlabel=label)
            if log_x:
                log_scale(axes, "x")
    legend_on_top(figure)


def _percentiles(axes: Axes, values: pd.DataFrame, records: pd.DataFrame, x: str, log: bool | None) -> None:
    marks(axes, records, x, "DV", size=2.5, alpha=0.5 if len(records) < 500 else 0.25)
    for limit in records["LLOQ"].dropna().value_counts().index[:_MOST_LIMITS]:
        axes.axhline(limit, color=RED, linestyle=":", linewidth=1, label="limit")
    central = "mean" if (values["statistic"] == "mean").any() else "p50"
    for statistic, own in sorted(values.groupby("statistic"), key=lambda group: group[0] != central):
        _band(axes, own, x, median=statistic == central)
    for marker, side, open_side in (("v", "upper", "lower"), ("^", "lower", "upper")):
        hidden = values[np.isinf(values[f"observed_{open_side}"])]
        if len(hidden):
            label = "percentile beyond the limit"
            axes.plot(hidden[x], hidden[f"observed_{side}"], marker, color=INK, markersize=5, label=label)
    axes.vlines(values[x], values["observed_lower"], values["observed_upper"], color=INK)
    seen = records["DV"]
    if (seen > 0).any() and (suits_log(seen) if log is None else log):
        room = 3 if records["CENS"].any() else 1.3
        axes.set_ylim(seen[seen > 0].min() / room, max(seen.max(), values["simulated_upper"].max()) * 1.3)
        log_scale(axes, "y")


def _band(axes: Axes, rows: pd.DataFrame, x: str, *, median: bool) -> None:
    """A box for each bin, from midway to one neighbour to midway to the other."""
    colour, label = (BLUE, "95% of simulations") if median else (GREY, "for outer percentiles")
    first, last = rows["first"].to_numpy(), rows["last"].to_numpy()
    edges = np.concatenate([first[:1], (last[:-1] + first[1:]) / 2, last[-1:]])
    if len(edges) == 2 and edges[0] == edges[1]:
        edges += 0.02 * (abs(edges[0]) or 1) * np.array([-1, 1])
    ends = (rows[f"simulated_{end}"].repeat(2) for end in ("lower", "upper"))
    axes.fill_between(edges.repeat(2)[1:-1], *ends, color=colour, alpha=0.3, linewidth=0, label=label)
    axes.plot(
        rows[x], rows["observed"], "o-" if median else "o--", color=INK, markersize=3, linewidth=1, label="observed"
    )
