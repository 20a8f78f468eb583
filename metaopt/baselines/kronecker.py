"""Shampoo and SOAP, which precondition a matrix from both sides.

Each matrix of the layout is cut into blocks of at most `block_size` a side. Vectors take Adam.
"""

import abc
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._cpu.linalg import decompose
from metaopt._util.control import only_when
from metaopt._util.limits import Count, Decay, Flag, NonNegative
from metaopt._util.trees import Tree
from metaopt.baselines import roles
from metaopt.baselines.baseline import TINY, Baseline, bounded, norm
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, around
from metaopt.layout import View, read

_RELATIVE_DAMPING = 1e-6

Side = jax.Array | None
"""A square matrix for a block's rows or columns, or None if that side is not preconditioned."""
Sides = tuple[Side, Side]


class _Block(NamedTuple):
    """The state of one block. A tensor's state has a leading axis over its blocks."""

    momentum: jax.Array
    """The moving average of the gradient."""
    second_moment: jax.Array
    """Adam's second moment: of the gradient in Shampoo, and of the rotated gradient in SOAP.
    KL-Shampoo keeps its eigenvalues here."""
    statistics: Sides
    """L and R, the moving averages of G G' and G' G."""
    factors: Sides
    """The inverse roots of L and R in Shampoo, and their eigenvectors in the other rules."""


_State = tuple[jax.Array, list[_Block]]
"""The steps taken, and each tensor's blocks. Users' checkpoints hold it as a plain tuple."""


class _Grid(NamedTuple):
    """How a tensor's matrices are cut into blocks."""

    view: View
    """The reading of the tensor."""
    down: int
    """The number of blocks along the inputs."""
    across: int
    """The number of blocks along the outputs."""
    is_preconditioned: tuple[bool, bool] = (True, True)
    """Whether the inputs, and whether the outputs, are preconditioned."""

    @property
    def block_shape(self) -> tuple[int, int]:
        return math.ceil(self.view.inputs / self.down), math.ceil(self.view.outputs / self.across)

    def to_blocks(self, tensor: jax.Array) -> jax.Array:
        (view, down, across, _), (rows, columns) = self, self.block_shape
        padding = (0, 0), (0, down * rows - view.inputs), (0, across * columns - view.outputs)
        padded = jnp.pad(view.to_matrices(tensor), padding)
        return padded.reshape(-1, rows, across, columns).swapaxes(1, 2).reshape(-1, rows, columns)

    def from_blocks(self, blocks: jax.Array) -> jax.Array:
        (view, down, across, _), (rows, columns) = self, self.block_shape
        padded = blocks.reshape(-1, across, rows, columns).swapaxes(1, 2)
        padded = padded.reshape(view.stack, down * rows, across * columns)
        return view.from_matrices(padded[:, : view.inputs, : view.outputs])


def rotate(left: Side, x: jax.Array, right: Side, precision: str | None = None) -> jax.Array:
    """Returns left' x right."""
    x = x if left is None else jnp.matmul(left.T, x, precision=precision)
    return x if right is None else jnp.matmul(x, right, precision=precision)


def unrotate(left: Side, x: jax.Array, right: Side) -> jax.Array:
    """Returns left x right'."""
    x = x if left is None else left @ x
    return x if right is None else x @ right.T


def eigenvectors(statistics: Sides) -> Sides:
    """Returns the eigenvectors of each side, from the largest eigenvalue down."""
    return jax.tree.map(lambda side: decompose(jnp.linalg.eigh, side)[1][:, ::-1], statistics)


def grams(for_left: jax.Array, for_right: jax.Array, like: Sides) -> Sides:
    """Returns x x' for each side that `like` has."""
    return (
        None if like[0] is None else for_left @ for_left.T,
        None if like[1] is None else for_right @ for_right.T,
    )


@dataclass(frozen=True)
class _Kronecker(Baseline):
    """A rule that steps each block of each matrix by itself. A subclass writes `_step`."""

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    shampoo_beta: Decay = 0.95
    update_every: Count = 10
    block_size: Count = 256
    embedding_rate_factor: NonNegative | None = None
    outer_rate_factor: NonNegative | None = field(default=None, kw_only=True)
    one_sided_embeddings: Flag = field(default=False, kw_only=True)

    space = around(
        0.01, b1=MOMENTUM, b2=SECOND_MOMENT, shampoo_beta=MOMENTUM, weight_decay=WEIGHT_DECAY
    )

    @abc.abstractmethod
    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        """Returns one block's direction and new state. `count` numbers the steps from 1."""

    def _statistics(self, grad: jax.Array, block: _Block) -> Sides:
        products = grams(grad, grad.T, block.statistics)
        return optax.tree.update_moment(products, block.statistics, self.shampoo_beta, 1)

    def _adam(self, momentum: jax.Array, second_moment: jax.Array, count: jax.Array) -> jax.Array:
        scale = (
            jnp.sqrt(optax.tree.bias_correction(second_moment, self.b2, count) + TINY) + self.eps
        )
        return optax.tree.bias_correction(momentum, self.b1, count) / scale

    def _is_refresh(self, count: jax.Array) -> jax.Array:
        """The first steps all refresh the factors, since the statistics change fastest then."""
        return (count <= self.update_every) | (count % self.update_every == 0)

    def _guarded_step(
        self, grad: jax.Array, block: _Block, count: jax.Array
    ) -> tuple[jax.Array, _Block]:
        step, block = self._step(bounded(grad), block, count)
        # A row or column that has had no gradient would move by rounding errors, normalised.
        rows, columns = (
            jnp.ones(1, bool) if side is None else jnp.diagonal(side) != 0
            for side in block.statistics
        )
        return jnp.where(rows[:, None] & columns[None], step, 0), block

    def _second_moment_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns

    def _grids(self, tree: Tree) -> list[_Grid]:
        grids = []
        for view in read(self.layout, tree):
            down, across = (math.ceil(n / self.block_size) for n in (view.inputs, view.outputs))
            is_embedding = self.one_sided_embeddings and view.role in roles.EMBEDDING_ROLES
            if not (is_embedding and down * across > 1):
                grids.append(_Grid(view, down, across))
            elif view.inputs >= view.outputs:
                grids.append(_Grid(view, 1, across, (False, True)))
            else:
                grids.append(_Grid(view, down, 1, (True, False)))
        return grids

    def _on_matrices(self) -> optax.GradientTransformation:
        def start(param: jax.Array, grid: _Grid) -> _Block:
            (view, down, across, (has_left, has_right)), (rows, columns) = grid, grid.block_shape

            def zeros(*shape: int) -> jax.Array:
                return jnp.zeros((view.stack * down * across, *shape), param.dtype)

            def sides() -> Sides:
                left = zeros(rows, rows) if has_left else None
                return left, zeros(columns, columns) if has_right else None

            second_moment = zeros(*self._second_moment_shape(rows, columns))
            return _Block(zeros(rows, columns), second_moment, sides(), sides())

        def init(params: Tree) -> _State:
            blocks = map(start, jax.tree.leaves(params), self._grids(params))
            return jnp.zeros((), jnp.int32), list(blocks)

        def update(grads: Tree, state: _State, params: Tree = None) -> tuple[Tree, _State]:
            steps_taken, old_blocks = state
            count = optax.safe_increment(steps_taken)
            leaves, structure = jax.tree.flatten(grads)
            steps, blocks = [], []
            step_each = jax.jit(
                jax.vmap(self._guarded_step, (0, 0, None))
            )  # It traces a shape once.
            for grad, grid, old in zip(leaves, self._grids(grads), old_blocks, strict=True):
                step, new = step_each(grid.to_blocks(grad), old, count)
                steps.append(grid.from_blocks(step))
                blocks.append(new)
            return jax.tree.unflatten(structure, steps), (count, blocks)

        return optax.GradientTransformation(init, update)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        adam = optax.scale_by_adam(self.b1, self.b2, self.eps)
        rules = {"matrix": self._on_matrices(), "vector": adam}
        if self.embedding_rate_factor is not None:
            rules["embedding"] = optax.chain(adam, optax.scale(self.embedding_rate_factor))
        return optax.chain(
            roles.partition(self.layout, rules, vector="vector", matrix="matrix"),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)),
            optax.scale_by_learning_rate(rate),
        )


def _inverse_root(statistic: jax.Array, degree: int) -> jax.Array:
    """Returns statistic^(-1 / degree), up to a factor that grafting removes."""
    values, vectors = decompose(jnp.linalg.eigh, statistic / (jnp.trace(statistic) + TINY))
    damped = jnp.maximum(values, 0) + _RELATIVE_DAMPING
    return (vectors * damped[None] ** (-1 / degree)) @ vectors.T


@dataclass(frozen=True)
class Shampoo(_Kronecker):
    """Momentum, preconditioned from both sides.

        L, R = moving averages of G G' and G' G
        d = L^(-1/4) m R^(-1/4)
        p <- p - lr (d |Adam's direction| / |d| + weight_decay p)

    The layout says what the matrices are. Vectors take Adam.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        shampoo_beta: The decay of L and R.
        update_every: The number of steps between decompositions of L and R. Each of the first
            `update_every` steps has one too.
        block_size: Longer sides are cut into blocks of at most this length.
        embedding_rate_factor: If given, embeddings and heads take Adam at this multiple of the
            rate.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.
        one_sided_embeddings: An embedding or a head that is longer than `block_size` is not cut,
            and is preconditioned only on its shorter side.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import Shampoo
        >>> opt = Shampoo(0.1)
        >>> state = opt.init(jnp.diag(jnp.array([1.0, 9.0])))
        >>> for _ in range(2):  # both directions move about as far
        ...     state = opt.update(state, 2 * state.params)
        >>> print("{:.1f} {:.1f}".format(*state.params.diagonal()))
        0.8 8.8

    References:
        Gupta et al., Shampoo: Preconditioned Stochastic Tensor Optimization, 2018.
        Agarwal et al., Disentangling Adaptive Gradient Methods from Learning Rates, 2020.
    """

    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        momentum = optax.tree.update_moment(grad, block.momentum, self.b1, 1)
        second_moment = optax.tree.update_moment(grad, block.second_moment, self.b2, 2)
        statistics = self._statistics(grad, block)
        degree = 2 * len(jax.tree.leaves(statistics))
        left, right = only_when(
            self._is_refresh(count),
            lambda _: jax.tree.map(lambda side: _inverse_root(side, degree), statistics),
            block.factors,
        )
        direction = rotate(None, unrotate(left, momentum, None), right)
        step = direction / norm(direction) * norm(self._adam(momentum, second_moment, count))
        return step, _Block(momentum, second_moment, statistics, (left, right))


@dataclass(frozen=True)
class SOAP(_Kronecker):
    """Adam in the eigenbasis of Shampoo's statistics.

        Q_L, Q_R = eigenvectors of the moving averages L of G G' and R of G' G
        p <- p - lr (Q_L Adam(Q_L' G Q_R) Q_R' + weight_decay p)

    The first step only finds the basis. Later, one step of orthogonal iteration refreshes it. The
    layout says what the matrices are. Vectors take Adam.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        shampoo_beta: The decay of L and R.
        update_every: The number of steps between decompositions of L and R. Each of the first
            `update_every` steps has one too.
        block_size: Longer sides are cut into blocks of at most this length.
        embedding_rate_factor: If given, embeddings and heads take Adam at this multiple of the
            rate.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.
        one_sided_embeddings: An embedding or a head that is longer than `block_size` is not cut,
            and is preconditioned only on its shorter side.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import SOAP
        >>> opt = SOAP(0.1)
        >>> state = opt.init(jnp.diag(jnp.array([1.0, 9.0])))
        >>> for _ in range(2):  # both directions move about as far
        ...     state = opt.update(state, 2 * state.params)
        >>> print("{:.1f} {:.1f}".format(*state.params.diagonal()))
        0.9 8.9

    References:
        Vyas et al., SOAP: Improving and Stabilizing Shampoo using Adam, 2025.
    """

    def _step(self, grad: jax.Array, block: _Block, count: jax.Array) -> tuple[jax.Array, _Block]:
        left, right = block.factors  # These are zero at first, and so is the first step.
        momentum = optax.tree.update_moment(grad * (count > 1), block.momentum, self.b1, 1)
        # Rounded products leak the large components into the small ones, which Adam enlarges.
        rotated, rotated_momentum = (rotate(left, x, right, "highest") for x in (grad, momentum))
        second_moment = optax.tree.update_moment(rotated, block.second_moment, self.b2, 2)
        adam = self._adam(rotated_momentum, second_moment, jnp.maximum(count - 1, 1))
        statistics = self._statistics(grad, block)

        def first_basis(_: object) -> tuple[jax.Array, Sides]:
            return second_moment, eigenvectors(statistics)

        def iterate(_: object) -> tuple[jax.Array, tuple[Side, ...]]:
            moment, bases = second_moment, list(block.factors)
            for axis, (statistic, basis) in enumerate(zip(statistics, block.factors, strict=True)):
                if statistic is None or basis is None:
                    continue
                product = jnp.matmul(statistic, basis, precision="highest")
                order = jnp.argsort(-jnp.sum(basis * product, 0))
                moment = jnp.take(moment, order, axis)
                bases[axis] = decompose(jnp.linalg.qr, product[:, order])[0]
            return moment, tuple(bases)

        kept = only_when(count == 1, first_basis, (second_moment, block.factors))
        second_moment, factors = only_when((count > 1) & self._is_refresh(count), iterate, kept)
        return unrotate(left, adam, right), _Block(momentum, second_moment, statistics, factors)
