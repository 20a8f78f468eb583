"""Whether a target is classes or numbers, and the MLP that predicts it."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metaopt._util.errors import MetaoptError
from metaopt.tasks import losses, models
from metaopt.tasks.datasets import Dataset
from metaopt.tasks.supervised import Supervised

MOST_NUMBERS = 200_000_000
"""Of a data set that is held in memory: 800 MB as float32."""
TOO_LARGE = "Use part of it, or stream it with metaopt.tasks.from_arrays."

_FEW_CLASSES = 20
_MOST_CLASSES = 100_000


class Target(NamedTuple):
    values: np.ndarray
    """A class number for each row, or a row of numbers."""
    classes: int | None


def read(y: np.ndarray, kind: str | None, where: str) -> Target:
    """`y` has a row for each example. Numbers are returned in their own units."""
    y = y.reshape(len(y), -1)
    is_text = y.dtype.kind in "OSU"
    if (y == y[0]).all():
        raise MetaoptError(f"{where} is the same in every row. Choose another target.")
    if kind == "numbers" and is_text:
        raise MetaoptError(f"{where} holds text such as {str(y[0, 0])!r}, not numbers.")
    if kind == "numbers":
        return Target(y, None)
    if y.shape[1] > 1:
        if not is_text and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
            return Target(y.argmax(1).astype(np.int32), y.shape[1])
        if is_text or kind == "classes":
            raise MetaoptError(f"{where} has several columns, which must be numbers or one-hot.")
        return Target(y, None)
    names, labels, counts = np.unique(y[:, 0], return_inverse=True, return_counts=True)
    if kind is None and not is_text and not _look_like_classes(names, counts):
        return Target(y, None)
    if len(names) > _MOST_CLASSES or (kind is None and 2 * len(names) > len(y) > _FEW_CLASSES):
        raise MetaoptError(
            f"{where} has {len(names):,} different values in {len(y):,} rows, such as "
            f"{str(names[0])!r}: too many for classes. Choose another target."
        )
    return Target(labels.astype(np.int32), len(names))


def _look_like_classes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whole numbers that repeat: a few of them, or all from 0 or 1 up with none rare."""
    if (values % 1 != 0).any() or counts.sum() < 2 * len(values):
        return False
    is_numbering = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return len(values) <= _FEW_CLASSES or bool(is_numbering and counts.min() >= 3)


def mlp_task(
    path: Path, x: np.ndarray, y: Target, rows: dict[str, np.ndarray], inputs: str, target: str
) -> Supervised:
    """`rows` has each split's row numbers. `inputs` and `target` are for the description."""
    splits = {split: {"x": x[part], "y": y.values[part]} for split, part in rows.items()}
    if y.classes:
        outputs, about = y.classes, f"{y.classes:,} classes"
        if unseen := y.classes - len(np.unique(splits["train"]["y"])):
            about += f", {unseen:,} of them with no training row"
    else:
        outputs = y.values.shape[1]
        about = "a number, standardised" if outputs == 1 else f"{outputs:,} numbers, standardised"
    about = f"{inputs}; target {target}: {about}"
    dataset = Dataset(path.name, lambda: splits, x.shape[1:], outputs, about=about)
    loss: Any = losses.cross_entropy if y.classes else losses.squared_error
    return Supervised(dataset, partial(models.mlp, hidden=(64, 64)), loss, splits=tuple(splits))


def standardize(
    array: np.ndarray, train: np.ndarray | slice, padded_above: float = np.inf
) -> np.ndarray:
    """Each column with mean 0 and deviation 1 over the rows `train`, in any unit.

    Deviations above `padded_above` get 1e-8 added, as the arrays behind stored digests had.
    """
    result = np.empty(array.shape, np.float32)
    # A few columns at a time, so that their float64 copies stay small.
    blocks = max(min(array.size >> 22, array.shape[1] // 2), 1)
    for block, out in zip(*(np.array_split(a, blocks, 1) for a in (array, result)), strict=True):
        block = block.astype(np.float64)
        known = block[train]
        low, high = known.min(0), known.max(0)
        unit = np.ldexp(1.0, np.frexp(np.maximum(-low, high))[1] - 1)  # squares cannot overflow
        deviation = (known / unit).std(0) * unit
        deviation += 1e-8 * ((deviation > padded_above) | (low == high))
        if not isinstance(train, slice):  # other rows may differ where the training rows do not
            deviation[low == high] = np.inf
        out[:] = (block - known.mean(0)) / deviation
    return result
