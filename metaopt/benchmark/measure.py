"""Measures one optimizer on one task, and caches each budget's outcome."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import pydantic

from metaopt._run.mesh import hardware
from metaopt._util import files, processes
from metaopt.benchmark import records, timing, tuning
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Cell, Outcome, Timing, TrialRecord
from metaopt.benchmark.settings import METHOD
from metaopt.benchmark.sweep import Run, Sweep, curve_steps
from metaopt.benchmark.workload import Scores, Workload

_FIRST_TUNING_SEED = 1 << 30
_RETUNING_GRID = 3
_NOT_IN_KEY = ("references", "max_budget", "tune_learned")
_PROCEDURE_VERSION = 2  # raise it when the same programs would be tuned or scored differently
_ALMOST_DONE = 0.99

OnProgress = Callable[[float], None]
"""Hears what share of the work is done."""
_Stored = TypeVar("_Stored", Outcome, Timing)


class Measurement:
    """One cell of a benchmark. `run` fills it, and `time` and `bracket` add to it."""

    def __init__(self, workload: Workload, candidate: Candidate, cache: Path) -> None:
        self._workload, self._settings = workload, workload.settings
        self._candidate, self._cache = candidate, cache
        is_grid = workload.settings.search == "grid"
        self._space = {
            k: v for k, v in candidate.space.items() if k == "learning_rate" or not is_grid
        }
        self._sweep = Sweep(workload, candidate, list(self._space))
        self.cell = Cell(optimizer=candidate.label, task=workload.family.name)

    def run(self, report: OnProgress) -> None:
        """Tunes at the benchmark's budget, and then trains on fresh seeds."""
        outcome = self._outcome(self._settings.steps, None, report)
        optimizer = self._candidate.build(self._candidate.theta, outcome.tuned, outcome.steps)
        self.cell.name, self.cell.gradients_per_step = optimizer.name, optimizer.gradients_per_step
        self.cell.state_bytes, self.cell.outcome = self._sweep.state_bytes, outcome

    def bracket(self, scores: np.ndarray, report: OnProgress) -> None:
        """Retunes at doubled and halved budgets until they span `scores`, or reach the limit.

        `scores` has a row of seeds for each optimizer. Every seed is spanned, and not just the
        mean, or the ends of the ladder would clip the bootstrap's intervals.
        """
        settings = self._settings
        finite = scores.reshape(-1, settings.seeds)
        finite = finite[np.isfinite(finite).all(1)]
        assert self.cell.outcome is not None
        # Progress is against the whole ladder, of which a task may need little.
        powers = range(1, settings.max_budget.bit_length())
        whole, done = sum(2.0**power + 2.0**-power for power in powers), 0.0

        def report_rung(share: float) -> None:
            report((done + share * steps / settings.steps) / whole)

        for direction in (1, -1):
            outcome = self.cell.outcome
            for power in powers:
                reached = outcome.scores(settings)
                steps = round(settings.steps * 2.0 ** (direction * power))
                is_possible = 0 < steps < 2**31 and steps != outcome.steps
                if not (is_possible and np.any(direction * (reached - finite) > 0)):
                    break
                outcome = self._outcome(steps, outcome.tuned, report_rung)
                done += steps / settings.steps
                self.cell.other_budgets.append(outcome)

    def time(self, reference: "Measurement") -> None:
        def measure() -> Timing:
            other = None if reference is self else reference._single_run()
            return timing.measure(self._single_run(), other, self._settings.steps)

        inputs = ["timing", reference._sweep.fingerprint, reference is self, self._settings.steps]
        self.cell.timing = self._cached(Timing, inputs, measure)

    def _single_run(self) -> timing.RunSteps:
        assert self.cell.outcome is not None
        return self._sweep.single_run(self.cell.outcome.tuned)

    def _outcome(
        self, steps: int, neighbour: dict[str, float] | None, report: OnProgress
    ) -> Outcome:
        method = [getattr(self._settings, name) for name in METHOD if name not in _NOT_IN_KEY]
        task = self._workload.stream_digest.up_to(steps), self._workload.evaluation_fingerprint
        inputs = [repr(self._space), steps, method, task]
        return self._cached(Outcome, inputs, lambda: self._measure(steps, neighbour, report))

    def _cached(
        self, kind: type[_Stored], inputs: list[Any], make: Callable[[], _Stored]
    ) -> _Stored:
        machine = hardware() | {"devices": None, "jax": jax.__version__}
        program: list[str] = [self._sweep.fingerprint, self._settings.precision]
        text = json.dumps([_PROCEDURE_VERSION, *program, *inputs, machine])
        path = self._cache / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"
        result = None
        with contextlib.suppress(OSError, pydantic.ValidationError):
            result = kind.model_validate_json(path.read_bytes())
        if processes.on_any_process(result is None) or result is None:
            result = make()
            if processes.is_main_process():
                files.write_atomically(path, result.model_dump_json())
        return result

    def _measure(
        self, steps: int, neighbour: dict[str, float] | None, report: OnProgress
    ) -> Outcome:
        settings, is_main, done = self._settings, neighbour is None, 0
        points = _RETUNING_GRID if neighbour and settings.search == "grid" else settings.trials
        planned = steps * (settings.seeds + bool(self._space) * points * settings.tuning_seeds)

        def count(taken: int) -> None:
            nonlocal done
            done += taken
            report(min(done / planned, _ALMOST_DONE))  # a grid may extend itself

        trials = self._tune(lambda runs: self._sweep.train(runs, steps, on_steps=count), neighbour)
        tuned = tuning.best(trials).tuned if trials else {}
        runs = [Run(tuned, seed) for seed in range(settings.seeds)]
        results = self._sweep.train(runs, steps, curves=is_main, on_steps=count)
        return Outcome(
            steps=steps,
            tuned=tuned,
            trials=[TrialRecord(tuned=t.tuned, score=records.stored(t.score)) for t in trials],
            curve_steps=curve_steps(steps) if is_main else [steps],
            curves={
                name: [list(map(records.stored, result[name])) for result in results]
                for name in results[0]
            },
        )

    def _tune(
        self, train: Callable[[list[Run]], list[Scores]], neighbour: dict[str, float] | None
    ) -> list[tuning.Trial]:
        settings = self._settings
        seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + settings.tuning_seeds)

        def evaluate(points: Sequence[dict[str, float]]) -> list[tuning.Trial]:
            results = train([Run(p, seed) for p in points for seed in seeds])
            finals = [
                [result[name][-1] for result in results]
                for name in (records.score_name(settings), f"{settings.split}/loss")
            ]
            scores = np.where(np.isfinite(finals[1]), records.signed(finals[0], settings), np.inf)
            means = scores.reshape(len(points), -1).mean(1).tolist()
            return [tuning.Trial(*trial) for trial in zip(points, means, strict=True)]

        if not self._space:
            return []
        if settings.search == "random":
            return tuning.quasi_random(evaluate, self._space, settings.trials)
        if neighbour:
            return tuning.rate_grid(evaluate, neighbour, _RETUNING_GRID)
        start = {"learning_rate": float(f"{self._space['learning_rate'].at(0.5):.3g}")}
        return tuning.rate_grid(evaluate, start, settings.trials)
