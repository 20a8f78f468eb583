"""Applies a small MLP to every entry of a tensor, fast and in little memory.

Each input channel is divided by its RMS over the tensor. That factor is folded into the first
layer's weights. A large tensor is read twice: for the RMS values, then for the MLP. A narrow MLP
is then one fused loop, and a wide one works in blocks, so that no channel is ever stored whole.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import route
from metaopt._util.trees import Tree
from metaopt.learned.architecture import Layers
from metaopt.learned.entrywise_layers import (
    Channels,
    by_products,
    by_shape,
    by_sums,
    is_worth_fusing,
)
from metaopt.learned.tensors import sum_each

_CPU_PRODUCT_BLOCK = 1 << 10
_CPU_SUM_BLOCK = 1 << 15
_ACCELERATOR_BLOCK = 1 << 22
_ALWAYS_WHOLE = 1 << 12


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
    blocks, (weights, bias) = _Blocks(shape, _CPU_PRODUCT_BLOCK), layers[0]
    is_fused = is_worth_fusing(layers, shape)
    if blocks.is_whole and (route.on_cpu() or not is_fused):
        outputs, hidden = by_products(layers, channels(inputs), eps)
        return head(outputs, inputs), hidden
    scale = jax.lax.rsqrt(eps + mean_squares(inputs, channels))
    scaled = [(weights * scale[:, None], bias), *layers[1:]]
    if is_fused:
        outputs, hidden = by_sums(scaled, _apart(channels(inputs)))
        return head(outputs, inputs), hidden

    def write_block(carry: Any, block: Tree, start: Any, share: float) -> Any:
        outputs, hidden = by_products(scaled, channels(block))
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
        wanted = cpu_size if route.on_cpu() else _ACCELERATOR_BLOCK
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


def _mean_squares_together(channels: Channels) -> jax.Array:
    """In one loop for each shape: slower for each entry, but with far fewer operations."""
    groups = by_shape(channels)
    means = [
        sum_each([channels[i] ** 2 for i in group]) / channels[group[0]].size for group in groups
    ]
    return jnp.concatenate(means)[np.argsort(np.concatenate(groups))]


def _apart(channels: Channels) -> Channels:
    return [row for group in channels for row in group]
