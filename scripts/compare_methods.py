"""Compares ways to meta-train by their gain per CPU minute, as a Markdown table.

Each method gets about the same inner steps. Its latest weights are scored by the final validation
loss, on episodes that none of them has seen. CPU time includes compiling. `cma` needs that package.
"""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tyro
from jax.flatten_util import ravel_pytree

import metaopt
from metaopt._util.trees import Tree
from metaopt.outer_train import problem
from metaopt.outer_train.evaluator import RANKING_ROUNDS
from metaopt.outer_train.history import Gain
from metaopt.outer_train.judge import Judge

Keys = dict[str, Any]
HORIZON, WINDOW, PAIRS = 200, 20, 4
WINDOWED: Keys = {"estimator": "nres", "window": WINDOW, "objective": "mean"}


def train(recipe: Keys, inner_steps: int, out: Path, **keys: Any) -> Tree:
    keys = recipe | keys | {"evaluate_every": 0}
    estimator = problem.build(None, keys).estimators[0]
    steps = max(inner_steps // (PAIRS * estimator.runs_per_particle * estimator.window), 1)
    return metaopt.train(out=out, outer_steps=steps, progress=False, **keys).theta


def fading(recipe: Keys, inner_steps: int, out: Path, teacher: str) -> Tree:
    steps = inner_steps // (2 * PAIRS * HORIZON)
    return train(recipe, inner_steps, out, teacher=teacher, teacher_steps=max(steps // 3, 1))


def distilled(recipe: Keys, inner_steps: int, out: Path, teacher: str) -> Tree:
    """Imitation alone, by backpropagation through single steps, and then the default method."""
    imitation = {"teacher": teacher, "estimator": "backprop", "window": 1}
    train(recipe, inner_steps // 50, out / "imitation", **imitation)
    return train(recipe | {"init_from": out / "imitation"}, inner_steps * 4 // 5, out / "rest")


def cma_es(recipe: Keys, inner_steps: int, out: Path) -> Tree:
    import cma

    built = problem.build(None, recipe | {"evaluate_seeds": 2})
    judge, (start, unravel) = Judge(built), ravel_pytree(built.start())
    options = {"popsize": 2 * PAIRS, "seed": built.recipe.seed + 1, "verbose": -9}
    search = cma.CMAEvolutionStrategy(np.asarray(start, float), built.recipe.sigma, options)
    for generation in range(inner_steps // (4 * PAIRS * HORIZON)):
        points, seeds = search.ask(), range(100 + generation, 101 + generation)
        scores = [judge.scores(built, unravel(jnp.float32(x)), seeds).mean() for x in points]
        search.tell(points, np.nan_to_num(scores, nan=1e9).tolist())
    return unravel(jnp.float32(search.mean))


def main(
    optimizer: str = "adafac_mlp",
    task: str = "teacher_mlp:varied=false",
    teacher: str = "adam:learning_rate=0.01,schedule=linear",
    inner_steps: int = 160_000,
    only: tuple[str, ...] = (),
    seed: int = 0,
) -> None:
    """Prints a row for each method.

    Args:
        optimizer: An architecture, or a version of `pretrained`.
        task: The tasks' SPEC.
        teacher: The optimizer that two of the methods imitate.
        inner_steps: Each method's budget, for each task.
        only: The methods to run. Default: all.
        seed: Of meta-training.
    """
    metaopt.devices.configure()
    recipe: Keys = {"init_from" if optimizer.startswith("pretrained") else "optimizer": optimizer}
    recipe |= {"tasks": task, "min_horizon": HORIZON, "max_horizon": HORIZON}
    recipe |= {"pairs": PAIRS, "seed": seed}
    built = problem.build(None, recipe)
    slower: Keys = {
        "outer_rate": built.recipe.outer_rate / 3
    }  # they take ten times the outer steps
    final: Keys = WINDOWED | slower | {"objective": "final"}
    resumed: Keys = final | {"estimator": "resumed_es"}
    methods: dict[str, Callable[[Keys, int, Path], Tree]] = {
        "default": train,
        "fixed_defaults": functools.partial(train, auto_defaults=False),
        "nres_mean": functools.partial(train, **WINDOWED | slower),
        "nres_final": functools.partial(train, **final),
        "resumed_final": functools.partial(train, **resumed),
        "fading_teacher": functools.partial(fading, teacher=teacher),
        "distilled": functools.partial(distilled, teacher=teacher),
        "cma": cma_es,
    }
    judge = Judge(built)
    start = judge.scores(built, built.start(), RANKING_ROUNDS)
    print("| Method | Gain | CPU seconds | Gain per CPU minute |\n|---|---|---|---|", flush=True)
    for name in only or methods:
        with tempfile.TemporaryDirectory() as out:
            began = time.process_time()
            theta = methods[name](recipe, inner_steps, Path(out))
            seconds = time.process_time() - began
        gain = Gain.of(start, judge.scores(built, theta, RANKING_ROUNDS))
        print(f"| {name} | {gain} | {seconds:.0f} | {60 * gain.mean / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
