"""An MLP that predicts one column of a table from the others."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from metaopt._util.errors import MetaoptError, unknown
from metaopt.tasks import datasets
from metaopt.tasks.from_files import cells, counters, features, mlp, reading, summaries, targets
from metaopt.tasks.from_files.options import Options
from metaopt.tasks.from_files.scaling import standardize
from metaopt.tasks.supervised import Supervised

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index)|.*[a-z]I[dD]|Unnamed: .*")
_ROW_NAMES = ("rownames", "row.names", "__index_level_0__")


def task(path: Path, form: str, options: Options) -> Supervised:
    table = dict(reading.read(path, form, options).items())
    for name in (*options.target, *options.named_columns):
        if name not in table:
            raise unknown(f"column of {path}:", name, table)
    dropped = [table.pop(name) for name in options.drop if name not in options.target]
    for name, column in table.items():
        is_typed = column.dtype.kind in "biufmM" or column.dtype == "category"
        if form in ("jsonl", "parquet") and not is_typed:
            table[name] = cells.as_text(column, path)
    texts = [c for n, c in table.items() if c.dtype == cells.TEXT and n not in options.categorical]
    options.decimal = options.decimal or cells.decimal_mark(texts, path)
    numbers = {name: cells.numbers(column, options.decimal) for name, column in table.items()}
    unfit = {name: _unfit(column, numbers[name], options) for name, column in table.items()}
    if len(table) <= max(len(options.target), 1):
        raise MetaoptError(
            f"{path} has no column besides its target, and a task needs features. For a language "
            "model of the file, add the option format=text."
        )

    names = options.target or _default_target(path, numbers, unfit)
    y = pd.concat([_target(path, table[name], numbers[name], options) for name in names], axis=1)
    used = y.notna().all(axis=1).to_numpy()
    target_name = ", ".join(map(repr, names))
    if used.sum() < 3:
        raise MetaoptError(f"{path} has {used.sum()} rows with a value of {target_name}: too few.")
    measured = {n: v for n, v in numbers.items() if not unfit[n] and n not in options.categorical}
    labels = [c for c in texts if np.isnan(numbers[c.name]).any()]
    others = dropped + [c for c in table.values() if c.dtype == "category"]
    labels += [cells.as_text(c, path) for c in others if pd.api.types.is_string_dtype(c)]
    summaries.check(path, labels, pd.DataFrame(measured, y.index, copy=False), used)
    is_text = any(dtype.kind != "f" for dtype in y.dtypes)
    values = (y[used].astype(str) if is_text else y[used]).to_numpy()
    target = targets.read(values, options.kind, f"The target {target_name} of {path}")
    rows = datasets.split_rows(len(values))
    if not target.classes:
        target = target._replace(values=standardize(target.values, rows["train"]))
    if not used.all():
        target_name += f" (empty in {(~used).sum():,} rows, which are left out)"

    def feature(name: str) -> features.Column:
        column, own = table.pop(name)[used], numbers.pop(name)[used]
        if reason := _unfit(column, own, options) or unfit[name]:
            return features.Column(reason)
        if name in options.categorical:
            return features.of_words(cells.as_text(column, path), rows["train"], True)
        kind, values = cells.read(column, own, options, path)
        if isinstance(values, pd.Series):
            return features.of_words(values, rows["train"], False)
        return features.of_numbers(kind, values, rows["train"])

    columns = {name: feature(name) for name in unfit if name not in names}
    x, inputs = features.joined(path, columns, rows["train"])
    return mlp.task(path, x, target, rows, inputs, target_name)


def _unfit(column: pd.Series, numbers: np.ndarray, options: Options) -> str | None:
    """Says why a column only tells the rows apart, if it does and the user has not asked for it."""
    name = str(column.name)
    if name in (*options.target, *options.categorical, *options.numeric):
        return None
    if name in _ROW_NAMES:
        return "identifier"
    if _IDENTIFIER.fullmatch(name) and not (numbers > np.floor(numbers)).any():
        is_index = name.startswith("Unnamed") and np.isfinite(numbers).all()  # it may start again
        if is_index or column.astype(str).is_unique:
            return "identifier"
    return "row counter" if counters.is_counter(numbers) else None


def _default_target(
    path: Path, numbers: dict[str, np.ndarray], unfit: dict[str, str | None]
) -> tuple[str, ...]:
    """Returns the name of the last column that does not number the rows."""
    for name in reversed(unfit):
        if not unfit[name]:
            return (name,)
        if unfit[name] == "row counter" and (np.diff(numbers[name]) != 1).any():
            break  # it could be a rank to predict
    raise MetaoptError(
        f"The last column of {path} has a different whole number in each row, like a row counter. "
        "Say what to predict with the option target=NAME."
    )


def _target(path: Path, column: pd.Series, numbers: np.ndarray, options: Options) -> pd.Series:
    """Returns the target's numbers or words, with a null where a row has none."""
    is_classes = options.kind == "classes" or column.name in options.categorical
    if is_classes and column.dtype.kind not in "biuf":
        values: np.ndarray | pd.Series = cells.as_text(column, path)
    else:
        values = cells.read(column, numbers, options, path)[1]
    if isinstance(values, pd.Series):
        return values.mask(values == "")
    return pd.Series(values, column.index)
