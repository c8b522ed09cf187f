"""Bins along time that follow the sampling schedule, and never cut through the samples of one nominal time."""

from collections.abc import Sequence

import numpy as np

from jaxbql.errors import ModelError

_MOST_BINS, _USUAL_BINS, _LEAST_RECORDS = 20, 10, 12
_CHANCE = 7.0  # over the root of their number: the log of a ratio of records' spacings that chance does not reach
_WIDE = 0.3  # of its time: a spread of records that is more than the scatter about one nominal time
_SCATTER = 0.1  # of its time: a gap between two records that may lie within one nominal time
_VISIBLE = 0.04  # of the whole axis


def time_bins(
    time: np.ndarray, bins: int | Sequence[float] | None = None, series: np.ndarray | None = None
) -> np.ndarray:
    """Each record's bin: between the given edges, among that many of like size, or by default one a nominal time.

    `series` numbers the records that were sampled one after another, which tells close nominal times from scatter.
    """
    if bins is not None and np.ndim(bins):
        edges = np.sort(np.asarray(bins, float))
        on_last = np.isin(time, edges[1:][-1:])  # a bin holds its lower edge, and the last one its upper edge too
        return np.searchsorted(edges, time, side="right") - on_last
    if bins is not None and not (isinstance(bins, int | np.integer) and bins >= 1):
        raise ModelError(f"bins is {bins!r}. Give a number of bins, or their edges.")
    ordered, most = np.sort(time), bins or _MOST_BINS
    cuts = np.flatnonzero(np.diff(ordered)) + 1
    if len(cuts) >= _MOST_BINS:
        cuts = _cuts(ordered, len(time) / (4 * bins) if bins else max(len(time) / _USUAL_BINS, _LEAST_RECORDS))
    elif series is not None:
        cuts = _between_visits(ordered, series[np.argsort(time)], cuts)
    if len(cuts) >= most:
        even = np.arange(1, most) * len(time) / most
        cuts = np.unique(cuts[np.abs(cuts - even[:, None]).argmin(1)])
    return np.searchsorted(ordered[cuts], time, side="right")


def _between_visits(ordered: np.ndarray, series: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Those of the `cuts` that lie in a wide gap, or before a time at which a series is sampled again."""
    kept, origin = [0], min(ordered[0], 0)
    for cut, end in zip(cuts, np.append(cuts, len(ordered))[1:], strict=True):
        wide = ordered[cut] - ordered[cut - 1] > _SCATTER * (ordered[cut] - origin)
        if wide or np.isin(series[cut:end], series[kept[-1] : cut]).any():
            kept.append(cut)
    return np.array(kept[1:], int)


def _cuts(ordered: np.ndarray, size: float) -> np.ndarray:
    """The places at which a bin starts. Where sampling is continuous, a bin has about `size` records."""
    gaps = np.diff(ordered)
    reach, resolution = max(len(ordered) // 100, 5), gaps[gaps > 0].min()
    origin, length = min(ordered[0], 0), ordered[-1] - ordered[0]
    cuts, parts = [], [(0, len(ordered))]
    while parts:
        start, end = parts.pop()
        own = ordered[start:end]
        between = _valley(own, reach, resolution)
        low, middle, high = own[[len(own) // 10, len(own) // 2, -1 - len(own) // 10]]
        if between is None and len(own) > 1.5 * size and high - low > max(_WIDE * (middle - origin), _VISIBLE * length):
            between = len(own) // 4, len(own) - len(own) // 4
        if between is not None:
            first, last = between
            widths = np.diff(own[max(first - 1, 0) : last + 1])
            near_middle = 1 - 1e-3 * np.abs(np.linspace(-1, 1, len(widths)))  # which decides among equal gaps
            if widths.max() > 0:
                cuts.append(start + max(first, 1) + int((widths * near_middle).argmax()))
                parts += [(start, cuts[-1]), (cuts[-1], end)]
    return np.sort(np.array(cuts, int))


def _valley(ordered: np.ndarray, reach: int, resolution: float) -> tuple[int, int] | None:
    """The first and last of a stretch of records that lie far more thinly than some on both sides of it."""
    if len(ordered) <= 3 * reach:
        return None
    spans = np.maximum(ordered[reach:] - ordered[:-reach], resolution)
    densest = np.maximum(np.minimum.accumulate(spans), np.minimum.accumulate(spans[::-1])[::-1])
    best = int((spans / densest).argmax())
    return (best + 1, best + reach) if spans[best] > np.exp(_CHANCE / reach**0.5) * densest[best] else None
