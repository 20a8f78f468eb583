"""The per-parameter MLP of Metz et al. (2019)."""

import dataclasses
from typing import Any

import jax
import numpy as np

from metaopt._util.trees import Tree
from metaopt.learned import features
from metaopt.learned.architecture import (
    Architecture,
    Groups,
    Inputs,
    init_mlp,
    mlp_layers,
    with_constants,
)
from metaopt.learned.per_parameter import apply_mlp
from metaopt.learned.tensors import Stacks

_DECAYS = np.array([0.1, 0.5, 0.9, 0.99, 0.999, 0.9999], np.float32)


@dataclasses.dataclass(frozen=True)
class MLP(Architecture):
    """From the gradient, the weight, six momenta and the time to step_mult o1 exp(exp_mult o2)."""

    hidden_size: int = 32
    hidden_layers: int = 2
    step_mult: float = 0.001
    exp_mult: float = 0.001

    def init(self, key: jax.Array) -> Tree:
        return init_mlp(key, [19, *[self.hidden_size] * self.hidden_layers, 2])

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        return stacks.map(lambda param: features.zeros(len(_DECAYS), param), params)

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        layers = with_constants(mlp_layers(theta), features.time_features(inputs.iteration))

        def one(param: jax.Array, grad: jax.Array, momenta: jax.Array) -> Any:
            momenta = features.average(momenta, grad, _DECAYS)
            step, _ = apply_mlp(
                layers,
                (grad, param, momenta),
                lambda block: [block[0][None], block[1][None], block[2]],
                lambda outputs, _: features.base_step(outputs, self.step_mult, self.exp_mult),
            )
            return step, momenta

        return inputs.stacks.map(one, inputs.params, inputs.grads, state)
