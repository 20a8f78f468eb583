"""Makes any family more varied, in ways that an optimizer should not mind."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from metaopt._rules.facts import Facts
from metaopt._util.errors import (
    check_decay,
    check_non_negative,
    check_number,
    check_positive,
    construct,
)
from metaopt._util.trees import Tree
from metaopt.tasks.base import LossOutput, Task, TaskFamily


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The limits of variation. Members are sampled up to them; the representative is at them."""

    weight_scale: float = 1.0
    """All weights are stored multiplied by one factor, between 1 / this and this."""
    tensor_scale: float = 1.0
    """Each tensor is stored multiplied by its own factor, between 1 / this and this."""
    loss_scale: float = 1.0
    """The loss is multiplied by a factor between 1 / this and this."""
    gradient_noise: float = 0.0
    """The deviation of the noise on a gradient, relative to each tensor's RMS gradient."""
    gradient_delay: int = 0
    """The number of steps by which gradients arrive late."""
    gradient_sparsity: float = 0.0
    """The share of a gradient's entries that are set to zero."""
    batch_fraction: float = 1.0
    """The share of each batch that is kept. It is not sampled, since it sets a shape."""

    def __post_init__(self) -> None:
        for name in ("weight_scale", "tensor_scale", "loss_scale"):
            check_positive(name, getattr(self, name))
        check_non_negative("gradient_noise", self.gradient_noise)
        check_decay("gradient_sparsity", self.gradient_sparsity)
        check_number("batch_fraction", self.batch_fraction, "in (0, 1]", lambda x: 0 < x <= 1)
        check_number(
            "gradient_delay",
            self.gradient_delay,
            "a whole number from 0 to 100",
            lambda x: isinstance(x, int) and 0 <= x <= 100,
        )


class _Strengths(NamedTuple):
    """How far one member goes towards each limit."""

    weight: Any = 1.0
    """The power of `weight_scale`, from -1 to 1."""
    loss: Any = 1.0
    """The power of `loss_scale`, from -1 to 1."""
    noise: Any = 1.0
    """The share of `gradient_noise`."""
    delay: Any = 1.0
    """The share of `gradient_delay`."""
    sparsity: Any = 1.0
    """The share of `gradient_sparsity`."""
    tensor_phase: Any = 0.0
    """A number from 0 to 1 that decides every tensor's own factor."""


def augment(family: TaskFamily, **limits: Any) -> TaskFamily:
    """Returns `family`, varied in ways that a good optimizer should not mind.

    Meta-training samples each variation up to its limit, and a benchmark sits at the limit.

    Args:
        family: Any task or family.
        **limits: `weight_scale` and `tensor_scale` store the weights multiplied by one factor, or
            by one for each tensor. `loss_scale` multiplies the loss. `gradient_noise` is relative
            to each tensor's RMS gradient. `gradient_delay` is in steps. `gradient_sparsity` is the
            share of entries set to zero, and `batch_fraction` the share of a batch that is kept.

    Examples:
        >>> import jax
        >>> from metaopt import tasks
        >>> task = tasks.augment(tasks.get("wine_mlp"), batch_fraction=0.25)
        >>> task.representative().batch(task.data, jax.random.key(0))["x"].shape
        (4, 13)

    References:
        Metz et al., VeLO: Training Versatile Learned Optimizers by Scaling Up, 2022.
    """
    return _Augmented(family, construct("augment", Augmentation, limits))


class _Augmented(TaskFamily):
    def __init__(self, family: TaskFamily, limits: Augmentation) -> None:
        self.family, self.limits = family, limits
        self.name, self.splits = family.name, family.splits
        self.steps_per_chunk, self.layout = family.steps_per_chunk, family.layout
        self.num_steps, self.metric = family.num_steps, family.metric
        self.scale_axes = family.scale_axes

    @property
    def data(self) -> Tree:
        return self.family.data

    def data_at(self, step: int) -> Tree:
        return self.family.data_at(step)

    def data_digest(self) -> str:
        return self.family.data_digest()

    def chunk_digest(self, index: int) -> str:
        return self.family.chunk_digest(index)

    def summary(self) -> str:
        return "; ".join(filter(None, [self.family.summary(), "augmented"]))

    def sample(self, key: jax.Array) -> Tree:
        inner_key, key = jax.random.split(key)
        unit = jax.random.uniform(key, (6,), jnp.float32)
        return self.family.sample(inner_key), _Strengths(*(2 * unit[:2] - 1), *unit[2:])

    def task(self, values: Tree) -> Task:
        return _Member(self.family.task(values[0]), self.limits, values[1])

    def representative(self) -> Task:
        return _Member(self.family.representative(), self.limits, _Strengths())


class _Member(Task):
    """A varied task. Its model state pairs the inner task's with the delayed gradients."""

    def __init__(self, inner: Task, limits: Augmentation, strengths: _Strengths) -> None:
        self.inner, self.limits, self.strengths, self.name = inner, limits, strengths, inner.name
        self.layout, self.num_steps = inner.layout, inner.num_steps
        self.metric, self.higher_is_better = inner.metric, inner.higher_is_better
        self.loss_factor = limits.loss_scale**strengths.loss

    def _rescale(self, tree: Tree, power: int, factor: Any = 1.0) -> Tree:
        leaves, structure = jax.tree.flatten(tree)
        overall = self.limits.weight_scale**self.strengths.weight
        for index, leaf in enumerate(leaves):
            # An irrational stride spreads the tensors' factors without a random draw for each.
            unit = (0.618034 + 97 * self.strengths.tensor_phase) * (index + 1) % 1
            scale = overall * self.limits.tensor_scale ** (2 * unit - 1)
            leaves[index] = (leaf * (factor * scale**power)).astype(leaf.dtype)
        return jax.tree.unflatten(structure, leaves)

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        params, model_state = self.inner.init(key)
        delay = self.limits.gradient_delay
        waiting = jax.tree.map(lambda p: jnp.zeros((delay, *p.shape), p.dtype), params)
        return self._rescale(params, 1), (model_state, waiting if delay else None)

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        batch, fraction = self.inner.batch(data, key, split), self.limits.batch_fraction
        return jax.tree.map(lambda rows: rows[: max(round(len(rows) * fraction), 1)], batch)

    def num_rows(self, split: str) -> int | None:
        return self.inner.num_rows(split)

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        return self.inner.batch_of(data, rows, split)

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        inner_state, waiting = model_state
        params = self._rescale(params, -1)
        loss, (inner_state, metrics) = self.inner.loss(params, inner_state, batch, key, training)
        return loss * self.loss_factor, ((inner_state, waiting), metrics)

    def facts(self, num_steps: Any) -> Facts:
        return self.inner.facts(num_steps * self.limits.batch_fraction)

    def normalize(self, loss: jax.Array) -> jax.Array:
        return self.inner.normalize(loss / self.loss_factor)

    def gradient(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array
    ) -> tuple[jax.Array, Tree, Tree]:
        limits, strengths, (inner_state, waiting) = self.limits, self.strengths, model_state
        loss_key, noise_key, mask_key = jax.random.split(key, 3)
        params = self._rescale(params, -1)
        loss, grad, inner_state = self.inner.gradient(params, inner_state, batch, loss_key)
        grad = self._rescale(grad, -1, self.loss_factor)
        flat, unravel = ravel_pytree(grad)
        if limits.gradient_noise:
            size = limits.gradient_noise * strengths.noise
            noise = unravel((size * jax.random.normal(noise_key, flat.shape)).astype(flat.dtype))
            grad = jax.tree.map(lambda g, n: g + n * jnp.sqrt(jnp.mean(g**2) + 1e-30), grad, noise)
        if limits.gradient_sparsity:
            share = limits.gradient_sparsity * strengths.sparsity
            keep = unravel((jax.random.uniform(mask_key, flat.shape) >= share).astype(flat.dtype))
            grad = jax.tree.map(jnp.multiply, grad, keep)
        if limits.gradient_delay:
            history = jax.tree.map(lambda g, old: jnp.concatenate([g[None], old]), grad, waiting)
            age = jnp.int32(jnp.round(limits.gradient_delay * strengths.delay))
            grad = jax.tree.map(lambda recent: recent[age], history)
            waiting = jax.tree.map(lambda recent: recent[:-1], history)
        return loss * self.loss_factor, grad, (inner_state, waiting)
