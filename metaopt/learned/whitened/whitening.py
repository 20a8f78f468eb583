"""The matrix P, which whitens a gradient's rows, and is learned by matrix products alone.

P is block-diagonal. A block is no wider than the gradient or 32, so P takes no more memory than
the weights, unless those are very narrow. The update is that of PSGD (Li, 2018), kept symmetric.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_LEAST_BLOCK = 32


def start(rows: int, columns: int, dtype: DTypeLike) -> jax.Array:
    """Returns the identity as (size, size), or as (blocks, size, size) if there are several."""
    blocks = -(-rows // max(columns, _LEAST_BLOCK))
    identity = jnp.eye(-(-rows // blocks), dtype=dtype)
    return identity if blocks == 1 else jnp.tile(identity, (blocks, 1, 1))


def apply(p: jax.Array, x: jax.Array) -> jax.Array:
    """Returns P x."""
    return (p @ _in_blocks(p, x)).reshape(-1, x.shape[1])[: len(x)]


def update(p: jax.Array, whitened: jax.Array, alpha: jax.Array, damping: jax.Array) -> jax.Array:
    """Moves P towards where the covariance of the whitened rows, plus damping P, is 1."""
    b = _in_blocks(p, whitened)
    covariance = b @ b.mT / b.shape[-1] + damping * p
    # The norm bounds the eigenvalues, so E stays positive definite.
    alpha = alpha / (1 + alpha * jnp.sqrt(jnp.sum(covariance**2, (-2, -1), keepdims=True)))
    identity = jnp.broadcast_to(jnp.eye(p.shape[-1], dtype=p.dtype), p.shape)
    # This is E P E for E = 1 + change. An accelerator rounds the operands of a product, which would
    # round away a small change beside the 1, and would round all of P again at every step.
    change = alpha * (identity - covariance)
    p = p + change @ p
    return p + p @ change


def _in_blocks(p: jax.Array, x: jax.Array) -> jax.Array:
    """Splits the rows of x as P is split, with rows of zeros to fill the last block."""
    padding = p.size // p.shape[-1] - len(x)
    return jnp.pad(x, ((0, padding), (0, 0))).reshape(*p.shape[:-1], -1)
