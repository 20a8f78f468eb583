"""From final scores to speed-ups, and from speed-ups to summaries. Plain NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES, _DRAWS_A_TASK = 1000, 200

_Some = np.ndarray | slice
_ALL = slice(None)


def _mean(scores: np.ndarray, seeds: _Some, members: _Some) -> float:
    return float((scores[members] if scores.ndim > 1 else scores)[..., seeds].mean())


class Speedup(NamedTuple):
    value: float
    bound: str = ""
    """`>` or `<` when the true value lies beyond the reference's budgets."""

    def __str__(self) -> str:
        return f"{self.bound}{self.value:.2f}"


class Match(NamedTuple):
    """One optimizer against a reference on one task. Scores are by seed, and lower is better.

    For several weights under one label, `scores` has a row for each of these members.
    """

    scores: np.ndarray
    cost: float
    budgets: np.ndarray
    """The reference's costs, rising."""
    reference_scores: np.ndarray
    floor: float
    """The speed-up that a failure counts as."""

    def value(self, seeds: _Some = _ALL, members: _Some = _ALL) -> float:
        return self.speedup(seeds, members).value

    def speedup(self, seeds: _Some = _ALL, members: _Some = _ALL) -> Speedup:
        """The cost at which the reference first matches the mean score, over our cost.

        Between budgets, log cost is linear in log score (in the score, unless all are positive).
        """
        target, ladder = _mean(self.scores, seeds, members), self.reference_scores[:, seeds].mean(1)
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


class Ratio(NamedTuple):
    """One optimizer's mean score on a task over the reference's. Scores are as in `Match`."""

    scores: np.ndarray
    reference_scores: np.ndarray

    @property
    def is_defined(self) -> bool:
        return all(np.isfinite(scores).all() and (scores > 0).all() for scores in self)

    def value(self, seeds: _Some = _ALL, members: _Some = _ALL) -> float:
        return _mean(self.scores, seeds, members) / float(self.reference_scores[seeds].mean())


def improves(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether paired scores, or their logs if they have any, fall by over a standard error."""
    if not np.isfinite([before, after]).all():
        return bool(after.mean() < before.mean())
    gains = np.log(before / after) if min(before.min(), after.min()) > 0 else before - after
    return bool(gains.mean() > gains.std() / math.sqrt(max(len(gains) - 1, 1)))


def geometric_mean(values: Sequence[float] | np.ndarray) -> Any:
    """Over the last axis: a float, or a list with one for each row."""
    return np.exp(np.mean(np.log(values), -1)).tolist()


def interquartile_mean(values: Sequence[float] | np.ndarray) -> Any:
    """The geometric mean of the middle half (Agarwal et al., 2021, on a log scale)."""
    quarters, count = np.repeat(np.sort(values), 4, -1), np.shape(values)[-1]
    return geometric_mean(quarters[..., count : 3 * count])


def bootstrap(
    matches: Sequence[Match | Ratio], statistics: Sequence[Callable[[np.ndarray], Any]]
) -> list[tuple[float, float]]:
    """95% intervals, from resampling the tasks, the paired seeds within each, and the members.

    A member is the same weights on every task, so one draw of members serves all the tasks.
    """
    rng, count = np.random.default_rng(0), max(len(np.atleast_2d(m.scores)) for m in matches)
    members = np.random.default_rng(1).integers(count, size=(_DRAWS_A_TASK, count))
    samples = []
    for match in matches:
        draws = rng.integers(match.scores.shape[-1], size=(_DRAWS_A_TASK, match.scores.shape[-1]))
        samples.append(list(map(match.value, draws, members)))
    shape = _RESAMPLES, len(matches)
    tasks, draws = rng.integers(len(matches), size=shape), rng.integers(_DRAWS_A_TASK, size=shape)
    resampled = np.array(samples)[tasks, draws if count == 1 else draws[:, :1]]
    spreads = (np.percentile(f(resampled), [2.5, 97.5]) for f in statistics)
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
