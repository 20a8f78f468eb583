"""The paths by which users name parameters, and the patterns that match them."""

import fnmatch
from collections.abc import Iterable

import jax
import numpy as np
import optax

from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree, path_name

_FLAX_BOXES = ("Variable", "VariableState", "AxisMetadata")
_ROOTS = "", "params/", "~/"  # Flax and haiku put the top of a model under these


def _is_flax_box(node: object) -> bool:
    return any(
        cls.__name__ in _FLAX_BOXES and cls.__module__.startswith("flax.")
        for cls in type(node).__mro__
    )


def of(tree: Tree) -> list[str]:
    """Returns each leaf's path, such as `mlp/linear_0/w`, without a Flax box's `value`."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_flax_box)
    return [path_name(path) for path, node in nodes for _ in jax.tree.leaves(node)]


def shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    """Returns each leaf's shape by its path, in the order of the leaves."""
    found: dict[str, tuple[int, ...]] = {}
    for path, leaf in zip(of(tree), jax.tree.leaves(tree), strict=True):
        while path in found:  # such as {"a/b": x, "a": {"b": y}}
            path += "/"
        found[path] = np.shape(leaf)
    return found


def with_hidden(tree: Tree) -> Tree:
    """Adds a leaf for each tensor that `optax.masked` or `optax.partition` hides."""
    return jax.tree.map(lambda _: 0, tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))


def matches(pattern: str, path: str) -> bool:
    """Tells whether the pattern, which may be a glob, is a run of whole names in the path."""
    globs = pattern, f"*/{pattern}", f"{pattern}/*", f"*/{pattern}/*"
    return any(fnmatch.fnmatchcase(path, glob) for glob in globs)


def named(patterns: Iterable[str], path: str) -> bool:
    """Tells whether one of a layout's patterns matches. Dots separate names as slashes do."""
    return any(matches(pattern.replace(".", "/"), path.replace(".", "/")) for pattern in patterns)


def outermost(pattern: str, paths: Iterable[str]) -> list[str]:
    """Lists the paths that a pattern names, but only those that it starts, if there are any.

    Frameworks number layers within each module, so `Dense_0` is also a name inside every block.
    """
    found = [path for path in paths if named([pattern], path)]
    starts = tuple(f"{root}{pattern}/".replace(".", "/") for root in _ROOTS)
    return [path for path in found if f"{path}/".replace(".", "/").startswith(starts)] or found


def no_match(pattern: str, paths: Iterable[str], kind: str = "parameter") -> MetaoptError:
    shown = ", ".join(list(paths)[:20])
    return MetaoptError(f"The pattern {pattern!r} matches no {kind}. Paths: {shown}.")
