"""Scores a theta by whole episodes of a run's own tasks, the same ones for every theta."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops, repeat
from metaopt._run.feed import Feeder
from metaopt._run.inner import step_keys, train_step
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import OptState
from metaopt.outer_train import compiling
from metaopt.outer_train.defaults import FINAL_BATCHES
from metaopt.outer_train.episodes import Episode, Horizons, Objective
from metaopt.outer_train.problem import Problem

# Each round is `evaluate_seeds` episodes of each family. No two uses share a round.
CURVE_ROUNDS, VERDICT_ROUNDS, RANKING_ROUNDS = range(1), range(1, 5), range(5, 7)


class Scores(NamedTuple):
    """Each array has a row for each family, and a column for each seed."""

    values: np.ndarray
    """The final loss or metric. Not finite where the run diverged."""
    scores: np.ndarray
    """The same on the common scale, where lower is better."""
    test_scores: np.ndarray
    """Those of the test split if `has_test_scores`, else `scores` again."""
    steps: np.ndarray
    """The episodes' lengths."""


@dataclasses.dataclass
class Evaluator:
    """Its episodes do not depend on the recipe's seed, so that runs can be compared."""

    problem: Problem
    mesh: Mesh
    feeders: list[Feeder]

    def trace(self, family: int) -> jax.stages.Traced:
        problem, mesh = self.problem, self.mesh
        rows = np.zeros((mesh.padded(problem.recipe.evaluate_seeds), 2), np.int32)
        common = mesh.shapes(problem.theta_shapes, mesh.replicated), self.feeders[family].shapes

        def final_scores(common: tuple[Tree, Tree], seeds: jax.Array) -> Scores:
            return loops.map_instances(functools.partial(_run, problem, family, *common), seeds)

        with jax.default_matmul_precision(problem.recipe.precision):
            jitted = mesh.jit(mesh.per_device(final_scores))
            return jitted.trace(common, mesh.shapes(rows, mesh.sharded))

    def compile(self, compile_soon: compiling.CompileSoon) -> None:
        options = compiling.episode_options(self.problem, self.mesh)
        self._programs = [compile_soon(self.trace(i), options) for i in range(len(self.feeders))]

    @functools.cached_property
    def _data(self) -> list[Tree]:
        """Of a stream, the first chunk."""
        return [feeder.data_at(0) for feeder in self.feeders]

    def __call__(self, theta: Tree, rounds: range) -> Scores:
        """Every process must call it."""
        mesh, count = self.mesh, self.problem.recipe.evaluate_seeds
        theta, by_round = mesh.replicate(theta), []
        for number in rounds:
            seeds = mesh.shard(np.array([(number, i) for i in range(mesh.padded(count))], np.int32))
            pairs = zip(self._programs, self._data, strict=True)
            by_family = mesh.gather([job.result()((theta, data), seeds) for job, data in pairs])
            by_round.append(np.array(by_family, np.float64)[..., :count])
        return Scores(*np.concatenate(by_round, -1).swapaxes(0, 1))


def has_test_scores(problem: Problem) -> bool:
    """Theta is fitted to the validation rows, so only test rows can show that it overfits them."""
    return problem.recipe.split == "valid" and all("test" in f.splits for f in problem.families)


def _run(problem: Problem, index: int, theta: Tree, data: Tree, seed: jax.Array) -> Scores:
    family, objective = problem.families[index], problem.objective
    optimizer, horizons = problem.architecture.opt_fn(theta), Horizons.of(problem.recipe, family)
    # Training's keys never start by folding in a 0.
    key = functools.reduce(jax.random.fold_in, (0, index, *seed), jax.random.key(0))
    start_key, run_key, score_key = jax.random.split(key, 3)
    episode = Episode.start(family, optimizer, horizons, start_key)
    task = family.task(episode.values)

    def goes_on(state: OptState) -> jax.Array:
        return jnp.less(state.iteration, state.num_steps)  # type: ignore[arg-type]

    def advance(number: repeat.Count, state: OptState) -> OptState:
        keys = step_keys(jax.random.fold_in(run_key, number))
        return trees.select(
            goes_on(state), train_step(task, optimizer, state, data, keys)[0], state
        )

    end = repeat.up_to(horizons.longest, advance, episode.opt_state, goes_on)
    batches = max(objective.final_batches, FINAL_BATCHES)
    # A metric such as accuracy is finite whatever the weights are.
    is_sound = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(end.params)]).all()

    def final(objective: Objective) -> jax.Array:
        value = objective.measure(task, optimizer, end, data, score_key, batches)
        return jnp.where(is_sound, value, jnp.nan)

    value = on_test = final(objective)
    if has_test_scores(problem):
        on_test = final(dataclasses.replace(objective, split="test"))
    scores = objective.score(task, value), objective.score(task, on_test)
    return Scores(value, *scores, end.iteration)  # type: ignore[arg-type]
