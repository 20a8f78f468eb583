"""A task in plain JAX:  metaopt benchmark --tasks tasks/plain_jax.py:task"""

import jax
import jax.numpy as jnp
import numpy as np

import metaopt

x = np.random.default_rng(0).uniform(-3, 3, (4096, 2))
y = np.sin(2 * x[:, 0]) * np.cos(x[:, 1])


def init(key):
    first, second = jax.random.split(key)
    return {
        "w": jax.random.normal(first, (2, 32)),
        "b": jnp.zeros(32),
        "out": jax.random.normal(second, (32,)) / 6,
    }


def loss(params, batch, key):
    prediction = jnp.tanh(batch["x"] @ params["w"] + params["b"][None]) @ params["out"]
    return jnp.mean((prediction - batch["y"]) ** 2)


task = metaopt.tasks.from_arrays(init=init, loss=loss, data={"x": x, "y": y}, batch_size=64)
