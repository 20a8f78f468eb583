"""A family made of a data set, a haiku model and a loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from metaopt._rules.facts import Facts
from metaopt._util.errors import check_count
from metaopt._util.trees import Tree
from metaopt.layout import Layout
from metaopt.tasks import checks, layers, losses
from metaopt.tasks.base import (
    SPLITS,
    LossOutput,
    Task,
    TaskFamily,
    draw_rows,
    log_uniform,
    take_rows,
)
from metaopt.tasks.datasets import Dataset, Splits


class Values(NamedTuple):
    """The sampled values of one member. The defaults make the representative member."""

    init_scale: Any = 1.0
    """The factor on the random initial weights."""
    activation: Any = 0
    """The activation: 0 for ReLU, 1 for tanh and 2 for SiLU."""
    target_noise: Any = None
    """The deviation of the noise on real targets, or the share of labels that are swapped."""
    data_fraction: Any = 1.0
    """The share of the training rows that batches are drawn from."""


@dataclasses.dataclass(frozen=True)
class Supervised(TaskFamily):
    """A family whose members train one model on one data set."""

    dataset: Dataset
    """The rows to train and evaluate on."""
    model: Callable[[jax.Array, layers.Context], Any]
    """The haiku function from a batch of inputs to outputs."""
    loss: Callable[[Any, Any], Any]
    """The function from the outputs and the batch to a loss and metrics."""
    batch_size: int = 64
    """The number of rows in a batch."""
    varied: bool = True
    """Whether meta-training samples `Values`, or always takes the representative."""
    width: float = 1.0
    """The factor on the model's hidden sizes."""
    name: str = "task"
    splits: tuple[str, ...] = SPLITS
    num_steps: int | None = None
    layout: Layout | None = None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 2**20)
        checks.check_width(self.width)

    @functools.cached_property
    def data(self) -> Splits:
        return self.dataset.load()

    @property
    def model_name(self) -> str:
        """The model's function and its sizes, as in `mlp(hidden=(64, 64))`."""
        if not isinstance(self.model, functools.partial):
            return self.model.__name__
        shown = {k: v for k, v in self.model.keywords.items() if k != "embedding_stddev"}
        return f"{self.model.func.__name__}({', '.join(f'{k}={v}' for k, v in shown.items())})"

    def summary(self) -> str:
        dataset = self.dataset
        targets: dict[object, str] = {
            losses.cross_entropy: f"{dataset.outputs} classes",
            losses.squared_error: f"{dataset.outputs} number{'s' * (dataset.outputs > 1)}",
        }
        target = targets.get(self.loss, "the input itself")
        about = dataset.about or f"{dataset.name} of shape {dataset.shape}; target {target}"
        model = self.model_name + ("" if self.width == 1 else f" at {self.width:g}x width")
        return f"{super().summary()}; {about}; {model}, batches of {self.batch_size}"

    def sample(self, key: jax.Array) -> Tree:
        if not self.varied:
            return ()
        unit = jax.random.uniform(key, (4,), jnp.float32)
        return Values(
            init_scale=log_uniform(unit[0], 0.3, 2.0),
            activation=jnp.int32(unit[1] * 4) % 3,  # ReLU half of the time
            target_noise=log_uniform(unit[2], 0.003, 0.1),
            data_fraction=jnp.minimum(0.5 + unit[3], 1.0),
        )

    def task(self, values: Tree) -> Task:
        return Member(self, values or Values())

    def representative(self) -> Task:
        return self.task(())


def _scale_pixels(batch: Tree) -> Tree:
    if batch["x"].dtype == jnp.uint8:
        batch["x"] = batch["x"].astype(jnp.float32) / 255
    return batch


class Member(Task):
    """One task of a `Supervised` family."""

    def __init__(self, family: Supervised, values: Values) -> None:
        self.family, self.values = family, values
        self.name, self.splits = family.name, family.splits
        self.layout, self.num_steps = family.layout, family.num_steps

    @property
    def data(self) -> Splits:
        return self.family.data

    def _context(self, training: bool) -> layers.Context:
        activation = layers.activation(self.values.activation)
        return layers.Context(self.family.dataset.outputs, activation, training, self.family.width)

    def _forward(self, x: jax.Array, training: bool) -> Any:
        return self.family.model(x, self._context(training))

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        dataset = self.family.dataset
        example = jnp.zeros((2, *dataset.shape), dataset.dtype)
        return layers.init_from_one_draw(self._forward, key, self.values.init_scale, example, True)

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        is_train = split == "train"
        fraction = self.values.data_fraction if is_train else 1.0
        batch = _scale_pixels(draw_rows(data[split], key, self.family.batch_size, fraction))
        if is_train and self.values.target_noise is not None and "y" in batch:
            batch["y"] = self._noisy(batch["y"], jax.random.fold_in(key, 1))
        return batch

    def num_rows(self, split: str) -> int:
        return len(self.data[split]["x"])

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        return _scale_pixels(take_rows(data[split], rows))

    def facts(self, num_steps: Any) -> Facts:
        rows = self.num_rows("train") * self.values.data_fraction
        return Facts(num_steps * (self.family.batch_size / rows), fine_tuning=0.0)

    def _noisy(self, targets: jax.Array, key: jax.Array) -> jax.Array:
        """Adds noise to real targets, or swaps some of the labels, as `target_noise` says."""
        noise, unit = self.values.target_noise, jax.random.uniform(key, targets.shape, jnp.float32)
        if jnp.issubdtype(targets.dtype, jnp.floating):
            return targets + noise * 12**0.5 * (unit - 0.5)
        return jnp.where(unit < noise, jnp.roll(targets, 1, 0), targets)

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        apply = hk.transform_with_state(self._forward).apply
        output, model_state = apply(params, model_state, key, batch["x"], training)
        loss, metrics = self.family.loss(output, batch)
        return loss, (model_state, metrics)
