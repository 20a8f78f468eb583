"""Recent optimizers that optax provides, or that are a few lines on top of it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metaopt._util.trees import Tree
from metaopt.base import Scalar
from metaopt.baselines import schedules
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.core import AdamW
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, Range, around

_ADAM_UPDATE_RMS = 0.2
_ALGOPERF_SCHEDULE_SHARE = 0.75


@dataclass(frozen=True)
class Muon(Baseline):
    """Orthogonalised Nesterov momentum (Jordan et al., 2024), sized like Adam's update.

    Every tensor of rank 2 or more is a matrix whose columns are its last axis. Vectors take Adam.
    """

    learning_rate: Any
    momentum: Scalar = 0.95
    weight_decay: Scalar = 0.0
    ns_steps: int = 5
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8

    space = around(0.02, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        def matrix_axes(leaf: jax.Array) -> Any:
            last = leaf.ndim - 1
            return (
                optax.contrib.MuonDimensionNumbers(tuple(range(last)), last) if last > 0 else None
            )

        return optax.contrib.muon(
            rate,
            beta=self.momentum,
            weight_decay=self.weight_decay,
            ns_steps=self.ns_steps,
            adam_b1=self.b1,
            adam_b2=self.b2,
            eps=self.eps,
            muon_weight_dimension_numbers=lambda params: jax.tree.map(matrix_axes, params),
            consistent_rms=_ADAM_UPDATE_RMS,
        )


@dataclass(frozen=True)
class NAdamW(AdamW):
    """AdamW with Nesterov momentum (Dozat, 2016)."""

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.nadamw(rate, **self._others())


@dataclass(frozen=True)
class Lion(Baseline):
    """p <- p - lr sign(b1 m + (1 - b1) g) (Chen et al., 2023)."""

    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.99
    weight_decay: Scalar = 1e-3
    mask: Any = None

    space = around(0.003, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=Range(1e-3, 1.0))

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.lion(rate, **self._others())


@dataclass(frozen=True)
class AdEMAMix(Baseline):
    """Adam with alpha times a second, slow momentum added (Pagliardini et al., 2024)."""

    learning_rate: Any
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    b3: Scalar = 0.9999
    alpha: Scalar = 5.0
    eps: Scalar = 1e-8
    weight_decay: Scalar = 0.0

    space = around(
        0.01,
        b1=MOMENTUM,
        b2=SECOND_MOMENT,
        b3=Range(0.99, 0.9999, is_decay=True),
        alpha=Range(1.0, 10.0),
    )

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.contrib.ademamix(rate, **self._others())


@dataclass(frozen=True)
class ScheduleFreeAdamW(Baseline):
    """Averaging in place of a decay (Defazio et al., 2024). Evaluate at `get_eval_params`."""

    learning_rate: Any = 0.0025
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    weight_decay: Scalar = 0.0

    averages_params = True
    space = around(0.03, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        return {"learning_rate": schedules.Constant(learning_rate, warmup_fraction=0.05)}

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        return optax.contrib.schedule_free_adamw(rate, **self._others())

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return optax.contrib.schedule_free_eval_params(rule_state, params)


@dataclass(frozen=True)
class Prodigy(Baseline):
    """Adam that estimates its own rate, which lr multiplies (Mishchenko and Defazio, 2024)."""

    learning_rate: Any = 1.0
    b1: Scalar = 0.9
    b2: Scalar = 0.999
    eps: Scalar = 1e-8
    weight_decay: Scalar = 0.0

    space = around(1.0, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        prodigy = optax.contrib.prodigy(rate, (self.b1, self.b2), **self._others("b1", "b2"))

        def update(grad: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
            steps, new = prodigy.update(grad, state, params)
            # optax's estimate is 0 / 0 until a step has both a gradient and a rate above zero.
            is_idle = optax.tree.norm(new.grad_sum, ord=1) == 0
            new = new._replace(estim_lr=jnp.where(is_idle, state.estim_lr, new.estim_lr))
            return jax.tree.map(lambda step: jnp.where(is_idle, 0, step), steps), new

        # The state keeps the first parameters, and must not share their buffers under donation.
        return optax.GradientTransformation(
            lambda p: prodigy.init(jax.tree.map(jnp.copy, p)), update
        )


@dataclass(frozen=True)
class SAM(AdamW):
    """AdamW on the gradient at p + rho g / |g| (Foret et al., 2021): two gradients a step."""

    rho: Scalar = 0.05

    accepts_complex = False
    gradients_per_step = 2
    space = AdamW.space | {"rho": Range(0.005, 0.2)}

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        def uphill(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            length = self.rho * jax.lax.rsqrt(optax.tree.norm(grad, squared=True) + 1e-24)
            return extra["grad_fn"](optax.tree.add_scale(params, length, grad)), state

        second_gradient = optax.GradientTransformationExtraArgs(optax.identity().init, uphill)
        return optax.chain(second_gradient, optax.adamw(rate, **self._others("rho")))


@dataclass(frozen=True)
class HeavyBall(Baseline):
    """Momentum SGD as AlgoPerf sets its targets (Dahl et al., 2023).

    Weight decay joins the gradient before the momentum. A rate given as a number warms up and
    then decays linearly, over the first three quarters of `num_steps`.
    """

    learning_rate: Any
    momentum: Scalar = 0.9
    weight_decay: Scalar = 0.0
    warmup_steps: Scalar | None = None
    end_factor: Scalar = 0.01
    decay_steps_factor: Scalar = 1.0

    space = around(0.1, momentum=MOMENTUM, weight_decay=Range(1e-7, 1e-3))
    _nesterov = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rate()

    @classmethod
    def scheduled(cls, learning_rate: Scalar, num_steps: Scalar) -> dict[str, Any]:
        return {"learning_rate": learning_rate}

    def _rate(self) -> Any:
        if callable(self.learning_rate):
            return self.learning_rate
        shape = self.warmup_steps, self.end_factor, self.decay_steps_factor
        return schedules.WarmupLinear(self.learning_rate, *shape)

    def _rule(self, rate: Any) -> optax.GradientTransformation:
        sgd = optax.sgd(rate, self.momentum, self._nesterov)
        return optax.chain(optax.add_decayed_weights(self.weight_decay), sgd)

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        if num_steps is not None and not callable(self.learning_rate):
            num_steps = jnp.floor(_ALGOPERF_SCHEDULE_SHARE * num_steps)
        return super().rule(num_steps)


@dataclass(frozen=True)
class Nesterov(HeavyBall):
    """`HeavyBall` with Nesterov momentum."""

    _nesterov = True
