"""The outer loop."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._run.mesh import Mesh
from metaopt._util import files, processes
from metaopt._util.progress import track
from metaopt._util.trees import Tree
from metaopt.base import Optimizer
from metaopt.outer_train import problem as problems
from metaopt.outer_train.folder import RunFolder
from metaopt.outer_train.monitor import Compute, Monitor
from metaopt.outer_train.program import Program
from metaopt.outer_train.recipe import Recipe
from metaopt.outer_train.step import State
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
    """The latest meta-parameters."""
    out: Path
    """The run's folder."""
    step: int
    """Outer steps so far, those of earlier calls included."""
    finished: bool
    """False if a signal stopped the run early."""


def train(
    recipe: Recipe | files.PathLike | None = None,
    *,
    out: files.PathLike = "runs/train",
    progress: bool = True,
    **overrides: Any,
) -> TrainResult:
    """Meta-trains an optimizer, or continues the run that `out` holds.

    Each outer step advances inner training runs by a window, estimates the gradient of their
    loss with respect to theta, and moves theta. SIGTERM and Ctrl-C save a checkpoint and return.

    Args:
        recipe: A `Recipe`, or its TOML file. Default: the default recipe.
        out: The run's folder, for its weights, checkpoints and TensorBoard events.
        progress: Whether to show a line on each task, and progress, on standard error.
        **overrides: Keys of `Recipe`. `optimizer`, `estimator` and each of `tasks` may be an
            object in place of a SPEC.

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
    problem = problems.build(recipe, overrides)
    recipe, mesh = problem.recipe, Mesh(problem.recipe.devices)
    program = Program(problem, mesh)
    program.check_memory()
    folder = RunFolder(files.expand(out), problem, mesh, program)
    if progress:
        description.show(folder.descriptions)
    with contextlib.ExitStack() as stack:
        with processes.failing_together():
            validator = Validator(problem, folder) if recipe.validate_every else None
            stack.enter_context(folder.held())
        checkpoint = folder.open()
        done = checkpoint.step if checkpoint else 0
        compute = Compute(**checkpoint.notes["compute"]) if checkpoint else Compute()
        if checkpoint and done == recipe.outer_steps:
            theta = _theta(problem, checkpoint.state)
            folder.save_weights(theta, step=done, compute=compute._asdict())
            return TrainResult(problem.architecture.opt_fn(theta), theta, folder.path, done, True)

        stop = threading.Event()
        report = stack.enter_context(
            track("Meta-training", recipe.outer_steps, done, progress, on_closed=stop.set)
        )
        state = program.start(checkpoint.state if checkpoint else None)
        del checkpoint
        log = stack.enter_context(folder.begin(done))
        monitor = Monitor(problem, log, report, compute)
        stack.enter_context(_on_signal(stop))
        stopping = False
        while done < recipe.outer_steps and not stopping:
            periods = [p for p in (recipe.checkpoint_every, recipe.validate_every) if p]
            pause = min(recipe.outer_steps, *(done + p - done % p for p in periods))
            while done < pause and not stopping:
                state, metrics = program.dispatch(state, done, pause)
                monitor.add(done, metrics)
                done += len(metrics)
                stopping = processes.on_any_process(stop.is_set())
            monitor.drain()
            theta = _theta(problem, state)
            folder.save(done, state, theta, monitor.compute)
            if validator and (done % recipe.validate_every == 0 or done == recipe.outer_steps):
                monitor.log(done, validator(done, theta))
    finished = done == recipe.outer_steps
    return TrainResult(problem.architecture.opt_fn(theta), theta, folder.path, done, finished)


def _theta(problem: problems.Problem, state: State) -> Tree:
    """A copy on the host."""
    return jax.tree.map(np.array, problem.join(state.shared.outer.params, state.shared.frozen))


@contextlib.contextmanager
def _on_signal(stop: threading.Event) -> Iterator[None]:
    """The first signal sets `stop`. A second Ctrl-C interrupts at once."""

    def handle(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
