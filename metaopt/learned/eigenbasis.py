"""Gradient statistics of a matrix, kept in the eigenbasis of their own Kronecker factors.

The factors are Shampoo's, and the basis is SOAP's (Vyas et al., 2025). Everything is stored
rotated, so a step needs one rotation in, one out and two Gram matrices, and the diagonal of each
covariance tracks its eigenvalues between decompositions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from metaopt.base import Scalar
from metaopt.control import decompose

TINY = 1e-18  # its inverse square, which meta-gradients reach, still fits a float32


class Side(NamedTuple):
    covariance: jax.Array
    """Only the diagonal, for a side that is not rotated."""
    basis: jax.Array | None

    @staticmethod
    def start(size: int, rotated: bool, dtype: Any) -> "Side":
        if rotated:
            return Side(jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))
        return Side(jnp.zeros(size, dtype), None)

    def spectrum(self, damping: Scalar) -> jax.Array:
        """The eigenvalues, relative to their mean."""
        values = self.covariance if self.basis is None else jnp.diagonal(self.covariance)
        return (values + TINY) / (values.mean() + TINY) + damping

    def observe(self, rows: jax.Array, decay: Scalar) -> "Side":
        sample = jnp.sum(rows**2, 1) if self.basis is None else rows @ rows.T
        return self._replace(covariance=decay * self.covariance + (1 - decay) * sample)


class Statistics(NamedTuple):
    momenta: jax.Array
    second_moment: jax.Array
    left: Side
    right: Side

    def rotate_in(self, matrix: jax.Array) -> jax.Array:
        matrix = matrix if self.left.basis is None else self.left.basis.T @ matrix
        return matrix if self.right.basis is None else matrix @ self.right.basis

    def rotate_out(self, matrix: jax.Array) -> jax.Array:
        matrix = matrix if self.left.basis is None else self.left.basis @ matrix
        return matrix if self.right.basis is None else matrix @ self.right.basis.T

    def transposed(self) -> "Statistics":
        return Statistics(self.momenta.mT, self.second_moment.T, self.right, self.left)

    def refreshed(self) -> "Statistics":
        """The same statistics, in the bases that make both covariances diagonal again."""
        return self._refresh_left().transposed()._refresh_left().transposed()

    def _refresh_left(self) -> "Statistics":
        covariance, basis = self.left
        if basis is None:
            return self
        values, turn = decompose(jnp.linalg.eigh, covariance / (jnp.trace(covariance) + TINY))
        return self._replace(
            momenta=turn.T @ self.momenta,
            second_moment=turn.T**2 @ self.second_moment,
            left=Side(jnp.diag(jnp.maximum(values, 0) * jnp.trace(covariance)), basis @ turn),
        )
