"""Measures one cell: it tunes an optimizer on a task, trains the winner, and times a step."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pydantic

from metaopt import layout
from metaopt.baselines import spaces
from metaopt.benchmark import records, search, store, timing
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.forecast import OnProgress
from metaopt.benchmark.records import Cell, Outcome, Point, TaskRecord, Timing, Trial, Value
from metaopt.benchmark.search import RATE
from metaopt.benchmark.settings import METHOD, Settings, effort_of
from metaopt.benchmark.trainer import Trainer, curve_steps
from metaopt.benchmark.workload import Workload

_RETUNING_GRID = 3
_ALMOST_DONE = 0.99
_START_TOLERANCE, _END_TOLERANCE, _DEVIATIONS = 2e-3, 0.01, 3

_OnSteps = Callable[[int], None]


class Round(pydantic.BaseModel):
    """Trials that ran together, as the cache holds them."""

    scores: list[Value]
    """The score of each point on each seed."""


class Measurement:
    """Fills `cell`. Call `run` first; `time`, `misdeclare` and `bracket` add to what it found."""

    def __init__(
        self,
        workload: Workload,
        task: TaskRecord,
        candidate: Candidate,
        cell: Cell,
        kept: store.Store,
    ) -> None:
        self._workload, self._settings, self._task = workload, workload.settings, task
        self._candidate, self._store, self.cell = candidate, kept, cell
        self._space = candidate.space
        if candidate.search == "full" and candidate.setting is None:
            views = layout.read(workload.task.layout, workload.shapes[0])
            self._space = spaces.for_model(candidate.space, views)
        self._choices = {k: x for k, x in self._space.items() if isinstance(x, spaces.Choice)}
        self._trainers: dict[str, Trainer] = {}
        self._stored: store.Stored | None = None
        cell.definition, cell.weights_digest = candidate.definition(), candidate.weights_digest()
        cell.program = store.digest(self._all_inputs(task.steps))[:16]

    def run(self, report: OnProgress) -> None:
        """Tunes at the task's budget and trains on fresh seeds, unless stored results did so."""
        cell, stored = self.cell, self._store.find(self.cell, self._task)
        if stored and (not stored.needs_check or self._repeats(stored, report)):
            self._stored, cell.reused_from = stored, stored.path or stored.cell.reused_from
        cell.outcome = outcome = self._outcome(self._task.steps, None, report)
        optimizer = self._candidate.build(self._candidate.theta, outcome.tuned, outcome.steps)
        cell.name, cell.gradients_per_step = optimizer.name, optimizer.gradients_per_step
        cell.state_bytes = self._trainer(outcome.tuned).state_bytes

    def _outcome(self, steps: int, neighbour: Outcome | None, report: OnProgress) -> Outcome:
        """Tunes afresh, or from the outcome at a neighbouring budget, and runs the winner."""
        stream = self._workload.stream_digest.up_to(steps)
        known = (
            [self._stored.cell.outcome, *self._stored.cell.other_budgets] if self._stored else []
        )
        for old in filter(None, known):
            if old.steps == steps and old.stream_digest in ("", stream):
                return old

        def measure() -> Outcome:
            runs = planned_runs(self._candidate, self._settings, neighbour is not None)
            count = counter(steps * runs, report)
            point, trials = self._tune(steps, neighbour, count)
            tuned = search.as_options(point, self._space, steps)
            outcome = self._final_runs(tuned, steps, count, curves=neighbour is None)
            outcome.trials, outcome.stream_digest = trials, stream
            if trials and not neighbour:
                outcome.on_edge = search.on_edge(point, self._space)
            return outcome

        method = [getattr(self._settings, name) for name in METHOD]
        start = neighbour and [neighbour.tuned, neighbour.steps]
        inputs = [self._all_inputs(steps), method, self.cell.definition, start]
        return self._store.cached(Outcome, inputs, measure)

    def _tune(
        self, steps: int, neighbour: Outcome | None, count: _OnSteps
    ) -> tuple[Point, list[Trial]]:
        """At another budget, the full search retunes only the rate, and keeps the total decay."""
        space, method, effort = self._space, self._candidate.search, effort_of(self._settings)
        if self._candidate.setting or not space:
            return self._candidate.setting or {}, []
        evaluate = functools.partial(self.score, steps=steps, count=count)
        trials = search.Trials(evaluate, effort.tuning_seeds)
        if method == "random":
            search.quasi_random(trials, space, effort.trials)
        elif neighbour:
            start = search.as_point(neighbour.tuned, space, neighbour.steps)
            if RATE not in space or RATE in self._choices:
                return start, []
            search.rate_grid(trials, start, _RETUNING_GRID, extension=2 if method == "grid" else 1)
        elif method == "grid":
            search.rate_grid(trials, self._candidate.middle(), effort.trials)
        else:
            search.bayesian(trials, space, effort.trials)
        best = trials.choose(0 if neighbour else effort.finalists)
        return best, [
            Trial(
                tuned=search.as_options(point, space, steps),
                score=records.stored(score),
                reruns=list(map(records.stored, np.ravel(trials.reruns.get(place, [])).tolist())),
            )
            for place, (point, score) in enumerate(zip(trials.points, trials.scores, strict=True))
        ]

    def score(
        self, points: Sequence[Point], seeds: range, steps: int, count: _OnSteps
    ) -> np.ndarray:
        """Trains each point on each seed. A search that was stopped continues from the cache."""
        task, tried = self._task, [search.as_options(p, self._space, steps) for p in points]

        def measure() -> Round:
            results = []
            for trainer, alike in itertools.groupby(tried, self._trainer):
                runs = list(itertools.product(alike, seeds))
                results += trainer.train(runs, steps, on_steps=count)
            values, losses = (
                [result[name][-1] for result in results]
                for name in (task.curve, f"{task.split}/loss")
            )
            scores = records.as_scores(values, losses, task.judged_by)
            return Round(scores=list(map(records.stored, scores.tolist())))

        inputs = [[self._inputs(point, steps) for point in tried], tried, list(seeds)]
        scores = np.array(self._store.cached(Round, inputs, measure).scores, float)
        return np.nan_to_num(scores, nan=np.inf).reshape(len(points), len(seeds), 1)

    def _final_runs(
        self,
        tuned: Point,
        steps: int,
        count: _OnSteps,
        curves: bool = False,
        declared: int | None = None,
        seeds: int | None = None,
    ) -> Outcome:
        runs = [(tuned, seed) for seed in range(seeds or self._settings.seeds)]
        results = self._trainer(tuned).train(runs, steps, curves, count, declared)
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

    def time(self, reference: "Measurement") -> None:
        """Times a step, in turns with the reference's."""
        ours, theirs = (one._trainer(one._main.tuned) for one in (self, reference))

        def measure() -> Timing:
            other = None if reference is self else theirs.single_run(reference._main.tuned)
            return timing.measure(ours.single_run(self._main.tuned), other, self._task.steps)

        if self._stored and self._stored.has_same_timing and reference._stored:
            self.cell.timing = self._stored.cell.timing
        programs = [ours.fingerprint, theirs.fingerprint]
        inputs = [programs, reference is self, self._task.steps, self._settings.precision]
        self.cell.timing = self.cell.timing or self._store.cached(Timing, inputs, measure)

    def misdeclare(self, report: OnProgress) -> None:
        """Trains the winner for the budget, having told it half as many steps and twice as many."""
        steps, tuned, seeds = self._task.steps, self._main.tuned, self._settings.seeds
        known = self._stored.cell.misdeclared if self._stored else {}
        count = counter(2 * steps * seeds, report)
        for declared in (-(-steps // 2), 2 * steps):
            measure = functools.partial(self._final_runs, tuned, steps, count, declared=declared)
            inputs = [self._inputs(tuned, steps), tuned, seeds, declared]
            outcome = known.get(declared) or self._store.cached(Outcome, inputs, measure)
            self.cell.misdeclared[declared] = outcome

    def keep_other_budgets(self) -> None:
        """Holds a reference's stored budgets until `bracket`, so that a stop cannot lose them."""
        self.cell.other_budgets = list(self._stored.cell.other_budgets) if self._stored else []

    def bracket(self, scores: np.ndarray, report: OnProgress) -> None:
        """Retunes a reference at doubled and halved budgets, until they span `scores`.

        `scores` has a row of seeds for each optimizer. Every seed is spanned, and not just the
        mean, so that intervals can close. Doubling also ends when it has stopped helping.
        """
        cell, budget, needed = self.cell, self._task.steps, list[Outcome]()
        finite = scores[np.isfinite(scores).all(1)]
        powers = range(1, self._settings.max_budget.bit_length())
        whole = budget * sum(2.0**power + 2.0**-power for power in powers)

        def report_share(share: float) -> None:
            report((sum(outcome.steps for outcome in needed) + share * steps) / whole)

        for direction in (1, -1):
            outcome = self._main
            for power in powers:
                reached, steps = (
                    outcome.scores(self._task),
                    round(budget * 2.0 ** (direction * power)),
                )
                is_spanned = power > 1 and not np.any(direction * (reached - finite) > 0)
                if is_spanned or not 0 < steps < 2**31 or steps == outcome.steps:
                    break
                needed.append(outcome := self._outcome(steps, outcome, report_share))
                cell.other_budgets = [o for o in cell.other_budgets if o.steps != steps] + [outcome]
                self._store.save_unfinished()
                if direction == 1 and outcome.scores(self._task).mean() >= reached.mean():
                    break
        cell.other_budgets = needed

    def _repeats(self, stored: store.Stored, report: OnProgress) -> bool:
        """Says whether the first seed starts as the stored one did, and ends among the seeds.

        Rounding differs between versions and machines, and training amplifies it.
        """
        outcome, steps, name = stored.cell.outcome, self._task.steps, self._task.curve
        assert outcome is not None
        tuned, count = outcome.tuned, counter(steps, report)
        measure = functools.partial(self._final_runs, tuned, steps, count, curves=True, seeds=1)
        again = self._store.cached(Outcome, [self._inputs(tuned, steps), tuned], measure)
        old, (new,) = np.array(outcome.curves[name], float), np.array(again.curves[name], float)
        spread = _DEVIATIONS * np.nan_to_num(old[:, -1].std())
        starts_alike = np.isclose(new[0], old[0, 0], _START_TOLERANCE, equal_nan=True)
        if starts_alike and np.isclose(new[-1], old[0, -1], _END_TOLERANCE, spread, equal_nan=True):
            return True
        self._store.refuse(self.cell, stored.path, "its first seed scores otherwise here")
        return False

    @property
    def _main(self) -> Outcome:
        assert self.cell.outcome is not None
        return self.cell.outcome

    def _trainer(self, point: Point) -> Trainer:
        """Returns the programs for the choices in `point`, or for the first ones."""
        chosen = {key: point.get(key, span.values[0]) for key, span in self._choices.items()}
        if (key := repr(chosen)) not in self._trainers:
            traced = [name for name in self._space if name not in chosen]
            self._trainers[key] = Trainer(self._workload, self._candidate.given(chosen), traced)
        return self._trainers[key]

    def _inputs(self, point: Point, steps: int) -> list[Any]:
        """Lists what decides a run, besides its seed and the traced values of `point`."""
        workload, settings = self._workload, self._settings
        task = workload.stream_digest.up_to(steps), workload.evaluation_fingerprint
        judging = self._task.split, self._task.metric, settings.eval_batches, settings.precision
        return [self._trainer(point).fingerprint, steps, settings.seed, task, judging]

    def _all_inputs(self, steps: int) -> list[Any]:
        """Lists that for the first choices, and for each other value of a choice."""
        others = [{key: value} for key, span in self._choices.items() for value in span.values[1:]]
        return [self._inputs(point, steps) for point in [{}, *others]]


def planned_runs(candidate: Candidate, settings: Settings, is_retuning: bool = False) -> int:
    """Counts the runs at one budget. A grid may extend itself beyond them."""
    trials, seeds, finalists = effort_of(settings)
    if is_retuning:
        trials, finalists = trials if candidate.search == "random" else _RETUNING_GRID, 0
    tuning = trials * seeds + finalists * search.RERUN_SEEDS
    return settings.seeds + (tuning if candidate.space and not candidate.setting else 0)


def counter(planned: float, report: OnProgress) -> _OnSteps:
    """Returns a function that adds up steps, and reports them as a share of those planned."""
    done = 0

    def count(taken: int) -> None:
        nonlocal done
        done += taken
        report(min(done / planned, _ALMOST_DONE))  # a grid may extend itself

    return count
