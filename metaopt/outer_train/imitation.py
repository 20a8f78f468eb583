"""Learning from a teacher: any optimizer, whose steps the learned one imitates at first.

With w the teacher's weight, s the student's step and t the teacher's, from the same gradient:

    the model's step = w t + (1 - w) s
    the meta-loss    = w mismatch(s, t) + (1 - w) the objective
    mismatch(s, t)   = 0.7 (1 - cos(s, t)) + 0.3 | |s| - |t| | / (|s| + |t|)

This follows ELO (https://arxiv.org/abs/2607.06772), except that the lengths' difference is
relative, so that it has no units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._cpu import skip
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState, Scalar

_DIRECTION_SHARE = 0.7
_TINY = 1e-20


class Teacher(NamedTuple):
    """An optimizer to imitate, at one point of a run."""

    optimizer: Optimizer
    """The optimizer whose steps are the targets."""
    weight: jax.Array
    """This is w. It falls from 1, where the teacher alone trains the model, to 0."""


class TaughtState(NamedTuple):
    """The state of a student and a teacher that train one model."""

    student: optax.OptState
    """The learned optimizer's state."""
    teacher: optax.OptState
    """The teacher's state."""
    step_mismatch: jax.Array
    """The mismatch of their last steps."""


class Taught(Optimizer):
    """The student and the teacher, training one model together."""

    def __init__(self, student: Optimizer, teacher: Teacher) -> None:
        self._student, self._teacher = student, teacher
        self.averages_params = student.averages_params

    @staticmethod
    def mismatch(state: OptState) -> jax.Array:
        return optax.tree.get(state.rule_state, "step_mismatch")

    def eval_params(self, rule_state: Any, params: Tree) -> Tree:
        return self._student.with_defaults(layout=self.layout).eval_params(
            rule_state.student, params
        )

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        student = self._student.as_optax(num_steps, self.layout, self.facts)
        teacher = self._teacher.optimizer.as_optax(num_steps, self.layout, self.facts)
        weight = self._teacher.weight

        def init(params: Tree) -> TaughtState:
            return TaughtState(student.init(params), teacher.init(params), jnp.float32(0))

        def update(
            grads: Tree, state: TaughtState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, TaughtState]:
            def teach(alone: tuple[Tree, TaughtState]) -> tuple[Tree, TaughtState]:
                own, moved = alone
                taught = teacher.update(grads, state.teacher, params, **extra)
                target, teacher_state = jax.lax.stop_gradient(taught)
                mixed = jax.tree.map(lambda s, t: weight * t + (1 - weight) * s, own, target)
                return mixed, TaughtState(moved.student, teacher_state, _mismatch(own, target))

            own, student_state = student.update(grads, state.student, params, **extra)
            return skip.unless(weight > 0, teach, (own, state._replace(student=student_state)))

        return optax.GradientTransformationExtraArgs(init, update)


def _mismatch(own: Tree, target: Tree) -> jax.Array:
    s, t = (jnp.sqrt(optax.tree.vdot(step, step) + _TINY) for step in (own, target))
    direction, length = 1 - optax.tree.vdot(own, target) / (s * t), jnp.abs(s - t) / (s + t)
    return jnp.float32(_DIRECTION_SHARE * direction + (1 - _DIRECTION_SHARE) * length)
