"""The features that a table's column becomes."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from metaopt.tasks.from_files import cells
from metaopt.tasks.from_files.options import Options
from metaopt.tasks.from_files.reading import UNNAMED
from metaopt.tasks.from_files.scaling import standardize

_MOST_CATEGORIES = 100
_IDENTIFIER = re.compile(rf"(?i:(.*[\W_])?id|index)|.*[a-z]I[dD]|{UNNAMED}.*")


class Column(NamedTuple):
    kind: str
    """`numeric`, `date` or `categorical`; or why it is left out."""
    values: np.ndarray
    """Numbers, NaN where empty; or each row's category from 0, and -1 for a rare one."""
    width: int = 0
    """The features that it becomes."""

    def write(self, out: np.ndarray, train: np.ndarray) -> None:
        """Fills `out`: one-hot for categories; else standardised, with a flag for empty cells."""
        if self.kind == "categorical":
            out[:] = self.values[:, None] == np.arange(self.width)
            return
        is_empty = np.isnan(self.values)
        standard = standardize(self.values[:, None], train[~is_empty[train]])
        out[:, 0] = np.where(is_empty, 0, standard[:, 0])
        out[:, 1:] = is_empty[:, None]


def of_column(column: pd.Series, train: np.ndarray, options: Options, where: str) -> Column:
    """Categories, and whether the column is of any use, follow from the rows `train` alone."""
    is_forced = column.name in options.categorical
    if not is_forced and _IDENTIFIER.fullmatch(str(column.name)) and _is_distinct(column):
        return Column("identifier", np.empty(0))
    if is_forced:
        kind, values = "text", cells.as_text(column, where)
    else:
        kind, values = cells.read(column, options, where)
    known = values.iloc[train]
    if known.nunique(dropna=False) < 2:
        return Column("constant", np.empty(0))
    if kind != "text":
        return Column(kind, values.to_numpy(), 1 + int(known.isna().any()))
    if not is_forced and known.nunique() > max(known.count() / 2, 20):
        return Column("free text", np.empty(0))
    counts = (
        known.fillna("").value_counts().sort_index().sort_values(ascending=False, kind="stable")
    )
    common = counts.index[:_MOST_CATEGORIES]
    return Column("categorical", common.get_indexer(values.fillna("")), len(common))


def _is_distinct(column: pd.Series) -> bool:
    is_measured = column.dtype.kind == "f" and (column % 1 > 0).any()
    return not is_measured and column.astype(str).is_unique
