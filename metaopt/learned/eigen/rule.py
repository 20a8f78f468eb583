"""The architecture of the shipped optimizer: a learned rule in each matrix's own eigenbasis.

For a matrix, in the basis of `eigenbasis`, with l and r the damped eigenvalues of its two sides:

    x = (fast momentum + a gradient + b slow momentum) * l^-p r^-q
    d = orthogonalised x * l^-s r^-t
    step = length * d / |d| + shrinkage * weights

Vectors take Adam's normalisation for d. `eigen_controller` sets everything else, for each tensor
and step. Theta starts at zero, which is already a working optimizer.
"""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.control import only_when
from metaopt._util.trees import Tree
from metaopt.learned.architecture import Architecture, Groups, Inputs
from metaopt.learned.eigen import controller
from metaopt.learned.eigen.basis import Side, Statistics
from metaopt.learned.eigen.controller import TINY, Feedback, Memory, Shaping, Sizes
from metaopt.learned.newton_schulz import orthogonalize_whitened
from metaopt.learned.tensors import Stacks, is_vector, sum_each

_EARLY_REFRESHES = 4
_CHEAP_SIDE = 128


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Inputs by outputs. Rank 3 is cut where it is squarest, since heads may be on either side."""
    if is_vector(shape):
        return 1, math.prod(shape)
    cuts = (1, 2) if len(shape) == 3 and shape[0] > 1 else (len(shape) - 1,)
    return min(((math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in cuts), key=sum)


@dataclasses.dataclass(frozen=True)
class Eigen(Architecture):
    """See `pretrained` for `step_size` and `weight_decay`.

    A side above `max_side` is not rotated. Nor is one above 128 that is `max_aspect` times the
    other or more, whose cost would dwarf the rest, except in a convolution's kernel.
    """

    ns_steps: int = 2
    refresh_every: int = 10
    max_side: int = 1024
    max_aspect: int = 4
    step_size: float = 1.0
    weight_decay: float = 0.0

    needs_num_steps: ClassVar[bool] = True
    pools_vectors: ClassVar[bool] = True
    mostly_products: ClassVar[bool] = True

    def init(self, key: jax.Array) -> Tree:
        return controller.first_theta()

    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        def one(param: jax.Array) -> Statistics:
            shape = _matrix_shape(param.shape)
            longest = 0 if is_vector(shape) else self.max_side
            if param.ndim < 4:
                longest = min(longest, max(_CHEAP_SIDE, self.max_aspect * min(shape) - 1))
            sides = (Side.start(length, 1 < length <= longest, param.dtype) for length in shape)
            return Statistics(*jnp.zeros((2, *shape), param.dtype), *sides)

        return stacks.map(one, params), Memory.start(stacks.count)

    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        stacks, count, horizon = inputs.stacks, inputs.iteration + 1, inputs.num_steps
        # Past the end of the run, the last step's rate holds.
        progress = jnp.minimum(inputs.iteration, horizon - 1) / horizon
        shapes = stacks.describe(lambda _, shape: _matrix_shape(shape)).T
        sums = stacks.map(_sizes, inputs.params, inputs.grads)
        sizes = Sizes(*jnp.float32(stacks.join_rows(sums)).T)
        memory, controls, shaping = controller.control(
            theta, state[1], sizes, shapes, count, progress, horizon, self.step_size
        )
        asked_decay = np.float32(shapes[0] > 1) * self.weight_decay * 2 * (1 - progress) / horizon
        controls = controls._replace(shrinkage=controls.shrinkage + asked_decay)
        rows = stacks.split_rows(jnp.concatenate([jnp.stack(controls), shaping]).T)
        steps, statistics, feedback = stacks.map(
            self._move, inputs.params, inputs.grads, state[0], rows
        )
        is_due = (count <= _EARLY_REFRESHES) | (count % self.refresh_every == 0)
        statistics = only_when(
            is_due, lambda old: stacks.map(Statistics.refreshed, old), statistics
        )
        feedback = jnp.float32(stacks.join_rows(feedback)).T
        return steps, (statistics, memory._replace(feedback=feedback))

    def _move(
        self, param: jax.Array, grad: jax.Array, old: Statistics, row: jax.Array
    ) -> tuple[jax.Array, Statistics, jax.Array]:
        """One tensor's step, its new statistics and its `Feedback`."""
        length, shrinkage, factor, *settings = row.astype(old.fast.dtype)
        s = Shaping(*settings)
        g = old.rotate_in(factor * grad.reshape(old.fast.shape))
        forgetting = s.value_forgetting, s.covariance_forgetting
        new = Statistics(
            old.fast + s.fast_forgetting * (g - old.fast),
            old.slow + s.slow_forgetting * (g - old.slow),
            old.left.observe(g, *forgetting),
            old.right.observe(g.T, *forgetting),
        )
        x = new.fast + s.slow_share * new.slow + s.gradient_share * g
        if is_vector(g.shape):
            whitening, logs = jax.lax.rsqrt(new.right.values + TINY), [jnp.zeros_like(g)] * 2
            x = x * whitening
        else:
            left, right = (jnp.log(side.values + s.damping) for side in (new.left, new.right))
            logs = jnp.broadcast_arrays(left[:, None], right)
            whitening = jnp.outer(jnp.exp(-s.left_before * left), jnp.exp(-s.right_before * right))
            x = x * whitening
            if x.shape[1] > 1:
                x = orthogonalize_whitened(x, self.ns_steps)
            x = x * jnp.outer(jnp.exp(-s.left_after * left), jnp.exp(-s.right_after * right))
        white = g * whitening
        agreements = [white * other * whitening for other in (g, old.fast, old.slow)]
        feedback = Feedback._make([*agreements, (new.fast * whitening) ** 2, *logs])
        sums = sum_each([x * x, *feedback])
        direction = new.rotate_out(x).reshape(param.shape)
        return length * jax.lax.rsqrt(sums[0] + TINY) * direction + shrinkage * param, new, sums[1:]


def _sizes(param: jax.Array, grad: jax.Array) -> jax.Array:
    return sum_each(Sizes(param * param, grad * grad, param * grad))
