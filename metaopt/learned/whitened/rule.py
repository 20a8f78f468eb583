"""The step of `whitened`. For an (inputs, outputs) matrix W with gradient G:

    A    = P G / sqrt(v)              v: each column's average of G^2
    P    = E P E                      E = 1 + whitening_alpha (1 - B B' - damping P)
                                      B = (A - centering M) / sqrt(outputs)
    M    = M + alpha (A - M)
    D    = (1 + again P) orthogonalize(M + gradient_share A, sharpness)
    step = length D / |D| + decay W + pull lag          lag: W, less a running average of W

P tends to the inverse root of the covariance of G's rows, without any decomposition. Centering
keeps it from suppressing a direction in which the gradient persists. Vectors and embeddings have
no P and are not orthogonalised, and an embedding has a v for each row. `controller` sets every
other name, for each tensor and step.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from metaopt._cpu import loops
from metaopt._cpu.sums import sum_each_by_rows
from metaopt._util import facts
from metaopt._util.errors import MetaoptError
from metaopt._util.limits import Flag, NonNegative, Positive
from metaopt._util.trees import Tree
from metaopt.layout import Layout, View, read
from metaopt.learned.architecture import Architecture, Depth, Inputs, Width
from metaopt.learned.buckets import Bucketed, Buckets, Leaf, is_vector
from metaopt.learned.newton_schulz import orthogonalize_whitened
from metaopt.learned.overflow import without_overflow
from metaopt.learned.whitened import controller, whitening
from metaopt.learned.whitened.controller import Controls
from metaopt.learned.whitened.signals import TINY, Memory, Sums, Tensors, Time


class Statistics(NamedTuple):
    """One tensor's: M, lag, v and P."""

    momentum: jax.Array
    lag: jax.Array
    variance: jax.Array
    whitening: jax.Array | None


class WhitenedState(NamedTuple):
    statistics: Bucketed
    memory: Memory


@dataclasses.dataclass(frozen=True)
class Whitened(Architecture):
    """Whitened, orthogonalised momentum, whose settings a haiku network chooses for each tensor.

    Args:
        hidden_size: Of the network.
        network: Without it, theta is a constant for each setting and role.
        ns_steps: The number of Newton-Schulz steps.
        epochs: The passes over the training data in the whole run. Default: what the task states.
        fine_tuning: Whether the weights are trained already. Default: what the task states, or
            else a guess from the weights.
        step_size: Multiplies its steps.
        weight_decay: Beyond its own decay: at 1, a matrix shrinks by a factor of e over the run.
    """

    hidden_size: Width = 4
    network: Flag = True
    ns_steps: Depth = 2
    epochs: Positive | None = None
    fine_tuning: Flag | None = None
    step_size: NonNegative = 1.0
    weight_decay: NonNegative = 0.0

    needs_num_steps: ClassVar[bool] = True
    pools_vectors: ClassVar[bool] = True
    mostly_products: ClassVar[bool] = True
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **Architecture.recipe_defaults,
        "sigma": 0.1,
        "outer_rate": 0.03,
    }

    def kind(self, view: View) -> Hashable:
        return view.role == "embedding" and view.inputs > 1  # one row is pooled with the vectors

    @property
    def theta_mask(self) -> Callable[[Tree, WhitenedState], Tree] | None:
        if not self.network:
            return None
        return lambda theta, state: controller.in_use(theta, state.memory.regimes)

    def _leaves(self, layout: Layout | None, params: Tree) -> list[Leaf]:
        return [Leaf(view, True, self.kind(view)) for view in read(layout or Layout(), params)]

    def init(self, key: jax.Array) -> Tree:
        return controller.first_theta(key, self.hidden_size, self.network)

    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> WhitenedState:
        statistics, moments = buckets.map(_start_tensor, params, by_kind=True)
        stated = facts.stated()
        known = facts.Facts(
            stated.epochs if self.epochs is None else self.epochs,
            stated.fine_tuning if self.fine_tuning is None else self.fine_tuning,
        )
        memory = Memory.start(Tensors.of(buckets), buckets.join_rows(moments).T, known)
        return WhitenedState(statistics, memory)

    def step(
        self, theta: Tree, state: WhitenedState, inputs: Inputs
    ) -> tuple[Bucketed, WhitenedState]:
        if not isinstance(state, WhitenedState):
            raise MetaoptError(
                "This state is another optimizer's. To go on from one that version 1 of pretrained "
                "saved, use pretrained(version=1)."
            )
        buckets, tensors = inputs.buckets, Tensors.of(inputs.buckets)
        time = Time.of(inputs.iteration, inputs.num_steps)
        by_bucket = buckets.map(_sums, inputs.params, inputs.grads, state.statistics)
        sums = Sums(*jnp.float32(buckets.join_rows(by_bucket)).T)
        memory = state.memory.observe(tensors, sums)
        outputs = controller.outputs(theta, tensors, memory, time)
        c = controller.control(outputs, tensors, memory, time, self.step_size, self.weight_decay)
        rows = buckets.split_rows(jnp.stack(c.resting(sums.gradient_squared == 0), 1))
        # The step takes the gradient's place in memory.
        overwritten = list(zip(state.statistics, inputs.grads, strict=True))
        results, found = buckets.map(
            self._step_tensor, overwritten, inputs.params, rows, by_kind=True, in_place=True
        )
        statistics, steps = map(list, zip(*results, strict=True))
        momentum_share, promised = jnp.float32(buckets.join_rows(found)).T
        memory = memory._replace(
            coherence=jnp.log(momentum_share * (2 - c.alpha) / c.alpha + 0.1),
            promised=(1 - c.lag_alpha) * (memory.promised + jnp.abs(promised)),
            log_gain=controller.next_log_gain(outputs, memory, time),
        )
        return steps, WhitenedState(statistics, memory)

    def _step_tensor(
        self,
        is_embedding: bool,
        given: tuple[Statistics, jax.Array],
        param: jax.Array,
        row: jax.Array,
    ) -> tuple[tuple[Statistics, jax.Array], jax.Array]:
        old, grad = given[0], without_overflow(given[1])
        c, p = Controls(*row.astype(param.dtype)), old.whitening
        g = c.gradient_factor * grad.reshape(old.momentum.shape)
        squares = jnp.mean(g * g, int(is_embedding), keepdims=True)
        variance = old.variance + c.variance_alpha * (squares - old.variance)
        a = g * jax.lax.rsqrt(variance + c.damping**2)
        if p is not None:
            a = whitening.apply(p, a)
            p = whitening.update(p, a - c.centering * old.momentum, c.whitening_alpha, c.damping)
        momentum = old.momentum + c.alpha * (a - old.momentum)
        d = momentum + c.gradient_share * a
        if p is not None:
            d = orthogonalize_whitened(d, self.ns_steps, c.sharpness)
            d += c.again * whitening.apply(p, d)
        sums = sum_each_by_rows([a * a, momentum**2, d * d, g * d])
        power, momentum_power, d_squared, slope = sums
        factor = c.length * jax.lax.rsqrt(d_squared + TINY)
        step = factor * d.reshape(param.shape) + c.decay * param + c.pull * old.lag
        step = jnp.where((grad == 0) & (old.lag == 0), 0, step)  # it has never had a gradient
        step = loops.stored(step)
        new = Statistics(momentum, (1 - c.lag_alpha) * (old.lag - step), variance, p)
        found = jnp.stack([momentum_power / (power + TINY), factor * slope])
        return (new, step + c.asked_decay * param), found


def _start_tensor(is_embedding: bool, param: jax.Array) -> tuple[Statistics, jax.Array]:
    rows, columns = math.prod(param.shape[:-1]), param.shape[-1]
    is_plain = is_embedding or is_vector(param.shape)
    statistics = Statistics(
        momentum=jnp.zeros_like(param).reshape(rows, columns),
        lag=jnp.zeros_like(param),
        variance=jnp.zeros((rows, 1) if is_embedding else (1, columns), param.dtype),
        whitening=None if is_plain else whitening.start(rows, columns, param.dtype),
    )
    # Weights that a jitted function closes over would be summed while it compiles, very slowly.
    param = jax.lax.optimization_barrier(param)
    return statistics, sum_each_by_rows([param, param**2, param**4])


def _sums(param: jax.Array, grad: jax.Array, statistics: Statistics) -> jax.Array:
    grad = without_overflow(grad)  # here and in the step, since storing the result costs more
    return sum_each_by_rows(Sums(param * param, grad * grad, grad * param, grad * statistics.lag))
