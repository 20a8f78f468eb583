"""Chooses hyperparameters, on seeds that no reported run uses."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from metaopt.baselines.spaces import Space

_MOST_EXTENSIONS = 10


class Trial(NamedTuple):
    tuned: dict[str, float]
    score: float
    """Lower is better. Infinite if any seed diverged."""


Evaluate = Callable[[Sequence[dict[str, float]]], list[Trial]]


def best(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.score)


def rate_grid(evaluate: Evaluate, start: dict[str, float], size: int) -> list[Trial]:
    """Rates a factor of 2 apart around `start`'s, and more for as long as an end one is best."""

    def run(powers: Sequence[int]) -> dict[int, Trial]:
        points = [
            start | {"learning_rate": start["learning_rate"] * 2.0**power} for power in powers
        ]
        return dict(zip(powers, evaluate(points), strict=True))

    trials = run(sorted(range(-(size // 2), size - size // 2), key=abs))
    for _ in range(_MOST_EXTENSIONS):
        low, high = min(trials), max(trials)
        winner = min(trials, key=lambda power: trials[power].score)
        if winner == low or math.isinf(trials[winner].score):
            trials |= run([low - 1, low - 2])
        elif winner == high:
            trials |= run([high + 1, high + 2])
        else:
            break
    return list(trials.values())


def quasi_random(evaluate: Evaluate, space: Space, size: int) -> list[Trial]:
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
