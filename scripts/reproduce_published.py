"""Trains the suite `reproductions` with its authors' settings, and prints our figures and theirs.

    .venv/bin/python scripts/reproduce_published.py [--seeds N] [TASK ...]

The runs take the same inner step as benchmarks and meta-training, and score each held-out row once.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import baselines, tasks
from metaopt._run import inner
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.baselines.schedules import WarmupCosine


class Setting(NamedTuple):
    """A published run."""

    optimizer: Optimizer
    """The authors' optimizer."""
    split: str
    """The split on which they scored it."""
    metric: str
    """The metric that they reported."""
    published: float
    """The value that their README gives."""


_ADAM = baselines.AdamW(0.01, weight_decay=0.0)
_NANOGPT = baselines.ClipByGlobalNorm(
    baselines.AdamW(
        WarmupCosine(1e-3, warmup_steps=100, end_factor=0.1),
        b2=0.99,
        weight_decay=0.1,
        mask=lambda params: jax.tree.map(lambda tensor: tensor.ndim > 1, params),
    ),
    limit=1.0,
)
SETTINGS = {
    "shakespeare_nanogpt": Setting(_NANOGPT, "valid", "loss", 1.88),
    "mnist1d_linear": Setting(_ADAM, "test", "accuracy", 0.32),
    "mnist1d_mlp": Setting(_ADAM, "test", "accuracy", 0.68),
    "mnist1d_cnn": Setting(_ADAM, "test", "accuracy", 0.94),
    "mnist1d_gru": Setting(_ADAM, "test", "accuracy", 0.91),
}


def scores(name: str, seeds: int) -> list[float]:
    """The final score of each seed's run."""
    task, (optimizer, split, metric, _) = tasks.get(name).representative(), SETTINGS[name]

    @jax.jit
    def run(data: Tree, key: jax.Array) -> jax.Array:
        def step(state: OptState, key: jax.Array) -> tuple[OptState, jax.Array]:
            return inner.train_step(task, optimizer, state, data, inner.step_keys(key))

        keys = jax.random.split(key, 1 + (task.num_steps or 0))
        state = inner.start(task, optimizer, task.init(keys[0]), task.num_steps)
        state, _ = jax.lax.scan(step, state, keys[1:])
        rows = task.batch_of(data, jnp.arange(task.num_rows(split) or 0), split)
        return inner.evaluate(task, optimizer.get_params(state), {}, rows, key)[metric]

    return [float(run(task.data, jax.random.key(seed))) for seed in range(seeds)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        _, split, metric, published = SETTINGS[name]
        ours = scores(name, arguments.seeds)
        each = ", ".join(f"{score:.3f}" for score in ours)
        print(f"{name}: {split} {metric} {np.mean(ours):.3f} ({each}); published {published}")
