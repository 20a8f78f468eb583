"""Runs a rule in float32 on weights of any precision, and loses no step to rounding.

A step that is shorter than half the gap between two bfloat16 numbers would not change a bfloat16
weight. So each weight that is narrower than float32 has a float32 master copy in the state, which
carries its rounding error. The rule moves the master, and the weight is the master, rounded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._util import trees
from metaopt._util.trees import Tree


class MasterState(NamedTuple):
    """The state of an optimizer whose model has weights that are narrower than float32."""

    rule: optax.OptState
    """The state that the optimizer has for a float32 model."""
    master: Tree
    """The float32 copy of each narrow tensor. Every other tensor has None."""


def in_float32(rule: optax.GradientTransformationExtraArgs) -> optax.GradientTransformation:
    """Shows `rule` only leaves that are float32 or wider and not empty.

    If no weight is narrow, the state is the rule's own.
    """

    def init(params: Tree) -> optax.OptState:
        wide = _widen(params)
        master = jax.tree.map(lambda p, copy: copy if _is_narrow(p) else None, params, wide)
        return MasterState(rule.init(wide), master) if jax.tree.leaves(master) else rule.init(wide)

    def update(
        updates: Tree, state: optax.OptState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, optax.OptState]:
        if grad_fn := extra.get("grad_fn"):
            extra["grad_fn"] = lambda wide: _widen(grad_fn(_narrow(wide, params)))
        if not isinstance(state, MasterState):
            steps, state = rule.update(_widen(updates), state, _widen(params), **extra)
            return _narrow(steps, updates), state

        exact = None if params is None else _exact(params, state.master)
        steps, rule_state = rule.update(_widen(updates), state.rule, exact, **extra)
        # Without the weights, the gradients tell their dtypes.
        like, before = (updates, state.master) if params is None else (params, exact)
        master = jax.tree.map(
            lambda step, old, start: None if old is None else jnp.float32(start + step),
            *(steps, state.master, before),
        )
        steps = jax.tree.map(_step_of_weight, steps, before, master, like)
        return _narrow(steps, updates), MasterState(rule_state, master)

    return optax.GradientTransformationExtraArgs(init, update)


def on_master_weights(eval_params: Callable[..., Tree]) -> Callable[..., Tree]:
    """Shows a method `eval_params` the state and the weights that its rule sees."""

    @functools.wraps(eval_params)
    def wrapped(optimizer: Any, rule_state: optax.OptState, params: Tree) -> Tree:
        if not isinstance(rule_state, MasterState):
            return _narrow(eval_params(optimizer, rule_state, _widen(params)), params)
        exact = _exact(params, rule_state.master)
        return _narrow(eval_params(optimizer, rule_state.rule, exact), params)

    return wrapped


def without_master(tree: Tree) -> Tree:
    """Drops the master weights from every state in the tree. Older stored states have this form."""
    return jax.tree.map(lambda x: x.rule if _has_master(x) else x, tree, is_leaf=_has_master)


def _has_master(node: Any) -> bool:
    return isinstance(node, MasterState)


def _is_narrow(leaf: Any) -> bool:
    dtype = jax.typeof(leaf).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 and jnp.size(leaf) > 0


def _rounded(master: jax.Array, like: Any) -> jax.Array:
    """Rounds to the dtype of `like`, and returns float32. XLA may drop a plain pair of casts."""
    dtype = jax.typeof(like).dtype
    digits = min(jnp.finfo(dtype).nmant, jnp.finfo(jnp.float32).nmant)
    return jnp.float32(jax.lax.reduce_precision(master, 8, digits).astype(dtype))


def _exact(params: Tree, masters: Tree) -> Tree:
    """Returns the master weights, except at entries that someone else has changed since."""

    def choose(weight: Any, wide: jax.Array, master: jax.Array | None) -> jax.Array:
        return wide if master is None else jnp.where(_rounded(master, weight) == wide, master, wide)

    return jax.tree.map(choose, params, _widen(params), masters)


def _step_of_weight(step: jax.Array, before: Any, after: jax.Array | None, like: Any) -> jax.Array:
    """Returns the step from the rounded old master to the rounded new one."""
    if after is None:
        return step
    # In this order no change is minus zero, whose addition keeps every bit of a frozen weight.
    change = -(_rounded(before, like) - _rounded(after, like))
    return jnp.where(jnp.isinf(before), step, change)


def _widen(tree: Tree) -> Tree:
    """Casts each leaf to at least float32, and puts zeros in the place of an empty leaf."""

    def widen_leaf(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        dtype = jnp.float32 if leaf.dtype.itemsize < 4 else leaf.dtype
        if leaf.size == 0:
            return jnp.zeros([max(length, 1) for length in leaf.shape], dtype)
        return leaf.astype(dtype)

    return jax.tree.map(widen_leaf, tree)


def _narrow(tree: Tree, template: Tree) -> Tree:
    """Inverts `_widen(template)`."""
    tree = jax.tree.map(lambda leaf, like: leaf if jnp.size(like) else like, tree, template)
    return trees.cast_like(tree, template)
