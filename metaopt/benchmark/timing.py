"""Times a training step."""

import time
from collections.abc import Callable

from metaopt import devices

_TOTAL_SECONDS = 0.3
_TIMINGS = 5


def seconds_per_step(run_steps: Callable[[int, int], None], horizon: int) -> float:
    """The best of a few stretches. `run_steps(start, stop)` returns when its steps are done."""
    # Whole tens of steps, since some rules do extra work at every tenth; the first ten warm up.
    done, length = 0, 10
    timings: list[float] = []
    while len(timings) < _TIMINGS:
        began = time.perf_counter()
        run_steps(done, done + length)
        seconds = time.perf_counter() - began
        is_short = seconds < _TOTAL_SECONDS / _TIMINGS and length < horizon
        if done == 0 or devices.on_any_process(is_short):
            done, length = done + length, length * (2 if done else 1)
        else:
            timings.append(seconds / length)
            done += length
    return min(timings)
