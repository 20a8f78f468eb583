"""The outer loop: dispatches steps, and evaluates, saves and concludes between them."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np

from metaopt._util import processes
from metaopt._util.progress import Report, track
from metaopt._util.trees import Tree
from metaopt.outer_train import report
from metaopt.outer_train.checkpoints import Checkpoint
from metaopt.outer_train.folder import RunFolder
from metaopt.outer_train.history import History, Verdict
from metaopt.outer_train.monitor import Compute, Monitor
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.program import Program
from metaopt.outer_train.selection import Selection, Weights
from metaopt.outer_train.step import State
from metaopt.outer_train.validation import Validator


class Run:
    """What the host holds of a run, from its last checkpoint on."""

    def __init__(
        self,
        problem: Problem,
        program: Program,
        folder: RunFolder,
        validator: Validator | None,
        began: float,
    ) -> None:
        self._problem, self._recipe = problem, problem.recipe
        self._program, self._folder, self._validator = program, folder, validator
        self._checkpoint: Checkpoint | None = folder.open()
        self.latest, self._compute = Weights(0, None), Compute()
        self._selection: Selection | None = None
        self._minutes_used = 0.0
        """The `max_minutes` at which the run stopped, if it did."""
        if checkpoint := self._checkpoint:
            self.latest = Weights(checkpoint.step, _theta(problem, checkpoint.state))
            self._compute = Compute(**checkpoint.notes["compute"])
            self._minutes_used = checkpoint.notes.get("minutes_used", 0.0)
            if self._recipe.evaluate_every:
                self._selection = Selection.restore(program.evaluator, checkpoint)
        self._deadline = began + 60 * self._most_minutes - self._compute.seconds

    @property
    def _most_minutes(self) -> float:
        return self._recipe.max_minutes or np.inf

    @property
    def is_finished(self) -> bool:
        is_out_of_time = self._minutes_used >= self._most_minutes
        return self.latest.step == self._recipe.outer_steps or is_out_of_time

    def is_concluded(self) -> bool:
        """Whether an earlier call left nothing to do. If so, its files are written again."""
        if not self.is_finished:
            return False
        if self._selection:
            history = self._folder.verdict_at(self.latest.step)
            if processes.on_any_process(history is None) or history is None:
                return False
            self._selection.history = history
        self._folder.publish(self.latest, self._selection, self._compute)
        return True

    def go_on(self, progress: bool) -> None:
        stop = threading.Event()
        with contextlib.ExitStack() as stack:
            show = stack.enter_context(self._progress(progress, stop))
            state = self._program.start(self._checkpoint.state if self._checkpoint else None)
            self._checkpoint = None
            if self._recipe.evaluate_every:
                theta = _theta(self._problem, state)
                evaluator = self._program.evaluator
                self._selection = self._selection or Selection(evaluator, theta, theta, History())
                self._deadline -= self._selection.score_the_start()
            # However long compiling took, half of the time goes to training.
            half = 60 * self._most_minutes / 2 - self._compute.seconds
            self._deadline = max(self._deadline, time.monotonic() + half)
            log = stack.enter_context(self._folder.begin(self.latest.step))
            monitor = Monitor(self._problem, log, show, self._compute)
            if self._selection and (points := self._selection.history.evaluations):
                monitor.gain = points[-1].gain
            stack.enter_context(_on_signal(stop))
            is_stopping = False
            while not (self.is_finished or is_stopping):
                state = self._advance(state, monitor, stop)
                is_stopping = self._pause(state, monitor, stop)
            if self._selection and self.is_finished:
                self._conclude(self._selection, monitor)

    def _advance(self, state: State, monitor: Monitor, stop: threading.Event) -> State:
        """Outer steps, until something else is due."""
        recipe, done = self._recipe, self.latest.step
        periods = recipe.checkpoint_every, recipe.evaluate_every, recipe.validate_every
        pause = min(recipe.outer_steps, *(done + p - done % p for p in periods if p))
        stopping = is_late = False
        while done < pause and not stopping:
            state, metrics = self._program.dispatch(state, done, pause)
            monitor.add(done, metrics)
            done += len(metrics)
            is_late = time.monotonic() + monitor.seconds_in_flight > self._deadline
            stopping = processes.on_any_process(stop.is_set() or is_late)
        monitor.drain()
        self.latest = Weights(done, _theta(self._problem, state))
        self._minutes_used = self._most_minutes if processes.on_any_process(is_late) else 0.0
        return state

    def _pause(self, state: State, monitor: Monitor, stop: threading.Event) -> bool:
        """Evaluates, saves and benchmarks, as far as each is due. Returns whether to stop."""
        recipe, latest, selection = self._recipe, self.latest, self._selection
        with monitor.paused():
            if selection and latest.step % recipe.evaluate_every == 0:
                point = selection.evaluate(latest, monitor.compute, monitor.signal_to_noise)
                monitor.log_evaluation(point)
            monitor.show(latest.step)
            monitor.warn_of_noise()
        self._compute, is_stopping = monitor.compute, processes.on_any_process(stop.is_set())
        validates = self._validator and (
            latest.step % recipe.validate_every == 0 or self.is_finished
        )
        with monitor.paused():
            is_due = latest.step % recipe.checkpoint_every == 0
            if is_due or validates or is_stopping or self.is_finished:
                self._folder.save(
                    state, latest, selection, self._compute, minutes_used=self._minutes_used
                )
            if self._validator and validates:
                monitor.log(latest.step, self._validator(latest.step, latest.theta))
        return is_stopping

    def _conclude(self, selection: Selection, monitor: Monitor) -> None:
        latest = self.latest
        if latest.step % self._recipe.evaluate_every:
            monitor.log_evaluation(
                selection.evaluate(latest, self._compute, monitor.signal_to_noise)
            )
        selection.conclude(self._compute)
        with processes.failing_together():
            if processes.is_main_process():
                report.write(
                    self._folder.path, self._recipe, self._folder.descriptions, selection.history
                )
        self._folder.publish(latest, selection, self._compute)

    @contextlib.contextmanager
    def _progress(self, show: bool, stop: threading.Event) -> Iterator[Report]:
        """In outer steps or, where time may run out first, in percent."""
        steps, seconds = self._recipe.outer_steps, 60 * self._most_minutes
        if not self._recipe.max_minutes:
            with track("Meta-training", steps, self.latest.step, show, stop.set) as in_steps:
                yield in_steps
            return

        def report_share(step: float, note: str) -> None:
            share = max(step / steps, 1 - (self._deadline - time.monotonic()) / seconds)
            percent = 100 if self.is_finished else min(100 * share, 99)
            in_percent(percent, f"step {step}  {note}")

        with track("Meta-training (%)", 100, 0, show, stop.set) as in_percent:
            yield report_share

    @property
    def kept(self) -> Weights:
        return self._selection.kept(self.latest) if self._selection else self.latest

    @property
    def verdict(self) -> Verdict | None:
        return self._selection.history.verdict if self._selection else None


def _theta(problem: Problem, state: State) -> Tree:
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
