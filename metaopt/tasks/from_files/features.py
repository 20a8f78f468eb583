"""Turns a table's columns into the inputs of a model."""

import collections
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import mlp
from metaopt.tasks.from_files.scaling import standardize
from metaopt.tasks.from_files.targets import FEW

_MOST_CATEGORIES = 100


class Column(NamedTuple):
    """A column of the table, ready to be written as features."""

    kind: str
    """It is `numeric`, `date` or `categorical`. Any other kind says why it is left out."""
    values: np.ndarray = np.empty(0)
    """Each row has a number (NaN if it is empty), or a category from 0 (-1 if it is rare)."""
    width: int = 0
    """The number of features that the column becomes."""

    def write(self, out: np.ndarray, train: np.ndarray) -> None:
        """Fills `out` with one-hot categories, or with standardised numbers and an empty flag."""
        if self.kind == "categorical":
            out[:] = self.values[:, None] == np.arange(self.width)
            return
        is_empty = np.isnan(self.values)
        standard = standardize(self.values[:, None], train[~is_empty[train]])
        out[:, 0] = np.where(is_empty, 0, standard[:, 0])
        out[:, 1:] = is_empty[:, None]


def of_numbers(kind: str, values: np.ndarray, train: np.ndarray) -> Column:
    if len(np.unique(values[train])) < 2:
        return Column("constant")
    return Column(kind, values, 1 + int(np.isnan(values[train]).any()))


def of_words(words: pd.Series, train: np.ndarray, is_categorical: bool) -> Column:
    """The categories, and whether the column is of any use, follow from the training rows."""
    counts = words.iloc[train].value_counts().sort_index()
    filled = counts.drop("", errors="ignore")
    if len(counts) < 2:
        return Column("constant")
    if not is_categorical and len(filled) > max(filled.sum() / 2, FEW):
        return Column("free text")
    common = counts.sort_values(ascending=False, kind="stable").index[:_MOST_CATEGORIES]
    return Column("categorical", common.get_indexer(words), len(common))


def joined(path: Path, columns: dict[str, Column], train: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns the inputs, and a description of them."""
    used = [column for column in columns.values() if column.width]
    left_out = mlp.listed([f"{name} ({c.kind})" for name, c in columns.items() if not c.width])
    if not used:
        raise MetaoptError(
            f"{path} has no column that can serve as a feature: {left_out}. The option "
            "numeric=NAME or categorical=NAME keeps a column."
        )
    rows, ends = len(used[0].values), np.cumsum([column.width for column in used])
    if rows * ends[-1] > mlp.MOST_NUMBERS:
        widest = max(columns, key=lambda name: columns[name].width)
        raise MetaoptError(
            f"{path} gives {rows:,} rows of {ends[-1]:,} features, more than "
            f"{mlp.MOST_NUMBERS:,} numbers. drop={widest} would save {columns[widest].width} "
            f"features. {mlp.TOO_LARGE}"
        )
    x = np.empty((rows, ends[-1]), np.float32, order="F")
    for column, end in zip(used, ends, strict=True):
        column.write(x[:, end - column.width : end], train)
    kinds = collections.Counter(column.kind for column in used)
    listed = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items(), reverse=True))
    about = f"{ends[-1]:,} features from {len(used):,} columns ({listed})"
    return x, about + (f", without {left_out}" if left_out else "")
