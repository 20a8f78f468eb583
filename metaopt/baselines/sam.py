"""Sharpness-aware minimization, which takes its gradient a short way uphill."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from metaopt._util.limits import NonNegative
from metaopt._util.trees import Tree
from metaopt.baselines.adam import AdamW
from metaopt.baselines.spaces import Range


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
