"""Inner training runs, as the episodes that an estimator unrolls, and their meta-loss."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._run.inner import evaluate, start, step_keys, train_step
from metaopt._util.errors import MetaoptError, check_count
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, OptState
from metaopt.estimators.base import StepOutput, Unroll
from metaopt.outer_train.imitation import Taught, Teacher
from metaopt.outer_train.recipe import FINAL_BATCHES, Horizons, Recipe
from metaopt.tasks import Task, TaskFamily, scale
from metaopt.tasks.evaluation import mean_over_rows, row_batches
from metaopt.tasks.metrics import Metric

# These are on the common scale, over the episode's first loss. For a positive loss they are logs.
_WORST_SCORE = 3.0
_DIVERGED_SCORE = 14.0
_LATE_POWER = 24


@dataclasses.dataclass(frozen=True)
class Objective:
    """What meta-training minimises over an episode."""

    weighting: str
    """The steps are weighted by `mean`, `late` or `final`."""
    split: str
    """The data on which the metric is measured."""
    metric: Metric
    """The loss or a metric, with its direction."""
    final_batches: int
    """The `final` value is a mean over this many batches."""
    loss_scale: scale.Scale | None = None
    """If there is one, it takes the place of the task's `normalize`."""

    def weight(self, updates: jax.Array, horizon: jax.Array) -> jax.Array:
        """Weights the score after `updates` updates. An episode's weights average about 1."""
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
        """Averages the metric over that many batches. Rows that fit in them each count once."""
        params, model_state = optimizer.get_eval_params(state), optimizer.get_state(state)
        name, key = self.metric.name, jax.random.fold_in(key, 3)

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
        """Puts a measured value on the common scale, where lower is better."""
        if self.metric.name == "loss":
            value = scale.of_any_sign(self.loss_scale or task.normalize, value)
        return self.metric.sign * jnp.float32(value)


class Episode(NamedTuple):
    """One inner training run."""

    values: Tree
    """These values pick the member of the family."""
    opt_state: OptState
    """It holds the model's weights, the optimizer's state, the step and the horizon."""
    first_score: jax.Array
    """The first training loss on the common scale. Later losses are measured against it."""

    @staticmethod
    def start(
        family: TaskFamily, optimizer: Optimizer, horizons: Horizons, key: jax.Array
    ) -> "Episode":
        values, init_key, horizon = Episode.draw(family, horizons, key)
        task = family.task(values)
        opt_state = start(task, optimizer, task.init(init_key), horizon)
        return Episode(values, opt_state, jnp.zeros((), jnp.float32))

    @staticmethod
    def draw(
        family: TaskFamily, horizons: Horizons, key: jax.Array
    ) -> tuple[Tree, jax.Array, jax.Array]:
        """Returns an episode's values, the key of its first weights, and its horizon."""
        values_key, init_key, horizon_key = jax.random.split(key, 3)
        values = family.sample(values_key)
        return values, init_key, horizons.draw(family.task(values), horizon_key)


def unroll(
    task: TaskFamily,
    architecture: LearnedOptimizer,
    num_steps: int,
    objective: str = "final",
    split: str | None = None,
    metric: str | None = None,
) -> Unroll:
    """Returns training runs of a task as an `Unroll`, for a meta-training loop of your own.

    An episode of `num_steps` updates has `num_steps + 1` steps, since a step scores the weights
    that it starts from. Its losses sum to about `num_steps` times the objective.

    Args:
        task: A task or a family. Of streamed data, the episodes use the first chunk.
        architecture: The learned optimizer, whose meta-parameters are the unroll's theta.
        num_steps: The number of updates in an episode.
        objective: `final`, `mean` or `late`, as in a `Recipe`.
        split: `train` or `valid`. Default: `valid`, if the task has it.
        metric: The loss or a metric, as in a `Recipe`. Default: the task's own.

    Examples:
        >>> import jax
        >>> from metaopt import estimators, learned, outer_train, tasks
        >>> sgd, es = learned.get("learnable_sgd"), estimators.get("full_es")
        >>> episodes, key = outer_train.unroll(tasks.get("quadratic"), sgd, 10), jax.random.key(0)
        >>> theta = sgd.init(key)
        >>> _, estimate = es.step(episodes, theta, es.init(episodes, theta, key), key)
        >>> int(estimate.steps)
        11
    """
    check_count("num_steps", num_steps)
    asked = Recipe.of(None, {"objective": objective, "split": split, "metric": metric})
    split = asked.split or ("valid" if "valid" in task.splits else "train")
    if split not in task.splits:
        raise MetaoptError(f"The task {task.name} has no {split} data.")
    measured = Metric.resolve(asked.metric or task.metric, [task])
    loss_scale = scale.in_place_of_the_log(task) if measured.name == "loss" else None
    aim = Objective(asked.objective or "final", split, measured, FINAL_BATCHES, loss_scale)
    return episodes(task, task.data, architecture.opt_fn, aim, Horizons(num_steps, num_steps))


def episodes(
    family: TaskFamily,
    data: Tree,
    opt_fn: Callable[[Tree], Optimizer],
    objective: Objective,
    horizons: Horizons,
    teacher: Teacher | None = None,
) -> Unroll:
    """Returns training runs on members of `family`, as an estimator sees them."""
    is_scored_at_end = objective.weighting == "final" and objective.final_batches > 1
    is_loss = objective.metric == Metric()

    def optimizer_of(theta: Tree) -> Optimizer:
        return Taught(opt_fn(theta), teacher) if teacher else opt_fn(theta)

    def init(theta: Tree, key: jax.Array) -> Episode:
        return Episode.start(family, optimizer_of(theta), horizons, key)

    def weighted(
        task: Task, value: jax.Array, first_score: jax.Array, state: OptState
    ) -> jax.Array:
        assert state.num_steps is not None
        score = objective.score(task, value)
        if is_loss:
            most = jnp.where(is_positive(task, first_score), _WORST_SCORE, np.inf)
            score = jnp.minimum(score - first_score, most)
        loss = objective.weight(state.iteration, state.num_steps) * score
        return (1 - teacher.weight) * loss if teacher else loss

    def is_positive(task: Task, score: jax.Array) -> jax.Array:
        """Only a positive loss can grow by a factor."""
        return score > objective.score(task, jnp.float32(0))

    def step(theta: Tree, episode: Episode, key: jax.Array) -> tuple[Episode, StepOutput]:
        task, optimizer = family.task(episode.values), optimizer_of(theta)
        before, first_score = episode.opt_state, episode.first_score
        assert before.num_steps is not None
        after, loss = train_step(task, optimizer, before, data, step_keys(key))
        is_sound = jnp.isfinite(loss)
        if is_loss:
            score = objective.score(task, loss)
            first_score = jnp.where(before.iteration == 0, score, first_score)
            is_sound &= ~is_positive(task, first_score) | (score - first_score < _DIVERGED_SCORE)
        if is_scored_at_end:
            meta_loss = jnp.zeros((), jnp.float32)
        elif is_loss and objective.split == "train" and not optimizer.averages_params:
            meta_loss = weighted(task, loss, first_score, before)
        else:
            value = objective.measure(task, optimizer, before, data, key)
            meta_loss = weighted(task, value, first_score, before)
        if teacher:
            meta_loss += teacher.weight * Taught.mismatch(after)
        done = before.iteration >= before.num_steps
        outputs: StepOutput = jnp.where(is_sound, meta_loss, jnp.nan), done, {}
        return Episode(episode.values, after, first_score), outputs

    def end_loss(theta: Tree, episode: Episode, key: jax.Array) -> jax.Array:
        task, state = family.task(episode.values), episode.opt_state
        batches = objective.final_batches
        value = objective.measure(task, optimizer_of(theta), state, data, key, batches)
        return weighted(task, value, episode.first_score, state)

    return Unroll(init, step).with_end_loss(end_loss) if is_scored_at_end else Unroll(init, step)
