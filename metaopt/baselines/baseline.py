"""What the hand-designed optimizers share: checked settings, a name, a rate, a search space."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from metaopt._util import errors
from metaopt.base import Optimizer, Scalar, describe, settings
from metaopt.baselines import schedules
from metaopt.baselines.spaces import Space

_CHECKS_BY_KIND: dict[Callable[[str, Any], None], str] = {
    schedules.check_rate: "learning_rate",
    errors.check_decay: "b1 b2 b3 beta1 beta2 decay momentum shampoo_beta",
    errors.check_non_negative: "alpha clipping_threshold decay_offset decay_rate eps eps_root "
    "epsilon epsilon_root initial_accumulator_value min_norm rho threshold trust_coefficient "
    "weight_decay weight_decay_rate",
    errors.check_count: "block_size min_dim_size_to_factor ns_steps update_every",
    errors.check_flag: "factored multiply_by_parameter_scale nesterov",
}
_CHECKS = {name: check for check, names in _CHECKS_BY_KIND.items() for name in names.split()}
_SHORT_NAMES = {
    "learning_rate": "lr",
    "momentum": "m",
    "beta1": "b1",
    "beta2": "b2",
    "epsilon": "eps",
    "epsilon_root": "epsroot",
    "decay": "d",
    "weight_decay": "wd",
}


def check_setting(name: str, value: Any) -> None:
    """Checks a hyperparameter by what its name means."""
    if name in _CHECKS:
        _CHECKS[name](name, value)


def conjugate() -> optax.GradientTransformation:
    """`jax.grad` of a real loss is the conjugate of the direction of steepest ascent."""
    return optax.stateless(lambda grad, params: jax.tree.map(jnp.conj, grad))


@dataclasses.dataclass(frozen=True)
class Baseline(Optimizer):
    """A subclass is a dataclass of settings, any continuous one of which may be traced."""

    space: ClassVar[Space]
    _special_checks: ClassVar[dict[str, Callable[[str, Any], None]]] = {}
    _may_be_none: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, value in settings(self).items():
            if not (value is None and name in self._may_be_none):
                self._special_checks.get(name, check_setting)(name, value)

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        """The options with which a benchmark tries a peak rate: warm-up, then decay to zero."""
        return {"learning_rate": schedules.WarmupLinear(learning_rate)}

    @property
    def name(self) -> str:
        return describe(self, _SHORT_NAMES)

    @property
    def needs_num_steps(self) -> bool:  # type: ignore[override]
        return schedules.needs_num_steps(self._rate())

    def _rate(self) -> Any:
        return settings(self)["learning_rate"]

    def _others(self, *omitted: str) -> dict[str, Any]:
        return {k: v for k, v in settings(self).items() if k not in ("learning_rate", *omitted)}

    @abc.abstractmethod
    def _rule(self, rate: Any) -> optax.GradientTransformation:
        """The rule, for a rate as optax takes it."""

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rule = self._rule(schedules.bind(self._rate(), num_steps))
        return optax.chain(conjugate(), rule) if self.accepts_complex else rule
