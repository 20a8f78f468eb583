"""Refuses a table in which some rows are totals or averages of the others."""

from pathlib import Path

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import cells

_LABEL = (
    r"(?i:(.{0,30}[^\pL])?((sub|zwischen|gesamt)?(totals?|totale|sum|summe)|(ins)?gesamt"
    r"|mean|average|avg|mittelwert|median)([^\pL].{0,30})?|min|max|std|count)"
)


def check(path: Path, labels: list[pd.Series], numbers: pd.DataFrame, used: np.ndarray) -> None:
    """Looks at the rows that `used` marks. `labels` are the columns that may name a summary."""
    is_summary = _is_total(numbers.to_numpy())
    for column in labels:
        is_summary |= _is_labelled_summary(cells.matches(column, _LABEL), numbers)
    if len(found := np.flatnonzero(is_summary & used)):
        below = len(numbers) - found[0]
        footer = f", or add footer={below}" if below <= 3 and numbers.index.name == "line" else ""
        raise MetaoptError(
            f"In {path}, {numbers.index.name} {numbers.index[found[0]]:,} is a total or an average "
            f"of other rows. Remove every such row{footer}."
        )


def _is_total(numbers: np.ndarray) -> np.ndarray:
    """Marks each row that holds the sum of all other rows, in a tenth or more of its numbers."""
    sums = np.zeros(len(numbers))
    for column in numbers.T:
        column = np.nan_to_num(column, posinf=0, neginf=0)
        row = np.abs(column).argmax()
        if np.count_nonzero(column) > 10 and np.count_nonzero(abs(column) == abs(column[row])) == 1:
            sums[row] += abs(column.sum() - 2 * column[row]) <= 1e-5 * abs(column[row])
    return (sums > 0) & (10 * sums >= np.isfinite(numbers).sum(1))


def _is_labelled_summary(is_labelled: np.ndarray, numbers: pd.DataFrame) -> np.ndarray:
    """Marks the labelled rows, if half of their numbers sum or average the unlabelled rows.

    Those are all such rows, or the block above or below. The label alone could be a category.
    """
    own = numbers[is_labelled].to_numpy()
    agrees = np.zeros(own.shape, bool)
    if len(own):
        block = is_labelled.cumsum()
        for group, shift in ((0 * block, 0), (block, -1), (block, 0)):
            others, beside = numbers[~is_labelled].groupby(group[~is_labelled]), group + shift
            deviation, *summaries = (
                others.agg(name).reindex(beside[is_labelled]).to_numpy()
                for name in ("std", "sum", "mean", "median")
            )
            is_measured = np.isfinite(own) & (others.nunique().max().to_numpy() > 5)
            agrees |= is_measured & (abs(own - summaries) < 0.02 * deviation).any(0)
    return is_labelled & (2 * agrees.sum() >= max(np.isfinite(own).sum(), 1))
