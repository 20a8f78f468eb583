"""Inner training runs, as the episodes that an estimator unrolls, and their meta-loss."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt._run.inner import evaluate, start, step_keys, train_step
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.estimators.base import StepOutput, Unroll
from metaopt.tasks import Task, TaskFamily

# On the common scale, relative to the episode's first loss. For a positive loss these are logs.
_WORST_SCORE = 3.0
_DIVERGED_SCORE = 14.0
_LATE_POWER = 24


@dataclasses.dataclass(frozen=True)
class Objective:
    """What meta-training minimises over an episode."""

    weighting: str = "mean"
    split: str = "train"
    metric: str = "loss"
    """A leading minus sign maximises the metric."""

    def weight(self, updates: jax.Array, horizon: jax.Array) -> jax.Array:
        """The weight of the score after `updates` updates. It averages about 1 over an episode."""
        if self.weighting == "final":
            return jnp.where(updates == horizon, jnp.float32(horizon), 0.0)
        if self.weighting == "late":
            return (_LATE_POWER + 1) * (jnp.float32(updates) / horizon) ** _LATE_POWER
        return jnp.float32(updates > 0)


class Episode(NamedTuple):
    """One inner training run."""

    values: Tree
    """They pick the member of the family."""
    opt_state: OptState
    """The model's weights, the optimizer's state, the step and the horizon."""
    first_score: jax.Array
    """The first training loss on the common scale, against which later ones are measured."""


def episodes(
    family: TaskFamily,
    data: Tree,
    opt_fn: Callable[[Tree], Optimizer],
    objective: Objective,
    horizons: tuple[int, int | jax.Array],
) -> Unroll:
    """Training runs on members of `family`, of log-uniform length, as an estimator sees them.

    An episode of T updates has T + 1 steps, because a step scores the weights that it starts from.
    """

    def init(theta: Tree, key: jax.Array) -> Episode:
        values_key, init_key, horizon_key = jax.random.split(key, 3)
        values = family.sample(values_key)
        task = family.task(values)
        shortest, longest = horizons
        horizon = jnp.round(shortest * (longest / shortest) ** jax.random.uniform(horizon_key))
        opt_state = start(task, opt_fn(theta), task.init(init_key), horizon)
        return Episode(values, opt_state, jnp.zeros((), jnp.float32))

    def step(theta: Tree, episode: Episode, key: jax.Array) -> tuple[Episode, StepOutput]:
        task, optimizer, before = family.task(episode.values), opt_fn(theta), episode.opt_state
        assert before.num_steps is not None
        after, loss = train_step(task, optimizer, before, data, step_keys(key))
        train_score = jnp.float32(task.normalize(loss))
        first_score = jnp.where(before.iteration == 0, train_score, episode.first_score)
        score = train_score
        if optimizer.averages_params or (objective.split, objective.metric) != ("train", "loss"):
            score = _score_apart(task, optimizer, before, data, key, objective)
        if objective.metric == "loss":
            score = jnp.minimum(score - first_score, _WORST_SCORE)
        weighted = objective.weight(before.iteration, before.num_steps) * score
        is_sound = jnp.isfinite(loss) & (train_score - first_score < _DIVERGED_SCORE)
        done = before.iteration >= before.num_steps
        outputs = jnp.where(is_sound, weighted, jnp.nan), done, {"score": score}
        return Episode(episode.values, after, first_score), outputs

    return Unroll(init, step)


def _score_apart(
    task: Task,
    optimizer: Optimizer,
    state: OptState,
    data: Tree,
    key: jax.Array,
    objective: Objective,
) -> jax.Array:
    """A score that the training step does not give for free."""
    batch_key, loss_key = jax.random.split(jax.random.fold_in(key, 3))
    batch = task.batch(data, batch_key, objective.split)
    params, model_state = optimizer.get_eval_params(state), optimizer.get_state(state)
    value = evaluate(task, params, model_state, batch, loss_key)[objective.metric.lstrip("-")]
    if objective.metric == "loss":
        return jnp.float32(task.normalize(value))
    return -value if objective.metric.startswith("-") else value
