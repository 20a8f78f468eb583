"""Wrappers that give any optimizer the settings that a benchmark tunes."""

from dataclasses import dataclass

import optax

from metaopt._util.errors import MetaoptError
from metaopt._util.limits import NonNegative
from metaopt.base import Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.schedules import Rate
from metaopt.baselines.wrappers import Wrapper


@dataclass
class Scaled(Wrapper):
    """Multiplies each step by a factor, which a benchmark tunes or a PyTorch scheduler sets."""

    factor: Scalar = 1.0

    def _adjust(self) -> None:
        self.needs_num_steps |= self.averages_past_the_end  # its average would miss the factor

    @property
    def name(self) -> str:
        """Stored results have a leading underscore here, and merging compares names."""
        return f"_{super().name}"

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        inner = self.optimizer.as_optax(num_steps, self.layout, self.facts)
        return optax.chain(inner, optax.scale(self.factor))


@dataclass
class ByRole(Wrapper):
    """Gives any optimizer AdamW's weight decay, and its separate rate for the outer layers.

        p <- p + f (the optimizer's step) - rate weight_decay p

    f is `outer_rate_factor` for embeddings, heads and vectors, and 1 for every other tensor.

    Args:
        optimizer: The optimizer to wrap.
        rate: That optimizer's learning rate, as a number or a schedule. Only the decay uses it.
        outer_rate_factor: If given, embeddings, heads and vectors step this many times as far.
        weight_decay: The share of the weights taken off, per unit of learning rate. With a layout,
            vectors are spared.

    Examples:
        >>> from metaopt.baselines import SGD, ByRole
        >>> opt = ByRole(SGD(0.1), rate=0.1, outer_rate_factor=3.0, weight_decay=2.0)
        >>> print(f"{opt.update(opt.init(1.0), 1.0).params:.2f}")
        0.50
    """

    rate: Rate
    outer_rate_factor: NonNegative | None = None
    weight_decay: NonNegative = 0.0

    def _adjust(self) -> None:
        if self.averages_params:
            raise MetaoptError(
                f"{self.optimizer.name} averages its own steps, so outer_rate_factor and "
                "weight_decay cannot be added around it."
            )
        self.needs_num_steps |= schedules.needs_num_steps(self.rate) or self.averages_past_the_end

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rate = schedules.bind(self.rate, num_steps)

        def share(step: Scalar) -> Scalar:
            return -self.weight_decay * (rate(step) if callable(rate) else rate)

        return optax.chain(
            self.optimizer.as_optax(num_steps, self.layout, self.facts),
            *roles.scale_outer(self.layout, self.outer_rate_factor),
            optax.add_decayed_weights(share, roles.decayed(self.layout)),
        )
