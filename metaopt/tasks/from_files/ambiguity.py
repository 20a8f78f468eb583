"""Refuses a CSV file that pandas would read without complaint, but perhaps not as it is meant."""

from pathlib import Path

import pandas as pd

from metaopt._util.errors import MetaoptError
from metaopt.tasks.from_files.options import Options

LAYOUT_HINT = (
    "If a title or notes are above the header, add the option skip=N for those N lines. "
    "To name the separator, add sep=comma, sep=semicolon or sep=tab."
)


def check_header(path: Path, names: pd.Series, rows: pd.DataFrame, options: Options) -> None:
    if len(names) < 2:
        raise MetaoptError(
            f"{path} has one column, {names.iloc[0][:60]!r}, and a task needs features and a "
            f"target. {LAYOUT_HINT}"
        )
    # Only the first column may lack a name: that is how pandas and R write their row names.
    if any(lacks_name := (names == "") & (rows != "").any() & (names.index > 0)):
        raise MetaoptError(
            f"The header of {path} has no name for column {lacks_name.argmax() + 1}. {LAYOUT_HINT} "
            "If there is no header, add header=false."
        )
    is_numbering = list(names[:2]) == ["0", "1"] and names.is_unique  # pandas' default names
    are_numbers = names.str.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
    is_named = options.header or (options.target and names.isin(options.target).any())
    if not is_named and are_numbers.mean() >= 0.4 and not is_numbering:
        raise MetaoptError(
            f"The first row of {path} has numbers, such as {names[are_numbers].iloc[0]}, where "
            "names are expected. Add the option header=false if it is data, header=true if it "
            "names the columns, or skip=N if the header is N lines further down."
        )
    for name in set(names[names.duplicated()]) - {""}:
        if name in (*(options.target or names.iloc[-1:]), *options.drop, *options.categorical):
            raise MetaoptError(
                f"{path} has several columns named {name!r}, so it is unclear which is meant. "
                "Rename one, or add header=false,skip=1 to refer to columns by number."
            )


def check_points(path: Path, rows: pd.DataFrame, names: pd.Series) -> None:
    """`987` beside `1.234`, and never `1.23` or `0.123`: the point may mark thousands."""
    for name, cells in zip(names, rows.to_numpy().T, strict=True):
        cells = pd.Series(cells[(cells != "") & (cells != "0")], dtype=object)
        has_point = cells.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}").to_numpy(bool)
        if 0 < has_point.sum() < len(cells) and cells[~has_point].str.fullmatch(r"-?\d{1,3}").all():
            raise MetaoptError(
                f"In {path}, {cells[has_point].iloc[0]} in the column {name!r} can be read in two "
                "ways. Add the option decimal=point, or decimal=comma,thousands=point."
            )
