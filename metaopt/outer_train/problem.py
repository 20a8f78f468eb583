"""Turns a recipe into objects, and checks them, before anything slow is compiled."""

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from metaopt import baselines
from metaopt._config import settings, specs
from metaopt._cpu import route
from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError, unknown
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer
from metaopt.baselines.schedules import PiecewiseLinear
from metaopt.estimators import Estimator
from metaopt.estimators.resolve import estimator_of
from metaopt.learned import resolve, weights
from metaopt.outer_train import recipe as recipes
from metaopt.outer_train.episodes import Objective
from metaopt.outer_train.history import UNSEEN_ROWS, Rows
from metaopt.outer_train.recipe import Horizons, Recipe, ResolvedRecipe
from metaopt.tasks import TaskFamily, held_out, registry, scale
from metaopt.tasks.metrics import Metric
from metaopt.tasks.resolve import families_of, from_spec

_CACHE_BYTES, _MOST_RUNS_AT_ONCE, _COPIES_OF_THE_WEIGHTS = 2 << 20, 16, 6


class Part(NamedTuple):
    """One task family's part of a problem."""

    family: TaskFamily
    """The tasks, with any rows that were set aside."""
    estimator: Estimator
    """The estimator, whose window is this family's longest episode if it runs episodes whole."""
    objective: Objective
    """What meta-training minimises on this family."""
    verdict_rows: Rows
    """The kind of rows on which the verdict judges this family."""
    test_share: float
    """The size of a batch, as a share of the test rows. It is 0 where none are stored."""
    is_users_code: bool
    """Whether the family came as an object or from a Python file."""
    runs_at_once: int
    """The most runs that a CPU takes under one `vmap`."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """The objects that a recipe names."""

    recipe: ResolvedRecipe
    """The recipe, with every default chosen."""
    architecture: LearnedOptimizer
    """The learned optimizer that is meta-trained."""
    theta_shapes: Tree
    """The shape and dtype of each leaf of theta."""
    first_theta: Tree
    """The stored weights to start from, or None if the seed draws them."""
    parts: list[Part]
    """There is one part for each task family."""
    outer_optimizer: Optimizer
    """The optimizer that moves theta."""
    teacher: Optimizer | None
    """The optimizer to imitate, if there is one."""

    @property
    def families(self) -> list[TaskFamily]:
        return [part.family for part in self.parts]

    @property
    def metrics(self) -> str:
        """The objective's metrics and their directions, in words."""
        return " and ".join(sorted({part.objective.metric.heading for part in self.parts}))

    def start(self) -> Tree:
        """Returns the starting weights."""
        if self.first_theta is not None:
            return self.first_theta
        return jax.device_get(jax.jit(self.architecture.init)(jax.random.key(self.recipe.seed)))

    def split(self, theta: Tree) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the trainable leaves and the frozen ones, by path."""
        leaves = trees.by_path(theta)
        frozen = {k: v for k, v in leaves.items() if any(text in k for text in self.recipe.frozen)}
        return {k: v for k, v in leaves.items() if k not in frozen}, frozen

    def join(self, trainable: dict[str, Any], frozen: dict[str, Any]) -> Tree:
        """Undoes `split`."""
        return trees.from_paths(self.theta_shapes, trainable | frozen)


def build(
    source: Recipe | files.PathLike | None,
    overrides: dict[str, Any],
    stored: tuple[Path, Recipe] | None = None,
) -> Problem:
    """Resolves a recipe, in one pass.

    Args:
        source: The recipe, or its file.
        overrides: Keys of the recipe. `optimizer`, `estimator`, `teacher` and `tasks` may be
            objects, and the recipe then records their names.
        stored: The folder and the recipe of the run that this one continues.
    """
    objects, recorded = split_objects(overrides)
    asked = recipes.starting_point(Recipe.of(source, recorded), stored and stored[1])
    if stored:
        recipes.check_same_run(stored[1], asked, stored[0])

    architecture, first_theta = objects.get("optimizer", asked.optimizer), None
    architecture = None if architecture is None else resolve.architecture(architecture)
    if asked.init_from:
        start = resolve.stored_weights(specs.parse(asked.init_from), architecture)
        architecture, first_theta = start.architecture, start.theta
    assert architecture is not None
    weights.describe(architecture)  # one that cannot be saved fails now, and not at a checkpoint
    tasks = list(_families(objects.get("tasks", asked.tasks), asked))
    estimator = (
        objects.get("estimator") if isinstance(objects.get("estimator"), Estimator) else None
    )
    recipe = recipes.with_defaults(asked, architecture, [t.family for t in tasks], estimator)

    teacher = (
        objects["teacher"] if isinstance(objects.get("teacher"), Optimizer) else recipe.teacher
    )
    problem = Problem(
        recipe,
        architecture,
        jax.eval_shape(lambda: architecture.init(jax.random.key(0))),
        first_theta,
        parts=[_part(recipe, task, estimator or recipe.estimator, architecture) for task in tasks],
        outer_optimizer=_outer_optimizer(recipe),
        teacher=None if teacher is None else resolve.optimizer(teacher).build(),
    )
    _check_frozen(problem)
    return problem


def split_objects(overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values that may be objects, and all values as a recipe records them."""
    single = {"optimizer", "estimator", "init_from", "teacher"}
    return settings.split_objects(overrides, single, listed={"tasks"})


class _Loaded(NamedTuple):
    """A family, before the recipe's defaults are chosen."""

    family: TaskFamily
    """The tasks, with any rows that were set aside."""
    distinct_splits: tuple[str, ...]
    """The splits that do not merely repeat another."""
    is_users_code: bool
    """Whether the family came as an object or from a Python file."""


def _families(sources: list[Any], recipe: Recipe) -> Iterable[_Loaded]:
    """Loads the tasks, and sets rows aside unless the recipe asks for the training objective."""
    loaded = [
        (source, family)
        for source in sources
        for family in (
            from_spec(os.fspath(source)) if isinstance(source, str | os.PathLike) else [source]
        )
    ]
    families_of(family for _, family in loaded)  # checks their names and shapes
    for source, family in loaded:
        is_users = isinstance(source, TaskFamily) or bool(
            specs.python_file(specs.parse(os.fspath(source)).target)
        )
        if is_users:
            splits = held_out.distinct_splits(family)
        else:  # a built-in task without data generates every split alike
            splits = family.splits if jax.tree.leaves(family.data) else ("train",)
        if recipe.hold_out or (recipe.hold_out is None and recipe.split != "train"):
            family = held_out.set_aside(family, splits)
        is_whole = isinstance(family, held_out.WithRowsSetAside)
        yield _Loaded(family, family.splits if is_whole else splits, is_users)


def _part(
    recipe: ResolvedRecipe,
    task: _Loaded,
    estimator: str | Estimator,
    architecture: LearnedOptimizer,
) -> Part:
    family, horizons = task.family, Horizons.of(recipe, task.family)
    stagger = horizons.shortest if recipe.horizon_growth_steps else horizons.longest
    estimator = estimator_of(estimator, window=recipe.window, sigma=recipe.sigma, stagger=stagger)
    metric, own_scale = Metric.resolve(recipe.metric or family.metric, [family]), None
    if metric.name == "loss":
        # A task may run a probe to find its scale, and that must not happen inside a trace.
        jax.eval_shape(family.representative().normalize, np.float32(1))
        is_built_in = family.name.partition(":")[0] in registry.names()
        if recipe.calibrate_loss and task.is_users_code and not is_built_in:
            own_scale = scale.in_place_of_the_log(family)
    split = recipe.split if recipe.split in family.splits else "train"
    rows = _verdict_rows(task, split)
    return Part(
        family,
        estimator.for_episodes_up_to(horizons.longest + 1),
        Objective(recipe.objective, split, metric, recipe.final_batches, own_scale),
        rows,
        held_out.share_in_a_batch(family, "test") if rows in UNSEEN_ROWS else 0.0,
        task.is_users_code,
        # A network on every entry has large arrays of its own, which fill the cache by themselves.
        _runs_at_once(family) if getattr(architecture, "mostly_products", False) else 1,
    )


def _runs_at_once(family: TaskFamily) -> int:
    """Counts the runs that share a CPU core's cache. It reads only shapes, so a run repeats."""
    task = family.representative()

    def live_arrays(data: Tree, key: jax.Array) -> Tree:
        (params, state), batch = task.init(key), task.batch(data, key, "train")
        _, kept_for_the_gradient = jax.vjp(lambda p: task.loss(p, state, batch, key)[0], params)
        return kept_for_the_gradient, [params] * _COPIES_OF_THE_WEIGHTS

    trace = jax.make_jaxpr(route.compiled_for("cpu", live_arrays), return_shape=True)
    program, arrays = trace(family.data, jax.random.key(0))
    # Under `vmap`, a convolution becomes a grouped one, which is slow, and both branches run.
    if re.search(r"\b(conv_general_dilated|cond)\[", str(program)):
        return 1
    return int(np.clip(_CACHE_BYTES // (trees.nbytes(arrays) + 1), 1, _MOST_RUNS_AT_ONCE))


def _verdict_rows(task: _Loaded, split: str) -> Rows:
    family, splits = task.family, task.distinct_splits
    if split == "valid" and "test" in splits:
        was_set_aside = isinstance(family, held_out.WithRowsSetAside) and "test" in family.rows
        return "rows set aside" if was_set_aside else "test rows"
    if not held_out.has_finite_rows(family, split):
        return "fresh samples"
    return "validation rows" if split == "valid" and "valid" in splits else "training rows"


def outer_schedule(recipe: ResolvedRecipe) -> PiecewiseLinear:
    """Returns the outer learning rate as a function of the outer step."""
    rate = recipe.outer_rate
    if not recipe.decay_steps:
        return PiecewiseLinear((0,), (rate,))
    knots = recipe.decay_steps * np.array([0, 0.03, 1]), rate * np.array([0.05, 1, 0.05])
    return PiecewiseLinear(*(tuple(row.tolist()) for row in knots))


def _outer_optimizer(recipe: ResolvedRecipe) -> Optimizer:
    name, options = specs.parse(recipe.outer_optimizer)
    rate = outer_schedule(recipe) if recipe.decay_steps else recipe.outer_rate
    optimizer = baselines.get(name, **{"learning_rate": rate} | options)
    if optimizer.needs_num_steps or optimizer.gradients_per_step > 1 or optimizer.averages_params:
        raise MetaoptError(
            f"outer_optimizer cannot be {recipe.outer_optimizer}: it must need no horizon (set "
            "decay_steps for a schedule), no second gradient and no averaging."
        )
    return optimizer


def _check_frozen(problem: Problem) -> None:
    paths = list(trees.by_path(problem.theta_shapes))
    for text in problem.recipe.frozen:
        if not any(text in path for path in paths):
            whose = problem.recipe.init_from or problem.recipe.optimizer
            parts = {path.split("/")[0] for path in paths}
            raise unknown(f"part of theta in frozen, for {whose}:", text, parts)
    if not problem.split(problem.theta_shapes)[0]:
        raise MetaoptError(
            "There is nothing to meta-train: theta is empty, or all of it is frozen."
        )
