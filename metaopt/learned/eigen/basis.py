"""Gradient statistics of a matrix, kept in the eigenbasis of their own Kronecker factors.

The factors are Shampoo's, and the basis is SOAP's (Vyas et al., 2025). Everything is stored
rotated, so a step needs one rotation in, one out and two Gram matrices. The Gram matrices'
diagonals track the eigenvalues between refreshes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from metaopt._cpu.linalg import decompose, diagonal


class Side(NamedTuple):
    """The statistics of a gradient's rows, or of its columns."""

    values: jax.Array
    """The gradient's mean square along each direction of the basis."""
    covariance: jax.Array | None
    """The moving average of the Gram matrix, in the basis. It is None if there is no basis."""
    basis: jax.Array | None
    """The eigenvectors at the last refresh, or None for a side that is not rotated."""

    @staticmethod
    def start(size: int, rotated: bool, dtype: DTypeLike) -> "Side":
        values = jnp.zeros(size, dtype)
        if not rotated:
            return Side(values, None, None)
        return Side(values, jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))

    def observe(self, rows: jax.Array, value_alpha: ArrayLike, alpha: ArrayLike) -> "Side":
        covariance = self.covariance
        if covariance is None:
            latest = jnp.mean(rows * rows, 1)
        else:
            gram = rows @ rows.T
            latest = diagonal(gram) / rows.shape[1]
            covariance = covariance + alpha * (gram - covariance)
        return Side(self.values + value_alpha * (latest - self.values), covariance, self.basis)


class Statistics(NamedTuple):
    """The state that the rule keeps for one tensor."""

    fast: jax.Array
    """The fast momentum, in the two bases."""
    slow: jax.Array
    """The slow momentum, in the two bases."""
    left: Side
    """The statistics of the rows."""
    right: Side
    """The statistics of the columns."""

    def rotate_in(self, matrix: jax.Array) -> jax.Array:
        matrix = matrix if self.left.basis is None else self.left.basis.T @ matrix
        return matrix if self.right.basis is None else matrix @ self.right.basis

    def rotate_out(self, matrix: jax.Array) -> jax.Array:
        matrix = matrix if self.left.basis is None else self.left.basis @ matrix
        return matrix if self.right.basis is None else matrix @ self.right.basis.T

    def refreshed(self) -> "Statistics":
        """Returns the same statistics, in the bases that make both covariances diagonal again."""
        (left, left_turn), (right, right_turn) = _diagonalize(self.left), _diagonalize(self.right)

        def turned(momentum: jax.Array) -> jax.Array:
            momentum = momentum if left_turn is None else left_turn.T @ momentum
            return momentum if right_turn is None else momentum @ right_turn

        return Statistics(turned(self.fast), turned(self.slow), left, right)

    def repaired(self) -> "Statistics":
        """Makes the bases orthogonal again, since each refresh adds a rounding error."""
        return self._replace(left=_reorthogonalize(self.left), right=_reorthogonalize(self.right))


def _reorthogonalize(side: Side) -> Side:
    """Takes one Newton-Schulz step, which squares the error."""
    if (basis := side.basis) is None:
        return side
    error = basis.T @ basis - jnp.eye(len(basis), dtype=basis.dtype)
    return side._replace(basis=basis - basis @ error / 2)


def _diagonalize(side: Side) -> tuple[Side, jax.Array | None]:
    if side.covariance is None or side.basis is None:
        return side, None
    eigh = functools.partial(jnp.linalg.eigh, symmetrize_input=False)
    values, turn = decompose(eigh, side.covariance)
    covariance = jnp.where(np.eye(len(values), dtype=bool), jnp.maximum(values, 0), 0)
    return Side(side.values @ turn**2, covariance, side.basis @ turn), turn
