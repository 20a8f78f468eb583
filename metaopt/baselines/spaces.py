"""Search spaces: the ranges over which hyperparameters are tuned or learned."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from metaopt.base import Scalar

_LOG_OF_RESOLUTION = -16.0  # of float32, just below 1


@dataclasses.dataclass(frozen=True)
class Range:
    """Log-uniform in the value, or for a decay in one minus the value."""

    low: float
    high: float
    is_decay: bool = False

    def to_log(self, value: float) -> float:
        return math.log(1 - value if self.is_decay else value)

    def from_log(self, log: Scalar) -> jax.Array:
        # The bounds keep a learned decay from turning negative, and from rounding to 1.
        return -jnp.expm1(jnp.clip(log, _LOG_OF_RESOLUTION, 0.0)) if self.is_decay else jnp.exp(log)

    def at(self, unit: float) -> float:
        """The value that lies `unit` of the way through the range."""
        value = math.exp((1 - unit) * self.to_log(self.low) + unit * self.to_log(self.high))
        return 1 - value if self.is_decay else value


Space = dict[str, Range]

MOMENTUM = Range(0.7, 0.99, is_decay=True)
SECOND_MOMENT = Range(0.9, 0.999, is_decay=True)
WEIGHT_DECAY = Range(1e-4, 0.3)
EPSILON = Range(1e-10, 1e-4)


def around(rate: float, **others: Range) -> Space:
    """Rates within a factor of 30 of a typical one, and `others`."""
    return {"learning_rate": Range(rate / 30, rate * 30), **others}
