"""The look that all plots share. matplotlib is imported only when something is drawn."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK, BLUE, RED, GREY, ORANGE = "#222222", "#1f6fb2", "#d1495b", "#8a8f98", "#e69f00"
_LEAST_SMOOTHED = 12
SERIES = [BLUE, RED, ORANGE, "#009e73", "#8e6bbf", "#56b4e9", INK]
_SETTINGS = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # IDs and names are text, whatever they hold
    "svg.fonttype": "none",
}


@contextlib.contextmanager
def drawing(figure: Figure | None) -> Iterator[Figure]:
    import matplotlib

    if figure is None:  # outside the context, which would undo what a notebook's backend sets as it starts
        from matplotlib import pyplot

        figure = pyplot.figure()
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        yield figure


def panels(
    figure: Figure, count: int, columns: int, size: tuple[float, float], *, left: float = 0.65, legend: bool = False
) -> list[Axes]:
    """`count` axes of `size` inches each, with fixed margins, which cost a fraction of an automatic layout."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    top, gap = 0.6 if legend else 0.3, 0.7
    width, height = left + columns * (size[0] + gap) - gap + 0.25, top + rows * (size[1] + gap) - gap + 0.5
    figure.set_size_inches(width, height)
    margins = dict(left=left / width, right=1 - 0.25 / width, bottom=0.5 / height, top=1 - top / height)
    grid = figure.add_gridspec(rows, columns, wspace=gap / size[0], hspace=gap / size[1], **margins)
    return [figure.add_subplot(grid[k]) for k in range(count)]


def legend_on_top(figure: Figure) -> None:
    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handles.values(),
        handles.keys(),
        loc="upper center",
        ncols=(len(handles) or 1) if len(handles) <= 6 else 4,
        columnspacing=1.0,
        handletextpad=0.4,
    )


def smoother(axes: Axes, x: ArrayLike, y: ArrayLike, *, log: bool = False) -> None:
    """Local straight lines through the nearest half of the points, with tricube weights."""
    with np.errstate(divide="ignore", invalid="ignore"):
        points = np.log(np.array([x, y], float)) if log else np.array([x, y], float)
    along, height = points[:, np.isfinite(points).all(0)]
    if len(along) < _LEAST_SMOOTHED or np.ptp(along) == 0:
        return
    grid = np.unique(np.quantile(along, np.linspace(0.01, 0.99, 40)))
    offsets = along - grid[:, None]
    reach = np.median(abs(offsets), axis=1, keepdims=True).clip(min=0.15 * np.ptp(grid) + 1e-300)
    weights = (1 - (abs(offsets) / (1.01 * reach)).clip(max=1) ** 3) ** 3
    weights /= weights.sum(1, keepdims=True)
    centre = (weights * offsets).sum(1, keepdims=True)
    spread = (weights * (offsets - centre) ** 2).sum(1) + (0.02 * reach[:, 0]) ** 2
    line = grid, weights @ height - centre[:, 0] * ((weights * (offsets - centre)) @ height) / spread
    axes.plot(*(np.exp(line) if log else line), color=ORANGE, linewidth=1.8, label="smoother")


def room_for(labels: Iterable[object]) -> float:
    """The left margin in inches for these tick labels."""
    return 0.3 + 0.075 * max((len(str(label)) for label in labels), default=0)


def suits_log(values: ArrayLike) -> bool:
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    return bool(len(values) and (values > 0).all() and values.max() > 10 * values.min())


def log_scale(axes: Axes, which: str) -> None:
    from matplotlib import ticker

    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(
        ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5))
    )
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())
