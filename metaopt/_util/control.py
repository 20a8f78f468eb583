"""Control flow that stays cheap and safe under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from metaopt._util import trees
from metaopt._util.trees import Tree


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """Whether any instance of an enclosing `vmap` has the flag set."""
    return flag.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flag), False


@jax.custom_batching.custom_vmap
def _is_set_here(flag: jax.Array) -> jax.Array:
    """Given that the flag is set `anywhere`. Outside `vmap` it is a constant, and free."""
    return jnp.ones_like(flag)


@_is_set_here.def_vmap
def _is_set_in_batch(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return flag, batched[0]


def only_when(flag: jax.Array, change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`change(value) if flag else value`.

    Under `vmap`, `lax.cond` would run `change` at every step. This skips it whenever no instance
    asks for it.
    """

    def changed(old: Tree) -> Tree:
        return trees.select(_is_set_here(flag), change(old), old)

    return jax.lax.cond(anywhere(flag), changed, lambda old: old, value)
