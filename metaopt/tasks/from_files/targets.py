"""Whether a target is classes or numbers."""

from typing import NamedTuple

import numpy as np

from metaopt._util.errors import MetaoptError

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
