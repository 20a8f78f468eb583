"""Shampoo and SOAP, which precondition a matrix from both sides.

A tensor of rank 2 or more is a matrix whose columns are its last axis, cut into blocks of at most
`block_size` a side. Vectors take Adam.
"""

import abc
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._cpu.linalg import decompose
from metaopt._util.control import only_when
from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, around

_RELATIVE_DAMPING = 1e-6
_TINY = 1e-30

Sides = tuple[jax.Array, jax.Array]


class _Block(NamedTuple):
    momentum: jax.Array
    second_moment: jax.Array
    statistics: Sides
    factors: Sides
    """Inverse roots for Shampoo, eigenvectors for SOAP."""


def _grid(shape: tuple[int, ...], block_size: int) -> tuple[int, int, int, int]:
    """Blocks down, rows in a block, blocks across, columns in a block."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    down, across = -(-rows // block_size), -(-columns // block_size)
    return down, -(-rows // down), across, -(-columns // across)


def _to_blocks(tensor: jax.Array, block_size: int) -> jax.Array:
    down, rows, across, columns = _grid(tensor.shape, block_size)
    matrix = tensor.reshape(-1, tensor.shape[-1])
    padded = jnp.pad(
        matrix, ((0, down * rows - len(matrix)), (0, across * columns - matrix.shape[1]))
    )
    return padded.reshape(down, rows, across, columns).swapaxes(1, 2).reshape(-1, rows, columns)


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...], block_size: int) -> jax.Array:
    down, rows, across, columns = _grid(shape, block_size)
    padded = blocks.reshape(down, across, rows, columns).swapaxes(1, 2).reshape(down * rows, -1)
    return padded[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)


@dataclass(frozen=True)
class _Kronecker(Baseline):
    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.99
    eps: Scalar = 1e-8
    weight_decay: Scalar = 0.0
    shampoo_beta: Scalar = 0.95
    update_every: int = 10
    block_size: int = 256

    space = around(
        0.01, b1=MOMENTUM, b2=SECOND_MOMENT, shampoo_beta=MOMENTUM, weight_decay=WEIGHT_DECAY
    )

    @abc.abstractmethod
    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        """The direction for one block, at step `count` from 1."""

    def _statistics(self, grad: jax.Array, block: _Block) -> Sides:
        products = grad @ grad.T, grad.T @ grad
        return optax.tree.update_moment(products, block.statistics, self.shampoo_beta, 1)

    def _adam(self, momentum: jax.Array, second_moment: jax.Array, count: jax.Array) -> jax.Array:
        scale = jnp.sqrt(optax.tree.bias_correction(second_moment, self.b2, count)) + self.eps
        return optax.tree.bias_correction(momentum, self.b1, count) / scale

    def _is_refresh(self, count: jax.Array) -> jax.Array:
        """Every step at first, while the statistics change fastest; then every `update_every`."""
        return (count <= self.update_every) | (count % self.update_every == 0)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        def start(param: jax.Array) -> _Block:
            blocks = _to_blocks(param, self.block_size)

            def squares() -> Any:
                return tuple(jnp.zeros((len(blocks), n, n), param.dtype) for n in blocks.shape[1:])

            return _Block(jnp.zeros_like(blocks), jnp.zeros_like(blocks), squares(), squares())

        def init(params: Tree) -> Any:
            return jnp.zeros((), jnp.int32), [start(leaf) for leaf in jax.tree.leaves(params)]

        def update(grads: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
            count = optax.safe_increment(state[0])
            leaves, structure = jax.tree.flatten(grads)
            steps, blocks = [], []
            for grad, block in zip(leaves, state[1], strict=True):
                cut = _to_blocks(grad, self.block_size)
                step, block = jax.vmap(self._step, (0, 0, None))(cut, block, count)
                steps.append(_from_blocks(step, grad.shape, self.block_size))
                blocks.append(block)
            return jax.tree.unflatten(structure, steps), (count, blocks)

        rules = {
            "matrix": optax.GradientTransformation(init, update),
            "vector": optax.scale_by_adam(self.b1, self.b2, self.eps),
        }
        return optax.chain(
            optax.partition(rules, lambda tree: jax.tree.map(_kind, tree)),
            optax.add_decayed_weights(self.weight_decay),
            optax.scale_by_learning_rate(rate),
        )


def _kind(leaf: jax.Array) -> str:
    return "matrix" if leaf.ndim >= 2 else "vector"


def _inverse_fourth_root(statistic: jax.Array) -> jax.Array:
    """Up to a factor, which grafting removes."""
    values, vectors = decompose(jnp.linalg.eigh, statistic / (jnp.trace(statistic) + _TINY))
    damped = jnp.maximum(values, 0) + _RELATIVE_DAMPING
    return (vectors * damped[None] ** -0.25) @ vectors.T


@dataclass(frozen=True)
class Shampoo(_Kronecker):
    """L^(-1/4) m R^(-1/4), with L and R averages of G G' and G' G (Gupta et al., 2018).

    Each block's step is grafted to the length of Adam's (Agarwal et al., 2020).
    """

    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        momentum = optax.tree.update_moment(grad, block.momentum, self.b1, 1)
        second_moment = optax.tree.update_moment(grad, block.second_moment, self.b2, 2)
        statistics = self._statistics(grad, block)
        left, right = only_when(
            self._is_refresh(count),
            lambda _: jax.tree.map(_inverse_fourth_root, statistics),
            block.factors,
        )
        direction = left @ momentum @ right
        length = jnp.linalg.norm(self._adam(momentum, second_moment, count))
        step = direction * (length / (jnp.linalg.norm(direction) + _TINY))
        return step, _Block(momentum, second_moment, statistics, (left, right))


@dataclass(frozen=True)
class SOAP(_Kronecker):
    """Adam in the eigenbasis of Shampoo's statistics (Vyas et al., 2025).

    The first step only finds the basis. Later, one step of orthogonal iteration refreshes it.
    """

    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        left, right = block.factors  # zero on the first step, and so is the update
        momentum = optax.tree.update_moment(grad * (count > 1), block.momentum, self.b1, 1)
        rotated = left.T @ grad @ right
        second_moment = optax.tree.update_moment(rotated, block.second_moment, self.b2, 2)
        adam = self._adam(left.T @ momentum @ right, second_moment, jnp.maximum(count - 1, 1))
        statistics = self._statistics(grad, block)

        def first_basis(_: Any) -> tuple[jax.Array, Any]:
            return second_moment, tuple(
                decompose(jnp.linalg.eigh, side)[1][:, ::-1] for side in statistics
            )

        def iterate(_: Any) -> tuple[jax.Array, Any]:
            moment, bases = second_moment, []
            for axis, (statistic, basis) in enumerate(zip(statistics, block.factors, strict=True)):
                product = statistic @ basis
                order = jnp.argsort(-jnp.sum(basis * product, 0))
                moment = jnp.take(moment, order, axis)
                bases.append(decompose(jnp.linalg.qr, product[:, order])[0])
            return moment, tuple(bases)

        kept = only_when(count == 1, first_basis, (second_moment, block.factors))
        second_moment, factors = only_when((count > 1) & self._is_refresh(count), iterate, kept)
        return left @ adam @ right.T, _Block(momentum, second_moment, statistics, factors)
