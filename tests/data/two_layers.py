"""A small network with two matrices of one shape, and vectors of two lengths."""

import jax
import jax.numpy as jnp
import numpy as np

import metaopt

SHAPES = {"b1": (3,), "b2": (3,), "offset": (), "w1": (3, 3), "w2": (3, 3)}
X = np.random.RandomState(0).randn(64, 3).astype("float32")


class TwoLayers(metaopt.tasks.Task):
    @property
    def data(self):
        return dict.fromkeys(self.splits, X)

    def init(self, key):
        draws = jax.random.normal(key, (len(SHAPES), 9))
        return {
            name: 0.5 * draw[: int(np.prod(shape))].reshape(shape)
            for draw, (name, shape) in zip(draws, SHAPES.items(), strict=True)
        }, None

    def batch(self, data, key, split="train"):
        return jnp.asarray(data[split])[jax.random.randint(key, (16,), 0, len(X))]

    def loss(self, params, model_state, batch, key, training=True):
        hidden = jnp.tanh(batch @ params["w1"] + params["b1"][None])
        output = hidden @ params["w2"] + params["b2"][None] + params["offset"]
        return jnp.mean((output - jnp.sin(batch)) ** 2), (None, {})


task = TwoLayers()
