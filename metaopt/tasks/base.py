"""The contracts of a task and of a family of tasks."""

import abc
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util import trees
from metaopt._util.facts import Facts
from metaopt._util.trees import Tree

if TYPE_CHECKING:
    from metaopt.layout import Layout

SPLITS = ("train", "valid", "test")

Metrics = dict[str, jax.Array]
LossOutput = tuple[jax.Array, tuple[Tree, Metrics]]


class TaskFamily(abc.ABC):
    """Tasks that share their data and every shape, and differ in sampled values.

    Meta-training draws a new member for each episode, and one compiled program serves them all. A
    benchmark uses the `representative`. A subclass writes `sample` and `task`.

    Examples:
        >>> import jax
        >>> from metaopt import tasks
        >>> family = tasks.get("quadratic")
        >>> member = family.task(family.sample(jax.random.key(1)))
        >>> isinstance(member, tasks.Task)
        True
    """

    name: str = "task"
    splits: tuple[str, ...] = SPLITS
    steps_per_chunk: int | None = None
    """For streamed data: how many steps one chunk serves."""
    layout: "Layout | None" = None
    """How optimizers see the parameters. Without one, it is inferred from names and shapes."""
    num_steps: int | None = None
    """The task's own step budget, which is used unless a benchmark or a recipe gives one."""
    metric: str = "loss"
    """What a benchmark judges it by, unless its settings name a metric, as in `max:return`."""
    scale_axes: Mapping[str, float] = MappingProxyType({})
    """Its place on each axis of a scale ladder, as in `{"width": 64}`, for a benchmark's report."""

    @property
    def data(self) -> Tree:
        """Host arrays. The loop puts them on the device and hands them to `Task.batch`."""
        return {}

    def data_at(self, step: int) -> Tree:
        """The data for an inner step. Only streamed data changes, and never its shapes."""
        return self.data

    def data_digest(self) -> str:
        """A hash of `data`, by which caches and resumed runs notice a change."""
        return trees.digest(self.data)

    def chunk_digest(self, index: int) -> str:
        """The same for one chunk of streamed data, which `data_digest` may not cover."""
        return trees.digest(self.data_at(index * (self.steps_per_chunk or 0)))

    def summary(self) -> str:
        """The data and the model in words, for `describe`."""
        data = self.data
        is_by_split = isinstance(data, dict) and data.keys() == set(self.splits)
        if is_by_split and all(x.ndim for x in map(np.asarray, jax.tree.leaves(data))):
            rows = {s: len(x) for s in self.splits for x in jax.tree.leaves(data[s])[:1]}
            return ", ".join(f"{count:,} {split}" for split, count in rows.items()) + " rows"
        return ""

    @abc.abstractmethod
    def sample(self, key: jax.Array) -> Tree:
        """The values that make one member."""

    @abc.abstractmethod
    def task(self, values: Tree) -> "Task":
        """The member with these values, which may be traced."""

    def representative(self) -> "Task":
        """The one member on which optimizers are tuned and benchmarked."""
        return self.task(self.sample(jax.random.key(0)))


class Task(TaskFamily):
    """One training problem, as pure functions. It is also the family of itself alone.

    A subclass writes `init`, `batch` and `loss`. Unless its loss is positive and falls towards
    zero, it also writes `normalize`. `from_arrays` does all this for you.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from metaopt import tasks
        >>> class Bowl(tasks.Task):
        ...     def init(self, key):
        ...         return jnp.ones(3), None
        ...     def batch(self, data, key, split="train"):
        ...         return 0.1 * jax.random.normal(key, (8, 3))
        ...     def loss(self, params, model_state, batch, key, training=True):
        ...         return jnp.mean((params - batch) ** 2), (model_state, {})
        >>> tasks.describe(Bowl())
        'task: 3 parameters'
    """

    higher_is_better: Mapping[str, bool] = MappingProxyType({"accuracy": True})
    """The direction of each metric. A metric that is not here needs `max:` or `min:` to be used."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Parameters and model state."""

    @abc.abstractmethod
    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        """The batch that `key` picks."""

    @abc.abstractmethod
    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        """`loss, (new model state, metrics)`."""

    def num_rows(self, split: str) -> int | None:
        """With `batch_of`, this lets a benchmark score each validation and test row once.

        The default, None, has it sample batches.
        """
        return None

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        """The batch of these row numbers. By default, those rows of `data[split]`."""
        return take_rows(data[split], rows)

    def facts(self, num_steps: Any) -> Facts:
        """What its user would know of a run of that length, which may be traced."""
        return Facts()

    def normalize(self, loss: jax.Array) -> jax.Array:
        """The loss on meta-training's common scale, where only differences count.

        The default is its log, which is not finite for a negative loss, and barely moves for one
        that sits on a large constant. For those, return a rising function that falls by about 1
        over a good run.
        """
        return jnp.log(loss + 1e-8)

    def gradient(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array
    ) -> tuple[jax.Array, Tree, Tree]:
        """The loss, the gradient that the optimizer is shown, and the new model state."""
        differentiated = jax.value_and_grad(self.loss, has_aux=True)
        (loss, (model_state, _)), grad = differentiated(params, model_state, batch, key)
        return loss, grad, model_state

    def sample(self, key: jax.Array) -> Tree:
        return ()

    def task(self, values: Tree) -> "Task":
        return self

    def representative(self) -> "Task":
        return self


def draw_rows(arrays: Tree, key: jax.Array, batch_size: int, fraction: Any = 1.0) -> Tree:
    """Rows drawn with replacement from the first `fraction` of the arrays."""
    rows = jnp.asarray(len(jax.tree.leaves(arrays)[0]) * fraction).astype(jnp.uint32)
    # `randint` would hash three times as much, to remove a bias of rows / 2^32.
    indices = jax.random.bits(key, (batch_size,), jnp.uint32) % jnp.maximum(rows, 1)
    return take_rows(arrays, indices)


def take_rows(arrays: Tree, rows: jax.Array) -> Tree:
    return jax.tree.map(lambda array: jnp.asarray(array).at[rows].get(mode="clip"), arrays)


def log_uniform(unit: jax.Array, low: float, high: float) -> jax.Array:
    """Maps [0, 1] to [low, high] geometrically."""
    return low * (high / low) ** unit
