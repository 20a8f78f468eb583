"""Works through a large tensor in slices, so that what is made of its entries stays small."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from metaopt._util.trees import Tree

T = TypeVar("T")

_ALWAYS_WHOLE = 1 << 12


class Blocks:
    """Cuts a tensor along its outermost axis that can give blocks of about `entries` entries."""

    def __init__(self, shape: tuple[int, ...], entries: int) -> None:
        shape = shape or (1,)
        count = math.prod(shape) / entries
        self.axis = next(i for i, length in enumerate(shape) if length >= min(count, max(shape)))
        self._from_end, self._length = self.axis - len(shape), shape[self.axis]
        self.is_whole = count <= 2 or math.prod(shape) <= _ALWAYS_WHOLE
        self._step = max(int(self._length / count), 1)

    def fold(self, function: Callable[[T, Tree, Any, float], T], carry: T, arrays: Tree) -> T:
        """Runs `carry = function(carry, block, its start, its share of the tensor)` on each block.

        The arrays end in axes that broadcast to the tensor.
        """

        def visit(carry: T, start: Any, length: int) -> T:
            def cut(array: jax.Array) -> jax.Array:
                axis = array.ndim + self._from_end
                if axis < 0 or array.shape[axis] == 1:
                    return array
                return jax.lax.dynamic_slice_in_dim(array, start, length, axis)

            return function(carry, jax.tree.map(cut, arrays), start, length / self._length)

        if self.is_whole:
            return function(carry, arrays, 0, 1.0)
        whole, rest = divmod(self._length, self._step)
        carry = jax.lax.fori_loop(
            0, whole, lambda i, c: visit(c, i * self._step, self._step), carry
        )
        return visit(carry, whole * self._step, rest) if rest else carry
