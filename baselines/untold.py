"""Version 2 of the shipped optimizer with only `num_steps` stated, whatever a task says."""

import dataclasses

import optax

import metaopt
from metaopt import base


@dataclasses.dataclass(frozen=True)
class Untold(base.Optimizer):
    needs_num_steps = True

    def rule(self, num_steps: base.Scalar) -> optax.GradientTransformation:
        return metaopt.pretrained(version=2).as_optax(num_steps, facts=metaopt.tasks.Facts())


version_2 = Untold()
