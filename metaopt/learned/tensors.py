"""Runs a per-tensor rule over a tree, compiling it once for each shape and not for each tensor."""

import collections
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import devices, trees
from metaopt.trees import Tree

# Stacking copies a tensor. For a few large ones, that costs more than compiling each.
_LARGE, _FEW = 1 << 18, 4
# From this size on, a CPU takes a stack's members one at a time, to keep each in its cache.
_FILLS_CACHE = 1 << 15


def is_vector(shape: tuple[int, ...]) -> bool:
    return math.prod(shape[:-1]) == 1


class Stacks:
    """The leaves of a tree, grouped by shape. A group's arrays share a leading axis.

    With `pool_vectors`, all scalars and vectors form one group, padded with zeros to one length.
    """

    def __init__(self, tree: Tree, pool_vectors: bool = False) -> None:
        with_paths, self._structure = jax.tree.flatten_with_path(tree)
        self.count = len(with_paths)
        self._paths = [trees.path_name(path) for path, _ in with_paths]
        self._shapes = [leaf.shape for _, leaf in with_paths]
        longest = max((math.prod(shape) for shape in self._shapes if is_vector(shape)), default=0)
        by_shape = collections.defaultdict(list)
        for index, shape in enumerate(self._shapes):
            by_shape[(longest,) if pool_vectors and is_vector(shape) else shape].append(index)
        self._groups: list[list[int]] = []
        self._group_shapes: list[tuple[int, ...]] = []
        for shape, members in by_shape.items():
            stay_apart = math.prod(shape) >= _LARGE and len(members) <= _FEW
            groups = [[index] for index in members] if stay_apart else [members]
            self._groups += groups
            self._group_shapes += [shape] * len(groups)

    def stack(self, tree: Tree) -> list[jax.Array]:
        def fit(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return leaf if leaf.shape == shape else jnp.pad(leaf.ravel(), (0, shape[0] - leaf.size))

        leaves = jax.tree.leaves(tree)
        return [
            jnp.stack([fit(leaves[i], shape) for i in group])
            for shape, group in zip(self._group_shapes, self._groups, strict=True)
        ]

    def unstack(self, groups: Sequence[jax.Array]) -> Tree:
        def cut(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return leaf if leaf.shape == shape else leaf[: math.prod(shape)].reshape(shape)

        leaves = {
            index: cut(leaf, self._shapes[index])
            for members, group in zip(self._groups, groups, strict=True)
            for index, leaf in zip(members, jnp.unstack(group), strict=True)
        }
        return jax.tree.unflatten(self._structure, [leaves[index] for index in range(self.count)])

    def describe(self, fact: Callable[[str, tuple[int, ...]], Any]) -> list[np.ndarray]:
        """`fact(path, shape)` of each tensor, in groups."""
        return [
            np.array([fact(self._paths[i], self._shapes[i]) for i in group], np.float32)
            for group in self._groups
        ]

    def split_rows(self, rows: jax.Array) -> list[jax.Array]:
        """The inverse of concatenating groups that hold one row for each tensor."""
        return jnp.split(rows, np.cumsum([len(group) for group in self._groups])[:-1])

    def map(self, function: Callable[..., Any], *arguments: Sequence[Tree]) -> Any:
        """Calls `function` for each tensor. Each argument, and each result, is a list of groups."""
        results = [
            _map_group(function, len(members), math.prod(shape), given)
            for members, shape, *given in zip(
                self._groups, self._group_shapes, *arguments, strict=True
            )
        ]
        if results and type(results[0]) is tuple:
            return tuple(list(column) for column in zip(*results, strict=True))
        return results


def _map_group(function: Callable[..., Any], count: int, size: int, arguments: list[Tree]) -> Any:
    if count == 1 and size >= _LARGE:  # XLA would compute a state twice: squeezed, and not
        return jax.vmap(function)(*arguments)
    if count == 1:
        result = function(*jax.tree.map(lambda x: jax.lax.squeeze(x, (0,)), arguments))
        return jax.tree.map(lambda x: jax.lax.expand_dims(x, (0,)), result)
    if size >= _FILLS_CACHE:
        return devices.map_instances(function, *arguments)
    return jax.vmap(function)(*arguments)


@jax.custom_jvp
def sum_each(arrays: Sequence[jax.Array]) -> jax.Array:
    """The sums of arrays of one shape, in one pass: XLA would give each sum a loop of its own."""
    shape = arrays[0].shape
    # Sums down the columns vectorise; a sum along one long row does not.
    lanes = shape[-1] if len(shape) > 1 and shape[-1] > 1 else math.gcd(math.prod(shape), 64)
    folded = [array.reshape(-1, lanes) for array in arrays]
    zeros = [jnp.zeros((), array.dtype) for array in arrays]
    sums = jax.lax.reduce(folded, zeros, lambda a, b: list(map(operator.add, a, b)), (0,))
    return jnp.stack(sums).sum(1)


@sum_each.defjvp
def _sum_each_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return sum_each(*primals), jnp.stack([tangent.sum() for tangent in tangents[0]])
