"""A task that compiles in no time."""

import jax.numpy as jnp
import numpy as np

import metaopt


class Bowl(metaopt.tasks.Task):
    """The loss is |p - row|^2 / 2, for rows near 1."""

    @property
    def data(self):
        rows = 1 + 0.1 * np.random.RandomState(0).randn(3, 64, 2).astype("float32")
        return dict(zip(self.splits, rows, strict=True))

    def init(self, key):
        return jnp.zeros(2), None

    def batch(self, data, key, split="train"):
        return metaopt.tasks.base.draw_rows(data[split], key, 2)

    def loss(self, params, model_state, batch, key, training=True):
        loss = jnp.sum((params.reshape(-1, 2) - batch) ** 2) / 4
        return loss, (None, {"closeness": 1 / (1 + loss)})


task = Bowl()


class MatrixBowl(Bowl):
    """For rules that treat vectors apart, or take steps relative to the weights."""

    def init(self, key):
        return jnp.array([[2.0, 0.5], [1.5, -1.0]]), None


matrix_task = MatrixBowl()
