"""Control flow that stays cheap and safe under `vmap`."""

from collections.abc import Callable

import jax

from metaopt._util import trees
from metaopt._util.trees import Tree


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """Whether any instance of an enclosing `vmap` has the flag set."""
    return flag.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flag), False


def only_when(flag: jax.Array, change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`change(value) if flag else value`.

    Under `vmap`, `lax.cond` would run `change` at every step. This skips it whenever no instance
    asks for it.
    """
    return jax.lax.cond(
        anywhere(flag), lambda old: trees.select(flag, change(old), old), lambda old: old, value
    )
