"""The loop of `closed_loop` that finds how much to regularise.

Gradients cannot tell a training set from an endless stream, so each sign of memorising also has
an innocent cause. The stated epochs decide how strong a sign must be:

- With many epochs, it is enough that the gradient is below its mean over a quarter of the run, or
  that the loss still asks for larger weights when they have grown. The model must also be large
  enough to memorise: it needs dozens of parameters for each batch of an epoch.
- With nothing stated, the gradient must fall by a factor of about two within a quarter of the run,
  after the first descent has ended.
- With one epoch or less, no sign counts.

If the gradient stops falling, the evidence fades. A fit without noise has a falling gradient too,
but its successive gradients oppose each other.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from metaopt.learned.whitened.signals import Time, ramp

_LEAST_CAPACITY, _AMPLE_CAPACITY = 16, 64  # in parameters for each batch of an epoch


class Signs(NamedTuple):
    """What the recent steps show, for the whole model."""

    radial_slope: jax.Array
    """It is -2 if the loss always asks for larger weights."""
    coherence: jax.Array
    """It is negative if successive gradients oppose each other."""
    growth: jax.Array
    """The log of the weights' RMS over their first RMS, squashed."""
    overshoot: jax.Array
    """The overshoot of `limit.py`. It turns positive when the first descent ends."""
    is_trained: jax.Array
    """How surely the weights count as trained, from 0 to 1."""


class Memorising(NamedTuple):
    """The evidence so far. It outlasts its sign, which the regularisation may hide."""

    level: jax.Array
    """A moving average of the log of the gradient's RMS."""
    recent: jax.Array
    """The mean of `level` over about a quarter of the run."""
    peak: jax.Array
    """The highest `level` since the first descent ended. It sinks towards the present one."""
    has_descended: jax.Array
    """1 once the first descent has ended."""
    by_fall: jax.Array
    """The evidence, from 0 to 1, of a gradient below its `recent` level."""
    by_growth: jax.Array
    """The evidence of a loss that asks for ever larger weights."""
    by_lasting_fall: jax.Array
    """The evidence of a gradient far below its `peak`."""

    @staticmethod
    def start() -> "Memorising":
        return Memorising(*jnp.zeros(len(Memorising._fields), jnp.float32))

    def after(self, level: jax.Array, signs: Signs, time: Time) -> "Memorising":
        """Raises the evidence over a thirtieth of the run. At first, every run's gradient falls."""
        has_begun = time.step > 5 + 0.03 * time.horizon
        # Trained weights end their first descent sooner, and overshoot less.
        is_late = has_begun & (time.step > 0.14 * (1 - signs.is_trained) * time.horizon)
        overshoots = signs.overshoot > 0.8 - 0.4 * signs.is_trained
        has_descended = jnp.where(is_late & overshoots, 1, self.has_descended)
        window = jnp.clip(time.horizon / 4, 1, time.step)
        recent, peak = (old + (level - old) / window for old in (self.recent, self.peak))
        peak = jnp.where(has_descended > 0, jnp.maximum(peak, level), level)
        is_noisy, has_grown = ramp(signs.coherence, -0.35, -0.2), ramp(signs.growth, 0.2, 0.4)
        pace = jnp.where(has_begun, jnp.minimum(30 / time.horizon, 0.2), 0)
        # A fit that has settled was not memorising. Trained weights lose little by their pull.
        fading = (1 - signs.is_trained) / 6

        def moved(so_far: jax.Array, sign: jax.Array, fading: ArrayLike) -> jax.Array:
            return so_far + pace * jnp.where(sign > so_far, 1, fading) * (sign - so_far)

        lasting_fall = ramp(peak - level + 0.2 * signs.is_trained, 0.45, 0.7)
        return Memorising(
            level,
            recent,
            peak,
            has_descended,
            moved(self.by_fall, is_noisy * ramp(recent - level, 0.05, 0.2), fading),
            moved(self.by_growth, ramp(-signs.radial_slope, 1.5, 1.7) * has_grown, fading=0),
            moved(self.by_lasting_fall, is_noisy * lasting_fall, fading),
        )

    def regularisation(self, epochs: jax.Array, parameters_a_step: jax.Array) -> jax.Array:
        """Returns how much to regularise, from 0 to 1.

        Epochs of 0 mean that none are stated. `parameters_a_step` is the number of trained
        parameters over the steps of the run.
        """
        epochs = jnp.where(epochs > 0, epochs, 2)
        has_room = _log_ramp(epochs * parameters_a_step, _LEAST_CAPACITY, _AMPLE_CAPACITY)
        unaided = jnp.maximum(0.8 * self.by_lasting_fall, 0.3 * self.by_growth)
        aided = has_room * jnp.maximum(self.by_fall, self.by_growth)
        return jnp.maximum(unaided * _log_ramp(epochs, 1, 2), aided * _log_ramp(epochs, 2, 8))


def _log_ramp(x: jax.Array, low: float, high: float) -> jax.Array:
    return ramp(jnp.log(jnp.maximum(x, low)), math.log(low), math.log(high))
