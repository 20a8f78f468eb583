"""Runs a per-tensor rule over a tree, compiling it once for each shape and not for each tensor."""

import collections
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops, route
from metaopt._util import trees
from metaopt._util.trees import Tree

# Stacking copies a tensor. For a few large ones, that costs more than compiling each.
_LARGE, _FEW = 1 << 18, 4
# From this size on, a CPU takes a stack's members one at a time, to keep each in its cache.
_FILLS_CACHE = 1 << 15


def is_vector(shape: tuple[int, ...]) -> bool:
    return math.prod(shape[:-1]) == 1


class _Group(NamedTuple):
    shape: tuple[int, ...]
    members: list[int]

    @property
    def is_stacked(self) -> bool:
        return len(self.members) > 1


class Stacks:
    """The leaves of a tree, grouped by shape. A group of several has a leading axis.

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
        self._groups: list[_Group] = []
        for shape, members in by_shape.items():
            stay_apart = math.prod(shape) >= _LARGE and len(members) <= _FEW
            parts = [[index] for index in members] if stay_apart else [members]
            self._groups += [_Group(shape, part) for part in parts]

    def stack(self, tree: Tree) -> list[jax.Array]:
        def fit(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return leaf if leaf.shape == shape else jnp.pad(leaf.ravel(), (0, shape[0] - leaf.size))

        leaves = jax.tree.leaves(tree)
        fitted = ([fit(leaves[i], group.shape) for i in group.members] for group in self._groups)
        return [jnp.stack(members) if len(members) > 1 else members[0] for members in fitted]

    def unstack(self, groups: Sequence[jax.Array]) -> Tree:
        def cut(leaf: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return leaf if leaf.shape == shape else leaf[: math.prod(shape)].reshape(shape)

        leaves = {}
        for group, array in zip(self._groups, groups, strict=True):
            members = _unstack(array) if group.is_stacked else [array]
            for index, leaf in zip(group.members, members, strict=True):
                leaves[index] = cut(leaf, self._shapes[index])
        return jax.tree.unflatten(self._structure, [leaves[index] for index in range(self.count)])

    def describe(self, fact: Callable[[str, tuple[int, ...]], Any]) -> np.ndarray:
        """`fact(path, shape)` as one row for each tensor."""
        order = [index for group in self._groups for index in group.members]
        return np.array([fact(self._paths[i], self._shapes[i]) for i in order], np.float32)

    def join_rows(self, groups: Sequence[jax.Array]) -> jax.Array:
        """One row for each tensor, from results of `map` that have one shape."""
        pairs = zip(self._groups, groups, strict=True)
        return jnp.concatenate([rows if group.is_stacked else rows[None] for group, rows in pairs])

    def split_rows(self, rows: jax.Array | np.ndarray) -> list[jax.Array]:
        """The inverse of `join_rows`."""
        parts = jnp.split(rows, np.cumsum([len(group.members) for group in self._groups])[:-1])
        return [part if len(part) > 1 else part[0] for part in parts]

    def map(self, function: Callable[..., Any], *arguments: Sequence[Tree]) -> Any:
        """Calls `function` for each tensor. Each argument, and each result, is a list of groups."""

        def over(group: _Group, *given: Tree) -> Any:
            if not group.is_stacked:
                return function(*given)
            if math.prod(group.shape) >= _FILLS_CACHE:
                return loops.map_instances(function, *given)
            return jax.vmap(function)(*given)

        results = [over(*row) for row in zip(self._groups, *arguments, strict=True)]
        if results and type(results[0]) is tuple:
            return tuple(list(column) for column in zip(*results, strict=True))
        return results


def _unstack(stack: jax.Array) -> Sequence[jax.Array]:
    """On a CPU, XLA compiles a kernel for each constant index, but one for all computed ones."""
    if len(stack) <= _FEW or not route.on_cpu():
        return jnp.unstack(stack)
    stored = loops.unfused(lambda: stack)  # or each member would get a copy of the rule's code
    index, count = jax.lax.optimization_barrier((np.uint32(0), np.uint32(len(stack))))
    members = []
    for _ in range(len(stack)):
        members.append(jax.lax.dynamic_index_in_dim(stored, index, keepdims=False))
        index = jax.lax.rem(index + 1, count)  # a plain sum would be fused into its readers
    return members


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
