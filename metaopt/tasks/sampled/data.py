"""The data of `meta_train@2` and `@3`, beyond what `meta_train@1` has. None needs a download."""

import collections
import dataclasses
import functools
import importlib.resources
import re

import numpy as np

from metaopt.tasks import datasets
from metaopt.tasks.datasets import Dataset, Splits

_CONTEXT, _WORDS, _ROWS = 16, 256, 20_000


def _data_set_descriptions() -> str:
    """Returns scikit-learn's notes on its data, whose subjects differ from Python's manual."""
    pages = importlib.resources.files("sklearn.datasets.descr").iterdir()
    texts = (
        page.read_text("utf-8") for page in sorted(pages, key=str) if page.name.endswith("rst")
    )
    return " ".join(" ".join(texts).split())


def _shuffled(dataset: Dataset) -> Dataset:
    """Shuffles a text's rows, because a member trains on a run of neighbouring rows."""

    @functools.cache
    def load() -> Splits:
        parts = dataset.load().values()
        return datasets.split({key: np.concatenate([part[key] for part in parts]) for key in "xy"})

    return dataclasses.replace(dataset, load=load)


def _words() -> Splits:
    """The symbols are the commonest words and signs. All the others share one symbol."""
    words = re.findall(r"\w+|\S", datasets.python_manual().lower())
    common = collections.Counter(words).most_common(_WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    return datasets.next_symbol_rows(np.array([numbers.get(word, 0) for word in words]), 8)


def _two_ahead() -> Splits:
    """The target is the character after the next, in the text that the model was trained on."""
    return {
        split: {"x": rows["x"][:, :-1], "y": rows["y"][:, 1:]}
        for split, rows in _LONGER.load().items()
    }


def _transposed_digits() -> Splits:
    splits = SHIFTED_DIGITS.load()
    return {split: rows | {"x": rows["x"].swapaxes(1, 2).copy()} for split, rows in splits.items()}


def _low_rank() -> Splits:
    """The target is a linear map of rank 3, of inputs whose deviations span a factor of 30."""
    rng = np.random.RandomState(20)
    rotation = np.linalg.qr(rng.randn(24, 24))[0]
    x = rng.randn(_ROWS, 24) * np.geomspace(3, 0.1, 24) @ rotation
    y = x @ rng.randn(24, 3) * [1, 0.3, 0.1] @ rng.randn(3, 16)
    return datasets.split({"x": x.astype(np.float32), "y": (y / y.std()).astype(np.float32)})


def _sparse_ratings() -> Splits:
    """Draws entries of a matrix of rank 4. Some rows and columns are far commoner than others."""
    rng = np.random.RandomState(21)
    pairs = np.unique((256 * rng.rand(_ROWS, 2) ** 2).astype(np.int32), axis=0)
    left, right = rng.randn(2, 256, 4) * np.geomspace(1, 0.5, 4)
    y = (left[pairs[:, 0]] * right[pairs[:, 1]]).sum(1, keepdims=True)
    return datasets.split({"x": pairs, "y": datasets.standardize(y)})


def _square() -> Splits:
    points = np.random.RandomState(22).uniform(-1, 1, (_ROWS, 2))
    return datasets.split({"x": points.astype(np.float32)})


_LONGER = _shuffled(datasets.ascii_text("python_manual", datasets.python_manual, _CONTEXT + 1))
MANUAL = _shuffled(datasets.ascii_text("python_manual", datasets.python_manual, _CONTEXT))
DESCRIPTIONS = _shuffled(datasets.ascii_text("descriptions", _data_set_descriptions, _CONTEXT))
TWO_AHEAD = dataclasses.replace(MANUAL, load=_two_ahead)
WORDS = _shuffled(Dataset("manual_words", _words, (8,), _WORDS, np.int32))
# With little noise, a few hundred rows teach a model something, as on real scarce data.
SHIFTED_DIGITS = Dataset("shifted_digits", lambda: datasets.jittered_digits(0.05), (12, 12, 1), 10)
TRANSPOSED_DIGITS = dataclasses.replace(SHIFTED_DIGITS, load=_transposed_digits)
LOW_RANK = Dataset("low_rank", _low_rank, (24,), 16)
SQUARE = Dataset("square", _square, (2,), 1, about="points of a square; target an equation")
RATINGS = Dataset("sparse_ratings", _sparse_ratings, (2,), 1, np.int32)
