"""Runs a per-tensor rule over a tree, compiling it once for each shape and not for each tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import trees
from metaopt.trees import Tree


class Stacks:
    """The leaves of a tree, grouped by shape. A group's arrays share a leading axis."""

    def __init__(self, tree: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self.count = len(leaves)
        self._paths = [trees.path_name(path) for path, _ in jax.tree.leaves_with_path(tree)]
        self._members: dict[tuple[int, ...], list[int]] = {}
        for index, leaf in enumerate(leaves):
            self._members.setdefault(leaf.shape, []).append(index)

    def stack(self, tree: Tree) -> list[jax.Array]:
        leaves = self._structure.flatten_up_to(tree)
        return [jnp.stack([leaves[i] for i in members]) for members in self._members.values()]

    def unstack(self, groups: Sequence[jax.Array]) -> Tree:
        leaves = {
            index: leaf
            for members, group in zip(self._members.values(), groups, strict=True)
            for index, leaf in zip(members, jnp.unstack(group), strict=True)
        }
        return self._structure.unflatten(leaves[index] for index in range(self.count))

    def flags(self, test: Callable[[str], bool]) -> list[np.ndarray]:
        """`test` of each tensor's path, in groups."""
        return [np.array([test(self._paths[i]) for i in group]) for group in self._members.values()]

    def split_rows(self, rows: jax.Array) -> list[jax.Array]:
        """The inverse of concatenating groups that hold one row for each tensor."""
        return jnp.split(rows, np.cumsum([len(group) for group in self._members.values()])[:-1])

    def map(self, function: Callable[..., Any], *arguments: Sequence[Tree]) -> Any:
        """Calls `function` for each tensor. Each argument, and each result, is a list of groups."""
        results = [
            _map_group(function, len(members), group_arguments)
            for members, *group_arguments in zip(self._members.values(), *arguments, strict=True)
        ]
        if results and type(results[0]) is tuple:
            return tuple(list(column) for column in zip(*results, strict=True))
        return results


def _map_group(function: Callable[..., Any], count: int, arguments: list[Tree]) -> Any:
    if count == 1:
        result = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], result)
    return jax.vmap(function)(*arguments)
