"""Estimates how long the rest of a benchmark will take, when its parts differ greatly in cost."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from metaopt._util.progress import Report

PERCENT = 100

OnProgress = Callable[[float], None]
"""This function hears what share of a job is done."""


class Job(NamedTuple):
    """A part of a benchmark."""

    task: str
    """The task's name."""
    kind: Hashable
    """Jobs of one kind, such as an optimizer's, are about equally slow for their work."""


class Forecast:
    """A job's seconds are its work, times a factor for its task and one for its kind.

    The factors are fitted to the jobs so far. `report` hears what percentage of the time is spent.
    """

    def __init__(
        self, work: Mapping[Job, float], report: Report, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._work, self._report, self._clock = work, report, clock
        self._left, self._began = dict(work), clock()
        self._seconds: dict[Job, float] = {}  # a job from the cache has no entry
        self._running: tuple[Job, float] | None = None

    def start(self, job: Job, note: str) -> OnProgress:
        """Ends the job before, and begins this one."""
        if self._running:
            last, began = self._running
            del self._left[last]
            if last in self._seconds:
                self._seconds[last] = self._clock() - began
        self._running = job, (began := self._clock())
        note = f"part {len(self._work) - len(self._left) + 1} of {len(self._work)}, {note}"

        def on_progress(share: float) -> None:
            self._left[job] = (1 - share) * self._work[job]
            if share:
                self._seconds[job] = (self._clock() - began) / share
            spent, left = self._clock() - self._began, self.seconds_left()
            percent = 0 if left is None else PERCENT * spent / (spent + left)
            self._report(percent, f"{note}: {share:.1%}" if share else note)

        on_progress(0.0)
        return on_progress

    def seconds_left(self) -> float | None:
        """Returns the estimate, or None until some job has run."""
        if not self._seconds:
            return None
        logs = np.log([seconds / self._work[job] for job, seconds in self._seconds.items()])
        factors = list(dict.fromkeys(part for job in self._seconds for part in job))

        def design(jobs: Iterable[Job]) -> np.ndarray:
            return np.array([[factor in job for factor in factors] for job in jobs], float)

        fitted = np.linalg.lstsq(design(self._seconds), logs - logs.mean())[0]
        return float(np.exp(logs.mean() + design(self._left) @ fitted) @ list(self._left.values()))
