"""Lets a rule that reshapes and multiplies its tensors run on explicitly sharded arrays."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from metaopt._util.trees import Tree


def call_with_automatic_axes(function: Callable[..., Tree], like: Tree, *arguments: Any) -> Tree:
    """`function(*arguments)`. On a mesh with explicit axes, the compiler lays out the inside.

    A result whose last axes have the shape of a leaf of `like` is sharded as that leaf is.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(like)]
    mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)

    def layout(result: jax.ShapeDtypeStruct) -> PartitionSpec:
        for leaf in sorted(types, key=lambda leaf: -leaf.ndim):
            if 0 < leaf.ndim <= result.ndim and result.shape[-leaf.ndim :] == leaf.shape:
                return PartitionSpec(*[None] * (result.ndim - leaf.ndim), *leaf.sharding.spec)
        return PartitionSpec()

    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    layouts = jax.tree.map(layout, jax.eval_shape(function, *plain))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(jax.sharding.auto_axes(function, out_sharding=layouts))(*arguments)


def shard_like(tree: Tree, like: Tree) -> Tree:
    def place(leaf: jax.Array, model: jax.Array) -> jax.Array:
        sharding = jax.typeof(model).sharding
        return jax.sharding.reshard(leaf, sharding) if sharding.mesh.explicit_axes else leaf

    return jax.tree.map(place, tree, like)
