"""Adafactor and SM3, which keep second moments for rows and columns instead of entries.

They take optax's steps, with optax's states, but stay finite and differentiable where a gradient is
zero or huge.
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from metaopt._util.limits import Count, Decay, Flag, Fraction, NonNegative, Positive
from metaopt._util.trees import Tree
from metaopt.baselines import roles
from metaopt.baselines.baseline import TINY, Baseline, bounded, norm
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, Range, around

_SM3_EPSILON = 1e-8


@dataclass(frozen=True)
class SM3(Baseline):
    """AdaGrad with one accumulator for each row and each column.

        v_ij = min(row_i, column_j) + g_ij^2
        row_i <- max_j v_ij,  column_j <- max_i v_ij
        p <- p - lr (the average of g / sqrt(v))

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        momentum: The decay of that average.
        b2: Below 1, v is a moving average with this decay, and not a sum.

    Examples:
        >>> from metaopt.baselines import SM3
        >>> opt = SM3(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.95

    References:
        Anil et al., Memory-Efficient Adaptive Optimization, 2019.
    """

    learning_rate: Rate
    momentum: Decay = 0.9
    b2: Fraction = 1.0

    space = around(0.1, momentum=MOMENTUM)

    def _normalise(
        self, g: jax.Array, slices: list[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array]]:
        shape, g = g.shape, jnp.atleast_1d(g)
        others = [tuple(set(range(g.ndim)) - {axis}) for axis in range(g.ndim)]
        # `nnx.Optimizer` turns the list of slices into a dict, so it is indexed and not iterated.
        spread = [jnp.expand_dims(slices[axis], axes) for axis, axes in enumerate(others)]
        least = functools.reduce(jnp.minimum, spread)
        v = self.b2 * least + jnp.where(self.b2 == 1, 1, 1 - self.b2) * g**2
        direction = g * jax.lax.rsqrt(v + _SM3_EPSILON)
        return direction.reshape(shape), [v.max(axes) for axes in others]

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        def init(params: Tree) -> optax.ScaleBySM3State:
            return optax.scale_by_sm3().init(jax.tree.map(jnp.atleast_1d, params))

        def update(
            grads: Tree, state: optax.ScaleBySM3State, params: Tree = None
        ) -> tuple[Tree, optax.ScaleBySM3State]:
            results = jax.tree.map(self._normalise, grads, state.mu)
            directions, slices = (_column(results, grads, n) for n in range(2))
            momentum = optax.tree.update_moment(directions, state.nu, self.momentum, 1)
            steps = jax.tree.map(lambda m, g: m.reshape(g.shape), momentum, grads)
            return steps, optax.ScaleBySM3State(mu=slices, nu=momentum)

        sm3 = optax.GradientTransformation(init, update)
        return optax.chain(sm3, optax.scale_by_learning_rate(rate))


@dataclass(frozen=True)
class Adafactor(Baseline):
    """RMSProp with factored second moments, and steps relative to the size of the weights.

        u = g / sqrt(row_i column_j / mean(row))
        p <- p - lr RMS(p) u / max(1, RMS(u) / clipping_threshold)

    row and column are moving averages of the mean of g^2 in each row and each column.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        min_dim_size_to_factor: A tensor is factored if two of its axes are this long.
        decay_rate: The averages decay by 1 - t^-decay_rate at step t.
        decay_offset: Taken off t, which stays at least 1.
        multiply_by_parameter_scale: Whether to multiply by RMS(p).
        clipping_threshold: The largest RMS(u), or None for no limit.
        momentum: The decay of an average over the steps, or None.
        dtype_momentum: The dtype in which that is stored.
        weight_decay_rate: The share of the weights taken off at each step. With a layout, vectors
            are spared.
        eps: Added to g^2.
        factored: If false, every entry has its own second moment.
        weight_decay_mask: Which tensors are decayed: a tree of booleans, or a function that gives
            one.

    Examples:
        >>> from metaopt.baselines import Adafactor
        >>> opt = Adafactor(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.74

    References:
        Shazeer and Stern, Adafactor: Adaptive Learning Rates with Sublinear Memory Cost, 2018.
    """

    learning_rate: Rate
    min_dim_size_to_factor: Count = 128
    decay_rate: NonNegative = 0.8
    decay_offset: NonNegative = 0
    multiply_by_parameter_scale: Flag = True
    clipping_threshold: Positive | None = 1.0
    momentum: Decay | None = None
    dtype_momentum: DTypeLike = jnp.float32
    weight_decay_rate: NonNegative | None = None
    eps: NonNegative = 1e-30
    factored: Flag = True
    weight_decay_mask: roles.Mask = None

    space = around(0.03, decay_rate=Range(0.5, 1.0))

    def _normalise(
        self, decay: jax.Array, g: jax.Array, v_row: jax.Array, v_col: jax.Array, v: jax.Array
    ) -> tuple[jax.Array, ...]:
        g = bounded(g)
        square = g**2 + jnp.maximum(self.eps, TINY)
        if self.factored and g.ndim > 1 and sorted(g.shape)[-2] >= self.min_dim_size_to_factor:
            row, column = np.argsort(g.shape)[-2:].tolist()
            v_row = decay * v_row + (1 - decay) * square.mean(column)
            v_col = decay * v_col + (1 - decay) * square.mean(row)
            rows, columns = jnp.expand_dims(v_row, column), jnp.expand_dims(v_col, row)
            u = g / jnp.sqrt(rows) * jnp.sqrt(rows.mean(row, keepdims=True)) / jnp.sqrt(columns)
        else:
            v = decay * v + (1 - decay) * square
            u = g / jnp.sqrt(v)
        if self.clipping_threshold is not None:
            u /= jnp.maximum(1, norm(u) / math.sqrt(u.size) / self.clipping_threshold)
        return u, v_row, v_col, v

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        def update(
            grads: Tree, state: optax.FactoredState, params: Tree = None
        ) -> tuple[Tree, optax.FactoredState]:
            count = optax.safe_increment(state.count)
            decay = 1 - jnp.float32(jnp.maximum(count - self.decay_offset, 1)) ** -self.decay_rate
            normalise = functools.partial(self._normalise, decay)
            results = jax.tree.map(normalise, grads, state.v_row, state.v_col, state.v)
            directions, *moments = (_column(results, grads, n) for n in range(4))
            return directions, optax.FactoredState(count, *moments)

        factors = optax.scale_by_factored_rms(
            self.factored, min_dim_size_to_factor=self.min_dim_size_to_factor
        )
        chain = [optax.GradientTransformation(factors.init, update)]
        if self.clipping_threshold is not None:
            chain.append(optax.identity())  # optax's state has its clipping here.
        chain.append(optax.scale_by_learning_rate(rate, flip_sign=False))
        if self.multiply_by_parameter_scale:
            chain.append(optax.scale_by_param_block_rms())
        if self.momentum is not None:
            chain.append(optax.ema(self.momentum, False, self.dtype_momentum))
        if self.weight_decay_rate is not None:
            mask = roles.decayed(self.layout, self.weight_decay_mask)
            chain.append(optax.add_decayed_weights(self.weight_decay_rate, mask))
        return optax.chain(*chain, optax.scale(-1))


def _column(results: Tree, like: Tree, place: int) -> Tree:
    """Picks one of the results of a function that was mapped over `like`."""
    return jax.tree.map(lambda _, result: result[place], like, results)
