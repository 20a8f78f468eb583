"""Keeps one huge gradient entry from ending a run."""

import jax
import jax.numpy as jnp

# Sums of the squares of larger entries can overflow a float32.
_LARGEST_GRADIENT = 1e15


def without_overflow(grad: jax.Array) -> jax.Array:
    """A huge entry counts as zero, as in effect it does for Adam. Infinity stays visible."""
    return jnp.where((abs(grad) > _LARGEST_GRADIENT) & jnp.isfinite(grad), 0, grad)
