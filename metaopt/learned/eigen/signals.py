"""What `eigen` measures. Every array here has an entry for each tensor, on its last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

TINY = 1e-18  # its inverse square, which meta-gradients reach, still fits a float32

# A moving average takes the share alpha = 1 - beta of each new value.
_AGREEMENT_ALPHA = 0.1
_RADIAL_POWER_ALPHA = 0.03
_RADIAL_POWER_FLOOR = 0.01
_COHERENCE_FLOOR = 1e-4

# A signal is zero at its typical value.
_TYPICAL_HORIZON = 300
_TYPICAL_WIDTH = 24
_TYPICAL_DEPTH = 5
# After this many steps, `youth` has halved.
_YOUTH_STEPS = 15


class Signals(NamedTuple):
    """The 23 inputs of the controller. Each runs from about -1 to 1, at any scale of gradient."""

    # The first six set the direction's shaping and the shrinkage, as well as the step's length.
    bias: ArrayLike
    """The constant 1."""
    progress: ArrayLike
    """The share of the run that is over."""
    horizon: ArrayLike
    """The log of the declared number of steps."""
    is_vector: ArrayLike
    """Whether the tensor is a vector."""
    aspect: ArrayLike
    """The log of a matrix's inputs over its outputs."""
    coherence: ArrayLike
    """The fast momentum's power over the gradient's, which is high when gradients agree."""
    fast_agreement: ArrayLike
    """The gradient's agreement with the fast momentum, which is negative when steps overshoot."""
    slow_agreement: ArrayLike
    """The gradient's agreement with the slow momentum."""
    sensitivity: ArrayLike
    """The gradient's power times the weights', over its recent peak."""
    radial: ArrayLike
    """How steadily the gradient points along the weights."""
    growth: ArrayLike
    """The growth of the weights' size since the first step."""
    size: ArrayLike
    """The weights' size over its floor."""
    left_spectrum: ArrayLike
    """The mean log eigenvalue of the rows, which is low when few directions hold the gradient."""
    right_spectrum: ArrayLike
    """The mean log eigenvalue of the columns."""
    model_coherence: ArrayLike
    """The mean of `coherence` over the matrices that have a finite gradient."""
    model_fast_agreement: ArrayLike
    """The mean of `fast_agreement` over those matrices."""
    model_slow_agreement: ArrayLike
    """The mean of `slow_agreement` over those matrices."""
    model_sensitivity: ArrayLike
    """The mean of `sensitivity` over those matrices."""
    relative_sensitivity: ArrayLike
    """The tensor's sensitivity over that of the typical matrix."""
    distance_from_middle: ArrayLike
    """The squared distance from the middle of the run."""
    youth: ArrayLike
    """A signal that falls from 1 over the first steps."""
    width: ArrayLike
    """The log of a matrix's shorter side."""
    depth: ArrayLike
    """The log of the number of matrices."""


class Sizes(NamedTuple):
    """Sums over a tensor's entries, before its step."""

    weight_squared: jax.Array
    """The weights' product with themselves."""
    gradient_squared: jax.Array
    """The gradient's product with itself."""
    weight_by_gradient: jax.Array
    """The weights' product with the gradient."""


class Feedback(NamedTuple):
    """Sums over a tensor's entries, from its last step. The first four are whitened."""

    gradient_squared: jax.Array
    """The gradient's product with itself."""
    gradient_by_fast: jax.Array
    """The gradient's product with the fast momentum before the step."""
    gradient_by_slow: jax.Array
    """The gradient's product with the slow momentum before the step."""
    fast_squared: jax.Array
    """The new fast momentum's product with itself."""
    log_left: jax.Array
    """The sum of the logs of each entry's row eigenvalue."""
    log_right: jax.Array
    """The sum of the logs of each entry's column eigenvalue."""


class Averages(NamedTuple):
    """The controller's moving averages. A power is a mean square."""

    gradient_power: ArrayLike
    """The gradient's power."""
    fast_agreement: ArrayLike
    """The gradient's product with the fast momentum, over its product with itself."""
    slow_agreement: ArrayLike
    """The gradient's product with the slow momentum, over its product with itself."""
    coherence: ArrayLike
    """The fast momentum's power over the gradient's."""
    radial: ArrayLike
    """The cosine of weights and gradient, scaled so that an unrelated gradient has a power of 1."""
    radial_power: ArrayLike
    """The square of that scaled cosine."""

    def updated(
        self,
        sizes: Sizes,
        last: Feedback,
        entries: np.ndarray,
        step: jax.Array,
        power_alpha: ArrayLike,
        radial_alpha: ArrayLike,
    ) -> jax.Array:
        """Returns the next averages, stacked."""

        def over_gradient(total: jax.Array) -> jax.Array:
            return jnp.clip(total / (last.gradient_squared + TINY), -1, 1)

        radial = sizes.weight_by_gradient * jax.lax.rsqrt(sizes.weight_squared + TINY)
        radial = radial * jax.lax.rsqrt(sizes.gradient_squared + TINY) * np.sqrt(entries)
        latest = Averages(
            gradient_power=sizes.gradient_squared / entries,
            fast_agreement=over_gradient(last.gradient_by_fast),
            slow_agreement=over_gradient(last.gradient_by_slow),
            coherence=over_gradient(last.fast_squared),
            radial=radial,
            radial_power=radial**2,
        )
        alphas = Averages(
            gradient_power=power_alpha,
            fast_agreement=_AGREEMENT_ALPHA,
            slow_agreement=_AGREEMENT_ALPHA,
            coherence=_AGREEMENT_ALPHA,
            radial=radial_alpha,
            radial_power=_RADIAL_POWER_ALPHA,
        )
        alpha = jnp.clip(jnp.array(alphas), 1 / step, 1)[:, None]  # plain means at first
        return (1 - alpha) * jnp.array(self) + alpha * jnp.array(latest)

    @property
    def radial_pull(self) -> jax.Array:
        """The steadiness of `radial`. It stays at 0 where the loss ignores the weights' scale."""
        return jnp.asarray(self.radial) * jax.lax.rsqrt(self.radial_power + _RADIAL_POWER_FLOOR)


class Scales(NamedTuple):
    """How large a tensor and its gradient are."""

    floor: jax.Array
    """A usual power for such a tensor's weights."""
    size: jax.Array
    """The weights' power, plus the floor, so that a tensor of zeros can move."""
    first_size: jax.Array
    """The size at the first step."""
    sensitivity: jax.Array
    """The gradient's power times `size`, which rescaling the weights leaves as it is."""
    peak_sensitivity: jax.Array
    """The recent peak of the sensitivity."""
    activity: jax.Array
    """A factor that is 0 without a gradient, so that an old momentum cannot drive the tensor on."""

    @property
    def log_growth(self) -> jax.Array:
        return jnp.log(self.size / self.first_size)


class Time(NamedTuple):
    """The place of a step in the run."""

    step: jax.Array
    """The step's number, from 1."""
    progress: jax.Array
    """The share of the run that is over, which stays just under 1."""
    horizon: jax.Array
    """The declared number of steps."""


def measure(
    shapes: np.ndarray, time: Time, scales: Scales, averages: Averages, last: Feedback
) -> Signals:
    """Returns the signals. The numbers in each formula centre it and set its spread."""
    rows, columns = shapes
    is_matrix = np.float32(rows > 1)
    coherence = jnp.tanh(jnp.log(averages.coherence + _COHERENCE_FLOOR) + 1.5)
    fast_agreement = jnp.tanh(10 * averages.fast_agreement)
    slow_agreement = jnp.tanh(50 * averages.slow_agreement)
    sensitivity = jnp.tanh(jnp.log(scales.sensitivity / scales.peak_sensitivity) / 4 + 0.3)
    log_sensitivity = jnp.log(scales.sensitivity)
    means = _means(
        jnp.stack([coherence, fast_agreement, slow_agreement, sensitivity, log_sensitivity]),
        counts=is_matrix * scales.activity > 0.5,
    )
    model_coherence, model_fast, model_slow, model_sensitivity, typical_log_sensitivity = means
    return Signals(
        bias=1.0,
        progress=2 * time.progress - 1,
        horizon=jnp.tanh(jnp.log(time.horizon / _TYPICAL_HORIZON) / 1.5),
        is_vector=1 - is_matrix,
        aspect=is_matrix * np.tanh(np.log(rows / columns) / 2),
        coherence=coherence,
        fast_agreement=fast_agreement,
        slow_agreement=slow_agreement,
        sensitivity=sensitivity,
        radial=jnp.tanh(2 * averages.radial_pull),
        growth=jnp.tanh(scales.log_growth / 3),
        size=jnp.tanh(jnp.log(scales.size / scales.floor) / 3 - 0.3),
        left_spectrum=jnp.tanh(is_matrix * (last.log_left / (rows * columns) / 3 + 0.5)),
        right_spectrum=jnp.tanh(is_matrix * (last.log_right / (rows * columns) / 3 + 0.5)),
        model_coherence=model_coherence,
        model_fast_agreement=model_fast,
        model_slow_agreement=model_slow,
        model_sensitivity=model_sensitivity,
        relative_sensitivity=is_matrix * jnp.tanh((log_sensitivity - typical_log_sensitivity) / 4),
        distance_from_middle=(2 * time.progress - 1) ** 2 - 1 / 3,
        youth=_YOUTH_STEPS / (time.step + _YOUTH_STEPS),
        width=is_matrix * np.tanh(np.log(shapes.min(0) / _TYPICAL_WIDTH) / 2),
        depth=np.tanh(np.log((is_matrix.sum() + 1) / _TYPICAL_DEPTH)),
    )


def _means(values: jax.Array, counts: jax.Array) -> jax.Array:
    """Averages each row over the finite tensors that count, so that a NaN stays in its tensor."""
    counts = counts & jnp.isfinite(values).all(0)
    return jnp.where(counts[None], values, 0).sum(1) / jnp.float32(counts.sum()).clip(1)
