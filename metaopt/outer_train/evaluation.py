"""Scores a theta by whole episodes of a run's own tasks, which are the same for every theta."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops, repeat, skip
from metaopt._run.feed import Feeder
from metaopt._run.inner import evaluate, step_keys, train_step
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.outer_train.episodes import Episode, Objective
from metaopt.outer_train.history import UNSEEN_ROWS
from metaopt.outer_train.problem import Part, Problem
from metaopt.outer_train.program import Compiler
from metaopt.outer_train.recipe import FINAL_BATCHES, Horizons
from metaopt.tasks import Task

# Each round is `evaluate_seeds` episodes of each family. No two uses share a round.
CURVE_ROUNDS, VERDICT_ROUNDS, RANKING_ROUNDS = range(1), range(1, 5), range(5, 7)
_RESAMPLES = 64
LEAST_GAIN = 0.01
"""A gain does not matter if it is a smaller share than this of the loss or metric."""


class Scores(NamedTuple):
    """The results of episodes. Each array has a row for each family and a column for each seed."""

    values: np.ndarray
    """The final loss or metric. It is not finite where the run diverged."""
    scores: np.ndarray
    """The same on the common scale, where lower is better."""
    resampled: np.ndarray
    """Along a last axis, these vary as the score would over other samples of as many rows. They
    are zero unless the verdict's rows were asked for."""
    steps: np.ndarray
    """The episodes' lengths."""
    least_gain: np.ndarray
    """The change of score that makes the value `LEAST_GAIN` better."""
    rows: np.ndarray
    """The number of test rows. It is infinite if they are not numbered."""


class Evaluator:
    """It runs episodes that do not depend on the recipe's seed, so that runs can be compared."""

    def __init__(self, problem: Problem, mesh: Mesh, feeders: list[Feeder]) -> None:
        self.problem, self._mesh, self._feeders = problem, mesh, feeders

    def trace(self, family: int) -> jax.stages.Traced:
        problem, mesh = self.problem, self._mesh
        rows = np.zeros((mesh.padded(problem.recipe.evaluate_seeds), 2), np.int32)
        theta, flag = mesh.shapes((problem.theta_shapes, np.False_), mesh.replicated)

        def final_scores(common: tuple[Tree, Tree, jax.Array], seeds: jax.Array) -> Scores:
            return loops.map_instances(functools.partial(_episode, problem, family, *common), seeds)

        with jax.default_matmul_precision(problem.recipe.precision):
            common = theta, self._feeders[family].shapes, flag
            jitted = mesh.jit(mesh.per_device(final_scores))
            return jitted.trace(common, mesh.shapes(rows, mesh.sharded))

    def compile(self, compiler: Compiler) -> None:
        options = compiler.episode_options(self.problem)
        self._programs = [
            compiler.submit(self.trace(i), options) for i in range(len(self._feeders))
        ]

    @functools.cached_property
    def _data(self) -> list[Tree]:
        """Each family's data. Of a stream, it is the first chunk."""
        return [feeder.data_at(0) for feeder in self._feeders]

    def __call__(self, theta: Tree, rounds: range, on_verdict_rows: bool = False) -> Scores:
        """Runs the episodes of these rounds. Every process must call it."""
        mesh, count = self._mesh, self.problem.recipe.evaluate_seeds
        theta, flag = mesh.replicate((theta, np.bool_(on_verdict_rows)))
        by_round = []
        for number in rounds:
            seeds = mesh.shard(np.array([(number, i) for i in range(mesh.padded(count))], np.int32))
            pairs = zip(self._programs, self._data, strict=True)
            found = mesh.gather([job.result()((theta, data, flag), seeds) for job, data in pairs])
            by_round.append(jax.tree.map(lambda *x: np.array(x, np.float64)[:, :count], *found))
        return jax.tree.map(lambda *parts: np.concatenate(parts, 1), *by_round)


def _episode(
    problem: Problem, index: int, theta: Tree, data: Tree, on_verdict_rows: Tree, seed: jax.Array
) -> Scores:
    part = problem.parts[index]
    optimizer = problem.architecture.opt_fn(theta)
    horizons = Horizons.of(problem.recipe, part.family)
    # Training's keys never start by folding in a 0.
    key = functools.reduce(jax.random.fold_in, (0, index, *seed), jax.random.key(0))
    start_key, run_key, score_key = jax.random.split(key, 3)
    episode = Episode.start(part.family, optimizer, horizons, start_key)
    task = part.family.task(episode.values)

    def is_running(state: OptState) -> jax.Array:
        return jnp.less(state.iteration, state.num_steps)  # type: ignore[arg-type]

    def advance(number: Tree, state: OptState) -> OptState:
        keys = step_keys(jax.random.fold_in(run_key, number))
        moved, _ = train_step(task, optimizer, state, data, keys)
        return trees.select(is_running(state), moved, state)

    end = repeat.up_to(horizons.longest, advance, episode.opt_state, is_running)
    # A metric such as accuracy is finite whatever the weights are.
    is_sound = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(end.params)]).all()

    def final(objective: Objective) -> jax.Array:
        batches = max(objective.final_batches, FINAL_BATCHES)
        value = objective.measure(task, optimizer, end, data, score_key, batches)
        return jnp.where(is_sound, value, jnp.nan)

    def on_test_rows(_: Tree) -> tuple[jax.Array, jax.Array]:
        value = final(dataclasses.replace(part.objective, split="test"))
        slope = jax.grad(lambda value: part.objective.score(task, value))(value)
        return value, slope * _resampled(part, task, optimizer, end, data)

    value, resampled = final(part.objective), jnp.zeros(_RESAMPLES, jnp.float32)
    if part.verdict_rows in UNSEEN_ROWS:
        value, resampled = skip.unless(on_verdict_rows, on_test_rows, (value, resampled))
    objective = part.objective
    score = objective.score(task, value)
    least = score - objective.score(task, value - objective.metric.sign * LEAST_GAIN * abs(value))
    if objective.metric.name == "loss":  # below zero, a share of the loss means nothing
        least = jnp.where(value > 0, least, LEAST_GAIN)
    rows = task.num_rows("test") if part.verdict_rows in UNSEEN_ROWS else None
    return Scores(value, score, resampled, end.iteration, least, jnp.float32(rows or np.inf))  # type: ignore[arg-type]


def _resampled(
    part: Part, task: Task, optimizer: Optimizer, end: OptState, data: Tree
) -> jax.Array:
    """Scores batches of test rows that are drawn with replacement, the same for every episode.

    The mean of B such rows has variance s^2 / B, and that of all N rows has s^2 / N. So these
    values, times sqrt(B / N), vary as the mean of another N rows would.
    """
    params, model_state = optimizer.get_eval_params(end), optimizer.get_state(end)
    share, rows = part.test_share, task.num_rows("test")

    def on_a_batch(key: jax.Array) -> jax.Array:
        if rows:  # its `batch` may be the whole split, which would never vary
            numbers = jax.random.randint(key, (round(share * rows),), 0, rows)
            batch = task.batch_of(data, numbers, "test")
        else:
            batch = task.batch(data, key, "test")
        return evaluate(task, params, model_state, batch, key)[part.objective.metric.name]

    values = jax.lax.map(on_a_batch, jax.random.split(jax.random.key(1), _RESAMPLES))
    correction = rows / (rows - 1) if rows and rows > 1 else 1  # Bessel's
    return (share * correction) ** 0.5 * values
