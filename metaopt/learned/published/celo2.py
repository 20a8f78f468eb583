"""Celo2 (Moudgil et al., 2026): a per-parameter MLP whose output is orthogonalised."""

import dataclasses
from collections.abc import Hashable
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp

from metaopt._rules.buckets import Leaf
from metaopt._rules.newton_schulz import orthogonalize
from metaopt._util.errors import MetaoptError, construct, lookup
from metaopt._util.limits import Flag, Fraction, NonNegative
from metaopt._util.trees import Tree
from metaopt.baselines import schedules
from metaopt.layout import Layout, View, is_declared, read
from metaopt.learned import features
from metaopt.learned.architecture import Depth, PerTensor, Tensor, Width, views
from metaopt.learned.entrywise import EntrywiseMLP
from metaopt.learned.features import AdafactorEntries, Decays, Moments

_B1, _B2, _EPS = 0.9, 0.95, 1e-8
_NEWTON_SCHULZ_STEPS = 5
_MLP = EntrywiseMLP(
    features=lambda entries: entries.features(extended=True, rms_eps=1e-8),
    head=lambda outputs, _: outputs[0],
    eps=1e-9,
)


@dataclasses.dataclass(frozen=True)
class Celo2(PerTensor):
    """An MLP on each matrix entry, whose output is orthogonalised; Adam on vectors.

    A matrix's step has the RMS `learning_rate`, and Adam runs at `vector_factor` times that rate.
    `learning_rate` may be any schedule, or `schedule` may name one, with its `warmup_fraction`.

    By default Adam has no bias correction or decay, as in the authors' meta-training. With `adamw`,
    vectors, embeddings and heads take AdamW, as in their large runs. Those runs are the SPEC
    `FILE:learning_rate=1e-3,schedule=warmup_cosine,adamw=true,vector_factor=1,weight_decay=0.1`.
    Adam gets the tensors of rank 0 and 1, where the published code chooses them by name.
    """

    hidden_size: Width = 8
    hidden_layers: Depth = 2
    learning_rate: Annotated[Any, schedules.check_rate] = 1e-3
    vector_factor: NonNegative = 20.0
    weight_decay: NonNegative = 0.0
    orthogonalize: Flag = True
    adamw: Flag = False
    schedule: str | None = None
    warmup_fraction: Fraction = 0.05

    recipe_defaults: ClassVar = {**PerTensor.recipe_defaults, "sigma": 0.03, "outer_rate": 0.03}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule is not None and callable(self.learning_rate):
            raise MetaoptError("learning_rate is a schedule already, so leave out schedule=.")
        self._rate()

    def _rate(self) -> Any:
        if self.schedule is None:
            return self.learning_rate
        options = {"learning_rate": self.learning_rate, "warmup_fraction": self.warmup_fraction}
        kind = lookup("schedule", self.schedule, schedules.REGISTRY)
        return construct(f"the schedule {self.schedule}", kind, options)

    @property
    def needs_num_steps(self) -> bool:  # type: ignore[override]
        return schedules.needs_num_steps(self._rate())

    def kind(self, view: View) -> Hashable:
        return self.adamw and view.role in ("embedding", "head")

    def _leaves(self, layout: Layout | None, params: Tree) -> list[Leaf]:
        if is_declared(layout) or self.adamw:
            return [Leaf(view, True, self.kind(view)) for view in read(layout, params)]
        return [Leaf(view, view.recognised, False) for view in views(layout, params)]

    def init(self, key: jax.Array) -> Tree:
        sizes = [*[self.hidden_size] * self.hidden_layers, 3]
        return _MLP.init(key, features.example_entries(), sizes)

    def start_tensor(self, theta: Tree, param: jax.Array, kind: Hashable) -> Moments | jax.Array:
        return features.zeros(2, param) if kind or param.ndim < 2 else Moments.start(param)

    def step_tensor(self, theta: Tree, state: Any, tensor: Tensor) -> tuple[jax.Array, Any]:
        rate = schedules.bind(self._rate(), tensor.num_steps)
        rate = rate(jnp.int32(tensor.iteration)) if callable(rate) else rate
        if not isinstance(state, Moments):
            direction, state = self._adam(state, tensor)
            return rate * self.vector_factor * direction, state
        grad = jnp.clip(tensor.grad, -features.GRADIENT_LIMIT, features.GRADIENT_LIMIT)
        moments = state.updated(grad, Decays(second_moment=_B2))
        direction = self._direction(theta, AdafactorEntries.of(tensor.param, grad, moments))
        return rate * (direction + self.weight_decay * tensor.param), moments

    def _adam(self, moments: jax.Array, tensor: Tensor) -> tuple[jax.Array, jax.Array]:
        g, count = tensor.grad, tensor.iteration + 1
        if not self.adamw:
            g = jnp.clip(g, -features.GRADIENT_LIMIT, features.GRADIENT_LIMIT)
        m, v = _B1 * moments[0] + (1 - _B1) * g, _B2 * moments[1] + (1 - _B2) * g**2
        if not self.adamw:
            return m * jax.lax.rsqrt(v + _EPS), jnp.stack([m, v])
        # The floor keeps meta-gradients finite where the gradient is zero.
        scale = jnp.sqrt(jnp.maximum(v / (1 - _B2**count), 1e-30)) + _EPS
        return m / (1 - _B1**count) / scale + self.weight_decay * tensor.param, jnp.stack([m, v])

    def _direction(self, theta: Tree, entries: AdafactorEntries) -> jax.Array:
        """Each matrix in the last two axes is normalised and orthogonalised by itself."""
        if entries.param.ndim > 2:
            count = entries.param.shape[-3]
            spread = jax.tree.map(
                lambda x: jnp.broadcast_to(x, (*x.shape[:-3], count, *x.shape[-2:])), entries
            )
            return jax.vmap(lambda one: self._direction(theta, one), -3, -3)(spread)
        direction = _MLP.apply(theta, entries)
        if self.orthogonalize:
            direction = orthogonalize(direction, _NEWTON_SCHULZ_STEPS)
        return direction * jax.lax.rsqrt(1e-9 + jnp.mean(direction**2))
