"""From final scores to speed-ups, and from speed-ups to summaries. Plain NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 1000


class Speedup(NamedTuple):
    value: float
    bound: str = ""
    """`>` or `<` when the true value lies beyond the reference's budgets."""

    def __str__(self) -> str:
        return f"{self.bound}{self.value:.2f}"


class Match(NamedTuple):
    """One optimizer against a reference on one task. Scores are by seed, and lower is better."""

    scores: np.ndarray
    cost: float
    budgets: np.ndarray
    """The reference's costs, rising."""
    reference_scores: np.ndarray
    floor: float
    """The speed-up that a failure counts as."""

    def speedup(self, seeds: np.ndarray | slice = slice(None)) -> Speedup:
        """The cost at which the reference first matches the mean score, over our cost.

        Between budgets, log cost is linear in log score (in the score, unless all are positive).
        """
        target, ladder = self.scores[seeds].mean(), self.reference_scores[:, seeds].mean(1)
        if not np.isfinite(target):
            return Speedup(self.floor, "<")
        if not (ladder <= target).any():
            return Speedup(float(self.budgets[-1] / self.cost), ">")
        if len(ties := self.budgets[ladder == target]):
            return Speedup(float(ties[np.argmin(np.abs(np.log(ties / self.cost)))] / self.cost))
        first = int(np.argmax(ladder <= target))
        if first == 0 or not np.isfinite(ladder[first - 1]):
            return Speedup(float(self.budgets[first] / self.cost), "<")
        points = np.array([ladder[first - 1], target, ladder[first]])
        worse, ours, better = np.log(points) if points.min() > 0 else points
        share = (worse - ours) / (worse - better)
        needed = self.budgets[first - 1] ** (1 - share) * self.budgets[first] ** share
        return Speedup(float(needed / self.cost))


def geometric_mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.exp(np.mean(np.log(values))))


def interquartile_mean(values: Sequence[float] | np.ndarray) -> float:
    """The geometric mean of the middle half (Agarwal et al., 2021, on a log scale)."""
    quarters = np.repeat(np.sort(values), 4)
    return geometric_mean(quarters[len(values) : 3 * len(values)])


def bootstrap(
    matches: Sequence[Match], statistics: Sequence[Callable[[np.ndarray], float]]
) -> list[tuple[float, float]]:
    """95% intervals, from resampling the tasks and, within each, the paired seeds."""
    rng = np.random.default_rng(0)
    samples = []
    for match in matches:
        draws = rng.integers(len(match.scores), size=(_RESAMPLES // 5, len(match.scores)))
        samples.append([match.speedup(seeds).value for seeds in draws])
    shape = _RESAMPLES, len(matches)
    resampled = np.array(samples)[
        rng.integers(len(matches), size=shape), rng.integers(_RESAMPLES // 5, size=shape)
    ]
    spreads = (np.percentile([f(row) for row in resampled], [2.5, 97.5]) for f in statistics)
    return [(float(low), float(high)) for low, high in spreads]


def performance_profile(speedups: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """For each optimizer (a row), the share of tasks on which it is within a ratio of the best.

    As in AlgoPerf (Dahl et al., 2023). A speed-up of 0 is a failure, and is within no ratio.
    """
    within = speedups[:, :, None] * ratios >= speedups.max(0)[None, :, None]
    return (within & (speedups[:, :, None] > 0)).mean(1)


def expected_best(scores: np.ndarray) -> np.ndarray:
    """For k from 1 up: the mean, over all sets of k trials, of the set's lowest score."""
    ordered, count = np.sort(scores), len(scores)
    expected = []
    for k in range(1, count + 1):
        chances = [
            math.comb(count - 1 - i, k - 1) / math.comb(count, k) for i in range(count - k + 1)
        ]
        expected.append(np.dot(chances, ordered[: len(chances)]))
    return np.array(expected)
