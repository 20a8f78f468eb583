import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import metaopt

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
PLAIN = {"estimator": "nres", "objective": "mean", "split": "train", "evaluate_every": 0}
PLAIN |= {"sigma": 0.02, "outer_optimizer": "adam", "outer_rate": 3e-3, "own_horizons": False}
"""Recipe keys for a cheap run on the training loss, which keeps its latest weights."""


class Shrinking(metaopt.tasks.Task):
    """After its 5 steps of SGD at rate r, the validation loss is (1 - r)^10 + 1/100."""

    num_steps, splits = 5, ("train", "valid")

    def init(self, key):
        return jnp.ones(()), None

    def batch(self, data, key, split="train"):
        return split == "valid"

    def loss(self, params, model_state, batch, key, training=True):
        return params**2 + 0.01 if batch else params**2 / 2, (None, {})


def final_loss(theta):
    return (1 - np.exp(theta["learning_rate"])) ** 10 + 0.01


def slow_except(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def random_tree(shapes, seed=0, steps=()):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(size=(*steps, *shape)).astype("float32") for name, shape in shapes.items()
    }


def trajectory(optimizer, params, grads, num_steps=100, losses=None):
    """The parameters after each of the gradients, which are stacked on the first axis."""
    count = len(jax.tree.leaves(grads)[0])
    losses = np.linspace(2, 1, count, dtype="float32") if losses is None else losses

    def step(state, inputs):
        grad, loss = inputs
        state = optimizer.update(state, grad, loss=loss, grad_fn=lambda _: grad)
        return state, optimizer.get_params(state)

    def run(params, grads):
        return jax.lax.scan(step, optimizer.init(params, num_steps=num_steps), (grads, losses))[1]

    return jax.device_get(jax.jit(run)(params, grads))


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol, atol), actual, expected)


def random_theta(architecture, seed=0):
    """Without compiling `init`, and with no part left at zero."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(architecture.init, jax.random.key(0))
    return jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) * 0.2), shapes)


def scalars(folder, tag):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(point.step, point.value) for point in events.Scalars(tag)]


def stored_theta(path):
    return metaopt.learned.weights.read(path).theta


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "metaopt", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
