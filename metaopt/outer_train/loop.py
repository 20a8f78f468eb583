"""The outer loop."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metaopt._util import files, processes
from metaopt._util.events import EventLog
from metaopt._util.progress import track
from metaopt._util.trees import Tree
from metaopt.base import Optimizer
from metaopt.outer_train import problem as problems
from metaopt.outer_train.engine import Engine
from metaopt.outer_train.folder import RunFolder
from metaopt.outer_train.monitor import Monitor
from metaopt.outer_train.recipe import Recipe
from metaopt.outer_train.validation import Validator


@dataclasses.dataclass(frozen=True)
class TrainResult:
    optimizer: Optimizer
    theta: Tree
    out: Path
    step: int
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

    `overrides` are keys of `Recipe`. `optimizer`, `estimator` and each of `tasks` may be an object
    in place of a SPEC. SIGTERM and Ctrl-C save a checkpoint and return.
    """
    problem = problems.build(recipe, overrides)
    recipe, folder = problem.recipe, RunFolder(Path(out).expanduser(), problem)
    engine = Engine(problem)
    with contextlib.ExitStack() as stack:
        with processes.failing_together():
            validator = Validator(problem, folder) if recipe.validate_every else None
            if processes.is_main_process():
                stack.enter_context(files.exclusive(folder.path))
            checkpoint = folder.open(engine.template())
        done = checkpoint.step if checkpoint else 0
        compute = checkpoint.notes["compute"] if checkpoint else {"seconds": 0.0, "inner_steps": 0}
        if checkpoint and done == recipe.outer_steps:
            shared = checkpoint.state["shared"]
            theta = problem.join(shared.outer.params, shared.frozen)
            folder.save_weights(theta, step=done, compute=compute)
            return TrainResult(problem.architecture.opt_fn(theta), theta, folder.path, done, True)

        report = stack.enter_context(track("Meta-training", recipe.outer_steps, done, progress))
        engine.start(checkpoint and checkpoint.state)
        del checkpoint
        folder.begin(done)
        log = None
        if processes.is_main_process():
            log = EventLog(folder.path, purge_step=done + 1 if done else 0)
            stack.callback(log.close)
        monitor = Monitor(problem, log, report, compute)
        stop = stack.enter_context(_stop_on_signal())
        stopping = False
        while done < recipe.outer_steps and not stopping:
            periods = [p for p in (recipe.checkpoint_every, recipe.validate_every) if p]
            pause = min(recipe.outer_steps, *(done + p - done % p for p in periods))
            while done < pause and not stopping:
                count, metrics = engine.run(done, pause - done)
                monitor.add(done, count, metrics)
                done += count
                stopping = processes.on_any_process(stop.is_set())
            monitor.drain()
            theta = engine.theta()
            state = engine.snapshot()
            with processes.failing_together():
                folder.save_checkpoint(done, state, monitor.compute)
                folder.save_weights(theta, step=done, compute=monitor.compute)
            if validator and (done % recipe.validate_every == 0 or done == recipe.outer_steps):
                monitor.log(done, validator(done, theta))
    finished = done == recipe.outer_steps
    return TrainResult(problem.architecture.opt_fn(theta), theta, folder.path, done, finished)


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first signal asks for a stop. A second Ctrl-C interrupts at once."""
    stop = threading.Event()

    def handle(number: int, frame: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
