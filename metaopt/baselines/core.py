"""The classic optimizers, with the signatures and defaults of google/learned_optimization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from metaopt._util.errors import check_fraction
from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines import schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.spaces import EPSILON, MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around


@dataclass(frozen=True)
class SGD(Baseline):
    """p <- p - lr g."""

    learning_rate: Any = 0.01

    accepts_complex = True
    space = around(0.3)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.sgd(rate, **self._others())


@dataclass(frozen=True)
class SGDM(SGD):
    """m <- momentum m + g; p <- p - lr m (Polyak, 1964)."""

    momentum: Scalar = 0.9

    space = around(0.1, momentum=MOMENTUM)


@dataclass(frozen=True)
class Adam(Baseline):
    """p <- p - lr m / (sqrt(v + epsilon_root) + epsilon), bias-corrected (Kingma and Ba, 2015)."""

    learning_rate: Any = 0.01
    beta1: Scalar = 0.9
    beta2: Scalar = 0.999
    epsilon: Scalar = 1e-8
    epsilon_root: Scalar = 1e-8

    accepts_complex = True
    space = around(0.01, beta1=MOMENTUM, beta2=SECOND_MOMENT, epsilon=EPSILON)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.adam(rate, self.beta1, self.beta2, self.epsilon, self.epsilon_root)


@dataclass(frozen=True)
class PiecewiseLinearAdam(Baseline):
    """Adam, with a rate that is interpolated between knots and flat outside them."""

    times: Sequence[Scalar] = (10000, 20000)
    lrs: Sequence[Scalar] = (1e-4, 1e-5)
    beta1: Scalar = 0.9
    beta2: Scalar = 0.999
    epsilon: Scalar = 1e-8
    epsilon_root: Scalar = 1e-8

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

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.adam(rate, self.beta1, self.beta2, self.epsilon, self.epsilon_root)


@dataclass(frozen=True)
class RMSProp(Baseline):
    """p <- p - lr g / sqrt(v + epsilon) (Tieleman and Hinton, 2012)."""

    learning_rate: Any = 0.01
    decay: Scalar = 0.9
    epsilon: Scalar = 1e-8
    momentum: Scalar = 0.0
    nesterov: bool = False

    space = around(0.01, decay=SECOND_MOMENT, epsilon=EPSILON)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.rmsprop(rate, eps=self.epsilon, **self._others("epsilon"))


@dataclass(frozen=True)
class AdaBelief(Baseline):
    """Adam with the variance of g - m in place of g's second moment (Zhuang et al., 2020)."""

    learning_rate: Any = 0.01
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-16
    eps_root: Scalar = 1e-16

    space = around(0.01, b1=MOMENTUM, b2=SECOND_MOMENT)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.adabelief(rate, **self._others())


@dataclass(frozen=True)
class AdamW(Baseline):
    """Adam, and p <- p - lr weight_decay p (Loshchilov and Hutter, 2019)."""

    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    eps_root: Scalar = 0.0
    mu_dtype: Any = None
    weight_decay: Scalar = 1e-4
    mask: Any = None

    accepts_complex = True
    space = around(0.01, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.adamw(rate, **self._others())


@dataclass(frozen=True)
class Fromage(Baseline):
    """Moves each tensor by the fraction lr of its norm (Bernstein et al., 2020)."""

    learning_rate: Any
    min_norm: Scalar = 1e-6

    space = around(0.03)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.fromage(rate, self.min_norm)


@dataclass(frozen=True)
class Lars(Baseline):
    """Momentum SGD with a trust ratio per tensor (You et al., 2017). `min_norm` is ignored."""

    learning_rate: Any
    weight_decay: Scalar = 0.0
    weight_decay_mask: Any = True
    trust_coefficient: Scalar = 0.001
    eps: Scalar = 0.0
    trust_ratio_mask: Any = True
    momentum: Scalar = 0.9
    nesterov: bool = False
    min_norm: Scalar = 1e-6

    space = around(3.0, momentum=MOMENTUM, weight_decay=Range(1e-6, 1e-2))

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.lars(rate, **self._others("min_norm"))


@dataclass(frozen=True)
class Lamb(Baseline):
    """Adam with a trust ratio per tensor (You et al., 2020)."""

    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-6
    eps_root: Scalar = 0.0
    weight_decay: Scalar = 0.0
    mask: Any = None

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.lamb(rate, **self._others())


@dataclass(frozen=True)
class RAdam(Baseline):
    """Adam, rectified while its variance estimate is young (Liu et al., 2020)."""

    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    eps_root: Scalar = 0.0
    threshold: Scalar = 5.0

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.radam(rate, **self._others())


@dataclass(frozen=True)
class SM3(Baseline):
    """AdaGrad with one accumulator per slice of each axis (Anil et al., 2019)."""

    learning_rate: Any
    momentum: Scalar = 0.9
    b2: Scalar = 1.0

    space = around(0.1, momentum=MOMENTUM)
    _special_checks: ClassVar = {"b2": check_fraction}

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        sm3 = optax.scale_by_sm3(self.momentum, self.b2)

        # optax's rule fails on scalars.
        def init(params: Tree) -> optax.OptState:
            return sm3.init(jax.tree.map(jnp.atleast_1d, params))

        def update(grad: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Any]:
            steps, state = sm3.update(jax.tree.map(jnp.atleast_1d, grad), state)
            return jax.tree.map(lambda step, like: step.reshape(like.shape), steps, grad), state

        on_vectors = optax.GradientTransformation(init, update)
        return optax.chain(on_vectors, optax.scale_by_learning_rate(rate))


@dataclass(frozen=True)
class Yogi(Baseline):
    """Adam with an additive second-moment update (Zaheer et al., 2018)."""

    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-3

    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, eps=Range(1e-8, 1e-2))

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.yogi(rate, **self._others())


@dataclass(frozen=True)
class Adafactor(Baseline):
    """Row and column second moments, and steps relative to RMS(p) (Shazeer and Stern, 2018)."""

    learning_rate: Any
    min_dim_size_to_factor: int = 128
    decay_rate: Scalar = 0.8
    decay_offset: int = 0
    multiply_by_parameter_scale: bool = True
    clipping_threshold: Scalar | None = 1.0
    momentum: Scalar | None = None
    dtype_momentum: Any = jnp.float32
    weight_decay_rate: Scalar | None = None
    eps: Scalar = 1e-30
    factored: bool = True
    weight_decay_mask: Any = None

    space = around(0.03, decay_rate=Range(0.5, 1.0))
    _may_be_none = ("clipping_threshold", "momentum", "weight_decay_rate")

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.adafactor(rate, **self._others())


@dataclass(frozen=True)
class AdaGrad(Baseline):
    """p <- p - lr g / sqrt(the sum of g^2 so far) (Duchi et al., 2011)."""

    learning_rate: Any
    initial_accumulator_value: Scalar = 0.1
    eps: Scalar = 1e-7

    space = around(0.3, initial_accumulator_value=Range(1e-6, 1.0))

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.adagrad(rate, **self._others())
