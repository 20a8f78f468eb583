"""A multiplier on any optimizer's steps, which a benchmark tunes or a PyTorch scheduler sets."""

from dataclasses import dataclass

import optax

from metaopt.base import Scalar
from metaopt.baselines.wrappers import Wrapper


@dataclass
class Scaled(Wrapper):
    factor: Scalar = 1.0

    @property
    def name(self) -> str:
        """With the underscore that stored results have, since merging compares names."""
        return f"_{super().name}"

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        inner = self.optimizer.as_optax(num_steps, self.layout, self.facts)
        return optax.chain(inner, optax.scale(self.factor))
