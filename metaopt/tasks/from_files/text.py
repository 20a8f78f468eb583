"""A character-level language model of a text file."""

import unicodedata
from functools import partial
from pathlib import Path

import numpy as np

from metaopt._util import files
from metaopt._util.errors import MetaoptError
from metaopt.tasks import datasets, losses, models
from metaopt.tasks.datasets import Dataset
from metaopt.tasks.supervised import Supervised

_CONTEXT = 32
_MOST_BYTES = 256 << 20


def task(path: Path) -> Supervised:
    text = unicodedata.normalize("NFC", files.read_text(path, "text file", _MOST_BYTES))
    if not text.strip():
        raise MetaoptError(f"The text file {path} is empty.")
    if len(text) < (needed := 20 * (_CONTEXT + 1)):
        raise MetaoptError(f"{path} has {len(text)} characters; a batch needs {needed} or more.")
    alphabet = sorted(map(ord, set(text)))
    symbol_of = np.zeros(alphabet[-1] + 1, np.int32)
    symbol_of[alphabet] = np.arange(len(alphabet))
    symbols = symbol_of[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
    splits = datasets.next_symbol_rows(symbols, _CONTEXT)
    about = f"text in rows of {_CONTEXT} characters; target the next one, of {len(alphabet):,}"
    dataset = Dataset(path.name, lambda: splits, (_CONTEXT,), len(alphabet), np.int32, about)
    model = partial(models.transformer, size=48, blocks=2, heads=2, embedding_stddev=0.1)
    return Supervised(dataset, model, losses.cross_entropy, batch_size=16)
