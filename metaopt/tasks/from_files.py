"""A task from a data file alone: a character model for text, an MLP for an `.npz`."""

import unicodedata
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from metaopt._util import files
from metaopt._util.errors import MetaoptError
from metaopt.tasks import checks, datasets, losses, models
from metaopt.tasks.datasets import Dataset
from metaopt.tasks.supervised import Supervised

_CONTEXT = 32
_MOST_TEXT_BYTES = 256 << 20
_MOST_CLASSES = 100_000


def from_file(path: Path) -> Supervised:
    return _from_npz(path) if path.suffix.lower() == ".npz" else _from_text(path)


def _from_text(path: Path) -> Supervised:
    text = unicodedata.normalize("NFC", files.read_text(path, "text file", _MOST_TEXT_BYTES))
    if not text.strip():
        raise MetaoptError(f"The text file {path} is empty.")
    if len(text) < (needed := 20 * (_CONTEXT + 1)):
        raise MetaoptError(f"{path} has {len(text)} characters; a batch needs {needed} or more.")
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    alphabet, symbols = np.unique(codes, return_inverse=True)
    load = partial(datasets.next_symbol_rows, symbols, _CONTEXT)
    dataset = Dataset(path.name, load, (_CONTEXT,), len(alphabet), np.int32)
    model = partial(models.transformer, size=48, blocks=2, heads=2, embedding_stddev=0.1)
    return Supervised(dataset, model, losses.cross_entropy, batch_size=16)


def _from_npz(path: Path) -> Supervised:
    """Integer `y` holds class labels; float `y` holds regression targets."""
    x, y = _read_npz(path)
    checks.check_arrays({"x": x, "y": y}, str(path))
    if len(x) < 3:
        raise MetaoptError(f"{path} has {len(x)} rows, fewer than a batch.")
    loss: Any
    if y.dtype.kind in "biu":
        if y.size != len(y):
            raise MetaoptError(
                f"In {path}, y has integers of shape {y.shape}. Give one class label per row, "
                "or save regression targets as floats."
            )
        checks.check_labels(y, _MOST_CLASSES, f"{path} (save regression targets as floats)")
        y, outputs, loss = y.reshape(-1).astype(np.int32), int(y.max()) + 1, losses.cross_entropy
    else:
        y = datasets.standardize(y.reshape(len(y), -1).astype(np.float64))
        outputs, loss = y.shape[1], losses.squared_error
    x = datasets.standardize(x.reshape(len(x), -1).astype(np.float64))
    dataset = Dataset(path.name, partial(datasets.split, {"x": x, "y": y}), x.shape[1:], outputs)
    return Supervised(dataset, partial(models.mlp, hidden=(64, 64)), loss)


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not zipfile.is_zipfile(path):
        problem = "empty" if path.stat().st_size == 0 else "cut, or not an .npz file"
        raise MetaoptError(f"{path} is {problem}. Write it with numpy.savez(path, x=x, y=y).")
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = {name: stored[name] for name in ("x", "y") if name in stored}
            names = ", ".join(stored.files) or "nothing"
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise MetaoptError(f"Cannot read {path}: {error}.") from error
    if len(arrays) < 2:
        raise MetaoptError(f"{path} must hold arrays named x and y; it holds {names}.")
    return arrays["x"], arrays["y"]
