"""A character-level language model of a text file."""

import collections
import re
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
# In prose, a tab starts a line, and a comma or semicolon comes before a space and a word.
_SEPARATORS = (r"(?<!^)\t", r";(?=\S| [-\d\"])", r"\|", r",(?=\S| [-\d\"])")
_VALUE = re.compile(r'[-+]?[\d.,]*\d([eE][-+]?\d+)?|""')


def task(path: Path, may_be_table: bool) -> Supervised:
    text = unicodedata.normalize("NFC", files.read_text(path, "text file", _MOST_BYTES))
    if not text.strip():
        raise MetaoptError(f"The text file {path} is empty.")
    if may_be_table and (options := _options_of_table(text)):
        raise MetaoptError(
            f"The lines of {path} look like the rows of a table. Add the option {options} to "
            "predict a column, or format=text for a language model of its characters."
        )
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


def _options_of_table(text: str) -> str | None:
    """Returns the options that read a table, if most of the first lines have as many cells."""
    lines = [re.sub(r'"[^"]*"', '""', line) for line in text[: 1 << 22].split("\n", 1000)[:-1]]
    lines = [line for line in lines if line.strip()]

    def agree(counts: list[int]) -> bool:
        times = collections.Counter(filter(None, counts)).values()
        return max(times, default=0) > max(len(lines) / 2, 4)

    if any(agree([len(re.findall(sep, line)) for line in lines]) for sep in _SEPARATORS):
        return "format=jsonl" if lines[0].startswith("{") else "format=csv"
    # Spaces separate cells only in a line of which half is numbers and quoted words.
    rows = [[bool(_VALUE.fullmatch(word)) for word in line.split()] for line in lines]
    return (
        "format=csv,sep=space" if agree([len(r) * (2 * sum(r) >= len(r)) for r in rows]) else None
    )
