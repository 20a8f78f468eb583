"""Training data that is too large for the device, in chunks of one shape."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.tasks.base import TaskFamily
from metaopt.tasks.batches import join
from metaopt.tasks.checks import count_rows

_MOST_SPOOLED_BYTES = 16 << 30
_RUN_ROWS = 64

Check = Callable[[Tree, str], None]
"""A check takes a chunk and its name for messages, and raises if the chunk is unfit."""


class Stream(Protocol):
    """A source of numbered chunks of training rows."""

    def chunk(self, index: int) -> Tree:
        """Returns a chunk. An index always gives the same rows, so runs repeat and resume."""

    def digest(self) -> str:
        """Returns a hash of as much of the data as can be read at the start."""

    def chunk_digest(self, index: int) -> str:
        """Returns a hash of one chunk, or "" if `digest` covers it."""


class StreamDigest:
    """A hash of all the streamed data that the first steps of a run read.

    An iterator may have no end, so no hash covers all of it. Each chunk is hashed once.
    """

    def __init__(self, family: TaskFamily) -> None:
        self._family = family
        self._chunks: list[str] = []

    def up_to(self, steps: int) -> str:
        """Returns the hash for so many steps, or "" if `data_digest` covers all the data."""
        per_chunk = self._family.steps_per_chunk
        count = -(-steps // per_chunk) if per_chunk else 0
        self._chunks += map(self._family.chunk_digest, range(len(self._chunks), count))
        joined = "".join(self._chunks[:count])
        return joined and hashlib.sha256(joined.encode()).hexdigest()[:16]


class ArrayStream:
    """Each chunk is short runs of rows from all over the arrays, so sorted data is fine."""

    def __init__(self, arrays: Tree, chunk_rows: int, check: Check) -> None:
        self._check = check
        self._arrays, self._chunk_rows, self._rows = arrays, chunk_rows, count_rows(arrays)
        self._run = max(min(_RUN_ROWS, chunk_rows // 256), 1)
        self._runs = -(-self._rows // self._run)

    def chunk(self, index: int) -> Tree:
        per_chunk = -(-self._chunk_rows // self._run)
        epoch, place = divmod(index, -(-self._runs // per_chunk))
        order = np.random.RandomState(epoch).permutation(self._runs)
        runs = np.sort(order.take(np.arange(per_chunk) + place * per_chunk, mode="wrap"))
        rows = (runs[:, None] * self._run + np.arange(self._run)).ravel()[: self._chunk_rows]
        chunk = jax.tree.map(lambda array: np.asarray(array[rows % self._rows]), self._arrays)
        self._check(chunk, f"chunk {index} of the training data")
        return chunk

    def digest(self) -> str:
        return trees.digest(self._arrays)

    def chunk_digest(self, index: int) -> str:
        return ""


class IteratorStream:
    """Spools what it reads to a temporary folder, so that every run sees the same rows.

    When the iterator ends, or 16 GiB have been read, the chunks repeat.
    """

    def __init__(self, batches: Iterator[Tree], chunk_rows: int, check: Check) -> None:
        self._batches, self._chunk_rows, self._check = batches, chunk_rows, check
        self._spool = tempfile.TemporaryDirectory(prefix="metaopt-stream-")
        self._pending: list[Tree] = []
        self._first: Tree = None
        self._digests: list[str] = []
        self._ended = False
        self._failure: MetaoptError | None = None

    def _spooled(self, index: int) -> int:
        """Reads as far as a chunk, and returns the number of the file that holds it."""
        while len(self._digests) <= index and not self._ended:
            if self._failure:  # reading on would skip the bad rows, or take them for the end
                raise self._failure
            try:
                self._read_chunk()
            except MetaoptError as error:
                self._failure = error
        return index % len(self._digests)

    def chunk(self, index: int) -> Tree:
        with np.load(Path(self._spool.name) / f"{self._spooled(index)}.npz") as stored:
            return jax.tree.unflatten(
                jax.tree.structure(self._first), [stored[key] for key in stored.files]
            )

    def digest(self) -> str:
        return self.chunk_digest(0)

    def chunk_digest(self, index: int) -> str:
        return self._digests[self._spooled(index)]

    def _read_chunk(self) -> None:
        rows = sum(map(count_rows, self._pending))
        while rows < self._chunk_rows and (batch := next(self._batches, None)) is not None:
            self._pending.append(batch)
            rows += count_rows(batch)
        is_last = rows < self._chunk_rows
        if rows == 0:
            if self._first is None:
                raise MetaoptError("The iterator of training data gave no rows.")
            self._ended = True
            return
        if is_last and self._first is not None:
            self._pending.append(self._first)  # fills the last chunk
        joined = join(self._pending, "the training data")
        chunk = jax.tree.map(lambda array: array[: self._chunk_rows], joined)
        self._pending = [jax.tree.map(lambda array: array[self._chunk_rows :], joined)]
        number = len(self._digests)
        self._check(chunk, f"chunk {number} of the training data")
        np.savez(Path(self._spool.name) / f"{number}.npz", *jax.tree.leaves(chunk))
        self._first = chunk if self._first is None else self._first
        self._digests.append(trees.digest(chunk))
        self._ended = is_last or (number + 1) * trees.nbytes(chunk) >= _MOST_SPOOLED_BYTES
