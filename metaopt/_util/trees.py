"""Small pytree helpers."""

import collections
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Tree) -> dict[str, Any]:
    """Returns the leaves, keyed by paths such as `mlp/linear_0/w`."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_paths(template: Tree, leaves: dict[str, Any]) -> Tree:
    """Inverts `by_path`."""
    return jax.tree.map_with_path(lambda path, _: leaves[path_name(path)], template)


def cast_like(tree: Tree, template: Tree) -> Tree:
    """Gives each leaf its template's dtype, and no weak type."""

    def cast(leaf: Any, like: Any) -> Any:
        dtype = jax.typeof(like).dtype
        return leaf if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.asarray(leaf, dtype)

    return jax.tree.map(cast, tree, template)


def unshared(tree: Tree, other: Tree) -> Tree:
    """Copies each leaf that occurs twice, or in `other` too: jit cannot donate a buffer twice."""
    seen = set(map(id, jax.tree.leaves(other)))

    def own(leaf: Any) -> Any:
        is_shared = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if is_shared else leaf

    return jax.tree.map(own, tree)


def zeros(shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def select(condition: Any, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def size(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def nbytes(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def digest(tree: Tree) -> str:
    """Returns a short hash of the paths, shapes, dtypes and values."""
    state = hashlib.sha256()
    for path, leaf in sorted(by_path(tree).items()):
        leaf = np.asarray(leaf)
        state.update(f"{path}{leaf.shape}{leaf.dtype}".encode())
        state.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return state.hexdigest()[:16]


def pack(tree: Tree) -> dict[str, jax.Array]:
    """Joins all leaves of each dtype into one vector."""
    by_dtype = collections.defaultdict(list)
    for leaf in jax.tree.leaves(unwrap_keys(jax.tree.map(jnp.asarray, tree))):
        by_dtype[leaf.dtype.name].append(leaf.ravel())
    return {name: jnp.concatenate(leaves) for name, leaves in by_dtype.items()}


def unpack(vectors: dict[str, jax.Array], template: Tree) -> Tree:
    """Inverts `pack`."""
    used = dict.fromkeys(vectors, 0)

    def take(like: Any) -> jax.Array:
        name = like.dtype.name
        start, used[name] = used[name], used[name] + like.size
        return jax.lax.slice(vectors[name], (start,), (used[name],)).reshape(like.shape)

    return wrap_keys(jax.tree.map(take, jax.eval_shape(unwrap_keys, template)), template)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_keys(tree: Tree) -> Tree:
    """Turns random keys into plain integers, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def wrap_keys(tree: Tree, template: Tree) -> Tree:
    def wrap(leaf: Any, like: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf

    return jax.tree.map(wrap, tree, template)
