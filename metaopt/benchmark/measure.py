"""Fills one cell of a benchmark: its outcome, its step time, and its runs of other lengths."""

from pathlib import Path

import numpy as np

from metaopt.benchmark import reuse, timing
from metaopt.benchmark.cache import cached
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Cell, Outcome, Timing
from metaopt.benchmark.runner import OnProgress, Runner
from metaopt.benchmark.settings import may_saturate
from metaopt.benchmark.sweep import Sweep
from metaopt.benchmark.workload import Workload


class Measurement:
    """`run` fills `cell`, and the other methods add to it."""

    def __init__(self, workload: Workload, candidate: Candidate, cell: Cell, cache: Path) -> None:
        self._workload, self._settings = workload, workload.settings
        self._candidate, self._cache, self.cell = candidate, cache, cell
        self._runner = Runner(workload, candidate, cache)
        self._stored: reuse.Stored | None = None
        cell.definition, cell.weights_digest = candidate.definition(), candidate.weights_digest()
        cell.program = self._runner.program_digest()

    def run(self, report: OnProgress, stored: reuse.Stored | None = None) -> None:
        """Tunes at the task's budget and trains on fresh seeds, unless `stored` has done so."""
        if stored and self._repeats(stored, report):
            self._stored, self.cell.reused_from = stored, stored.path
        self.cell.outcome = outcome = self._outcome(self._workload.steps, None, report)
        optimizer = self._candidate.build(self._candidate.theta, outcome.tuned, outcome.steps)
        self.cell.name, self.cell.gradients_per_step = optimizer.name, optimizer.gradients_per_step
        self.cell.state_bytes = self._sweep.state_bytes

    def _repeats(self, stored: reuse.Stored, report: OnProgress) -> bool:
        outcome = stored.cell.outcome
        assert outcome is not None
        if stored.needs_check:
            again = self._runner.first_seed(outcome.tuned, report)
            if not reuse.repeats(outcome, again, self._settings):
                reuse.refuse(self.cell, stored.path, "its first seed scores otherwise here")
                return False
        return True

    def _outcome(self, steps: int, neighbour: Outcome | None, report: OnProgress) -> Outcome:
        known = (
            [self._stored.cell.outcome, *self._stored.cell.other_budgets] if self._stored else []
        )
        found = next((outcome for outcome in known if outcome and outcome.steps == steps), None)
        return found or self._runner.outcome(steps, neighbour, report)

    def bracket(self, scores: np.ndarray, report: OnProgress) -> None:
        """Retunes at doubled and halved budgets until they span `scores`, or reach the limit.

        `scores` has a row of seeds for each optimizer. Every seed is spanned, and not just the
        mean, or the ends of the ladder would clip the bootstrap's intervals. Where more steps
        may not help, it always doubles and halves once, and goes on doubling only while they do.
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
            outcome, is_careful = self._main, may_saturate(settings)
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
                has_stalled = outcome.scores(settings).mean() >= reached.mean()
                if is_careful and direction == 1 and has_stalled:
                    break

    def misdeclare(self, report: OnProgress) -> None:
        """Trains the winner for the budget, having told it half as many steps and twice as many."""
        steps, known = self._workload.steps, self._stored.cell.misdeclared if self._stored else {}

        def report_half(share: float) -> None:
            report((len(self.cell.misdeclared) + share) / 2)

        for declared in (-(-steps // 2), 2 * steps):
            self.cell.misdeclared[declared] = known.get(declared) or self._runner.misdeclared(
                self._main.tuned, declared, report_half
            )

    def time(self, reference: "Measurement") -> None:
        def measure() -> Timing:
            other = None if reference is self else reference._single_run()
            return timing.measure(self._single_run(), other, self._workload.steps)

        if self._stored and self._stored.has_same_timing and reference._stored:
            self.cell.timing = self._stored.cell.timing
        programs = [self._sweep.fingerprint, reference._sweep.fingerprint]
        inputs = [programs, reference is self, self._workload.steps, self._settings.precision]
        self.cell.timing = self.cell.timing or cached(self._cache, Timing, inputs, measure)

    @property
    def _main(self) -> Outcome:
        assert self.cell.outcome is not None
        return self.cell.outcome

    @property
    def _sweep(self) -> Sweep:
        return self._runner.sweep(self._main.tuned)

    def _single_run(self) -> timing.RunSteps:
        return self._sweep.single_run(self._main.tuned)
