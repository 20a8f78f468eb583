"""Any finite objective is sound, whatever its sign and direction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Shrinking, scalars

import metaopt
from metaopt import estimators, learned, outer_train
from metaopt.tasks import scale


class Shifted(Shrinking):
    """The loss falls from `offset` + 1 to `offset` as the rate rises. Noise may flip its sign."""

    def __init__(self, offset, noise=0.0):
        self.offset, self.noise = offset, noise

    def loss(self, params, model_state, batch, key, training=True):
        loss = params**2 + self.offset + self.noise * jax.random.normal(key) * training
        return loss, (None, {"reward": -(params**2)})


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (Shifted(-5), {}),
        (Shifted(-0.9), {"objective": "mean"}),
        (Shifted(1000), {}),
        (Shifted(-1, noise=3), {}),
        (Shifted(-1, noise=3), {"metric": "max:reward"}),
    ],
)
def test_the_meta_gradient_raises_the_rate_and_nothing_diverges(task, options):
    sgd, es = learned.get("learnable_sgd"), estimators.get("full_es", sigma=0.1)
    unroll, theta = outer_train.unroll(task, sgd, 10, **options), sgd.init(jax.random.key(0))

    def estimate(key):
        return es.step(unroll, theta, es.init(unroll, theta, key), key)[1]

    found = jax.jit(jax.vmap(estimate))(jax.random.split(jax.random.key(0), 32))
    assert not found.diverged.any() and (found.gradient["learning_rate"] <= 0).all()
    assert found.gradient["learning_rate"].mean() / 10 < -0.01


def test_the_log_is_mirrored_below_zero():
    losses = jnp.array([-1e3, -1, -1e-6, 0, 1e-6, 1, 1e3])
    scores = scale.of_any_sign(Shrinking().normalize, losses)
    assert (np.diff(scores) > 0).all() and scores[-2:].tolist() == pytest.approx([0, np.log(1e3)])


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["loss", "max:reward"])
def test_a_run_on_a_loss_that_changes_sign_ends_better(metric, tmp_path):
    task = Shifted(-0.5, noise=1)
    task.metric = metric
    keys = {"optimizer": "learnable_sgd", "outer_steps": 20, "devices": 1, "progress": False}
    verdict = metaopt.train(tasks=task, out=tmp_path, **keys).verdict
    best = -0.5 if metric == "loss" else 0
    assert verdict.outcome == "better" and verdict.tasks["task"].trained == pytest.approx(
        best, abs=0.02
    )
    assert ("higher is better" in verdict.summary) == (metric != "loss")
    assert not any(count for _, count in scalars(tmp_path, "train/diverged_particles"))
