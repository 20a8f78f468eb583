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
"""A mask as optax takes it: a tree of booleans, or a function from the parameters to one."""


def _for_each(layout: Layout | None, fact: Callable[[View], T]) -> Callable[[Tree], Tree]:
    return lambda tree: jax.tree.unflatten(jax.tree.structure(tree), map(fact, read(layout, tree)))


def decayed(layout: Layout | None, mask: Mask = None) -> Mask:
    """Returns the mask of weight decay. By default it spares vectors, if a layout was given."""
    if not is_declared(layout) or not (mask is None or mask is True):
        return mask
    return _for_each(layout, lambda view: view.role != "vector")


def scale_outer(layout: Layout | None, factor: Scalar | None) -> list[optax.GradientTransformation]:
    """Returns the links of a chain that scale embeddings, heads and vectors: none for None."""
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
    """Gives vectors and matrices the rules named. Embeddings and heads take `embedding`, if any."""

    def labels(tree: Tree) -> Tree:
        kinds = _for_each(layout, lambda view: vector if view.role == "vector" else matrix)(tree)
        if "embedding" not in rules:
            return kinds
        is_outer = _for_each(layout, lambda view: view.role in EMBEDDING_ROLES)
        return jax.tree.map(lambda yes, kind: "embedding" if yes else kind, is_outer(tree), kinds)

    return optax.partition(rules, labels)
