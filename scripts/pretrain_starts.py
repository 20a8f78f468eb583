"""Trains the small models that meta_train@2 fine-tunes. A suite's version never changes, so the
stored file is the reference, and this is its record."""

import jax
import numpy as np
import safetensors.numpy

from metaopt import baselines
from metaopt._run import inner
from metaopt._util import trees
from metaopt.tasks.sampled import catalog, starts
from metaopt.tasks.supervised import Supervised

STEPS, BATCH_SIZE = 4000, 32


def pretrained(name: str) -> dict[str, np.ndarray]:
    family = catalog.FAMILIES[name]
    task = Supervised(family.dataset, family.model, family.loss, BATCH_SIZE).representative()
    optimizer = baselines.get("adamw", learning_rate=0.01, weight_decay=0.03, schedule="linear")
    init_key, key = jax.random.split(jax.random.key(0))
    state, losses = jax.lax.scan(
        lambda state, key: inner.train_step(
            task, optimizer, state, task.data, inner.step_keys(key)
        ),
        inner.start(task, optimizer, task.init(init_key), STEPS),
        jax.random.split(key, STEPS),
    )
    print(f"{name}: the loss fell from {losses[0]:.3f} to {losses[-100:].mean():.3f}")
    return trees.by_path(state.params)


tensors = {
    f"{start}/{path}": np.asarray(weights, np.float16)
    for start, name in catalog.PRETRAINING.items()
    for path, weights in pretrained(name).items()
}
safetensors.numpy.save_file(tensors, starts.FILE)
