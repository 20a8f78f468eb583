"""Prodigy, which estimates its own learning rate."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from metaopt._util.limits import Decay, NonNegative
from metaopt._util.trees import Tree
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, WEIGHT_DECAY, around


@dataclass(frozen=True)
class Prodigy(Baseline):
    """Adam at the rate lr d, where d is a growing estimate of the distance to the solution.

    d starts at 1e-6, and grows while the gradients agree with the way travelled from the start.

    Args:
        learning_rate: Multiplies the estimate. A number, a schedule, or a function of the step.
        b1: The decay of m, the average gradient.
        b2: The decay of v, the average squared gradient.
        eps: Added to the denominator.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.

    Examples:
        >>> from metaopt.baselines import Prodigy
        >>> opt = Prodigy()
        >>> state = opt.update(opt.init(0.0), 1.0)
        >>> print(f"{state.params:.0e}")
        -1e-06

    References:
        Mishchenko and Defazio, Prodigy: An Expeditiously Adaptive Parameter-Free Learner, 2024.
    """

    learning_rate: Rate = 1.0
    b1: Decay = 0.9
    b2: Decay = 0.999
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    space = around(1.0, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=WEIGHT_DECAY)

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        options = self._with_decay_mask("weight_decay_mask", "b1", "b2")
        prodigy = optax.contrib.prodigy(rate, (self.b1, self.b2), **options)

        def update(
            grad: Tree, state: optax.contrib.ProdigyState, params: Tree = None
        ) -> tuple[Tree, optax.contrib.ProdigyState]:
            # optax's estimate is 0 / 0 until a step has both a gradient and a rate above zero.
            # Until then it divides by a stand-in, so that no NaN reaches a meta-gradient either.
            is_idle = optax.tree.norm(prodigy.update(grad, state, params)[1].grad_sum, ord=1) == 0

            def if_idle(value: float, tree: Tree) -> Tree:
                return jax.tree.map(lambda leaf: jnp.where(is_idle, value, leaf), tree)

            stand_in = state._replace(grad_sum=if_idle(1.0, state.grad_sum))
            steps, new = prodigy.update(grad, stand_in, params)
            estimate = jnp.where(is_idle, state.estim_lr, new.estim_lr)
            new = new._replace(grad_sum=if_idle(0.0, new.grad_sum), estim_lr=estimate)
            return if_idle(0.0, steps), new

        return optax.GradientTransformation(prodigy.init, update)
