"""Turns an optimizer's `rule` into the transformation that `as_optax` returns.

The shell checks the arguments, tells the rule its layout and facts, runs it in float32, keeps the
dtypes of its state fixed, and shards that state as the parameters are sharded.
"""

import contextvars
import copy
import dataclasses
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from metaopt._rules import precision
from metaopt._rules.facts import Facts
from metaopt._util import names, trees
from metaopt._util.errors import MetaoptError, check_positive
from metaopt._util.trees import Tree
from metaopt.layout import Layout, is_declared, paths, sharding
from metaopt.layout.declaration import BoundLayout, bind

if TYPE_CHECKING:
    from metaopt.base import Optimizer, Scalar

# The optimizer whose `rule` is being built. A user's wrapper may call `inner.as_optax(num_steps)`
# there with no further argument, and the inner optimizer still gets its layout and facts.
_WRAPPER: "contextvars.ContextVar[Optimizer | None]" = contextvars.ContextVar("rule", default=None)


def transformation(
    optimizer: "Optimizer", num_steps: "Scalar | None", layout: Layout | None, facts: Facts | None
) -> optax.GradientTransformationExtraArgs:
    """Implements `Optimizer.as_optax`."""
    check_layout(layout)
    if num_steps is not None:
        check_positive("num_steps", num_steps)
    elif optimizer.needs_num_steps:
        raise MetaoptError(f"{optimizer.name} needs the length of the run: pass num_steps=...")

    wrapper = _WRAPPER.get()
    outer = layout if wrapper is None else wrapper.layout
    facts = wrapper.facts if facts is None and wrapper is not None else facts
    declared = next(filter(is_declared, (layout, outer, optimizer.layout)), None)
    # A wrapper may hand on only a part of the model, so the outermost optimizer records all of it.
    model = outer.model if isinstance(outer, BoundLayout) else None

    def rule_for(tree: Tree, facts: Facts | None) -> optax.GradientTransformationExtraArgs:
        bound = bind(declared, paths.shapes(tree) if model is None else model)
        told = replaced(optimizer, layout=bound, facts=facts)
        token = _WRAPPER.set(told)
        try:
            return optax.with_extra_args_support(told.rule(num_steps))
        finally:
            _WRAPPER.reset(token)

    def first_state(params: Tree) -> optax.OptState:
        default = optimizer._default_facts
        stated = default(num_steps) if facts is None and default is not None else facts
        state = trees.unshared(rule_for(params, stated).init(params), params)
        return trees.cast_like(state, state)

    def init(params: Tree) -> optax.OptState:
        if not optimizer.accepts_complex and any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
            raise MetaoptError(
                f"{optimizer.name} does not support complex parameters. Use SGD, SGDM, Adam or "
                "AdamW, or store real and imaginary parts as separate arrays."
            )
        if model is not None:
            return first_state(params)
        if declared is not None:
            declared.check(params)
        return sharding.init(first_state, params)

    def step(grads: Tree, state: optax.OptState, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        steps, new_state = rule_for(grads, None).update(grads, state, params, **extra)
        # The state keeps its old structure, in which `nnx.Optimizer` may have made a list a dict.
        old, structure = jax.tree.flatten(state)
        new = trees.cast_like(jax.tree.leaves(new_state), old)
        return steps, jax.tree.unflatten(structure, new)

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        _check_extra_arguments(optimizer, extra)
        if model is not None:
            return step(grads, state, params, **extra)
        return sharding.update(step, grads, state, params, **extra)

    return precision.in_float32(optax.GradientTransformationExtraArgs(init, update))


def replaced(optimizer: "Optimizer", **attributes: Any) -> "Optimizer":
    """Returns a copy with other attributes, even if the optimizer is a frozen dataclass."""
    twin = copy.copy(optimizer)
    vars(twin).update(attributes)
    return twin


def check_layout(layout: object) -> None:
    if layout is not None and not isinstance(layout, Layout):
        raise MetaoptError(f"layout must be a metaopt.Layout; got {layout!r}.")


def _check_extra_arguments(optimizer: "Optimizer", extra: Mapping[str, Any]) -> None:
    if optimizer.needs_loss and extra.get("value") is None:
        raise MetaoptError(
            f"{optimizer.name} needs the loss: pass loss=... to update, or value=... to the optax "
            "transformation. Flax's TrainState.apply_gradients cannot forward it, so call "
            "state.tx.update(grads, state.opt_state, state.params, value=loss) yourself."
        )
    if optimizer.gradients_per_step > 1 and extra.get("grad_fn") is None:
        raise MetaoptError(
            f"{optimizer.name} takes a second gradient: pass grad_fn=..., a function from "
            "parameters to their gradient on the same batch."
        )


@dataclasses.dataclass(frozen=True)
class LayoutKey:
    """The key of the dict of one entry in which an `OptState` remembers its layout.

    A key is static under `jit`, and Flax and orbax can store a dict, unlike a node of our own.
    """

    layout: Layout

    def __str__(self) -> str:
        """Checkpoints hold this digest, so restoring one with another layout fails."""
        given = {k: v for k, v in names.settings(self.layout).items() if v not in (None, ())}
        return f"layout_{hashlib.sha256(repr(given).encode()).hexdigest()[:12]}"


def attach(layout: Layout | None, rule_state: optax.OptState) -> optax.OptState:
    """Returns the `rule_state` of an `OptState` that remembers the layout."""
    return rule_state if layout is None else {LayoutKey(layout): rule_state}


def detach(carried: Any) -> tuple[Layout | None, optax.OptState]:
    """Inverts `attach`."""
    if isinstance(carried, dict) and isinstance(key := next(iter(carried), None), LayoutKey):
        return key.layout, carried[key]
    return None, carried
