"""A tree carried as a few vectors, which still knows its leaves."""

import dataclasses
import json
import math
from collections.abc import Callable

import jax
import numpy as np

from metaopt._util import trees
from metaopt._util.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Each leaf of a tree adds kernels to compile to every loop around it. This has few."""

    vectors: dict[str, jax.Array]
    """Each dtype has a vector of its leaves, end to end."""
    leaves: tuple[tuple[str, str], ...] = dataclasses.field(metadata={"static": True})
    """Each leaf's path, and its dtype and shape."""

    @staticmethod
    def of(tree: Tree) -> "Packed":
        return Packed(trees.pack(tree), tuple(describe(tree).items()))

    def unpack(self, like: Tree) -> Tree:
        return trees.unpack(self.vectors, like)


def describe(tree: Tree) -> dict[str, str]:
    """Gives each leaf's dtype and shape by path, as in `{"w": "float32[3, 4]"}`, packed or not."""
    found: dict[str, str] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Packed)):
        name = trees.path_name(path)
        if isinstance(leaf, Packed):
            found |= {f"{name}/{inside}": text for inside, text in leaf.leaves}
        else:
            found[name] = f"{jax.typeof(leaf).dtype}{list(jax.typeof(leaf).shape)}"
    return found


def marked_bytes(tree: Tree, is_marked: Callable[[str], object]) -> np.ndarray:
    """Marks, among the bytes of a tree's arrays end to end, those of leaves with such a path."""
    marks = [np.zeros(0, bool)]
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Packed)):
        if not isinstance(leaf, Packed):
            marks.append(np.full(trees.nbytes(leaf), bool(is_marked(trees.path_name(path)))))
            continue
        for dtype, vectors in sorted(leaf.vectors.items()):
            own = [(name, text) for name, text in leaf.leaves if text.startswith(f"{dtype}[")]
            flags = [bool(is_marked(name)) for name, _ in own]
            if not any(flags):
                marks.append(np.zeros(trees.nbytes(vectors), bool))
                continue
            sizes = [math.prod(json.loads(text.removeprefix(dtype))) for _, text in own]
            one = np.repeat(flags, np.multiply(sizes, vectors.dtype.itemsize))
            marks.append(np.tile(one, math.prod(vectors.shape[:-1])))
    return np.concatenate(marks)
