"""Gradient statistics of a matrix, kept in the eigenbasis of their own Kronecker factors.

The factors are Shampoo's, and the basis is SOAP's (Vyas et al., 2025). Everything is stored
rotated, so a step needs one rotation in, one out and two Gram matrices. The row and column sums of
the second moment are the covariances' diagonals, and track their eigenvalues between refreshes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.control import decompose


class Side(NamedTuple):
    covariance: jax.Array | None
    basis: jax.Array | None
    """Both are None for a side that is not rotated."""

    @staticmethod
    def start(size: int, rotated: bool, dtype: Any) -> "Side":
        if not rotated:
            return Side(None, None)
        return Side(jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))

    def observe(self, rows: jax.Array, forgetting: jax.Array) -> "Side":
        if self.covariance is None:
            return self
        return Side(self.covariance + forgetting * (rows @ rows.T - self.covariance), self.basis)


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

    def refreshed(self) -> "Statistics":
        """The same statistics, in the bases that make both covariances diagonal again."""
        (left, left_turn), (right, right_turn) = _diagonalize(self.left), _diagonalize(self.right)
        momenta, second_moment = self.momenta, self.second_moment
        if left_turn is not None:
            momenta, second_moment = left_turn.T @ momenta, left_turn.T**2 @ second_moment
        if right_turn is not None:
            momenta, second_moment = momenta @ right_turn, second_moment @ right_turn**2
        return Statistics(momenta, second_moment, left, right)


def _diagonalize(side: Side) -> tuple[Side, jax.Array | None]:
    if side.covariance is None or side.basis is None:
        return side, None
    eigh = functools.partial(jnp.linalg.eigh, symmetrize_input=False)
    values, turn = decompose(eigh, side.covariance)
    diagonal = jnp.where(np.eye(len(values), dtype=bool), jnp.maximum(values, 0), 0)
    return Side(diagonal, side.basis @ turn), turn
