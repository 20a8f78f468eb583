"""Search spaces: the ranges over which hyperparameters are tuned or learned."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from metaopt.base import Scalar
from metaopt.baselines import roles
from metaopt.layout import View

_LOG_OF_RESOLUTION = -16.0  # float32 cannot tell a smaller gap from 1.
_KNEE = 1 / 300

Setting = bool | int | float | str | None


@dataclasses.dataclass(frozen=True)
class Range:
    """A range that is log-uniform in the value, or for a decay rate in one minus the value."""

    low: float
    high: float
    is_decay: bool = False

    def to_log(self, value: float) -> float:
        return math.log(1 - value if self.is_decay else value)

    def from_log(self, log: Scalar) -> jax.Array:
        # The bounds keep a learned decay from turning negative, and from rounding to 1.
        return -jnp.expm1(jnp.clip(log, _LOG_OF_RESOLUTION, 0.0)) if self.is_decay else jnp.exp(log)

    def at(self, unit: float) -> float:
        """Returns the value that lies `unit` of the way through the range."""
        value = math.exp((1 - unit) * self.to_log(self.low) + unit * self.to_log(self.high))
        return 1 - value if self.is_decay else value


@dataclasses.dataclass(frozen=True)
class Interval(Range):
    """A range with a first guess. If it starts at 0, it is log-uniform in value + `high` / 300."""

    start: float | None = None
    """The first guess. By default it is the middle of the range."""
    is_total: bool = False
    """Whether the bounds are on rate x weight decay x steps, whose best value varies less."""

    @property
    def _offset(self) -> float:
        return self.high * _KNEE if self.low == 0 and not self.is_decay else 0.0

    @property
    def log_width(self) -> float:
        return self.to_log(self.high) - self.to_log(self.low)

    def to_log(self, value: float) -> float:
        return super().to_log(value + self._offset)

    def at(self, unit: float) -> float:
        """Rounds the value to three digits, so that what is printed is what ran."""
        if not 0 < unit < 1:
            return self.low if unit <= 0 else self.high
        value = super().at(unit) - self._offset
        value = round(1 - rounded(1 - value), 12) if self.is_decay else rounded(value)
        return min(max(value, self.low), self.high)

    def unit_of(self, value: float) -> float:
        return (self.to_log(value) - self.to_log(self.low)) / self.log_width


@dataclasses.dataclass(frozen=True)
class Choice:
    """A list of values, of which the first is the first guess. Each compiles its own program."""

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
    """Returns rates within a factor of 30 of a typical one, and `others`."""
    return {"learning_rate": Range(rate / 30, rate * 30), **others}


# The rest is the benchmark's full search, whose ranges are wide enough that winners lie inside.

TOTAL_DECAY = Interval(0.0, 100.0, start=1.0, is_total=True)
_OUTER_RATE = Interval(0.01, 100.0, start=1.0)
_EMBEDDINGS_TO_ADAM = Choice((1.0, None))
_EMBEDDINGS_TO_MATRIX_RULE = Choice((None, 1.0))


def rates(start: float) -> Interval:
    """Returns a range of learning rates that reaches low enough for fine-tuning."""
    return Interval(rounded(start / 2000), rounded(start * 100), start=start)


def _momentum(start: float, low: float = 0.0) -> Interval:
    return Interval(low, 0.995, is_decay=True, start=start)


def _second_moment(start: float) -> Interval:
    return Interval(0.0, 0.9999, is_decay=True, start=start)


def for_options(defaults: Mapping[str, Any]) -> dict[str, Range | Choice]:
    """Returns what is tuned besides the rate, for any optimizer with these default arguments."""
    space: dict[str, Range | Choice] = {
        "weight_decay": TOTAL_DECAY,
        "outer_rate_factor": _OUTER_RATE,
    }
    for key, default in defaults.items():
        if isinstance(default, float) and 0 < default < 1:
            if key in ("b1", "beta1", "momentum"):
                space[key] = _momentum(min(default, 0.95))
            elif key in ("b2", "beta2", "decay"):
                space[key] = _second_moment(min(default, 0.99))
    return space


_Changes = Mapping[str, Range | Choice | None]
"""What an optimizer's search has besides `for_options`. None takes a dimension away."""

_MUON: _Changes = {"embedding_rate_factor": _EMBEDDINGS_TO_ADAM, "b1": None, "b2": Choice((0.95,))}
_KRONECKER: _Changes = {
    "embedding_rate_factor": _EMBEDDINGS_TO_ADAM,
    "shampoo_beta": _second_moment(0.95),
    "block_size": Choice((1024,)),
    "one_sided_embeddings": Choice((True,)),
}
_SCHEDULE_FREE: _Changes = {"b1": _momentum(0.9, low=0.1)}  # Its average divides by b1.
# In these, weight decay joins the gradient or meets a rate that the rule finds, so it is no total.
_COUPLED_DECAY = Interval(0.0, 0.01, start=1e-5)
_PARTICULAR: dict[str, _Changes] = {
    "muon": _MUON,
    "normuon": _MUON,
    "shampoo": _KRONECKER,
    # These two start at their authors' betas, and rotate embeddings too, as their authors do.
    "soap": {
        **_KRONECKER,
        "embedding_rate_factor": _EMBEDDINGS_TO_MATRIX_RULE,
        "b1": _momentum(0.95),
        "b2": _second_moment(0.95),
    },
    "kl_shampoo": {
        **_KRONECKER,
        "embedding_rate_factor": _EMBEDDINGS_TO_MATRIX_RULE,
        "b2": Choice((0.98,)),  # Only the Adam that takes the vectors reads it.
        "shampoo_beta": _second_moment(0.98),
        "initial_eigenvalue": Interval(1e-6, 10.0, start=0.1),
    },
    "splus": {**_KRONECKER, "b2": None, "average_decay": _second_moment(0.9)},
    "schedule_free_adamw": _SCHEDULE_FREE,
    "schedule_free_sgd": {**_SCHEDULE_FREE, "outer_rate_factor": None},
    "sam": {"rho": Interval(0.001, 1.0, start=0.05)},
    "ademamix": {
        "b3": Interval(0.9, 0.99999, is_decay=True, start=0.9999),
        "alpha": Interval(0.3, 30.0, start=5.0),
    },
    "adafactor": {"decay_rate": Interval(0.2, 1.0, start=0.8)},
    "adagrad": {"initial_accumulator_value": Interval(1e-10, 10.0, start=0.1)},
    "yogi": {"eps": Interval(1e-10, 0.1, start=1e-3)},
    "heavy_ball": {"weight_decay": _COUPLED_DECAY},
    "nesterov": {"weight_decay": _COUPLED_DECAY},
    "lars": {"weight_decay": Interval(0.0, 0.1, start=1e-4)},
    "prodigy": {"weight_decay": Interval(0.0, 3.0, start=0.01)},
}


def for_built_in(name: str, defaults: Mapping[str, Any], usual: Space) -> Dimensions:
    """Returns the full search of a named optimizer, given its defaults and its `search_space`."""
    rate = rates(rounded(usual["learning_rate"].at(0.5) / 2))
    space = {"learning_rate": rate, **for_options(defaults), **_PARTICULAR.get(name, {})}
    return {key: span for key, span in space.items() if span is not None}


def for_model(space: Dimensions, views: Sequence[View]) -> Dimensions:
    """Drops what makes no difference to this model, so that no trial is spent on it."""
    found = {view.role for view in views}
    idle: list[Range | Choice] = []
    if not found & roles.EMBEDDING_ROLES:
        idle += [_EMBEDDINGS_TO_ADAM, _EMBEDDINGS_TO_MATRIX_RULE]
    if found <= roles.OUTER_ROLES or not found & roles.OUTER_ROLES:
        idle.append(_OUTER_RATE)
    return {key: span for key, span in space.items() if not any(span is one for one in idle)}
