"""The learned part of `eigen`: from each tensor's `Signals` to the `Controls` of its step.

    length    = base_rate exp(theta.rate . signals) sqrt(entries size) growth^(-restraint / 2)
    shaping   = start + span tanh(theta.shaping . the first six signals), some of it in logs
    shrinkage = a step along the weights, by the radial gradient, plus a learned decay

Every array here has an entry for each tensor, on its last axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._cpu import loops
from metaopt._util.trees import Tree
from metaopt.learned.eigen.signals import (
    TINY,
    Averages,
    Feedback,
    Scales,
    Signals,
    Sizes,
    Time,
    measure,
)

_BASIC_SIGNALS = Signals._fields.index("coherence") + 1
_PEAK_DECAY = 0.99
_BASE_RATE = 0.7  # over the square root of the horizon
_COHERENCE_GAIN = 0.2
_VECTOR_SHARE = 0.5
_RADIAL_RATE, _RADIAL_SPAN, _MOST_RADIAL_RATE = 0.6, 2.5, 0.1
_DECAY_SPAN, _SHORTEST_DECAY_HORIZON = 5, 50
_MOST_ALPHA = 0.9


class Shaping(NamedTuple):
    """The settings of one tensor's direction. An alpha is 1 - beta of a moving average."""

    fast_alpha: ArrayLike
    """The alpha of the fast momentum."""
    slow_alpha: ArrayLike
    """The alpha of the slow momentum."""
    eigenvalue_alpha: ArrayLike
    """The alpha of the eigenvalues."""
    covariance_alpha: ArrayLike
    """The alpha of the covariances."""
    damping: ArrayLike
    """The number that is added to each eigenvalue."""
    gradient_share: ArrayLike
    """The weight of the newest gradient beside the fast momentum."""
    slow_share: ArrayLike
    """The weight of the slow momentum beside the fast one."""
    left_before: ArrayLike
    """The power of the rows' eigenvalues that divides before the orthogonalisation."""
    right_before: ArrayLike
    """The power of the columns' eigenvalues that divides before it."""
    left_after: ArrayLike
    """The power of the rows' eigenvalues that divides after it."""
    right_after: ArrayLike
    """The power of the columns' eigenvalues that divides after it."""


# Each has a start, and a span by which theta can move it, or its log if it is in `_IN_LOGS`.
_SHAPING = {
    "fast_alpha": (0.3, 1.6),
    "slow_alpha": (0.03, 2.0),
    "eigenvalue_alpha": (0.05, 2.0),
    "covariance_alpha": (0.025, 2.0),
    "damping": (3e-3, 4.0),
    "gradient_share": (0.1, 0.7),
    "slow_share": (0.4, 1.2),
    "left_before": (0.45, 0.4),
    "right_before": (0.45, 0.4),
    "left_after": (0.17, 0.3),
    "right_after": (0.17, 0.3),
}
_IN_LOGS = ("fast_alpha", "slow_alpha", "eigenvalue_alpha", "covariance_alpha", "damping")
# The slow momentum fades in instead, and so warms the steps up.
_PLAIN_MEANS_AT_FIRST = ("fast_alpha", "eigenvalue_alpha", "covariance_alpha")


class Controls(NamedTuple):
    """A tensor's step is `length` times a unit direction, plus `shrinkage` times its weights."""

    length: jax.Array
    """The Frobenius norm of the step along the direction."""
    shrinkage: jax.Array
    """The share of the weights that the step removes. It may be negative."""
    gradient_factor: jax.Array
    """The factor that brings the gradient's RMS to about 1."""


class _Constants(NamedTuple):
    """The learned constants at their start. Theta holds half the log of a factor on each."""

    matrix_floor: ArrayLike = 1.0
    """The floor on a matrix's RMS, in units of one over the root of its longer side."""
    vector_floor: ArrayLike = 0.3
    """The floor on a vector's RMS."""
    warmup_steps: ArrayLike = 3.0
    """The time constant of the warm-up, in steps."""
    decay_power: ArrayLike = 1.0
    """The power of the remaining share of the run, which the rate follows."""
    growth_restraint: ArrayLike = 0.2
    """The power of the weights' growth by which the step is divided."""
    radial_limit: ArrayLike = 2.5
    """The bound on the sum of the steps along the weights."""
    radial_alpha: ArrayLike = 0.1
    """The alpha of the average cosine between weights and gradient."""
    power_alpha: ArrayLike = 0.3
    """The alpha of the gradient's mean square."""


class Memory(NamedTuple):
    """What the controller carries from step to step."""

    feedback: jax.Array
    """The last step's `Feedback`, stacked."""
    averages: jax.Array
    """The `Averages`, stacked."""
    first_size: jax.Array
    """The value of `Scales.size` at the first step."""
    peak_sensitivity: jax.Array
    """The recent peak of `Scales.sensitivity`."""
    radial_total: jax.Array
    """The sum of the steps along the weights so far."""

    @staticmethod
    def start(tensors: int) -> "Memory":
        stacked = [(len(kind._fields), tensors) for kind in (Feedback, Averages)]
        return Memory(*(jnp.zeros(shape, jnp.float32) for shape in (*stacked, *[tensors] * 3)))


def first_theta() -> Tree:
    """Returns zeros, so that weight decay in meta-training pulls towards the hand-set start."""
    return {
        "constants": jnp.zeros(len(_Constants._fields), jnp.float32),
        "rate": jnp.zeros(len(Signals._fields), jnp.float32),
        "shaping": jnp.zeros((len(Shaping._fields), _BASIC_SIGNALS), jnp.float32),
        "shrinkage": jnp.zeros((2, _BASIC_SIGNALS), jnp.float32),
    }


def control(
    theta: Tree, memory: Memory, sizes: Sizes, shapes: np.ndarray, time: Time, step_size: float
) -> tuple[Memory, Controls, jax.Array]:
    """Returns the new memory, the controls and a stacked `Shaping`, for (rows, columns)."""
    entries, is_matrix = shapes[0] * shapes[1], np.float32(shapes[0] > 1)
    constants = _Constants(*np.array(_Constants(), np.float32) * jnp.exp(2 * theta["constants"]))
    scales, last = _scales(memory, sizes, shapes, constants, time), Feedback(*memory.feedback)
    alphas = constants.power_alpha, constants.radial_alpha
    stacked_averages = Averages(*memory.averages).updated(sizes, last, entries, time.step, *alphas)
    averages = Averages(*stacked_averages)
    signals = measure(shapes, time, scales, averages, last)
    inputs = loops.stack([jnp.broadcast_to(jnp.float32(row), len(entries)) for row in signals])

    warmup = -jnp.expm1(-time.step / constants.warmup_steps)
    schedule = (1 - time.progress) ** constants.decay_power * warmup
    base_rate = _BASE_RATE * step_size * scales.activity * schedule * jax.lax.rsqrt(time.horizon)
    rate = base_rate * jnp.exp(theta["rate"] @ inputs + _COHERENCE_GAIN * signals.coherence)
    restraint = jnp.exp(-jnp.minimum(constants.growth_restraint, 1) * scales.log_growth / 2)
    share = np.float32(np.where(is_matrix, 1, _VECTOR_SHARE))
    length = rate * jnp.sqrt(scales.size * entries) * restraint * share

    heads = jnp.concatenate([theta["shaping"], theta["shrinkage"]])
    shaping, (radial, decay) = jnp.split(
        jnp.tanh(heads @ inputs[:_BASIC_SIGNALS]), [len(Shaping._fields)]
    )
    radial_rate = _RADIAL_RATE * base_rate * jnp.exp(_RADIAL_SPAN * radial)
    # The leak bounds the total, or a separable problem would grow its weights without end.
    pull = averages.radial_pull - memory.radial_total / constants.radial_limit
    radial_step = is_matrix * (jnp.minimum(radial_rate, _MOST_RADIAL_RATE) * pull)
    decay = is_matrix * step_size * scales.activity * _DECAY_SPAN * decay * (1 - time.progress)
    decay = decay / jnp.maximum(time.horizon, _SHORTEST_DECAY_HORIZON)

    memory = memory._replace(
        averages=stacked_averages,
        first_size=scales.first_size,
        peak_sensitivity=scales.peak_sensitivity,
        radial_total=memory.radial_total + radial_step,
    )
    gradient_factor = jax.lax.rsqrt(averages.gradient_power + TINY)
    return memory, Controls(length, radial_step + decay, gradient_factor), _shape(shaping, time)


def _scales(
    memory: Memory, sizes: Sizes, shapes: np.ndarray, constants: _Constants, time: Time
) -> Scales:
    entries = shapes[0] * shapes[1]
    power = sizes.gradient_squared / entries
    matrix_floor = constants.matrix_floor**2 / shapes.max(0)
    floor = jnp.where(shapes[0] > 1, matrix_floor, constants.vector_floor**2)
    size = sizes.weight_squared / entries + floor
    sensitivity = power * size + TINY
    return Scales(
        floor=floor,
        size=size,
        first_size=jnp.where(time.step == 1, size, memory.first_size),
        sensitivity=sensitivity,
        peak_sensitivity=jnp.maximum(_PEAK_DECAY * memory.peak_sensitivity, sensitivity),
        activity=power / (power + TINY),
    )


def _shape(outputs: jax.Array, time: Time) -> jax.Array:
    """Returns a stacked `Shaping`, from outputs between -1 and 1."""
    start, span = np.array([_SHAPING[name] for name in Shaping._fields], np.float32).T[..., None]
    names = np.array(Shaping._fields)[:, None]
    least = np.float32(np.isin(names, _PLAIN_MEANS_AT_FIRST)) / time.step
    in_logs = jnp.maximum(jnp.minimum(start * jnp.exp(span * outputs), _MOST_ALPHA), least)
    return jnp.where(np.isin(names, _IN_LOGS), in_logs, start + span * outputs)
