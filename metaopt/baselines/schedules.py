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
from metaopt._util.names import describe
from metaopt.base import Scalar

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
    """A rate as a function of the step t and the run's length T. A subclass is a dataclass.

    Examples:
        >>> from metaopt.baselines import SGD, schedules
        >>> class Halfway(schedules.Schedule):
        ...     def __call__(self, step, num_steps=None):
        ...         return 0.5 * (step < num_steps / 2)
        >>> opt = SGD(Halfway())
        >>> float(opt.update(opt.init(1.0, num_steps=10), 1.0).params)
        0.5
    """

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
        """Returns the rate at `step` of a run of `num_steps`."""


def _progress(step: Scalar, length: Scalar) -> jax.Array:
    return jnp.minimum((step + 1) / (length + 1), 1.0)


@dataclasses.dataclass(frozen=True)
class Constant(Schedule):
    """One rate, after an optional warm-up.

        lr min((t + 1) / (warmup_fraction T + 1), 1)

    Args:
        learning_rate: The peak rate.
        warmup_fraction: The share of the run over which the rate rises linearly.

    Examples:
        >>> from metaopt.baselines.schedules import Constant
        >>> schedule = Constant(1.0, warmup_fraction=1 / 3)
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 4, 9)]
        [0.25, 1.0, 1.0]
    """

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
    """A straight line from one rate to another.

        (1 - s) lr + s final_rate,  with s = (t + 1) / (T + 1)

    That is multiplied by the warm-up, min((t + 1) / (warmup_fraction T + 1), 1).

    Args:
        learning_rate: The peak rate.
        final_rate: The rate at the last step.
        warmup_fraction: The share of the run over which the rate rises linearly.

    Examples:
        >>> from metaopt.baselines.schedules import Linear
        >>> schedule = Linear(1.0, final_rate=0.5)
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 4, 9)]
        [0.95, 0.75, 0.5]
    """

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
    """A geometric path from one rate to another.

        lr^(1 - s) final_rate^s,  with s = (t + 1) / (T + 1)

    That is multiplied by the warm-up, min((t + 1) / (warmup_fraction T + 1), 1).

    Args:
        learning_rate: The peak rate.
        final_rate: The rate at the last step.
        warmup_fraction: The share of the run over which the rate rises linearly.

    Examples:
        >>> from metaopt.baselines.schedules import Exponential
        >>> schedule = Exponential(1.0, final_rate=0.01)
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 4, 9)]
        [0.63, 0.1, 0.01]
    """

    def _between(self, progress: jax.Array) -> jax.Array:
        return self.learning_rate ** (1 - progress) * self.final_rate**progress


@dataclasses.dataclass(frozen=True)
class _WarmupDecay(Schedule):
    """A rate that rises from 0 during a warm-up, and then falls."""

    learning_rate: NonNegative = 1e-3
    warmup_steps: NonNegative | None = None
    end_factor: NonNegative = 0.0
    decay_steps_factor: NonNegative = 1.0
    warmup_fraction: Fraction = 0.05

    @abc.abstractmethod
    def _remaining(self, progress: jax.Array) -> jax.Array:
        """Returns the share of the fall that remains, from 1 down to 0."""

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
    """A rate that rises from 0, and then falls linearly.

        lr (end_factor + (1 - end_factor) (1 - s)),  as s goes from 0 to 1 after the warm-up

    Args:
        learning_rate: The peak rate.
        warmup_steps: The length of the warm-up. It overrides `warmup_fraction`.
        end_factor: The last rate, as a share of the peak.
        decay_steps_factor: The share of the steps after the warm-up over which the rate falls.
        warmup_fraction: The share of the run over which the rate rises linearly.

    Examples:
        >>> from metaopt.baselines.schedules import WarmupLinear
        >>> schedule = WarmupLinear(1.0, warmup_steps=4)
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 2, 4, 8)]
        [0.0, 0.5, 1.0, 0.2]
    """

    def _remaining(self, progress: jax.Array) -> jax.Array:
        return 1 - progress


@dataclasses.dataclass(frozen=True)
class WarmupCosine(_WarmupDecay):
    """A rate that rises from 0, and then falls along half a cosine.

        lr (end_factor + (1 - end_factor) (1 + cos(pi s)) / 2)

    s goes from 0 to 1 after the warm-up.

    Args:
        learning_rate: The peak rate.
        warmup_steps: The length of the warm-up. It overrides `warmup_fraction`.
        end_factor: The last rate, as a share of the peak.
        decay_steps_factor: The share of the steps after the warm-up over which the rate falls.
        warmup_fraction: The share of the run over which the rate rises linearly.

    Examples:
        >>> from metaopt.baselines.schedules import WarmupCosine
        >>> schedule = WarmupCosine(1.0, warmup_steps=3)
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 3, 5, 9)]
        [0.0, 1.0, 0.75, 0.0]
    """

    def _remaining(self, progress: jax.Array) -> jax.Array:
        return (1 + jnp.cos(jnp.pi * progress)) / 2


@dataclasses.dataclass(frozen=True)
class PiecewiseLinear(Schedule):
    """Interpolates between knots, and is flat outside them.

    Args:
        times: The steps of the knots, increasing.
        lrs: The rate at each knot.

    Examples:
        >>> from metaopt.baselines.schedules import PiecewiseLinear
        >>> schedule = PiecewiseLinear(times=(2, 6), lrs=(1.0, 0.0))
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 4, 9)]
        [1.0, 0.5, 0.0]
    """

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
    """Half a cosine from the rate to 0, which restarts, each time lower.

    Args:
        learning_rate: The first cycle's peak.
        period: The length of a cycle, in epochs.
        steps_per_epoch: The length of an epoch.
        decay_factor: Each peak, as a share of the one before.

    Examples:
        >>> from metaopt.baselines.schedules import CyclicCosine
        >>> schedule = CyclicCosine(1.0, period=4)
        >>> [round(float(schedule(step, num_steps=9)), 2) for step in (0, 2, 4)]
        [1.0, 0.5, 0.9]

    References:
        Loshchilov and Hutter, SGDR: Stochastic Gradient Descent with Warm Restarts, 2017.
    """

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
    """Returns the rate as optax takes it: a number, or a function of the step alone."""
    if isinstance(rate, Schedule):
        return lambda step: jnp.float32(rate(step, num_steps))
    return rate


def needs_num_steps(rate: Rate) -> bool:
    return isinstance(rate, Schedule) and rate.needs_num_steps
