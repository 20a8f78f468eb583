"""The contracts of a task and of a family of tasks."""

import abc
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from metaopt._util import trees
from metaopt._util.trees import Tree

if TYPE_CHECKING:
    from metaopt.layout import Layout

SPLITS = ("train", "valid", "test")

Metrics = dict[str, jax.Array]
LossOutput = tuple[jax.Array, tuple[Tree, Metrics]]


class TaskFamily(abc.ABC):
    """Tasks that share their data and every shape, and differ in sampled values."""

    name: str = "task"
    splits: tuple[str, ...] = SPLITS
    steps_per_chunk: int | None = None
    """For streamed data: how many steps one chunk serves."""
    layout: "Layout | None" = None
    """How optimizers see the parameters. Without one, it is inferred from names and shapes."""

    @property
    def data(self) -> Tree:
        """Host arrays. The loop puts them on the device and hands them to `Task.batch`."""
        return {}

    def data_at(self, step: int) -> Tree:
        """The data for an inner step. Only streamed data changes, and never its shapes."""
        return self.data

    def data_digest(self) -> str:
        return trees.digest(self.data)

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
    """One training problem, as pure functions. It is also the family of itself alone."""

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

    def normalize(self, loss: jax.Array) -> jax.Array:
        """The loss on the common scale, where only differences count: by default, its log."""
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
    return jax.tree.map(lambda array: jnp.asarray(array).at[indices].get(mode="clip"), arrays)


def log_uniform(unit: jax.Array, low: float, high: float) -> jax.Array:
    """Maps [0, 1] to [low, high] geometrically."""
    return low * (high / low) ** unit
