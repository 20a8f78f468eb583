"""A tree carried as a few vectors, which still knows its leaves."""

import dataclasses

import jax

from metaopt._util import trees
from metaopt._util.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Each leaf of a tree adds kernels to compile to every loop around it. This has few."""

    vectors: dict[str, jax.Array]
    """For each dtype, its leaves end to end."""
    leaves: tuple[tuple[str, str], ...] = dataclasses.field(metadata={"static": True})
    """Each leaf's path, and its dtype and shape."""

    @staticmethod
    def of(tree: Tree) -> "Packed":
        return Packed(trees.pack(tree), tuple(describe(tree).items()))

    def unpack(self, like: Tree) -> Tree:
        return trees.unpack(self.vectors, like)


def describe(tree: Tree) -> dict[str, str]:
    """Each leaf's dtype and shape by path, as in `{"w": "float32[3, 4]"}`, packed or not."""
    found: dict[str, str] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Packed)):
        name = trees.path_name(path)
        if isinstance(leaf, Packed):
            found |= {f"{name}/{inside}": text for inside, text in leaf.leaves}
        else:
            found[name] = f"{jax.typeof(leaf).dtype}{list(jax.typeof(leaf).shape)}"
    return found
