"""A whole experiment in a few minutes, on data that needs no download."""

from pathlib import Path

from metaopt import benchmark, outer_train
from metaopt._util import files
from metaopt.benchmark.candidates import Candidate
from metaopt.outer_train import problem
from metaopt.outer_train.recipe import FILE_NAME, Recipe

__all__ = ["run"]

_RECIPE = Recipe(
    optimizer="celo2:learning_rate=0.02,vector_factor=1,schedule=linear",
    tasks=("quick:varied=false",),
    min_horizon=200,
    max_horizon=200,
)
_TASKS_OF_VERSION_1 = ("digits_convnet:varied=False", "china_pixels:varied=False")


def run(out: files.PathLike = "runs/demo", outer_steps: int = 100) -> benchmark.Results:
    """Meta-trains `celo2` from random weights, and benchmarks it beside fully tuned baselines.

    Args:
        out: The folder for the run, the results and the report.
        outer_steps: The length of meta-training.

    Examples:
        >>> import metaopt
        >>> results = metaopt.demo.run("runs/demo")  # doctest: +SKIP
    """
    stored = files.expand(out) / FILE_NAME
    trained = outer_train.train(
        _recipe(stored), out=out, outer_steps=outer_steps, decay_steps=outer_steps
    )
    if not trained.finished:
        raise KeyboardInterrupt
    built = problem.build(stored, {})
    optimizers = [
        Candidate.learned("meta-trained", built.architecture, trained.theta),
        Candidate.learned("its untrained start", built.architecture, built.start()),
        "muon:label=tuned Muon",
    ]
    return benchmark.run(
        out=out,
        optimizers=optimizers,
        references="adamw:label=tuned AdamW",
        tasks=[spec.partition(":")[0] for spec in built.recipe.tasks],
        steps=(built.recipe.min_horizon + built.recipe.max_horizon) // 2,
        split="valid",
        search="full",
        seeds=16,
    )


def _recipe(stored: Path) -> Recipe | Path:
    """A folder of the first version's demo goes on with its own recipe."""
    is_first = stored.exists() and Recipe.read(stored).tasks == _TASKS_OF_VERSION_1
    return stored if is_first else _RECIPE
