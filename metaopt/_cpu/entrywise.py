"""An MLP over every entry of a tensor, whose input channels are each divided by their RMS.

That factor is folded into the first layer's weights. A large tensor is read twice: for the RMS
values, then for the MLP. A narrow MLP is then written as sums, which fuse into one loop. A wide one
is matrix products over blocks, so that no channel is ever stored whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops, route
from metaopt._cpu.linalg import TINY_PRODUCT
from metaopt._cpu.sums import sum_each
from metaopt._util import trees
from metaopt._util.blocks import Blocks
from metaopt._util.trees import Tree

Layers = list[tuple[jax.Array, jax.Array]]
Channels = Sequence[jax.Array]
"""Inputs come in groups, with a leading axis of channels. Each output is one channel."""
Features = Callable[[Tree], Channels]
Head = Callable[[Channels, Tree], jax.Array]
Result = tuple[jax.Array, jax.Array]

_PRODUCT_BLOCK = 100_000
_SUM_BLOCK = 1 << 19
# XLA's GPU compiler walks every path through a fused network: two layers of 8 take it minutes.
_MOST_FUSED_PATHS = 4 * 4

_CPU_NARROW = 8
# Up to this many entries, the fewest operations are the fastest.
_SMALL = 512
_CPU_PRODUCT_BLOCK = 1 << 10
_CPU_SUM_BLOCK = 1 << 15


def apply_mlp(layers: Layers, entries: Tree, features: Features, head: Head, eps: float) -> Result:
    """Returns `head(outputs, entries)` and the last hidden layer's mean, for `EntrywiseMLP`."""

    def plain() -> Result:
        paths = math.prod(len(bias) for _, bias in layers[:-1])
        if paths <= _MOST_FUSED_PATHS and len(_shape(entries)) > 1:
            scaled = _divide_inputs(layers, eps + _mean_squares(features(entries)))
            return _in_one_kernel(scaled, entries, features, head)
        squares = _mean_over_blocks(lambda x: _mean_squares(features(x)), entries, _SUM_BLOCK)
        scaled = _divide_inputs(layers, eps + squares)
        return _in_blocks(_by_products, scaled, entries, features, head, _PRODUCT_BLOCK)

    def shortcut() -> Result:
        if Blocks(_shape(entries), _CPU_PRODUCT_BLOCK).is_whole:
            outputs, hidden = _by_products_of_each_shape(layers, features(entries), eps)
            return head(outputs, entries), hidden
        scaled = _divide_inputs(layers, eps + mean_squares(entries, features))
        if _is_narrow(layers):
            outputs, units = _by_sums(scaled, _apart(features(entries)))
            return head(outputs, entries), _means(units)
        network = _by_products_of_each_shape
        return _in_blocks(network, scaled, entries, features, head, _CPU_PRODUCT_BLOCK)

    return route.choose(plain, shortcut)


def mean_squares(entries: Tree, features: Features) -> jax.Array:
    """Returns the mean square of each channel."""

    def one_by_one(block: Tree) -> jax.Array:
        return _means([x * x for x in _apart(features(block))])

    def shortcut() -> jax.Array:
        if Blocks(_shape(entries), _CPU_SUM_BLOCK).is_whole:
            return _mean_squares_of_each_shape(_apart(features(entries)))
        return _mean_over_blocks(one_by_one, entries, _CPU_SUM_BLOCK)

    return route.choose(lambda: _mean_squares(features(entries)), shortcut)


def _mean_squares(channels: Channels) -> jax.Array:
    return jnp.concatenate([jnp.mean(x * x, tuple(range(1, x.ndim))) for x in channels])


def _mean_over_blocks(function: Callable[[Tree], jax.Array], entries: Tree, size: int) -> jax.Array:
    def add(total: jax.Array, block: Tree, start: Any, share: float) -> jax.Array:
        return total + share * function(block)

    zeros = trees.zeros(jax.eval_shape(function, entries))
    return Blocks(_shape(entries), size).fold(add, zeros, entries)


def _shape(entries: Tree) -> tuple[int, ...]:
    return jax.tree.leaves(entries)[0].shape


def _apart(channels: Channels) -> Channels:
    return [row for group in channels for row in group]


def _is_narrow(layers: Layers) -> bool:
    return len(layers[0][1]) <= _CPU_NARROW


def _divide_inputs(layers: Layers, mean_squares: jax.Array) -> Layers:
    weights, bias = layers[0]
    return [(weights * jax.lax.rsqrt(mean_squares)[:, None], bias), *layers[1:]]


def _by_shape(channels: Channels) -> list[list[int]]:
    """Groups the channels' indices by shape, with the smallest shape first."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, channel in enumerate(channels):
        groups.setdefault(channel.shape, []).append(index)
    return [groups[shape] for shape in sorted(groups, key=math.prod)]


@jax.custom_jvp
def _by_sums(layers: Layers, channels: Channels) -> tuple[Channels, Channels]:
    """Returns the last two layers, by sums. Small channels are summed before they broadcast."""
    terms = [(index, channels[index]) for group in _by_shape(channels) for index in group]
    for w, b in layers:
        hidden = [x for _, x in terms]
        outputs = [sum((w[i, unit] * x for i, x in terms), b[unit]) for unit in range(len(b))]
        terms = list(enumerate(map(jax.nn.relu, outputs)))
    return outputs, hidden


@_by_sums.defjvp
def _derivative_by_products(primals: tuple[Layers, Channels], tangents: Tree) -> Tree:
    """Backwards, the sums would be a reduction for each weight, which takes minutes to compile."""

    def network(layers: Layers, channels: Channels) -> tuple[Channels, Channels]:
        outputs, hidden = _last_two_layers(layers, [x[None] for x in channels])
        return outputs, list(hidden.reshape(-1, *outputs[0].shape))

    return jax.jvp(network, primals, tangents)


def _means(channels: Channels) -> jax.Array:
    return jnp.stack([x.mean() for x in channels])


def _in_one_kernel(layers: Layers, entries: Tree, features: Features, head: Head) -> Result:
    # Without the barriers, XLA's GPU compiler may stall as it tries to fuse the neighbours too.
    layers, entries = jax.lax.optimization_barrier((layers, entries))
    # Each keeps its axis of length 1: XLA would store a channel that is reshaped.
    channels = [group[i : i + 1] for group in features(entries) for i in range(len(group))]
    outputs, hidden = _by_sums(layers, channels)
    step = jax.lax.optimization_barrier(head(outputs, entries))
    return step.reshape(_shape(entries)), _means(jax.lax.optimization_barrier(hidden))


def _by_products(layers: Layers, channels: Channels) -> tuple[Channels, jax.Array]:
    outputs, hidden = _last_two_layers(layers, channels)
    return outputs, hidden.mean(1)


def _last_two_layers(layers: Layers, channels: Channels) -> tuple[Channels, jax.Array]:
    """Returns the last two layers, by matrix products. The hidden one has a row for each unit."""
    shape = jnp.broadcast_shapes(*(x.shape[1:] for x in channels))
    x = jnp.concatenate([jnp.broadcast_to(x, (len(x), *shape)) for x in channels])
    x = x.reshape(len(x), -1)
    for w, b in layers[:-1]:
        x = jax.nn.relu(w.T @ x + b[:, None])
    w, b = layers[-1]
    return list((w.T @ x + b[:, None]).reshape(-1, *shape)), x


def _in_blocks(
    network: Callable[[Layers, Channels], tuple[Channels, jax.Array]],
    layers: Layers,
    entries: Tree,
    features: Features,
    head: Head,
    size: int,
) -> Result:
    blocks, dtype = Blocks(_shape(entries), size), layers[0][0].dtype

    def write(carry: Result, block: Tree, start: Any, share: float) -> Result:
        outputs, hidden = network(layers, features(block))
        step = head(outputs, block)
        if not blocks.is_whole:
            step = jax.lax.dynamic_update_slice_in_dim(carry[0], step, start, blocks.axis)
        return step, carry[1] + share * hidden

    zeros = jnp.zeros(_shape(entries), dtype), jnp.zeros(len(layers[-1][0]), dtype)
    return blocks.fold(write, zeros, entries)


# The rest is for a CPU alone.


def _mean_squares_of_each_shape(channels: Channels) -> jax.Array:
    """Takes one loop for each shape, which is slower per entry but needs far fewer operations."""
    groups = _by_shape(channels)
    means = [
        sum_each([channels[i] ** 2 for i in group]) / channels[group[0]].size for group in groups
    ]
    return jnp.concatenate(means)[np.argsort(np.concatenate(groups))]


def _by_products_of_each_shape(
    layers: Layers, channels: Channels, rms_eps: float | None = None
) -> tuple[Channels, jax.Array]:
    """Equals `_by_products`. With `rms_eps`, each channel is first divided by its RMS."""
    shape, bias = jnp.broadcast_shapes(*(x.shape[1:] for x in channels)), layers[0][1]
    if math.prod(shape) <= _SMALL:
        channels = [jnp.broadcast_to(x, (len(x), *shape)) for x in channels]
    terms = _first_products(layers, channels, rms_eps)

    def first_layer() -> jax.Array:
        return jax.nn.relu(sum(terms, bias.reshape(-1, *[1] * len(shape))))

    if _is_narrow(layers):
        outputs, hidden = _by_sums(layers[1:], list(first_layer()))
        return outputs, _means(hidden)
    if len(terms) == 1:
        x = jax.nn.relu(terms[0].reshape(len(bias), -1) + bias[:, None])
    else:  # fused with the reshape, the broadcasts would need a division for each entry
        x = loops.unfused(first_layer).reshape(len(bias), -1)
    for w, b in layers[1:-1]:
        x = jax.nn.relu(_product(w, x) + b[:, None])
    w, b = layers[-1]
    return list((_product(w, x) + b[:, None]).reshape(-1, *shape)), x.mean(1)


def _first_products(layers: Layers, channels: Channels, rms_eps: float | None) -> list[jax.Array]:
    """Takes a product for each shape of channel, so a row's channel is multiplied only once."""
    weights = layers[0][0]
    rows = np.split(np.arange(len(weights)), np.cumsum([len(x) for x in channels])[:-1])
    groups, terms = _by_shape([x[0] for x in channels]), []
    for group in groups:
        x = jnp.concatenate([channels[i].reshape(len(channels[i]), -1) for i in group])
        w = weights[np.concatenate([rows[i] for i in group])] if len(groups) > 1 else weights
        if rms_eps is not None:
            w = w * jax.lax.rsqrt(rms_eps + jnp.mean(x**2, 1))[:, None]
        is_tiny = _is_narrow(layers) and w.size * x.shape[1] <= TINY_PRODUCT
        product = (w[:, :, None] * x[:, None]).sum(0) if is_tiny else _product(w, x)
        terms.append(product.reshape(-1, *channels[group[0]].shape[1:]))
    return terms


def _product(w: jax.Array, x: jax.Array) -> jax.Array:
    """Returns w' x. XLA would fold in the transpose, which rules out its fastest kernels."""
    return jax.lax.optimization_barrier(w.T) @ x
