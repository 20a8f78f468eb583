"""The loop of `closed_loop` that finds the step size.

With g the new gradient, t the step, and sums over the whole model:

    overshoot = 4 g.lag / (the decrease that the last step predicted for its own batch)
    log limit = log limit + 2.2 / (t + 7) clip(2 (target - overshoot), 0, 1)
    rate      = schedule / sqrt(horizon + 1 / limit^2)

Four lags are about the whole way that the weights have come. While the new gradient still points
along that way, the steps have been too short, as in Prodigy (Mishchenko and Defazio, 2024). The
limit starts at a thousandth of the weights, or less in a wide model.

Trained weights overshoot while the limit is still small. Their target is 0.2, and their limit may
fall again by a factor of e. Fresh weights let the limit grow past that, and do best with steps
that overshoot, so their target rises to 1.7, and their limit may grow three times as fast.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.learned.whitened.signals import ROLES, Tensors, ramp

# A wider model responds more to the same relative step, so both fall with the root of the width.
_FIRST, _FIRST_FALLS_FROM_WIDTH = 1e-3, 144
_SMALL, _SMALL_FALLS_FROM_WIDTH = 9e-3, 60


class Limit(NamedTuple):
    """The limit on the rate. Each field is a log."""

    present: jax.Array
    """The limit now."""
    largest: jax.Array
    """The largest limit so far."""
    small: jax.Array
    """The limit below which the weights count as trained."""

    @staticmethod
    def start(tensors: Tensors, fine_tuning: jax.Array) -> "Limit":
        """The hint is 1 for trained weights, 0 for fresh ones, and NaN if nothing is stated."""
        width = _width(tensors)
        first = _FIRST * min(1, math.sqrt(_FIRST_FALLS_FROM_WIDTH / width))
        small = _SMALL * min(1, math.sqrt(_SMALL_FALLS_FROM_WIDTH / width))
        present = jnp.log(jnp.float32(jnp.where(fine_tuning == 0, 10 * first, first)))
        # Adapters count as narrow, and must be free to pass the bound.
        if_trained = min(4 * small, 2 * _SMALL)
        bound = jnp.log(jnp.float32(jnp.where(fine_tuning == 1, if_trained, small)))
        return Limit(present, present, bound)

    @property
    def is_small(self) -> jax.Array:
        """How surely the weights count as trained, from 0 to 1."""
        return ramp(self.small - self.present, 0, 0.4)

    def moved(self, overshoot: jax.Array, step: jax.Array, schedule: jax.Array) -> "Limit":
        """Takes in one step. A rate that the schedule has lowered says less about the limit."""
        is_fresh = ramp(self.present - self.small, 0, math.log(2))
        target = 0.2 + 1.5 * is_fresh
        rises = jnp.minimum(jax.nn.relu(2 * schedule * (target - overshoot)), 1 + 2 * is_fresh)
        falls = ramp(overshoot, 0.4, 0.9) * self.is_small
        present = jnp.clip(self.present + 2.2 / (step + 7) * (rises - falls), self.largest - 1, 0)
        return Limit(present, jnp.maximum(present, self.largest), self.small)


def _width(tensors: Tensors) -> float:
    """Returns the geometric mean of the hidden matrices' shorter sides. Larger ones weigh more."""
    weights = tensors.roles[ROLES.index("matrix")] * np.sqrt(tensors.entries)
    sides = np.maximum(np.minimum(tensors.inputs, tensors.outputs), 1)
    return math.exp(weights @ np.log(sides) / max(weights.sum(), 1))
