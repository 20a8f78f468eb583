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
    first, *later = (*_MINIMAX, *[_POLISH] * steps)[:steps]
    gram = matrix @ matrix.T
    length = jnp.trace(gram) + 1e-16
    gram = gram / length  # Otherwise its fourth power could overflow
    square = gram @ gram
    scale = (jnp.sum(square * square) + 1e-16) ** -0.125
    factor = _factor(first, gram, square, scale if input_scale is None else input_scale * scale)
    if later and matrix.shape[1] >= 2 * len(matrix):
        # The second step needs only small products. A third would compound their rounding.
        gram = factor @ gram @ factor
        factor = _factor(later.pop(0), gram, gram @ gram) @ factor
    matrix = (factor * jax.lax.rsqrt(length)) @ matrix
    for coefficients in later:
        gram = matrix @ matrix.T
        matrix = _factor(coefficients, gram, gram @ gram) @ matrix
    return matrix


def _factor(
    coefficients: tuple[float, float, float],
    gram: jax.Array,
    square: jax.Array,
    scale: jax.Array | float = 1.0,
) -> jax.Array:
    """Returns the Q for which Q X is one step from `scale` X, given X X' and its square."""
    linear, cubic, quintic = (c * scale**n for c, n in zip(coefficients, (1, 3, 5), strict=True))
    return linear * jnp.eye(len(gram), dtype=gram.dtype) + cubic * gram + quintic * square
