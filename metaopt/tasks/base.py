"""The contracts of a task and of a family of tasks."""

import abc
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.facts import Facts
from metaopt._util import trees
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
    """The number of steps that one chunk serves, if the data is streamed."""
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
        """The data, as host arrays. The loop puts them on the device for `Task.batch`."""
        return {}

    def data_at(self, step: int) -> Tree:
        """Returns the data for an inner step. Only streamed data changes, and never its shapes."""
        return self.data

    def data_digest(self) -> str:
        """Returns a hash of `data`, by which caches and resumed runs notice a change."""
        return trees.digest(self.data)

    def chunk_digest(self, index: int) -> str:
        """Returns a hash of one chunk of streamed data, which `data_digest` may not cover."""
        return trees.digest(self.data_at(index * (self.steps_per_chunk or 0)))

    def summary(self) -> str:
        """Describes the data and the model in words, for `describe`."""
        if is_by_split(data := self.data, self.splits):
            rows = {s: len(x) for s in self.splits for x in jax.tree.leaves(data[s])[:1]}
            return ", ".join(f"{count:,} {split}" for split, count in rows.items()) + " rows"
        return ""

    @abc.abstractmethod
    def sample(self, key: jax.Array) -> Tree:
        """Draws the values that make one member."""

    @abc.abstractmethod
    def task(self, values: Tree) -> "Task":
        """Returns the member with these values, which may be traced."""

    def representative(self) -> "Task":
        """Returns the one member on which optimizers are tuned and benchmarked."""
        return self.task(self.sample(jax.random.key(0)))


class Task(TaskFamily):
    """One training problem, as pure functions. It is also the family of itself alone.

    A subclass writes `init`, `batch` and `loss`. `from_arrays` does this for you. The loss may be
    any finite number.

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
        """Returns the first parameters and model state."""

    @abc.abstractmethod
    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        """Returns the batch that `key` picks."""

    @abc.abstractmethod
    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        """Returns `loss, (new model state, metrics)`."""

    def num_rows(self, split: str) -> int | None:
        """Counts a split's rows. With `batch_of`, this lets an evaluation score each row once.

        With the default, None, an evaluation samples batches.
        """
        return None

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        """Returns the batch of these row numbers. The default takes them from `data[split]`."""
        return take_rows(data[split], rows)

    def facts(self, num_steps: Any) -> Facts:
        """Returns what its user would know of a run of that length, which may be traced."""
        return Facts()

    def normalize(self, loss: jax.Array) -> jax.Array:
        """Puts the loss on meta-training's common scale, where only differences count.

        The default is the log. Where that does not suit the loss, meta-training finds another scale
        from a few short runs. To choose your own, return a rising function that is finite for every
        loss, and that falls by about 1 over a good run.
        """
        return jnp.log(loss + 1e-8)

    def gradient(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array
    ) -> tuple[jax.Array, Tree, Tree]:
        """Returns the loss, the gradient that the optimizer is shown, and the new model state."""
        differentiated = jax.value_and_grad(self.loss, has_aux=True)
        (loss, (model_state, _)), grad = differentiated(params, model_state, batch, key)
        return loss, grad, model_state

    def sample(self, key: jax.Array) -> Tree:
        return ()

    def task(self, values: Tree) -> "Task":
        return self

    def representative(self) -> "Task":
        return self


def is_by_split(data: Tree, splits: tuple[str, ...]) -> bool:
    """Whether `data` maps each split's name to arrays of rows."""
    has_splits = isinstance(data, dict) and data.keys() == set(splits)
    return has_splits and all(map(np.ndim, jax.tree.leaves(data)))


def draw_rows(arrays: Tree, key: jax.Array, batch_size: int, fraction: Any = 1.0) -> Tree:
    """Draws rows with replacement from the first `fraction` of the arrays."""
    rows = jnp.asarray(len(jax.tree.leaves(arrays)[0]) * fraction).astype(jnp.uint32)
    # `randint` would hash three times as much, to remove a bias of rows / 2^32.
    indices = jax.random.bits(key, (batch_size,), jnp.uint32) % jnp.maximum(rows, 1)
    return take_rows(arrays, indices)


def take_rows(arrays: Tree, rows: jax.Array) -> Tree:
    return jax.tree.map(lambda array: jnp.asarray(array).at[rows].get(mode="clip"), arrays)


def log_uniform(unit: jax.Array, low: float, high: float) -> jax.Array:
    """Maps [0, 1] to [low, high] geometrically."""
    return low * (high / low) ** unit
