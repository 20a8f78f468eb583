"""Recent optimizers that optax provides, or that are a few lines on top of it."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from metaopt._util import limits
from metaopt._util.limits import Decay, NonNegative
from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.core import AdamW
from metaopt.baselines.muon import Muon as Muon  # version 0.1.0 defined it here
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around

_ALGOPERF_SCHEDULE_SHARE = 0.75
_LEAST_WEIGHTING_RATE = 1e-9  # or a warm-up from 0 would start the average with 0 / 0


@dataclass(frozen=True)
class NAdamW(AdamW):
    """`AdamW` with Nesterov momentum: b1 m^ + (1 - b1) g^ takes the place of m^.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        eps_root: Added under the square root.
        mu_dtype: The dtype in which m is stored.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        mask: Which tensors are decayed: a tree of booleans, or a function that gives one.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

    Examples:
        >>> from metaopt.baselines import NAdamW
        >>> opt = NAdamW(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.64

    References:
        Dozat, Incorporating Nesterov Momentum into Adam, 2016.
    """

    _nesterov = True


@dataclass(frozen=True)
class Lion(Baseline):
    """The sign of the momentum.

        p <- p - lr (sign(b1 m + (1 - b1) g) + weight_decay p)
        m <- b2 m + (1 - b2) g

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The share of m in the direction.
        b2: The decay of m, the average gradient.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        mask: Which tensors are decayed: a tree of booleans, or a function that gives one.

    Examples:
        >>> from metaopt.baselines import Lion
        >>> opt = Lion(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Chen et al., Symbolic Discovery of Optimization Algorithms, 2023.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.99
    weight_decay: NonNegative = 1e-3
    mask: roles.Mask = None

    space = around(0.003, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=Range(1e-3, 1.0))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.lion(rate, **self._with_decay_mask("mask"))


@dataclass(frozen=True)
class AdEMAMix(Baseline):
    """Adam with a second, slow momentum.

        slow <- b3 slow + (1 - b3) g
        p <- p - lr ((m^ + alpha slow) / (sqrt(v^) + eps) + weight_decay p)

    m^ and v^ are m and v, corrected for their start at zero.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        b3: The decay of the slow momentum.
        alpha: Its weight.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.

    Examples:
        >>> from metaopt.baselines import AdEMAMix
        >>> opt = AdEMAMix(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Pagliardini et al., The AdEMAMix Optimizer: Better, Faster, Older, 2024.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    b3: Decay = 0.9999
    alpha: NonNegative = 5.0
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    space = around(
        0.01,
        b1=MOMENTUM,
        b2=SECOND_MOMENT,
        b3=Range(0.99, 0.9999, is_decay=True),
        alpha=Range(1.0, 10.0),
    )

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.contrib.ademamix(rate, **self._with_decay_mask("mask"))


def counting_from_zero(schedule_free: optax.GradientTransformation) -> optax.GradientTransformation:
    """optax counts from 1, and so weights each step in the average by the next step's rate."""

    def init(params: Tree) -> optax.contrib.ScheduleFreeState:
        return schedule_free.init(params)._replace(step_count=jnp.zeros((), jnp.int32))

    return schedule_free._replace(init=init)


@dataclass(frozen=True)
class ScheduleFreeAdamW(Baseline):
    """Averaging in place of a falling rate. Evaluate at `get_eval_params`, which gives x.

        z <- z - lr (g(p) / (sqrt(v^) + eps) + weight_decay p)
        x = the mean of z so far, each weighted by the square of the highest lr until then
        p = b1 x + (1 - b1) z

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The share of the average in the point where gradients are taken.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

    Examples:
        >>> from metaopt.baselines import ScheduleFreeAdamW
        >>> opt = ScheduleFreeAdamW(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{opt.get_eval_params(state):.2f}")
        0.81

    References:
        Defazio et al., The Road Less Scheduled, 2024.
    """

    learning_rate: Rate = 0.0025
    b1: Annotated[Decay, limits.number("above 0", lambda b1: b1 > 0)] = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    outer_rate_factor: NonNegative | None = field(default=None, kw_only=True)

    averages_params = True
    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        return {"learning_rate": schedules.Constant(learning_rate, warmup_fraction=0.05)}

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        adamw = optax.chain(
            optax.scale_by_rms(self.b2, self.eps, eps_in_sqrt=False, bias_correction=True),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)),
            optax.scale_by_learning_rate(rate),
        )

        def weighting_rate(step: jax.Array) -> jax.Array:
            return jnp.maximum(rate(step) if callable(rate) else rate, _LEAST_WEIGHTING_RATE)

        return counting_from_zero(optax.contrib.schedule_free(adamw, weighting_rate, self.b1))

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return optax.contrib.schedule_free_eval_params(rule_state, params)


@dataclass(frozen=True)
class Prodigy(Baseline):
    """Adam at the rate lr d, where d is a growing estimate of the distance to the solution.

    d starts at 1e-6, and grows while the gradients agree with the way travelled from the start.

    Args:
        learning_rate: Multiplies the estimate. A number, a schedule, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.

    Examples:
        >>> from metaopt.baselines import Prodigy
        >>> opt = Prodigy()
        >>> state = opt.update(opt.init(0.0), 1.0)
        >>> print(f"{state.params:.0e}")
        -1e-06

    References:
        Mishchenko and Defazio, Prodigy: An Expeditiously Adaptive Parameter-Free Learner, 2024.
    """

    learning_rate: Rate = 1.0
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    space = around(1.0, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        options = self._with_decay_mask("weight_decay_mask", "b1", "b2")
        prodigy = optax.contrib.prodigy(rate, (self.b1, self.b2), **options)

        def update(
            grad: Tree, state: optax.contrib.ProdigyState, params: Tree = None
        ) -> tuple[Tree, optax.contrib.ProdigyState]:
            # optax's estimate is 0 / 0 until a step has both a gradient and a rate above zero.
            # Until then it divides by a stand-in, so that no NaN reaches a meta-gradient either.
            is_idle = optax.tree.norm(prodigy.update(grad, state, params)[1].grad_sum, ord=1) == 0

            def if_idle(value: float, tree: Tree) -> Tree:
                return jax.tree.map(lambda leaf: jnp.where(is_idle, value, leaf), tree)

            stand_in = state._replace(grad_sum=if_idle(1.0, state.grad_sum))
            steps, new = prodigy.update(grad, stand_in, params)
            estimate = jnp.where(is_idle, state.estim_lr, new.estim_lr)
            new = new._replace(grad_sum=if_idle(0.0, new.grad_sum), estim_lr=estimate)
            return if_idle(0.0, steps), new

        return optax.GradientTransformation(prodigy.init, update)


@dataclass(frozen=True)
class SAM(AdamW):
    """`AdamW` on the gradient at p + rho g / |g|.

    It takes two gradients a step, so `update` needs `grad_fn`.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        eps_root: Added under the square root.
        mu_dtype: The dtype in which m is stored.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        mask: Which tensors are decayed: a tree of booleans, or a function that gives one.
        rho: How far uphill the second gradient is taken.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

    Examples:
        >>> from metaopt.baselines import SAM
        >>> opt = SAM(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params, grad_fn=lambda p: 2 * p)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Foret et al., Sharpness-Aware Minimization for Efficiently Improving Generalization, 2021.
    """

    rho: NonNegative = 0.05

    accepts_complex = False
    gradients_per_step = 2
    space = AdamW.space | {"rho": Range(0.005, 0.2)}

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        def uphill(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            length = self.rho * jax.lax.rsqrt(optax.tree.norm(grad, squared=True) + 1e-24)
            return extra["grad_fn"](optax.tree.add_scale(params, length, grad)), state

        second_gradient = optax.GradientTransformationExtraArgs(optax.identity().init, uphill)
        return optax.chain(second_gradient, super()._rule(rate))


@dataclass(frozen=True)
class HeavyBall(Baseline):
    """Momentum SGD as AlgoPerf sets its targets.

        m <- momentum m + g + weight_decay p
        p <- p - lr m

    A rate given as a number warms up and then decays linearly, over the first three quarters of
    `num_steps`.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        momentum: The decay of the momentum m.
        weight_decay: The multiple of the weights that joins the gradient. With a layout, vectors
            are spared.
        warmup_steps: The length of the warm-up. By default, 5% of the schedule.
        end_factor: The last rate, as a share of the peak.
        decay_steps_factor: The share of the steps after the warm-up over which the rate falls.

    Examples:
        >>> from metaopt.baselines import HeavyBall
        >>> opt = HeavyBall(0.1)
        >>> state = opt.init(1.0, num_steps=10)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.22

    References:
        Dahl et al., Benchmarking Neural Network Training Algorithms, 2023.
    """

    learning_rate: Rate
    momentum: Decay = 0.9
    weight_decay: NonNegative = 0.0
    warmup_steps: NonNegative | None = None
    end_factor: NonNegative = 0.01
    decay_steps_factor: NonNegative = 1.0

    space = around(0.1, momentum=MOMENTUM, weight_decay=Range(1e-7, 1e-3))
    _nesterov = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rate()

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        return {"learning_rate": learning_rate}

    def _rate(self) -> Rate:
        if callable(self.learning_rate):
            return self.learning_rate
        shape = self.warmup_steps, self.end_factor, self.decay_steps_factor
        return schedules.WarmupLinear(self.learning_rate, *shape)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        sgd = optax.sgd(rate, self.momentum, self._nesterov)
        return optax.chain(
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)), sgd
        )

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        if num_steps is not None and not callable(self.learning_rate):
            num_steps = jnp.floor(_ALGOPERF_SCHEDULE_SHARE * num_steps)
        return super().rule(num_steps)


@dataclass(frozen=True)
class Nesterov(HeavyBall):
    """`HeavyBall` with Nesterov momentum.

        u = g + weight_decay p
        m <- momentum m + u
        p <- p - lr (u + momentum m)

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        momentum: The decay of the momentum m.
        weight_decay: The multiple of the weights that joins the gradient. With a layout, vectors
            are spared.
        warmup_steps: The length of the warm-up. By default, 5% of the schedule.
        end_factor: The last rate, as a share of the peak.
        decay_steps_factor: The share of the steps after the warm-up over which the rate falls.

    Examples:
        >>> from metaopt.baselines import Nesterov
        >>> opt = Nesterov(0.1)
        >>> state = opt.init(1.0, num_steps=10)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.03

    References:
        Dahl et al., Benchmarking Neural Network Training Algorithms, 2023.
    """

    _nesterov = True
