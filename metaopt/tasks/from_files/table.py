"""An MLP that predicts one column of a table from the others."""

import collections
from pathlib import Path

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError, unknown
from metaopt.tasks import datasets
from metaopt.tasks.from_files import cells, features, mlp, reading, targets
from metaopt.tasks.from_files.options import Options
from metaopt.tasks.from_files.scaling import standardize
from metaopt.tasks.supervised import Supervised


def task(path: Path, form: str, options: Options) -> Supervised:
    table = reading.read(path, form, options)
    for name in (*options.target, *options.drop, *options.categorical):
        if name not in table:
            raise unknown(f"column of {path}:", name, table.columns)
    table = table.drop(columns=list(set(options.drop) - set(options.target)))
    names = list(options.target or table.columns[-1:])
    if len(table.columns) <= len(names):
        raise MetaoptError(
            f"{path} has no column besides its target, and a task needs features. For a language "
            "model of the file, add the option format=text."
        )

    y = pd.concat([_target_values(path, table[name], options) for name in names], axis=1).dropna()
    target_name = ", ".join(map(repr, names))
    if len(y) < 3:
        raise MetaoptError(f"{path} has {len(y)} rows with a value of {target_name}: too few.")
    is_text = any(dtype.kind != "f" for dtype in y.dtypes)
    values = (y.astype(str) if is_text else y).to_numpy()
    target = targets.read(values, options.kind, f"The target {target_name} of {path}")
    rows = datasets.split_rows(len(y))
    if not target.classes:
        target = target._replace(values=standardize(target.values, rows["train"]))
    if unlabelled := len(table) - len(y):
        target_name += f" (empty in {unlabelled:,} rows, which are left out)"
        table = table.loc[y.index]
    x, inputs = _features(path, table.drop(columns=names), rows["train"], options)
    del table
    return mlp.task(path, x, target, rows, inputs, target_name)


def _where(path: Path, name: object) -> str:
    return f"the column {name!r} of {path}"


def _target_values(path: Path, column: pd.Series, options: Options) -> pd.Series:
    is_classes = options.kind == "classes" or column.name in options.categorical
    if is_classes and column.dtype.kind not in "biuf":
        return cells.as_text(column, _where(path, column.name))
    return cells.read(column, options, _where(path, column.name))[1]


def _features(
    path: Path, table: pd.DataFrame, train: np.ndarray, options: Options
) -> tuple[np.ndarray, str]:
    """The inputs, and a description of them."""
    read = {
        name: features.of_column(table[name], train, options, _where(path, name)) for name in table
    }
    used = [column for column in read.values() if column.width]
    left_out = mlp.listed([f"{name} ({c.kind})" for name, c in read.items() if not c.width])
    if not used:
        raise MetaoptError(f"{path} has no column that can serve as a feature: {left_out}.")
    ends = np.cumsum([column.width for column in used])
    if len(table) * ends[-1] > mlp.MOST_NUMBERS:
        widest = max(read, key=lambda name: read[name].width)
        raise MetaoptError(
            f"{path} gives {len(table):,} rows of {ends[-1]:,} features, more than "
            f"{mlp.MOST_NUMBERS:,} numbers. drop={widest} would save {read[widest].width} "
            f"features. {mlp.TOO_LARGE}"
        )
    x = np.empty((len(table), ends[-1]), np.float32, order="F")
    for column, end in zip(used, ends, strict=True):
        column.write(x[:, end - column.width : end], train)
    kinds = collections.Counter(column.kind for column in used)
    listed = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items(), reverse=True))
    about = f"{ends[-1]:,} features from {len(used):,} columns ({listed})"
    return x, about + (f", without {left_out}" if left_out else "")
