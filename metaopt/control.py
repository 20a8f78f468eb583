"""Control flow that stays cheap and safe under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax

from metaopt import devices, trees
from metaopt.trees import Tree


@jax.custom_batching.custom_vmap
def anywhere(flag: jax.Array) -> jax.Array:
    """Whether any instance of an enclosing `vmap` has the flag set."""
    return flag.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return anywhere(flag), False


def occasionally(flag: jax.Array, change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`change(value) if flag else value`.

    Under `vmap`, `lax.cond` would run `change` at every step. This skips it whenever no instance
    asks for it.
    """
    return jax.lax.cond(
        anywhere(flag), lambda old: trees.select(flag, change(old), old), lambda old: old, value
    )


def decompose(decomposition: Callable[[jax.Array], Any], matrix: jax.Array) -> Any:
    """A LAPACK-backed function of one matrix, which meta-gradients treat as a constant.

    Equal eigenvalues have no derivative. And on a CPU, JAX spreads a batch of decompositions over
    the thread pool that is running them, which deadlocks when every core has a device.
    """
    matrix = jax.lax.stop_gradient(matrix)
    if devices.on_cpu():
        return jax.custom_batching.sequential_vmap(lambda one: decomposition(one))(matrix)
    return decomposition(matrix)
