"""The architecture of the shipped optimizer: a learned rule in each matrix's own eigenbasis.

For a matrix, in the basis of `eigenbasis`, with l and r the relative eigenvalues of its two sides:

    x = (fast momentum + a gradient + b slow momentum) / sqrt(second moment) * l^p r^q
    d = (c orthogonalised x + (1 - c) x) * l^-s r^-t
    step = rate * (scale * d / RMS(d) + decay * weights)

`scale` is the RMS of the weights, with a floor for those that start at zero. `rate` starts as a
linear decay times 1 / sqrt(num_steps). A small network corrects it for each tensor and step, from
signals that do not depend on the gradient's size, and a linear map sets a, b, c, p, q, s, t and
`decay`. Vectors stop at x. Theta's outputs start at zero, so meta-training starts from a working
optimizer.
"""

import dataclasses
import functools
import math
from typing import Any, ClassVar, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.control import occasionally
from metaopt.learned.eigenbasis import Side, Statistics
from metaopt.learned.newton_schulz import orthogonalize
from metaopt.learned.rule import Architecture, Groups, Inputs, apply_network, init_network
from metaopt.learned.tensors import Stacks, is_vector, sum_each
from metaopt.trees import Tree

_SIGNALS, _SHAPING_SIGNALS = 15, 5
_SIGNAL_DECAY = 0.9
_EARLY_REFRESHES = 4
_TYPICAL_HORIZON = 300
_TINY = 1e-18  # its inverse square, which meta-gradients reach, still fits a float32


class _Constants(NamedTuple):
    """Starting values. Theta holds the log of a factor on each."""

    fast_forgetting: Any = 0.3
    slow_forgetting: Any = 0.02
    moment_forgetting: Any = 0.02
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


class _Sums(NamedTuple):
    """Over a tensor's entries. The first three are whitened, and the last two are of log l, r."""

    gradient_by_fast: Any
    gradient_by_slow: Any
    fast_squared: Any
    weight_squared: Any
    gradient_squared: Any
    weight_by_gradient: Any
    log_left: Any
    log_right: Any


class _History(NamedTuple):
    """What the signals remember, with an entry for each tensor on the last axis."""

    averages: jax.Array
    first_size: jax.Array
    largest_sensitivity: jax.Array


class _Observed(NamedTuple):
    """What one step's gradient showed, in the eigenbasis."""

    gradient: jax.Array
    whitening: jax.Array
    log_left: jax.Array
    log_right: jax.Array


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Inputs by outputs. Rank 3 is cut where it is squarest, since heads may be on either side."""
    if is_vector(shape):
        return 1, math.prod(shape)
    cuts = (1, 2) if len(shape) == 3 and shape[0] > 1 else (len(shape) - 1,)
    return min(((math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in cuts), key=sum)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x) + _TINY)


def _filled(forgetting: jax.Array, count: jax.Array) -> jax.Array:
    """The bias of a moving average that began at zero."""
    return -jnp.expm1(count * jnp.log1p(-forgetting))


@dataclasses.dataclass(frozen=True)
class Eigen(Architecture):
    """A side longer than `max_side` is not rotated. See `pretrained` for the last two options."""

    hidden_size: int = 6
    ns_steps: int = 3
    refresh_every: int = 10
    max_side: int = 1024
    step_size: float = 1.0
    weight_decay: float = 0.0

    needs_num_steps: ClassVar[bool] = True
    pools_vectors: ClassVar[bool] = True

    def _controller(self, signals: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden = jnp.tanh(hk.Linear(self.hidden_size, name="hidden")(signals))
        rate = hk.Linear(1, w_init=jnp.zeros, name="rate")(jnp.concatenate([signals, hidden], 1))
        shaping = hk.Linear(len(_SHAPING_START), w_init=jnp.zeros, name="shaping")
        shift = np.array(_SHAPING_REACH, np.float32) * jnp.tanh(
            shaping(signals[:, :_SHAPING_SIGNALS])
        )
        return rate[:, 0], jnp.array(_SHAPING_START, jnp.float32) + shift

    def init(self, key: jax.Array) -> Tree:
        return {
            "constants": jnp.zeros(len(_Constants()), jnp.float32),
            "controller": init_network(self._controller, key, jnp.zeros((1, _SIGNALS))),
        }

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        def one(param: jax.Array) -> Statistics:
            shape, dtype = _matrix_shape(param.shape), param.dtype
            longest = 0 if is_vector(shape) else self.max_side
            sides = (Side.start(length, 1 < length <= longest, dtype) for length in shape)
            return Statistics(jnp.zeros((2, *shape), dtype), jnp.zeros(shape, dtype), *sides)

        shapes = (4, stacks.count), stacks.count, stacks.count
        return stacks.map(one, params), _History(*(jnp.zeros(s, jnp.float32) for s in shapes))

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        stacks, count, horizon = inputs.stacks, inputs.iteration + 1, inputs.num_steps
        highest = np.array([0.99] * 3 + [np.inf] * 5, np.float32)
        constants = _Constants(
            *jnp.minimum(np.array(_Constants(), np.float32) * jnp.exp(theta["constants"]), highest)
        )
        # Past the end of the run, the last step's rate holds.
        progress = jnp.minimum(inputs.iteration, horizon - 1) / horizon
        filled = _Constants(*_filled(jnp.stack(constants[:3]), count))

        statistics, observed, sums = stacks.map(
            functools.partial(_observe, constants=constants, filled=filled),
            inputs.params,
            inputs.grads,
            state[0],
        )
        rows, columns = np.concatenate(stacks.describe(lambda _, shape: _matrix_shape(shape))).T
        means = _Sums(*jnp.float32(jnp.concatenate(sums)).T / (rows * columns))
        history, signals, lengths = _read_signals(
            means, state[1], rows, columns, constants, filled, count
        )
        time = [2 * progress - 1, jnp.tanh(jnp.log(horizon / _TYPICAL_HORIZON) / 2)]
        table = jnp.stack(jnp.broadcast_arrays(*time, *signals), 1)
        log_rates, shapings = apply_network(self._controller, theta["controller"], table)
        schedule = (1 - progress) ** constants.decay_power * -jnp.expm1(
            -count / constants.warmup_steps
        )
        rates = 0.7 * self.step_size * schedule * jax.lax.rsqrt(horizon) * jnp.exp(log_rates)
        asked_decay = self.weight_decay * 2 * (1 - progress) / horizon
        decays = jnp.where(rows > 1, rates * _Shaping(*shapings.T).decay + asked_decay, 0)
        # A direction has length 1, which a vector's padding does not change.
        lengths = rates * lengths * np.sqrt(rows * columns)
        controls = jnp.concatenate([lengths[:, None], decays[:, None], shapings], 1)

        def act(
            param: jax.Array, statistics: Statistics, seen: _Observed, row: jax.Array
        ) -> jax.Array:
            length, decay, *shaping = row
            direction = self._direction(statistics, seen, _Shaping(*shaping), filled)
            return length * direction.reshape(param.shape) + decay * param

        steps = stacks.map(act, inputs.params, statistics, observed, stacks.split_rows(controls))
        is_due = (count <= _EARLY_REFRESHES) | (count % self.refresh_every == 0)
        statistics = occasionally(
            is_due, lambda old: stacks.map(Statistics.refreshed, old), statistics
        )
        return steps, (statistics, history)

    def _direction(
        self, statistics: Statistics, seen: _Observed, shaping: _Shaping, filled: _Constants
    ) -> jax.Array:
        def powers(left: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.exp(left * seen.log_left) * jnp.exp(right * seen.log_right)

        fast, slow = statistics.momenta
        x = fast / filled.fast_forgetting + shaping.slow * slow + shaping.gradient * seen.gradient
        x = x * seen.whitening
        if len(x) > 1:
            x = _unit(x * powers(shaping.left_before, shaping.right_before))
            if x.shape[1] > 1:
                x = x + shaping.orthogonal * (_unit(orthogonalize(x, self.ns_steps)) - x)
            x = x * powers(-shaping.left_after, -shaping.right_after)
        return statistics.rotate_out(_unit(x))


def _observe(
    param: jax.Array, grad: jax.Array, old: Statistics, constants: _Constants, filled: _Constants
) -> tuple[Statistics, _Observed, jax.Array]:
    """Takes in one tensor's gradient. The last result is its `_Sums`."""
    param, grad = (x.reshape(old.second_moment.shape) for x in (param, grad))
    g, forgetting = old.rotate_in(grad), constants.moment_forgetting
    new = Statistics(
        old.momenta + jnp.stack(constants[:2])[:, None, None] * (g - old.momenta),
        old.second_moment + forgetting * (g * g - old.second_moment),
        old.left.observe(g, forgetting),
        old.right.observe(g.T, forgetting),
    )
    variance, log_left = new.second_moment, jnp.zeros((1, 1), g.dtype)
    log_right = log_left
    if len(g) > 1:
        left, right = (variance.mean(axis, keepdims=True) for axis in (1, 0))
        log_left, log_right = (
            jnp.log(side / (left.mean() + _TINY) + constants.damping) for side in (left, right)
        )
        variance = variance + 0.1 * constants.damping * (left + right)
    whitening = jax.lax.rsqrt(variance / filled.moment_forgetting + _TINY)
    white, (fast, slow) = g * whitening, old.momenta * whitening
    terms = _Sums(
        *(white * fast, white * slow, (new.momenta[0] * whitening) ** 2),
        *(param * param, grad * grad, param * grad),
        *(jnp.broadcast_to(side, g.shape) for side in (log_left, log_right)),
    )
    return new, _Observed(g, whitening, log_left, log_right), sum_each(terms)


def _read_signals(
    means: _Sums,
    history: _History,
    rows: np.ndarray,
    columns: np.ndarray,
    constants: _Constants,
    filled: _Constants,
    count: jax.Array,
) -> tuple[_History, list[Any], jax.Array]:
    """For all tensors at once: signals of about -1 to 1, and the RMS of a step at rate 1."""
    radial = means.weight_by_gradient * jax.lax.rsqrt(means.weight_squared + _TINY)
    radial = radial * jax.lax.rsqrt(means.gradient_squared + _TINY)
    latest = jnp.stack([means.gradient_by_fast, means.gradient_by_slow, radial, radial**2])
    averages = _SIGNAL_DECAY * history.averages + (1 - _SIGNAL_DECAY) * latest
    floor = jnp.where(rows > 1, constants.matrix_floor**2 / rows, constants.vector_floor**2)
    size = means.weight_squared + floor
    first_size = jnp.where(count == 1, size, history.first_size)
    sensitivity = means.gradient_squared * size + _TINY
    largest = jnp.maximum(history.largest_sensitivity, sensitivity)
    # The fast momentum of pure noise has this mean square.
    noise = constants.fast_forgetting / (2 - constants.fast_forgetting)
    coherence = means.fast_squared / noise / filled.fast_forgetting**2 + 1e-4
    measured = [
        jnp.log(coherence),
        10 * averages[0],
        50 * averages[1],
        2 * averages[2] * jax.lax.rsqrt(averages[3] + 1e-6),
        jnp.log(size / first_size) / 3,
        jnp.log(size / floor) / 3 - 0.5,
        jnp.log(sensitivity / largest) / 6,
        jnp.where(rows > 1, means.log_left / 3 + 0.5, 0),
        jnp.where(rows > 1, means.log_right / 3 + 0.5, 0),
    ]
    signals = [
        np.float32(rows == 1),
        np.tanh(np.log(rows / columns) / 2) * (rows > 1),
        *map(jnp.tanh, measured),
        15 / (count + 15),
        8 / (columns + 7) - 0.2,
    ]
    lengths = (
        jnp.sqrt(size)
        * jnp.minimum(coherence, 2.0) ** 0.25
        * np.float32(np.where(rows > 1, 1, 0.5))
    )
    return _History(averages, first_size, largest), signals, lengths
