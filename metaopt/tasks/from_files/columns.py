"""What a table's column holds, and the features that it becomes."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import targets
from metaopt.tasks.from_files.options import Options
from metaopt.tasks.from_files.reading import UNNAMED

_MOST_CATEGORIES = 100
_IDENTIFIER = re.compile(rf"(?i:(.*[\W_])?id|index)|.*[a-z]I[dD]|{UNNAMED}.*")
# What people write for a date or a number. These read nothing: they tell text that pandas could
# not read from categories.
_LIKE_DATE = (
    r"(\d{1,4}([-/.]\d\d?[-/.]|[- ][A-Za-z]{3,9}[- ])|[A-Za-z]{3,9} \d\d?, )\d{2,4}([ T].*)?"
)
_LIKE_NUMBER = (
    r"[-+\u2212(]?[$€£¥]? ?-?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-)]?(\s?[%$€£¥]| [^\d\s]{1,4})?"
)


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
        standard = targets.standardize(self.values[:, None], train[~is_empty[train]])
        out[:, 0] = np.where(is_empty, 0, standard[:, 0])
        out[:, 1:] = is_empty[:, None]


def feature(column: pd.Series, train: np.ndarray, options: Options, where: str) -> Column:
    """Categories, and whether the column is of any use, follow from the rows `train` alone."""
    is_forced = column.name in options.categorical
    if not is_forced and _IDENTIFIER.fullmatch(str(column.name)) and _is_distinct(column):
        return Column("identifier", np.empty(0))
    kind, values = ("text", as_text(column, where)) if is_forced else read(column, options, where)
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


def read(column: pd.Series, options: Options, where: str) -> tuple[str, pd.Series]:
    """`numeric` or `date` with floats, or `text` with strings. Empty cells are NaN."""
    if column.dtype.kind in "mM":
        return "date", _seconds(column)
    if column.dtype.kind in "biuf":
        return "numeric", _finite(column, where)
    text = as_text(column, where)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "text", text
    counts = text.value_counts()
    distinct = counts.index.to_series().astype(object)  # Python's patterns know every script

    def mostly(pattern: str) -> bool:
        fits = distinct.str.fullmatch(pattern).to_numpy(bool)
        share = counts[fits].sum() / max(counts.sum(), 1)
        return share >= 0.9 or (share >= 0.5 and (~fits).sum() <= 3)

    def first_unread(parsed: pd.Series) -> str:
        unread = text[parsed.isna() & text.notna()]
        return (
            f"In {where}, row {unread.index[0]:,} has {unread.iloc[0][:60]!r}"
            if len(unread)
            else ""
        )

    or_else = (
        f"To use it as it is, add categorical={column.name}; to leave it out, drop={column.name}."
    )
    if len(counts) and distinct.str.lower().isin(["true", "false"]).all():
        return "numeric", text.str.lower().map({"true": 1.0, "false": 0.0}).astype(float)
    if mostly(_LIKE_DATE):
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if options.date_format and first_unread(dates):
            try:
                dates = pd.to_datetime(text, format=options.date_format, errors="coerce", utc=True)
            except (ValueError, re.error) as error:
                raise MetaoptError(f"date_format is not valid: {error}.") from error
        if problem := first_unread(dates):
            raise MetaoptError(
                f"{problem}, which is not a date of the form {options.date_format or '%Y-%m-%d'}. "
                f"Give the form with an option such as date_format=%d/%m/%Y. {or_else}"
            )
        return "date", _seconds(dates)
    if mostly(_LIKE_NUMBER):
        # Under decimal=comma, pandas has left this column as text for a reason that is named here.
        plain = text.str.replace(options.thousands or "", "").str.replace("\u2212", "-")
        if options.decimal == ",":
            plain = plain.str.replace(".", "?").str.replace(",", ".")
        numbers = pd.to_numeric(plain, errors="coerce")
        if problem := first_unread(numbers):
            raise MetaoptError(
                f"{problem}, which is not a plain number. Options say how numbers are written: "
                "decimal=comma; thousands=comma, point or space; missing=TEXT "
                f"for an empty cell. Units and further header rows must be removed. {or_else}"
            )
        return "numeric", _finite(numbers, where)
    return "text", text


def as_text(column: pd.Series, where: str) -> pd.Series:
    filled = column.dropna()
    if filled.dtype == object and not filled.map(pd.api.types.is_scalar).all():
        raise MetaoptError(
            f"There are lists or records in {where}, and a cell must hold one value. "
            f"Leave it out with drop={column.name}, or save the arrays as an .npz."
        )
    text = filled.astype(str).str.strip().str.normalize("NFKC")
    return text[text != ""].reindex(column.index)


def _seconds(times: pd.Series) -> pd.Series:
    return (times - times.min()).dt.total_seconds()


def _finite(column: pd.Series, where: str) -> pd.Series:
    numbers = pd.Series(column.to_numpy(float, na_value=np.nan), column.index)
    if (is_infinite := np.isinf(numbers)).any():
        raise MetaoptError(
            f"In {where}, row {is_infinite.idxmax():,} is infinite. Empty that cell."
        )
    return numbers
