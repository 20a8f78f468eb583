"""Fromage, LARS and LAMB, which size each tensor's step by the norm of its weights."""

from dataclasses import dataclass

import optax

from metaopt._util.limits import Decay, Flag, NonNegative
from metaopt.baselines import roles
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around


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
