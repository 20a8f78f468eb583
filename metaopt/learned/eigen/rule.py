"""The step of `eigen`: a learned rule in each matrix's own eigenbasis.

With g the gradient in that basis, and `left` and `right` the damped eigenvalues of its two sides:

    momentum  = fast + slow_share slow + gradient_share g
    whitening = left^-left_before right^-right_before
    direction = orthogonalize(momentum whitening) left^-left_after right^-right_after
    step      = length direction / |direction| + shrinkage weights

A vector's direction is its momentum with Adam's normalisation. `controller` sets every other name
here, for each tensor and step, from the `Feedback` of the step before.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._cpu.sums import sum_each
from metaopt._rules.buckets import Bucketed, Buckets, Leaf, is_vector
from metaopt._rules.newton_schulz import orthogonalize_whitened
from metaopt._util.control import only_when
from metaopt._util.limits import NonNegative
from metaopt._util.trees import Tree
from metaopt.layout import Layout, is_declared
from metaopt.learned.architecture import Architecture, Depth, Inputs, Width, views
from metaopt.learned.eigen import controller
from metaopt.learned.eigen.basis import Side, Statistics
from metaopt.learned.eigen.controller import Controls, Memory, Shaping
from metaopt.learned.eigen.signals import TINY, Feedback, Sizes, Time
from metaopt.learned.overflow import without_overflow

_EARLY_REFRESHES = 4
_REFRESHES_PER_REPAIR = 10
_CHEAP_SIDE = 128


class EigenState(NamedTuple):
    """The state of `eigen` for a whole model."""

    statistics: Bucketed
    """The `Statistics` of each tensor."""
    memory: Memory
    """The controller's memory of the run."""
    idle: Bucketed
    """A mask of each matrix's entries that have never had a gradient. A vector has None."""


@dataclasses.dataclass(frozen=True)
class Eigen(Architecture):
    """A learned rule in each matrix's eigenbasis: the architecture of `pretrained@1`.

    Theta has 109 entries and starts at zero, which is already a working optimizer. The state of a
    square matrix is 6 floats and a byte for each parameter.

    Args:
        ns_steps: The number of Newton-Schulz steps.
        refresh_every: The number of steps between two decompositions.
        max_side: The longest side of a matrix that is rotated.
        max_aspect: A side above 128 is not rotated if it is this many times the other or more,
            since its cost would dwarf the rest. Convolutions are exempt.
        step_size: A factor on the steps.
        weight_decay: A decay on top of its own. At 1, a matrix shrinks by a factor of e in the run.
    """

    ns_steps: Depth = 2
    refresh_every: Width = 10
    max_side: Width = 1024
    max_aspect: Width = 4
    step_size: NonNegative = 1.0
    weight_decay: NonNegative = 0.0

    needs_num_steps: ClassVar[bool] = True
    pools_vectors: ClassVar[bool] = True
    mostly_products: ClassVar[bool] = True
    recipe_defaults: ClassVar = {**Architecture.recipe_defaults, "sigma": 0.1, "outer_rate": 0.04}

    def _leaves(self, layout: Layout | None, params: Tree) -> list[Leaf]:
        # Without a layout, buckets follow the stored shapes, as they do in format 1 checkpoints.
        declared = is_declared(layout)
        return [Leaf(v, True, None if declared else v.shape) for v in views(layout, params)]

    def init(self, key: jax.Array) -> Tree:
        return controller.first_theta()

    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> EigenState:
        def start_one(param: jax.Array) -> tuple[Statistics, jax.Array | None]:
            shape = math.prod(param.shape[:-1]), param.shape[-1]
            longest = 0 if is_vector(shape) else self.max_side
            if param.ndim < 4:
                longest = min(longest, max(_CHEAP_SIDE, self.max_aspect * min(shape) - 1))
            left, right = (Side.start(n, 1 < n <= longest, param.dtype) for n in shape)
            fast, slow = jnp.zeros((2, *shape), param.dtype)
            idle = None if is_vector(shape) else jnp.ones(param.shape, bool)
            return Statistics(fast, slow, left, right), idle

        statistics, idle = buckets.map(start_one, params)
        return EigenState(statistics, Memory.start(buckets.count), idle)

    def step(self, theta: Tree, state: EigenState, inputs: Inputs) -> tuple[Bucketed, EigenState]:
        buckets, horizon = inputs.buckets, inputs.num_steps
        # Past the end of the run, the last step's rate holds.
        progress = jnp.minimum(inputs.iteration, horizon - 1) / horizon
        time = Time(inputs.iteration + 1, progress, horizon)

        shapes = buckets.describe(lambda view: (view.inputs, view.outputs)).T
        sums = buckets.join_rows(buckets.map(_sizes, inputs.params, inputs.grads))
        sizes = Sizes(*jnp.float32(sums).T)
        memory, controls, shaping = controller.control(
            theta, state.memory, sizes, shapes, time, self.step_size
        )
        decay = np.float32(shapes[0] > 1) * self.weight_decay * 2 * (1 - progress) / horizon
        rows = buckets.split_rows(jnp.concatenate([decay[None], jnp.stack(controls), shaping]).T)

        steps, statistics, idle, feedback = buckets.map(
            self._step_tensor, inputs.params, inputs.grads, state.statistics, state.idle, rows
        )
        memory = memory._replace(feedback=jnp.float32(buckets.join_rows(feedback)).T)
        return steps, EigenState(self._refresh(buckets, statistics, time.step), memory, idle)

    def _step_tensor(
        self,
        param: jax.Array,
        grad: jax.Array,
        old: Statistics,
        idle: jax.Array | None,
        row: jax.Array,
    ) -> tuple[jax.Array, Statistics, jax.Array | None, jax.Array]:
        """Returns a tensor's step, its new statistics and idle entries, and its `Feedback`."""
        decay, *values = row.astype(old.fast.dtype)
        controls = Controls(*values[: len(Controls._fields)])
        shaping = Shaping(*values[len(Controls._fields) :])

        grad = without_overflow(grad)
        g = old.rotate_in(controls.gradient_factor * grad.reshape(old.fast.shape))
        new = _observe(old, g, shaping)
        momentum = new.fast + shaping.slow_share * new.slow + shaping.gradient_share * g
        if is_vector(g.shape):
            log_left = log_right = jnp.zeros_like(g)
            whitening = jax.lax.rsqrt(new.right.values + TINY)[None]
            direction = momentum * whitening
        else:
            log_left = jnp.log(new.left.values + shaping.damping)[:, None]
            log_right = jnp.log(new.right.values + shaping.damping)[None]
            left = _powers(log_left, shaping.left_before, shaping.left_after)
            right = _powers(log_right, shaping.right_before, shaping.right_after)
            whitening = left[0] * right[0]
            direction = self._orthogonalize(momentum * whitening) * (left[1] * right[1])

        feedback = _feedback(g, old, new, whitening, log_left, log_right)
        sums = sum_each([direction * direction, *feedback])
        scale = controls.length * jax.lax.rsqrt(sums[0] + TINY)
        step = scale * new.rotate_out(direction).reshape(param.shape)
        step += (controls.shrinkage + decay) * param
        if idle is not None:
            idle &= grad == 0
            step = jnp.where(idle, decay * param, step)
        return step, new, idle, sums[1:]

    def _orthogonalize(self, matrix: jax.Array) -> jax.Array:
        return orthogonalize_whitened(matrix, self.ns_steps) if matrix.shape[1] > 1 else matrix

    def _refresh(self, buckets: Buckets, statistics: Bucketed, step: jax.Array) -> Bucketed:
        """Gives the matrices new bases when those are due."""
        needs_repair = step % (_REFRESHES_PER_REPAIR * self.refresh_every) == 0

        def refresh(old: Statistics) -> Statistics:
            if old.left.basis is None and old.right.basis is None:
                return old
            return only_when(needs_repair, Statistics.repaired, old.refreshed())

        is_due = (step <= _EARLY_REFRESHES) | (step % self.refresh_every == 0)
        return only_when(is_due, lambda old: buckets.map(refresh, old), statistics)


def _sizes(param: jax.Array, grad: jax.Array) -> jax.Array:
    grad = without_overflow(grad)
    return sum_each(Sizes(param * param, grad * grad, param * grad))


def _observe(old: Statistics, g: jax.Array, shaping: Shaping) -> Statistics:
    """Moves both momenta, and both sides' covariances and eigenvalues."""
    alphas = shaping.eigenvalue_alpha, shaping.covariance_alpha
    return Statistics(
        fast=old.fast + shaping.fast_alpha * (g - old.fast),
        slow=old.slow + shaping.slow_alpha * (g - old.slow),
        left=old.left.observe(g, *alphas),
        right=old.right.observe(g.T, *alphas),
    )


def _powers(log_values: jax.Array, *powers: ArrayLike) -> jax.Array:
    """Returns values^-p for each p, stacked, so that they compile as one kernel."""
    return jnp.exp(-(jnp.stack(powers).reshape(-1, *[1] * log_values.ndim) * log_values[None]))


def _feedback(
    g: jax.Array,
    old: Statistics,
    new: Statistics,
    whitening: jax.Array,
    log_left: jax.Array,
    log_right: jax.Array,
) -> Feedback:
    """Returns the terms of each sum, entry by entry."""
    white = g * whitening
    return Feedback(
        gradient_squared=white * g * whitening,
        gradient_by_fast=white * old.fast * whitening,
        gradient_by_slow=white * old.slow * whitening,
        fast_squared=(new.fast * whitening) ** 2,
        log_left=jnp.broadcast_to(log_left, g.shape),
        log_right=jnp.broadcast_to(log_right, g.shape),
    )
