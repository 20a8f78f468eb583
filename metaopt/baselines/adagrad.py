"""AdaGrad and RMSProp, which divide each entry of the gradient by its past size."""

from dataclasses import dataclass

import optax

from metaopt._util.limits import Decay, Flag, NonNegative
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import EPSILON, SECOND_MOMENT, Range, around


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
