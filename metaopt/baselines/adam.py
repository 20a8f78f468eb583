"""Adam, and the variants that change its two moments or its weight decay."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from metaopt._util.limits import Decay, NonNegative
from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import EPSILON, MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around


@dataclass(frozen=True)
class Adam(Baseline):
    """Momentum, divided by each entry's root mean square gradient.

        m <- beta1 m + (1 - beta1) g
        v <- beta2 v + (1 - beta2) g^2
        p <- p - lr m^ / (sqrt(v^ + epsilon_root) + epsilon)

    m^ and v^ are m and v, corrected for their start at zero.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        beta1: The decay of m, the average gradient.
        beta2: The decay of v, the average squared gradient.
        epsilon: Added to the denominator.
        epsilon_root: Added under the square root.

    Examples:
        >>> from metaopt.baselines import Adam
        >>> opt = Adam(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Kingma and Ba, Adam: A Method for Stochastic Optimization, 2015.
    """

    learning_rate: Rate = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: NonNegative = 1e-8
    epsilon_root: NonNegative = 1e-8

    accepts_complex = True
    space = around(0.01, beta1=MOMENTUM, beta2=SECOND_MOMENT, epsilon=EPSILON)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.adam(rate, self.beta1, self.beta2, self.epsilon, self.epsilon_root)


@dataclass(frozen=True)
class PiecewiseLinearAdam(Baseline):
    """`Adam`, with a rate that is interpolated between knots and flat outside them.

    Args:
        times: The steps of the knots, increasing.
        lrs: The rate at each knot.
        beta1: The decay of m, the average gradient.
        beta2: The decay of v, the average squared gradient.
        epsilon: Added to the denominator.
        epsilon_root: Added under the square root.

    Examples:
        >>> from metaopt.baselines import PiecewiseLinearAdam
        >>> opt = PiecewiseLinearAdam(times=(0, 2), lrs=(0.2, 0.0))
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Kingma and Ba, Adam: A Method for Stochastic Optimization, 2015.
    """

    times: Sequence[Scalar] = (10000, 20000)
    lrs: Sequence[Scalar] = (1e-4, 1e-5)
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: NonNegative = 1e-8
    epsilon_root: NonNegative = 1e-8

    accepts_complex = True
    space = Adam.space

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rate()

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        return {"times": (0, 0.05 * num_steps, num_steps), "lrs": (0.0, learning_rate, 0.0)}

    def _rate(self) -> schedules.Schedule:
        return schedules.PiecewiseLinear(self.times, self.lrs)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.adam(rate, self.beta1, self.beta2, self.epsilon, self.epsilon_root)


@dataclass(frozen=True)
class AdamW(Baseline):
    """Adam with decoupled weight decay.

        m <- b1 m + (1 - b1) g
        v <- b2 v + (1 - b2) g^2
        p <- p - lr (m^ / (sqrt(v^ + eps_root) + eps) + weight_decay p)

    m^ and v^ are m and v, corrected for their start at zero.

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
        >>> from metaopt.baselines import AdamW
        >>> opt = AdamW(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Loshchilov and Hutter, Decoupled Weight Decay Regularization, 2019.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: DTypeLike | None = None
    weight_decay: NonNegative = 1e-4
    mask: roles.Mask = None
    outer_rate_factor: NonNegative | None = field(default=None, kw_only=True)

    accepts_complex = True
    space = around(0.01, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)
    _nesterov = False

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        adam = self.b1, self.b2, self.eps, self.eps_root, self.mu_dtype
        return optax.chain(
            optax.scale_by_adam(*adam, nesterov=self._nesterov),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout, self.mask)),
            optax.scale_by_learning_rate(rate),
        )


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
class AdaBelief(Baseline):
    """Adam, with the gradient's variance in place of its second moment.

        m <- b1 m + (1 - b1) g
        v <- b2 v + (1 - b2) (g - m)^2 + eps_root
        p <- p - lr m^ / (sqrt(v^) + eps)

    m^ and v^ are m and v, corrected for their start at zero.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the variance.
        eps: Added to the denominator.
        eps_root: Added to v at each step.

    Examples:
        >>> from metaopt.baselines import AdaBelief
        >>> opt = AdaBelief(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.65

    References:
        Zhuang et al., AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients,
            2020.
    """

    learning_rate: Rate = 0.01
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16

    space = around(0.01, b1=MOMENTUM, b2=SECOND_MOMENT)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.adabelief(rate, **self._others())


@dataclass(frozen=True)
class RAdam(Baseline):
    """Adam, rectified while its estimate of v rests on few steps.

        p <- p - lr r m^ / (sqrt(v^ + eps_root) + eps)   if rho >= threshold and rho > 4
        p <- p - lr m^                                   before that

    rho is the number of steps that v averages in effect, and r(rho) rises to 1. m^ and v^ are m and
    v, corrected for their start at zero.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        eps_root: Added under the square root.
        threshold: The least rho at which v is used.

    Examples:
        >>> from metaopt.baselines import RAdam
        >>> opt = RAdam(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.46

    References:
        Liu et al., On the Variance of the Adaptive Learning Rate and Beyond, 2020.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    threshold: NonNegative = 5.0

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        # This equals optax.radam, which has a NaN in the branch that it discards.
        def update(
            grads: Tree, state: optax.ScaleByAdamState, params: Tree = None
        ) -> tuple[Tree, optax.ScaleByAdamState]:
            adam, state = moments.update(grads, state)
            longest, power = 2 / (1 - self.b2) - 1, self.b2**state.count
            rho = longest - 2 * state.count * power / (1 - power)
            is_tractable = (rho >= self.threshold) & (rho > 4)
            rho, longest = (jnp.where(is_tractable, length, 5) for length in (rho, longest))
            r = jnp.sqrt((rho - 4) * (rho - 2) * longest / ((longest - 4) * (longest - 2) * rho))
            momentum = optax.tree.bias_correction(state.mu, self.b1, state.count)
            return optax.tree.where(is_tractable, optax.tree.scale(r, adam), momentum), state

        moments = optax.scale_by_adam(self.b1, self.b2, self.eps, self.eps_root)
        radam = optax.GradientTransformation(moments.init, update)
        return optax.chain(radam, optax.scale_by_learning_rate(rate))


@dataclass(frozen=True)
class Yogi(Baseline):
    """Adam, with a second moment that changes additively.

        v <- v - (1 - b2) sign(v - g^2) g^2
        p <- p - lr m^ / (sqrt(v^) + eps)

    m^ and v^ are m and v, corrected for their start at zero.

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.

    Examples:
        >>> from metaopt.baselines import Yogi
        >>> opt = Yogi(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Zaheer et al., Adaptive Methods for Nonconvex Optimization, 2018.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-3

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, eps=Range(1e-8, 1e-2))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.yogi(rate, **self._others())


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
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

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
    outer_rate_factor: NonNegative | None = field(default=None, kw_only=True)

    space = around(
        0.01,
        b1=MOMENTUM,
        b2=SECOND_MOMENT,
        b3=Range(0.99, 0.9999, is_decay=True),
        alpha=Range(1.0, 10.0),
    )

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.chain(
            optax.contrib.scale_by_ademamix(self.b1, self.b2, self.b3, self.alpha, self.eps),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout)),
            optax.scale_by_learning_rate(rate),
        )
