"""Times a training step, beside the reference's."""

import statistics
import time
from collections.abc import Callable

from metaopt._util import processes
from metaopt.benchmark.records import Timing

_STRETCH_SECONDS = 0.04
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 7, 2.0

RunSteps = Callable[[int, int], None]
"""Takes a run from one step to another, and returns when it is there."""


class _Stopwatch:
    def __init__(self, run_steps: RunSteps, horizon: int) -> None:
        # Steps go in tens, since some rules do extra work at every tenth. The first ten warm up.
        self._run_steps, self._done, self._length = run_steps, 0, 10
        self.seconds_per_step()
        while self._length < horizon and processes.on_any_process(
            self.seconds_per_step() * self._length < _STRETCH_SECONDS
        ):
            self._length *= 2

    def seconds_per_step(self) -> float:
        began = time.perf_counter()
        self._run_steps(self._done, self._done + self._length)
        self._done += self._length
        return (time.perf_counter() - began) / self._length


def measure(run: RunSteps, reference: RunSteps | None, horizon: int) -> Timing:
    """Times the two in turns, so that a machine whose speed drifts slows both alike."""
    watches = [_Stopwatch(one, horizon) for one in (run, reference) if one]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and processes.on_any_process(time.perf_counter() < deadline)
    ):
        rounds.append([watch.seconds_per_step() for watch in watches])
    return Timing(
        step_seconds=statistics.median(times[0] for times in rounds),
        over_reference=statistics.median(times[0] / times[-1] for times in rounds),
    )
