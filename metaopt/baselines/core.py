"""The classic optimizers, with the signatures and defaults of google/learned_optimization."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from metaopt._util.limits import Decay, Flag, NonNegative
from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.factored import SM3 as SM3  # version 0.1.0 defined these two here
from metaopt.baselines.factored import Adafactor as Adafactor
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import EPSILON, MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around


@dataclass(frozen=True)
class SGD(Baseline):
    """Stochastic gradient descent.

        p <- p - lr g

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.

    Examples:
        >>> from metaopt.baselines import SGD
        >>> opt = SGD(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.51

    References:
        Robbins and Monro, A Stochastic Approximation Method, 1951.
    """

    learning_rate: Rate = 0.01

    accepts_complex = True
    space = around(0.3)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.sgd(rate, **self._others())


@dataclass(frozen=True)
class SGDM(SGD):
    """Gradient descent with momentum.

        m <- momentum m + g
        p <- p - lr m

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        momentum: The decay of the momentum m.

    Examples:
        >>> from metaopt.baselines import SGDM
        >>> opt = SGDM(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.06

    References:
        Polyak, Some Methods of Speeding up the Convergence of Iteration Methods, 1964.
    """

    momentum: Decay = 0.9

    space = around(0.1, momentum=MOMENTUM)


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
class RMSProp(Baseline):
    """The gradient, divided by each entry's root mean square gradient.

        v <- decay v + (1 - decay) g^2
        p <- p - lr g / sqrt(v + epsilon)

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        decay: The decay of v, the average squared gradient.
        epsilon: Added under the square root.
        momentum: The decay of a momentum over those steps.
        nesterov: Whether to use Nesterov momentum.

    Examples:
        >>> from metaopt.baselines import RMSProp
        >>> opt = RMSProp(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.37

    References:
        Tieleman and Hinton, Neural Networks for Machine Learning, lecture 6.5, 2012.
    """

    learning_rate: Rate = 0.01
    decay: Decay = 0.9
    epsilon: NonNegative = 1e-8
    momentum: Decay = 0.0
    nesterov: Flag = False

    space = around(0.01, decay=SECOND_MOMENT, epsilon=EPSILON)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.rmsprop(rate, eps=self.epsilon, **self._others("epsilon"))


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
class Fromage(Baseline):
    """Moves each tensor by the fraction lr of its norm.

        p <- (p - lr g |p| / |g|) / sqrt(1 + lr^2)

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        min_norm: A floor under both norms.

    Examples:
        >>> from metaopt.baselines import Fromage
        >>> opt = Fromage(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.72

    References:
        Bernstein et al., On the Distance between Two Neural Networks and the Stability of Learning,
            2020.
    """

    learning_rate: Rate
    min_norm: NonNegative = 1e-6

    space = around(0.03)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.fromage(rate, self.min_norm)


@dataclass(frozen=True)
class Lars(Baseline):
    """Momentum SGD with a trust ratio for each tensor.

        u = g + weight_decay p
        m <- momentum m + lr trust_coefficient u |p| / (|u| + eps)
        p <- p - m

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        weight_decay: The multiple of the weights that joins the gradient. With a layout, vectors
            are spared.
        weight_decay_mask: Which tensors are decayed: a tree of booleans, or a function that gives
            one.
        trust_coefficient: Multiplies the ratio of the norms.
        eps: Added to the denominator.
        trust_ratio_mask: Which tensors get a trust ratio.
        momentum: The decay of the momentum m.
        nesterov: Whether to use Nesterov momentum.
        min_norm: Ignored.

    Examples:
        >>> from metaopt.baselines import Lars
        >>> opt = Lars(10.0)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.94

    References:
        You et al., Large Batch Training of Convolutional Networks, 2017.
    """

    learning_rate: Rate
    weight_decay: NonNegative = 0.0
    weight_decay_mask: roles.Mask = True
    trust_coefficient: NonNegative = 0.001
    eps: NonNegative = 0.0
    trust_ratio_mask: roles.Mask = True
    momentum: Decay = 0.9
    nesterov: Flag = False
    min_norm: NonNegative = 1e-6

    space = around(3.0, momentum=MOMENTUM, weight_decay=Range(1e-6, 1e-2))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.lars(rate, **self._with_decay_mask("weight_decay_mask", "min_norm"))


@dataclass(frozen=True)
class Lamb(Baseline):
    """Adam with a trust ratio for each tensor.

        u = Adam's direction + weight_decay p
        p <- p - lr u |p| / |u|

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        eps_root: Added under the square root.
        weight_decay: The multiple of the weights in u. With a layout, vectors are spared.
        mask: Which tensors are decayed: a tree of booleans, or a function that gives one.

    Examples:
        >>> from metaopt.baselines import Lamb
        >>> opt = Lamb(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.73

    References:
        You et al., Large Batch Optimization for Deep Learning: Training BERT in 76 Minutes, 2020.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-6
    eps_root: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    mask: roles.Mask = None

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.lamb(rate, **self._with_decay_mask("mask"))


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
        # As optax.radam, which takes the root of a negative number in the branch that it discards.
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
class AdaGrad(Baseline):
    """The gradient, divided by the root of each entry's sum of squared gradients.

        v <- v + g^2
        p <- p - lr g / sqrt(v + eps)

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        initial_accumulator_value: Where v starts.
        eps: Added under the square root.

    Examples:
        >>> from metaopt.baselines import AdaGrad
        >>> opt = AdaGrad(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.78

    References:
        Duchi et al., Adaptive Subgradient Methods for Online Learning and Stochastic Optimization,
            2011.
    """

    learning_rate: Rate
    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7

    space = around(0.3, initial_accumulator_value=Range(1e-6, 1.0))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.adagrad(rate, **self._others())
