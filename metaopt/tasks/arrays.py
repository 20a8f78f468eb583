"""A user's own task, from an initialiser, a loss and arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from metaopt._util import trees
from metaopt._util.errors import MetaoptError, check_count, unknown
from metaopt._util.trees import Tree
from metaopt.tasks import checks, scale
from metaopt.tasks.base import SPLITS, LossOutput, Task, draw_rows
from metaopt.tasks.streams import ArrayStream, IteratorStream, Stream

if TYPE_CHECKING:
    from metaopt.layout import Layout

_MOST_RESIDENT_BYTES = 1 << 30
_CHUNK_BYTES = 128 << 20
_ITERATOR_CHUNK_BATCHES = 256


def from_arrays(
    *,
    init: Callable[..., Any],
    loss: Callable[..., Any],
    data: Tree | Iterator[Tree],
    batch_size: int = 64,
    valid: Tree = None,
    test: Tree = None,
    has_state: bool = False,
    eval_loss: Callable[..., Any] | None = None,
    metrics: Callable[..., Mapping[str, Any]] | None = None,
    classes: Mapping[str, int] | None = None,
    chunk_rows: int | None = None,
    name: str = "task",
    layout: "Layout | None" = None,
) -> Task:
    """A task from any model library. It is checked at once, and bad input names its cause.

    Args:
        init: `key -> params`; with `has_state`, `key -> params, state`.
        loss: `params, batch, key -> scalar`; with `has_state`,
            `params, state, batch, key -> scalar, new state`.
        data: The training set: a tree of arrays with one row per example. Memory-mapped arrays
            above 1 GiB, and an iterator of such trees, are streamed.
        batch_size: Rows in a batch, drawn with replacement.
        valid: A validation set, like `data`. Without one, no validation loss is reported.
        test: A test set, likewise.
        has_state: Whether the model has state, such as batch norm's statistics.
        eval_loss: Replaces `loss` in evaluation, for example to turn dropout off.
        metrics: Takes the arguments of `loss`, and returns a dict of scalars.
        classes: The number of classes of each label array, as in `{"y": 10}`, to check its range.
        chunk_rows: Streams the training set in chunks of this many rows.
        name: The task's name in logs and results.
        layout: How optimizers see the parameters, where names and shapes do not tell.
    """
    check_count("batch_size", batch_size)
    if chunk_rows is not None:
        check_count("chunk_rows", chunk_rows)
    stream: Stream | None = None
    if isinstance(data, Iterator):
        stream = IteratorStream(data, chunk_rows or _ITERATOR_CHUNK_BATCHES * batch_size)
    else:
        data = _as_arrays(data)
        rows, size = checks.count_rows(data), trees.nbytes(data)
        _check_classes(data, classes or {}, "train")
        if chunk_rows is None and size > _MOST_RESIDENT_BYTES:
            chunk_rows = max(rows * _CHUNK_BYTES // size, batch_size)
        if chunk_rows is not None and chunk_rows < rows:
            stream = ArrayStream(data, chunk_rows)
    given = zip(SPLITS, (stream.chunk(0) if stream else data, valid, test), strict=True)
    splits = {split: _as_arrays(arrays) for split, arrays in given if arrays is not None}
    for split, arrays in splits.items():
        checks.check_arrays(arrays, f"the {split} data")
        _check_classes(arrays, classes or {}, split)
        _check_like_train(arrays, splits["train"], split)
    if (rows := checks.count_rows(splits["train"])) < batch_size:
        raise MetaoptError(
            f"The training data has {rows} rows, fewer than batch_size={batch_size}."
        )
    functions = _Functions(init, loss, eval_loss or loss, metrics, has_state)
    task = _ArrayTask(name, functions, splits, batch_size, stream)
    task.layout = layout
    checks.check_shapes(task)
    checks.check_start(task)
    return task


def _as_arrays(tree: Tree) -> Tree:
    def is_list_of_rows(node: Any) -> bool:
        return isinstance(node, list) and not any(
            np.ndim(x) and hasattr(x, "shape") for x in node[:1]
        )

    return jax.tree.map(np.asarray, tree, is_leaf=is_list_of_rows)


def _check_classes(arrays: Tree, classes: Mapping[str, int], split: str) -> None:
    leaves = trees.by_path(arrays)
    for name, count in classes.items():
        if name not in leaves:
            raise unknown("array in classes:", name, leaves)
        checks.check_labels(leaves[name], count, f"the {split} data's {name!r}")


def _check_like_train(arrays: Tree, train: Tree, split: str) -> None:
    found, expected = (
        {name: leaf.shape[1:] for name, leaf in trees.by_path(tree).items()}
        for tree in (arrays, train)
    )
    if found != expected:
        raise MetaoptError(
            f"Rows of the {split} data are {found}, but training rows are {expected}."
        )
    if checks.count_rows(arrays) == 0:
        raise MetaoptError(f"The {split} data is empty.")


@dataclasses.dataclass(frozen=True)
class _Functions:
    init: Callable[..., Any]
    loss: Callable[..., Any]
    eval_loss: Callable[..., Any]
    metrics: Callable[..., Mapping[str, Any]] | None
    has_state: bool


class _ArrayTask(Task):
    def __init__(
        self, name: str, functions: _Functions, splits: Tree, batch_size: int, stream: Stream | None
    ) -> None:
        self.name, self.splits = name, tuple(splits)
        self._functions, self._splits = functions, splits
        self._batch_size, self._stream = batch_size, stream
        if stream:
            self.steps_per_chunk = checks.count_rows(splits["train"]) // batch_size

    @property
    def data(self) -> Tree:
        return self._splits

    def data_at(self, step: int) -> Tree:
        if self._stream is None or self.steps_per_chunk is None:
            return self._splits
        return {**self._splits, "train": self._stream.chunk(step // self.steps_per_chunk)}

    def data_digest(self) -> str:
        streamed = np.frombuffer(self._stream.digest().encode(), np.uint8) if self._stream else None
        return trees.digest((self._splits, streamed))

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        made = self._functions.init(key)
        return made if self._functions.has_state else (made, None)

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        return draw_rows(data[split], key, self._batch_size)

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        user = self._functions
        arguments = (params, model_state, batch, key) if user.has_state else (params, batch, key)
        output = (user.loss if training else user.eval_loss)(*arguments)
        loss, model_state = output if user.has_state else (output, None)
        return loss, (model_state, dict(user.metrics(*arguments)) if user.metrics else {})

    @functools.cached_property
    def _to_common_scale(self) -> Callable[[jax.Array], jax.Array]:
        with jax.core.eval_context():
            return scale.calibrate(self)

    def normalize(self, loss: jax.Array) -> jax.Array:
        return self._to_common_scale(loss)
