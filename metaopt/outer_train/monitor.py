"""Reads metrics back from the devices, logs them, and watches for a run that cannot recover."""

import contextlib
import functools
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import SupportsFloat

import jax

from metaopt._run.pipeline import Pipeline
from metaopt._util.errors import MetaoptError
from metaopt._util.events import EventLog
from metaopt._util.progress import Report
from metaopt.outer_train.folder import Run
from metaopt.outer_train.history import Compute, Evaluation, Gain
from metaopt.outer_train.noise import SignalToNoise
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.step import Metrics
from metaopt.outer_train.verdict import Selection

_DISPATCHES_IN_FLIGHT = 2
_DIVERGENCES_PER_PARTICLE = 20


class KeepsDiverging(MetaoptError):
    """The run cannot recover."""


class Monitor:
    """It also counts the compute that `run` uses."""

    def __init__(self, problem: Problem, log: EventLog | None, report: Report, run: Run) -> None:
        self._names = [family.name for family in problem.families]
        self._most_divergences = _DIVERGENCES_PER_PARTICLE * problem.recipe.pairs * len(self._names)
        self._log, self._report, self._run = log, report, run
        self._pipeline = Pipeline(_DISPATCHES_IN_FLIGHT)
        self._last_time = time.monotonic()
        self._smooth_loss: float | None = None
        self._signal, self._has_warned = SignalToNoise(), False
        self._dispatch_seconds = 0.0

    @property
    def _gain(self) -> Gain | None:
        """The latest gain over the starting weights."""
        points = self._run.selection.history.evaluations if self._run.selection else []
        return points[-1].gain if points else None

    @property
    def seconds_in_flight(self) -> float:
        """This is about how long the devices would take to finish, after one more dispatch."""
        return (_DISPATCHES_IN_FLIGHT + 1) * self._dispatch_seconds

    def add(self, done: int, steps: list[Metrics]) -> None:
        """Queues the outer steps after step `done`, which the devices may not have finished."""
        self._pipeline.add(functools.partial(self._record, done, steps))
        if self._smooth_loss is None:  # the first is shown as soon as it is there
            self.drain()

    def drain(self) -> None:
        self._pipeline.drain()

    def log(self, step: int, values: Mapping[str, SupportsFloat]) -> None:
        if self._log:
            self._log.scalars(step, values)

    def show(self, step: int) -> None:
        if self._run.selection:
            self._report(step, f"gain {self._gain or 'not measured yet'}")
        else:  # it also falls as episodes get under way, so it is the poorer guide
            self._report(step, f"meta-loss {self._smooth_loss:.3f}")

    def evaluate(self, selection: Selection) -> None:
        """Compares the latest theta with the start, and logs the gain."""
        self.log_gain(selection.evaluate(self._run.latest, self._run.compute, self._signal.ratio))

    def log_gain(self, point: Evaluation) -> None:
        values = {f"gain/{name}": value for name, value in point.gain.model_dump().items()}
        by_task = {f"gain_by_task/{name}": task.gain.mean for name, task in point.tasks.items()}
        self.log(point.step, values | by_task)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Its time counts as compute, but not against the steps per second."""
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self._last_time += seconds
        self._count(seconds)

    def _warn_of_noise(self) -> None:
        """Warns once. After a clear gain, noise only means that theta has converged."""
        has_gained = self._gain is not None and self._gain.low > 0
        if self._signal.is_only_noise and self._log and not (has_gained or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "So far the meta-gradient is mostly noise, so theta learns slowly or not at all. "
                f"Its signal-to-noise ratio is {self._signal.ratio:.2f}.",
                stacklevel=1,
            )

    def _count(self, seconds: float, inner_steps: int = 0) -> None:
        used = self._run.compute
        self._run.compute = Compute(used.seconds + seconds, used.inner_steps + inner_steps)

    def _record(self, done: int, steps: list[Metrics]) -> None:
        steps = jax.device_get(steps)
        now = time.monotonic()
        seconds, self._last_time = max(now - self._last_time, 1e-9), now
        self._dispatch_seconds = seconds
        inner_steps = sum(int(metrics.inner_steps) for metrics in steps)
        self._count(seconds, inner_steps)
        for step, metrics in enumerate(steps, done + 1):
            loss = float(metrics.family_losses.mean())
            smooth = loss if self._smooth_loss is None else self._smooth_loss
            self._smooth_loss = 0.95 * smooth + 0.05 * loss
            by_family = zip(self._names, metrics.family_losses, strict=True)
            values: dict[str, SupportsFloat] = {
                **{f"meta_loss/{name}": value for name, value in by_family},
                "train/meta_loss": loss,
                "train/gradient_norm": metrics.gradient_norm,
                "train/diverged_particles": metrics.diverged,
                "train/skipped_updates": metrics.skipped,
                "train/inner_steps": metrics.inner_steps,
                "train/inner_steps_per_second": inner_steps / seconds,
                "train/outer_steps_per_second": len(steps) / seconds,
            }
            self._signal.add(metrics.gradient, metrics.noise)
            if (ratio := self._signal.ratio) is not None:
                values["train/signal_to_noise"] = ratio
            self.log(step, values)
        self.show(step)
        self._warn_of_noise()
        in_a_row = max(int(metrics.divergences_in_a_row) for metrics in steps)
        if in_a_row >= self._most_divergences:
            raise KeepsDiverging(
                f"Stopped at outer step {step}: every particle keeps diverging "
                f"({in_a_row} episodes in a row). Lower --sigma or --outer-rate, or start from "
                "an optimizer with smaller steps."
            )
