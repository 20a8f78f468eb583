"""Mapping over instances, and keeping a result from being fused into its readers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metaopt._cpu import route
from metaopt._util.trees import Tree


def map_instances(function: Callable[..., Any], *batched: Tree) -> Any:
    """`vmap`, except on a CPU, where one instance at a time stays in the core's cache."""
    return route.choose(
        plain=lambda: jax.vmap(function)(*batched),
        shortcut=lambda: jax.lax.map(lambda arguments: function(*arguments), batched),
    )


def unfused(function: Callable[[], jax.Array]) -> jax.Array:
    """`function()`, stored whole. On a CPU, XLA fuses across a barrier, but not across a branch."""

    def behind_a_branch() -> jax.Array:
        like, always = jax.eval_shape(function), jax.lax.optimization_barrier(True)
        return jax.lax.cond(always, function, lambda: jnp.zeros(like.shape, like.dtype))

    return route.choose(plain=function, shortcut=behind_a_branch)
