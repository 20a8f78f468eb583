"""VeLO (Metz et al., 2022) and Celo (Moudgil et al., 2025): an LSTM steers per-parameter MLPs."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu.entrywise import mean_squares
from metaopt._rules.buckets import Bucketed, Buckets
from metaopt._util import trees
from metaopt._util.limits import Flag, NonNegative
from metaopt._util.trees import Tree
from metaopt.learned import features, networks
from metaopt.learned.architecture import Architecture, Depth, Inputs, Width
from metaopt.learned.entrywise import EntrywiseMLP
from metaopt.learned.features import AdafactorEntries, Decays, Moments
from metaopt.learned.networks import init_linear, linear

_MILESTONES = np.array([0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0, 1.1], np.float32)
_LOSS_AVERAGES = 10


class _LossHistory(NamedTuple):
    """Averages of the loss over timescales from 10 steps to the whole run, and their minima."""

    averages: jax.Array
    """The moving averages, without bias correction, from the fastest to the slowest."""
    minima: jax.Array
    """The lowest value that each corrected average has had."""

    def updated(self, inputs: Inputs) -> tuple["_LossHistory", jax.Array]:
        """Returns the new history, and each average's place between its minimum and the next."""
        spread = np.linspace(0, 1, _LOSS_AVERAGES, dtype=np.float32)
        decays = jnp.exp(-1 / (10 * (inputs.num_steps / 10) ** spread))
        correction = jnp.maximum(1 - decays ** (inputs.iteration + 1), 1e-12)
        highest = jnp.where(inputs.iteration == 0, inputs.loss, jnp.max(self.averages / correction))
        averages = features.moving_averages(
            self.averages, jnp.minimum(2 * abs(highest), inputs.loss), decays
        )
        means = averages / correction
        minima = jnp.minimum(self.minima, means)
        place = (means - minima)[:-1] / jnp.maximum(1e-8, means[1:] - minima[:-1])
        shown = jnp.where(inputs.iteration < 2, 0.0, jnp.clip(place - 1, -1, 1))
        return _LossHistory(averages, minima), shown


class SteeredState(NamedTuple):
    """The state of `velo` or `celo` for a whole model."""

    moments: Bucketed
    """The `Moments` of each tensor."""
    summaries: Bucketed
    """A summary of each tensor's moments, for the LSTM's next input."""
    losses: _LossHistory
    """The history of the loss."""
    lstm: Tree
    """The LSTM's state, with a row for each tensor."""


@dataclasses.dataclass(frozen=True)
class _Steered(Architecture):
    """An LSTM for each tensor mixes the weights of several MLPs, and scales their step."""

    hidden_size: Width = 4
    hidden_layers: Depth = 2
    step_mult: NonNegative = 0.001
    exp_mult: NonNegative = 0.001
    lstm_size: Width = 512
    mlps: Width = 256

    needs_loss: ClassVar[bool] = True
    needs_num_steps: ClassVar[bool] = True
    _tensor_inputs: ClassVar[int] = 0

    @abc.abstractmethod
    def _steering(self, mix: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turns the LSTM's two heads into each MLP's share of the mix and the step's factor."""

    def _summary(self, moments: Moments) -> jax.Array:
        """Summarises the moments for the next step, where reading them would make XLA copy them."""
        return jnp.zeros(0, jnp.float32)

    def _statistics(self, param: jax.Array, summary: jax.Array) -> jax.Array:
        """Returns the LSTM's inputs that are one tensor's own."""
        return summary

    def init(self, key: jax.Array) -> Tree:
        keys, inputs = jax.random.split(key, 6), 18 + self._tensor_inputs
        sizes = [30, *[self.hidden_size] * self.hidden_layers, 3]
        return {
            "mlps": jax.vmap(lambda k: networks.init_mlp(k, sizes))(
                jax.random.split(keys[0], self.mlps)
            ),
            "controller": {
                "pooled": init_linear(keys[1], inputs, self.lstm_size),
                "own": init_linear(keys[2], inputs, self.lstm_size),
                "lstm": networks.init_lstm(keys[3], self.lstm_size, self.lstm_size),
                "mix": init_linear(keys[4], self.lstm_size, self.mlps),
                "size": init_linear(keys[5], self.lstm_size, 1),
            },
        }

    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> SteeredState:
        history = _LossHistory(*(jnp.full(_LOSS_AVERAGES, x, jnp.float32) for x in (0, 1e12)))
        lstm = networks.start_lstm(theta["controller"]["lstm"], buckets.count)
        moments = buckets.map(Moments.start, params)
        summaries = trees.zeros(jax.eval_shape(lambda: buckets.map(self._summary, moments)))
        return SteeredState(moments, summaries, history, lstm)

    def step(
        self, theta: Tree, state: SteeredState, inputs: Inputs
    ) -> tuple[Bucketed, SteeredState]:
        buckets, controller = inputs.buckets, theta["controller"]
        moments, summaries, history, lstm = state
        history, loss_features = history.updated(inputs)
        progress = jnp.tanh(10 * (inputs.iteration / inputs.num_steps - _MILESTONES))
        common = jnp.tile(jnp.concatenate([progress, loss_features]), (buckets.count, 1))
        own = buckets.join_rows(buckets.map(self._statistics, inputs.params, summaries))
        x = jnp.concatenate([common, own], 1)
        pooled = jax.nn.relu(linear(controller["pooled"], x)).max(0, keepdims=True)
        x = linear(controller["own"], x) + pooled
        output, lstm = networks.step_lstm(controller["lstm"], x, lstm)
        mixes, sizes = self._steering(
            *(linear(controller[head], output) for head in ("mix", "size"))
        )

        def one(param: jax.Array, grad: jax.Array, moments: Moments, mix: Any, size: Any) -> Any:
            grad = jnp.clip(grad, -features.GRADIENT_LIMIT, features.GRADIENT_LIMIT)
            moments = moments.updated(grad, Decays())
            mixed = jax.tree.map(lambda x: jnp.tensordot(mix, x, 1) / self.mlps, theta["mlps"])
            factor = self.step_mult * size[0] * jnp.sqrt(jnp.mean(param * param) + 1e-9)
            mlp = EntrywiseMLP(
                features=lambda entries: entries.features(extended=True, vector_eps=1e-24),
                head=lambda outputs, _: features.base_step(outputs, factor, self.exp_mult),
            )
            step = mlp.apply(mixed, AdafactorEntries.of(param, grad, moments))
            return step, moments, self._summary(moments)

        steering = buckets.split_rows(mixes), buckets.split_rows(sizes)
        steps, moments, summaries = buckets.map(
            one, inputs.params, inputs.grads, moments, *steering
        )
        return steps, SteeredState(moments, summaries, history, lstm)


@dataclasses.dataclass(frozen=True)
class VeLO(_Steered):
    """An LSTM for each tensor mixes 256 small MLPs, and scales their step.

    The released VeLO has `mixing_factor` 100. The small variants of Celo's authors have 1.
    """

    mixing_factor: NonNegative = 100.0

    _tensor_inputs: ClassVar[int] = 12

    def _steering(self, mix: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.mixing_factor * mix, size

    def _summary(self, moments: Moments) -> jax.Array:
        """Returns the second moment's mean, and then six spreads."""
        centres, mean = (x.reshape(len(x), -1).mean(1) for x in moments[:2])

        def deviations(block: tuple[jax.Array, ...]) -> list[jax.Array]:
            second_moment, momenta = block
            centre = centres.reshape(-1, *[1] * second_moment.ndim)
            # As published, the second moment's spread is taken around the momenta's means.
            return [momenta - centre, second_moment[None] - centre]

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
    """One MLP, and an LSTM as its scheduler.

    Its first phase of training has no `scheduler`.
    """

    lstm_size: Width = 64
    mlps: Width = 1
    scheduler: Flag = True

    def _steering(self, mix: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.softmax(mix), 0.1 * jnp.exp(size) if self.scheduler else jnp.ones_like(size)
