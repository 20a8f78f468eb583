"""Scores a theta by whole episodes of a run's own tasks, which are the same for every theta."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Sequence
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

Run = tuple[Tree, int, int]
"""A theta, a round and a seed, which together give one episode of each family."""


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
        seeds = 1 if mesh.on_cpu else problem.recipe.evaluate_seeds
        self.episodes_at_once = mesh.padded(seeds)
        self.seconds_an_episode = 0.0
        """The time that one more episode of every family takes. It is 0 until some have run."""
        self._programs: list[concurrent.futures.Future[jax.stages.Compiled]] = []
        self._first_runs: dict[tuple[str, int, int], Scores] = {}

    def trace(self, family: int) -> jax.stages.Traced:
        problem, mesh, count = self.problem, self._mesh, self.episodes_at_once
        one = problem.theta_shapes, np.zeros(2, np.int32)
        rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), one)

        def final_scores(common: tuple[Tree, jax.Array], rows: tuple[Tree, jax.Array]) -> Scores:
            return loops.map_instances(functools.partial(_episode, problem, family, *common), *rows)

        with jax.default_matmul_precision(problem.recipe.precision):
            common = self._feeders[family].shapes, mesh.shapes(np.False_, mesh.replicated)
            jitted = mesh.jit(mesh.per_device(final_scores))
            return jitted.trace(common, mesh.shapes(rows, mesh.sharded))

    def compile(self, compiler: Compiler) -> None:
        options = compiler.episode_options(self.problem)
        self._programs = self._programs or [
            compiler.submit(self.trace(i), options) for i in range(len(self._feeders))
        ]

    @functools.cached_property
    def _data(self) -> list[Tree]:
        """Each family's data. Of a stream, it is the first chunk."""
        return [feeder.data_at(0) for feeder in self._feeders]

    def __call__(self, theta: Tree, rounds: range, on_verdict_rows: bool = False) -> Scores:
        """Runs the episodes of these rounds. Every process must call it."""
        seeds = range(self.problem.recipe.evaluate_seeds)
        return self.run([(theta, number, i) for number in rounds for i in seeds], on_verdict_rows)

    def run(self, runs: Sequence[Run], on_verdict_rows: bool = False) -> Scores:
        """Returns a column for each run. The first runs that it was asked for are kept."""
        keys = [(trees.digest(theta), number, seed) for theta, number, seed in runs]
        found = {} if on_verdict_rows else dict(self._first_runs)
        if new := {key: run for key, run in zip(keys, runs, strict=True) if key not in found}:
            found |= zip(new, self._measure(list(new.values()), on_verdict_rows), strict=True)
        if not (self._first_runs or on_verdict_rows):
            self._first_runs = found
        return jax.tree.map(lambda *columns: np.stack(columns, 1), *(found[key] for key in keys))

    def _measure(self, runs: list[Run], on_verdict_rows: bool) -> list[Scores]:
        mesh, count, data = self._mesh, self.episodes_at_once, self._data
        programs = [job.result() for job in self._programs]
        flag = mesh.replicate(np.bool_(on_verdict_rows))
        began, calls = time.monotonic(), []
        rows = [(theta, np.array(seed, np.int32)) for theta, *seed in runs]
        rows += rows[-1:] * (-len(rows) % count)
        for first in range(0, len(rows), count):
            given = mesh.shard(jax.tree.map(lambda *x: np.stack(x), *rows[first : first + count]))
            pairs = zip(programs, data, strict=True)
            calls.append([program((own, flag), given) for program, own in pairs])
        by_call = [jax.tree.map(lambda *x: np.array(x, float), *one) for one in mesh.gather(calls)]
        self.seconds_an_episode = (time.monotonic() - began) / len(rows)
        columns = [Scores(*(x[:, i] for x in call)) for call in by_call for i in range(count)]
        return columns[: len(runs)]


def _episode(
    problem: Problem, index: int, data: Tree, on_verdict_rows: Tree, theta: Tree, seed: jax.Array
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
