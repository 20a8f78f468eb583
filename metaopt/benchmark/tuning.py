"""Chooses hyperparameters, on seeds that no reported run uses."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from metaopt.baselines.spaces import Dimensions, Interval, Setting, rounded

RATE = "learning_rate"
_MOST_EXTENSIONS = 10

Point = dict[str, Setting]
"""A value for each tuned setting."""


class Trial(NamedTuple):
    tuned: Point
    score: float
    """Lower is better. Infinite if any seed diverged."""


Evaluate = Callable[[Sequence[Point]], list[Trial]]


def best(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.score)


def total_decays(space: Dimensions) -> list[str]:
    """The settings that are searched as rate x decay x steps."""
    return [key for key, span in space.items() if isinstance(span, Interval) and span.is_total]


def rate_of(point: Point) -> float:
    return cast(float, point[RATE])


def divided(point: Point, keys: Sequence[str], divisor: float) -> Point:
    return point | {key: rounded(cast(float, point[key]) / divisor) for key in keys}


def with_total_decay(point: Point, space: Dimensions, steps: int) -> Point:
    """From rate x decay x steps to the decay that an optimizer takes."""
    keys = total_decays(space)
    return divided(point, keys, rate_of(point) * steps or math.inf) if keys else point


def rate_grid(
    evaluate: Evaluate, start: Point, size: int, extension: int = 2, decays: Sequence[str] = ()
) -> list[Trial]:
    """Rates a factor of 2 apart around `start`'s, and more for as long as an end one is best.

    The product of the rate and each of `decays` stays as it is.
    """

    def run(powers: Sequence[int]) -> dict[int, Trial]:
        points = [
            divided(start, decays, 2.0**power) | {RATE: rate_of(start) * 2.0**power}
            for power in powers
        ]
        return dict(zip(powers, evaluate(points), strict=True))

    trials = run(sorted(range(-(size // 2), size - size // 2), key=abs))
    for _ in range(_MOST_EXTENSIONS):
        low, high = min(trials), max(trials)
        winner = min(trials, key=lambda power: trials[power].score)
        if winner == low or math.isinf(trials[winner].score):
            trials |= run(range(low - 1, low - 1 - extension, -1))
        elif winner == high:
            trials |= run(range(high + 1, high + 1 + extension))
        else:
            break
    return list(trials.values())


def quasi_random(evaluate: Evaluate, space: Dimensions, size: int) -> list[Trial]:
    """The first points of a scrambled Halton sequence."""
    from scipy.stats import qmc  # slow to import

    units = qmc.Halton(len(space), rng=np.random.default_rng(0)).random(size)
    spans = list(space.items())
    return evaluate(
        [
            {name: span.at(float(u)) for (name, span), u in zip(spans, row, strict=True)}
            for row in units
        ]
    )
