"""Subjects of unequal size as arrays of a few fixed shapes."""

import numpy as np

_WORTH_COMPILING = 20_000  # padded slots that a further bucket, with kernels of its own, must save
_LEAST_ROOM = 4


def padded(start: np.ndarray, count: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices (n, width) that repeat each subject's last entry, and which of them are not padding."""
    place = np.arange(width)
    return np.maximum(start[:, None] + np.minimum(place, count[:, None] - 1), 0), place < count[:, None]


def rounded(size: int, *, roomy: bool = False) -> int:
    """Up to four significant bits, so that studies of similar size share kernels at little cost in padding.

    With `roomy`, to a power of two, so that one patient after another does.
    """
    if roomy:
        return max(1 << (int(size) - 1).bit_length(), _LEAST_ROOM)
    step = 1 << max(int(size).bit_length() - 4, 0)
    return max(int(size + -size % step), 1)


def split(subjects: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Cut subjects, sorted by size, wherever that saves enough padding."""
    if len(subjects) > 1:
        count = np.arange(1, len(subjects) + 1)
        first, last = (np.maximum.accumulate(sizes[:, subjects[::way]], axis=1).sum(0) * count for way in (1, -1))
        saved = first[-1] - first[:-1] - last[-2::-1]
        cut = int(saved.argmax()) + 1
        if saved[cut - 1] > max(_WORTH_COMPILING, 0.3 * first[-1]):
            return split(subjects[:cut], sizes) + split(subjects[cut:], sizes)
    return [subjects]
