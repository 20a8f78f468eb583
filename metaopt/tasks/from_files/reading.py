"""Reads the cells of a table from its file, up to a limit of size."""

import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import delimited
from metaopt.tasks.from_files.cells import TEXT
from metaopt.tasks.from_files.mlp import TOO_LARGE
from metaopt.tasks.from_files.options import Options

_MOST = {"bytes": 1 << 30, "cells": 100_000_000, "columns": 50_000}
_CELLS_AT_ONCE = 100_000
_ERRORS = ValueError, TypeError, LookupError, OSError, EOFError, zlib.error, pyarrow.ArrowException

_Records = Iterator[tuple[int, Any]]
"""Each row of a file, after the number of its line."""


def read(path: Path, form: str, options: Options) -> pd.DataFrame:
    """Returns the table. Its index is the line of each row, or for Parquet its number from 1."""
    if path.stat().st_size == 0:
        raise MetaoptError(f"{path} is empty.")
    _check_size(path, bytes=path.stat().st_size)
    try:
        if form == "parquet":
            table = _parquet(path)
        elif form == "jsonl":
            table = _from_lines(path, options, _json_records, None)
        else:
            table = delimited.table(
                path, _from_lines(path, options, delimited.records, TEXT), options
            )
    except MetaoptError:
        raise
    except UnicodeError as error:
        raise MetaoptError(
            f"{path} is not in the encoding {options.encoding.removesuffix('-sig')}. Save it as "
            "UTF-8, or add an option such as encoding=cp1252 or encoding=utf-16."
        ) from error
    except _ERRORS as error:
        raise MetaoptError(f"Cannot read {path} as {form}: {str(error).rstrip('.')}.") from error
    table.columns = [str(name).strip() for name in table.columns]
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise MetaoptError(f"{path} has two columns named {name!r}. Rename one.")
    if table.empty:
        raise MetaoptError(f"{path} has no rows of data.")
    if form == "jsonl" and not options.target and pd.isna(table.iloc[0, -1]) is True:
        raise MetaoptError(
            f"The records of {path} differ in their keys. Add the option target=KEY."
        )
    return table


def _check_size(path: Path, **counts: float) -> None:
    for unit, count in counts.items():
        if count > _MOST[unit]:
            raise MetaoptError(
                f"{path} has about {count:,.0f} {unit}; a table has at most {_MOST[unit]:,}. "
                f"{TOO_LARGE}"
            )


def _parquet(path: Path) -> pd.DataFrame:
    layout = pyarrow.parquet.read_metadata(path)
    groups = [layout.row_group(index) for index in range(layout.num_row_groups)]
    cells = sum(g.column(index).num_values for g in groups for index in range(g.num_columns))
    _check_size(path, cells=cells, bytes=sum(g.total_byte_size for g in groups))
    table = pd.read_parquet(path)
    # A named index is a column of the user's, as it would be in a CSV file.
    table = table.reset_index([n for n in table.index.names if n is not None and n not in table])
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _json_records(path: Path, lines: Iterator[str], options: Options) -> _Records:
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number:,} is not a JSON record ({error.msg})") from error
        if not isinstance(record, dict | list):
            raise ValueError(f"line {number:,} holds a single value, not a record")
        if record:
            yield number, record if isinstance(record, dict) else dict(enumerate(record))


def _from_lines(
    path: Path, options: Options, split: Callable[..., _Records], dtype: Any
) -> pd.DataFrame:
    """Joins the rows that `split` finds. A large file is refused from the part read so far."""
    pieces: list[pd.DataFrame] = []
    with path.open("rb") as file:
        unpacked = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        lines = io.TextIOWrapper(unpacked, options.encoding)
        records, cells = split(path, lines, options), 0
        for first in records:
            _check_size(path, columns=len(first[1]))
            more = itertools.islice(records, max(_CELLS_AT_ONCE // len(first[1]), 100))
            numbers, rows = zip(first, *more, strict=True)
            pieces.append(pd.DataFrame(list(rows), pd.Index(numbers, name="line"), dtype=dtype))
            cells += pieces[-1].size
            share = file.tell() / path.stat().st_size
            _check_size(path, cells=cells / share, bytes=unpacked.tell())
    if not pieces:
        raise MetaoptError(f"{path} has no rows of data.")
    return pd.concat(pieces)
