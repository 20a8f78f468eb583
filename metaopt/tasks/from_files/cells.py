"""Whether a column's cells are numbers, dates or text, and their values."""

import re

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files.options import Options

_MINUS = "\u2212"
# What people write for a date or a number. These read nothing: they tell text that pandas could
# not read from categories.
_LIKE_DATE = (
    r"(\d{1,4}([-/.]\d\d?[-/.]|[- ][A-Za-z]{3,9}[- ])|[A-Za-z]{3,9} \d\d?, )\d{2,4}([ T].*)?"
)
_LIKE_NUMBER = (
    rf"[-+{_MINUS}(]?[$€£¥]? ?-?[.,]?\d[\d.,' ]*([eE][-+]?\d+)?[-)]?( ?[%$€£¥]| [^\d ]{{1,4}})?"
)


def read(column: pd.Series, options: Options, where: str) -> tuple[str, pd.Series]:
    """`numeric` or `date` with floats, or `text` with strings. Empty cells are NaN."""
    if column.dtype.kind in "mM":
        return "date", _seconds(column)
    if column.dtype.kind in "biuf":
        return "numeric", _checked(column, where)
    text = as_text(column, where)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "text", text
    counts = text.value_counts(sort=False)
    if len(counts) and counts.index.str.lower().isin(["true", "false"]).all():
        return "numeric", text.str.lower().map({"true": 1.0, "false": 0.0}).astype(float)
    if _is_mostly(_LIKE_DATE, counts):
        return "date", _seconds(_dates(text, options, where))
    if _is_mostly(_LIKE_NUMBER, counts):
        return "numeric", _checked(_numbers(text, options, where), where)
    return "text", text


def _is_mostly(pattern: str, counts: pd.Series) -> bool:
    """Whether nearly all cells fit, or most do and the others hold just a few words."""
    fits = np.asarray(counts.index.str.fullmatch(pattern), bool)
    share = counts[fits].sum() / max(counts.sum(), 1)
    return share >= 0.9 or (share >= 0.5 and (~fits).sum() <= 3)


def _dates(text: pd.Series, options: Options, where: str) -> pd.Series:
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    if options.date_format and dates.count() < text.count():
        try:
            dates = pd.to_datetime(text, format=options.date_format, errors="coerce", utc=True)
        except (ValueError, re.error) as error:
            raise MetaoptError(f"date_format is not valid: {error}.") from error
    advice = (
        f"a date of the form {options.date_format or '%Y-%m-%d'}. Give the form with an option "
        "such as date_format=%d/%m/%Y."
    )
    return _all_read(text, dates, where, advice)


def _numbers(text: pd.Series, options: Options, where: str) -> pd.Series:
    plain = text.str.replace(_MINUS, "-")
    if options.thousands:  # only before a group of three digits
        plain = plain.str.replace(rf"[{options.thousands}](\d{{3}})", r"\1", regex=True)
    if options.decimal == ",":
        plain = plain.mask(plain.str.contains(".", regex=False, na=False)).str.replace(",", ".")
    advice = (
        "a plain number. Options say how numbers are written: decimal=comma; thousands=comma, "
        "point or space; missing=TEXT for an empty cell. Units and further header rows must go."
    )
    return _all_read(text, pd.to_numeric(plain, errors="coerce"), where, advice)


def _all_read(text: pd.Series, values: pd.Series, where: str, advice: str) -> pd.Series:
    if len(unread := text[values.isna() & text.notna()]):
        raise MetaoptError(
            f"In {where}, row {unread.index[0]:,} has {unread.iloc[0][:60]!r}, which is not "
            f"{advice} To use the column as it is, add categorical={text.name}; to leave it out, "
            f"drop={text.name}."
        )
    return values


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


def _checked(column: pd.Series, where: str) -> pd.Series:
    numbers = pd.Series(column.to_numpy(float, na_value=np.nan), column.index)
    if (is_infinite := np.isinf(numbers)).any():
        raise MetaoptError(
            f"In {where}, row {is_infinite.idxmax():,} is infinite. Empty that cell."
        )
    others, last = numbers.iloc[:-1].abs(), numbers.iloc[-1]
    is_sum = np.isclose(last, numbers.iloc[:-1].sum(), rtol=1e-5, atol=0)
    if is_sum and (others > 0).sum() >= 10 and abs(last) > others.max():
        raise MetaoptError(
            f"The last row of {where} is a total of the others. Remove it, or add footer=1."
        )
    return numbers
