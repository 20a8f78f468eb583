"""Decides whether a target is classes or numbers."""

import re
from typing import NamedTuple

import numpy as np

from metaopt._util.errors import MetaoptError

FEW = 20
"""So many different values, or fewer, can be categories whatever they look like."""
_MOST_CLASSES = 100_000


class Target(NamedTuple):
    """What a model is to predict."""

    values: np.ndarray
    """Each example has a class number, or a row of numbers."""
    classes: int | None
    """The number of classes, or None for a target of numbers."""


def read(y: np.ndarray, kind: str | None, where: str) -> Target:
    """Reads `y`, which has a row for each example. Numbers are returned in their own units."""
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
    if len(names) > _MOST_CLASSES or (kind is None and 2 * len(names) > len(y) > FEW):
        raise MetaoptError(
            f"{where} has {len(names):,} different values in {len(y):,} rows, such as "
            f"{str(names[0])!r}: too many for classes. Choose another target."
        )
    numbers = [name for name in map(str, names) if is_text and re.match(r"\W*\d", name)]
    if kind is None and len(numbers) > FEW:
        raise MetaoptError(
            f"{where} is text, yet {len(numbers):,} of its values start with a number, such as "
            f"{numbers[0]!r}. Write them as plain numbers, or add the option kind=classes."
        )
    return Target(labels.astype(np.int32), len(names))


def _look_like_classes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Classes are whole numbers that repeat: a few, or all from 0 or 1 up with none rare."""
    if (values % 1 != 0).any() or counts.sum() < 2 * len(values):
        return False
    is_numbering = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return len(values) <= FEW or bool(is_numbering and counts.min() >= 3)
