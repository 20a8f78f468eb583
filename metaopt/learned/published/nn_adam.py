"""Adam whose four hyperparameters an LSTM moves, for each tensor (google/learned_optimization)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.buckets import Bucketed, Buckets
from metaopt._util import trees
from metaopt._util.limits import NonNegative
from metaopt._util.trees import Tree
from metaopt.learned import features, networks
from metaopt.learned.architecture import Architecture, Inputs, Width

# These are logs of the rate, 1 - beta1, 1 - beta2 and epsilon. Theta holds a tenth of each.
_START = np.log(np.array([1e-4, 0.1, 0.001, 1e-8], np.float32))
_LOWEST = np.array([np.log(1e-8), -10, -10, np.log(1e-11)], np.float32)
_HIGHEST = np.array([np.log(1e3), 0, 0, np.log(1e4)], np.float32)


class NNAdamState(NamedTuple):
    """The state of `nn_adam` for a whole model."""

    moments: Bucketed
    """Adam's first and second moments of each tensor, stacked."""
    controls: jax.Array
    """A tenth of the logs of the four hyperparameters, with a row for each tensor."""
    lstm: Tree
    """The LSTM's state, with a row for each tensor."""


def _log(x: jax.Array) -> jax.Array:
    return 0.5 * features.clipped_log(x)


def _adam(param: jax.Array, grad: jax.Array, moments: jax.Array, controls: jax.Array) -> Any:
    """Returns the step, the new moments, and what the LSTM reads."""
    grad = jnp.clip(grad, -features.GRADIENT_LIMIT, features.GRADIENT_LIMIT)
    rate, one_minus_b1, one_minus_b2, eps = jnp.exp(jnp.clip(10 * controls, _LOWEST, _HIGHEST))
    m = (1 - one_minus_b1) * moments[0] + one_minus_b1 * grad
    v = (1 - one_minus_b2) * moments[1] + one_minus_b2 * grad * grad
    step = rate * (1 + eps) * m / (eps + jnp.sqrt(v + 1e-10))
    shown = 0.2 * jnp.clip(controls, -5, 5)
    statistics: list[Any] = [
        *(shown[1], shown[2], shown[3]),
        *(1.0 if param.ndim == rank else -1.0 for rank in (1, 0)),
        shown[0],
        *(_log(grad.mean()), jnp.sign(grad.mean()), _log(jnp.abs(grad).mean())),
        *(read(x.mean()) for x in (m, param, v) for read in (_log, jnp.sign)),
        *(_log(x.var()) for x in (grad, m, param, v)),
    ]
    return step, jnp.stack([m, v]), jnp.stack(statistics)


@dataclasses.dataclass(frozen=True)
class NNAdam(Architecture):
    """An LSTM for each tensor moves Adam's four hyperparameters."""

    lstm_size: Width = 32
    output_scale: NonNegative = 0.01

    def init(self, key: jax.Array) -> Tree:
        return {
            "first_controls": jnp.asarray(_START / 10),
            "lstm": networks.init_lstm(key, 19, self.lstm_size),
            "to_controls": trees.zeros(networks.init_linear(key, self.lstm_size, 4)),
        }

    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> NNAdamState:
        moments = buckets.map(lambda param: features.zeros(2, param), params)
        controls = jnp.tile(theta["first_controls"], (buckets.count, 1))
        return NNAdamState(moments, controls, networks.start_lstm(theta["lstm"], buckets.count))

    def step(self, theta: Tree, state: NNAdamState, inputs: Inputs) -> tuple[Bucketed, NNAdamState]:
        buckets, (moments, controls, lstm) = inputs.buckets, state
        steps, moments, statistics = buckets.map(
            _adam, inputs.params, inputs.grads, moments, buckets.split_rows(controls)
        )
        output, lstm = networks.step_lstm(theta["lstm"], buckets.join_rows(statistics), lstm)
        controls = controls + self.output_scale * networks.linear(theta["to_controls"], output)
        controls = jnp.clip(controls, _LOWEST[None] / 10, _HIGHEST[None] / 10)
        return steps, NNAdamState(moments, controls, lstm)
