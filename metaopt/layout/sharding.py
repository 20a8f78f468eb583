"""Splits any rule's state over the devices that hold the parameters, and keeps it split.

On a mesh with explicit axes, the compiler lays out the inside of the rule, which may therefore
reshape and multiply its tensors as it likes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from metaopt._util.trees import Tree
from metaopt.layout.sharding_groups import split_like

# Splitting fewer entries than this saves nothing, and costs a collective at every step.
_WORTH_SPLITTING = 4096

MeshAxes = tuple[str, ...]


class _Split(NamedTuple):
    """How one parameter is split."""

    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    axes: Sequence[MeshAxes]
    """The mesh axes that split each of its axes."""


def init(function: Callable[[Tree], optax.OptState], params: Tree) -> optax.OptState:
    """Computes the state `function(params)` in parts, so that no device holds all of it."""
    leaves = jax.tree.leaves(params)
    mesh = _mesh(params)
    if mesh is None:
        return function(params)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    if is_traced and not mesh.explicit_axes:
        state = function(params)
        hinted = [
            _hinted(leaf, leaves if owner is None else [leaves[owner]])
            for leaf, owner in zip(jax.tree.leaves(state), _owners(state, params), strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(state), hinted)

    shardings = [(jax.typeof(leaf) if is_traced else leaf).sharding for leaf in leaves]
    splits = [_split(leaf.shape, s) for leaf, s in zip(leaves, shardings, strict=True)]
    plain = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    state = jax.eval_shape(function, plain)
    specs = [
        _spec(_spread(leaf.shape, splits, mesh) if owner is None else splits[owner].axes)
        for leaf, owner in zip(jax.tree.leaves(state), _owners(state, params), strict=True)
    ]
    specs = jax.tree.unflatten(jax.tree.structure(state), specs)
    if mesh.explicit_axes:
        function = _with_automatic_axes(function, mesh, specs)
    if is_traced:
        return function(params)
    devices = next(s.mesh for s in shardings if isinstance(s, NamedSharding))
    places = jax.tree.map(lambda spec: NamedSharding(devices, spec), specs)
    return jax.jit(function, out_shardings=places, keep_unused=True)(params)


def _hinted(leaf: jax.Array, params: Sequence[jax.Array]) -> jax.Array:
    """Asks for the leaf to be split as the first parameter whose shape ends its own, either way.

    Only the compiler knows how the parameters are split. It spreads that through a select, before
    simplifying it away; `_tie` does not place constants reliably.
    """
    for param in sorted(params, key=lambda param: -param.ndim):
        if param.ndim and jnp.issubdtype(leaf.dtype, jnp.number):
            if leaf.shape[-param.ndim :] == param.shape:
                return jnp.where(True, leaf, param.astype(leaf.dtype))
            if leaf.shape[-param.ndim :] == param.shape[::-1]:
                return jnp.where(True, leaf, param.T.astype(leaf.dtype))
    return leaf


def update(
    function: Callable[..., tuple[Tree, optax.OptState]],
    grads: Tree,
    state: optax.OptState,
    params: Tree,
    **extra: Any,
) -> tuple[Tree, optax.OptState]:
    """Runs an optax update. Steps are split as the parameters are, and the state as it was."""
    like = grads if params is None else params
    mesh = _mesh((like, grads))
    if mesh is None:
        return function(grads, state, params, **extra)
    if mesh.explicit_axes:
        return _update_on_explicit_axes(function, mesh, grads, state, params, extra)
    steps, new_state = function(grads, state, params, **extra)
    # The compiler needs no help with a leaf that mirrors a parameter, as in optax.
    pairs = zip(jax.tree.leaves(state), _owners(state, like), strict=True)
    likes = [old if owner is None else None for old, owner in pairs]
    return _tie(steps, jax.tree.leaves(like)), _tie(new_state, likes)


def _update_on_explicit_axes(
    function: Callable[..., tuple[Tree, optax.OptState]],
    mesh: AbstractMesh,
    grads: Tree,
    state: optax.OptState,
    params: Tree,
    extra: dict[str, Any],
) -> tuple[Tree, optax.OptState]:
    like = grads if params is None else params
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, (like, state))
    # An array on the mesh, such as the loss, must enter as an argument.
    arrays = {name: value for name, value in extra.items() if isinstance(value, jax.Array)}
    if grad_fn := extra.get("grad_fn"):  # The user's model expects explicit axes.
        explicit = jax.sharding.explicit_axes(
            grad_fn, axes=mesh.explicit_axes, in_sharding=specs[:1]
        )
        extra = extra | {"grad_fn": explicit}

    def step(arguments: tuple[Tree, ...], arrays: Tree) -> tuple[Tree, optax.OptState]:
        return function(*arguments, **extra | arrays)

    return jax.jit(_with_automatic_axes(step, mesh, specs))((grads, state, params), arrays)


def _mesh(tree: Tree) -> AbstractMesh | None:
    """Returns the mesh that the leaves are on. Inside `shard_map` nothing is left to split."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((m for m in meshes if m.explicit_axes or (m.auto_axes and m.size > 1)), None)


def _with_automatic_axes(
    function: Callable[..., Tree], mesh: AbstractMesh, specs: Tree
) -> Callable[..., Tree]:
    def explicit_part(spec: PartitionSpec) -> PartitionSpec:
        return _spec([[n for n in _names(axes) if n in mesh.explicit_axes] for axes in spec])

    def wrapped(*arguments: Tree) -> Tree:
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.tree.map(explicit_part, specs)
            return jax.sharding.auto_axes(function, out_sharding=results)(*arguments)

    return wrapped


def _tie(tree: Tree, likes: Sequence[jax.Array | None]) -> Tree:
    """Makes the compiler split each leaf as its like is split."""

    def tie(leaf: jax.Array, like: jax.Array | None) -> jax.Array:
        if like is None or _mesh(like) is None or not like.ndim:
            return leaf
        if not isinstance(leaf, jax.core.Tracer) and not isinstance(like, jax.core.Tracer):
            return jax.device_put(leaf, like.sharding)
        return split_like(leaf, like)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(tie, leaves, likes))


def _owners(state: optax.OptState, params: Tree) -> list[int | None]:
    """Finds the parameter that each leaf mirrors: it has that shape, and its path ends so."""
    places = {
        (path, leaf.shape): place
        for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(params))
    }

    def owner(path: tuple[Any, ...], leaf: jax.Array) -> int | None:
        endings = ((path[start:], jax.typeof(leaf).shape) for start in range(len(path) + 1))
        return next((places[ending] for ending in endings if ending in places), None)

    return [owner(path, leaf) for path, leaf in jax.tree.leaves_with_path(state)]


def _names(axes: str | MeshAxes | None) -> MeshAxes:
    return (axes,) if isinstance(axes, str) else axes or ()


def _spec(axes: Sequence[Sequence[str]]) -> PartitionSpec:
    return PartitionSpec(*[tuple(names) or None for names in axes])


def _split(shape: tuple[int, ...], sharding: jax.sharding.Sharding) -> _Split:
    spec = sharding.spec if isinstance(sharding, NamedSharding) else ()
    return _Split(shape, [*map(_names, spec), *[()] * (len(shape) - len(spec))])


def _spread(shape: tuple[int, ...], params: Sequence[_Split], mesh: AbstractMesh) -> list[MeshAxes]:
    """Splits a leaf that mirrors no one parameter, such as a stack of several or a covariance."""
    split = [param for param in params if any(param.axes)]
    for param in sorted(split, key=lambda param: -len(param.shape)):
        if len(param.shape) > 1 and shape[-len(param.shape) :] == param.shape:
            return [*[()] * (len(shape) - len(param.shape)), *param.axes]

    axes: list[MeshAxes] = [()] * len(shape)
    # In a model whose own tensors are tiny, so is the threshold.
    if math.prod(shape) < min([_WORTH_SPLITTING, *(math.prod(p.shape) // 8 for p in split)]):
        return axes
    left = list(shape)
    for name in dict.fromkeys(name for param in split for names in param.axes for name in names):
        fitting = [axis for axis, length in enumerate(left) if length % mesh.shape[name] == 0]
        if fitting:
            longest = max(fitting, key=left.__getitem__)
            axes[longest] += (name,)
            left[longest] //= mesh.shape[name]
    return axes
