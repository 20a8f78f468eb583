"""What the network of `whitened` sees. Every array has an entry for each tensor.

No signal depends on the scale of the loss.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._util.facts import Facts
from metaopt.learned.buckets import Buckets

TINY = 1e-18  # its inverse square fits a float32, so meta-gradients stay finite
ROLES = "matrix", "vector", "embedding", "head"

_POWER_ALPHA, _SLOPE_ALPHA = 0.2, 0.1
_VECTOR_FLOOR = 0.3
_TYPICAL_HORIZON, _LONGEST_HORIZON = 250, 10_000
_TYPICAL_EPOCHS, _SCARCE_EPOCHS, _MOST_EPOCHS = 3, 4, 100
_LEAST_ZERO_SHARE = 0.4  # of the matrices. Half of LoRA's start at zero.
_UNIFORM_KURTOSIS = 2.1  # 1.8, with a margin. A normal distribution has 3.


class Tensors(NamedTuple):
    """What is known before the run."""

    inputs: np.ndarray
    outputs: np.ndarray
    roles: np.ndarray
    """One-hot, as (roles, tensors). A convolution counts as a matrix."""

    @staticmethod
    def of(buckets: Buckets) -> "Tensors":
        inputs, outputs = buckets.describe(lambda view: (view.inputs, view.outputs)).T
        others = buckets.describe(lambda view: [view.role == role for role in ROLES[1:]]).T
        return Tensors(inputs, outputs, np.vstack([1 - others.sum(0), others]))

    @property
    def entries(self) -> np.ndarray:
        return self.inputs * self.outputs

    @property
    def is_vector(self) -> np.ndarray:
        return self.roles[ROLES.index("vector")]

    @property
    def floor(self) -> np.ndarray:
        """A usual mean square of such a tensor's weights, for one that starts at zero."""
        matrix_floor = 1 / np.maximum(self.inputs, self.outputs)
        return np.where(self.is_vector, np.float32(_VECTOR_FLOOR**2), matrix_floor)


class Time(NamedTuple):
    step: jax.Array
    """From 1."""
    progress: jax.Array
    """From 0 to just under 1, where it stays if the run goes on."""
    horizon: jax.Array

    @staticmethod
    def of(iteration: jax.Array, horizon: jax.Array) -> "Time":
        return Time(iteration + 1, jnp.minimum(iteration, horizon - 1) / horizon, horizon)


class Sums(NamedTuple):
    """Over a tensor's entries, before its step."""

    weight_squared: jax.Array
    gradient_squared: jax.Array
    gradient_by_weight: jax.Array
    gradient_by_lag: jax.Array


class Regimes(NamedTuple):
    """How far the run is in each. They sum to 1."""

    plentiful: jax.Array
    scarce: jax.Array
    unknown: jax.Array
    """From scratch like the two above, but its epochs were not stated."""
    tuned: jax.Array
    adapted: jax.Array
    """Fine-tuning of adapters, such as LoRA's, which start at zero and have far to go."""


class Memory(NamedTuple):
    """What is carried from step to step."""

    epochs: jax.Array
    """0 if unknown."""
    fine_tuning: jax.Array
    """As stated, or else as the first weights look."""
    regimes: Regimes
    first_size: jax.Array
    size: jax.Array
    """The weights' mean square."""
    power: jax.Array
    """The gradient's recent mean square."""
    gradients: jax.Array
    """How many were not zero."""
    mean_log_power: jax.Array
    """Over the whole run, in the weights' own units."""
    slopes: jax.Array
    """The recent means of g.w and g.lag, and of their squares, for a gradient of size 1."""
    promised: jax.Array
    """The fall in loss that each step in the lag gave on its own batch, to first order."""
    coherence: jax.Array
    """The log of the momentum's power, over what noise alone would give it."""
    log_gain: jax.Array
    """A slow factor on the step, which the network moves."""

    @staticmethod
    def start(tensors: Tensors, moments: jax.Array, facts: Facts) -> "Memory":
        """`moments` has the sums of the weights' first, second and fourth powers."""
        mean, size, fourth = jnp.float32(moments) / tensors.entries
        epochs, fine_tuning = map(jnp.float32, facts)
        only_adapters = _are_adapters(1 - tensors.is_vector, size) & ~tensors.is_vector.any()
        guess = _looks_trained(tensors, mean, size, fourth) | only_adapters
        told = jnp.nan_to_num(epochs), jnp.where(jnp.isnan(fine_tuning), guess, fine_tuning)
        zeros, slopes = jnp.zeros_like(size), jnp.zeros((4, len(size)), jnp.float32)
        none = Regimes(*jnp.zeros(len(Regimes._fields), jnp.float32))  # until the first gradient
        return Memory(*told, none, size, size, zeros, zeros, zeros, slopes, zeros, zeros, zeros)

    def observe(self, tensors: Tensors, sums: Sums) -> "Memory":
        has_gradient = jnp.float32(sums.gradient_squared > 0)
        gradients = self.gradients + has_gradient
        share = has_gradient / jnp.maximum(gradients, 1)  # of this step, in a mean over the run
        alpha = jnp.maximum(_POWER_ALPHA * has_gradient, share)
        power = self.power + alpha * (sums.gradient_squared / tensors.entries - self.power)
        slopes = jnp.stack([sums.gradient_by_weight, sums.gradient_by_lag])
        slopes *= jax.lax.rsqrt(power + TINY)
        new = self._replace(size=sums.weight_squared / tensors.entries, power=power)
        log_power = new._log_power(tensors)
        return new._replace(
            regimes=self._regimes((1 - tensors.is_vector) * (gradients > 0)),
            gradients=gradients,
            mean_log_power=(1 - share) * self.mean_log_power + share * log_power,
            slopes=self.slopes + _SLOPE_ALPHA * (jnp.vstack([slopes, slopes**2]) - self.slopes),
        )

    def _regimes(self, is_trained_matrix: jax.Array) -> Regimes:
        adapts = jnp.float32(_are_adapters(is_trained_matrix, self.first_size))
        from_scratch, is_known = 1 - self.fine_tuning, jnp.float32(self.epochs > 0)
        scarcity = jnp.log(jnp.clip(self.epochs, 1, _SCARCE_EPOCHS)) / math.log(_SCARCE_EPOCHS)
        return Regimes(
            plentiful=from_scratch * is_known * (1 - scarcity),
            scarce=from_scratch * is_known * scarcity,
            unknown=from_scratch * (1 - is_known),
            tuned=self.fine_tuning * (1 - adapts),
            adapted=self.fine_tuning * adapts,
        )

    def _log_power(self, tensors: Tensors) -> jax.Array:
        return jnp.log(self.power * (self.size + tensors.floor) + TINY)

    def gradient_fall(self, tensors: Tensors) -> jax.Array:
        """The log of the gradient's usual size in this run, over its present one."""
        return jnp.where(self.gradients > 0, self.mean_log_power - self._log_power(tensors), 0) / 2


def _are_adapters(is_counted: ArrayLike, first_size: jax.Array) -> jax.Array:
    return jnp.sum(is_counted, where=first_size == 0) > _LEAST_ZERO_SHARE * jnp.sum(is_counted)


def _looks_trained(
    tensors: Tensors, mean: jax.Array, size: jax.Array, fourth: jax.Array
) -> jax.Array:
    """Fresh vectors are constant, but for PyTorch's and Equinox's, whose matrices are uniform."""
    vectors, matrices = tensors.is_vector * (tensors.entries > 1), 1 - tensors.is_vector
    varying = jnp.sum(vectors, where=mean**2 < 0.9999 * size)
    uniform = jnp.sum(matrices, where=fourth < _UNIFORM_KURTOSIS * size**2)
    return (varying > vectors.sum() / 2) & (uniform < matrices.sum() / 2)


class Signals(NamedTuple):
    """Each is of the order of 1. Those of the model are means over its trained tensors."""

    constant: ArrayLike
    """Larger than the rest, so that sparse meta-training prefers it to a signal that is steady."""
    is_vector: ArrayLike
    is_embedding: ArrayLike
    is_head: ArrayLike
    is_narrow_head: ArrayLike
    """One with few outputs is often new in fine-tuning, unlike a language model's."""
    aspect: ArrayLike
    progress: ArrayLike
    early: ArrayLike
    late: ArrayLike
    horizon: ArrayLike
    epochs: ArrayLike
    growth: ArrayLike
    started_small: ArrayLike
    gradient_fall: ArrayLike
    radial_slope: ArrayLike
    """Below 0 while larger weights would lower the training loss, as when a model memorises."""
    lag_slope: ArrayLike
    """Above 0 when the recent steps have gone too far."""
    delivered: ArrayLike
    """The same slope against what those steps promised, and with the other sign."""
    coherence: ArrayLike
    model_gradient_fall: ArrayLike
    model_radial_slope: ArrayLike
    model_lag_slope: ArrayLike
    model_delivered: ArrayLike
    model_coherence: ArrayLike


def measure(tensors: Tensors, memory: Memory, time: Time) -> Signals:
    size, first_size = memory.size + tensors.floor, memory.first_size + tensors.floor
    radial_slope, lag_slope = memory.slopes[:2] * jax.lax.rsqrt(memory.slopes[2:] + TINY)
    delivered = -memory.slopes[1] / (memory.promised + TINY)
    own = {
        "gradient_fall": 2 * jnp.tanh(memory.gradient_fall(tensors) / 2),
        "radial_slope": 2 * radial_slope,
        "lag_slope": 2 * lag_slope,
        "delivered": 2 * jnp.tanh(4 * delivered),
        "coherence": memory.coherence / 2,
    }
    shares = jnp.where(memory.gradients > 0, np.sqrt(tensors.entries), 0)
    means = jnp.nan_to_num(jnp.stack(list(own.values()))) @ shares / jnp.maximum(shares.sum(), 1)
    is_head = tensors.roles[ROLES.index("head")]
    epochs = jnp.where(memory.epochs > 0, jnp.minimum(memory.epochs, _MOST_EPOCHS), _TYPICAL_EPOCHS)
    return Signals(
        constant=np.float32(2),
        is_vector=tensors.is_vector,
        is_embedding=tensors.roles[ROLES.index("embedding")],
        is_head=is_head,
        is_narrow_head=is_head * (tensors.outputs < tensors.inputs),
        aspect=(1 - tensors.is_vector) * np.tanh(np.log(tensors.inputs / tensors.outputs) / 2),
        progress=2 * time.progress - 1,
        early=2 * jnp.exp(-time.step / 10),
        late=2 * time.progress**8,
        horizon=jnp.log(jnp.minimum(time.horizon, _LONGEST_HORIZON) / _TYPICAL_HORIZON) / 2,
        epochs=jnp.log1p(epochs) - math.log1p(_TYPICAL_EPOCHS),
        growth=jnp.tanh(jnp.log(size / first_size) / 2),
        started_small=2 * tensors.floor / first_size - 1,
        **own,
        **{f"model_{name}": mean for name, mean in zip(own, means, strict=True)},
    )
