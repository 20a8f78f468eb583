"""Splits a CSV or TSV file into cells, and names its columns."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import cells
from metaopt.tasks.from_files.options import Options

_LAYOUT_HINT = (
    "If a title or notes are above the header, add the option skip=N for those N lines. "
    "To name the separator, add sep=comma, semicolon, tab, pipe or space."
)
_QUOTE_HINT = "Mend the quote, or add the option quotes=false if quotes are plain characters."


def records(path: Path, lines: Iterator[str], options: Options) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's line number and cells. Every row gets as many cells as the first."""
    lines, ahead = itertools.tee(itertools.islice(lines, options.skip, None))
    start = [re.sub(r'"[^"]*("|$)', "", x) for x in itertools.islice(filter(str.strip, ahead), 2)]
    del ahead
    # A comma comes last, because it also occurs in the names and numbers of the other kinds.
    sep = options.sep or next((s for s in "\t;|" if all(s in line for line in start)), ",")
    if "\0" in "".join(start[:1]):
        raise UnicodeError  # UTF-16 without a byte order mark passes for UTF-8
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))  # a cell may hold a document
    quoting: Any = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=sep, quoting=quoting, skipinitialspace=True, strict=True)
    line, width, named = options.skip + 1, 0, 0
    short_rows: list[int] = []
    hidden_rows: list[int] = []
    rows = cells_with_breaks = 0
    try:
        for row in reader:
            following = options.skip + reader.line_num + 1
            if following > line + 1:  # two stray quotes make one cell of all the rows between them
                parts = [part for part in sep.join(row).split("\n") if part.strip()]
                if 2 * sum(part.count(sep) + 1 == width for part in parts) > len(parts):
                    hidden_rows += range(line, following)
                else:
                    cells_with_breaks += 1
            if any(map(str.strip, row)):
                width, rows = width or len(row), rows + 1
                named = named or max(n for n, name in enumerate(row, 1) if name.strip())
                if any(map(str.strip, row[width:])):
                    raise MetaoptError(
                        f"Line {line:,} of {path} has {len(row):,} cells, and its header has "
                        f"{width:,}. {_QUOTE_HINT if following > line + 1 else _LAYOUT_HINT}"
                    )
                short_rows += [line] * (len(row) < named)
                yield line, row[:width] + [""] * (width - len(row))
            line = following
    except csv.Error as error:
        raise MetaoptError(
            f"Line {line:,} of {path} has a quote that does not enclose a cell ({error}). "
            f"{_QUOTE_HINT}"
        ) from error
    if options.quotes is None and len(hidden_rows) > cells_with_breaks:
        raise MetaoptError(
            f"A quote on line {hidden_rows[0]:,} of {path} makes one cell of lines that look like "
            f"rows. {_QUOTE_HINT} If the cell does span those lines, add quotes=true."
        )
    if 2 * len(short_rows) > rows:
        raise MetaoptError(
            f"Most rows of {path}, such as line {short_rows[0]:,}, have fewer cells than its "
            f"header. {_LAYOUT_HINT}"
        )


def table(path: Path, rows: pd.DataFrame, options: Options) -> pd.DataFrame:
    """Returns the rows between header and footer, under their names. An empty cell is ""."""
    has_header = options.header is not False
    names = [name.strip() for name in rows.iloc[0]]
    if len(names) < 2:
        raise MetaoptError(
            f"{path} has one column, {names[0][:60]!r}, and a task needs features and a target. "
            f"{_LAYOUT_HINT}"
        )
    body = slice(int(has_header), max(len(rows) - options.footer, 0))
    columns = [column.iloc[body] for _, column in rows.items()]
    del rows
    for index, column in enumerate(columns):  # one at a time, to hold no second copy of the table
        columns[index] = cells.as_text(column, path, options.missing)
    if options.header is None:
        _check_is_header(path, names, columns, options)
    named: list[pd.Series] = []
    times = collections.Counter[str]()
    for index, (name, column) in enumerate(zip(names, columns, strict=True)):
        if not (has_header and name) and (column == "").all():
            continue
        if has_header and not name and named:  # pandas and R write their row names first
            raise MetaoptError(
                f"The header of {path} has no name for column {index + 1}. {_LAYOUT_HINT} "
                "If there is no header, add header=false."
            )
        name = (name or f"Unnamed: {index}") if has_header else str(index + 1)
        if times[name] and name in (*(options.target or names[-1:]), *options.named_columns):
            raise MetaoptError(
                f"{path} has several columns named {name!r}, so it is unclear which is meant. "
                "Rename one, or add header=false,skip=1 to refer to columns by number."
            )
        times[name] += 1
        named.append(column.rename(f"{name}.{times[name] - 1}" if times[name] > 1 else name))
    return pd.concat(named, axis=1) if named else pd.DataFrame()


def _check_is_header(
    path: Path, names: list[str], columns: list[pd.Series], options: Options
) -> None:
    """Refuses a first row in which more cells fit the column below them than stand out from it."""
    first = cells.as_text(pd.Series(names), path, options.missing)
    is_value = cells.matches(first, f"{cells.LIKE_NUMBER}|{cells.LIKE_DATE}")
    again = np.array([(c == n).to_numpy(bool) for n, c in zip(first, columns, strict=True)])
    recurs = again.any(1) & (first != "").to_numpy(bool)
    if recurs.any() and not is_value.any() and (again[recurs] == again.all(0)).all():
        line = columns[0].index[again.all(0).argmax()]
        raise MetaoptError(f"Line {line:,} of {path} repeats its header. Remove that line.")
    numbers = list(first[is_value])
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):  # pandas' own names
        recurs &= ~is_value | (len(numbers) <= 3)
        is_value[:] = False
    fits = is_value | recurs
    if not fits.any() or (first.isin(options.target) & ~recurs).any():
        return
    words = np.flatnonzero(cells.matches(first, r".*\pL.*") & ~fits)
    stand_out = sum(cells.matches(columns[i], f"{cells.LIKE_NUMBER}|").all() for i in words)
    if fits.sum() > stand_out:
        raise MetaoptError(
            f"The first row of {path} looks like data: {names[fits.argmax()]!r} is like the cells "
            "below it. Add the option header=false if it is data, header=true if it names the "
            "columns, or skip=N if the header is N lines further down."
        )
