"""Lion, which steps by the sign of the momentum."""

from dataclasses import dataclass, field

import optax

from metaopt._util.limits import Decay, NonNegative
from metaopt.baselines import roles
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.schedules import Rate
from metaopt.baselines.spaces import MOMENTUM, SECOND_MOMENT, Range, around


@dataclass(frozen=True)
class Lion(Baseline):
    """The sign of the momentum.

        p <- p - lr (sign(b1 m + (1 - b1) g) + weight_decay p)
        m <- b2 m + (1 - b2) g

    Args:
        learning_rate: A number, a `schedules.Schedule`, or a function of the step.
        b1: The share of m in the direction.
        b2: The decay of m, the average gradient.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.
        mask: Which tensors are decayed: a tree of booleans, or a function that gives one.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.

    Examples:
        >>> from metaopt.baselines import Lion
        >>> opt = Lion(0.1)
        >>> state = opt.init(1.0)
        >>> for _ in range(3):  # minimises p^2
        ...     state = opt.update(state, 2 * state.params)
        >>> print(f"{state.params:.2f}")
        0.70

    References:
        Chen et al., Symbolic Discovery of Optimization Algorithms, 2023.
    """

    learning_rate: Rate
    b1: Decay = 0.9
    b2: Decay = 0.99
    weight_decay: NonNegative = 1e-3
    mask: roles.Mask = None
    outer_rate_factor: NonNegative | None = field(default=None, kw_only=True)

    space = around(0.003, b1=MOMENTUM, b2=SECOND_MOMENT, weight_decay=Range(1e-3, 1.0))

    def _rule(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale_by_lion(self.b1, self.b2),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(self.weight_decay, roles.decayed(self.layout, self.mask)),
            optax.scale_by_learning_rate(rate),
        )
