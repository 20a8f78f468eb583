"""Finds columns that number the rows. In sorted data, such a column gives the target away."""

import numpy as np

_SHORT = 60


def is_counter(numbers: np.ndarray) -> bool:
    """A counter is different whole numbers, in any order, that fill over half of their range.

    So its rows may have been shuffled or filtered, and one in 50 may be a copy. Ages or heights
    can fill a short range too, so a short counter must start at 0 or 1 and have no gap. Calendar
    years are no counter. NaN stands for a cell without a number.
    """
    filled = numbers[~np.isnan(numbers)]
    if len(filled) < max(0.9 * len(numbers), 3) or (filled != filled.round()).any():
        return False
    low, high, count = filled.min(), filled.max(), len(np.unique(filled))
    if count < 0.98 * len(filled) or 1500 <= low <= high <= 2100:
        return False
    return bool(high - low < 2 * count if count > _SHORT else low in (0, 1) and high - low < count)


def columns_of(matrix: np.ndarray) -> list[int]:
    """Returns the indices of the columns that are counters."""
    is_wide_enough = matrix.max(0).astype(float) - matrix.min(0) >= len(matrix) / 2
    return [
        i for i in np.flatnonzero(is_wide_enough).tolist() if is_counter(matrix[:, i].astype(float))
    ]
