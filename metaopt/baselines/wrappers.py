"""Wrappers, each of which takes any `base.Optimizer`, learned ones too."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metaopt._util.errors import MetaoptError, check_count, check_decay, check_positive
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar, as_optax, describe
from metaopt.baselines import schedules


@dataclass
class Wrapper(Optimizer):
    """Needs whatever the optimizers inside it need. Its state starts with `optimizer`'s."""

    optimizer: Optimizer

    def __post_init__(self) -> None:
        members = self._members()
        for member in members:
            if not isinstance(member, Optimizer):
                raise MetaoptError(f"{type(self).__name__} wraps a base.Optimizer; got {member!r}.")
        for need in ("needs_loss", "needs_num_steps", "averages_params"):
            setattr(self, need, any(getattr(member, need) for member in members))
        self.accepts_complex = all(member.accepts_complex for member in members)
        self.gradients_per_step = 1 + sum(member.gradients_per_step - 1 for member in members)
        self._check()

    def _members(self) -> list[Optimizer]:
        return [self.optimizer]

    def _check(self) -> None:
        """Checks the wrapper's own settings."""

    @property
    def name(self) -> str:
        return describe(self, {"optimizer": ""})

    def eval_params(self, rule_state: Any, params: Tree) -> Tree:
        return self.optimizer.eval_params(rule_state[0], params)

    def _around(self, num_steps: Scalar | None, before: Any = None, after: Any = None) -> Any:
        """The inner rule, between stateless changes to its gradient and to its update."""
        inner = as_optax(self.optimizer, num_steps, self.layout)

        def update(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            if before and (grad_fn := extra.get("grad_fn")):
                extra["grad_fn"] = lambda point: before(grad_fn(point))
            steps, state = inner.update(before(grad) if before else grad, state[0], params, **extra)
            return after(steps) if after else steps, (state,)

        return optax.GradientTransformationExtraArgs(lambda params: (inner.init(params),), update)


@dataclass
class ClipByValue(Wrapper):
    """Clips each entry of the gradient to [-limit, limit]."""

    limit: Scalar = 1.0

    def _check(self) -> None:
        check_positive("limit", self.limit)
        self.accepts_complex = False

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        return self._around(num_steps, lambda grad: optax.tree.clip(grad, -self.limit, self.limit))


@dataclass
class ClipByGlobalNorm(Wrapper):
    """Shrinks a gradient that is longer than `limit`."""

    limit: Scalar = 1.0

    def _check(self) -> None:
        check_positive("limit", self.limit)

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.limit)
        return self._around(num_steps, lambda grad: clip.update(grad, optax.EmptyState())[0])


@dataclass
class ZeroNans(Wrapper):
    """Zeroes NaNs in the gradient, so that they stay out of the state, and in the update."""

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        def zero(tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: jnp.where(jnp.isnan(leaf), 0, leaf), tree)

        return self._around(num_steps, zero, zero)


@dataclass
class WeightDecay(Wrapper):
    """Also takes `rate` times the weights off at each step. The rate may be a schedule."""

    rate: Any
    mask: Any = None

    def _check(self) -> None:
        schedules.check_rate("rate", self.rate)
        self.needs_num_steps |= schedules.needs_num_steps(self.rate)

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rate = schedules.bind(self.rate, num_steps)
        negative = (lambda step: -rate(step)) if callable(rate) else -rate
        decay = optax.add_decayed_weights(negative, self.mask)
        return optax.chain(as_optax(self.optimizer, num_steps, self.layout), decay)


@dataclass
class Accumulate(Wrapper):
    """Updates on every `steps`th call, with the mean gradient and loss.

    `num_steps` counts calls, and the inner optimizer's horizon counts real updates.
    """

    steps: int

    def _check(self) -> None:
        check_count("steps", self.steps)
        if self.gradients_per_step > 1:
            raise MetaoptError("Accumulate cannot wrap an optimizer that takes a second gradient.")

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        updates = None if num_steps is None else jnp.maximum(num_steps // self.steps, 1)
        multi = optax.MultiSteps(as_optax(self.optimizer, updates, self.layout), self.steps)

        def update(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            multi_state, mean_loss = state
            if extra.get("value") is not None:
                seen = multi_state.mini_step
                total = jnp.where(seen == 0, 0, seen * mean_loss) + extra["value"]
                extra["value"] = mean_loss = total / (seen + 1)
            steps, multi_state = multi.update(grad, multi_state, params, **extra)
            return steps, (multi_state, mean_loss)

        return optax.GradientTransformationExtraArgs(
            lambda params: (multi.init(params), jnp.zeros((), jnp.float32)), update
        )

    def eval_params(self, rule_state: Any, params: Tree) -> Tree:
        return self.optimizer.eval_params(rule_state[0].inner_opt_state, params)


@dataclass
class Graft(Wrapper):
    """Each tensor moves in `optimizer`'s direction, as far as `magnitude` would move it."""

    magnitude: Optimizer

    def _members(self) -> list[Optimizer]:
        return [self.optimizer, self.magnitude]

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rules = [as_optax(member, num_steps, self.layout) for member in self._members()]

        def graft(direction: jax.Array, sized: jax.Array) -> jax.Array:
            length, wanted = (optax.safe_norm(step.ravel(), 1e-30) for step in (direction, sized))
            return direction / length * wanted

        def update(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            results = [
                r.update(grad, s, params, **extra) for r, s in zip(rules, state, strict=True)
            ]
            steps, states = zip(*results, strict=True)
            return jax.tree.map(graft, *steps), states

        return optax.GradientTransformationExtraArgs(
            lambda params: tuple(rule.init(params) for rule in rules), update
        )


@dataclass
class EMA(Wrapper):
    """Keeps x <- x + (1 - decay)(p - x), from the first weights on, for `get_eval_params`."""

    decay: Scalar = 0.999

    def _check(self) -> None:
        check_decay("decay", self.decay)
        self.averages_params = True

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        inner = as_optax(self.optimizer, num_steps, self.layout)

        def update(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            steps, inner_state = inner.update(grad, state[0], params, **extra)
            latest = self.optimizer.eval_params(inner_state, optax.apply_updates(params, steps))
            average = jax.tree.map(lambda x, p: x + (1 - self.decay) * (p - x), state[1], latest)
            return steps, (inner_state, average)

        return optax.GradientTransformationExtraArgs(
            lambda params: (inner.init(params), jax.tree.map(jnp.copy, params)), update
        )

    def eval_params(self, rule_state: Any, params: Tree) -> Tree:
        return rule_state[1]
