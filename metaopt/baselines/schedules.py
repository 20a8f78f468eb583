"""Learning-rate schedules. Pass one as any baseline's `learning_rate`.

Unlike optax's, they are told the run's length when the run starts, and it may be traced.
Steps count from 0. Past the end of the run, every schedule but the cyclic one is flat.
"""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from metaopt._util import limits
from metaopt._util.errors import MetaoptError, check_non_negative
from metaopt._util.limits import Fraction, NonNegative, Positive
from metaopt.base import Scalar, describe

__all__ = [
    "Constant",
    "CyclicCosine",
    "Exponential",
    "Linear",
    "PiecewiseLinear",
    "Schedule",
    "WarmupCosine",
    "WarmupLinear",
]


def check_rate(name: str, rate: Any) -> None:
    if not callable(rate):
        check_non_negative(name, rate)


Rate = Annotated[Any, check_rate]
"""A number that is 0 or more, a `Schedule`, or a function of the step."""


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    def __post_init__(self) -> None:
        limits.check_fields(self)

    @property
    def name(self) -> str:
        return describe(self, {"learning_rate": "lr"})

    @property
    def needs_num_steps(self) -> bool:
        return True

    @abc.abstractmethod
    def __call__(self, step: Scalar, num_steps: Scalar = None) -> jax.Array:
        """The rate at `step` of a run of `num_steps`."""


def _progress(step: Scalar, length: Scalar) -> jax.Array:
    return jnp.minimum((step + 1) / (length + 1), 1.0)


@dataclasses.dataclass(frozen=True)
class Constant(Schedule):
    learning_rate: NonNegative = 1e-3
    warmup_fraction: Fraction = 0.0

    @property
    def needs_num_steps(self) -> bool:
        return not isinstance(self.warmup_fraction, int | float) or self.warmup_fraction > 0

    def __call__(self, step: Scalar, num_steps: Scalar = None) -> jax.Array:
        warmup = 0 if num_steps is None else num_steps * self.warmup_fraction
        return self.learning_rate * _progress(step, warmup)


@dataclasses.dataclass(frozen=True)
class Linear(Schedule):
    learning_rate: NonNegative = 1e-3
    final_rate: NonNegative = 1e-6
    warmup_fraction: Fraction = 0.0

    def _between(self, progress: jax.Array) -> jax.Array:
        return self.learning_rate * (1 - progress) + self.final_rate * progress

    def __call__(self, step: Scalar, num_steps: Scalar = None) -> jax.Array:
        warmup = _progress(step, num_steps * self.warmup_fraction)
        return self._between(_progress(step, num_steps)) * warmup


@dataclasses.dataclass(frozen=True)
class Exponential(Linear):
    def _between(self, progress: jax.Array) -> jax.Array:
        return self.learning_rate ** (1 - progress) * self.final_rate**progress


@dataclasses.dataclass(frozen=True)
class _WarmupDecay(Schedule):
    """From 0 to the rate over `warmup_steps` (else `warmup_fraction` of the run), then down."""

    learning_rate: NonNegative = 1e-3
    warmup_steps: NonNegative | None = None
    end_factor: NonNegative = 0.0
    decay_steps_factor: NonNegative = 1.0
    warmup_fraction: Fraction = 0.05

    @abc.abstractmethod
    def _remaining(self, progress: jax.Array) -> jax.Array:
        """Falls from 1 to 0."""

    def __call__(self, step: Scalar, num_steps: Scalar = None) -> jax.Array:
        warmup = self.warmup_steps
        if warmup is None:
            warmup = jnp.round(num_steps * self.warmup_fraction)
        # The nudge keeps float32 from flooring 90 x 0.7 to 62.
        length = jnp.floor((num_steps - warmup) * self.decay_steps_factor * (1 + 2e-7))
        progress = jnp.clip((step - warmup) / jnp.maximum(length, 1), 0, 1)
        decayed = self.end_factor + (1 - self.end_factor) * self._remaining(progress)
        return self.learning_rate * jnp.where(step < warmup, step / jnp.maximum(warmup, 1), decayed)


@dataclasses.dataclass(frozen=True)
class WarmupLinear(_WarmupDecay):
    def _remaining(self, progress: jax.Array) -> jax.Array:
        return 1 - progress


@dataclasses.dataclass(frozen=True)
class WarmupCosine(_WarmupDecay):
    def _remaining(self, progress: jax.Array) -> jax.Array:
        return (1 + jnp.cos(jnp.pi * progress)) / 2


@dataclasses.dataclass(frozen=True)
class PiecewiseLinear(Schedule):
    """Interpolates between knots, and is flat outside them."""

    times: Sequence[Scalar]
    lrs: Sequence[Scalar]

    def __post_init__(self) -> None:
        if not all(hasattr(knots, "__len__") and len(knots) for knots in (self.times, self.lrs)):
            raise MetaoptError("times and lrs must each be a list of one or more numbers.")
        if len(self.times) != len(self.lrs):
            raise MetaoptError(
                f"times and lrs must be equally long; got {len(self.times)} and {len(self.lrs)}."
            )
        for time, rate in zip(self.times, self.lrs, strict=True):
            check_non_negative("each of times", time)
            check_non_negative("each of lrs", rate)
        known = [time for time in self.times if not isinstance(time, jax.core.Tracer)]
        if any(later <= earlier for earlier, later in itertools.pairwise(known)):
            raise MetaoptError(f"times must be strictly increasing; got {tuple(self.times)}.")

    @property
    def needs_num_steps(self) -> bool:
        return False

    def __call__(self, step: Scalar, num_steps: Scalar = None) -> jax.Array:
        times, lrs = (jnp.asarray(knots, jnp.float32) for knots in (self.times, self.lrs))
        return jnp.interp(jnp.float32(step), times, lrs)


@dataclasses.dataclass(frozen=True)
class CyclicCosine(Schedule):
    """Restarts every `period` epochs, each time lower by `decay_factor`."""

    learning_rate: NonNegative
    period: Positive
    steps_per_epoch: Positive = 1
    decay_factor: NonNegative = 0.9

    @property
    def needs_num_steps(self) -> bool:
        return False

    def __call__(self, step: Scalar, num_steps: Scalar = None) -> jax.Array:
        length = self.period * self.steps_per_epoch
        cycle, place = jnp.divmod(step, length)
        height = self.learning_rate * self.decay_factor ** jnp.float32(cycle)
        return height / 2 * (1 + jnp.cos(jnp.pi * place / length))


REGISTRY: dict[str, type[Schedule]] = {
    "constant": Constant,
    "linear": Linear,
    "exponential": Exponential,
    "warmup_linear": WarmupLinear,
    "warmup_cosine": WarmupCosine,
    "piecewise_linear": PiecewiseLinear,
    "cyclic_cosine": CyclicCosine,
}


def bind(rate: Rate, num_steps: Scalar | None) -> Any:
    """What optax takes as a rate: a number, or a function of the step alone."""
    if isinstance(rate, Schedule):
        return lambda step: jnp.float32(rate(step, num_steps))
    return rate


def needs_num_steps(rate: Rate) -> bool:
    return isinstance(rate, Schedule) and rate.needs_num_steps
