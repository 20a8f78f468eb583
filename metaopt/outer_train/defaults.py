"""Values for the keys that a recipe leaves unset: the continued run's, or ones that suit."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from metaopt.base import LearnedOptimizer
from metaopt.estimators import Estimator
from metaopt.outer_train import pins
from metaopt.outer_train.episodes import Horizons
from metaopt.outer_train.recipe import FILE_NAME, Recipe, check_same_run
from metaopt.tasks import TaskFamily

CHOSEN = (
    *("estimator", "pairs", "sigma", "outer_optimizer", "outer_rate", "outer_steps"),
    *("decay_steps", "evaluate_seeds"),
    *("objective", "split", "final_batches", "own_horizons", "evaluate_every", "checkpoint_every"),
)
"""The keys whose default depends on the architecture or the tasks."""
FINAL_BATCHES = 32

_MINUTES = 4.0
_UNLIMITED_STEPS = 1_000_000
_TRAINING_PER_EVALUATION = 12
_WHOLE_EPISODES_PER_CHECKPOINT = 20
_OF_THE_MACHINE = {"devices", "steps_per_dispatch"}
_OF_THE_LENGTH = {"outer_steps", "max_minutes"}
_OF_THE_HORIZONS = {"min_horizon", "max_horizon", "horizon_growth_steps"}


def continued(source: Any, overrides: dict[str, Any], folder: Path | None) -> Recipe:
    """What was asked for, over the stored recipe of the run in `folder`, if there is one."""
    recipe = Recipe.of(pins.if_stored(source), overrides)
    if folder and (folder / FILE_NAME).exists():
        stored, said = pins.read_stored(folder / FILE_NAME), recipe.model_fields_set
        left_out = _OF_THE_MACHINE | (_OF_THE_LENGTH if _OF_THE_LENGTH & said else set())
        recipe = _filled(pins.as_in(recipe, stored), stored.model_dump(exclude=left_out))
        check_same_run(stored, recipe, folder)
    return _filled(recipe, {"outer_steps": _UNLIMITED_STEPS} if recipe.max_minutes else {})


def for_architecture(recipe: Recipe, architecture: LearnedOptimizer) -> Recipe:
    if not recipe.auto_defaults:
        return recipe
    said, chosen = recipe.model_fields_set, dict(architecture.recipe_defaults)
    if "window" in said and chosen.get("estimator") == "full_es":  # which would ignore it
        chosen["estimator"] = "nres"
    if "outer_steps" not in said:
        chosen["max_minutes"] = _MINUTES
    else:  # it suits the architecture's own length
        chosen.pop("decay_steps", None)
    return _filled(recipe, chosen)


def for_tasks(recipe: Recipe, families: list[TaskFamily], estimator: Estimator) -> Recipe:
    if recipe.auto_defaults:
        recipe = _with_objective(recipe, families, estimator)
        chosen: dict[str, Any] = {"own_horizons": not _OF_THE_HORIZONS & recipe.model_fields_set}
        if estimator.whole_episodes:
            chosen["checkpoint_every"] = _WHOLE_EPISODES_PER_CHECKPOINT
        recipe = _filled(recipe, chosen)
    return _filled(recipe, {"evaluate_every": _evaluation_period(recipe, families, estimator)})


def _with_objective(recipe: Recipe, families: list[TaskFamily], estimator: Estimator) -> Recipe:
    """The final validation loss, where there is one and the estimator can see it."""
    if estimator.truncated:
        recipe = _filled(recipe, {"objective": "mean"})
    recipe = _filled(recipe, {"objective": "final"})
    if recipe.objective != "final":  # the training loss comes free at every step
        return recipe
    split = "valid" if all("valid" in family.splits for family in families) else "train"
    return _filled(recipe, {"split": split, "final_batches": FINAL_BATCHES})


def _evaluation_period(recipe: Recipe, families: list[TaskFamily], estimator: Estimator) -> int:
    """Outer steps that take `_TRAINING_PER_EVALUATION` times as long as one evaluation."""
    on_cpu = jax.default_backend() == "cpu"
    # The cost of an evaluation over that of an outer step, if both ran whole episodes.
    cost = recipe.evaluate_seeds / (recipe.pairs * estimator.runs_per_particle)
    if not on_cpu:  # an accelerator runs few episodes no sooner than many
        cost = max(cost, 1)
    if not estimator.whole_episodes:
        horizons = [Horizons.of(recipe, family) for family in families]
        steps = max(_mean_length(h) if on_cpu else h.longest for h in horizons)
        cost *= max(steps / estimator.window, 1)
    return math.ceil(_TRAINING_PER_EVALUATION * cost)


def _mean_length(horizons: Horizons) -> float:
    shortest, longest = horizons.shortest, horizons.longest
    return (longest - shortest) / math.log(longest / shortest) if longest > shortest else longest


def _filled(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    return Recipe(**{**values, **recipe.model_dump(exclude_unset=True)})
