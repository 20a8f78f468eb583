"""A recipe turned into objects, and checked, before anything is compiled."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import baselines
from metaopt._config import settings, specs
from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError, unknown
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer
from metaopt.baselines.schedules import PiecewiseLinear
from metaopt.estimators import Estimator
from metaopt.estimators.resolve import estimator_of
from metaopt.learned import resolve, versions, weights
from metaopt.outer_train import defaults, pins
from metaopt.outer_train.episodes import Horizons, Objective
from metaopt.outer_train.recipe import Recipe
from metaopt.tasks import TaskFamily
from metaopt.tasks.checks import check_objective
from metaopt.tasks.resolve import families_of

DEFAULT_ARCHITECTURE = "eigen"
_MEMBERS_ASKED = 64


@dataclasses.dataclass(frozen=True)
class Problem:
    recipe: Recipe
    architecture: LearnedOptimizer
    theta_shapes: Tree
    first_theta: Tree
    """None, to draw it from the seed."""
    families: list[TaskFamily]
    estimators: list[Estimator]
    """For each family, since a whole episode's length may be the family's own."""
    objective: Objective
    outer_optimizer: Optimizer
    teacher: Optimizer | None
    has_users_tasks: bool
    """Whether any task came as an object or from a Python file."""

    def start(self) -> Tree:
        """The starting weights."""
        if self.first_theta is not None:
            return self.first_theta
        return jax.device_get(jax.jit(self.architecture.init)(jax.random.key(self.recipe.seed)))

    def split(self, theta: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trainable leaves and the frozen ones, by path."""
        leaves = trees.by_path(theta)
        frozen = {k: v for k, v in leaves.items() if any(text in k for text in self.recipe.frozen)}
        return {k: v for k, v in leaves.items() if k not in frozen}, frozen

    def join(self, trainable: dict[str, Any], frozen: dict[str, Any]) -> Tree:
        return trees.from_paths(self.theta_shapes, trainable | frozen)


def always_tells_epochs(problem: Problem) -> bool:
    """Whether theta never meets a run of unknown epochs, as it may in its user's own loop."""

    def tells(family: TaskFamily) -> bool:
        def epochs(key: jax.Array) -> Any:
            return family.task(family.sample(key)).facts(1).epochs

        members = jax.random.split(jax.random.key(0), _MEMBERS_ASKED)
        return bool(jnp.isfinite(jax.jit(jax.vmap(epochs))(members)).all())

    return weights.reads_epochs(problem.architecture) and all(map(tells, problem.families))


def build(source: Any, overrides: dict[str, Any], folder: Path | None = None) -> Problem:
    """`optimizer`, `estimator`, `teacher` and `tasks` may be objects; the recipe then records their
    names. What is left unset comes from the run in `folder`, or else from `defaults`."""
    given, recorded = split_objects(overrides)
    recipe = defaults.continued(source, recorded, folder)

    optimizer = given.get("optimizer", recipe.optimizer)
    architecture = None if optimizer is None else resolve.architecture(optimizer)
    recipe = _with_versions(recipe, architecture)
    architecture, first_theta = _start(architecture, recipe.init_from)
    weights.stored_options(architecture)  # fails now, and not at the first checkpoint
    recipe = defaults.for_architecture(recipe, architecture)
    estimator_source = given.get("estimator", recipe.estimator)
    estimator = estimator_of(estimator_source, window=recipe.window, sigma=recipe.sigma)
    sources = given.get("tasks", recipe.tasks)
    families = families_of(sources)
    recipe = defaults.for_tasks(recipe, families, estimator)
    teacher = given["teacher"] if isinstance(given.get("teacher"), Optimizer) else recipe.teacher
    problem = Problem(
        recipe,
        architecture,
        jax.eval_shape(lambda: architecture.init(jax.random.key(0))),
        first_theta,
        families,
        estimators=[_estimator(estimator_source, recipe, family) for family in families],
        objective=Objective(recipe.objective, recipe.split, recipe.metric, recipe.final_batches),
        outer_optimizer=_outer_optimizer(recipe),
        teacher=None if teacher is None else resolve.optimizer(teacher).build(),
        has_users_tasks=any(map(_is_users_code, sources)),
    )
    _check_frozen(problem)
    for family in problem.families:
        check_objective(family, recipe.split, recipe.metric)
    return problem


def split_objects(overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that may be objects, and all values as a recipe records them."""
    single = {"optimizer", "estimator", "init_from", "teacher"}
    return settings.split_objects(overrides, single, listed={"tasks"})


def _estimator(source: str | Estimator, recipe: Recipe, family: TaskFamily) -> Estimator:
    horizons = Horizons.of(recipe, family)
    stagger = horizons.shortest if recipe.horizon_growth_steps else horizons.longest
    estimator = estimator_of(source, window=recipe.window, sigma=recipe.sigma, stagger=stagger)
    return estimator.for_episodes_up_to(horizons.longest + 1)


def _is_users_code(source: files.PathLike | TaskFamily) -> bool:
    if isinstance(source, TaskFamily):
        return True
    return specs.python_file(specs.parse(os.fspath(source)).target) is not None


def _with_versions(recipe: Recipe, architecture: LearnedOptimizer | None) -> Recipe:
    def starting_from(version: int) -> Recipe:
        pinned = pins.pinned(recipe, "init_from", version)
        if pinned.init_from != recipe.init_from:
            _check_parts(recipe.frozen, _start(architecture, pinned.init_from)[1])
        return pinned

    return pins.pinned(versions.newest_that_fits(starting_from), "teacher", versions.NEWEST)


def _start(
    architecture: LearnedOptimizer | None, init_from: str | None
) -> tuple[LearnedOptimizer, Tree]:
    if init_from is None:
        return architecture or resolve.architecture(DEFAULT_ARCHITECTURE), None
    stored = resolve.stored_weights(specs.parse(init_from), architecture)
    return stored.architecture, stored.theta


def outer_schedule(recipe: Recipe) -> PiecewiseLinear:
    rate = recipe.outer_rate
    if not recipe.decay_steps:
        return PiecewiseLinear((0,), (rate,))
    knots = recipe.decay_steps * np.array([0, 0.03, 1]), rate * np.array([0.05, 1, 0.05])
    return PiecewiseLinear(*(tuple(row.tolist()) for row in knots))


def _outer_optimizer(recipe: Recipe) -> Optimizer:
    name, options = specs.parse(recipe.outer_optimizer)
    rate = outer_schedule(recipe) if recipe.decay_steps else recipe.outer_rate
    optimizer = baselines.get(name, **{"learning_rate": rate} | options)
    if optimizer.needs_num_steps or optimizer.gradients_per_step > 1 or optimizer.averages_params:
        raise MetaoptError(
            f"outer_optimizer cannot be {recipe.outer_optimizer}: it must need no horizon (set "
            "decay_steps for a schedule), no second gradient and no averaging."
        )
    return optimizer


def _check_parts(frozen: tuple[str, ...], theta: Tree) -> None:
    paths = list(trees.by_path(theta))
    for text in frozen:
        if not any(text in path for path in paths):
            raise unknown("part of theta in frozen:", text, {path.split("/")[0] for path in paths})


def _check_frozen(problem: Problem) -> None:
    _check_parts(problem.recipe.frozen, problem.theta_shapes)
    if not problem.split(problem.theta_shapes)[0]:
        raise MetaoptError(
            "There is nothing to meta-train: theta is empty, or all of it is frozen."
        )
