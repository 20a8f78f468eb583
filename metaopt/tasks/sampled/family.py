"""A family whose members differ in architecture, data size, epochs, batch size and start."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.facts import UNKNOWN, Facts
from metaopt._util.errors import check_number
from metaopt._util.trees import Tree
from metaopt.tasks import layers, supervised
from metaopt.tasks.base import LossOutput, Task, log_uniform, take_rows
from metaopt.tasks.datasets import Splits
from metaopt.tasks.sampled.starts import Start

Range = tuple[float, float]

_FEWEST_ROWS, _SENSITIVITY_SPAN = 48, 30
_SHARE_RESCALED = 0.25


class Values(NamedTuple):
    """The sampled values of one member. The representative takes the middle of each range."""

    num_steps: Any
    """The length of the run."""
    epochs: Any
    """The number of passes over its training rows that the run makes."""
    noise: Any
    """The deviation of a real target's noise, or the share of wrong labels."""
    sensitivity: Any
    """A unit of the stored weights is this many units of the model's."""
    batch_divisor: Any = 1
    """The member's batch is this many times smaller than the family's."""
    first_row: Any = 0.0
    """The place where the member's rows start, as a share of all training rows."""
    init_scale: Any = 1.0
    """The factor on the random initial weights."""
    activation: Any = 0
    """The activation: 0 for ReLU, 1 for tanh and 2 for SiLU."""
    normalized: Any = False
    """Whether an MLP's layers are normalised."""
    residual: Any = False
    """Whether an MLP's layers are residual."""
    tells_epochs: Any = True
    """Whether the optimizer is told the epochs."""
    tells_fine_tuning: Any = True
    """Whether the optimizer is told if the run fine-tunes."""


@dataclasses.dataclass(frozen=True)
class Sampled(supervised.Supervised):
    """Every range is log-uniform. A member's steps and epochs decide how many rows it trains on."""

    num_steps: int = 600
    """The most steps that a member takes."""
    fewest_steps: int = 80
    """The fewest steps that a member takes."""
    epochs: Range = (0.1, 1.5)
    """The range of a member's epochs."""
    noise: Range | None = None
    """The range of a real target's noise, or of the share of wrong labels. A row keeps its own."""
    start: Start | None = None
    """The pretrained model to fine-tune, or None to train from scratch."""
    rescaling: float = 4.0
    """From scratch, a quarter of the members store their weights up to this many times too large
    or too small. In fine-tuning, a change of the weights counts from a thirtieth of this to this
    many times, as in a wide model, whose weights need only move a little."""
    untold: float = 0.3
    """The share of the members that leave out each of the facts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("rescaling", self.rescaling, "from 1 to 10,000", lambda x: 1 <= x <= 1e4)
        if self.start:
            check_number("The width of a pretrained model", self.width, "1", lambda x: x == 1)

    @functools.cached_property
    def data(self) -> Splits:
        rng = np.random.RandomState(0)

        def with_noise(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            draw = rng.randn if rows["y"].dtype.kind == "f" else rng.rand
            return rows | {"noise": np.asarray(draw(*rows["y"].shape), np.float32)}

        splits = self.dataset.load()
        return {s: with_noise(rows) for s, rows in splits.items()} if self.noise else splits

    def _within_ranges(self, steps: Any, epochs: Any, noise: Any, sensitivity: Any) -> Values:
        """Returns values from their places in their ranges, each of which is from 0 to 1."""
        least_sensitivity = self.rescaling / _SENSITIVITY_SPAN if self.start else 1 / self.rescaling
        return Values(
            num_steps=log_uniform(steps, self.fewest_steps, self.num_steps) // 1,
            epochs=log_uniform(epochs, *self.epochs),
            noise=log_uniform(noise, *self.noise) if self.noise else 0.0,
            sensitivity=log_uniform(sensitivity, least_sensitivity, self.rescaling),
        )

    def _middle(self) -> Values:
        values = self._within_ranges(0.5, 0.5, 0.5, 0.5)
        return values._replace(num_steps=self.num_steps)

    def sample(self, key: jax.Array) -> Tree:
        if not self.varied:
            return ()
        unit = iter(jax.random.uniform(key, (13,), jnp.float32))
        values = self._within_ranges(next(unit), next(unit), next(unit), next(unit))._replace(
            batch_divisor=2 ** jnp.int32(3 * next(unit) ** 4),  # 1 three times in four
            first_row=next(unit),
            tells_epochs=next(unit) > self.untold,
            tells_fine_tuning=next(unit) > self.untold,
        )
        if self.start:
            return values
        return values._replace(
            sensitivity=jnp.where(next(unit) < _SHARE_RESCALED, values.sensitivity, 1.0),
            init_scale=log_uniform(next(unit), 0.4, 1.5),
            activation=jnp.int32(next(unit) * 4) % 3,  # ReLU half of the time
            normalized=next(unit) < 0.5,
            residual=next(unit) < 0.5,
        )

    def task(self, values: Tree) -> Task:
        return _Member(self, values or self._middle())


class _Member(supervised.Member):
    family: Sampled

    def __init__(self, family: Sampled, own: Values) -> None:
        activation = 0 if family.start else own.activation  # a traced one takes longer
        super().__init__(family, supervised.Values(own.init_scale, activation))
        self.own, self.num_steps = own, own.num_steps

    def _context(self, training: bool) -> layers.Context:
        wiring = {"normalized": self.own.normalized, "residual": self.own.residual}
        return dataclasses.replace(super()._context(training), **wiring)

    @property
    def _batch_size(self) -> Any:
        return jnp.maximum(self.family.batch_size // self.own.batch_divisor, 1)

    @property
    def _training_rows(self) -> jax.Array:
        rows = self.own.num_steps * self._batch_size / self.own.epochs
        return jnp.clip(rows, _FEWEST_ROWS, self.num_rows("train")).astype(jnp.uint32)

    def facts(self, num_steps: Any) -> Facts:
        epochs = jnp.float32(num_steps * self._batch_size) / jnp.float32(self._training_rows)
        return Facts(
            jnp.where(self.own.tells_epochs, epochs, UNKNOWN),
            jnp.where(self.own.tells_fine_tuning, float(bool(self.family.start)), UNKNOWN),
        )

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        params, model_state = super().init(key)
        if self.family.start:
            return self.family.start.trainable(params), model_state
        return jax.tree.map(lambda w: w / self.own.sensitivity, params), model_state

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        size, rows = self.family.batch_size, np.uint32(self.num_rows(split))
        draws = jax.random.bits(key, (size,), jnp.uint32)
        if split == "train":
            # A smaller batch repeats its rows, so that all members have one shape.
            draws = draws[jnp.arange(size) % self._batch_size] % self._training_rows
            draws += jnp.uint32(self.own.first_row * float(rows))
        return self.batch_of(data, draws % rows, split)

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        batch, level = take_rows(data[split], rows), self.own.noise
        if (noise := batch.pop("noise", None)) is None:
            return batch
        if jnp.issubdtype(batch["y"].dtype, jnp.floating):
            return batch | {"y": batch["y"] + level * noise}
        any_label = jnp.int32(noise / level * self.family.dataset.outputs)
        return batch | {"y": jnp.where(noise < level, any_label, batch["y"])}

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        if self.family.start:
            weights = self.family.start.weights(params, self.own.sensitivity)
        else:
            weights = jax.tree.map(lambda w: w * self.own.sensitivity, params)
        return super().loss(weights, model_state, batch, key, training)
