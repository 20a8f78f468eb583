"""Treats tensors by the role that the layout gives them."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import optax

from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.layout import Layout, View, is_declared, read

T = TypeVar("T")

EMBEDDING_ROLES = frozenset({"embedding", "head"})
OUTER_ROLES = EMBEDDING_ROLES | {"vector"}

Mask = Tree | Callable[[Tree], Tree]
"""As optax takes it: a tree of booleans, or a function from the parameters to one."""


def _for_each(layout: Layout | None, fact: Callable[[View], T]) -> Callable[[Tree], Tree]:
    return lambda tree: jax.tree.unflatten(jax.tree.structure(tree), map(fact, read(layout, tree)))


def decayed(layout: Layout | None, mask: Mask = None) -> Mask:
    """Which tensors weight decay shrinks. With a layout, unless `mask` chooses, all but vectors."""
    if not is_declared(layout) or not (mask is None or mask is True):
        return mask
    return _for_each(layout, lambda view: view.role != "vector")


def scale_outer(layout: Layout | None, factor: Scalar | None) -> list[optax.GradientTransformation]:
    """The links of a chain that scale embeddings, heads and vectors. None adds no state."""
    if factor is None:
        return []
    is_outer = _for_each(layout, lambda view: view.role in OUTER_ROLES)

    def scale(steps: Tree, params: Tree) -> Tree:
        return jax.tree.map(lambda yes, x: factor * x if yes else x, is_outer(steps), steps)

    return [optax.stateless(scale)]


def partition(
    layout: Layout | None,
    rules: Mapping[str, optax.GradientTransformation],
    vector: str,
    matrix: str,
) -> optax.GradientTransformation:
    """The rules named `vector` and `matrix`, and for embeddings and heads `embedding` if any."""

    def labels(tree: Tree) -> Tree:
        kinds = _for_each(layout, lambda view: vector if view.role == "vector" else matrix)(tree)
        if "embedding" not in rules:
            return kinds
        is_outer = _for_each(layout, lambda view: view.role in EMBEDDING_ROLES)
        return jax.tree.map(lambda yes, kind: "embedding" if yes else kind, is_outer(tree), kinds)

    return optax.partition(rules, labels)
