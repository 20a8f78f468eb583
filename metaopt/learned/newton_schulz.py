"""Approximate orthogonalisation, with the quintic iteration of Muon (Jordan et al., 2024)."""

import jax
import jax.numpy as jnp

_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def orthogonalize(matrix: jax.Array, steps: int) -> jax.Array:
    """Pushes the singular values of the last two axes towards 1."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize(matrix.mT, steps).mT
    linear, cubic, quintic = _COEFFICIENTS

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return linear * x + (cubic * gram + quintic * gram @ gram) @ x

    length = jnp.sqrt(jnp.sum(matrix**2, (-2, -1), keepdims=True) + 1e-16)
    return jax.lax.fori_loop(0, steps, iterate, matrix / length)
