"""The hierarchical optimizer of Metz et al. (2020): an LSTM per tensor, an MLP per parameter."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.buckets import Bucketed, Buckets
from metaopt._util.limits import NonNegative
from metaopt._util.trees import Tree
from metaopt.learned import features, networks
from metaopt.learned.architecture import Architecture, Depth, Inputs, Width
from metaopt.learned.entrywise import EntrywiseMLP
from metaopt.learned.features import clipped_log
from metaopt.learned.networks import linear

_DECAYS = np.array([0.5, 0.9, 0.99, 0.999, 0.9999], np.float32)
_LOSS_DECAY = 0.9
_CLIP_DECAY = 0.99
_CLIP_FACTOR = 10.0
_STATISTICS, _MLP_TO_LSTM, _LSTM_TO_LSTM, _LSTM_TO_MLP = 18, 16, 18, 17


class RNNMLPState(NamedTuple):
    """The state of `rnn_mlp` for a whole model."""

    momenta: Bucketed
    """Five moving averages of each tensor's gradient."""
    second_moments: Bucketed
    """Five moving averages of the gradient's square."""
    lstm: Tree
    """The LSTM's state, with a row for each tensor."""
    from_mlp: jax.Array
    """The message from each tensor's MLP to its LSTM."""
    from_lstm: jax.Array
    """The mean of the LSTMs' messages to each other."""
    loss_mean: jax.Array
    """A moving average of the loss."""
    loss_variance: jax.Array
    """A moving average of the loss's squared distance from its mean."""
    gradient_size: jax.Array
    """A moving average of the gradient's RMS, which sets its clipping."""


def _norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x) + 1e-30)


def _statistics(param: jax.Array, grad: jax.Array, m: jax.Array, v: jax.Array) -> Any:
    """Returns a tensor's inputs to the LSTM: those before the loss features, and those after."""
    lengths = [*param.shape, 1, 1, 1, 1][:4]
    first: list[Any] = [
        clipped_log(_norm(grad)),
        -1.0 if param.ndim else 1.0,
        *(clipped_log(m.mean()), jnp.sign(m.mean()), clipped_log(v.mean()), jnp.sign(v.mean())),
        *(clipped_log(param.mean()), jnp.sign(param.mean()), clipped_log(_norm(param))),
        *(math.log(length) - 1 for length in lengths),
    ]
    return jnp.stack(first), clipped_log(jnp.stack([m.var(), v.var(), param.var()]))


def _features(entries: tuple[jax.Array, ...]) -> list[jax.Array]:
    grad, param, m, v = entries
    u = jax.lax.rsqrt(v + 1e-6)
    return [grad, param, jnp.log(jnp.abs(param) + 1e-8), m, v, m * u, u]


@dataclasses.dataclass(frozen=True)
class RNNMLP(Architecture):
    """An LSTM for each tensor, which talks with an MLP on each parameter.

    The published optimizer can also be fed validation losses. This one never is.
    """

    hidden_size: Width = 32
    hidden_layers: Depth = 2
    lstm_size: Width = 64
    step_mult: NonNegative = 0.001
    exp_mult: NonNegative = 0.001

    needs_loss: ClassVar[bool] = True

    def init(self, key: jax.Array) -> Tree:
        keys = jax.random.split(key, 5)
        sizes = [37 + _LSTM_TO_MLP, *[self.hidden_size] * self.hidden_layers, 2 + _MLP_TO_LSTM]
        messages = 0.25 * jax.random.normal(keys[0], (_MLP_TO_LSTM + _LSTM_TO_LSTM,), jnp.float32)
        return {
            "first_from_mlp": messages[:_MLP_TO_LSTM],
            "first_from_lstm": messages[_MLP_TO_LSTM:],
            "mlp": networks.init_mlp(keys[1], sizes),
            "lstm": networks.init_lstm(keys[2], _STATISTICS + len(messages), self.lstm_size),
            "to_mlp": networks.init_linear(keys[3], self.lstm_size, _LSTM_TO_MLP),
            "to_lstm": networks.init_linear(keys[4], self.lstm_size, _LSTM_TO_LSTM),
        }

    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> RNNMLPState:
        m, v = (buckets.map(lambda p: features.zeros(len(_DECAYS), p), params) for _ in range(2))
        return RNNMLPState(
            m,
            v,
            networks.start_lstm(theta["lstm"], buckets.count),
            jnp.tile(theta["first_from_mlp"], (buckets.count, 1)),
            jnp.copy(theta["first_from_lstm"]),
            *(jnp.float32(value) for value in (0, 0, 1 - _CLIP_DECAY)),
        )

    def step(self, theta: Tree, state: RNNMLPState, inputs: Inputs) -> tuple[Bucketed, RNNMLPState]:
        buckets, count = inputs.buckets, inputs.iteration + 1
        limit = _CLIP_FACTOR * state.gradient_size / (1 - _CLIP_DECAY**count)
        grads = [jnp.clip(group, -limit, limit) for group in inputs.grads]
        squares = buckets.map(lambda g: jnp.mean(g * g), grads)
        size = jnp.sqrt(1e-8 + buckets.join_rows(squares).mean())

        mean = _LOSS_DECAY * state.loss_mean + (1 - _LOSS_DECAY) * inputs.loss
        variance = _LOSS_DECAY * state.loss_variance + (1 - _LOSS_DECAY) * (mean - inputs.loss) ** 2
        correction = 1 - _LOSS_DECAY**count
        # The second entry is the mean validation loss, which is zero when none was ever seen.
        centred = jnp.stack([inputs.loss, 0.0]) - mean / correction
        loss_features = jnp.clip(centred * jax.lax.rsqrt(variance / correction + 1e-8), -5, 5)

        m = buckets.map(
            lambda old, g: features.moving_averages(old, g, _DECAYS), state.momenta, grads
        )
        v = buckets.map(
            lambda old, g: features.moving_averages(old, g * g, _DECAYS),
            state.second_moments,
            grads,
        )
        first, last = map(buckets.join_rows, buckets.map(_statistics, inputs.params, grads, m, v))
        from_lstm, loss_features = (
            jnp.tile(x, (buckets.count, 1)) for x in (state.from_lstm, loss_features)
        )
        x = jnp.concatenate([from_lstm, state.from_mlp, first, loss_features, last], 1)
        output, lstm = networks.step_lstm(theta["lstm"], x, state.lstm)

        mlp = EntrywiseMLP(
            _features, lambda outputs, _: features.base_step(outputs, self.step_mult, self.exp_mult)
        )
        *body, (last_w, last_b) = networks.mlp_layers(theta["mlp"])
        time = jnp.sin(inputs.iteration / (features.TIMESCALES * np.pi))

        def one(param: jax.Array, grad: jax.Array, m: Any, v: Any, message: jax.Array) -> Any:
            sizes = math.log(buckets.count) - 1, jnp.log(_norm(param) + 1e-8), math.log(param.size)
            constants = jnp.concatenate([time, jnp.stack(sizes), message])
            layers = [*body, (last_w[:, :2], last_b[:2])]
            step, hidden = mlp.apply_layers(layers, (grad, param, m, v), constants)
            # The last layer is linear, so the message's mean needs only the hidden layer's.
            return step, hidden @ last_w[:, 2:] + last_b[2:]

        messages = buckets.split_rows(linear(theta["to_mlp"], output))
        steps, from_mlp = buckets.map(one, inputs.params, grads, m, v, messages)
        return steps, RNNMLPState(
            m,
            v,
            lstm,
            buckets.join_rows(from_mlp),
            linear(theta["to_lstm"], output).mean(0),
            mean,
            variance,
            _CLIP_DECAY * state.gradient_size + (1 - _CLIP_DECAY) * size,
        )
