"""Episodes, on a task whose losses are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

from metaopt import baselines, tasks
from metaopt.outer_train.episodes import Objective, episodes
from metaopt.outer_train.imitation import Teacher
from metaopt.outer_train.recipe import Horizons
from metaopt.tasks.metrics import Metric


class Halving(tasks.Task):
    """SGD at rate 1/2 halves p. Validation adds 1 to the loss."""

    def init(self, key):
        return jnp.ones(()), None

    def batch(self, data, key, split="train"):
        return float(split == "valid")

    def loss(self, params, model_state, batch, key, training=True):
        return params**2 / 2 + batch, (None, {"p": params})


def aim(weighting="mean", split="train", metric="loss", final_batches=1):
    return Objective(weighting, split, Metric.parse(metric), final_batches)


def episode(objective, opt_fn=baselines.SGD, rate=0.5, teacher=None):
    unroll = episodes(Halving(), {}, opt_fn, objective, Horizons(3, 3), teacher)
    key = jax.random.key(0)
    run = jax.jit(
        lambda: jax.lax.scan(
            lambda s, _: unroll.step(rate, s, key), unroll.init(rate, key), length=4
        )[1]
    )
    losses, done, _ = run()
    assert done.tolist() == [False, False, False, True]
    return losses


T = np.arange(4)
LOGS = T * np.log(1 / 4)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (aim("mean"), LOGS),
        (aim("final"), 3 * LOGS * (T == 3)),
        (aim("final", "valid", final_batches=4), 3 * np.log(0.25**T + 2) * (T == 3)),
        (aim("late"), 25 * (T / 3) ** 24 * LOGS),
        (aim("mean", "valid"), (T > 0) * np.log(0.25**T + 2)),
        (aim("mean", "train", "-p"), (T > 0) * -(0.5**T)),
    ],
)
def test_objectives(objective, expected):
    assert_close(episode(objective), expected, 1e-4)


def test_averaged_weights_are_the_ones_scored():
    losses = episode(aim(), lambda rate: baselines.EMA(baselines.SGD(rate), 0.5), rate=1.0)
    assert_close(losses, LOGS, 1e-4)


def test_a_rising_loss_is_capped_and_then_diverged():
    assert_close(episode(aim(), rate=21.0), np.array([0, 3, 3, np.nan]))


def test_horizons_are_log_uniform():
    unroll = episodes(Halving(), {}, baselines.SGD, aim(), Horizons(10, 1000))
    draw = jax.jit(jax.vmap(lambda key: unroll.init(0.1, key).opt_state.num_steps))
    horizons = draw(jax.random.split(jax.random.key(0), 4000))
    assert_close(np.percentile(horizons, [0, 25, 50, 100]), np.array([10, 31.6, 100, 1000]), 0.1)


def test_a_member_may_state_its_own_horizon_up_to_its_familys():
    class Epochs(tasks.TaskFamily):
        def sample(self, key):
            return jax.random.randint(key, (), 1, 4)

        def task(self, epochs):
            member = Halving()
            member.num_steps = 10 * epochs
            return member

    unroll = episodes(Epochs(), {}, baselines.SGD, aim(), Horizons(25, 25, are_own=True))
    draw = jax.jit(jax.vmap(lambda key: unroll.init(0.1, key).opt_state.num_steps))
    assert set(draw(jax.random.split(jax.random.key(0), 50)).tolist()) == {10, 20, 25}


def test_the_final_objective_counts_each_validation_row_once():
    task = tasks.from_arrays(
        init=lambda key: jnp.zeros(()),
        loss=lambda params, batch, key: jnp.mean((params - batch) ** 2),
        data=np.ones(8),
        valid=np.float32([0] * 10 + [11]),
        batch_size=4,
    )
    optimizer, objective = baselines.SGD(), aim("final", "valid")
    state = optimizer.init(0.0)
    assert_close(objective.measure(task, optimizer, state, task.data, jax.random.key(0), 3), 11)


@pytest.mark.parametrize(
    ("weight", "rate", "expected"),
    [
        (1.0, 0.5, 0 * T),
        (1.0, 0.0, 1 + 0 * T),
        # Steps of 3/4 and 1/2 mix to 5/8, and their lengths differ by 1/5 of their sum.
        (0.5, 0.75, 0.5 * 0.3 / 5 + 0.5 * T * np.log((3 / 8) ** 2)),
        (0.0, 0.75, T * np.log(1 / 16)),
    ],
)
def test_a_teacher_shares_the_step_and_the_meta_loss(weight, rate, expected):
    teacher = Teacher(baselines.SGD(0.5), jnp.float32(weight))
    assert_close(episode(aim(), rate=rate, teacher=teacher), expected, 1e-4)
