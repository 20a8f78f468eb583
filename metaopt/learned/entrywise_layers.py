"""An MLP's layers over the entries of one block, as matrix products or as sums that fuse."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops
from metaopt.learned.architecture import Layers

Channels = Sequence[jax.Array]
"""Inputs come in groups, with a leading axis of channels. Each output is one channel."""

# Up to this width a layer is written as sums, which fuse into one loop and beat a matrix product.
_NARROW = 8
# Up to this size, the fewest operations are the fastest.
_SMALL = 512
# Up to this many multiplications, a loop is done sooner than a library call starts.
_TINY_PRODUCT = 4096


def is_worth_fusing(layers: Layers, shape: tuple[int, ...]) -> bool:
    return _is_narrow(layers) and math.prod(shape) > _SMALL


def _is_narrow(layers: Layers) -> bool:
    return len(layers[0][1]) <= _NARROW


def by_shape(channels: Channels) -> list[list[int]]:
    """The channels' indices, grouped by shape, the smallest first."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, channel in enumerate(channels):
        groups.setdefault(channel.shape, []).append(index)
    return [groups[shape] for shape in sorted(groups, key=math.prod)]


def by_sums(layers: Layers, channels: Channels) -> tuple[Channels, jax.Array]:
    """The outputs, and the mean of the last hidden layer, from channels that come one by one.

    Small channels go first, to be summed before they are broadcast.
    """
    order = [index for group in by_shape(channels) for index in group]
    terms = [(index, channels[index]) for index in order]
    for w, b in layers:
        hidden = [x for _, x in terms]
        outputs = [
            sum((w[index, unit] * x for index, x in terms), b[unit]) for unit in range(len(b))
        ]
        terms = list(enumerate(map(jax.nn.relu, outputs)))
    return outputs, jnp.stack([x.mean() for x in hidden])


def by_products(
    layers: Layers, channels: Channels, rms_eps: float | None = None
) -> tuple[Channels, jax.Array]:
    """As `by_sums`, from groups of channels. With `rms_eps`, each is first divided by its RMS."""
    shape, bias = channels[0].shape[1:], layers[0][1]
    terms = _first_products(layers, channels, rms_eps)

    def first_layer() -> jax.Array:
        return jax.nn.relu(sum(terms, bias.reshape(-1, *[1] * len(shape))))

    if _is_narrow(layers):
        return by_sums(layers[1:], list(first_layer()))
    if len(terms) == 1:
        x = jax.nn.relu(terms[0].reshape(len(bias), -1) + bias[:, None])
    else:  # fused with the reshape, the broadcasts would need a division for each entry
        x = loops.unfused(first_layer).reshape(len(bias), -1)
    for w, b in layers[1:-1]:
        x = jax.nn.relu(_product(w, x) + b[:, None])
    w, b = layers[-1]
    return list((_product(w, x) + b[:, None]).reshape(-1, *shape)), x.mean(1)


def _first_products(layers: Layers, channels: Channels, rms_eps: float | None) -> list[jax.Array]:
    """One for each shape of channel, so that a row's or a column's is multiplied only once."""
    shape, weights = channels[0].shape[1:], layers[0][0]
    if math.prod(shape) <= _SMALL:
        channels = [jnp.broadcast_to(x, (len(x), *shape)) for x in channels]
    rows = np.split(np.arange(len(weights)), np.cumsum([len(x) for x in channels])[:-1])
    groups, terms = by_shape([x[0] for x in channels]), []
    for group in groups:
        x = jnp.concatenate([channels[i].reshape(len(channels[i]), -1) for i in group])
        w = weights[np.concatenate([rows[i] for i in group])] if len(groups) > 1 else weights
        if rms_eps is not None:
            w = w * jax.lax.rsqrt(rms_eps + jnp.mean(x**2, 1))[:, None]
        is_tiny = _is_narrow(layers) and w.size * x.shape[1] <= _TINY_PRODUCT
        product = (w[:, :, None] * x[:, None]).sum(0) if is_tiny else _product(w, x)
        terms.append(product.reshape(-1, *channels[group[0]].shape[1:]))
    return terms


def _product(w: jax.Array, x: jax.Array) -> jax.Array:
    """w' x. XLA would fold the transpose into the product, which rules out its fastest kernels."""
    return jax.lax.optimization_barrier(w.T) @ x
