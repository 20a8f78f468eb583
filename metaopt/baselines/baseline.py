"""What the hand-designed optimizers share: checked settings, a name, a rate, a search space."""

import abc
import dataclasses
import re
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from metaopt._util import limits
from metaopt._util.names import describe, settings
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.spaces import Space

TINY = 1e-35
"""This keeps a square root away from 0, where it has no derivative. Any usual epsilon dwarfs it."""

_LARGEST_GRADIENT = 1e15
_SECOND_MOMENTS = {
    optax.ScaleByAdamState: "nu",
    optax.ScaleByRmsState: "nu",
    type(jax.eval_shape(optax.scale_by_rms(bias_correction=True).init, ())): "nu",
    optax.contrib.ScaleByAdemamixState: "nu",
    optax.contrib.ProdigyState: "exp_avg_sq",
}
# These options are left out of a name when unset, since stored results hold names without them.
_UNUSED_OPTIONS = re.compile("_(embedding|outer)ratefactorNone|_onesidedembeddingsFalse")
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


def norm(x: jax.Array) -> jax.Array:
    """Returns a Euclidean norm that neither overflows nor is 0, and always has a derivative."""
    unit = jax.lax.stop_gradient(jnp.maximum(jnp.max(jnp.abs(x)), 1.0))
    return unit * jnp.sqrt(jnp.sum(jnp.abs(x / unit) ** 2) + TINY)


def bounded(grad: jax.Array) -> jax.Array:
    """Cuts finite entries down to where a sum of their squares still fits in float32."""
    return jnp.where(jnp.isinf(grad), grad, jnp.clip(grad, -_LARGEST_GRADIENT, _LARGEST_GRADIENT))


def with_positive_second_moments(
    rule: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Keeps an entry with no gradient from giving NaN, at epsilon 0 or in a meta-gradient."""
    rule = optax.with_extra_args_support(rule)

    def floor(node: Any) -> Any:
        if not (name := _SECOND_MOMENTS.get(type(node))):
            return node
        floored = jax.tree.map(lambda moment: jnp.maximum(moment, TINY), getattr(node, name))
        return node._replace(**{name: floored})

    def update(
        grads: Tree, state: optax.OptState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, optax.OptState]:
        state = jax.tree.map(floor, state, is_leaf=lambda node: type(node) in _SECOND_MOMENTS)
        return rule.update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(rule.init, update)


def conjugate() -> optax.GradientTransformation:
    """Turns `jax.grad` of a real loss into the direction of steepest ascent, its conjugate."""
    return optax.stateless(lambda grad, params: jax.tree.map(jnp.conj, grad))


@dataclasses.dataclass(frozen=True)
class Baseline(Optimizer):
    """A hand-designed optimizer. Its fields are its settings, and continuous ones may be traced."""

    space: ClassVar[Space]
    """The ranges that `search_space` returns."""

    def __post_init__(self) -> None:
        limits.check_fields(self)

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        """Returns the options with which a benchmark tries a rate: warm-up, then decay to zero."""
        return {"learning_rate": schedules.WarmupLinear(learning_rate)}

    @property
    def name(self) -> str:
        return _UNUSED_OPTIONS.sub("", describe(self, _SHORT_NAMES))

    @property
    def needs_num_steps(self) -> bool:  # type: ignore[override]
        return schedules.needs_num_steps(self._rate())

    def _rate(self) -> schedules.Rate:
        return settings(self)["learning_rate"]

    def _others(self, *omitted: str) -> dict[str, Any]:
        """Returns the settings other than the learning rate and those named."""
        return {k: v for k, v in settings(self).items() if k not in ("learning_rate", *omitted)}

    def _with_decay_mask(self, name: str, *omitted: str) -> dict[str, Any]:
        """Returns `_others`, in which the mask `name` spares vectors if a layout was given."""
        options = self._others(*omitted)
        return options | {name: roles.decayed(self.layout, options.get(name))}

    @abc.abstractmethod
    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        """Builds the rule, for a rate as optax takes it."""

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rule = with_positive_second_moments(self._rule(schedules.bind(self._rate(), num_steps)))
        return optax.chain(conjugate(), rule) if self.accepts_complex else rule
