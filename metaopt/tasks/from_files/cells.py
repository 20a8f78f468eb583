"""Reads a whole column as numbers, dates or words."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files.options import Options
from metaopt.tasks.from_files.targets import FEW

TEXT = pd.StringDtype("pyarrow")

# These three patterns read nothing. They tell values that could not be read from categories.
LIKE_DATE = (
    r"(\d{1,4}([-/.]\d\d?[-/.]|[- ][A-Za-z]{3,9}[- ])|[A-Za-z]{3,9} \d\d?, )\d{2,4}([ T].*)?"
)
_DIGITS = r"[-+\x{2212}(]?(\p{Sc} ?)?-?[.,]?\d[\d.,' ]*([eE][-+]?\d+)?[-)]?"
LIKE_NUMBER = rf"{_DIGITS}( ?[%\p{{Sc}}]| [^\d ]{{1,4}})?"
_PREFIX = r"([<>=~≤≥≈±]+|[A-Z]*\p{Sc}|[A-Z]{3} |Rs\.?|kr\.?) ?"
_WITH_UNIT = rf"({_PREFIX})?{_DIGITS}([^\d ]+( [a-z.]+)*|\D*m[23])?|\D+ -?\d+[.,]\d+"


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Says of each cell whether all of it matches the pattern, which is in RE2's syntax."""
    return np.array(pc.match_substring_regex(pa.array(text), f"^(?:{pattern})$"), bool)


def as_text(column: pd.Series, path: Path, missing: tuple[str, ...] = ()) -> pd.Series:
    """Returns the cells as trimmed text in one normal form of Unicode, with "" if empty."""
    if column.dtype == object and not column.map(pd.api.types.is_scalar).all():
        raise MetaoptError(
            f"There are lists or records in the column {column.name!r} of {path}, and a cell must "
            f"hold one value. Leave it out with drop={column.name}, or save the arrays as an .npz."
        )
    if column.dtype != TEXT:
        column = column.astype(str).astype(TEXT).mask(column.isna())
    if pc.all(pc.string_is_ascii(pa.array(column))).as_py() is False:
        column = column.str.normalize("NFKC")
    text = pc.utf8_trim_whitespace(pa.array(column).fill_null(""))
    text = pc.if_else(pc.is_in(text, pa.array(missing, text.type)), "", text)
    return pd.Series(pd.arrays.ArrowStringArray(text), column.index, TEXT, column.name)


def _grouped(mark: str) -> str:
    """Returns the pattern of a number that has this decimal mark and marks between thousands."""
    return rf"[-+]?[1-9]\d{{0,2}}([{',' if mark == '.' else '.'}' ]\d{{3}})+([{mark}]\d*)?"


def decimal_mark(texts: list[pd.Series], path: Path) -> str:
    """Returns the mark that reads more of the table's cells, unless a column leaves it in doubt."""
    votes = {
        mark: sum(
            matches(text, rf"[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?|{_grouped(mark)}").sum()
            for text in texts
        )
        for mark in ".,"
    }
    marks = "".join(mark for mark in votes if votes[mark] == max(votes.values()))
    for text in texts:
        # 987 beside 1.234, and never 1.23 or 0.123. Alone, 1.234 standardises as 1234 does.
        marked = matches(text, rf"[-+]?[1-9]\d{{0,2}}[{marks}]\d{{3}}")
        others = text[~marked]
        if (
            marked.any()
            and matches(others, r"[-+]?\d{0,3}").all()
            and not matches(others, "0?").all()
        ):
            raise MetaoptError(
                f"{_cell(text[marked], path)}, which can be read in two ways. Add the option "
                "decimal=point or decimal=comma; the other mark then separates thousands."
            )
    return marks[0]


def numbers(column: pd.Series, mark: str) -> np.ndarray:
    """Returns the number in each cell, and NaN where there is none."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype != TEXT:
        return np.full(len(column), np.nan)
    text = column
    if not matches(text, r"[-+\de]*" if mark == "," else r"[-+.\de]*").all():  # for speed alone
        text = text.str.replace("\u2212", "-")
        ungrouped = text.str.replace(rf"[^-+\d{mark}]", "", regex=True)
        text = text.mask(matches(text, _grouped(mark)), ungrouped)
        if mark == ",":
            text = text.mask(matches(text, r".*\..*"), "").str.replace(",", ".")
    return pd.to_numeric(text.to_numpy(object), errors="coerce").astype(float)


def read(
    column: pd.Series, values: np.ndarray, options: Options, path: Path
) -> tuple[str, np.ndarray | pd.Series]:
    """Returns `numeric` or `date` with floats, or `text`. `values` are the column's `numbers`."""
    if column.dtype.kind in "mM":
        return "date", _seconds(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "text", as_text(column, path)
    if column.dtype == TEXT and np.isnan(values).any():
        is_filled = ~column.isin(["", *options.missing]).to_numpy()
        text, unread = column[is_filled], column[is_filled & np.isnan(values)]
        if len(unread):
            different = text.drop_duplicates()
            if matches(different, "(?i:true|false)").all():
                return "numeric", np.where(is_filled, matches(column, "(?i:true)"), np.nan)
            if _is_mostly(matches(different, LIKE_DATE), different):
                return "date", _seconds(_dates(text, options, path).reindex(column.index))
            is_number, has_unit = matches(different, LIKE_NUMBER), matches(different, _WITH_UNIT)
            is_number |= has_unit & ((is_number | has_unit).sum() > FEW)
            if not _is_mostly(is_number, different) and column.name not in options.numeric:
                return "text", column
            mark = "comma" if options.decimal == "," else "point"
            raise _unread(
                unread,
                path,
                f"a plain number with a decimal {mark}. Remove units and further header rows, or "
                "add the option missing=TEXT if it stands for an empty cell",
            )
    if np.isinf(values).any():
        raise MetaoptError(f"{_cell(column[np.isinf(values)], path)}, which is infinite. Empty it.")
    codes = pd.to_numeric(np.array(options.missing, object), errors="coerce")  # such as -999
    return "numeric", np.where(np.isin(values, codes), np.nan, values)


def _is_mostly(fits: np.ndarray, different: pd.Series) -> bool:
    """Says whether the different values that fit are many, or outnumber the other words.

    How often a value occurs does not count, so no share of placeholders hides the numbers. But a
    column whose words mix letters and digits in many ways holds codes, such as ticket numbers.
    """
    shapes = different[~fits].str.replace(r"\d+", "0", regex=True).drop_duplicates()
    return fits.sum() > min((~fits).sum(), FEW) and shapes.str.contains("0").sum() <= FEW


def _dates(text: pd.Series, options: Options, path: Path) -> pd.Series:
    """Reads ISO 8601, or else the user's form, or else the only form that fits every cell."""
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    if dates.notna().all():
        return dates
    with warnings.catch_warnings(action="ignore"):  # pandas warns if only one order fits
        guesses = {guess_datetime_format(text.iloc[0], dayfirst=first) for first in (False, True)}
    forms = [options.date_format] if options.date_format else sorted(filter(None, guesses))
    try:
        readings = [pd.to_datetime(text, format=f, errors="coerce", utc=True) for f in forms]
    except (ValueError, re.error) as error:
        raise MetaoptError(f"date_format is not valid: {error}.") from error
    whole = [reading for reading in readings if reading.notna().all()]
    if len(whole) == 1:
        return whole[0]
    best = dates if whole else max([dates, *readings], key=pd.Series.count)
    advice = "a date of one certain form. Give the form with an option such as date_format=%d/%m/%Y"
    raise _unread(text[best.isna()], path, advice)


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - times.min()).dt.total_seconds().to_numpy()


def _cell(column: pd.Series, path: Path) -> str:
    """Names the first cell of `column`, for a message."""
    place, value = f"{column.index.name} {column.index[0]:,}", str(column.iloc[0])[:60]
    return f"In the column {column.name!r} of {path}, {place} has {value!r}"


def _unread(column: pd.Series, path: Path, advice: str) -> MetaoptError:
    return MetaoptError(
        f"{_cell(column, path)}, which is not {advice}. To use the column as categories, add "
        f"categorical={column.name}; to leave it out, drop={column.name}."
    )
