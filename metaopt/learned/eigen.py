"""The architecture of the shipped optimizer: a learned rule in each matrix's own eigenbasis.

For a matrix, in the basis of `eigenbasis`, with l and r the relative eigenvalues of its two sides:

    x = (fast momentum + a gradient + b slow momentum) / sqrt(second moment) * l^p r^q
    d = (c orthogonalised x + (1 - c) x) * l^-s r^-t
    step = rate * (scale * d / RMS(d) + decay * weights)

`scale` is the RMS of the weights, with a floor for those that start at zero. `rate` starts as a
linear decay times 1 / sqrt(num_steps). A small network corrects it for each tensor and step, from
signals that do not depend on the gradient's size, and a linear map sets a, b, c, p, q, s, t and
`decay`. Theta's outputs start at zero, so meta-training starts from a working optimizer.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.control import occasionally
from metaopt.learned.eigenbasis import TINY, Side, Statistics
from metaopt.learned.newton_schulz import orthogonalize
from metaopt.learned.rule import Architecture, Groups, Inputs, apply_network, init_network
from metaopt.learned.tensors import Stacks
from metaopt.trees import Tree

_SIGNALS, _SHAPING_SIGNALS = 15, 5
_SIGNAL_DECAY = 0.9
_EARLY_REFRESHES = 4
_TYPICAL_HORIZON = 300


class _Constants(NamedTuple):
    """Starting values. Theta holds the log of a factor on each."""

    fast_forgetting: Any = 0.3
    slow_forgetting: Any = 0.02
    moment_forgetting: Any = 0.02
    covariance_forgetting: Any = 0.02
    damping: Any = 3e-3
    matrix_floor: Any = 1.0
    vector_floor: Any = 0.3
    warmup_steps: Any = 3.0
    decay_power: Any = 1.0


class _Shaping(NamedTuple):
    """a, b, c, p, q, s, t and `decay` of the formula."""

    gradient: Any
    slow: Any
    orthogonal: Any
    left_before: Any
    right_before: Any
    left_after: Any
    right_after: Any
    decay: Any


_SHAPING_START = _Shaping(0.1, 0.35, 0.9, 0.05, 0.05, 0.15, 0.15, 0.0)
_SHAPING_REACH = _Shaping(0.7, 1.0, 0.7, 0.4, 0.4, 0.3, 0.3, 0.3)


class _Tensor(NamedTuple):
    statistics: Statistics
    averages: jax.Array
    first_size: jax.Array
    largest_sensitivity: jax.Array


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Inputs by outputs. Rank 3 is cut where it is squarest, since heads may be on either side."""
    cuts = (1, 2) if len(shape) == 3 else (max(len(shape) - 1, 0),)
    return min(((math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in cuts), key=sum)


def _mean_square(x: jax.Array) -> jax.Array:
    return jnp.mean(x * x) + TINY


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(_mean_square(x))


@dataclasses.dataclass(frozen=True)
class Eigen(Architecture):
    """A side longer than `max_side` (an eighth of it, for a vector) is not rotated."""

    hidden_size: int = 6
    ns_steps: int = 3
    refresh_every: int = 10
    max_side: int = 1024
    step_size: float = 1.0
    weight_decay: float = 0.0

    needs_num_steps: ClassVar[bool] = True

    def _controller(self, signals: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = jnp.tanh(hk.Linear(self.hidden_size, name="hidden")(signals))
        rate = hk.Linear(1, w_init=jnp.zeros, name="rate")(jnp.concatenate([signals, hidden], 1))
        shaping = hk.Linear(len(_SHAPING_START), w_init=jnp.zeros, name="shaping")
        shift = np.float32(_SHAPING_REACH) * jnp.tanh(shaping(signals[:, :_SHAPING_SIGNALS]))
        return rate[:, 0], np.float32(_SHAPING_START) + shift

    def init(self, key: jax.Array) -> Tree:
        return {
            "constants": jnp.zeros(len(_Constants()), jnp.float32),
            "controller": init_network(self._controller, key, jnp.zeros((1, _SIGNALS))),
        }

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        def one(param: jax.Array) -> _Tensor:
            shape, dtype = _matrix_shape(param.shape), param.dtype
            longest = self.max_side if min(shape) > 1 else self.max_side // 8
            sides = (Side.start(length, 1 < length <= longest, dtype) for length in shape)
            statistics = Statistics(jnp.zeros((2, *shape), dtype), jnp.zeros(shape, dtype), *sides)
            return _Tensor(
                statistics, jnp.zeros(4, dtype), _mean_square(param), jnp.zeros((), dtype)
            )

        return stacks.map(one, params)

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        stacks, count, horizon = inputs.stacks, inputs.iteration + 1, inputs.num_steps
        values = np.float32(_Constants()) * jnp.exp(theta["constants"])
        constants = _Constants(*jnp.minimum(values[:4], 0.99), *values[4:])
        # Past the end of the run, the last step's rate holds.
        progress = jnp.minimum(inputs.iteration, horizon - 1) / horizon

        state, observed, signals = stacks.map(
            lambda *tensor: _observe(*tensor, constants, count), inputs.params, inputs.grads, state
        )
        time = [2 * progress - 1, jnp.tanh(jnp.log(horizon / _TYPICAL_HORIZON) / 2)]
        signals = jnp.concatenate(
            [jnp.tile(jnp.stack(time), (stacks.count, 1)), jnp.concatenate(signals)], 1
        )
        log_rates, shapings = apply_network(
            self._controller, theta["controller"], jnp.float32(signals)
        )
        schedule = (1 - progress) ** constants.decay_power * -jnp.expm1(
            -count / constants.warmup_steps
        )
        rates = 0.7 * self.step_size * schedule * jax.lax.rsqrt(horizon) * jnp.exp(log_rates)

        def act(
            param: jax.Array, tensor: _Tensor, seen: _Observed, rate: Any, row: Any
        ) -> jax.Array:
            shaping = _Shaping(*row)
            direction = self._direction(tensor.statistics, seen, shaping, constants, count)
            step = rate * seen.length * direction.reshape(param.shape)
            if len(direction) == 1:
                return step
            asked_decay = self.weight_decay * 2 * (1 - progress) / horizon
            return step + (rate * shaping.decay + asked_decay) * param

        controls = stacks.split_rows(rates), stacks.split_rows(shapings)
        steps = stacks.map(act, inputs.params, state, observed, *controls)

        def refresh(statistics: Groups) -> Groups:
            return stacks.map(Statistics.refreshed, statistics)

        is_due = (count <= _EARLY_REFRESHES) | (count % self.refresh_every == 0)
        refreshed = occasionally(is_due, refresh, [tensor.statistics for tensor in state])
        return steps, [t._replace(statistics=new) for t, new in zip(state, refreshed, strict=True)]

    def _direction(
        self,
        statistics: Statistics,
        seen: "_Observed",
        shaping: _Shaping,
        constants: _Constants,
        count: jax.Array,
    ) -> jax.Array:
        def powers(left: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.exp(left * seen.log_left)[:, None] * jnp.exp(right * seen.log_right)

        fast, slow = statistics.momenta
        mixed = fast / _filled(constants.fast_forgetting, count) + shaping.slow * slow
        mixed = (mixed + shaping.gradient * seen.gradient) * seen.whitening
        x = _unit(mixed * powers(shaping.left_before, shaping.right_before))
        if min(x.shape) > 1:
            x = x + shaping.orthogonal * (_unit(orthogonalize(x, self.ns_steps)) - x)
        return statistics.rotate_out(_unit(x * powers(-shaping.left_after, -shaping.right_after)))


class _Observed(NamedTuple):
    """What one step's gradient showed, in the eigenbasis."""

    gradient: jax.Array
    whitening: jax.Array
    log_left: jax.Array
    log_right: jax.Array
    length: jax.Array
    """The RMS of a step at rate 1."""


def _filled(forgetting: jax.Array, count: jax.Array) -> jax.Array:
    return -jnp.expm1(count * jnp.log1p(-forgetting))


def _observe(
    param: jax.Array, grad: jax.Array, tensor: _Tensor, constants: _Constants, count: jax.Array
) -> tuple[_Tensor, _Observed, jax.Array]:
    """Takes in a gradient, and gives the tensor's signals, each about -1 to 1."""
    old = tensor.statistics
    rows, columns = old.second_moment.shape
    g = old.rotate_in(grad.reshape(rows, columns))
    new = Statistics(
        old.momenta + jnp.stack(constants[:2])[:, None, None] * (g - old.momenta),
        old.second_moment + constants.moment_forgetting * (g * g - old.second_moment),
        old.left.observe(g, 1 - constants.covariance_forgetting),
        old.right.observe(g.T, 1 - constants.covariance_forgetting),
    )
    left, right = (side.spectrum(constants.damping) for side in (new.left, new.right))
    damping = 0.1 * constants.damping * new.second_moment.mean() * (left[:, None] + right)
    variance = (new.second_moment + damping) / _filled(constants.moment_forgetting, count)
    whitening = jax.lax.rsqrt(variance + TINY)

    products = jnp.concatenate([g * old.momenta, new.momenta[:1] ** 2]) * whitening**2
    fast_agreement, slow_agreement, signal = products.mean((1, 2))
    size, gradient_size, radial = (
        jnp.stack([param**2, grad**2, param * grad]).reshape(3, -1).mean(1)
    )
    radial = radial * jax.lax.rsqrt(size + TINY) * jax.lax.rsqrt(gradient_size + TINY)
    latest = jnp.stack([fast_agreement, slow_agreement, radial, radial**2])
    averages = _SIGNAL_DECAY * tensor.averages + (1 - _SIGNAL_DECAY) * latest

    is_vector = rows == 1
    floor = constants.vector_floor**2 if is_vector else constants.matrix_floor**2 / rows
    sensitivity = gradient_size * (size + floor) + TINY
    largest = jnp.maximum(tensor.largest_sensitivity, sensitivity)
    # The fast momentum of pure noise has this mean square.
    noise = constants.fast_forgetting / (2 - constants.fast_forgetting)
    signal = signal / noise / _filled(constants.fast_forgetting, count) ** 2 + 1e-4
    log_left, log_right = jnp.log(left), jnp.log(right)
    measured = [
        jnp.log(signal),
        10 * averages[0],
        50 * averages[1],
        2 * averages[2] * jax.lax.rsqrt(averages[3] + 1e-6),
        jnp.log((size + floor) / (tensor.first_size + floor)) / 3,
        jnp.log1p(size / floor) / 3 - 0.5,
        jnp.log(sensitivity / largest) / 6,
        log_left.mean() / 3 + 0.5,
        log_right.mean() / 3 + 0.5,
        15 / (count + 15),
    ]
    form = [float(is_vector), 0.0 if is_vector else math.tanh(math.log(rows / columns) / 2)]
    signals = jnp.concatenate(
        [np.float32(form), jnp.tanh(jnp.stack(measured)), np.float32([8 / (columns + 4) - 0.3])]
    )
    length = jnp.sqrt(size + floor) * jnp.minimum(signal, 2.0) ** 0.25 * (0.5 if is_vector else 1.0)
    observed = _Observed(g, whitening, log_left, log_right, length)
    return _Tensor(new, averages, tensor.first_size, largest), observed, signals
