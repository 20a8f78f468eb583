"""Celo2 (Moudgil et al., 2026): a per-parameter MLP whose output is orthogonalised."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metaopt._util.trees import Tree
from metaopt.learned import features
from metaopt.learned.architecture import Architecture, Groups, Inputs, Layers, init_mlp, mlp_layers
from metaopt.learned.features import AdafactorInputs, Decays, Moments
from metaopt.learned.newton_schulz import orthogonalize
from metaopt.learned.per_parameter import apply_mlp
from metaopt.learned.tensors import Stacks

_BETAS = (0.9, 0.95)


@dataclasses.dataclass(frozen=True)
class Celo2(Architecture):
    """Steps have RMS `learning_rate`. Vectors take Adam, at `vector_factor` times that rate."""

    hidden_size: int = 8
    hidden_layers: int = 2
    learning_rate: float = 1e-3
    vector_factor: float = 20.0
    weight_decay: float = 0.0
    orthogonalize: bool = True

    def init(self, key: jax.Array) -> Tree:
        return init_mlp(key, [30, *[self.hidden_size] * self.hidden_layers, 3])

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        return stacks.map(
            lambda p: Moments.start(p) if p.ndim > 1 else features.zeros(2, p), params
        )

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        def one(param: jax.Array, grad: jax.Array, moments: Any) -> Any:
            grad = jnp.clip(grad, -features.GRADIENT_LIMIT, features.GRADIENT_LIMIT)
            if param.ndim < 2:
                m, v = (
                    b * old + (1 - b) * x
                    for b, old, x in zip(_BETAS, moments, (grad, grad**2), strict=True)
                )
                adam = m * jax.lax.rsqrt(v + 1e-8)  # as published, without bias correction
                return self.learning_rate * self.vector_factor * adam, jnp.stack([m, v])
            moments = moments.updated(grad, Decays(second_moment=_BETAS[1]))
            direction = self._direction(mlp_layers(theta), AdafactorInputs.of(param, grad, moments))
            return self.learning_rate * (direction + self.weight_decay * param), moments

        return inputs.stacks.map(one, inputs.params, inputs.grads, state)

    def _direction(self, layers: Layers, entries: AdafactorInputs) -> jax.Array:
        """Each matrix in the last two axes is normalised and orthogonalised by itself."""
        if entries.param.ndim > 2:
            count = entries.param.shape[-3]
            spread = jax.tree.map(
                lambda x: jnp.broadcast_to(x, (*x.shape[:-3], count, *x.shape[-2:])), entries
            )
            return jax.vmap(lambda one: self._direction(layers, one), -3, -3)(spread)
        direction, _ = apply_mlp(
            layers,
            entries,
            lambda block: block.channels(extended=True, rms_eps=1e-8),
            lambda outputs, _: outputs[0],
            eps=1e-9,
        )
        if self.orthogonalize:
            direction = orthogonalize(direction, 5)
        return direction * jax.lax.rsqrt(1e-9 + jnp.mean(direction**2))
