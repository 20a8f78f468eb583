"""An MLP on the arrays of an `.npz` file."""

import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from metaopt._util.errors import MetaoptError
from metaopt.tasks import checks, datasets
from metaopt.tasks.base import SPLITS
from metaopt.tasks.from_files import counters, mlp, targets
from metaopt.tasks.from_files.options import Options
from metaopt.tasks.from_files.scaling import standardize
from metaopt.tasks.supervised import Supervised

# The usual names, best first. A split's name goes before or after, as in `x_test`.
_NAMES = {
    "x": ("x", "inputs", "features", "images", "data", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "arr1"),
}
_SPLIT_NAMES = {"train": ("", "train"), "valid": ("valid", "val", "validation"), "test": ("test",)}
_MOST_BYTES = 4 * mlp.MOST_NUMBERS


def task(path: Path, options: Options) -> Supervised:
    keys, arrays, unused = _read(path)
    for split, (x_key, y_key) in keys.items():
        x, y = arrays[x_key], arrays[y_key]
        checks.count_rows({x_key: x, y_key: y})
        checks.check_arrays({x_key: x} | ({} if y.dtype.kind in "SU" else {y_key: y}), str(path))
        if len(x) < (3 if split == "train" else 1):
            raise MetaoptError(f"In {path}, {x_key} has {len(x)} rows, fewer than a batch.")
    x, y = (
        _joined(path, {key: arrays[key] for key in own}) for own in zip(*keys.values(), strict=True)
    )
    rows = _rows_of_splits({split: len(arrays[key]) for split, (key, _) in keys.items()})
    first = arrays[keys["train"][0]]
    if first.ndim == 2 and 0 < len(found := counters.columns_of(first)) < x.shape[1]:
        x = np.delete(x, found, axis=1)
        unused = [f"column {index} (row counter)" for index in found] + unused
    del arrays, first
    y_name = keys["train"][1]
    target = _numbered_classes(y) if options.kind != "numbers" else None
    target = target or targets.read(y, options.kind, f"{y_name} in {path}")
    # Stored digests of a file without splits cover arrays that were standardised as a whole.
    known = slice(None) if len(keys) == 1 else rows["train"]
    x = standardize(x, known, padded_above=1e-5)
    if not target.classes:
        target = target._replace(values=standardize(target.values, known, padded_above=1e-3))
    names = ", ".join(key for key, _ in keys.values())
    inputs = f"{x.shape[1]:,} features in {names}"
    inputs += f", without {mlp.listed(unused)}" if unused else ""
    return mlp.task(path, x, target, rows, inputs, y_name)


def _numbered_classes(y: np.ndarray) -> targets.Target | None:
    """Returns integers as class numbers, if they serve as they stand, even with a few gaps."""
    if y.dtype.kind not in "biu" or y.shape[1] > 1 or y.min() < 0:
        return None
    classes, used = int(y.max()) + 1, len(np.unique(y))
    if 1 < used <= len(y) / 2 and (used >= 0.9 * classes or classes <= 20):
        return targets.Target(y[:, 0].astype(np.int32), classes)
    return None


def _joined(path: Path, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the splits' arrays one after another, with flat rows."""
    flat = [array.reshape(len(array), -1) for array in arrays.values()]
    if len({(array.shape[1], array.dtype.kind in "SU") for array in flat}) > 1:
        listed = ", ".join(f"{key} is {a.dtype} of shape {a.shape}" for key, a in arrays.items())
        raise MetaoptError(f"In {path}, the splits' rows differ: {listed}.")
    if flat[0].size == 0 or flat[0].dtype.kind == "c":
        raise MetaoptError(f"In {path}, the rows of {next(iter(arrays))} are empty or complex.")
    return np.concatenate(flat) if len(flat) > 1 else flat[0]


def _rows_of_splits(counts: dict[str, int]) -> dict[str, np.ndarray]:
    if len(counts) == 1:
        return datasets.split_rows(counts["train"])
    ends = np.cumsum(list(counts.values()))
    rows = dict(zip(counts, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    # Meta-training may use only the first rows, so they are shuffled.
    rows["train"] = np.random.RandomState(0).permutation(rows["train"])
    if "valid" not in rows:
        rows["valid"], rows["train"] = np.split(rows["train"], [max(counts["train"] // 10, 1)])
    return {split: rows[split] for split in SPLITS if split in rows}


def _read(path: Path) -> tuple[dict[str, tuple[str, str]], dict[str, np.ndarray], list[str]]:
    """Returns the keys of x and y for each split, the arrays that they name, and all other keys."""
    if not zipfile.is_zipfile(path):
        problem = "empty" if path.stat().st_size == 0 else "cut, or not an .npz file"
        raise MetaoptError(f"{path} is {problem}. Write it with numpy.savez(path, x=x, y=y).")
    try:
        with np.load(path, allow_pickle=False) as stored:
            keys = _find_keys(path, stored.files)
            used = [key for pair in keys.values() for key in pair]
            if (size := sum(_bytes_needed(stored.zip, key) for key in used)) > _MOST_BYTES:
                raise MetaoptError(
                    f"The arrays in {path} would take {size:,} bytes; an .npz may take "
                    f"{_MOST_BYTES:,}. {mlp.TOO_LARGE}"
                )
            unused = [key for key in stored.files if key not in used]
            return keys, {key: stored[key] for key in used}, unused
    except MetaoptError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MetaoptError(f"Cannot read {path}: {error}.") from error


def _bytes_needed(archive: zipfile.ZipFile, key: str) -> int:
    """Reads from the header the array's size as it is stored, or as float32 if that is more."""
    with archive.open(f"{key}.npy") as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0
            if is_first_version
            else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(
            f"{key} holds Python objects, and loading those could run code. Save it with "
            ".astype(str) or .astype(float)"
        )
    return math.prod(shape) * max(dtype.itemsize, 4)


def _find_keys(path: Path, stored: list[str]) -> dict[str, tuple[str, str]]:
    # Of `X` and `x`, the later in sorted order wins.
    by_letters = {re.sub(r"[\W_]", "", key).lower(): key for key in sorted(stored)}

    def find(part: str, split: str) -> str | None:
        pairs = ((name, word) for name in _NAMES[part] for word in _SPLIT_NAMES[split])
        spellings = (text for name, word in pairs for text in (name + word, word + name))
        return next((by_letters[text] for text in spellings if text in by_letters), None)

    found = {split: (find("x", split), find("y", split)) for split in SPLITS}
    keys = {split: (x, y) for split, (x, y) in found.items() if x and y}
    if "train" not in keys:
        raise MetaoptError(
            f"{path} must hold arrays named x and y, or x_train and y_train; it holds "
            f"{', '.join(stored) or 'nothing'}."
        )
    return keys
