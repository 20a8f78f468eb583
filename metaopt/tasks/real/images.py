"""The models of images that train with augmentation, by contrast, or by denoising.

Each draws its own crops and noise, and those that have no labels return their own targets.
"""

from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt.tasks import layers, models
from metaopt.tasks.base import Metrics
from metaopt.tasks.layers import Context, Conv, Linear, layer_norm, table

_TIME_FREQUENCIES = np.geomspace(1, 100, 16, dtype=np.float32)[None]
_FIRST_TEMPERATURE = 0.2


def _uniform(*shape: int) -> jax.Array:
    return jax.random.uniform(hk.next_rng_key(), shape, jnp.float32)


def crop(x: jax.Array, zoom: jax.Array, shift: jax.Array) -> jax.Array:
    """Each square image, resampled at `zoom` times its pixels' places plus `shift`.

    Both have the shape (2, images), for rows and columns. A negative zoom mirrors the image.
    """
    places = jnp.arange(x.shape[1], dtype=x.dtype) - (x.shape[1] - 1) / 2
    sources = zoom[..., None] * places[None, None] + shift[..., None]
    rows, columns = jax.nn.relu(1 - jnp.abs(sources[..., None] - places[None, None, None]))
    return jnp.einsum("bij,bjkc,blk->bilc", rows, x, columns)


def _random_crop(x: jax.Array, most_shift: int, least_zoom: float, mirror: bool) -> jax.Array:
    zoom = least_zoom + (1 - least_zoom) * _uniform(2, len(x))
    if mirror:
        zoom = zoom.at[1].multiply(jnp.where(_uniform(len(x)) < 0.5, -1, 1))
    return crop(x, zoom, jnp.floor((2 * most_shift + 1) * _uniform(2, len(x))) - most_shift)


def _cutout(x: jax.Array, side: int) -> jax.Array:
    """Each image with a random square set to zero (DeVries and Taylor, 2017)."""
    distances = jnp.arange(x.shape[1])[None, None] - x.shape[1] * _uniform(2, len(x), 1)
    rows, columns = jnp.abs(distances) < side / 2
    return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], 0, x)


def augmented_convnet(x: jax.Array, c: Context, channels: Sequence[int], head: int) -> jax.Array:
    """A convnet whose training images are shifted, mirrored and cut out."""
    if c.training:
        x = _cutout(_random_crop(x, most_shift=2, least_zoom=1, mirror=True), side=8)
    return models.convnet(x, c, channels, [head])


class _BatchNorm(hk.Module):
    """Its running variance starts at 1. Haiku's starts at 0, so a first score would be huge."""

    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        size, axes = x.shape[-1], (0, 1, 2)
        mean = hk.get_state("mean", (size,), x.dtype, init=jnp.zeros)
        variance = hk.get_state("variance", (size,), x.dtype, init=jnp.ones)
        if training:
            hk.set_state("mean", 0.9 * mean + 0.1 * x.mean(axes))
            hk.set_state("variance", 0.9 * variance + 0.1 * x.var(axes))
            mean, variance = x.mean(axes), x.var(axes)
        gain = hk.get_parameter("scale", (size,), init=jnp.ones) * jax.lax.rsqrt(variance + 1e-5)
        offset = hk.get_parameter("offset", (size,), init=jnp.zeros) - gain * mean
        return x * jnp.expand_dims(gain, axes) + jnp.expand_dims(offset, axes)


def augmented_convmixer(x: jax.Array, c: Context, size: int, blocks: int) -> jax.Array:
    """A ConvMixer (Trockman and Kolter, 2022) whose training images are shifted and cut out."""

    def activate(x: jax.Array) -> jax.Array:
        return _BatchNorm("batch_norm")(c.activation(x), c.training)

    if c.training:
        x = _cutout(_random_crop(x, most_shift=1, least_zoom=1, mirror=False), side=4)
    size, side = c.scaled(size), x.shape[1] // 4
    x = activate(Conv(size, stride=2)(activate(Conv(size // 4, stride=2)(x))))
    for number in range(blocks):
        kernel = hk.get_parameter(f"depthwise_{number}", (3, 3, 1, size), init=layers.normal(9))
        wider = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        taps = [
            wider[:, i : i + side, j : j + side] * kernel[None, None, i, j]
            for i, j in np.ndindex(3, 3)
        ]
        x = activate(Linear(size)(x + activate(sum(taps[1:], taps[0]))))
    return Linear(c.outputs, name="head")(x.mean((1, 2)))


def simclr(x: jax.Array, c: Context, channels: Sequence[int], size: int) -> jax.Array:
    """The similarities of two random views of each image, over a learned temperature.

    The method is SimCLR (Chen et al., 2020). A view's similarity to itself is masked.
    """
    x = _random_crop(jnp.concatenate([x, x]), most_shift=4, least_zoom=0.5, mirror=True)
    x = _cutout(x, side=8) * (0.4 + _uniform(len(x), 1, 1, 1))
    for count in channels:
        x = c.activation(Conv(c.scaled(count), stride=2)(x))
    x = c.activation(layer_norm(Linear(c.scaled(size))(x.reshape(len(x), -1))))
    x = Linear(c.scaled(size) // 2, name="head")(x)
    x *= jax.lax.rsqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-8)
    first = hk.initializers.Constant(np.log(_FIRST_TEMPERATURE))
    temperature = jnp.exp(hk.get_parameter("log_temperature", (), init=first))
    return jnp.where(jnp.eye(len(x), dtype=bool), -1e9, x @ x.T / temperature)


def contrastive_loss(similarities: jax.Array, _: object) -> tuple[jax.Array, Metrics]:
    """The cross-entropy of picking, for each view, the other view of its image."""
    partners = np.roll(np.arange(len(similarities)), len(similarities) // 2)
    losses = optax.softmax_cross_entropy_with_integer_labels(similarities, partners)
    return losses.mean(), {"accuracy": jnp.mean(similarities.argmax(-1) == partners)}


def _noise_and_times(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gaussian noise, and times that cover [0, 1] evenly, which lowers the loss's variance."""
    times = (_uniform(1) + jnp.arange(len(x)) / len(x)) % 1
    return jax.random.normal(hk.next_rng_key(), x.shape, x.dtype), times


def _time_embedding(times: jax.Array, size: int) -> jax.Array:
    phases = times[:, None] * _TIME_FREQUENCIES
    return jax.nn.silu(Linear(size)(jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1)))


def flow_transformer(
    x: jax.Array, c: Context, patch: int, size: int, blocks: int, heads: int
) -> tuple[jax.Array, jax.Array]:
    """The predicted and the true velocity on a straight path from noise to an image.

    The method is flow matching (Lipman et al., 2023), with a transformer on patches.
    """
    size, count = c.scaled(size), x.shape[1] // patch
    grid = (2 * x - 1).reshape(len(x), count, patch, count, patch).swapaxes(2, 3)
    image = grid.reshape(len(x), count**2, patch**2)
    noise, times = _noise_and_times(image)
    time = _time_embedding(times, size)
    x = Linear(size)(noise + times[:, None, None] * (image - noise))
    x += table("positions", count**2, size, stddev=0.2)[None]
    for _ in range(blocks):
        scale, shift = jnp.split(Linear(2 * size, w_init=jnp.zeros)(time)[:, None], 2, -1)
        x = layers.transformer_block(x * (1 + scale) + shift, c, heads, causal=False)
    return Linear(patch**2, w_init=jnp.zeros, name="head")(x), image - noise


def diffusion_unet(x: jax.Array, c: Context, channels: int) -> tuple[jax.Array, jax.Array]:
    """The predicted and the true noise in an image, under a cosine schedule (Ho et al., 2020)."""
    noise, times = _noise_and_times(x)
    angles, size = (np.pi / 2 * times)[:, None, None, None], c.scaled(channels)
    time = _time_embedding(times, 4 * size)

    def block(x: jax.Array, size: int, stride: int = 1) -> jax.Array:
        return jax.nn.silu(Conv(size, stride)(x) + Linear(size)(time)[:, None, None])

    def doubled(x: jax.Array, size: int) -> jax.Array:
        batch, side = x.shape[:2]
        pixels = Linear(4 * size)(x).reshape(batch, side, side, 2, 2, size).swapaxes(2, 3)
        return pixels.reshape(batch, 2 * side, 2 * side, size)

    fine = block(jnp.cos(angles) * (2 * x - 1) + jnp.sin(angles) * noise, size)
    middle = block(fine, 2 * size, stride=2)
    coarse = block(middle, 4 * size, stride=2)
    coarse += block(layer_norm(coarse), 4 * size)
    middle = block(middle + doubled(coarse, 2 * size), 2 * size)
    x = jax.nn.silu(Linear(size)(jnp.concatenate([fine, doubled(middle, size)], -1)))
    return Linear(1, w_init=jnp.zeros, name="head")(x), noise
