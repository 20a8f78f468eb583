"""Applies a small MLP to every entry of a tensor, fast and in little memory.

Each input channel is divided by its RMS over the tensor. That factor is folded into the first
layer's weights. A large tensor is read twice: for the RMS values, then for the MLP. A narrow MLP
is one fused loop. Everything else works in blocks, so that no channel is ever stored whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import devices
from metaopt.learned.rule import Layers
from metaopt.learned.tensors import sum_each
from metaopt.trees import Tree

Channels = Sequence[jax.Array]
"""Inputs come in groups, with a leading axis of channels. Each output is one channel."""

_CPU_PRODUCT_BLOCK = 1 << 10
_CPU_SUM_BLOCK = 1 << 15
_ACCELERATOR_BLOCK = 1 << 22
_ALWAYS_WHOLE = 1 << 12
# Up to this width a layer is written as sums, which fuse into one loop and beat a matrix product.
_NARROW = 8
# Up to this size, the fewest operations are the fastest.
_SMALL = 512


def apply_mlp(
    layers: Layers,
    inputs: Tree,
    channels: Callable[[Tree], Channels],
    head: Callable[[Channels, Tree], jax.Array],
    eps: float = 1e-5,
) -> tuple[jax.Array, jax.Array]:
    """`head(outputs, inputs)` at every entry, and the mean of the last hidden layer.

    The first leaf of `inputs` has the tensor's shape. The others end in axes that broadcast to it.
    `channels` must work entry by entry, and give one channel for each row of the first weights.
    """
    shape = jax.tree.leaves(inputs)[0].shape
    size, (weights, bias) = math.prod(shape), layers[0]

    def normalized(mean_squares: jax.Array) -> Layers:
        return [(weights * jax.lax.rsqrt(eps + mean_squares)[:, None], bias), *layers[1:]]

    blocks, is_narrow = _Blocks(shape, _CPU_PRODUCT_BLOCK), len(bias) <= _NARROW and size > _SMALL
    if blocks.is_whole and not is_narrow:
        matrix = _as_matrix(channels(inputs))
        outputs, hidden = _by_products(normalized(jnp.mean(matrix**2, 1)), matrix, shape)
        return head(outputs, inputs), hidden
    scaled = normalized(mean_squares(inputs, channels))
    if is_narrow:
        outputs, hidden = _by_sums(scaled, _apart(channels(inputs)))
        return head(outputs, inputs), hidden

    def write_block(carry: Any, block: Tree, start: Any, share: float) -> Any:
        x = channels(block)
        outputs, hidden = _by_products(scaled, _as_matrix(x), x[0].shape[1:])
        result = jax.lax.dynamic_update_slice_in_dim(
            carry[0], head(outputs, block), start, blocks.axis
        )
        return result, carry[1] + share * hidden

    dtype = scaled[0][0].dtype
    return blocks.fold(
        write_block, (jnp.zeros(shape, dtype), jnp.zeros(len(layers[-1][0]), dtype)), inputs
    )


def mean_squares(inputs: Tree, channels: Callable[[Tree], Channels]) -> jax.Array:
    """Of each channel, with the arguments of `apply_mlp`."""
    blocks = _Blocks(jax.tree.leaves(inputs)[0].shape, _CPU_SUM_BLOCK)
    if blocks.is_whole:
        return _mean_squares_together(_apart(channels(inputs)))

    def add(total: jax.Array, block: Tree, start: Any, share: float) -> jax.Array:
        return total + share * jnp.stack([jnp.mean(x * x) for x in _apart(channels(block))])

    example = jax.eval_shape(channels, inputs)
    return blocks.fold(add, jnp.zeros(sum(map(len, example)), example[0].dtype), inputs)


class _Blocks:
    """Slices along the outermost axis that is long enough to give blocks of the wanted size."""

    def __init__(self, shape: tuple[int, ...], cpu_size: int) -> None:
        wanted = cpu_size if devices.on_cpu() else _ACCELERATOR_BLOCK
        shape = shape or (1,)
        count = math.prod(shape) / wanted
        long_enough = (
            axis for axis, length in enumerate(shape) if length >= min(count, max(shape))
        )
        self.axis = next(long_enough)
        self._from_end, self._length = self.axis - len(shape), shape[self.axis]
        self.is_whole = count <= 2 or math.prod(shape) <= _ALWAYS_WHOLE
        self._step = max(int(self._length / count), 1)

    def fold(self, function: Callable[..., Any], carry: Any, inputs: Tree) -> Any:
        """`carry = function(carry, block, start, its share of the tensor)` for each block."""

        def visit(carry: Any, start: Any, length: int) -> Any:
            def cut(array: jax.Array) -> jax.Array:
                if array.shape[self._from_end] == 1:
                    return array
                return jax.lax.dynamic_slice_in_dim(
                    array, start, length, array.ndim + self._from_end
                )

            return function(carry, jax.tree.map(cut, inputs), start, length / self._length)

        if self.is_whole:
            return function(carry, inputs, 0, 1.0)
        whole, rest = divmod(self._length, self._step)
        carry = jax.lax.fori_loop(
            0, whole, lambda i, c: visit(c, i * self._step, self._step), carry
        )
        return visit(carry, whole * self._step, rest) if rest else carry


def _by_shape(channels: Channels) -> list[list[int]]:
    """The channels' indices, grouped by shape, the smallest first."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, channel in enumerate(channels):
        groups.setdefault(channel.shape, []).append(index)
    return [groups[shape] for shape in sorted(groups, key=math.prod)]


def _mean_squares_together(channels: Channels) -> jax.Array:
    """In one loop for each shape: slower for each entry, but with far fewer operations."""
    groups = _by_shape(channels)
    means = [
        sum_each([channels[i] ** 2 for i in group]) / channels[group[0]].size for group in groups
    ]
    return jnp.concatenate(means)[np.argsort(np.concatenate(groups))]


def _as_matrix(channels: Channels) -> jax.Array:
    shape = channels[0].shape[1:]
    return jnp.concatenate(
        [jnp.broadcast_to(x, (len(x), *shape)).reshape(len(x), -1) for x in channels]
    )


def _apart(channels: Channels) -> Channels:
    return [row for group in channels for row in group]


def _by_products(
    layers: Layers, x: jax.Array, shape: tuple[int, ...]
) -> tuple[Channels, jax.Array]:
    """The outputs, and the mean of the last hidden layer."""
    for w, b in layers[:-1]:
        x = jax.nn.relu(_product(w, x) + b[:, None])
    w, b = layers[-1]
    return list((_product(w, x) + b[:, None]).reshape(-1, *shape)), x.mean(1)


def _by_sums(layers: Layers, channels: Channels) -> tuple[Channels, jax.Array]:
    """As `_by_products`. Small channels come first, to be summed before they are broadcast."""
    order = [index for group in _by_shape(channels) for index in group]
    terms = [(index, channels[index]) for index in order]
    for w, b in layers:
        hidden = [x for _, x in terms]
        outputs = [
            sum((w[index, unit] * x for index, x in terms), b[unit]) for unit in range(len(b))
        ]
        terms = list(enumerate(map(jax.nn.relu, outputs)))
    return outputs, jnp.stack([x.mean() for x in hidden])


def _product(w: jax.Array, x: jax.Array) -> jax.Array:
    """w' x. XLA would fold the transpose into the product, which rules out its fastest kernels."""
    return jax.lax.optimization_barrier(w.T) @ x
