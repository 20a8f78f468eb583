"""VeLO (Metz et al., 2022) and Celo (Moudgil et al., 2025): an LSTM steers per-parameter MLPs."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.learned import features
from metaopt.learned.architecture import Architecture, Groups, Inputs, init_mlp, mlp_layers
from metaopt.learned.features import AdafactorInputs, Decays, Moments
from metaopt.learned.per_parameter import apply_mlp, mean_squares
from metaopt.learned.published import recurrent
from metaopt.learned.published.recurrent import init_linear, linear
from metaopt.learned.tensors import Stacks

_MILESTONES = np.array([0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0, 1.1], np.float32)
_LOSS_AVERAGES = 10


class _LossHistory(NamedTuple):
    """Averages of the loss over timescales from 10 steps to the whole run, and their minima."""

    averages: jax.Array
    minima: jax.Array

    def updated(self, inputs: Inputs) -> tuple["_LossHistory", jax.Array]:
        """Also gives each average's place between its own minimum and the next slower average."""
        spread = np.linspace(0, 1, _LOSS_AVERAGES, dtype=np.float32)
        decays = jnp.exp(-1 / (10 * (inputs.num_steps / 10) ** spread))
        correction = jnp.maximum(1 - decays ** (inputs.iteration + 1), 1e-12)
        highest = jnp.where(inputs.iteration == 0, inputs.loss, jnp.max(self.averages / correction))
        averages = features.average(
            self.averages, jnp.minimum(2 * abs(highest), inputs.loss), decays
        )
        means = averages / correction
        minima = jnp.minimum(self.minima, means)
        place = (means - minima)[:-1] / jnp.maximum(1e-8, means[1:] - minima[:-1])
        shown = jnp.where(inputs.iteration < 2, 0.0, jnp.clip(place - 1, -1, 1))
        return _LossHistory(averages, minima), shown


@dataclasses.dataclass(frozen=True)
class _Steered(Architecture):
    hidden_size: int = 4
    hidden_layers: int = 2
    step_mult: float = 0.001
    exp_mult: float = 0.001
    lstm_size: int = 512
    mlps: int = 256

    needs_loss: ClassVar[bool] = True
    needs_num_steps: ClassVar[bool] = True
    _tensor_inputs: ClassVar[int] = 0

    @abc.abstractmethod
    def _steering(self, mix: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From the LSTM's two heads to the MLPs' weights in the mean, and the step's factor."""

    def _summary(self, moments: Moments) -> jax.Array:
        """Kept for the next step. Reading the moments then would make XLA copy them."""
        return jnp.zeros(0, jnp.float32)

    def _statistics(self, param: jax.Array, summary: jax.Array) -> jax.Array:
        """The LSTM's inputs that are one tensor's own."""
        return summary

    def init(self, key: jax.Array) -> Tree:
        keys, inputs = jax.random.split(key, 6), 18 + self._tensor_inputs
        sizes = [30, *[self.hidden_size] * self.hidden_layers, 3]
        return {
            "mlps": jax.vmap(lambda k: init_mlp(k, sizes))(jax.random.split(keys[0], self.mlps)),
            "controller": {
                "pooled": init_linear(keys[1], inputs, self.lstm_size),
                "own": init_linear(keys[2], inputs, self.lstm_size),
                "lstm": recurrent.init_lstm(keys[3], self.lstm_size, self.lstm_size),
                "mix": init_linear(keys[4], self.lstm_size, self.mlps),
                "size": init_linear(keys[5], self.lstm_size, 1),
            },
        }

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        history = _LossHistory(*(jnp.full(_LOSS_AVERAGES, x, jnp.float32) for x in (0, 1e12)))
        lstm = recurrent.start_lstm(theta["controller"]["lstm"], stacks.count)
        moments = stacks.map(Moments.start, params)
        summaries = trees.zeros(jax.eval_shape(lambda: stacks.map(self._summary, moments)))
        return moments, summaries, history, lstm

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        stacks, controller = inputs.stacks, theta["controller"]
        moments, summaries, history, lstm = state
        history, loss_features = history.updated(inputs)
        progress = jnp.tanh(10 * (inputs.iteration / inputs.num_steps - _MILESTONES))
        common = jnp.tile(jnp.concatenate([progress, loss_features]), (stacks.count, 1))
        own = stacks.join_rows(stacks.map(self._statistics, inputs.params, summaries))
        x = jnp.concatenate([common, own], 1)
        x = linear(controller["own"], x) + jax.nn.relu(linear(controller["pooled"], x)).max(0)
        output, lstm = recurrent.step_lstm(controller["lstm"], x, lstm)
        mixes, sizes = self._steering(
            *(linear(controller[head], output) for head in ("mix", "size"))
        )

        def one(param: jax.Array, grad: jax.Array, moments: Moments, mix: Any, size: Any) -> Any:
            grad = jnp.clip(grad, -features.GRADIENT_LIMIT, features.GRADIENT_LIMIT)
            moments = moments.updated(grad, Decays())
            mixed = jax.tree.map(lambda x: jnp.tensordot(mix, x, 1) / self.mlps, theta["mlps"])
            factor = self.step_mult * size[0] * jnp.sqrt(jnp.mean(param * param) + 1e-9)
            step, _ = apply_mlp(
                mlp_layers(mixed),
                AdafactorInputs.of(param, grad, moments),
                lambda block: block.channels(extended=True, vector_eps=1e-24),
                lambda outputs, _: features.base_step(outputs, factor, self.exp_mult),
            )
            return step, moments, self._summary(moments)

        steering = stacks.split_rows(mixes), stacks.split_rows(sizes)
        steps, *tensors = stacks.map(one, inputs.params, inputs.grads, moments, *steering)
        return steps, (*tensors, history, lstm)


@dataclasses.dataclass(frozen=True)
class VeLO(_Steered):
    """The released VeLO has `mixing_factor` 100. The small variants of Celo's authors have 1."""

    mixing_factor: float = 100.0

    _tensor_inputs: ClassVar[int] = 12

    def _steering(self, mix: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.mixing_factor * mix, size

    def _summary(self, moments: Moments) -> jax.Array:
        """The second moment's mean, then six spreads."""
        centres, mean = (x.reshape(len(x), -1).mean(1) for x in moments[:2])

        def deviations(block: tuple[jax.Array, ...]) -> list[jax.Array]:
            second_moment, momenta = block
            centre = centres.reshape(-1, *[1] * second_moment.ndim)
            # As published, the second moment's spread is taken around the momenta's means.
            return [momenta - centre, second_moment - centre]

        spreads = mean_squares((moments.second_moment[0], moments.momenta), deviations)
        return jnp.concatenate([mean, spreads])

    def _statistics(self, param: jax.Array, summary: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.maximum(1e-9, jnp.mean(param * param)))
        scaled = jnp.concatenate([scale * summary[:1], scale**2 * summary[1:]])
        logs = 0.5 * features.clipped_log(10 * scaled)
        rank = np.float32(np.arange(5) == sum(length > 1 for length in param.shape))
        return jnp.concatenate([logs[:1], rank, logs[1:]])


@dataclasses.dataclass(frozen=True)
class Celo(_Steered):
    """One MLP, and an LSTM as its scheduler. Its first phase of training has no `scheduler`."""

    lstm_size: int = 64
    mlps: int = 1
    scheduler: bool = True

    def _steering(self, mix: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.softmax(mix), 0.1 * jnp.exp(size) if self.scheduler else jnp.ones_like(size)
