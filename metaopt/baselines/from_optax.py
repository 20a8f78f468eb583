"""Any optax transformation as a `base.Optimizer`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import optax

from metaopt._util import limits
from metaopt._util.errors import MetaoptError, construct
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import schedules
from metaopt.baselines.baseline import with_positive_second_moments
from metaopt.baselines.schedule_free import counting_from_zero

_LEFT_OUT = ("schedule_free", "optimistic_adam")  # One is a wrapper, and one is deprecated.
_NEED_LOSS = ("polyak_sgd", "momo", "momo_adam")
_UNSUPPORTED = {"dpsgd": "a gradient per example", "sophia": "Hessian-vector products"}
# A line search would evaluate the loss many times a step, at no charge.
_DEFAULTS: dict[str, dict[str, Any]] = {"lbfgs": {"linesearch": None}, "noisy_sgd": {"key": 0}}
# optax declares no limits. These options mean the same in all of its optimizers that have them.
_LIMITS = {
    "learning_rate": schedules.Rate,
    "nesterov": limits.Flag,
    **dict.fromkeys(("b1", "b2", "b3", "beta1", "beta2", "decay", "momentum"), limits.Decay),
    **dict.fromkeys(("alpha", "eps", "eps_root", "rho", "weight_decay"), limits.NonNegative),
}


class OptaxOptimizer(Optimizer):
    """Any optax transformation as a `base.Optimizer`.

    Args:
        transformation: The update rule. The loss, when it is given, reaches it as `value`.
        name: The name that results and logs use.

    Examples:
        >>> import optax
        >>> from metaopt.baselines import OptaxOptimizer
        >>> opt = OptaxOptimizer(optax.sgd(0.1))
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.51
    """

    def __init__(self, transformation: optax.GradientTransformation, name: str = "Optax") -> None:
        if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
            raise MetaoptError(f"Expected an optax transformation; got {transformation!r}.")
        self._transformation, self._name = transformation, name

    @property
    def name(self) -> str:
        return self._name

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        return self._transformation


def refuse_unsupported(name: str) -> None:
    if need := _UNSUPPORTED.get(name):
        raise MetaoptError(f"optax's {name} needs {need}, which the loop lacks.")


def factories() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Returns the optimizers of `optax` and `optax.contrib`, by name."""
    return {
        name: function
        for module in (optax.contrib, optax)
        for name, function in vars(module).items()
        if (inspect.isfunction(function) or isinstance(function, functools.partial))
        and (name in _NEED_LOSS or "learning_rate" in inspect.signature(function).parameters)
        and name not in (*_LEFT_OUT, *_UNSUPPORTED)
        and not name.startswith(("scale_by", "_"))
    }


@dataclasses.dataclass
class NamedOptax(Optimizer):
    """An optimizer of `optax` or `optax.contrib` that `get` built by name."""

    factory_name: str
    """The name of the optax function."""
    options: dict[str, Any]
    """The arguments for that function. Each may be a `Schedule`."""

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            if value is not None:
                limits.check(name, value, _LIMITS.get(name))
        self.needs_loss = self.factory_name in _NEED_LOSS
        self.needs_num_steps = schedules.needs_num_steps(self.options.get("learning_rate"))
        self.averages_params = self.factory_name.startswith("schedule_free")
        self.rule(1)  # A wrong option is reported now, and not at the first step.

    @property
    def name(self) -> str:
        labels = (f"{key}{getattr(value, 'name', value)}" for key, value in self.options.items())
        return "_".join([self.factory_name, *labels])

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        options = {key: schedules.bind(value, num_steps) for key, value in self.options.items()}
        if self.factory_name == "polyak_sgd" and "learning_rate" in options:
            options["scaling"] = options.pop("learning_rate")
        if self.factory_name == "rprop" and callable(rate := options.get("learning_rate")):
            # Its rate is only where the step sizes start, so a schedule scales the result.
            rprop = construct("rprop", optax.rprop, options | {"learning_rate": 1.0})
            return optax.chain(rprop, optax.scale_by_schedule(rate))
        options = _DEFAULTS.get(self.factory_name, {}) | options
        rule = construct(self.factory_name, factories()[self.factory_name], options)
        rule = with_positive_second_moments(rule)
        return counting_from_zero(rule) if self.averages_params else rule

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        if self.averages_params:
            return optax.contrib.schedule_free_eval_params(rule_state, params)
        return params
