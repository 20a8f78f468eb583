"""Reads metrics back from the devices, logs them, and watches for a run that cannot recover."""

import collections
import time
from typing import Any

import jax

from metaopt._util.errors import MetaoptError
from metaopt._util.events import EventLog
from metaopt._util.progress import Report
from metaopt._util.trees import Tree
from metaopt.outer_train.problem import Problem

_DISPATCHES_IN_FLIGHT = 2
_DIVERGENCES_PER_PARTICLE = 20


class Monitor:
    """Stays a little behind the devices, so that they never wait for the host."""

    def __init__(
        self, problem: Problem, log: EventLog | None, report: Report, compute: dict[str, Any]
    ) -> None:
        self._names = [family.name for family in problem.families]
        self._most_divergences = _DIVERGENCES_PER_PARTICLE * problem.recipe.pairs * len(self._names)
        self._log, self._report = log, report
        self._pending: collections.deque[tuple[int, int, Tree]] = collections.deque()
        self._last_time = time.monotonic()
        self._smooth_loss: float | None = None
        self.compute = dict(compute)
        """Seconds and inner steps, over the run's whole life."""

    def add(self, done: int, count: int, metrics: Tree) -> None:
        self._pending.append((done, count, metrics))
        while len(self._pending) > (_DISPATCHES_IN_FLIGHT if self._smooth_loss is not None else 0):
            self._record(*self._pending.popleft())

    def drain(self) -> None:
        while self._pending:
            self._record(*self._pending.popleft())

    def log(self, step: int, values: dict[str, Any]) -> None:
        if self._log:
            self._log.scalars(step, values)

    def _record(self, done: int, count: int, metrics: Tree) -> None:
        metrics = jax.tree.map(lambda x: x[:count], jax.device_get(metrics))
        now = time.monotonic()
        seconds, self._last_time = max(now - self._last_time, 1e-9), now
        inner_steps = int(metrics["inner_steps"].sum())
        self.compute["seconds"] += seconds
        self.compute["inner_steps"] += inner_steps
        for index, losses in enumerate(metrics["family_losses"]):
            loss = float(losses.mean())
            smooth = loss if self._smooth_loss is None else self._smooth_loss
            self._smooth_loss = 0.95 * smooth + 0.05 * loss
            values = {f"meta_loss/{name}": x for name, x in zip(self._names, losses, strict=True)}
            values |= {
                "train/meta_loss": loss,
                "train/gradient_norm": metrics["gradient_norm"][index],
                "train/diverged_particles": metrics["diverged"][index],
                "train/skipped_updates": metrics["skipped"][index],
                "train/inner_steps": metrics["inner_steps"][index],
                "train/inner_steps_per_second": inner_steps / seconds,
                "train/outer_steps_per_second": count / seconds,
            }
            self.log(done + index + 1, values)
        self._report(done + count, f"meta-loss {self._smooth_loss:.3f}")
        if (in_a_row := metrics["divergences_in_a_row"].max()) >= self._most_divergences:
            raise MetaoptError(
                f"Stopped at outer step {done + count}: every particle keeps diverging "
                f"({in_a_row} episodes in a row). Lower --sigma or --outer-rate, or start from "
                "an optimizer with smaller steps."
            )
