"""Meta-training for a few dozen episodes: a Bayesian search along a few directions of theta.

So few episodes cannot estimate a gradient of hundreds of weights, but they can fit a handful of
numbers, such as factors on the step size, the decay and the momentum. Each trial is one outer step.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np

from metaopt._util.trees import Tree
from metaopt.baselines.spaces import Dimensions, Interval
from metaopt.benchmark import search as searches
from metaopt.benchmark.records import Point
from metaopt.outer_train.evaluation import CURVE_ROUNDS, Evaluator, Scores
from metaopt.outer_train.folder import Run
from metaopt.outer_train.history import Compute, Evaluation
from metaopt.outer_train.verdict import Weights

_FACTORS = Interval(0.2, 5.0, start=1.0)


class _Stopped(Exception):
    """The search must end after this round."""


def search(run: Run, evaluator: Evaluator, after_round: Callable[[list[Evaluation]], bool]) -> None:
    """Continues the search of `run`. The trials that its history holds are not run again.

    `after_round` is given the trials of each round, and says whether to stop.
    """
    selection, problem, seeds = run.selection, evaluator.problem, run.recipe.trial_seeds
    assert selection is not None
    start = selection.start
    directions = problem.architecture.directions(start)

    def theta_at(point: Point) -> Tree:
        moves = np.array([math.log(cast(float, point[name])) for name in directions], np.float32)
        return jax.tree.map(
            lambda x, *d: x + np.tensordot(moves, d, 1), start, *directions.values()
        )

    def evaluate(points: Sequence[Point], _: range) -> np.ndarray:
        began, first = time.monotonic(), len(trials.points)
        known = len(selection.history.evaluations)
        if thetas := [theta_at(point) for point in points[max(known - first, 0) :]]:
            found = evaluator.run([(t, CURVE_ROUNDS[0], i) for t in thetas for i in range(seeds)])
            seconds, used = time.monotonic() - began, run.compute
            run.compute = Compute(used.seconds + seconds, used.inner_steps + int(found.steps.sum()))
            for place, theta in enumerate(thetas):
                scores = Scores(*(x[:, place * seeds : (place + 1) * seeds] for x in found))
                run.latest = Weights(known + place + 1, theta)
                selection.add(run.latest, scores, run.compute, seconds / len(thetas))
            if after_round(selection.history.evaluations[known:]):
                raise _Stopped
        tried = selection.history.evaluations[first : first + len(points)]
        return -np.array([[[point.gain.mean]] for point in tried])

    trials = searches.Trials(evaluate, seeds=1)
    space: Dimensions = dict.fromkeys(directions, _FACTORS)
    with contextlib.suppress(_Stopped):
        searches.bayesian(trials, space, run.recipe.outer_steps)
