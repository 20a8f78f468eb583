"""The signal-to-noise ratio of the meta-gradient.

The particles' estimates are independent, with one mean. Their plain sum holds signal and noise.
Their sum with alternating signs holds as much noise, and no signal. So the ratio of the two sums'
squared lengths, less one, estimates |signal|^2 / |noise|^2.
"""

import jax
import jax.numpy as jnp
import numpy as np

_SKETCH_SIZE = 1024
_GRADIENT_DECAY = 0.95  # an outer optimizer's momentum and small steps average about as long
_POWER_DECAY = 0.99
_STEPS_TO_JUDGE = 100
_ONLY_NOISE, _CLEAR_SIGNAL = 0.1, 3.0
_STEPS_TO_TRUST = 20


def cancelling_weights(indices: jax.Array, count: int) -> jax.Array:
    """Weights particles 0 to `count` - 1. The weights sum to 0, and their squares to `count`."""
    mean = count % 2 / count
    return jnp.float32(1 - 2 * (indices % 2) - mean) / (np.sqrt(1 - mean**2) or 1.0)


def sketch(vector: jax.Array) -> jax.Array:
    """Maps a vector linearly to few enough numbers to send, and keeps its length on average."""
    if len(vector) <= _SKETCH_SIZE:
        return vector
    signed = vector * jax.random.rademacher(jax.random.key(0), vector.shape, vector.dtype)
    return jnp.pad(signed, (0, -len(vector) % _SKETCH_SIZE)).reshape(-1, _SKETCH_SIZE).sum(0)


class SignalToNoise:
    """It follows the ratio of the meta-gradient's moving average over about 100 outer steps."""

    def __init__(self) -> None:
        self._averages, self._powers, self._steps = np.zeros((2, 1)), np.zeros(2), 0
        self._had_signal = False

    def add(self, gradient: jax.Array, noise: jax.Array) -> None:
        if np.isfinite(sample := np.array([gradient, noise], np.float64)).all():
            self._averages = _GRADIENT_DECAY * self._averages + sample
            self._powers = _POWER_DECAY * self._powers + (self._averages**2).sum(1)
            self._steps += 1
            self._had_signal |= self._steps >= _STEPS_TO_TRUST and (self.ratio or 0) > _CLEAR_SIGNAL

    @property
    def ratio(self) -> float | None:
        """It is None without a measure of the noise, as with a single pair."""
        total, noise = self._powers
        return max(float(total / noise) - 1, 0.0) if noise else None

    @property
    def is_only_noise(self) -> bool:
        """It is false after a clear signal, when noise only means that theta has converged."""
        can_judge = self._steps >= _STEPS_TO_JUDGE and not self._had_signal
        return can_judge and self.ratio is not None and self.ratio < _ONLY_NOISE
