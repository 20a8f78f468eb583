"""The per-parameter MLP of Metz et al. (2019)."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.limits import NonNegative
from metaopt._util.trees import Tree
from metaopt.learned import features
from metaopt.learned.architecture import Depth, PerTensor, Tensor, Width
from metaopt.learned.entrywise import EntrywiseMLP

_DECAYS = np.array([0.1, 0.5, 0.9, 0.99, 0.999, 0.9999], np.float32)


@dataclasses.dataclass(frozen=True)
class MLP(PerTensor):
    """An MLP on each parameter's gradient, value and six momenta, and on the time."""

    hidden_size: Width = 32
    hidden_layers: Depth = 2
    step_mult: NonNegative = 0.001
    exp_mult: NonNegative = 0.001

    @property
    def _mlp(self) -> EntrywiseMLP:
        return EntrywiseMLP(
            features=list,
            head=lambda outputs, _: features.base_step(outputs, self.step_mult, self.exp_mult),
        )

    def init(self, key: jax.Array) -> Tree:
        sizes = [*[self.hidden_size] * self.hidden_layers, 2]
        zero = jnp.float32(0)
        example = zero, zero, self.start_tensor(None, zero, None)
        return self._mlp.init(key, example, sizes, features.time_features(0))

    def start_tensor(self, theta: Tree, param: jax.Array, kind: Hashable) -> jax.Array:
        return features.zeros(len(_DECAYS), param)

    def step_tensor(
        self, theta: Tree, state: jax.Array, tensor: Tensor
    ) -> tuple[jax.Array, jax.Array]:
        momenta = features.moving_averages(state, tensor.grad, _DECAYS)
        time = features.time_features(tensor.iteration)
        return self._mlp.apply(theta, (tensor.grad, tensor.param, momenta), time), momenta
