"""The classic optimizers, with the signatures and defaults of google/learned_optimization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from metaopt._util.limits import Decay, Flag, NonNegative
from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import EPSILON, MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around


@dataclass(frozen=True)
class SGD(Baseline):
    """p <- p - lr g."""

    learning_rate: Rate = 0.01

    accepts_complex = True
    space = around(0.3)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.sgd(rate, **self._others())


@dataclass(frozen=True)
class SGDM(SGD):
    """m <- momentum m + g; p <- p - lr m (Polyak, 1964)."""

    momentum: Decay = 0.9

    space = around(0.1, momentum=MOMENTUM)


@dataclass(frozen=True)
class Adam(Baseline):
    """p <- p - lr m / (sqrt(v + epsilon_root) + epsilon), bias-corrected (Kingma and Ba, 2015)."""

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
    """Adam, with a rate that is interpolated between knots and flat outside them."""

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
    """p <- p - lr g / sqrt(v + epsilon) (Tieleman and Hinton, 2012)."""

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
    """Adam with the variance of g - m in place of g's second moment (Zhuang et al., 2020)."""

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
    """Adam, and p <- p - lr weight_decay p (Loshchilov and Hutter, 2019)."""

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0
    mu_dtype: DTypeLike | None = None
    weight_decay: NonNegative = 1e-4
    mask: roles.Mask = None

    accepts_complex = True
    space = around(0.01, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.adamw(rate, **self._with_decay_mask("mask"))


@dataclass(frozen=True)
class Fromage(Baseline):
    """Moves each tensor by the fraction lr of its norm (Bernstein et al., 2020)."""

    learning_rate: Rate
    min_norm: NonNegative = 1e-6

    space = around(0.03)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.fromage(rate, self.min_norm)


@dataclass(frozen=True)
class Lars(Baseline):
    """Momentum SGD with a trust ratio per tensor (You et al., 2017). `min_norm` is ignored."""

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
    """Adam with a trust ratio per tensor (You et al., 2020)."""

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
    """Adam, rectified while its variance estimate is young (Liu et al., 2020)."""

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
    """Adam with an additive second-moment update (Zaheer et al., 2018)."""

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-3

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, eps=Range(1e-8, 1e-2))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.yogi(rate, **self._others())


@dataclass(frozen=True)
class AdaGrad(Baseline):
    """p <- p - lr g / sqrt(the sum of g^2 so far) (Duchi et al., 2011)."""

    learning_rate: Rate
    initial_accumulator_value: NonNegative = 0.1
    eps: NonNegative = 1e-7

    space = around(0.3, initial_accumulator_value=Range(1e-6, 1.0))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.adagrad(rate, **self._others())
