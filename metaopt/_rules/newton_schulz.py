"""Approximate orthogonalisation, by quintic Newton-Schulz iterations."""

import jax
import jax.numpy as jnp

from metaopt._cpu.linalg import matmul

_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024
# Each polynomial is the closest to 1 on the range that the one before leaves, from [0.04, 1.01] on.
# This is the method of Amsel et al. (2025). The errors are 0.72, 0.29 and 0.02.
_MINIMAX = ((6.9863, -18.9663, 13.5171), (2.6924, -1.9701, 0.4383), (1.9623, -1.3311, 0.3736))
_POLISH = (1.875, -1.25, 0.375)


def orthogonalize(matrix: jax.Array, steps: int) -> jax.Array:
    """Pushes a matrix's singular values towards 1, as Muon does."""
    return iterate(matrix / jnp.sqrt(jnp.sum(matrix**2) + 1e-16), steps)


def iterate(matrix: jax.Array, steps: int) -> jax.Array:
    """Orthogonalises a matrix whose singular values are already at most 1."""
    if len(matrix) > matrix.shape[1]:
        return iterate(matrix.T, steps).T
    linear, cubic, quintic = _COEFFICIENTS

    def step(_: int, x: jax.Array) -> jax.Array:
        gram = matmul(x, x.T)
        return linear * x + matmul(cubic * gram + quintic * matmul(gram, gram), x)

    return jax.lax.fori_loop(0, steps, step, matrix)


def orthogonalize_whitened(
    matrix: jax.Array, steps: int, input_scale: jax.Array | None = None
) -> jax.Array:
    """Needs fewer steps, for singular values above about a twentieth of the largest.

    It divides by the Schatten 8-norm, which the first step gives for free. Unlike the Frobenius
    norm, that stays close to the largest singular value at any width. An `input_scale` below 1
    multiplies the result of that division. Towards 0, the singular values keep their ratios.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_whitened(matrix.T, steps, input_scale).T
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    for step, (linear, cubic, quintic) in enumerate((*_MINIMAX, *[_POLISH] * steps)[:steps]):
        gram = matrix @ matrix.T
        gram, square, scale = (gram, gram @ gram, 1.0) if step else _normalized_powers(gram)
        if input_scale is not None and not step:
            gram, square = input_scale**2 * gram, input_scale**4 * square
            scale = input_scale * scale
        matrix = (scale * (linear * identity + cubic * gram + quintic * square)) @ matrix
    return matrix


def _normalized_powers(gram: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the Gram matrix of the scaled matrix, its square, and the scale."""
    length = jnp.trace(gram) + 1e-16
    gram = gram / length  # Otherwise its fourth power could overflow
    square = gram @ gram
    bound = (jnp.sum(square * square) + 1e-16) ** -0.25
    return bound * gram, bound**2 * square, jnp.sqrt(bound / length)
