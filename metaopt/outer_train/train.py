"""`train`: the outer loop, from a recipe to a result."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metaopt import benchmark
from metaopt._run.mesh import Mesh
from metaopt._util import files, processes
from metaopt._util.progress import Report, track
from metaopt._util.trees import Tree
from metaopt.base import Optimizer
from metaopt.benchmark.candidates import Candidate
from metaopt.outer_train import budget, directions
from metaopt.outer_train import folder as folders
from metaopt.outer_train import problem as problems
from metaopt.outer_train.evaluation import Evaluator
from metaopt.outer_train.folder import Run, RunFolder
from metaopt.outer_train.history import Evaluation, History, Verdict
from metaopt.outer_train.monitor import Monitor
from metaopt.outer_train.program import Program, compiling
from metaopt.outer_train.recipe import Recipe, ResolvedRecipe
from metaopt.outer_train.verdict import Selection, Weights
from metaopt.tasks import description
from metaopt.tasks.resolve import families_of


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
    """The meta-parameters that the run keeps, and that `metaopt.load(out)` reads. They are the best
    known, which may be the start. With `evaluate_every=0`, they are the latest."""
    out: Path
    """The run's folder."""
    step: int
    """The number of outer steps so far, those of earlier calls included."""
    finished: bool
    """It is False if a signal stopped the run early."""
    latest_theta: Tree = None
    """The meta-parameters after `step`, from which the run would continue."""
    verdict: Verdict | None = None
    """How the run compares with its start. It is None for a run that is not finished, or that has
    no evaluations."""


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
    the best is kept. If the time buys too few runs for that, a search moves theta in only a few
    directions. The run ends with a verdict. SIGTERM and Ctrl-C save a checkpoint and return.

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
    began, path = time.monotonic(), files.destination(out)
    problem = problems.build(folders.as_written(recipe), overrides, folders.stored_run(path))
    if problem.recipe.validate_every:
        families_of(problem.recipe.validate_tasks)  # a bad name fails now, and not hours later
    program = Program(problem, mesh := Mesh(problem.recipe.devices))
    program.check_memory()
    evaluator = Evaluator(problem, mesh, program.feeders)
    if problem.recipe.method is None:
        with processes.failing_together():
            folders.check(path, problem.recipe)
        with compiling(mesh, program.check_memory) as compiler:
            evaluator.compile(compiler)
        # The method changes no compiled program, and no state.
        program.problem = evaluator.problem = problem = budget.with_method(problem, evaluator)
    with folders.claim(path, program) as folder:
        if progress:
            description.show([*folder.descriptions, _plan(problem)])
        run = folder.restore()
        if not run.is_concluded:
            loop = _search_loop if problem.recipe.method == "search" else _outer_loop
            loop(run, program, evaluator, folder, _Clock(run, began, progress))
        kept = folder.publish(run)
    if progress and run.verdict:
        description.show([str(run.verdict)])
    step, latest = run.latest
    return TrainResult(
        kept.optimizer(), kept.theta, path, step, run.is_finished, latest, run.verdict
    )


def _outer_loop(
    run: Run, program: Program, evaluator: Evaluator, folder: RunFolder, clock: "_Clock"
) -> None:
    """Takes outer steps until the run is finished or a signal stops it, and updates `run`."""
    recipe, stop = run.recipe, threading.Event()
    with contextlib.ExitStack() as stack:
        show = stack.enter_context(clock.progress(stop))
        run.state = program.start(run.state, evaluator.compile if recipe.evaluate_every else None)
        if recipe.evaluate_every:
            theta = program.theta(run.state)
            run.selection = run.selection or Selection(theta, theta, History())
            run.selection.begin(evaluator)
        clock.start_training(evaluator, final_rounds=3)
        monitor = Monitor(program.problem, stack.enter_context(folder.log(run)), show, run)
        stack.enter_context(_on_signal(stop))

        step, is_stopped = run.latest.step, False
        while not (run.is_finished or is_stopped):
            # The devices run ahead of the host until something else is due.
            pause = _next_pause(recipe, step)
            run.state, metrics = program.dispatch(run.state, step, pause)
            monitor.add(step, metrics)
            step += len(metrics)
            is_late = clock.is_late(monitor.seconds_in_flight)
            if step < pause and not processes.on_any_process(stop.is_set() or is_late):
                continue
            monitor.drain()
            run.latest = Weights(step, program.theta(run.state))
            run.minutes_used = clock.minutes if processes.on_any_process(is_late) else 0.0

            with monitor.paused():
                if run.selection and step % recipe.evaluate_every == 0:
                    monitor.evaluate(run.selection)
                monitor.show(step)
            is_stopped = processes.on_any_process(stop.is_set())
            validates = recipe.validate_every and (
                step % recipe.validate_every == 0 or run.is_finished
            )
            with monitor.paused():
                if (
                    step % recipe.checkpoint_every == 0
                    or validates
                    or is_stopped
                    or run.is_finished
                ):
                    folder.save(run)
                if validates:
                    monitor.log(step, _validate(program.problem, run.latest, folder))

        if run.selection and run.is_finished:
            if step % recipe.evaluate_every:
                monitor.evaluate(run.selection)
            run.selection.conclude(run.compute)


def _search_loop(
    run: Run, program: Program, evaluator: Evaluator, folder: RunFolder, clock: "_Clock"
) -> None:
    """Does the same as `_outer_loop`, with the trials of a search for outer steps."""
    stop, start = threading.Event(), program.problem.start()
    selection = run.selection = run.selection or Selection(start, start, History())
    with contextlib.ExitStack() as stack:
        show = stack.enter_context(clock.progress(stop))
        with compiling(program.mesh, program.check_memory) as compiler:
            evaluator.compile(compiler)
        selection.begin(evaluator, run.recipe.trial_seeds)
        clock.start_training(evaluator, final_rounds=2)
        monitor = Monitor(program.problem, stack.enter_context(folder.log(run)), show, run)
        stack.enter_context(_on_signal(stop))

        def after_round(trials: list[Evaluation]) -> bool:
            is_late = clock.is_late(sum(trial.own_seconds for trial in trials))
            run.minutes_used = clock.minutes if processes.on_any_process(is_late) else 0.0
            for trial in trials:
                monitor.log_gain(trial)
            folder.save(run)
            best = max(trial.gain.mean for trial in selection.history.evaluations)
            show(run.latest.step, f"best gain {best:+.3f}")
            return processes.on_any_process(stop.is_set()) or run.is_finished

        if not run.is_finished:
            directions.search(run, evaluator, after_round)
        if run.is_finished:
            selection.conclude(run.compute)


def _next_pause(recipe: ResolvedRecipe, step: int) -> int:
    """Finds the next outer step after which something is due."""
    periods = recipe.checkpoint_every, recipe.evaluate_every, recipe.validate_every
    return min(recipe.outer_steps, *(step + p - step % p for p in periods if p))


def _validate(problem: problems.Problem, latest: Weights, folder: RunFolder) -> dict[str, float]:
    """Benchmarks theta against tuned AdamW, whose runs are cached after the first call."""
    results = benchmark.run(
        out=folder.path / folders.VALIDATION,
        optimizers=[Candidate.learned("learned", problem.architecture, latest.theta)],
        references="adamw",
        tasks=problem.recipe.validate_tasks,
        steps=problem.recipe.validate_steps,
        search="grid",
        split="train" if problem.recipe.split == "train" else "auto",
        devices=problem.recipe.devices,
        progress=False,
    )
    standing = results.standing("learned")
    folder.keep_if_best(latest, standing.speedup)
    by_task = {f"valid_speedup/{task}": s.value for task, s in standing.by_task.items()}
    return by_task | {"valid/speedup": standing.speedup}


def _plan(problem: problems.Problem) -> str:
    recipe = problem.recipe
    aim = f"for the {recipe.objective} {recipe.split} {problem.metrics}"
    if recipe.method == "search":
        names = ", ".join(problem.architecture.directions(problem.theta_shapes))
        return f"Specialising {recipe.init_from or recipe.optimizer} {aim}, by a search in {names}."
    limit = f", or {recipe.max_minutes:g} minutes" if recipe.max_minutes else ""
    return (
        f"Meta-training {recipe.init_from or recipe.optimizer} {aim} by {recipe.estimator}, with "
        f"{recipe.pairs} pairs, sigma {recipe.sigma:g} and outer rate {recipe.outer_rate:g}, for "
        f"{recipe.outer_steps:,} outer steps{limit}."
    )


class _Clock:
    """It keeps a run to its `max_minutes`, and shows how far the run has come."""

    def __init__(self, run: Run, began: float, shows: bool) -> None:
        self._run, self._shows, self.minutes = run, shows, run.recipe.max_minutes or math.inf
        self._deadline = began + 60 * self.minutes - run.compute.seconds

    def start_training(self, evaluator: Evaluator, final_rounds: int) -> None:
        """Reserves time for the verdict. However long compiling took, half the time trains."""
        if self._shows:
            description.show(budget.describe(evaluator.problem, evaluator))
        reserved = final_rounds * self._run.recipe.evaluate_seeds * evaluator.seconds_an_episode
        half = 60 * self.minutes / 2 - self._run.compute.seconds
        self._deadline = max(self._deadline - reserved, time.monotonic() + half)

    def is_late(self, seconds_ahead: float) -> bool:
        return time.monotonic() + seconds_ahead > self._deadline

    @contextlib.contextmanager
    def progress(self, stop: threading.Event) -> Iterator[Report]:
        """Shows progress in outer steps or, where time may run out first, in percent."""
        run, steps, show = self._run, self._run.recipe.outer_steps, self._shows
        if not run.recipe.max_minutes:
            with track("Meta-training", steps, run.latest.step, show, stop.set) as in_steps:
                yield in_steps
            return

        def report_share(step: float, note: str) -> None:
            share = max(step / steps, 1 - (self._deadline - time.monotonic()) / (60 * self.minutes))
            in_percent(100 if run.is_finished else min(100 * share, 99), f"step {step}  {note}")

        with track("Meta-training (%)", 100, 0, show, stop.set) as in_percent:
            yield report_share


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
