"""MNIST-1D (Greydanus and Kobak, 2024) and its paper's four models, with PyTorch's initialisers."""

import functools
import random

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.tasks.datasets import Dataset, Splits
from metaopt.tasks.layers import Context
from metaopt.tasks.real.sources import library


@functools.cache
def _load() -> Splits:
    """The training and test rows are the published ones. Another seed gives the validation rows."""
    generator, states = library("mnist1d.data"), (random.getstate(), np.random.get_state())
    settings = generator.get_dataset_args()
    try:
        published = generator.make_dataset(settings)
        settings.seed, settings.num_samples, settings.train_split = 0, 1000, 1.0
        more = generator.make_dataset(settings)
    finally:  # the package seeds the global generators
        random.setstate(states[0])
        np.random.set_state(states[1])
    parts = {"train": (published, ""), "valid": (more, ""), "test": (published, "_test")}
    return {
        split: {"x": rows[f"x{end}"].astype(np.float32), "y": rows[f"y{end}"].astype(np.int32)}
        for split, (rows, end) in parts.items()
    }


DATASET = Dataset("mnist1d", _load, (40,), 10)


def _uniform(fan_in: int) -> hk.initializers.Initializer:
    return hk.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5)


def _dense(x: jax.Array, size: int, name: str | None = None) -> jax.Array:
    init = _uniform(x.shape[-1])
    return hk.Linear(size, w_init=init, b_init=init, name=name)(x)


def linear(x: jax.Array, c: Context) -> jax.Array:
    """A logistic regression."""
    return _dense(x, c.outputs, "head")


def mlp(x: jax.Array, c: Context, size: int) -> jax.Array:
    """An MLP of two hidden layers, of which the second is residual."""
    x = c.activation(_dense(x, c.scaled(size)))
    return linear(x + c.activation(_dense(x, c.scaled(size))), c)


def cnn(x: jax.Array, c: Context, channels: int) -> jax.Array:
    """Three convolutions of stride 2, each written as a product with its windows."""
    x = x[..., None]
    for window in (5, 3, 3):
        x = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        places = x.shape[1] - window + 1
        windows = jnp.concatenate([x[:, first : first + places : 2] for first in range(window)], -1)
        x = c.activation(_dense(windows, c.scaled(channels)))
    return linear(x.reshape(len(x), -1), c)


def gru(x: jax.Array, c: Context, size: int) -> jax.Array:
    """A GRU in each direction, in PyTorch's form, with a head that reads all their states."""
    size = c.scaled(size)
    gates = functools.partial(hk.Linear, 3 * size, w_init=_uniform(size), b_init=_uniform(size))

    def states(reverse: bool) -> jax.Array:
        inputs, recurrent = gates(name="input")(x.T[..., None]), gates(name="recurrent")

        def step(state: jax.Array, given: jax.Array) -> tuple[jax.Array, jax.Array]:
            ours, theirs = jnp.split(recurrent(state), 3, -1), jnp.split(given, 3, -1)
            reset, keep = (jax.nn.sigmoid(ours[n] + theirs[n]) for n in (0, 1))
            state = keep * state + (1 - keep) * jnp.tanh(theirs[2] + reset * ours[2])
            return state, state

        first = jnp.zeros((len(x), size), x.dtype)
        recurrent(first)  # haiku must make the parameters outside the loop
        return jax.lax.scan(step, first, inputs, reverse=reverse)[1].swapaxes(0, 1)

    return linear(jnp.concatenate([states(False), states(True)], -1).reshape(len(x), -1), c)
