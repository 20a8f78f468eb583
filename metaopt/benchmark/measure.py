"""Measures one optimizer on one task, and caches each budget's outcome."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metaopt import layout
from metaopt.baselines import full_spaces
from metaopt.baselines.spaces import Choice
from metaopt.benchmark import bayesian, records, timing, tuning
from metaopt.benchmark.cache import cached
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Cell, Outcome, Round, Timing, TrialRecord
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


class Measurement:
    """One cell of a benchmark. `run` fills it, and the other methods add to it."""

    def __init__(self, workload: Workload, candidate: Candidate, cache: Path) -> None:
        self._workload, self._settings = workload, workload.settings
        self._candidate, self._cache = candidate, cache
        self._space = candidate.space
        if candidate.search == "full":
            views = layout.read(workload.task.layout, workload.shapes[0])
            self._space = full_spaces.for_model(candidate.space, views)
        self._choices = {k: span for k, span in self._space.items() if isinstance(span, Choice)}
        self._sweeps: dict[str, Sweep] = {}
        self.cell = Cell(optimizer=candidate.label, task=workload.family.name)

    def run(self, report: OnProgress) -> None:
        """Tunes at the benchmark's budget, and then trains on fresh seeds."""
        outcome = self._outcome(self._workload.steps, None, report)
        optimizer = self._candidate.build(self._candidate.theta, outcome.tuned, outcome.steps)
        self.cell.name, self.cell.gradients_per_step = optimizer.name, optimizer.gradients_per_step
        self.cell.state_bytes, self.cell.outcome = self._sweep(outcome.tuned).state_bytes, outcome

    def bracket(self, scores: np.ndarray, report: OnProgress) -> None:
        """Retunes at doubled and halved budgets until they span `scores`, or reach the limit.

        `scores` has a row of seeds for each optimizer. Every seed is spanned, and not just the
        mean, or the ends of the ladder would clip the bootstrap's intervals. The full search
        always doubles once, to see whether more steps help, and doubles only while they do.
        """
        settings, budget = self._settings, self._workload.steps
        finite = scores.reshape(-1, settings.seeds)
        finite = finite[np.isfinite(finite).all(1)]
        # Progress is against the whole ladder, of which a task may need little.
        powers = range(1, settings.max_budget.bit_length())
        whole, done = sum(2.0**power + 2.0**-power for power in powers), 0.0

        def report_rung(share: float) -> None:
            report((done + share * steps / budget) / whole)

        for direction in (1, -1):
            outcome, is_careful = self._main, settings.search == "full" and direction == 1
            for power in powers:
                reached = outcome.scores(settings)
                steps = round(budget * 2.0 ** (direction * power))
                is_needed = np.any(direction * (reached - finite) > 0) or (
                    is_careful and power == 1
                )
                if not (is_needed and 0 < steps < 2**31 and steps != outcome.steps):
                    break
                outcome = self._outcome(steps, outcome, report_rung)
                done += steps / budget
                self.cell.other_budgets.append(outcome)
                if is_careful and outcome.scores(settings).mean() >= reached.mean():
                    break

    def misdeclare(self, report: OnProgress) -> None:
        """Trains the winner for the budget, having told it half as many steps and twice as many."""
        tuned, steps = self._main.tuned, self._workload.steps
        count = _counter(2 * steps * self._settings.seeds, report)
        for declared in (-(-steps // 2), 2 * steps):
            inputs = [*self._run_inputs(tuned, steps), tuned, self._settings.seeds, declared]
            train = functools.partial(self._final_runs, tuned, steps, count, declared=declared)
            self.cell.misdeclared[declared] = cached(self._cache, Outcome, inputs, train)

    def time(self, reference: "Measurement") -> None:
        def measure() -> Timing:
            other = None if reference is self else reference._single_run()
            return timing.measure(self._single_run(), other, self._workload.steps)

        programs = [one._sweep(one._main.tuned).fingerprint for one in (self, reference)]
        inputs = [programs, reference is self, self._workload.steps, self._settings.precision]
        self.cell.timing = cached(self._cache, Timing, inputs, measure)

    @property
    def _main(self) -> Outcome:
        assert self.cell.outcome is not None
        return self.cell.outcome

    def _single_run(self) -> timing.RunSteps:
        return self._sweep(self._main.tuned).single_run(self._main.tuned)

    def _sweep(self, point: Point) -> Sweep:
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
        return [self._sweep(point).fingerprint, steps, method, task]

    def _outcome(self, steps: int, neighbour: Outcome | None, report: OnProgress) -> Outcome:
        others = [{k: value} for k, span in self._choices.items() for value in span.values[1:]]
        inputs = [
            *self._run_inputs({}, steps),
            [self._sweep(point).fingerprint for point in others],
            [getattr(self._settings, name) for name in _DECIDE_AN_OUTCOME],
            [self._candidate.search, repr(self._space), neighbour and neighbour.tuned],
        ]
        return cached(self._cache, Outcome, inputs, lambda: self._measure(steps, neighbour, report))

    def _measure(self, steps: int, neighbour: Outcome | None, report: OnProgress) -> Outcome:
        settings = self._settings
        is_regrid = neighbour and self._candidate.search != "random"
        points = bool(self._space) * (_RETUNING_GRID if is_regrid else settings.trials)
        count = _counter(steps * (settings.seeds + points * settings.tuning_seeds), report)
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
    ) -> Outcome:
        runs = [Run(tuned, seed) for seed in range(self._settings.seeds)]
        results = self._sweep(tuned).train(runs, steps, curves, count, declared)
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
        for sweep, alike in itertools.groupby(points, self._sweep):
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


def _record(trial: Trial) -> TrialRecord:
    return TrialRecord(tuned=trial.tuned, score=records.stored(trial.score))


def _counter(planned: int, report: OnProgress) -> _OnSteps:
    done = 0

    def count(taken: int) -> None:
        nonlocal done
        done += taken
        report(min(done / planned, _ALMOST_DONE))  # a grid may extend itself

    return count
