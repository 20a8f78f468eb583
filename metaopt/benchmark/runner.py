"""Tunes and trains one optimizer on one task, through the cache."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metaopt import layout
from metaopt.baselines import full_spaces
from metaopt.baselines.spaces import Choice
from metaopt.benchmark import bayesian, records, tuning
from metaopt.benchmark.cache import cached
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Outcome, Round, TrialRecord
from metaopt.benchmark.settings import Settings
from metaopt.benchmark.sweep import Run, Sweep, curve_steps
from metaopt.benchmark.tuning import RATE, Point, Trial
from metaopt.benchmark.workload import Workload

_FIRST_TUNING_SEED = 1 << 30
_RETUNING_GRID = 3
_DECIDE_A_RUN = ("seed", "split", "metric", "eval_batches", "precision")
_DECIDE_AN_OUTCOME = ("steps", "seeds", "search", "trials", "tuning_seeds")
_ALMOST_DONE = 0.99

OnProgress = Callable[[float], None]
"""Hears what share of the work is done."""
_OnSteps = Callable[[int], None]


class Runner:
    def __init__(self, workload: Workload, candidate: Candidate, cache: Path) -> None:
        self._workload, self._settings = workload, workload.settings
        self._candidate, self._cache = candidate, cache
        self._space = candidate.space
        if candidate.search == "full":
            views = layout.read(workload.task.layout, workload.shapes[0])
            self._space = full_spaces.for_model(candidate.space, views)
        self._choices = {k: span for k, span in self._space.items() if isinstance(span, Choice)}
        self._sweeps: dict[str, Sweep] = {}

    def sweep(self, point: Point) -> Sweep:
        """The program for the choices in `point`, or for the first ones."""
        chosen = {key: point.get(key, span.values[0]) for key, span in self._choices.items()}
        if (key := repr(chosen)) not in self._sweeps:
            traced = [name for name in self._space if name not in chosen]
            self._sweeps[key] = Sweep(self._workload, self._candidate.given(chosen), traced)
        return self._sweeps[key]

    def _run_inputs(self, point: Point, steps: int) -> list[Any]:
        workload = self._workload
        task = workload.stream_digest.up_to(steps), workload.evaluation_fingerprint
        method = [getattr(self._settings, name) for name in _DECIDE_A_RUN]
        return [self.sweep(point).fingerprint, steps, method, task]

    def _other_programs(self) -> list[str]:
        others = [{k: value} for k, span in self._choices.items() for value in span.values[1:]]
        return [self.sweep(point).fingerprint for point in others]

    def program_digest(self) -> str:
        inputs = [self._run_inputs({}, self._workload.steps), self._other_programs()]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]

    def outcome(self, steps: int, neighbour: Outcome | None, report: OnProgress) -> Outcome:
        """Tuned afresh, or from the outcome at a neighbouring budget, and run on fresh seeds."""
        inputs = [
            *self._run_inputs({}, steps),
            self._other_programs(),
            [getattr(self._settings, name) for name in _DECIDE_AN_OUTCOME],
            [self._candidate.search, repr(self._space), neighbour and neighbour.tuned],
        ]
        return cached(self._cache, Outcome, inputs, lambda: self._measure(steps, neighbour, report))

    def misdeclared(self, tuned: Point, declared: int, report: OnProgress) -> Outcome:
        """Runs of the task's budget, which are told that they have `declared` steps."""
        steps, seeds = self._workload.steps, self._settings.seeds
        inputs = [*self._run_inputs(tuned, steps), tuned, seeds, declared]
        count = _counter(steps * seeds, report)
        train = functools.partial(self._final_runs, tuned, steps, count, declared=declared)
        return cached(self._cache, Outcome, inputs, train)

    def first_seed(self, tuned: Point, report: OnProgress) -> Outcome:
        """The first reported run alone, with its curves."""
        steps = self._workload.steps
        train = functools.partial(
            self._final_runs, tuned, steps, _counter(steps, report), curves=True, seeds=1
        )
        return cached(self._cache, Outcome, [*self._run_inputs(tuned, steps), tuned], train)

    def _measure(self, steps: int, neighbour: Outcome | None, report: OnProgress) -> Outcome:
        runs = planned_runs(self._candidate, self._settings, neighbour is not None)
        count = _counter(steps * runs, report)
        trials = self._tune(steps, neighbour, count)
        tuned = tuning.best(trials).tuned if trials else neighbour.tuned if neighbour else {}
        outcome = self._final_runs(tuned, steps, count, curves=neighbour is None)
        outcome.trials = list(map(_record, trials))
        return outcome

    def _final_runs(
        self,
        tuned: Point,
        steps: int,
        count: _OnSteps,
        curves: bool = False,
        declared: int | None = None,
        seeds: int | None = None,
    ) -> Outcome:
        runs = [Run(tuned, seed) for seed in range(seeds or self._settings.seeds)]
        results = self.sweep(tuned).train(runs, steps, curves, count, declared)
        return Outcome(
            steps=steps,
            tuned=tuned,
            trials=[],
            curve_steps=curve_steps(steps) if curves else [steps],
            curves={
                name: [list(map(records.stored, result[name])) for result in results]
                for name in results[0]
            },
        )

    def _tune(self, steps: int, neighbour: Outcome | None, count: _OnSteps) -> list[Trial]:
        space, search, size = self._space, self._candidate.search, self._settings.trials
        evaluate = functools.partial(self._try, steps=steps, count=count)
        if not space:
            return []
        if search == "random":
            return tuning.quasi_random(evaluate, space, size)
        if search == "grid":
            start = neighbour.tuned if neighbour else self._candidate.middle()
            return tuning.rate_grid(evaluate, start, _RETUNING_GRID if neighbour else size)
        evaluate = functools.partial(self._try_once, steps=steps, count=count)
        if neighbour is None:
            return bayesian.search(evaluate, space, size, steps)
        if RATE not in space or RATE in self._choices:
            return []
        decays = tuning.total_decays(space)
        start = tuning.divided(neighbour.tuned, decays, steps / neighbour.steps)
        return tuning.rate_grid(evaluate, start, _RETUNING_GRID, extension=1, decays=decays)

    def _try(self, points: Sequence[Point], steps: int, count: _OnSteps) -> list[Trial]:
        settings, results = self._settings, []
        seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + settings.tuning_seeds)
        for sweep, alike in itertools.groupby(points, self.sweep):
            results += sweep.train([Run(p, s) for p in alike for s in seeds], steps, on_steps=count)
        finals = [
            [result[name][-1] for result in results]
            for name in (records.score_name(settings), f"{settings.split}/loss")
        ]
        scores = np.where(np.isfinite(finals[1]), records.signed(finals[0], settings), np.inf)
        return list(map(Trial, points, scores.reshape(len(points), -1).mean(1).tolist()))

    def _try_once(self, points: Sequence[Point], steps: int, count: _OnSteps) -> list[Trial]:
        """Cached, so that a search which was stopped, or is given more trials, continues."""

        def train() -> Round:
            return Round(trials=list(map(_record, self._try(points, steps, count))))

        inputs = [*self._run_inputs(points[0], steps), self._settings.tuning_seeds, points]
        return [
            Trial(trial.tuned, np.inf if trial.score is None else trial.score)
            for trial in cached(self._cache, Round, inputs, train).trials
        ]


def planned_runs(candidate: Candidate, settings: Settings, is_retuning: bool = False) -> int:
    """At one budget. A grid may extend itself beyond them."""
    trials = _RETUNING_GRID if is_retuning and candidate.search != "random" else settings.trials
    return settings.seeds + bool(candidate.space) * trials * settings.tuning_seeds


def _record(trial: Trial) -> TrialRecord:
    return TrialRecord(tuned=trial.tuned, score=records.stored(trial.score))


def _counter(planned: int, report: OnProgress) -> _OnSteps:
    done = 0

    def count(taken: int) -> None:
        nonlocal done
        done += taken
        report(min(done / planned, _ALMOST_DONE))  # a grid may extend itself

    return count
