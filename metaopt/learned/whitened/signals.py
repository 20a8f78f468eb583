"""What the controller of `whitened` measures and remembers of a run.

An array has an entry for each tensor, unless it describes the whole run. No signal depends on the
scale of the loss. A power or a size is a mean square.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._rules.buckets import Buckets
from metaopt._rules.facts import Facts
from metaopt._util.trees import Tree

TINY = 1e-18  # its inverse square fits a float32, so meta-gradients stay finite
CONSTANT = 2
ROLES = "matrix", "vector", "embedding", "head"

_POWER_ALPHA, _SLOPE_ALPHA = 0.2, 0.1
_VECTOR_FLOOR = 0.3
_TYPICAL_HORIZON, _LONGEST_HORIZON = 250, 10_000
_TYPICAL_EPOCHS, _MOST_EPOCHS = 3, 100


class Tensors(NamedTuple):
    """The shapes and roles of the model's tensors, which are known before the run."""

    inputs: np.ndarray
    """The fan-in, which is 1 for a vector."""
    outputs: np.ndarray
    """The fan-out, or a vector's length."""
    roles: np.ndarray
    """The role, one-hot, with a row for each of `ROLES`. A convolution counts as a matrix."""
    unit: jax.Array | None = None
    """A factor on `floor`, for a model that stores its weights at an unusual scale."""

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
    def floor(self) -> np.ndarray | jax.Array:
        """A usual size for such a tensor. It is added to the true one, so that zeros can move."""
        matrix_floor = 1 / np.maximum(self.inputs, self.outputs)
        usual = np.where(self.is_vector, np.float32(_VECTOR_FLOOR**2), matrix_floor)
        return usual if self.unit is None else self.unit * usual


class Time(NamedTuple):
    """The place of a step in the run."""

    step: jax.Array
    """The step's number, from 1."""
    progress: jax.Array
    """The share of the run that is over. It stays just under 1 if the run goes on past its end."""
    horizon: jax.Array
    """The declared number of steps."""

    @staticmethod
    def of(iteration: jax.Array, horizon: jax.Array) -> "Time":
        return Time(iteration + 1, jnp.minimum(iteration, horizon - 1) / horizon, horizon)


class Sums(NamedTuple):
    """Inner products of the weights w, their gradient g and the lag, before a step."""

    weight_squared: jax.Array
    """The product w.w."""
    gradient_squared: jax.Array
    """The product g.g."""
    gradient_by_weight: jax.Array
    """The product g.w, which is the loss's slope as the weights grow."""
    gradient_by_lag: jax.Array
    """The product g.lag, which is the loss's slope along the recent steps."""


class Feedback(NamedTuple):
    """What a step shows of each tensor."""

    momentum_share: jax.Array
    """The momentum's power over that of the whitened gradient."""
    predicted_decrease: jax.Array
    """The first-order decrease in this batch's loss from the step along D, for the gradient G."""


class Memory(NamedTuple):
    """What the controller carries from step to step. Checkpoints depend on the names and order."""

    epochs: jax.Array
    """The stated epochs of the run, or 0 if they are unknown."""
    fine_tuning: jax.Array
    """1 if the run starts from trained weights, 0 if it does not, and 1/2 if that is unknown."""
    regimes: Tree
    """The controller's own account of where the run stands: its `Regimes`, or its `Loops`."""
    first_size: jax.Array
    """The mean square of the first weights."""
    size: jax.Array
    """The mean square of the present weights."""
    power: jax.Array
    """A moving average of the gradient's mean square."""
    gradients: jax.Array
    """The number of steps at which the gradient was not zero."""
    mean_log_power: jax.Array
    """The run's mean of `log_power`."""
    slopes: jax.Array
    """Four rows: moving averages of G.w, of G.lag and of their squares, for a G of RMS 1."""
    promised: jax.Array
    """The sum of the recent steps' `predicted_decrease`, weighted as those steps are in the lag."""
    coherence: jax.Array
    """The log of the momentum's power over what pure noise would give it."""
    log_gain: jax.Array
    """The log of a factor on the rate, which the network moves slowly."""

    @staticmethod
    def start(size: jax.Array, facts: Facts, own: Tree) -> "Memory":
        """Returns the first memory, from the weights' mean squares and the controller's part."""
        epochs, fine_tuning = map(jnp.float32, facts)
        zeros = jnp.zeros_like(size)
        return Memory(
            epochs=jnp.nan_to_num(epochs),
            fine_tuning=jnp.nan_to_num(fine_tuning, nan=0.5),
            regimes=own,
            first_size=size,
            size=size,
            power=zeros,
            gradients=zeros,
            mean_log_power=zeros,
            slopes=jnp.zeros((4, len(size)), jnp.float32),
            promised=zeros,
            coherence=zeros,
            log_gain=zeros,
        )

    def before_step(self, tensors: Tensors, sums: Sums) -> "Memory":
        """Takes in the new weights and gradient."""
        has_gradient = jnp.float32(sums.gradient_squared > 0)
        gradients = self.gradients + has_gradient
        share = has_gradient / jnp.maximum(gradients, 1)  # this step's weight in the run's mean
        alpha = jnp.maximum(_POWER_ALPHA * has_gradient, share)
        power = self.power + alpha * (sums.gradient_squared / tensors.entries - self.power)
        slopes = jnp.stack([sums.gradient_by_weight, sums.gradient_by_lag])
        slopes *= jax.lax.rsqrt(power + TINY)[None]
        new = self._replace(size=sums.weight_squared / tensors.entries, power=power)
        return new._replace(
            gradients=gradients,
            mean_log_power=(1 - share) * self.mean_log_power + share * new.log_power(tensors),
            slopes=self.slopes + _SLOPE_ALPHA * (jnp.vstack([slopes, slopes**2]) - self.slopes),
        )

    def after_step(
        self, feedback: Feedback, momentum_alpha: jax.Array, lag_alpha: jax.Array
    ) -> "Memory":
        """Takes in what the step showed."""
        # A moving average of pure noise has alpha / (2 - alpha) of the noise's power.
        over_noise = feedback.momentum_share * (2 - momentum_alpha) / momentum_alpha
        return self._replace(
            coherence=jnp.log(over_noise + 0.1),
            promised=(1 - lag_alpha) * (self.promised + jnp.abs(feedback.predicted_decrease)),
        )

    def log_power(self, tensors: Tensors) -> jax.Array:
        """Returns log(power size), which rescaling the weights would leave as it is."""
        return jnp.log(self.power * (self.size + tensors.floor) + TINY)

    def gradient_fall(self, tensors: Tensors) -> jax.Array:
        """Returns the log of the gradient's usual RMS in this run over its present one."""
        return jnp.where(self.gradients > 0, self.mean_log_power - self.log_power(tensors), 0) / 2


class Signals(NamedTuple):
    """The network's inputs for a tensor. Each is scaled or squashed to be of the order of 1."""

    constant: ArrayLike
    """The number 2, so that a penalty on theta prefers it to any signal that hardly changes."""
    is_vector: ArrayLike
    """Whether the tensor is a bias, a gain or a scalar."""
    is_embedding: ArrayLike
    """Whether the tensor is a lookup table."""
    is_head: ArrayLike
    """Whether the tensor is the output layer."""
    is_narrow_head: ArrayLike
    """Whether it is a head with fewer outputs than inputs, which is often new in fine-tuning."""
    aspect: ArrayLike
    """The log of a matrix's inputs over its outputs."""
    progress: ArrayLike
    """The share of the run that is over, from -1 to 1."""
    early: ArrayLike
    """A signal that fades over the first ten steps."""
    late: ArrayLike
    """A signal that rises over the last quarter of the run."""
    horizon: ArrayLike
    """The log of the declared number of steps, which counts up to 10,000."""
    epochs: ArrayLike
    """The log of the epochs, which count up to 100. It is 0 if they are unknown."""
    growth: ArrayLike
    """The log of the weights' size over their first size."""
    started_small: ArrayLike
    """How small the first weights were: 1 for zeros, 0 for the usual size, -1 for huge ones."""
    gradient_fall: ArrayLike
    """How far the gradient has fallen below its usual RMS in this run."""
    radial_slope: ArrayLike
    """The loss's slope as the weights grow. It is negative while a model memorises its data."""
    lag_slope: ArrayLike
    """The loss's slope along the recent steps. It is positive when they have gone too far."""
    descent_ratio: ArrayLike
    """The descent along the recent steps on new batches, over what their own batches predicted."""
    coherence: ArrayLike
    """How well successive gradients agree. It is about 0 for pure noise."""
    model_gradient_fall: ArrayLike
    """The model's mean of `gradient_fall`."""
    model_radial_slope: ArrayLike
    """The model's mean of `radial_slope`."""
    model_lag_slope: ArrayLike
    """The model's mean of `lag_slope`."""
    model_descent_ratio: ArrayLike
    """The model's mean of `descent_ratio`."""
    model_coherence: ArrayLike
    """The model's mean of `coherence`."""


def ramp(x: jax.Array, low: float, high: float) -> jax.Array:
    """Rises in a straight line from 0 at `low` to 1 at `high`."""
    return jnp.clip((x - low) / (high - low), 0, 1)


def shares(tensors: Tensors, memory: Memory) -> jax.Array:
    """Returns each tensor's weight in a model's mean: the root of its entries, if it is trained."""
    roots = jnp.where(memory.gradients > 0, np.sqrt(tensors.entries), 0)
    return roots / jnp.maximum(roots.sum(), 1)


def _epochs(memory: Memory) -> jax.Array:
    """Returns the stated epochs, which count up to 100, or else a typical number."""
    return jnp.where(memory.epochs > 0, jnp.minimum(memory.epochs, _MOST_EPOCHS), _TYPICAL_EPOCHS)


def measure(tensors: Tensors, memory: Memory, time: Time) -> Signals:
    """Returns the signals."""
    size, first_size = memory.size + tensors.floor, memory.first_size + tensors.floor
    radial_slope, lag_slope = memory.slopes[:2] * jax.lax.rsqrt(memory.slopes[2:] + TINY)
    descent_ratio = -memory.slopes[1] / (memory.promised + TINY)
    own = {
        "gradient_fall": 2 * jnp.tanh(memory.gradient_fall(tensors) / 2),
        "radial_slope": 2 * radial_slope,
        "lag_slope": 2 * lag_slope,
        "descent_ratio": 2 * jnp.tanh(4 * descent_ratio),
        "coherence": memory.coherence / 2,
    }
    means = jnp.nan_to_num(jnp.stack(list(own.values()))) @ shares(tensors, memory)
    is_head = tensors.roles[ROLES.index("head")]
    return Signals(
        constant=np.float32(CONSTANT),
        is_vector=tensors.is_vector,
        is_embedding=tensors.roles[ROLES.index("embedding")],
        is_head=is_head,
        is_narrow_head=is_head * (tensors.outputs < tensors.inputs),
        aspect=(1 - tensors.is_vector) * np.tanh(np.log(tensors.inputs / tensors.outputs) / 2),
        progress=2 * time.progress - 1,
        early=2 * jnp.exp(-time.step / 10),
        late=2 * time.progress**8,
        horizon=jnp.log(jnp.minimum(time.horizon, _LONGEST_HORIZON) / _TYPICAL_HORIZON) / 2,
        epochs=jnp.log1p(_epochs(memory)) - math.log1p(_TYPICAL_EPOCHS),
        growth=jnp.tanh(jnp.log(size / first_size) / 2),
        started_small=2 * tensors.floor / first_size - 1,
        **own,
        **{f"model_{name}": mean for name, mean in zip(own, means, strict=True)},
    )
