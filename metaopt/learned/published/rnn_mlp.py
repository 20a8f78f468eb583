"""The hierarchical optimizer of Metz et al. (2020): an LSTM per tensor, an MLP per parameter."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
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
from metaopt.learned.entrywise_layers import Channels
from metaopt.learned.features import clipped_log
from metaopt.learned.per_parameter import apply_mlp
from metaopt.learned.published import recurrent
from metaopt.learned.published.recurrent import linear
from metaopt.learned.tensors import Stacks

_DECAYS = np.array([0.5, 0.9, 0.99, 0.999, 0.9999], np.float32)
_LOSS_DECAY = 0.9
_CLIP_DECAY = 0.99
_CLIP_FACTOR = 10.0
_STATISTICS, _MLP_TO_LSTM, _LSTM_TO_LSTM, _LSTM_TO_MLP = 18, 16, 18, 17


class _State(NamedTuple):
    momenta: Groups
    second_moments: Groups
    lstm: Tree
    from_mlp: jax.Array
    from_lstm: jax.Array
    loss_mean: jax.Array
    loss_variance: jax.Array
    gradient_size: jax.Array


def _norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(x * x) + 1e-30)


def _statistics(param: jax.Array, grad: jax.Array, m: jax.Array, v: jax.Array) -> Any:
    """Those that come before the loss features in the LSTM's input, and those that come after."""
    lengths = [*param.shape, 1, 1, 1, 1][:4]
    first: list[Any] = [
        clipped_log(_norm(grad)),
        -1.0 if param.ndim else 1.0,
        *(clipped_log(m.mean()), jnp.sign(m.mean()), clipped_log(v.mean()), jnp.sign(v.mean())),
        *(clipped_log(param.mean()), jnp.sign(param.mean()), clipped_log(_norm(param))),
        *(math.log(length) - 1 for length in lengths),
    ]
    return jnp.stack(first), clipped_log(jnp.stack([m.var(), v.var(), param.var()]))


def _channels(block: Any) -> Channels:
    grad, param, m, v = block
    u = jax.lax.rsqrt(v + 1e-6)
    return [grad[None], param[None], jnp.log(jnp.abs(param) + 1e-8)[None], m, v, m * u, u]


@dataclasses.dataclass(frozen=True)
class RNNMLP(Architecture):
    """The published optimizer can also be fed validation losses. This one never is."""

    hidden_size: int = 32
    hidden_layers: int = 2
    lstm_size: int = 64
    step_mult: float = 0.001
    exp_mult: float = 0.001

    needs_loss: ClassVar[bool] = True

    def init(self, key: jax.Array) -> Tree:
        keys = jax.random.split(key, 5)
        sizes = [37 + _LSTM_TO_MLP, *[self.hidden_size] * self.hidden_layers, 2 + _MLP_TO_LSTM]
        messages = 0.25 * jax.random.normal(keys[0], (_MLP_TO_LSTM + _LSTM_TO_LSTM,), jnp.float32)
        return {
            "first_from_mlp": messages[:_MLP_TO_LSTM],
            "first_from_lstm": messages[_MLP_TO_LSTM:],
            "mlp": init_mlp(keys[1], sizes),
            "lstm": recurrent.init_lstm(keys[2], _STATISTICS + len(messages), self.lstm_size),
            "to_mlp": recurrent.init_linear(keys[3], self.lstm_size, _LSTM_TO_MLP),
            "to_lstm": recurrent.init_linear(keys[4], self.lstm_size, _LSTM_TO_LSTM),
        }

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> _State:
        m, v = (stacks.map(lambda p: features.zeros(len(_DECAYS), p), params) for _ in range(2))
        return _State(
            m,
            v,
            recurrent.start_lstm(theta["lstm"], stacks.count),
            jnp.tile(theta["first_from_mlp"], (stacks.count, 1)),
            jnp.copy(theta["first_from_lstm"]),
            *(jnp.float32(value) for value in (0, 0, 1 - _CLIP_DECAY)),
        )

    def step(self, theta: Tree, state: _State, inputs: Inputs) -> tuple[Groups, _State]:
        stacks, count = inputs.stacks, inputs.iteration + 1
        limit = _CLIP_FACTOR * state.gradient_size / (1 - _CLIP_DECAY**count)
        grads = [jnp.clip(group, -limit, limit) for group in inputs.grads]
        squares = stacks.map(lambda g: jnp.mean(g * g), grads)
        size = jnp.sqrt(1e-8 + stacks.join_rows(squares).mean())

        mean = _LOSS_DECAY * state.loss_mean + (1 - _LOSS_DECAY) * inputs.loss
        variance = _LOSS_DECAY * state.loss_variance + (1 - _LOSS_DECAY) * (mean - inputs.loss) ** 2
        correction = 1 - _LOSS_DECAY**count
        # The second entry is the mean validation loss, which is zero when none was ever seen.
        centred = jnp.stack([inputs.loss, 0.0]) - mean / correction
        loss_features = jnp.clip(centred * jax.lax.rsqrt(variance / correction + 1e-8), -5, 5)

        m = stacks.map(lambda old, g: features.average(old, g, _DECAYS), state.momenta, grads)
        v = stacks.map(
            lambda old, g: features.average(old, g * g, _DECAYS), state.second_moments, grads
        )
        first, last = map(stacks.join_rows, stacks.map(_statistics, inputs.params, grads, m, v))
        from_lstm, loss_features = (
            jnp.tile(x, (stacks.count, 1)) for x in (state.from_lstm, loss_features)
        )
        x = jnp.concatenate([from_lstm, state.from_mlp, first, loss_features, last], 1)
        output, lstm = recurrent.step_lstm(theta["lstm"], x, state.lstm)

        *body, (last_w, last_b) = mlp_layers(theta["mlp"])
        time = jnp.sin(inputs.iteration / (features.TIMESCALES * np.pi))

        def one(param: jax.Array, grad: jax.Array, m: Any, v: Any, message: jax.Array) -> Any:
            sizes = math.log(stacks.count) - 1, jnp.log(_norm(param) + 1e-8), math.log(param.size)
            constants = jnp.concatenate([time, jnp.stack(sizes), message])
            step, hidden = apply_mlp(
                with_constants([*body, (last_w[:, :2], last_b[:2])], constants),
                (grad, param, m, v),
                _channels,
                lambda outputs, _: features.base_step(outputs, self.step_mult, self.exp_mult),
            )
            return step, hidden @ last_w[:, 2:] + last_b[2:]

        messages = stacks.split_rows(linear(theta["to_mlp"], output))
        steps, from_mlp = stacks.map(one, inputs.params, grads, m, v, messages)
        return steps, _State(
            m,
            v,
            lstm,
            stacks.join_rows(from_mlp),
            linear(theta["to_lstm"], output).mean(0),
            mean,
            variance,
            _CLIP_DECAY * state.gradient_size + (1 - _CLIP_DECAY) * size,
        )
