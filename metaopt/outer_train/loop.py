"""`train`: from a recipe to a result."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from metaopt._run.mesh import Mesh
from metaopt._util import files, processes
from metaopt._util.trees import Tree
from metaopt.base import Optimizer
from metaopt.learned import weights
from metaopt.outer_train import problem as problems
from metaopt.outer_train.folder import RunFolder
from metaopt.outer_train.history import Verdict
from metaopt.outer_train.program import Program
from metaopt.outer_train.recipe import Recipe
from metaopt.outer_train.run import Run
from metaopt.outer_train.validation import Validator
from metaopt.tasks import description


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Examples:
        >>> import metaopt
        >>> result = metaopt.train(
        ...     optimizer="learnable_sgd", tasks="ackley", outer_steps=1, out="runs/result"
        ... )
        >>> result.step, sorted(result.theta)
        (1, ['learning_rate'])
    """

    optimizer: Optimizer
    """The architecture with `theta`, ready to train a model."""
    theta: Tree
    """The meta-parameters that the run keeps, and that `metaopt.load(out)` reads: the best known,
    which may be the start. With `evaluate_every=0`, the latest."""
    out: Path
    """The run's folder."""
    step: int
    """Outer steps so far, those of earlier calls included."""
    finished: bool
    """False if a signal stopped the run early."""
    latest_theta: Tree = None
    """The meta-parameters after `step`, from which the run would go on."""
    verdict: Verdict | None = None
    """How the run compares with its start. None if it is not finished, or has no evaluations."""


def train(
    recipe: Recipe | files.PathLike | None = None,
    *,
    out: files.PathLike = "runs/train",
    progress: bool = True,
    **overrides: Any,
) -> TrainResult:
    """Meta-trains an optimizer, or continues the run that `out` holds.

    Each outer step advances inner training runs by a window, estimates the gradient of their
    loss with respect to theta, and moves theta. Now and then theta is compared with the start, and
    the best is kept. The run ends with a verdict. SIGTERM and Ctrl-C save a checkpoint and return.

    Args:
        recipe: A `Recipe`, or its TOML file. Default: the default recipe.
        out: The run's folder, for its weights, checkpoints and TensorBoard events.
        progress: Whether to show a line on each task, progress and the verdict, on standard error.
        **overrides: Keys of `Recipe`. `optimizer`, `estimator`, `teacher` and each of `tasks` may
            be an object in place of a SPEC. A key that neither they nor `recipe` set comes from the
            run in `out`, or else is chosen for the architecture and the tasks.

    Examples:
        >>> import metaopt
        >>> result = metaopt.train(
        ...     optimizer="learnable_sgd", tasks="ackley", outer_steps=2, out="runs/train"
        ... )
        >>> result.finished
        True

    References:
        Metz et al., Understanding and correcting pathologies in the training of learned
        optimizers, 2019. https://arxiv.org/abs/1810.10180
    """
    began, path = time.monotonic(), files.expand(out)
    problem = problems.build(recipe, overrides, path)
    mesh = Mesh(problem.recipe.devices)
    program = Program(problem, mesh)
    program.check_memory()
    folder = RunFolder(path, problem, mesh, program)
    if progress:
        description.show([*folder.descriptions, _plan(problem.recipe)])
    with contextlib.ExitStack() as stack:
        with processes.failing_together():
            validator = Validator(problem, folder) if problem.recipe.validate_every else None
            stack.enter_context(folder.held())
        run = Run(problem, program, folder, validator, began)
        if not run.is_concluded():
            run.go_on(progress)
    if progress and run.verdict:
        description.show([str(run.verdict)])
    theta, (step, latest) = run.kept.theta, run.latest
    optimizer = weights.as_optimizer(problem.architecture, theta, folder.always_told_epochs)
    return TrainResult(optimizer, theta, path, step, run.is_finished, latest, run.verdict)


def _plan(recipe: Recipe) -> str:
    aim = "Maximising" if recipe.metric.startswith("-") else "Minimising"
    limit = f", or {recipe.max_minutes:g} minutes" if recipe.max_minutes else ""
    return (
        f"{aim} the {recipe.objective} {recipe.split} {recipe.metric.lstrip('-')} by "
        f"{recipe.estimator}, with {recipe.pairs} pairs, sigma {recipe.sigma:g} and outer rate "
        f"{recipe.outer_rate:g}, for {recipe.outer_steps:,} outer steps{limit}."
    )
