"""Fits a run's method to the episodes that its time can buy, and says how many those are."""

import dataclasses
import math

import numpy as np

from metaopt._util import processes, trees
from metaopt.outer_train.evaluation import CURVE_ROUNDS, Evaluator
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.recipe import SEEDS_AFTER_A_SEARCH, Horizons, ResolvedRecipe

# These count the episodes of one family. Following a meta-gradient takes some dozens of steps.
_ENOUGH = {"search": 20, "gradient": 500}
_USUAL_TRIALS = 60


def with_method(problem: Problem, evaluator: Evaluator) -> Problem:
    """Times the start's episodes, and chooses the method if the recipe leaves it open."""
    recipe, at_once = problem.recipe, evaluator.episodes_at_once
    start = problem.start()
    evaluator.run([(start, CURVE_ROUNDS[0], seed) for seed in range(at_once)])
    episodes = _affordable(recipe, evaluator)
    # Processes may time differently, and must agree.
    if not processes.on_any_process(episodes < _ENOUGH["gradient"]):
        return _changed(problem, method="gradient")
    # Each threshold that the budget passes doubles the seeds. A round has two trials.
    doublings = sum(not processes.on_any_process(episodes < _USUAL_TRIALS * n) for n in (1, 2, 4))
    return _changed(
        problem,
        method="search",
        trial_seeds=max(2 ** max(doublings - 1, 0), at_once // 2),
        evaluate_seeds=recipe.evaluate_seeds if doublings > 1 else SEEDS_AFTER_A_SEARCH,
    )


def _changed(problem: Problem, **keys: object) -> Problem:
    return dataclasses.replace(problem, recipe=problem.recipe.model_copy(update=keys))


def _affordable(recipe: ResolvedRecipe, evaluator: Evaluator) -> float:
    """Counts the episodes of each family that `max_minutes` buys, at the evaluations' pace."""
    if not (recipe.max_minutes and evaluator.seconds_an_episode):
        return math.inf
    return 60 * recipe.max_minutes / evaluator.seconds_an_episode


def describe(problem: Problem, evaluator: Evaluator) -> list[str]:
    """Says how many episodes the budget buys and, if they are too few, what would be enough."""
    recipe = problem.recipe
    a_step = float(recipe.trial_seeds)
    if recipe.method != "search":
        shares = [
            1 if e.whole_episodes else e.window / Horizons.of(recipe, family).mean
            for family, e, *_ in problem.parts
        ]
        a_step = recipe.pairs * problem.parts[0].estimator.runs_per_particle * np.mean(shares)
    by_steps, by_time = a_step * recipe.outer_steps, _affordable(recipe, evaluator)
    if recipe.max_minutes and math.isinf(by_time):  # no evaluation has timed an episode
        return [f"The budget buys at most {by_steps:,.0f} episodes of each task."]
    episodes = min(by_steps, by_time)
    lines = [f"The budget buys about {episodes:,.0f} episodes of each task."]
    # A few meta-parameters need no more episodes than a search over as many directions.
    size = trees.size(problem.split(problem.theta_shapes)[0])
    is_few = recipe.method == "search" or size < _ENOUGH["search"]
    enough = _ENOUGH["search" if is_few else "gradient"] / len(problem.parts)
    if episodes < enough:
        remedies = []
        if by_steps < enough:
            remedies.append(f"--outer-steps {math.ceil(enough / a_step)}")
        if by_time < enough:
            remedies.append(
                f"--max-minutes {math.ceil(enough * evaluator.seconds_an_episode / 60)}"
            )
        lines.append(f"That is too few to learn much. {' with '.join(remedies)} would do.")
    return lines
