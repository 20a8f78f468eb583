"""Any hand-designed optimizer as a learned one, whose theta is its hyperparameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from metaopt._util.errors import check_positive
from metaopt._util.names import settings
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer
from metaopt.baselines import registry, schedules


@dataclasses.dataclass(frozen=True)
class Learnable(LearnedOptimizer):
    """A hand-designed optimizer as a learned one, whose theta is its hyperparameters.

    Theta holds the log of everything in the search space (of one minus it, for a decay). Each value
    starts at its default, or in the middle of its range where the default is zero.

    Args:
        optimizer: A name that `get` takes.
        learning_rate: The first rate. By default it is the middle of its range.
        schedule: The name of a schedule for the rate.

    Examples:
        >>> import jax
        >>> from metaopt.baselines import Learnable
        >>> lopt = Learnable("sgdm", learning_rate=0.1)
        >>> theta = lopt.init(jax.random.key(0))
        >>> sorted(theta)
        ['learning_rate', 'momentum']
        >>> print(f"{lopt.opt_fn(theta).learning_rate:.2f}")
        0.10
    """

    optimizer: str = "adam"
    learning_rate: float | None = None
    schedule: str | None = None

    # Theta is in logs, and may have to move by several decades.
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "estimator": "full_es",
        "pairs": 8,
        "sigma": 0.3,
        "outer_optimizer": "adam:beta1=0.5,beta2=0.9",
        "outer_rate": 0.2,
        "outer_steps": 200,
        "decay_steps": 200,  # Otherwise theta goes on wandering around the optimum
        "evaluate_seeds": 24,  # At a constant rate, the final loss is noisy.
    }

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
        self._start()

    def _build(self, learning_rate: Any, **options: Any) -> Optimizer:
        if self.optimizer.lower() == "piecewise_linear_adam":
            knots = schedules.PiecewiseLinear((10000, 20000), (learning_rate, learning_rate / 10))
            return registry.get(self.optimizer, **settings(knots), **options)
        options |= {"learning_rate": learning_rate, "schedule": self.schedule}
        return registry.get(self.optimizer, **options)

    def _start(self) -> dict[str, float]:
        space = registry.search_space(self.optimizer)
        defaults = settings(self._build(1.0)) | {"learning_rate": self.learning_rate}
        return {key: span.to_log(defaults.get(key) or span.at(0.5)) for key, span in space.items()}

    def init(self, key: jax.Array) -> Tree:
        return {name: jnp.float32(log) for name, log in self._start().items()}

    def opt_fn(self, theta: Tree) -> Optimizer:
        space = registry.search_space(self.optimizer)
        return self._build(**{name: space[name].from_log(log) for name, log in theta.items()})
