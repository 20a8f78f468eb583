"""Small models of the kinds of training that are not plain supervised learning."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.tasks import layers, models
from metaopt.tasks.base import Metrics
from metaopt.tasks.layers import Context, Linear, layer_norm
from metaopt.tasks.real.images import crop

_TIME_FREQUENCIES = np.geomspace(1, 30, 6, dtype=np.float32)[None]


def _uniform(*shape: int) -> jax.Array:
    return jax.random.uniform(hk.next_rng_key(), shape, jnp.float32, -1, 1)


def _distorted(x: jax.Array, strength: float) -> jax.Array:
    """Shifts and zooms each image, and adds noise."""
    zoom, shift = _uniform(2, 2, len(x)) * strength
    return crop(x, 1 + 0.2 * zoom, shift) + 0.3 * strength * _uniform(*x.shape)


def augmented_mlp(x: jax.Array, c: Context, size: int) -> jax.Array:
    """Only the training images are distorted."""
    return models.wired_mlp(_distorted(x, 1.0) if c.training else x, c, size, depth=2)


def flow_mlp(x: jax.Array, c: Context, size: int, blocks: int) -> tuple[jax.Array, jax.Array]:
    """Returns the predicted and the true velocity from noise to data (Lipman et al., 2023)."""
    image = 2 * x.reshape(len(x), -1) - 1
    noise = jax.random.normal(hk.next_rng_key(), image.shape, image.dtype)
    times = ((_uniform(1) + jnp.arange(len(x)) / len(x)) % 1)[:, None]
    phases = times * _TIME_FREQUENCIES
    inputs = jnp.concatenate([noise + times * (image - noise), jnp.sin(phases), jnp.cos(phases)], 1)
    x = Linear(c.scaled(size))(inputs)
    for _ in range(blocks):
        x += layers.feed_forward(layer_norm(x), c, c.scaled(size))
    return Linear(image.shape[1], w_init=jnp.zeros, name="head")(x), image - noise


def two_views(x: jax.Array, c: Context, size: int) -> jax.Array:
    """Returns the similarities of two views of each image, over a learned temperature."""
    x = _distorted(jnp.concatenate([x, x]), 1.2).reshape(2 * len(x), -1)
    for _ in range(2):
        x = c.activation(layer_norm(Linear(c.scaled(size))(x)))
    x = Linear(c.scaled(size) // 2, name="proj")(x)
    x *= jax.lax.rsqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-8)
    temperature = 0.2 * jnp.exp(hk.get_parameter("log_temperature", (), init=jnp.zeros))
    return jnp.where(jnp.eye(len(x), dtype=bool), -1e9, x @ x.T / temperature)


def oscillator(x: jax.Array, c: Context, size: int, depth: int) -> tuple[jax.Array, ...]:
    """Returns the residuals of a network u(t, w) for u'' + u' / 2 + w^2 u = 0, u = 1, u' = 0.

    A row holds a time and a frequency, each scaled to [-1, 1].
    """
    size = c.scaled(size)
    hidden = [hk.Linear(size, w_init=layers.normal(n)) for n in (2, *[size] * (depth - 1))]
    head = hk.Linear(1, w_init=layers.normal(size), name="head")

    def u(points: jax.Array) -> jax.Array:
        for layer in hidden:
            points = jnp.tanh(layer(points))
        return head(points)[:, 0]

    starts = x[: max(len(x) // 4, 1)].at[:, 0].set(-1)
    points = jnp.concatenate([x, starts])
    step = jnp.zeros_like(points).at[:, 0].set(0.5)  # the time runs from 0 to 4
    (value, slope), (_, bend) = jax.jvp(lambda at: jax.jvp(u, (at,), (step,)), (points,), (step,))
    residual = bend + slope / 2 + (1.5 + points[:, 1] / 2) ** 2 * value
    return residual[: len(x)], value[len(x) :] - 1, slope[len(x) :]


def residual_error(residuals: tuple[jax.Array, ...], _: object) -> tuple[jax.Array, Metrics]:
    return jnp.sum(jnp.stack([jnp.mean(part**2) for part in residuals])), {}


class Pendulum:
    """A weak motor must swing a pendulum up. The state is its angle from upright, and its spin."""

    name, about = "pendulum", "swing up a pendulum"
    actions, is_continuous, horizon, good_return = 1, True, 48, 0.8

    def reset(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (2,), jnp.float32, -1, 1) * np.array([np.pi, 1], np.float32)

    def observe(self, state: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1] / 4])

    def step(
        self, state: jax.Array, action: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        spin = state[1] + 0.1 * (10 * jnp.sin(state[0]) + 8 * jnp.clip(action[0], -1, 1))
        angle = state[0] + 0.1 * (spin := jnp.clip(spin, -8, 8))
        reward = (1 + jnp.cos(angle)) / 2 / (1 + (spin / 4) ** 2) / self.horizon
        return jnp.stack([angle, spin]), reward, jnp.bool(False)
