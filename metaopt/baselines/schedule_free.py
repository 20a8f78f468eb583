"""Schedule-free AdamW, which averages its weights instead of decaying its rate."""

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
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, around

_LEAST_WEIGHTING_RATE = 1e-9  # Otherwise a warm-up from 0 would start the average with 0 / 0.


def counting_from_zero(schedule_free: optax.GradientTransformation) -> optax.GradientTransformation:
    """Weights each step in the average by its own rate. optax, counting from 1, takes the next."""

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
