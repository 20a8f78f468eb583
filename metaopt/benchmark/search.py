"""Chooses hyperparameters, on seeds that no reported run uses. This file is plain NumPy.

In a point of a search space, weight decay may be a total: rate x decay x steps.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from metaopt.baselines.spaces import Choice, Dimensions, Interval, Range, rounded
from metaopt.benchmark.records import Point

RATE = "learning_rate"
RERUN_SEEDS = 2
_FIRST_SEED = 1 << 30
_MOST_EXTENSIONS = 10

Evaluate = Callable[[Sequence[Point], range], np.ndarray]
"""Scores points on seeds, by point, seed and task. Lower is better, and divergence is infinite."""


class Trials:
    """The points that a search has tried, with their scores."""

    def __init__(self, evaluate: Evaluate, seeds: int) -> None:
        self._evaluate, self._seeds = evaluate, range(_FIRST_SEED, _FIRST_SEED + seeds)
        self._runs: list[np.ndarray] = []
        self.points: list[Point] = []
        self.reruns: dict[int, np.ndarray] = {}
        """The further scores of each finalist, by its place in `points`."""

    def run(self, points: Sequence[Point]) -> None:
        """Tries more points."""
        self._runs += list(self._evaluate(points, self._seeds))
        self.points += points

    @property
    def scores(self) -> np.ndarray:
        """The score of each point."""
        return _overall(np.array(self._runs))

    def choose(self, finalists: int) -> Point:
        """Returns the best point. The finalists first run on more seeds, since one may be lucky."""
        best = np.argsort(self.scores, kind="stable")[: max(finalists, 1)].tolist()
        if len(best) == 1:
            return self.points[best[0]]
        seeds = range(self._seeds.stop, self._seeds.stop + RERUN_SEEDS)
        reruns = self._evaluate([self.points[place] for place in best], seeds)
        self.reruns = dict(zip(best, reruns, strict=True))
        scores = _overall(np.concatenate([np.array(self._runs)[best], reruns], axis=1))
        return self.points[best[int(np.argmin(scores))]]


def _overall(runs: np.ndarray) -> np.ndarray:
    """Averages over seeds. Several tasks have no common scale, so they give the mean rank."""
    means = runs.mean(1)
    if means.shape[1] == 1:
        return means[:, 0]
    ranks = (means[:, None] >= means[None, :]).sum(1)  # every diverged run comes last
    return np.where(np.isinf(means).all(1), np.inf, ranks.mean(1))


def as_options(point: Point, space: Dimensions, steps: int) -> Point:
    """Converts a total weight decay to the decay that an optimizer takes."""
    return _rescaled(point, space, lambda total, rate: total / (rate * steps or math.inf))


def as_point(options: Point, space: Dimensions, steps: int) -> Point:
    """Converts an optimizer's weight decay to a total."""
    return _rescaled(options, space, lambda decay, rate: decay * rate * steps)


def _rescaled(point: Point, space: Dimensions, change: Callable[..., float]) -> Point:
    totals = [key for key in point if getattr(space.get(key), "is_total", False)]
    return point | {key: rounded(change(point[key], point.get(RATE, 1))) for key in totals}


def on_edge(point: Point, space: Dimensions) -> list[str]:
    """Lists the options that are at an end of their range. Zero is no such end."""
    return [
        key
        for key, span in space.items()
        if isinstance(span, Interval) and point[key] and point[key] in (span.low, span.high)
    ]


def rate_grid(trials: Trials, start: Point, size: int, extension: int = 2) -> None:
    """Tries rates a factor of 2 apart around `start`'s, and more while an end one is the best."""
    powers: list[int] = []
    new = sorted(range(-(size // 2), size - size // 2), key=abs)
    for _ in range(1 + _MOST_EXTENSIONS):
        trials.run([start | {RATE: cast(float, start[RATE]) * 2.0**power} for power in new])
        powers += new
        winner = powers[int(np.argmin(trials.scores))]
        if winner == min(powers) or np.isinf(trials.scores).all():
            new = [min(powers) - step for step in range(1, 1 + extension)]
        elif winner == max(powers):
            new = [max(powers) + step for step in range(1, 1 + extension)]
        else:
            break


def quasi_random(trials: Trials, space: Dimensions, size: int) -> None:
    """Tries the first points of a scrambled Halton sequence."""
    from scipy.stats import qmc  # slow to import

    units = qmc.Halton(len(space), rng=np.random.default_rng(0)).random(size).tolist()
    trials.run(
        [{key: space[key].at(unit) for key, unit in zip(space, row, strict=True)} for row in units]
    )


def bayesian(trials: Trials, space: Dimensions, size: int) -> None:
    """Tunes all options together in at most `size` trials: a short design, then a Gaussian process.

    Trials come in rounds of two that share their `Choice`s, so that a round is one compiled program
    and the result does not depend on the number of devices. A larger size continues a smaller one.
    At 16 trials Optuna's TPE does worse, and its Gaussian process needs PyTorch and does no better.
    """
    state = _Bayesian(space)
    for places in state.rounds():
        places = list(filter(state.is_new, dict.fromkeys(places)))[: size - len(state.places)]
        if places:
            trials.run([state.point(place) for place in places])
            state.places += places
            state.scores = trials.scores
        if len(state.places) == size:
            break


_ROUND = 2
_RATE_STRIDE = 5.0
_CORRELATED_OVER = math.log(7)  # scores are alike until a setting changes by about this factor
_LONGEST_SCALE = 0.5  # as a share of a range
# In kernel lengths, these are the distance between two choices, a first move, and the longest move.
_CHOICE_DISTANCE, _PROBE, _SPREAD = 0.7, 0.7, 1.2
_RATE_WITH_DECAY = 0.4  # more decay bears a higher rate, and may only help with one
_PROPOSALS, _SHARE_MOVED = 1024, 0.7
_NOISE = 0.1  # as a share of the warped scores' variance
_ADDITIVE_SHARE = 0.7
_WIDEST_GAP = 8.0
_IGNORED = 1e6  # a kernel of this length ignores its axis


class _Place(NamedTuple):
    """A point of the space, as the search sees it."""

    units: tuple[float, ...]
    """How far it lies through each range, from 0 to 1."""
    picks: tuple[int, ...]
    """The index of its value in each choice."""


class _Bayesian:
    """The state of the full search."""

    def __init__(self, space: Dimensions) -> None:
        self._space = space
        self._choices = {key: span for key, span in space.items() if isinstance(span, Choice)}
        self._ranges = {
            key: Interval(**dataclasses.asdict(span))
            for key, span in space.items()
            if isinstance(span, Range)
        }
        widths = np.array([abs(span.log_width) for span in self._ranges.values()])
        self._scales = np.minimum(_CORRELATED_OVER / widths, _LONGEST_SCALE)
        self.places: list[_Place] = []
        self.scores = np.zeros(0)

    def point(self, place: _Place) -> Point:
        """Returns the options' values at a place."""
        point = {k: s.at(u) for (k, s), u in zip(self._ranges.items(), place.units, strict=True)}
        picked = zip(self._choices.items(), place.picks, strict=True)
        settings = point | {key: choice.values[pick] for (key, choice), pick in picked}
        return {key: settings[key] for key in self._space}

    def is_new(self, place: _Place) -> bool:
        """Says whether those values have yet to be tried."""
        return self.point(place) not in map(self.point, self.places)

    @property
    def _best(self) -> _Place:
        """The best place, or the one with the lowest settings while every run has diverged."""
        if np.isinf(self.scores).all():
            return min(self.places)
        return self.places[int(np.argmin(self.scores))]

    def rounds(self) -> Iterator[list[_Place]]:
        """Yields the rounds. Each may read the scores of those before it."""
        start = _Place(tuple(map(_first_unit, self._ranges.values())), (0,) * len(self._choices))
        yield from self._bracket_rate(start) if RATE in self._ranges else [[start]]
        yield from self._probe()
        if not self._ranges and all(len(span.values) == 1 for span in self._choices.values()):
            return
        while proposals := self._filled([]):
            yield proposals

    def _moved(self, place: _Place, axis: int, by: float) -> _Place:
        units = list(place.units)
        units[axis] = float(np.clip(units[axis] + by, 0, 1))
        return place._replace(units=tuple(units))

    def _bracket_rate(self, start: _Place) -> Iterator[list[_Place]]:
        """Finds the rate first, since nothing else can be judged until it is about right."""
        # These are far apart, since two rates that are both much too high may score alike.
        yield [start, self._at_rate(start, _RATE_STRIDE**-2)]
        yield [self._at_rate(self._best, _RATE_STRIDE**power) for power in (1, -1)]
        axis, known = list(self._ranges).index(RATE), None
        while known != (best := self._best):
            if best.units[axis] > min(place.units[axis] for place in self.places):
                return
            yield [self._at_rate(known := best, _RATE_STRIDE**power) for power in (-1, 0.5)]

    def _at_rate(self, place: _Place, factor: float) -> _Place:
        """Multiplies the rate. Below the first rate the total decay falls too, for fine-tuning."""
        units, rate = dict(zip(self._ranges, place.units, strict=True)), self._ranges[RATE]
        units[RATE] = float(np.clip(rate.unit_of(factor * rate.at(units[RATE])), 0, 1))
        share = rate.at(units[RATE]) / rate.at(_first_unit(rate))
        for key, span in self._ranges.items():
            if span.is_total:
                units[key] = span.unit_of(min(share, 1) * span.at(_first_unit(span)))
        return place._replace(units=tuple(units.values()))

    def _probe(self) -> Iterator[list[_Place]]:
        """Tries no weight decay and more of it, moves each other range once, and tries each choice.

        A decay rate moves towards a shorter memory, and any other range towards its wider side.
        """
        keys, spans = list(self._ranges), list(self._ranges.values())

        def probed(place: _Place, axis: int) -> _Place:
            unit = place.units[axis]
            length = 0.5 if unit in (0, 1) else _PROBE * self._scales[axis]
            is_down = round(unit, 2) > 0.5 or (spans[axis].is_decay and unit > 0)
            return self._moved(place, axis, -length if is_down else length)

        for axis in (axis for axis, span in enumerate(spans) if span.is_total):
            more = probed(self._best, axis)
            if RATE in keys:
                rate = keys.index(RATE)
                more = self._moved(more, rate, _RATE_WITH_DECAY * self._scales[rate])
            yield [self._moved(self._best, axis, -1), more]
        axes = [axis for axis, key in enumerate(keys) if key != RATE and not spans[axis].is_total]
        for first in range(0, len(axes), _ROUND):
            yield self._filled([probed(self._best, axis) for axis in axes[first : first + _ROUND]])
        for axis, choice in enumerate(self._choices.values()):
            if len(choice.values) > 1:
                best = self._best
                picks = *best.picks[:axis], 1, *best.picks[axis + 1 :]
                yield self._filled([best._replace(picks=picks)])

    def _filled(self, places: list[_Place]) -> list[_Place]:
        """Fills a round by expected improvement, from around the best place."""
        while len(places) < _ROUND:
            near = self._around_best(places[0].picks if places else None)
            tried, pending, proposed = np.split(
                self._features(self.places + places + near),
                [len(self.places), len(self.places + places)],
            )
            gains = _expected_improvement(tried, self.scores, pending, proposed)
            taken = list(map(self.point, self.places + places))
            ranked = (near[index] for index in np.argsort(-gains, kind="stable"))
            if (found := next((p for p in ranked if self.point(p) not in taken), None)) is None:
                break
            places = [*places, found]
        return places

    def _around_best(self, picks: tuple[int, ...] | None) -> list[_Place]:
        rng, best = np.random.default_rng(len(self.places)), self._best
        shape = _PROPOSALS, len(self._ranges)
        moves = (
            rng.uniform(-1, 1, shape) * _SPREAD * self._scales * (rng.random(shape) < _SHARE_MOVED)
        )
        units = np.clip(np.array(best.units) + moves, 0, 1).tolist()
        counts = [len(choice.values) for choice in self._choices.values()]
        drawn = rng.integers(counts, size=(_PROPOSALS, len(counts))).tolist()
        chosen = map(tuple, drawn) if picks is None else itertools.repeat(picks)
        return [_Place(tuple(row), own) for row, own in zip(units, chosen, strict=False)]

    def _features(self, places: list[_Place]) -> np.ndarray:
        """Gives coordinates in which the kernel's length is 1."""
        columns = [np.array([place.units for place in places]) / self._scales]
        for axis, choice in enumerate(self._choices.values()):
            one_hot = np.eye(len(choice.values))[[place.picks[axis] for place in places]]
            columns.append(one_hot[:, 1:] * _CHOICE_DISTANCE)
        return np.concatenate(columns, 1)


def _first_unit(span: Interval) -> float:
    return 0.5 if span.start is None else span.unit_of(span.start)


def _expected_improvement(
    tried: np.ndarray, scores: np.ndarray, pending: np.ndarray, proposed: np.ndarray
) -> np.ndarray:
    """Returns what a Gaussian process expects each row of `proposed` to gain.

    A pending trial is believed to score as the model expects (Ginsbourger et al., 2010).
    """
    from scipy.stats import norm  # these are slow to import
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    # Most of a setting's effect is its own, so the model can add up gains that it saw apart.
    kernel = kernels.ConstantKernel() + (1 - _ADDITIVE_SHARE) * kernels.Matern(nu=2.5)
    for is_own in np.eye(tried.shape[1], dtype=bool):
        alone = kernels.Matern(np.where(is_own, 1.0, _IGNORED), nu=2.5)
        kernel += _ADDITIVE_SHARE / len(is_own) * alone
    # So few trials cannot fit the kernel's parameters too.
    model = GaussianProcessRegressor(kernel, alpha=_NOISE, optimizer=None)
    model.fit(tried, warped := _warped(scores))
    if len(pending):
        warped = np.append(warped, model.predict(pending))
        model.fit(np.concatenate([tried, pending]), warped)
    mean, deviation = model.predict(proposed, return_std=True)
    z = (warped.min() - mean) / deviation
    return deviation * (z * norm.cdf(z) + norm.pdf(z))


def _warped(scores: np.ndarray) -> np.ndarray:
    """Takes the log of the gap to the best, so that far-off and diverged runs drown nothing."""
    if not np.isfinite(scores).any():
        return np.zeros(len(scores))
    gaps = scores - scores.min()
    positive = gaps[np.isfinite(gaps) & (gaps > 0)]
    typical = np.median(positive) if len(positive) else 1.0
    warped = np.log1p(np.minimum(gaps / typical, _WIDEST_GAP))
    return (warped - warped.mean()) / (warped.std() or 1.0)
