"""Tunes several settings together in few trials: a short design, then Bayesian optimisation.

Trials come in rounds of two that share their `Choice`s, so that a round is one compiled program and
the result does not depend on the number of devices. A larger budget continues a smaller one.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metaopt.baselines.spaces import Choice, Dimensions, Interval, Range
from metaopt.benchmark import surrogate
from metaopt.benchmark.tuning import RATE, Evaluate, Point, Trial, with_total_decay

_ROUND = 2
_RATE_STRIDE = 5.0
_CORRELATED_OVER = math.log(7)  # scores are alike until a setting changes by about this factor
_LONGEST_SCALE = 0.5  # of a range
# In such lengths: between two choices, a first move, and the most that a proposal moves.
_CHOICE_DISTANCE, _PROBE, _SPREAD = 0.7, 0.7, 0.6
_RATE_WITH_DECAY = 0.4  # more decay bears a higher rate, and may only help with one
_PROPOSALS, _SHARE_MOVED = 1024, 0.7


class _Place(NamedTuple):
    """A point of the space, as the search sees it."""

    units: tuple[float, ...]
    """How far through each range."""
    picks: tuple[int, ...]
    """Which value of each choice."""


def search(evaluate: Evaluate, space: Dimensions, budget: int, steps: int) -> list[Trial]:
    """At most `budget` trials, for runs of `steps` steps."""
    state = _Search(space, steps)
    trials: list[Trial] = []
    for places in state.rounds():
        places = list(filter(state.is_new, dict.fromkeys(places)))[: budget - len(trials)]
        if places:
            trials += evaluate([state.point(place) for place in places])
            state.places += places
            state.scores = np.array([trial.score for trial in trials])
        if len(trials) == budget:
            break
    return trials


class _Search:
    def __init__(self, space: Dimensions, steps: int) -> None:
        self._space, self._steps = space, steps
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
        point = {k: s.at(u) for (k, s), u in zip(self._ranges.items(), place.units, strict=True)}
        picked = zip(self._choices.items(), place.picks, strict=True)
        settings = point | {key: choice.values[pick] for (key, choice), pick in picked}
        return with_total_decay({k: settings[k] for k in self._space}, self._space, self._steps)

    def is_new(self, place: _Place) -> bool:
        return self.point(place) not in map(self.point, self.places)

    @property
    def _best(self) -> _Place:
        """While every run has diverged, the one with the lowest settings."""
        if np.isinf(self.scores).all():
            return min(self.places)
        return self.places[int(np.argmin(self.scores))]

    def rounds(self) -> Iterator[list[_Place]]:
        """Each round may read the scores of those before it."""
        units = [0.5 if s.start is None else s.unit_of(s.start) for s in self._ranges.values()]
        start = _Place(tuple(units), (0,) * len(self._choices))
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
        """Nothing else can be judged before the rate is about right."""
        # Far apart, since two rates that are both much too high may score alike.
        yield [start, self._at_rate(start, _RATE_STRIDE**-2)]
        yield [self._at_rate(self._best, _RATE_STRIDE**power) for power in (1, -1)]
        axis, known = list(self._ranges).index(RATE), None
        while known != (best := self._best):
            if best.units[axis] > min(place.units[axis] for place in self.places):
                return
            yield [self._at_rate(known := best, _RATE_STRIDE**power) for power in (-1, 0.5)]

    def _at_rate(self, place: _Place, factor: float) -> _Place:
        """The decay stays, so its total follows the rate: none to speak of in fine-tuning."""
        units = [
            np.clip(span.unit_of(factor * span.at(unit)), 0, 1)
            if key == RATE or span.is_total
            else unit
            for (key, span), unit in zip(self._ranges.items(), place.units, strict=True)
        ]
        return place._replace(units=tuple(map(float, units)))

    def _probe(self) -> Iterator[list[_Place]]:
        """Moves each other range once, towards its wider side, and tries each choice's second."""

        def probed(place: _Place, axis: int) -> _Place:
            unit = place.units[axis]
            length = 0.5 if unit in (0, 1) else _PROBE * self._scales[axis]
            if round(unit, 2) > 0.5:
                return self._moved(place, axis, -length)
            if list(self._ranges.values())[axis].is_total and RATE in self._ranges:
                rate = list(self._ranges).index(RATE)
                place = self._moved(place, rate, _RATE_WITH_DECAY * self._scales[rate])
            return self._moved(place, axis, length)

        axes = [axis for axis, key in enumerate(self._ranges) if key != RATE]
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
            gains = surrogate.expected_improvement(tried, self.scores, pending, proposed)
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
        """In which a distance of 1 is the kernel's length."""
        columns = [np.array([place.units for place in places]) / self._scales]
        for axis, choice in enumerate(self._choices.values()):
            one_hot = np.eye(len(choice.values))[[place.picks[axis] for place in places]]
            columns.append(one_hot[:, 1:] * _CHOICE_DISTANCE)
        return np.concatenate(columns, 1)
