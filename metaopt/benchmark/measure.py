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
from metaopt.benchmark.arena import Arena
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Cell, Outcome, Timing, TrialRecord
from metaopt.benchmark.runner import Run, Runner, curve_steps
from metaopt.benchmark.settings import METHOD

_FIRST_TUNING_SEED = 1 << 30
_RETUNING_GRID = 3
_NOT_IN_KEY = ("references", "max_budget", "tune_learned")
_PROCEDURE_VERSION = 1  # raise it when the same programs would be tuned or scored differently

_Stored = TypeVar("_Stored", Outcome, Timing)


class Measurement:
    def __init__(self, arena: Arena, candidate: Candidate, cache: Path) -> None:
        self._settings, self._candidate, self._cache = arena.settings, candidate, cache
        is_grid = arena.settings.search == "grid"
        self._space = {
            k: v for k, v in candidate.space.items() if k == "learning_rate" or not is_grid
        }
        self._runner = Runner(arena, candidate, list(self._space))
        outcome = self._outcome(arena.settings.steps, None)
        optimizer = candidate.build(candidate.theta, outcome.tuned, outcome.steps)
        self.cell = Cell(
            optimizer=candidate.label,
            task=arena.family.name,
            name=optimizer.name,
            gradients_per_step=optimizer.gradients_per_step,
            state_bytes=self._runner.state_bytes,
            outcome=outcome,
        )

    def bracket(self, scores: np.ndarray) -> None:
        """Retunes at doubled and halved budgets until they span `scores`, or reach the limit.

        `scores` has a row of seeds for each optimizer. Every seed is spanned, and not just the
        mean, or the ends of the ladder would clip the bootstrap's intervals.
        """
        settings = self._settings
        finite = scores.reshape(-1, settings.seeds)
        finite = finite[np.isfinite(finite).all(1)]
        assert self.cell.outcome is not None
        for direction in (1, -1):
            outcome = self.cell.outcome
            for power in range(1, settings.max_budget.bit_length()):
                reached = outcome.scores(settings)
                steps = round(settings.steps * 2.0 ** (direction * power))
                if not np.any(direction * (reached - finite) > 0) or steps in (0, outcome.steps):
                    break
                outcome = self._outcome(steps, outcome.tuned)
                self.cell.other_budgets.append(outcome)

    def time(self, reference: "Measurement") -> None:
        def measure() -> Timing:
            other = None if reference is self else reference._single_run()
            return timing.measure(self._single_run(), other, self._settings.steps)

        inputs = ["timing", reference._runner.fingerprint, reference is self, self._settings.steps]
        self.cell.timing = self._cached(Timing, inputs, measure)

    def _single_run(self) -> timing.RunSteps:
        assert self.cell.outcome is not None
        return self._runner.single_run(self.cell.outcome.tuned)

    def _outcome(self, steps: int, neighbour: dict[str, float] | None) -> Outcome:
        method = [getattr(self._settings, name) for name in METHOD if name not in _NOT_IN_KEY]
        inputs = [repr(self._space), steps, method]
        return self._cached(Outcome, inputs, lambda: self._measure(steps, neighbour))

    def _cached(
        self, kind: type[_Stored], inputs: list[Any], make: Callable[[], _Stored]
    ) -> _Stored:
        machine = hardware() | {"devices": None, "jax": jax.__version__}
        text = json.dumps([_PROCEDURE_VERSION, self._runner.fingerprint, *inputs, machine])
        path = self._cache / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"
        result = None
        with contextlib.suppress(OSError, pydantic.ValidationError):
            result = kind.model_validate_json(path.read_bytes())
        if processes.on_any_process(result is None) or result is None:
            result = make()
            if processes.is_main_process():
                files.write_atomically(path, result.model_dump_json())
        return result

    def _measure(self, steps: int, neighbour: dict[str, float] | None) -> Outcome:
        trials, is_main = self._tune(steps, neighbour), neighbour is None
        tuned = tuning.best(trials).tuned if trials else {}
        runs = [Run(tuned, seed) for seed in range(self._settings.seeds)]
        results = self._runner.train(runs, steps, curves=is_main)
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

    def _tune(self, steps: int, neighbour: dict[str, float] | None) -> list[tuning.Trial]:
        settings = self._settings
        seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + settings.tuning_seeds)

        def evaluate(points: Sequence[dict[str, float]]) -> list[tuning.Trial]:
            results = self._runner.train([Run(p, seed) for p in points for seed in seeds], steps)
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
