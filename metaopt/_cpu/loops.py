"""Mapping over a batch, splitting one, and keeping a result from being fused into its readers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import route
from metaopt._util.trees import Tree

T = TypeVar("T")

_FILLS_CACHE = 1 << 14
_FEW_PARTS = 4
_MOST_FUSED_ROWS = 8


def map_instances(function: Callable[..., Any], *batched: Tree, at_once: int = 1) -> Any:
    """Applies `vmap`. A CPU takes at most `at_once` instances together, to stay in its cache."""
    count = len(jax.tree.leaves(batched)[0])
    size = max(n for n in range(1, at_once + 1) if count % n == 0)  # a remainder compiles again

    def shortcut() -> Any:
        return jax.lax.map(lambda x: function(*x), batched, batch_size=size if size > 1 else None)

    return route.choose(plain=lambda: jax.vmap(function)(*batched), shortcut=shortcut)


def unfused(function: Callable[[], T]) -> T:
    """Stores `function()` whole. On a CPU, XLA fuses across a barrier, but not across a branch."""

    def behind_a_branch() -> T:
        like, always = jax.eval_shape(function), jax.lax.optimization_barrier(True)
        return jax.lax.cond(always, function, lambda: jax.tree.map(jnp.zeros_like, like))

    return route.choose(plain=function, shortcut=behind_a_branch)


def stored(array: jax.Array) -> jax.Array:
    """Stores an array whose readers overwrite its inputs, which a CPU would otherwise copy."""
    return array if array.size < _FILLS_CACHE else unfused(lambda: array)


def once(array: jax.Array) -> jax.Array:
    """Keeps a GPU's kernels from each computing it again. A CPU is faster without the barrier."""
    return route.choose(plain=lambda: jax.lax.optimization_barrier(array), shortcut=lambda: array)


def map_tensors(function: Callable[..., Any], entries: int, *batched: Tree) -> Any:
    """Applies `vmap` over tensors of that many entries. Small ones share a CPU's cache anyway."""
    if entries < _FILLS_CACHE:
        return jax.vmap(function)(*batched)
    return map_instances(function, *batched)


def update_tensors(
    function: Callable[..., tuple[Tree, Tree]], entries: int, state: Tree, *batched: Tree
) -> tuple[Tree, Tree]:
    """Equals `map_tensors`, where `function(state, ...)` gives a new state and a result.

    A CPU overwrites the state in place. Its `lax.map` would fill new arrays, and copy them back.
    """

    def plain() -> tuple[Tree, Tree]:
        return jax.vmap(function)(state, *batched)

    def update_one(whole: Tree, given: Tree) -> tuple[Tree, Tree]:
        index, arguments = given
        new, result = function(jax.tree.map(lambda x: x[index], whole), *arguments)
        return jax.tree.map(lambda x, one: x.at[index].set(one), whole, new), result

    def in_place() -> tuple[Tree, Tree]:
        indices = np.arange(len(jax.tree.leaves(state)[0]), dtype=np.uint32)
        return jax.lax.scan(update_one, state, (indices, batched))

    return plain() if entries < _FILLS_CACHE else route.choose(plain, shortcut=in_place)


def stack(rows: Sequence[jax.Array]) -> jax.Array:
    """Equals `jnp.stack`. On a CPU, XLA compiles a kernel for each row, unless they are few."""

    def in_groups() -> jax.Array:
        starts = range(0, len(rows), _MOST_FUSED_ROWS)
        groups = [jnp.stack(rows[i : i + _MOST_FUSED_ROWS]) for i in starts]
        # Without the barriers, a product with the stack is rewritten as a sum over its rows.
        return jax.lax.optimization_barrier(jnp.concatenate(jax.lax.optimization_barrier(groups)))

    return route.choose(plain=lambda: jnp.stack(rows), shortcut=in_groups)


def split(array: jax.Array, lengths: Sequence[int]) -> list[jax.Array]:
    """Splits the first axis. On a CPU, XLA compiles a kernel for each constant index."""

    def plain() -> list[jax.Array]:
        return list(jax.lax.split(jax.lax.optimization_barrier(array), lengths))

    def by_computed_indices() -> list[jax.Array]:
        if len(lengths) <= _FEW_PARTS:
            return list(jax.lax.split(array, lengths))
        # Otherwise each part would get a copy of the code that makes it, and constant indices.
        stored, end = unfused(lambda: (array, np.uint32(len(array))))
        start, parts = jax.lax.rem(end + end, end), []
        for length in lengths:
            parts.append(jax.lax.dynamic_slice_in_dim(stored, start, length))
            start = jax.lax.rem(start + length, end)  # a plain sum would be fused into its readers
        return parts

    return route.choose(plain, shortcut=by_computed_indices)
