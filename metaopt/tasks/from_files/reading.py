"""Reads a table with pandas, up to a limit of size."""

import contextlib
import csv
import functools
import warnings
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files import ambiguity
from metaopt.tasks.from_files.mlp import TOO_LARGE
from metaopt.tasks.from_files.options import Options

UNNAMED = "Unnamed: "
"""How pandas' name for a column without one starts."""

_MOST_BYTES = 1 << 30
_MOST_CELLS = 100_000_000
_MOST_COLUMNS = 50_000
_CELLS_AT_ONCE = 500_000
_FIRST_ROWS = 200

_Pieces = Generator[pd.DataFrame, None, None]


def read(path: Path, form: str, options: Options) -> pd.DataFrame:
    """The table without its blank rows. Its index counts data rows from 1."""
    if (size := path.stat().st_size) == 0:
        raise MetaoptError(f"{path} is empty.")
    _check_size(path, size, _MOST_BYTES, "bytes")
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # it would drop cells
            if form == "parquet":
                table = _parquet(path)
            else:
                pieces = (
                    _json_lines(path, file) if form == "jsonl" else _csv(path, file, form, options)
                )
                table = _joined(path, file, pieces)
    except MetaoptError:
        raise
    except UnicodeError as error:
        raise MetaoptError(
            f"{path} is not in the encoding {options.encoding.removesuffix('-sig')}. Save it as "
            "UTF-8, or add an option such as encoding=cp1252 or encoding=utf-16."
        ) from error
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        cause = (
            str(error).strip().removeprefix("Error tokenizing data. C error: ").partition(". ")[0]
        )
        raise MetaoptError(
            f"The rows of {path} do not fit its header ({cause}). {ambiguity.LAYOUT_HINT}"
        ) from error
    except (ValueError, TypeError, OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise MetaoptError(f"Cannot read {path} as {form}: {str(error).rstrip('.')}.") from error
    table = table.set_axis(pd.RangeIndex(1, len(table) + 1)).dropna(how="all")
    table.columns = [str(name).strip() for name in table.columns]
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise MetaoptError(f"{path} has two columns named {name!r}. Rename one.")
    table = table.drop(
        columns=[n for n in table if n.startswith(UNNAMED) and table[n].isna().all()]
    )
    table = table.iloc[: max(len(table) - options.footer, 0)]
    if table.empty:
        raise MetaoptError(f"{path} has no rows of data.")
    if form == "jsonl" and not options.target and pd.isna(table.iloc[0, -1]) is True:
        raise MetaoptError(
            f"The records of {path} differ in their keys. Add the option target=KEY."
        )
    return table


def _check_size(path: Path, count: float, most: int, unit: str) -> None:
    if count > most:
        raise MetaoptError(
            f"{path} has about {count:,.0f} {unit}; a table has at most {most:,}. {TOO_LARGE}"
        )


def _parquet(path: Path) -> pd.DataFrame:
    layout = pyarrow.parquet.read_metadata(path)
    groups = [layout.row_group(index) for index in range(layout.num_row_groups)]
    cells = sum(g.column(index).num_values for g in groups for index in range(g.num_columns))
    _check_size(path, cells, _MOST_CELLS, "cells")
    _check_size(path, sum(g.total_byte_size for g in groups), _MOST_BYTES, "bytes when unpacked")
    table = pd.read_parquet(path)
    # A named index is a column of the user's, as it would be in a CSV file.
    return table.reset_index([n for n in table.index.names if n is not None and n not in table])


def _compression(path: Path) -> Any:
    return "gzip" if path.suffix.lower() == ".gz" else None


def _json_lines(path: Path, file: IO[bytes]) -> _Pieces:
    with pd.read_json(
        file,
        lines=True,
        chunksize=2000,
        dtype=False,
        precise_float=True,
        encoding="utf-8-sig",
        compression=_compression(path),
    ) as reader:
        yield from reader


def _csv(path: Path, file: IO[bytes], form: str, options: Options) -> _Pieces:
    sep = options.sep or ("\t" if form == "tsv" else None)
    read_csv = functools.partial(
        pd.read_csv,
        sep=sep,
        engine="c" if sep else "python",  # only the slower one finds the separator itself
        encoding=options.encoding,
        compression=_compression(path),
        skiprows=options.skip,
        skipinitialspace=True,
        index_col=False,
        keep_default_na=False,
    )
    line = read_csv(path, sep="\x1f", quoting=csv.QUOTE_NONE, header=None, nrows=1, dtype=str).iloc[
        0, 0
    ]
    if not sep and not set(line) & set(",;\t|"):  # pandas would settle for a letter
        raise pd.errors.ParserError(f"the line {line[:60]!r} has no separator")
    header = read_csv(path, header=None, nrows=1, dtype=str).iloc[0].fillna("").str.strip()
    _check_size(path, len(header), _MOST_COLUMNS, "columns")
    first_rows = read_csv(path, header=None, nrows=_FIRST_ROWS, dtype=str)
    if first_rows.iloc[1:, -1].isna().mean() > 0.5 and header.iloc[-1]:
        raise pd.errors.ParserError("most have fewer cells")
    first_rows = first_rows.fillna("")
    if options.header is not False:
        ambiguity.check_header(path, header, first_rows.iloc[1:], options)
    if options.decimal is None:
        ambiguity.check_points(path, first_rows.iloc[1:], header)
    as_text = [*options.categorical, *(options.target if options.kind == "classes" else ())]
    with read_csv(
        file,
        names=[str(n + 1) for n in range(len(header))] if options.header is False else None,
        na_values=["", *options.missing],
        # The reader's own decimal="," would also accept a point, and take 1.234 for about 1.
        dtype=str if options.decimal == "," or options.thousands else dict.fromkeys(as_text, str),
        chunksize=max(_CELLS_AT_ONCE // len(header), _FIRST_ROWS),
        **({"low_memory": False} if sep else {}),
    ) as reader:
        yield from reader


def _joined(path: Path, file: IO[bytes], pieces: _Pieces) -> pd.DataFrame:
    """Refuses a large table early, by the cells in the share of the file that has been read."""
    read, cells, size = [], 0, path.stat().st_size
    with contextlib.closing(pieces):
        for piece in pieces:
            read.append(piece)
            cells += piece.size
            _check_size(path, cells * size / max(file.tell(), 1), _MOST_CELLS, "cells")
    return pd.concat(read) if read else pd.DataFrame()
