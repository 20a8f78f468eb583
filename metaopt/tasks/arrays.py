"""A user's own task, from an initialiser, a loss and arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from metaopt._rules.facts import UNKNOWN, Facts
from metaopt._util import trees
from metaopt._util.errors import MetaoptError, check_count, check_flag, unknown
from metaopt._util.trees import Tree
from metaopt.tasks import batches, checks, modules, scale
from metaopt.tasks.base import LossOutput, Task, draw_rows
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
    data: Tree | Iterable[Tree],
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
    fine_tuning: bool | None = None,
    num_steps: int | None = None,
    higher_is_better: Mapping[str, bool] | None = None,
) -> Task:
    """A task from any model library. It is checked at once, and bad input names its cause.

    Args:
        init: `key -> params`; with `has_state`, `key -> params, state`. `params` is a tree of
            arrays, or an Equinox or NNX module, which is put in inference mode for evaluation.
        loss: `params, batch, key -> scalar`, a mean over the batch; with `has_state`,
            `params, state, batch, key -> scalar, new state`.
        data: The training set: a tree of arrays with one row per example. Or an iterable of
            batches, such as a PyTorch `DataLoader`, which is streamed, as arrays above 1 GiB are.
        batch_size: Rows in a batch, drawn with replacement, whatever a loader's own batch size.
        valid: A validation set, like `data`. It is held whole. Without one, a benchmark reports
            no validation loss, and meta-training sets some training rows aside.
        test: A test set, likewise.
        has_state: Whether the model has state, such as batch norm's statistics.
        eval_loss: Replaces `loss` in evaluation, for example to turn dropout off.
        metrics: Takes the arguments of `loss`, and returns a dict of scalars.
        classes: The number of classes of each label array, as in `{"y": 10}`, to check its range.
        chunk_rows: Streams the training set in chunks of this many rows.
        name: The task's name in logs and results.
        layout: How optimizers see the parameters, where names and shapes do not tell.
        fine_tuning: Whether `init` gives trained weights, for an optimizer that can use that fact.
        num_steps: The length of the run that you have in mind. Benchmarks and meta-training use it
            unless they are given another.
        higher_is_better: The direction of each metric, as in `{"mae": False}`.

    Examples:
        >>> import jax.numpy as jnp, numpy as np
        >>> from metaopt import tasks
        >>> x = np.linspace(-1, 1, 100)
        >>> task = tasks.from_arrays(
        ...     init=lambda key: jnp.zeros(()),
        ...     loss=lambda params, batch, key: jnp.mean((params * batch[0] - batch[1]) ** 2),
        ...     data=(x, 3 * x),
        ... )
        >>> task.splits
        ('train',)
    """
    check_count("batch_size", batch_size)
    for option, count in {"chunk_rows": chunk_rows, "num_steps": num_steps}.items():
        if count is not None:
            check_count(option, count)

    def check(arrays: Tree, where: str) -> None:
        checks.check_arrays(arrays, where)
        _check_classes(arrays, classes or {}, where)

    stream: Stream | None = None
    if batches.is_batches(data) and not isinstance(data, list):
        source = batches.epochs(data, "the training data")
        stream = IteratorStream(source, chunk_rows or _ITERATOR_CHUNK_BATCHES * batch_size, check)
    else:
        data = _held(data, "train")
        rows, size = checks.count_rows(data), trees.nbytes(data)
        _check_classes(data, classes or {}, "the train data")
        if chunk_rows is None and size > _MOST_RESIDENT_BYTES:
            chunk_rows = max(rows * _CHUNK_BYTES // size, batch_size)
        if chunk_rows is not None and chunk_rows < rows:
            stream = ArrayStream(data, chunk_rows, check)
    splits = {"train": stream.chunk(0) if stream else data}
    splits |= {s: _held(x, s) for s, x in (("valid", valid), ("test", test)) if x is not None}
    for split, arrays in splits.items():
        check(arrays, f"the {split} data")
        _check_like_train(arrays, splits["train"], split)
        # A loader gives lists where arrays come in tuples.
        splits[split] = trees.from_paths(splits["train"], trees.by_path(arrays))
    if (rows := checks.count_rows(splits["train"])) < batch_size:
        raise MetaoptError(
            f"The training data has {rows} rows, fewer than batch_size={batch_size}."
        )
    with checks.naming_failures(name, "fails in init"):
        splitter = modules.splitter(init, has_state)
    functions = _Functions(init, loss, eval_loss or loss, metrics, has_state, splitter)
    task = ArrayTask(name, functions, splits, batch_size, stream, fine_tuning)
    task.layout, task.num_steps = layout, num_steps
    reported = checks.check_shapes(task)
    for metric, direction in (higher_is_better or {}).items():
        check_flag(f"higher_is_better[{metric!r}]", direction)
        if metric.lower() not in reported:
            raise unknown("metric in higher_is_better:", metric, reported)
        task.higher_is_better = {**task.higher_is_better, metric: direction}
    checks.check_start(task)
    return task


def _held(data: Any, split: str) -> Tree:
    if batches.is_batches(data):
        return batches.collect(data, f"the {split} data")
    return batches.as_arrays(data)


def _check_classes(arrays: Tree, classes: Mapping[str, int], where: str) -> None:
    leaves = trees.by_path(arrays)
    for name, count in classes.items():
        if name not in leaves:
            raise unknown("array in classes:", name, leaves)
        checks.check_labels(leaves[name], count, f"{name!r} of {where}")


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
    splitter: modules.Plain


class ArrayTask(Task):
    """The task that `from_arrays` makes.

    Its model state is the user's, beside those arrays of a module that are not parameters.
    """

    def __init__(
        self,
        name: str,
        functions: _Functions,
        splits: Tree,
        batch_size: int,
        stream: Stream | None,
        fine_tuning: bool | None,
    ) -> None:
        self.name, self.splits = name, tuple(splits)
        self._functions, self._splits = functions, splits
        self._batch_size, self._stream, self._fine_tuning = batch_size, stream, fine_tuning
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

    def chunk_digest(self, index: int) -> str:
        return self._stream.chunk_digest(index) if self._stream else ""

    def summary(self) -> str:
        rows = super().summary()
        if self._stream:
            rows = f"streamed in chunks of {rows}"
        leaves = trees.by_path(self._splits["train"])
        arrays = ", ".join(f"{k} {x.dtype}{list(x.shape[1:])}".strip() for k, x in leaves.items())
        model = " ".join(filter(None, ["your own", self._functions.splitter.library, "model"]))
        return f"{rows}; each has {arrays}; {model}, batches of {self._batch_size}"

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        user = self._functions
        model, state = user.init(key) if user.has_state else (user.init(key), None)
        params, others = user.splitter.split(model)
        return params, (state, others) if user.splitter.library else state

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        return draw_rows(data[split], key, self._batch_size)

    def num_rows(self, split: str) -> int:
        return checks.count_rows(self._splits[split])

    def facts(self, num_steps: Any) -> Facts:
        epochs = (
            UNKNOWN if self._stream else num_steps * (self._batch_size / self.num_rows("train"))
        )
        return Facts(epochs, UNKNOWN if self._fine_tuning is None else float(self._fine_tuning))

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        user = self._functions
        state, others = model_state if user.splitter.library else (model_state, None)
        arguments = (state, batch, key) if user.has_state else (batch, key)
        model = user.splitter.merge(params, others, training)
        output = (user.loss if training else user.eval_loss)(model, *arguments)
        loss, state = output if user.has_state else (output, None)
        metrics = {}
        if user.metrics:
            metrics = dict(user.metrics(user.splitter.merge(params, others, training), *arguments))
        if user.splitter.library:  # an NNX module has changed its own statistics
            state = state, user.splitter.split(model)[1]
        return loss, (state, metrics)

    @functools.cached_property
    def _to_common_scale(self) -> Callable[[jax.Array], jax.Array]:
        with jax.core.eval_context():
            return scale.calibrate(self)

    def normalize(self, loss: jax.Array) -> jax.Array:
        return self._to_common_scale(loss)
