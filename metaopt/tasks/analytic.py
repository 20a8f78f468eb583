"""Quadratics and classic test functions. Each has its least value at 0."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.tasks import checks
from metaopt.tasks.base import LossOutput, Task, TaskFamily, log_uniform

_LARGEST_QUADRATIC = 8192


def quadratic(x: jax.Array, condition: Any) -> jax.Array:
    """The curvatures fall from 1 to 1 / condition, along randomly rotated axes."""
    rotation = np.linalg.qr(np.random.RandomState(0).randn(x.size, x.size))[0].astype(np.float32)
    curvatures = condition ** -jnp.linspace(0, 1, x.size, dtype=x.dtype)
    return jnp.sum(curvatures * (rotation @ (x - 1)) ** 2) / 2


def rosenbrock(x: jax.Array, condition: Any) -> jax.Array:
    return jnp.mean(condition * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rastrigin(x: jax.Array, condition: Any) -> jax.Array:
    return jnp.mean(x**2 + 5 * jnp.log10(condition) * (1 - jnp.cos(2 * jnp.pi * x)))


def ackley(x: jax.Array, condition: Any) -> jax.Array:
    bowl = -jnp.expm1(-0.2 * jnp.sqrt(jnp.mean(x**2) + 1e-12))
    return 10 * jnp.log10(condition) * bowl + jnp.e - jnp.exp(jnp.mean(jnp.cos(2 * jnp.pi * x)))


@dataclasses.dataclass(frozen=True)
class Analytic(TaskFamily):
    """Members differ in difficulty, in the scale of the start, and in the noise on the point."""

    function: Callable[[jax.Array, Any], jax.Array]
    """The loss, as a function of the point and of a condition number that sets its difficulty."""
    size: int
    """The number of coordinates."""
    width: float = 1.0
    """The factor on `size`."""
    name: str = "task"

    def __post_init__(self) -> None:
        checks.check_width(self.width)
        if self.function is quadratic and self.size * self.width > _LARGEST_QUADRATIC:
            raise MetaoptError(
                f"width must be at most {_LARGEST_QUADRATIC / self.size:g} for the quadratic, "
                f"whose matrix is dense; got {self.width}."
            )

    def summary(self) -> str:
        return f"the {self.function.__name__} function, at a noisy point"

    def sample(self, key: jax.Array) -> Tree:
        unit = jax.random.uniform(key, (3,), jnp.float32)
        ranges = (10.0, 1000.0), (0.3, 3.0), (0.003, 0.1)
        return tuple(log_uniform(u, *bounds) for u, bounds in zip(unit, ranges, strict=True))

    def task(self, values: Tree) -> Task:
        return _Member(self, *values)

    def representative(self) -> Task:
        return self.task((100.0, 1.0, 0.01))


class _Member(Task):
    def __init__(self, family: Analytic, condition: Any, init_scale: Any, noise: Any) -> None:
        self.function, self.name = family.function, family.name
        self.shape = (max(round(family.size * family.width), 2),)
        self.condition, self.init_scale, self.noise = condition, init_scale, noise

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        return {"x": self.init_scale * jax.random.normal(key, self.shape, jnp.float32)}, None

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        return self.noise * jax.random.normal(key, (1, *self.shape), jnp.float32)

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        return self.function(params["x"] + batch[0], self.condition), (None, {})
