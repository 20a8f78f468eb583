"""Inner training runs, as the episodes that an estimator unrolls, and their meta-loss."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt._run.inner import evaluate, start, step_keys, train_step
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState, Scalar
from metaopt.estimators.base import StepOutput, Unroll, with_end_loss
from metaopt.outer_train.imitation import Taught, Teacher
from metaopt.outer_train.recipe import Recipe
from metaopt.tasks import Task, TaskFamily
from metaopt.tasks.evaluation import mean_over_rows, row_batches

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
    final_batches: int = 1

    def weight(self, updates: jax.Array, horizon: jax.Array) -> jax.Array:
        """The weight of the score after `updates` updates. It averages about 1 over an episode."""
        if self.weighting == "final":
            return jnp.where(updates == horizon, jnp.float32(horizon), 0.0)
        if self.weighting == "late":
            return (_LATE_POWER + 1) * (jnp.float32(updates) / horizon) ** _LATE_POWER
        return jnp.float32(updates > 0)

    def measure(
        self,
        task: Task,
        optimizer: Optimizer,
        state: OptState,
        data: Tree,
        key: jax.Array,
        batches: int = 1,
    ) -> jax.Array:
        """The mean of the loss or the metric over that many batches of the split."""
        params, model_state = optimizer.get_eval_params(state), optimizer.get_state(state)
        name, key = self.metric.lstrip("-"), jax.random.fold_in(key, 3)

        def on_sampled_rows(key: jax.Array) -> jax.Array:
            batch_key, loss_key = jax.random.split(key)
            batch = task.batch(data, batch_key, self.split)
            return evaluate(task, params, model_state, batch, loss_key)[name]

        def on_rows(rows: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
            return evaluate(task, params, model_state, task.batch_of(data, rows, self.split), key)

        if batches == 1:
            return on_sampled_rows(key)
        groups = [] if self.split == "train" else row_batches(task, data, self.split)
        if 0 < sum(map(len, groups)) <= batches:
            return mean_over_rows(on_rows, groups, key)[name]
        return jax.lax.map(on_sampled_rows, jax.random.split(key, batches)).mean()

    def score(self, task: Task, value: jax.Array) -> jax.Array:
        """A measured value on the common scale, where lower is better."""
        if self.metric == "loss":
            return jnp.float32(task.normalize(value))
        return -value if self.metric.startswith("-") else value


class Horizons(NamedTuple):
    """The lengths of a family's episodes, which are log-uniform."""

    shortest: int
    longest: int
    are_own: bool = False
    """Whether they are the family's `num_steps`. A member may then state a shorter one."""
    grown: Scalar | None = None
    """How far, in logs, the longest has grown from `shortest` to `longest`. Default: all of it."""

    @staticmethod
    def of(recipe: Recipe, family: TaskFamily) -> "Horizons":
        if recipe.own_horizons and family.num_steps:
            return Horizons(family.num_steps, family.num_steps, are_own=True)
        return Horizons(recipe.min_horizon, recipe.max_horizon)

    def draw(self, task: Task, key: jax.Array) -> jax.Array:
        if self.are_own and task.num_steps is not None:
            return jnp.clip(task.num_steps, 1, self.longest)
        shortest, longest = self.shortest, self.longest
        if self.grown is not None:
            longest = shortest * (longest / shortest) ** self.grown
        return jnp.round(shortest * (longest / shortest) ** jax.random.uniform(key))


class Episode(NamedTuple):
    """One inner training run."""

    values: Tree
    """They pick the member of the family."""
    opt_state: OptState
    """The model's weights, the optimizer's state, the step and the horizon."""
    first_score: jax.Array
    """The first training loss on the common scale, against which later ones are measured."""

    @staticmethod
    def start(
        family: TaskFamily, optimizer: Optimizer, horizons: Horizons, key: jax.Array
    ) -> "Episode":
        values_key, init_key, horizon_key = jax.random.split(key, 3)
        values = family.sample(values_key)
        task = family.task(values)
        opt_state = start(task, optimizer, task.init(init_key), horizons.draw(task, horizon_key))
        return Episode(values, opt_state, jnp.zeros((), jnp.float32))


def episodes(
    family: TaskFamily,
    data: Tree,
    opt_fn: Callable[[Tree], Optimizer],
    objective: Objective,
    horizons: Horizons,
    teacher: Teacher | None = None,
) -> Unroll:
    """Training runs on members of `family`, as an estimator sees them.

    An episode of T updates has T + 1 steps, because a step scores the weights that it starts from.
    """
    is_scored_at_end = objective.weighting == "final" and objective.final_batches > 1
    is_training_loss = (objective.split, objective.metric) == ("train", "loss")

    def optimizer_of(theta: Tree) -> Optimizer:
        return Taught(opt_fn(theta), teacher) if teacher else opt_fn(theta)

    def init(theta: Tree, key: jax.Array) -> Episode:
        return Episode.start(family, optimizer_of(theta), horizons, key)

    def weighted(score: jax.Array, first_score: jax.Array, state: OptState) -> jax.Array:
        assert state.num_steps is not None
        if objective.metric == "loss":
            score = jnp.minimum(score - first_score, _WORST_SCORE)
        loss = objective.weight(state.iteration, state.num_steps) * score
        return (1 - teacher.weight) * loss if teacher else loss

    def step(theta: Tree, episode: Episode, key: jax.Array) -> tuple[Episode, StepOutput]:
        task, optimizer = family.task(episode.values), optimizer_of(theta)
        before = episode.opt_state
        assert before.num_steps is not None
        after, loss = train_step(task, optimizer, before, data, step_keys(key))
        train_score = jnp.float32(task.normalize(loss))
        first_score = jnp.where(before.iteration == 0, train_score, episode.first_score)
        if is_scored_at_end:
            meta_loss = jnp.zeros((), jnp.float32)
        elif is_training_loss and not optimizer.averages_params:
            meta_loss = weighted(train_score, first_score, before)
        else:
            value = objective.measure(task, optimizer, before, data, key)
            meta_loss = weighted(objective.score(task, value), first_score, before)
        if teacher:
            meta_loss += teacher.weight * Taught.mismatch(after)
        is_sound = jnp.isfinite(loss) & (train_score - first_score < _DIVERGED_SCORE)
        done = before.iteration >= before.num_steps
        outputs: StepOutput = jnp.where(is_sound, meta_loss, jnp.nan), done, {}
        return Episode(episode.values, after, first_score), outputs

    def end_loss(theta: Tree, episode: Episode, key: jax.Array) -> jax.Array:
        task, state = family.task(episode.values), episode.opt_state
        batches = objective.final_batches
        value = objective.measure(task, optimizer_of(theta), state, data, key, batches)
        return weighted(objective.score(task, value), episode.first_score, state)

    return with_end_loss(Unroll(init, step), end_loss) if is_scored_at_end else Unroll(init, step)
