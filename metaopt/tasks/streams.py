"""Training data that is too large for the device, in chunks of one shape."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import jax
import numpy as np

from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.tasks.checks import check_arrays, count_rows

_MOST_SPOOLED_BYTES = 16 << 30
_RUN_ROWS = 64


class Stream(Protocol):
    def chunk(self, index: int) -> Tree:
        """The same index always gives the same rows, so runs repeat and resume exactly."""

    def digest(self) -> str: ...


class ArrayStream:
    """Each chunk is short runs of rows from all over the arrays, so sorted data is fine."""

    def __init__(self, arrays: Tree, chunk_rows: int) -> None:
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
        check_arrays(chunk, f"chunk {index} of the training data")
        return chunk

    def digest(self) -> str:
        return trees.digest(self._arrays)


class IteratorStream:
    """Spools what it reads to a temporary folder, so that every run sees the same rows.

    When the iterator ends, or 16 GiB have been read, the chunks repeat.
    """

    def __init__(self, batches: Iterator[Tree], chunk_rows: int) -> None:
        self._batches, self._chunk_rows = batches, chunk_rows
        self._spool = tempfile.TemporaryDirectory(prefix="metaopt-stream-")
        self._pending: list[Tree] = []
        self._first: Tree = None
        self._count, self._ended = 0, False

    def chunk(self, index: int) -> Tree:
        while self._count <= index and not self._ended:
            self._read_chunk()
        with np.load(Path(self._spool.name) / f"{index % self._count}.npz") as stored:
            return jax.tree.unflatten(
                jax.tree.structure(self._first), [stored[key] for key in stored.files]
            )

    def digest(self) -> str:
        """Of the first chunk only: an iterator may have no end."""
        return trees.digest(self.chunk(0))

    def _read_chunk(self) -> None:
        rows = sum(map(count_rows, self._pending))
        while rows < self._chunk_rows and (batch := next(self._batches, None)) is not None:
            # A copy, since a loader may fill the same buffer again.
            self._pending.append(jax.tree.map(np.array, batch))
            rows += count_rows(self._pending[-1])
        self._ended = rows < self._chunk_rows
        if rows == 0:
            if self._first is None:
                raise MetaoptError("The iterator of training data gave no rows.")
            return
        if self._ended and self._first is not None:
            self._pending.append(self._first)  # fills the last chunk
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *self._pending)
        chunk = jax.tree.map(lambda array: array[: self._chunk_rows], joined)
        self._pending = [jax.tree.map(lambda array: array[self._chunk_rows :], joined)]
        check_arrays(chunk, f"chunk {self._count} of the training data")
        np.savez(Path(self._spool.name) / f"{self._count}.npz", *jax.tree.leaves(chunk))
        self._first = chunk if self._first is None else self._first
        self._count += 1
        self._ended |= self._count * trees.nbytes(chunk) >= _MOST_SPOOLED_BYTES
