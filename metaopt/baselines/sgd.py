"""Gradient descent, with and without momentum."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import optax

from metaopt._util.limits import Decay, NonNegative
from metaopt.base import Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, Range, around

_ALGOPERF_SCHEDULE_SHARE = 0.75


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
