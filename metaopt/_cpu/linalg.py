"""Matrix products and decompositions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metaopt._cpu import route

TINY_PRODUCT = 4096
"""Up to this many multiplications, a CPU's loop is done sooner than a library call starts."""


def decompose(decomposition: Callable[[jax.Array], Any], matrix: jax.Array) -> Any:
    """Applies a LAPACK-backed function to one matrix. Meta-gradients treat it as a constant.

    Equal eigenvalues have no derivative. And on a CPU, JAX spreads a batch of decompositions over
    the thread pool that is running them, which deadlocks when every core has a device.
    """
    matrix = jax.lax.stop_gradient(matrix)
    one_at_a_time = jax.custom_batching.sequential_vmap(lambda one: decomposition(one))
    # `route.choose` would not do: a CPU on the accelerator's route must not deadlock either.
    return jax.lax.platform_dependent(matrix, cpu=one_at_a_time, default=decomposition)


def diagonal(matrix: jax.Array) -> jax.Array:
    """Returns a square matrix's diagonal. A CPU fuses a strided slice, but not a gather."""
    return route.choose(
        plain=lambda: jnp.diagonal(matrix),
        shortcut=lambda: jax.lax.slice(matrix.ravel(), [0], [matrix.size], [len(matrix) + 1]),
    )


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b`, for two matrices that may be small or transposed."""

    def shortcut() -> jax.Array:
        if a.size * b.shape[1] <= TINY_PRODUCT:
            return (a[:, :, None] * b[None]).sum(1)
        # XLA would fold a transpose into the product, which rules out its fastest kernels.
        return jnp.matmul(*jax.lax.optimization_barrier((a, b)))

    return route.choose(lambda: a @ b, shortcut)


def product(x: jax.Array, w: jax.Array) -> jax.Array:
    """Returns `x @ w`, for a layer's inputs and its weights."""
    return route.choose(
        plain=lambda: x @ w,
        shortcut=lambda: _product(x.reshape(-1, len(w)), w).reshape(*x.shape[:-1], -1),
    )


@jax.custom_jvp
def _product(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w


@_product.defjvp
def _product_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, w), (dx, dw) = primals, tangents
    # With x transposed beforehand, w's gradient is a plain product: several times faster on a CPU.
    transposed = jax.lax.optimization_barrier(x.T)
    return x @ w, dx @ w + jnp.einsum("ib,io->bo", transposed, dw)
