"""Turns final scores into speed-ups and ratios, with 95% intervals from Student's t.

Scores are indexed by seed, and lower is better. Seeds are paired between optimizers. Where several
weights share a label, the scores have a row for each of these members.

An interval that is open on one side ends in 0 or in infinity. One seed gives no interval.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

Interval = tuple[float, float]
NO_INTERVAL = np.nan, np.nan
_BETWEEN_BUDGETS = np.linspace(0, 1, 501)


def _t(degrees: int) -> float:
    return float(special.stdtrit(degrees, 0.975))


def margin(samples: np.ndarray) -> np.ndarray:
    """Returns half the width of the interval for the mean over the last axis."""
    if (count := samples.shape[-1]) < 2:
        return np.full(samples.shape[:-1], np.nan)
    return _t(count - 1) * samples.std(-1, ddof=1) / math.sqrt(count)


def _with_members(value: float, interval: Interval, by_member: Sequence[float]) -> Interval:
    """Widens an interval by the spread between members, which is independent of the seeds'."""
    if len(by_member) < 2:
        return interval
    with np.errstate(divide="ignore"):
        below, above = np.hypot(np.log(np.divide(interval, value)), margin(np.log(by_member)))
    return value * math.exp(-below), value * math.exp(above)


class Speedup(NamedTuple):
    """The gradients that the reference needs for some score, over those that we took."""

    value: float
    """The speed-up, or the bound on it."""
    bound: str = ""
    """It is `>` or `<` when the true value lies beyond the reference's budgets."""

    def __str__(self) -> str:
        return f"{self.bound}{self.value:.2f}"


class Match(NamedTuple):
    """One optimizer against a reference on one task."""

    scores: np.ndarray
    """The optimizer's scores."""
    cost: float
    """The number of gradients that it took."""
    budgets: np.ndarray
    """The numbers of gradients that the reference took, in rising order."""
    reference_scores: np.ndarray
    """The reference's scores, with a row for each budget."""
    floor: float
    """The speed-up that a failure counts as."""

    def members(self) -> list["Match"]:
        """Returns the match of each member alone."""
        return [self._replace(scores=row) for row in np.atleast_2d(self.scores)]

    def _ladder(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns budgets and scores. The scores at a budget are the best at that one or less."""
        means = self.reference_scores.mean(1)
        best = [int(np.argmin(means[: place + 1])) for place in range(len(means))]
        is_finite = np.isfinite(means[best])
        return self.budgets[is_finite], self.reference_scores[best][is_finite]

    def speedup(self) -> Speedup:
        """Finds the budget at which the reference first reaches our mean score."""
        target, (budgets, ladder) = self.scores.mean(), self._ladder()
        if not np.isfinite(target):
            return Speedup(self.floor, "<")
        if len(ties := self.budgets[self.reference_scores.mean(1) == target]):
            return Speedup(float(ties[np.argmin(np.abs(np.log(ties / self.cost)))] / self.cost))
        means = ladder.mean(1)
        if not (means <= target).any():
            return Speedup(float(self.budgets[-1] / self.cost), ">")
        if (first := int(np.argmax(means <= target))) == 0:
            return Speedup(float(budgets[0] / self.cost), "<")
        weight = (means[first - 1] - target) / (means[first - 1] - means[first])
        around = slice(first - 1, first + 1)
        return Speedup(float(_budget_between(budgets[around], means[around], weight) / self.cost))

    def interval(self) -> Interval:
        """Spans the budgets at which a paired t-test cannot tell the reference from us."""
        value, (budgets, ladder) = self.speedup().value, self._ladder()
        ours = np.atleast_2d(self.scores).mean(0)
        if len(ours) < 2:
            return NO_INTERVAL
        if not np.isfinite(ours).all():
            return 0.0, value
        if not len(budgets):
            return value, np.inf
        if np.array_equal([ours], self.reference_scores[self.budgets == self.cost]):
            return value, value  # these are the reference's own runs
        costs, rows, weights = [budgets[:1]], [ladder[:1]], _BETWEEN_BUDGETS
        for place in range(len(budgets) - 1):
            around = slice(place, place + 2)
            costs.append(_budget_between(budgets[around], ladder[around].mean(1), weights))
            rows.append(np.outer(1 - weights, ladder[place]) + np.outer(weights, ladder[place + 1]))
        speedups, leads = np.concatenate(costs) / self.cost, ours - np.concatenate(rows)
        may_be_level = leads.mean(1) + margin(leads) >= 0
        is_ahead = leads.mean(1) - margin(leads) > 0
        low = 0.0 if may_be_level[0] else speedups[np.argmax([*may_be_level, True]) - 1]
        high = speedups[np.argmax(is_ahead)] if is_ahead.any() else np.inf
        by_member = [member.speedup().value for member in self.members()]
        return _with_members(value, (float(min(low, value)), float(max(high, value))), by_member)


def _budget_between(
    budgets: np.ndarray, means: np.ndarray, weight: float | np.ndarray
) -> np.ndarray:
    """Returns the budget at which the score has moved `weight` of the way between two means.

    The log of the budget is linear in the log of the score, or in the score if it is not positive.
    """
    share = weight
    if means[0] > means[1] > 0:
        share = np.log(1 - weight + weight * means[1] / means[0]) / np.log(means[1] / means[0])
    return budgets[0] ** (1 - share) * budgets[1] ** share


def mean_speedup(matches: Sequence[Match], trim: float = 0.0) -> tuple[float, Interval]:
    """Returns the geometric mean over tasks, less the share `trim` at each end, and its interval.

    The interval of one task is over its seeds, and that of several is over the tasks. It is open
    on the side of any bound that is not trimmed away.
    """
    if not matches:
        return np.nan, NO_INTERVAL
    speedups = [match.speedup() for match in matches]
    values, bounds = np.array([s.value for s in speedups]), np.array([s.bound for s in speedups])
    mean = trimmed_mean(values, trim)
    if len(matches) == 1 or matches[0].scores.shape[-1] == 1:
        return mean, matches[0].interval()
    spread, trimmed = _over_tasks(values, trim), int(trim * len(values))
    low = 0.0 if (bounds == "<").sum() > trimmed else mean / spread
    high = np.inf if (bounds == ">").sum() > trimmed else mean * spread
    by_member = [
        trimmed_mean([match.speedup().value for match in on_each_task], trim)
        for on_each_task in zip(*(match.members() for match in matches), strict=False)
    ]
    return mean, _with_members(mean, (low, high), by_member)


def _over_tasks(values: Sequence[float] | np.ndarray, trim: float = 0.0) -> float:
    """Returns the factor between a trimmed geometric mean and each end of its interval.

    This is Tukey and McLaughlin's interval with Yuen's variance. Untrimmed, it is Student's.
    """
    logs, trimmed = np.sort(np.log(values)), int(trim * len(values))
    winsorised, kept = np.clip(logs, logs[trimmed], logs[-1 - trimmed]), len(logs) - 2 * trimmed
    return math.exp(_t(kept - 1) * math.sqrt(winsorised.var() * len(logs) / (kept * (kept - 1))))


class Gap(NamedTuple):
    """A final value against the reference's. What is undefined is NaN."""

    ratio: float = np.nan
    """Our mean over the reference's. It is defined if every value is positive."""
    interval: Interval = NO_INTERVAL
    """The interval of the ratio."""
    difference: float = np.nan
    """Our mean minus the reference's, on one task."""
    margin: float = np.nan
    """Half the width of the interval of the difference."""


def gap(ours: np.ndarray, theirs: np.ndarray) -> Gap:
    """Compares the values of a metric on one task."""
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return Gap()
    members, by_seed = np.atleast_2d(ours), np.atleast_2d(ours).mean(0)
    between_members = margin(members.mean(1)) if len(members) > 1 else 0
    half_width = float(np.hypot(margin(by_seed - theirs), between_members))
    found = Gap(difference=float(by_seed.mean() - theirs.mean()), margin=half_width)
    if min(ours.min(), theirs.min()) <= 0:
        return found
    ratio = float(by_seed.mean() / theirs.mean())
    spread = math.exp(margin(by_seed / by_seed.mean() - theirs / theirs.mean()))  # the delta method
    interval = _with_members(ratio, (ratio / spread, ratio * spread), members.mean(1))
    return found._replace(ratio=ratio, interval=interval)


def mean_gap(pairs: Sequence[tuple[np.ndarray, np.ndarray]], powers: Sequence[int]) -> Gap:
    """Returns the geometric mean of the tasks' ratios. A power of -1 inverts a task's ratio."""
    if len(pairs) == 1:
        return gap(*pairs[0])
    ratios = np.array([gap(*pair).ratio for pair in pairs]) ** powers
    if not np.isfinite(ratios).all():
        return Gap()
    mean, spread = geometric_mean(ratios), _over_tasks(ratios)
    if len(pairs[0][1]) == 1:
        return Gap(mean)
    by_task = [np.atleast_2d(ours).mean(1) / theirs.mean() for ours, theirs in pairs]
    by_member = [geometric_mean(np.power(row, powers)) for row in zip(*by_task, strict=False)]
    return Gap(mean, _with_members(mean, (mean / spread, mean * spread), by_member))


def geometric_mean(values: Sequence[float] | np.ndarray) -> float:
    """Returns the geometric mean."""
    return float(np.exp(np.mean(np.log(values))))


def trimmed_mean(values: Sequence[float] | np.ndarray, trim: float) -> float:
    """Returns the geometric mean, less the share `trim` at each end, which is 0 or a quarter."""
    quarters, cut = np.repeat(np.sort(values), 4), int(4 * trim * len(values))
    return geometric_mean(quarters[cut : len(quarters) - cut])


def performance_profile(speedups: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """For each optimizer (a row), gives the share of tasks on which it is within a ratio of best.

    This follows AlgoPerf (Dahl et al., 2023). A speed-up of 0 is a failure, and is within no ratio.
    """
    within = speedups[:, :, None] * ratios >= speedups.max(0)[None, :, None]
    return (within & (speedups[:, :, None] > 0)).mean(1)


def expected_best(scores: np.ndarray) -> np.ndarray:
    """For k from 1 up, gives the mean over all sets of k trials of the set's lowest score."""
    ordered, count = np.sort(scores), len(scores)
    expected = []
    for k in range(1, count + 1):
        chances = [
            math.comb(count - 1 - i, k - 1) / math.comb(count, k) for i in range(count - k + 1)
        ]
        expected.append(np.dot(chances, ordered[: len(chances)]))
    return np.array(expected)
