"""Compares theta with the starting weights as a run goes, keeps the best, and gives the verdict.

Theta is fitted to the validation rows, and the best of many noisy scores flatters its weights. So
the verdict uses other seeds and other rows than those that chose the weights.
"""

import time
from typing import NamedTuple

import numpy as np
import scipy.stats

from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.outer_train.evaluation import (
    CURVE_ROUNDS,
    LEAST_GAIN,
    VERDICT_ROUNDS,
    Evaluator,
    Scores,
)
from metaopt.outer_train.history import (
    UNSEEN_ROWS,
    Compute,
    Evaluation,
    Gain,
    History,
    Outcome,
    TaskResult,
    Verdict,
)
from metaopt.outer_train.problem import Problem

_DIVERGENCE_PENALTY = 3.0
_VERDICT_SHARE = 0.05  # of the run's inner steps, but at least one round
_WEAK_SIGNAL = 0.3
_FEW_STEPS = 30


class Weights(NamedTuple):
    """The meta-parameters at one point of a run."""

    step: int
    """The outer step after which they were taken."""
    theta: Tree
    """The meta-parameters, on the host."""


class Selection:
    """It holds the start and the best weights so far, and the history that chose between them.

    A run's last step is a candidate only for its verdict, so extending a run changes no other step.
    """

    def __init__(self, start: Tree, best: Tree, history: History) -> None:
        self.start, self._best, self.history = start, best, history

    def stored_weights(self) -> dict[str, np.ndarray]:
        """Returns the start and the best, by path, for a checkpoint."""
        thetas = trees.by_path({"start": self.start, "best": self._best})
        return {path: np.array(leaf, order="C") for path, leaf in thetas.items()}

    def begin(self, evaluator: Evaluator, seeds: int | None = None) -> None:
        """Scores the start, on the episodes of an evaluation or on the first `seeds` of them."""
        self._evaluator = evaluator
        if seeds is None:
            self._start_scores = evaluator(self.start, CURVE_ROUNDS)
        else:
            runs = [(self.start, CURVE_ROUNDS[0], seed) for seed in range(seeds)]
            self._start_scores = evaluator.run(runs)

    def evaluate(self, latest: Weights, compute: Compute, snr: float | None) -> Evaluation:
        """Runs an evaluation's episodes, and adds their point to the curve."""
        began = time.monotonic()
        scores = self._evaluator(latest.theta, CURVE_ROUNDS)
        return self.add(latest, scores, compute, time.monotonic() - began, snr)

    def add(
        self,
        latest: Weights,
        scores: Scores,
        compute: Compute,
        seconds: float,
        snr: float | None = None,
    ) -> Evaluation:
        """Adds a point to the curve, from the episodes on which `begin` scored the start."""
        point = Evaluation(
            step=latest.step,
            seconds=compute.seconds,
            own_seconds=seconds,
            gain=gain(self._start_scores, scores),
            tasks=_by_task(self._evaluator.problem, self._start_scores, scores),
            signal_to_noise=snr,
        )
        self.history = History(evaluations=[*self.history.evaluations, point])
        if self._best_point() is point:
            self._best = latest.theta
        return point

    def conclude(self, compute: Compute) -> None:
        """Adds the verdict, once the last step is evaluated."""
        problem, points, best = (
            self._evaluator.problem,
            self.history.evaluations,
            self._best_point(),
        )
        a_round = problem.recipe.evaluate_seeds * self._start_scores.steps.mean(1).sum()
        affordable = _VERDICT_SHARE * compute.inner_steps / (2 * a_round)
        rounds = VERDICT_ROUNDS[: max(int(affordable), 1)]
        start, trained = (
            self._evaluator(theta, rounds, on_verdict_rows=True)
            for theta in (self.start, self._best)
        )
        found, least = gain(start, trained), float(_least_gains(start).mean())
        rows = sorted({part.verdict_rows for part in problem.parts})
        outcome: Outcome = "no different"
        if found.low > 0 and found.mean > least and not _is_flattered(problem):
            outcome = "better"
        elif found.high < 0 and found.mean < -least:
            outcome = "worse"
        verdict = Verdict(
            outcome=outcome,
            gain=found,
            test_gain=found if set(rows) <= UNSEEN_ROWS else None,
            rows=rows,
            tasks=_by_task(problem, start, trained),
            score=f"{problem.recipe.split} {problem.metrics}",
            seeds=start.scores.shape[1],
            step=best.step,
            kept_step=best.step if found.mean > 0 else 0,
            last_step=points[-1].step,
            advice="",
        )
        advice = _advise(problem, verdict, points, least)
        self.history = History(
            evaluations=points, verdict=verdict.model_copy(update={"advice": advice})
        )

    def kept(self, latest: Weights) -> Weights:
        """Returns the best weights known, which may be the start."""
        if verdict := self.history.verdict:
            step = verdict.kept_step
        elif self.history.evaluations and self._best_point().gain.mean > 0:
            step = self._best_point().step
        else:
            step = 0
        return latest if step == latest.step else Weights(step, self._best if step else self.start)

    def _best_point(self) -> Evaluation:
        return max(self.history.evaluations, key=lambda point: point.gain.mean)


def gain(start: Scores, trained: Scores) -> Gain:
    """Compares two thetas on the same episodes. A run that diverged loses by a large penalty.

    The variance of the mean is the seeds' plus the rows'. The interval is Student's, with the
    Welch-Satterthwaite degrees of freedom.
    """
    was_sound, is_sound = np.isfinite(start.scores), np.isfinite(trained.scores)
    units = np.maximum(_least_gains(start, trained) / LEAST_GAIN, 1)[:, None]
    gains, both = _DIVERGENCE_PENALTY * units * (1.0 * is_sound - was_sound), was_sound & is_sound
    np.subtract(start.scores, trained.scores, out=gains, where=both)
    resampled = np.zeros_like(start.resampled)
    np.subtract(start.resampled, trained.resampled, out=resampled, where=both[..., None])
    by_seed, by_sample = gains.mean(0), np.nan_to_num(resampled, posinf=0, neginf=0).mean((0, 1))
    if len(by_seed) == 1:  # a trial of a search, which only ranks
        return Gain(mean=by_seed[0], low=by_seed[0], high=by_seed[0])
    variances = np.array([by_seed.var(ddof=1) / len(by_seed), by_sample.var(ddof=1)])
    margin = 0.0
    if total := variances.sum():
        counts = np.array([len(by_seed), np.clip(start.rows.min(), 2, len(by_sample))])
        freedom = 1 / ((variances / total) ** 2 / (counts - 1)).sum()
        margin = scipy.stats.t.ppf(0.975, freedom) * np.sqrt(total)
    return Gain(mean=by_seed.mean(), low=by_seed.mean() - margin, high=by_seed.mean() + margin)


def _least_gains(*compared: Scores) -> np.ndarray:
    """Averages each family's `least_gain` over the runs that did not diverge."""
    least = np.concatenate([scores.least_gain for scores in compared], 1)
    return np.ma.masked_invalid(least).mean(1).filled(LEAST_GAIN)


def _is_flattered(problem: Problem) -> bool:
    """Whether a task is judged on rows that were fitted, though the aim is to fit others."""
    rows = {part.verdict_rows for part in problem.parts}
    is_the_aim = problem.recipe.split == "train" and not problem.recipe.hold_out
    return "validation rows" in rows or ("training rows" in rows and not is_the_aim)


def _by_task(problem: Problem, start: Scores, trained: Scores) -> dict[str, TaskResult]:
    def median(scores: Scores, row: int) -> float | None:
        values, worst = scores.values[row], problem.parts[row].objective.metric.sign * np.inf
        middle = np.median(np.where(np.isfinite(values), values, worst))
        return float(middle) if np.isfinite(middle) else None

    return {
        family.name: TaskResult(
            gain=gain(*(Scores(*(x[[row]] for x in scores)) for scores in (start, trained))),
            start=median(start, row),
            trained=median(trained, row),
        )
        for row, family in enumerate(problem.families)
    }


def _advise(problem: Problem, verdict: Verdict, points: list[Evaluation], least: float) -> str:
    """Says what to try next. Nothing else does, so a run gives one piece of advice."""
    recipe, last, outcome = problem.recipe, points[-1], verdict.outcome
    longer = f"continue with --outer-steps {2 * last.step}"
    slower = f"--outer-rate {recipe.outer_rate / 3:.2g}"
    best = max(points, key=lambda point: point.gain.mean).gain
    halfway = [point.gain.high for point in points if point.step <= last.step / 2]
    is_judged_elsewhere = set(verdict.rows) & UNSEEN_ROWS
    is_search = recipe.method == "search"
    if any(task.trained is None for task in last.tasks.values()) and not is_search:
        return f"its episodes diverge, so try {slower} and --sigma {recipe.sigma / 3:.2g}."
    if _is_flattered(problem):
        return (
            "give each task separate valid and test data, since rows that were fitted prove no "
            "gain. If the training loss is what you care about, use --split train."
        )
    if is_search:
        return (
            "compare with tuned baselines in `metaopt benchmark`. To move all of theta, start "
            "another run from this one with --method gradient and a longer --max-minutes."
            if outcome == "better"
            else f"the search found no sure gain in {last.step} trials, so {longer}."
        )
    if outcome == "better" and best.mean > max(halfway, default=0) + least:
        return f"the gain is still rising, so {longer}."
    if outcome == "better":
        return "the gain has levelled off. Compare with tuned baselines in `metaopt benchmark`."
    if is_judged_elsewhere and best.low > least:
        return "use more rows or more tasks. The validation rows show a gain, but others do not."
    if outcome == "worse":
        return f"try {slower}, or --pairs {4 * recipe.pairs}."
    if last.step < _FEW_STEPS:
        return f"the run was short, so {longer}."
    if verdict.gain.high < least:
        return (
            f"any gain is below {LEAST_GAIN:.0%} of the {problem.metrics}, so the start suits "
            "these tasks already. If that value sits on a large constant, subtract the constant."
        )
    if last.signal_to_noise is not None and last.signal_to_noise < _WEAK_SIGNAL:
        return f"the meta-gradient is mostly noise, so try --pairs {4 * recipe.pairs}."
    return f"{longer}, or try --outer-rate {3 * recipe.outer_rate:.2g}."
