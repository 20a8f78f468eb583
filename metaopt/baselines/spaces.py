"""Search spaces: the ranges over which hyperparameters are tuned or learned."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from metaopt.base import Scalar

_LOG_OF_RESOLUTION = -16.0  # of float32, just below 1
_KNEE = 1 / 300

Setting = bool | int | float | str | None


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


@dataclasses.dataclass(frozen=True)
class Interval(Range):
    """A range with a first guess. One from 0 is log-uniform in the value plus `high` / 300."""

    start: float | None = None
    """Default: the middle."""
    is_total: bool = False
    """For weight decay: the bounds are on rate x decay x steps, whose best value varies less."""

    @property
    def _offset(self) -> float:
        return self.high * _KNEE if self.low == 0 and not self.is_decay else 0.0

    @property
    def log_width(self) -> float:
        return self.to_log(self.high) - self.to_log(self.low)

    def to_log(self, value: float) -> float:
        return super().to_log(value + self._offset)

    def at(self, unit: float) -> float:
        """To three digits, so that what is printed is what ran."""
        if not 0 < unit < 1:
            return self.low if unit <= 0 else self.high
        value = super().at(unit) - self._offset
        value = round(1 - rounded(1 - value), 12) if self.is_decay else rounded(value)
        return min(max(value, self.low), self.high)

    def unit_of(self, value: float) -> float:
        return (self.to_log(value) - self.to_log(self.low)) / self.log_width


@dataclasses.dataclass(frozen=True)
class Choice:
    """Values that are not traced: each compiles its own program. The first is the first guess."""

    values: tuple[Setting, ...]

    def at(self, unit: float) -> Setting:
        return self.values[min(int(unit * len(self.values)), len(self.values) - 1)]


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


Space = dict[str, Range]
Dimensions = Mapping[str, Range | Choice]

MOMENTUM = Range(0.7, 0.99, is_decay=True)
SECOND_MOMENT = Range(0.9, 0.999, is_decay=True)
WEIGHT_DECAY = Range(1e-4, 0.3)
EPSILON = Range(1e-10, 1e-4)


def around(rate: float, **others: Range) -> Space:
    """Rates within a factor of 30 of a typical one, and `others`."""
    return {"learning_rate": Range(rate / 30, rate * 30), **others}
