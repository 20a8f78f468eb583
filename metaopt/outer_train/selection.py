"""Compares theta with the starting weights as a run goes, keeps the best, and gives the verdict.

The best of many noisy scores flatters its weights. So one set of seeds picks the best, and
another says what they are worth.
"""

import time
from typing import Literal, NamedTuple

import numpy as np

from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.outer_train.advice import advise
from metaopt.outer_train.checkpoints import Checkpoint
from metaopt.outer_train.evaluator import (
    CURVE_ROUNDS,
    VERDICT_ROUNDS,
    Evaluator,
    Scores,
    has_test_scores,
)
from metaopt.outer_train.history import Evaluation, Gain, History, TaskResult, Verdict
from metaopt.outer_train.monitor import Compute

_VERDICT_SHARE = 0.05  # of the run's inner steps, but at least one round


class Weights(NamedTuple):
    """Theta, and the outer step after which it was taken."""

    step: int
    theta: Tree


class Selection:
    """A run's last step is a candidate only for its verdict, so extending it changes no other."""

    def __init__(self, evaluator: Evaluator, start: Tree, best: Tree, history: History) -> None:
        self._evaluator, self._problem = evaluator, evaluator.problem
        self._start, self._best, self.history = start, best, history

    @staticmethod
    def restore(evaluator: Evaluator, checkpoint: Checkpoint) -> "Selection":
        shapes = evaluator.problem.theta_shapes
        thetas = trees.from_paths({"start": shapes, "best": shapes}, checkpoint.weights)
        history = History.model_validate(checkpoint.notes["history"])
        return Selection(evaluator, thetas["start"], thetas["best"], history)

    def stored_weights(self) -> dict[str, np.ndarray]:
        thetas = trees.by_path({"start": self._start, "best": self._best})
        return {path: np.array(leaf, order="C") for path, leaf in thetas.items()}

    def score_the_start(self) -> float:
        """Comes before any evaluation. Returns the least seconds that the run's end will take."""
        began = time.monotonic()
        self._start_scores = self._evaluator(self._start, CURVE_ROUNDS)
        return 3 * (time.monotonic() - began)

    def evaluate(self, latest: Weights, compute: Compute, snr: float | None) -> Evaluation:
        """Adds a point to the curve."""
        began = time.monotonic()
        scores = self._evaluator(latest.theta, CURVE_ROUNDS)
        point = Evaluation(
            step=latest.step,
            seconds=compute.seconds,
            own_seconds=time.monotonic() - began,
            gain=Gain.of(self._start_scores.scores, scores.scores),
            tasks=self._by_task(self._start_scores, scores),
            signal_to_noise=snr,
        )
        self.history = History(evaluations=[*self.history.evaluations, point])
        if self._best_point() is point:
            self._best = latest.theta
        return point

    def conclude(self, compute: Compute) -> None:
        """Adds the verdict, once the last step is evaluated."""
        points, best = self.history.evaluations, self._best_point()
        affordable = _VERDICT_SHARE * compute.inner_steps / (2 * self._start_scores.steps.sum())
        rounds = VERDICT_ROUNDS[: max(int(affordable), 1)]
        start, trained = (self._evaluator(theta, rounds) for theta in (self._start, self._best))
        gain = Gain.of(start.scores, trained.scores)
        outcome: Literal["better", "worse", "no different"] = (
            "better" if gain.low > 0 else "worse" if gain.high < 0 else "no different"
        )
        recipe, test_gain = self._problem.recipe, None
        if has_test_scores(self._problem):
            test_gain = Gain.of(start.test_scores, trained.test_scores)
        verdict = Verdict(
            outcome=outcome,
            gain=gain,
            test_gain=test_gain,
            tasks=self._by_task(start, trained),
            score=f"{recipe.split} {recipe.metric.lstrip('-')}",
            seeds=start.scores.shape[1],
            step=best.step,
            kept_step=best.step if gain.mean > 0 else 0,
            last_step=points[-1].step,
            advice=advise(self._problem, outcome, points, test_gain),
        )
        self.history = History(evaluations=points, verdict=verdict)

    def kept(self, latest: Weights) -> Weights:
        """The best weights known, which may be the start."""
        if verdict := self.history.verdict:
            step = verdict.kept_step
        elif self.history.evaluations and self._best_point().gain.mean > 0:
            step = self._best_point().step
        else:
            step = 0
        return latest if step == latest.step else Weights(step, self._best if step else self._start)

    def _best_point(self) -> Evaluation:
        return max(self.history.evaluations, key=lambda point: point.gain.mean)

    def _by_task(self, start: Scores, trained: Scores) -> dict[str, TaskResult]:
        worst = -np.inf if self._problem.recipe.metric.startswith("-") else np.inf

        def median(values: np.ndarray) -> float | None:
            middle = np.median(np.where(np.isfinite(values), values, worst))
            return float(middle) if np.isfinite(middle) else None

        return {
            family.name: TaskResult(
                gain=Gain.of(start.scores[[row]], trained.scores[[row]]),
                start=median(start.values[row]),
                trained=median(trained.values[row]),
            )
            for row, family in enumerate(self._problem.families)
        }
