"""The learned part of `eigen`: from a few numbers about each tensor to the settings of its step.

Everything here works on all tensors at once, with an entry for each on the last axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.trees import Tree

TINY = 1e-18  # its inverse square, which meta-gradients reach, still fits a float32

_BASIC_SIGNALS, _SIGNALS = 6, 23
_SIGNAL_FORGETTING = 0.1
_RADIAL_POWER_FORGETTING = 0.03
_PEAK_DECAY = 0.99
_TYPICAL_HORIZON = 300


class Sizes(NamedTuple):
    """Sums over a tensor's entries, before its step."""

    weight_squared: Any
    gradient_squared: Any
    weight_by_gradient: Any


class Feedback(NamedTuple):
    """Sums over a tensor's entries, from its last step. The first four are whitened."""

    gradient_squared: Any
    gradient_by_fast: Any
    gradient_by_slow: Any
    fast_squared: Any
    log_left: Any
    log_right: Any


class Shaping(NamedTuple):
    """The settings of one tensor's direction. The first five are learned in logs."""

    fast_forgetting: Any
    slow_forgetting: Any
    value_forgetting: Any
    covariance_forgetting: Any
    damping: Any
    gradient_share: Any
    slow_share: Any
    left_before: Any
    right_before: Any
    left_after: Any
    right_after: Any


_LOGS = 5
_SHAPING_START = np.array(
    Shaping(0.3, 0.03, 0.05, 0.025, 3e-3, 0.1, 0.4, 0.45, 0.45, 0.17, 0.17), np.float32
)
_SHAPING_REACH = np.array(
    Shaping(1.6, 2.0, 2.0, 2.0, 4.0, 0.7, 1.2, 0.4, 0.4, 0.3, 0.3), np.float32
)
_MOST_FORGETTING = 0.9


class Controls(NamedTuple):
    """A tensor's step is `length` times a unit direction, plus `shrinkage` times its weights."""

    length: Any
    shrinkage: Any
    gradient_factor: Any
    """Brings the gradient's RMS to about 1."""


class _Constants(NamedTuple):
    """Starting values. Theta holds half the log of a factor on each."""

    matrix_floor: Any = 1.0
    vector_floor: Any = 0.3
    warmup_steps: Any = 3.0
    decay_power: Any = 1.0
    growth_restraint: Any = 0.2
    radial_limit: Any = 2.5
    radial_forgetting: Any = 0.1
    size_forgetting: Any = 0.3


class Memory(NamedTuple):
    feedback: Any
    """The last step's, stacked."""
    averages: Any
    first_size: Any
    peak_sensitivity: Any
    radial_total: Any

    @staticmethod
    def start(tensors: int) -> "Memory":
        shapes = (len(Feedback._fields), tensors), (6, tensors), tensors, tensors, tensors
        return Memory(*(jnp.zeros(shape, jnp.float32) for shape in shapes))


def first_theta() -> Tree:
    """All zeros, so that weight decay in meta-training pulls towards the hand-set start."""
    return {
        "constants": jnp.zeros(len(_Constants()), jnp.float32),
        "rate": jnp.zeros(_SIGNALS, jnp.float32),
        "shaping": jnp.zeros((len(Shaping._fields), _BASIC_SIGNALS), jnp.float32),
        "shrinkage": jnp.zeros((2, _BASIC_SIGNALS), jnp.float32),
    }


def control(
    theta: Tree,
    memory: Memory,
    sizes: Sizes,
    shapes: np.ndarray,
    count: jax.Array,
    progress: jax.Array,
    horizon: jax.Array,
    step_size: float,
) -> tuple[Memory, Controls, jax.Array]:
    """`shapes` holds the rows, then the columns. The last result is a stacked `Shaping`."""
    rows, columns = shapes
    entries, is_matrix = rows * columns, np.float32(rows > 1)
    constants = _Constants(*np.array(_Constants(), np.float32) * jnp.exp(2 * theta["constants"]))
    power = sizes.gradient_squared / entries
    # Without a gradient a tensor rests, or its old momentum would drive it on at full length.
    activity = power / (power + TINY)
    floor = jnp.where(
        is_matrix, constants.matrix_floor**2 / shapes.max(0), constants.vector_floor**2
    )
    size = sizes.weight_squared / entries + floor
    first_size = jnp.where(count == 1, size, memory.first_size)
    sensitivity = power * size + TINY
    peak = jnp.maximum(_PEAK_DECAY * memory.peak_sensitivity, sensitivity)
    averages = _averages(memory, sizes, entries, constants, count)
    mean_power, by_fast, by_slow, coherence, radial, radial_power = averages
    # An unrelated gradient gives a power of 1. Where the loss ignores the scale, this stays at 0.
    radial = radial * jax.lax.rsqrt(radial_power + 0.01)
    growth, last = jnp.log(size / first_size), Feedback(*memory.feedback)

    measured = jnp.stack(
        [
            *(jnp.log(coherence + 1e-4) + 1.5, 10 * by_fast, 50 * by_slow),
            *(jnp.log(sensitivity / peak) / 4 + 0.3, 2 * radial, growth / 3),
            jnp.log(size / floor) / 3 - 0.3,
            *(is_matrix * (side / entries / 3 + 0.5) for side in (last.log_left, last.log_right)),
        ]
    )
    signals = jnp.concatenate(
        [
            _basic_signals(shapes, progress, horizon),
            jnp.tanh(measured),
            _pooled_signals(jnp.tanh(measured[:4]), jnp.log(sensitivity), is_matrix, activity),
            _other_signals(shapes, count, progress),
        ]
    )

    schedule = (1 - progress) ** constants.decay_power * -jnp.expm1(-count / constants.warmup_steps)
    base_rate = 0.7 * step_size * activity * schedule * jax.lax.rsqrt(horizon)
    restraint = jnp.minimum(constants.growth_restraint, 1) * growth / 2
    rate = base_rate * jnp.exp(theta["rate"] @ signals + 0.2 * signals[_BASIC_SIGNALS - 1])
    length = rate * jnp.sqrt(size * entries) * jnp.exp(-restraint) * (0.5 + 0.5 * is_matrix)

    heads = jnp.concatenate([theta["shaping"], theta["shrinkage"]])
    outputs = jnp.tanh(heads @ signals[:_BASIC_SIGNALS])
    radial_step = is_matrix * _radial_step(outputs[-2], base_rate, radial, memory, constants)
    decay = is_matrix * step_size * activity * 5 * outputs[-1] * (1 - progress)
    decay = decay / jnp.maximum(horizon, 50)

    memory = Memory(memory.feedback, averages, first_size, peak, memory.radial_total + radial_step)
    controls = Controls(length, radial_step + decay, jax.lax.rsqrt(mean_power + TINY))
    return memory, controls, _shaping(outputs[:-2], count)


def _radial_step(
    output: jax.Array, base_rate: Any, radial: jax.Array, memory: Memory, constants: _Constants
) -> jax.Array:
    """The leak bounds the total, or a separable problem would grow its weights without end."""
    rate = jnp.minimum(0.6 * base_rate * jnp.exp(2.5 * output), 0.1)
    return rate * (radial - memory.radial_total / constants.radial_limit)


def _averages(
    memory: Memory, sizes: Sizes, entries: np.ndarray, constants: _Constants, count: jax.Array
) -> jax.Array:
    last = Feedback(*memory.feedback)
    radial = sizes.weight_by_gradient * jax.lax.rsqrt(sizes.weight_squared + TINY)
    radial = radial * jax.lax.rsqrt(sizes.gradient_squared + TINY) * np.sqrt(entries)
    agreements = (last.gradient_by_fast, last.gradient_by_slow, last.fast_squared)
    latest = [
        sizes.gradient_squared / entries,
        *(jnp.clip(x / (last.gradient_squared + TINY), -1, 1) for x in agreements),
        *(radial, radial**2),
    ]
    forgetting = jnp.array(
        [
            *(constants.size_forgetting, *[_SIGNAL_FORGETTING] * 3),
            *(constants.radial_forgetting, _RADIAL_POWER_FORGETTING),
        ]
    )
    forgetting = jnp.clip(forgetting, 1 / count, 1)[:, None]
    return (1 - forgetting) * memory.averages + forgetting * jnp.stack(latest)


def _rows(signals: list[Any], tensors: int) -> jax.Array:
    """A signal runs from about -1 to 1, and does not depend on the gradient's scale."""
    return jnp.stack([jnp.broadcast_to(jnp.float32(row), tensors) for row in signals])


def _basic_signals(shapes: np.ndarray, progress: jax.Array, horizon: jax.Array) -> jax.Array:
    """With the first measured one, the coherence, these set the shaping and the shrinkage."""
    rows, columns = shapes
    length = jnp.tanh(jnp.log(horizon / _TYPICAL_HORIZON) / 1.5)
    aspect = (rows > 1) * np.tanh(np.log(rows / columns) / 2)
    return _rows([1.0, 2 * progress - 1, length, rows == 1, aspect], len(rows))


def _pooled_signals(
    measured: jax.Array, log_sensitivity: jax.Array, is_matrix: Any, activity: jax.Array
) -> jax.Array:
    """Means over the matrices that have a finite gradient, and each one's place among them."""
    values = jnp.concatenate([measured, log_sensitivity[None]])
    counts = (is_matrix * activity > 0.5) & jnp.isfinite(values).all(0)
    *means, typical = jnp.where(counts, values, 0).sum(1) / jnp.float32(counts.sum()).clip(1)
    return _rows([*means, is_matrix * jnp.tanh((log_sensitivity - typical) / 4)], len(activity))


def _other_signals(shapes: np.ndarray, count: jax.Array, progress: jax.Array) -> jax.Array:
    is_matrix = shapes[0] > 1
    width = is_matrix * np.tanh(np.log(shapes.min(0) / 24) / 2)
    depth = np.tanh(np.log((is_matrix.sum() + 1) / 5))
    return _rows([(2 * progress - 1) ** 2 - 1 / 3, 15 / (count + 15), width, depth], len(width))


def _shaping(outputs: jax.Array, count: jax.Array) -> jax.Array:
    start, shift = _SHAPING_START[:, None], _SHAPING_REACH[:, None] * outputs
    positive = jnp.minimum(start * jnp.exp(shift), _MOST_FORGETTING)
    # At first these are plain means. The slow momentum fades in, and so warms the steps up.
    is_mean = np.array(Shaping(1, 0, 1, 1, *[0] * 7), np.float32)[:, None]
    is_log = np.arange(len(start))[:, None] < _LOGS
    return jnp.where(is_log, jnp.maximum(positive, is_mean / count), start + shift)
