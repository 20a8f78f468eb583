"""Refuses a table in which some rows are totals or averages of the others."""

from pathlib import Path

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import cells

_LABEL = (
    r"(?i:(.{0,30}[^\pL])?((sub|zwischen|gesamt)?(totals?|totale|sum|summe)|(ins)?gesamt"
    r"|mean|average|avg|mittelwert|median)([^\pL].{0,30})?)"
)


def check(path: Path, labels: list[pd.Series], numbers: pd.DataFrame, used: np.ndarray) -> None:
    """Looks at the rows that `used` marks. `labels` are the columns that may name a summary."""
    is_summary = _is_total(numbers)
    for column in labels:
        is_summary |= _is_labelled_summary(cells.matches(column, _LABEL), numbers)
    if len(found := np.flatnonzero(is_summary & used)):
        below = len(numbers) - found[0]
        footer = f", or add footer={below}" if below <= 3 and numbers.index.name == "line" else ""
        raise MetaoptError(
            f"In {path}, {numbers.index.name} {numbers.index[found[0]]:,} is a total or an average "
            f"of other rows. Remove every such row{footer}."
        )


def _is_total(numbers: pd.DataFrame) -> np.ndarray:
    """Marks the totals that need no label.

    A total sums all other rows in a tenth of its numbers. A subtotal sums the rows above or below,
    which chance does more often, so it must do that in several numbers and in most of them.
    """
    rows, (filled, totals, subtotals) = np.arange(len(numbers)), np.zeros((3, len(numbers)))
    for _, values in numbers.items():
        column = np.nan_to_num(values.to_numpy(), posinf=0, neginf=0)
        filled += values.notna().to_numpy()
        top = abs(column).argmax()
        totals += _sums_earlier(column, np.r_[rows[rows != top], top])
        subtotals += _sums_earlier(column, rows) | _sums_earlier(column, rows[::-1])
    return (totals >= np.maximum(filled / 10, 1)) | (subtotals > np.maximum(filled / 2, 1))


def _sums_earlier(column: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Marks each value that sums ten or more smaller ones: all that come before it in `order`."""
    values, marks = column[order], np.zeros(len(column), bool)
    earlier, size = values[:-1], abs(values[1:])
    margin = 1 if (values % 1).any() else 2  # small whole numbers of both signs agree by chance
    is_largest = size > margin * np.maximum.accumulate(abs(earlier))
    marks[order[1:]] = (
        is_largest
        & (np.cumsum(earlier != 0) >= 10)
        & (abs(earlier.cumsum() - values[1:]) <= 1e-5 * size)
    )
    return marks


def _is_labelled_summary(is_labelled: np.ndarray, numbers: pd.DataFrame) -> np.ndarray:
    """Marks the labelled rows, if most of their numbers sum or average the unlabelled rows.

    Those are all such rows, or the block above or below. The label alone could be a category.
    """
    if not is_labelled.any():
        return is_labelled
    numbers = numbers.loc[:, numbers[~is_labelled].nunique() > 5]  # few values agree by chance
    own, block = numbers[is_labelled].to_numpy(), is_labelled.cumsum()
    agrees = np.zeros(own.shape, bool)
    for group, shift in ((0 * block, 0), (block, -1), (block, 0)):
        others = numbers[~is_labelled].groupby(group[~is_labelled])
        deviation, *summaries = (
            others.agg(name).reindex(group[is_labelled] + shift).to_numpy()
            for name in ("std", "sum", "mean", "median")
        )
        agrees |= (abs(own - summaries) < 0.02 * deviation).any(0)
    return is_labelled & (2 * agrees.sum() > np.isfinite(own).sum())
