"""Wrappers, each of which takes any `base.Optimizer`, learned ones too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metaopt._util import limits, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.limits import Count, Decay, Positive
from metaopt._util.names import describe
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import roles, schedules
from metaopt.baselines.baseline import norm
from metaopt.baselines.schedules import Rate

_Inner = tuple[optax.OptState, ...]
"""The states of a wrapper's members, where it has none of its own."""
# These are plain tuples, since Flax and orbax restore a user's checkpoint by its field names.
_AccumulateState = tuple[optax.MultiStepsState, jax.Array]
"""The window (its counts, mean gradient and inner state), and its mean loss."""
_EMAState = tuple[optax.OptState, Tree]
"""The inner state, and the average."""


@dataclass
class Wrapper(Optimizer):
    """An optimizer around others, which needs what they need. Its state starts with theirs."""

    optimizer: Optimizer

    def __post_init__(self) -> None:
        members = self._members()
        for member in members:
            if not isinstance(member, Optimizer):
                raise MetaoptError(f"{type(self).__name__} wraps a base.Optimizer; got {member!r}.")
        for need in ("needs_loss", "needs_num_steps", "averages_params", "averages_past_the_end"):
            setattr(self, need, any(getattr(member, need) for member in members))
        self.accepts_complex = all(member.accepts_complex for member in members)
        self.gradients_per_step = 1 + sum(member.gradients_per_step - 1 for member in members)
        limits.check_fields(self)
        self._adjust()

    def _members(self) -> list[Optimizer]:
        return [self.optimizer]

    def _adjust(self) -> None:
        """Sets the needs in which the wrapper differs from its members."""

    @property
    def name(self) -> str:
        return describe(self, {"optimizer": ""})

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return self.optimizer.eval_params(rule_state[0], params)

    def _on_changed_gradient(
        self, num_steps: Scalar | None, change: Callable[[Tree], Tree]
    ) -> optax.GradientTransformationExtraArgs:
        """Builds the inner rule, which sees every gradient through `change`."""
        inner = self.optimizer.as_optax(num_steps, self.layout, self.facts)

        def update(
            grad: Tree, state: _Inner, params: Tree = None, **extra: Any
        ) -> tuple[Tree, _Inner]:
            if grad_fn := extra.get("grad_fn"):
                extra["grad_fn"] = lambda point: change(grad_fn(point))
            steps, inner_state = inner.update(change(grad), state[0], params, **extra)
            return steps, (inner_state,)

        return optax.GradientTransformationExtraArgs(lambda params: (inner.init(params),), update)


@dataclass
class ClipByValue(Wrapper):
    """Clips each entry of the gradient to [-limit, limit].

    Args:
        optimizer: The optimizer to wrap, hand-designed or learned.
        limit: The largest absolute value.

    Examples:
        >>> from metaopt.baselines import ClipByValue, SGD
        >>> opt = ClipByValue(SGD(0.1), limit=2.0)
        >>> state = opt.init(1.0)
        >>> for grad in [50.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{state.params:.2f}")
        0.80
    """

    limit: Positive = 1.0

    def _adjust(self) -> None:
        self.accepts_complex = False

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        return self._on_changed_gradient(
            num_steps, lambda grad: optax.tree.clip(grad, -self.limit, self.limit)
        )


@dataclass
class ClipByGlobalNorm(Wrapper):
    """Shrinks a gradient that is longer than `limit`.

        g <- g min(1, limit / |g|)

    Args:
        optimizer: The optimizer to wrap, hand-designed or learned.
        limit: The largest norm, over all tensors together.

    Examples:
        >>> from metaopt.baselines import ClipByGlobalNorm, SGD
        >>> opt = ClipByGlobalNorm(SGD(0.1), limit=2.0)
        >>> state = opt.init(1.0)
        >>> for grad in [50.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{state.params:.2f}")
        0.80

    References:
        Pascanu et al., On the Difficulty of Training Recurrent Neural Networks, 2013.
    """

    limit: Positive = 1.0

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        def clip(grad: Tree) -> Tree:
            length = norm(jnp.array([0.0, *map(norm, jax.tree.leaves(grad))]))
            return optax.tree.scale(self.limit / jnp.maximum(length, self.limit), grad)

        return self._on_changed_gradient(num_steps, clip)


@dataclass
class ZeroNans(Wrapper):
    """Takes NaN and infinite entries of the gradient, and of the update, as zero.

    A step that would still leave such an entry in the state, through the loss or an overflow, is
    skipped.

    Args:
        optimizer: The optimizer to wrap, hand-designed or learned.

    Examples:
        >>> from metaopt.baselines import SGD, ZeroNans
        >>> opt = ZeroNans(SGD(0.1))
        >>> state = opt.init(1.0)
        >>> for grad in [float("nan"), 1.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{state.params:.2f}")
        0.90
    """

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        def zero(tree: Tree) -> Tree:
            return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), tree)

        inner = self._on_changed_gradient(num_steps, zero)

        def update(
            grad: Tree, state: _Inner, params: Tree = None, **extra: Any
        ) -> tuple[Tree, _Inner]:
            steps, new_state = inner.update(grad, state, params, **extra)
            # A NaN loss or an overflow would stay in the state, and zero every later step.
            pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
            spoiled = [
                jnp.any(jnp.isfinite(old) & ~jnp.isfinite(new))
                for old, new in pairs
                if jnp.issubdtype(old.dtype, jnp.inexact)
            ]
            skipped = optax.tree.zeros_like(steps), state
            return trees.select(jnp.any(jnp.array(spoiled)), skipped, (zero(steps), new_state))

        return optax.GradientTransformationExtraArgs(inner.init, update)


@dataclass
class WeightDecay(Wrapper):
    """Also takes a share of the weights off at each step.

        p <- p + the optimizer's step - rate p

    Args:
        optimizer: The optimizer to wrap, hand-designed or learned.
        rate: A number or a schedule. The learning rate does not multiply it.
        mask: Which tensors are decayed: a tree of booleans, or a function that gives one. By
            default all are, except that a layout spares the vectors.

    Examples:
        >>> from metaopt.baselines import SGD, WeightDecay
        >>> opt = WeightDecay(SGD(0.1), rate=0.5)
        >>> state = opt.init(1.0)
        >>> for grad in [1.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{state.params:.2f}")
        0.40
    """

    rate: Rate
    mask: roles.Mask = None

    def _adjust(self) -> None:
        self.needs_num_steps |= schedules.needs_num_steps(self.rate)

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rate = schedules.bind(self.rate, num_steps)
        negative = (lambda step: -rate(step)) if callable(rate) else -rate
        decay = optax.add_decayed_weights(negative, roles.decayed(self.layout, self.mask))
        return optax.chain(self.optimizer.as_optax(num_steps, self.layout, self.facts), decay)


@dataclass
class Accumulate(Wrapper):
    """Updates on every `steps`th call, with the mean gradient and loss.

    `num_steps` counts calls, and the inner optimizer's horizon counts real updates.

    Args:
        optimizer: The optimizer to wrap, hand-designed or learned.
        steps: The number of calls to an update.

    Examples:
        >>> from metaopt.baselines import Accumulate, SGD
        >>> opt = Accumulate(SGD(0.1), steps=2)
        >>> state = opt.init(1.0)
        >>> for grad in [1.0, 3.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{state.params:.2f}")
        0.80
    """

    steps: Count

    def _adjust(self) -> None:
        if self.gradients_per_step > 1:
            raise MetaoptError("Accumulate cannot wrap an optimizer that takes a second gradient.")

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        updates = None if num_steps is None else jnp.maximum(num_steps // self.steps, 1)
        inner = self.optimizer.as_optax(updates, self.layout, self.facts)

        def init(params: Tree) -> _AccumulateState:
            counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
            window = optax.MultiStepsState(
                *counts, inner.init(params), optax.tree.zeros_like(params)
            )
            return (window, jnp.zeros((), jnp.float32))

        def update(
            grad: Tree, state: _AccumulateState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, _AccumulateState]:
            window, mean_loss = state
            seen, is_last = window.mini_step, window.mini_step == self.steps - 1

            def running_mean(mean: jax.Array, new: jax.Array) -> jax.Array:
                # The last window's mean is dropped, since zero times a NaN would still be NaN.
                mean = jnp.where(seen == 0, 0, mean)
                return mean + (new - mean) / (seen + 1)

            mean_grad = jax.tree.map(running_mean, window.acc_grads, grad)
            if extra.get("value") is not None:
                extra["value"] = mean_loss = running_mean(mean_loss, extra["value"])
            steps, inner_state = trees.select(
                is_last,
                inner.update(mean_grad, window.inner_opt_state, params, **extra),
                (optax.tree.zeros_like(grad), window.inner_opt_state),
            )
            counts = (seen + 1) % self.steps, window.gradient_step + is_last
            window = optax.MultiStepsState(*counts, inner_state, mean_grad)
            return steps, (window, mean_loss)

        return optax.GradientTransformationExtraArgs(init, update)

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return self.optimizer.eval_params(rule_state[0].inner_opt_state, params)


@dataclass
class Graft(Wrapper):
    """Each tensor moves in `optimizer`'s direction, as far as `magnitude` would move it.

    Args:
        optimizer: The optimizer that gives the direction.
        magnitude: The optimizer that gives the length.

    Examples:
        >>> from metaopt.baselines import Adam, Graft, SGD
        >>> opt = Graft(SGD(1.0), magnitude=Adam(0.1))
        >>> state = opt.init(1.0)
        >>> for grad in [50.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{state.params:.2f}")
        0.90

    References:
        Agarwal et al., Disentangling Adaptive Gradient Methods from Learning Rates, 2020.
    """

    magnitude: Optimizer

    def _members(self) -> list[Optimizer]:
        return [self.optimizer, self.magnitude]

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rules = [member.as_optax(num_steps, self.layout, self.facts) for member in self._members()]

        def graft(direction: jax.Array, sized: jax.Array) -> jax.Array:
            return direction / norm(direction) * norm(sized)

        def update(
            grad: Tree, state: _Inner, params: Tree = None, **extra: Any
        ) -> tuple[Tree, _Inner]:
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
    """Keeps a moving average x of the weights, from the first ones on, for `get_eval_params`.

        x <- decay x + (1 - decay) p

    Args:
        optimizer: The optimizer to wrap, hand-designed or learned.
        decay: The decay of the average.

    Examples:
        >>> from metaopt.baselines import EMA, SGD
        >>> opt = EMA(SGD(1.0), decay=0.9)
        >>> state = opt.init(1.0)
        >>> for grad in [1.0]:
        ...     state = opt.update(state, grad)
        >>> print(f"{opt.get_eval_params(state):.2f}")
        0.90
    """

    decay: Decay = 0.999

    def _adjust(self) -> None:
        self.averages_params = True

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        inner = self.optimizer.as_optax(num_steps, self.layout, self.facts)

        def update(
            grad: Tree, state: _EMAState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, _EMAState]:
            inner_state, average = state
            steps, inner_state = inner.update(grad, inner_state, params, **extra)
            latest = self.optimizer.eval_params(inner_state, optax.apply_updates(params, steps))
            average = jax.tree.map(lambda x, p: x + (1 - self.decay) * (p - x), average, latest)
            return steps, (inner_state, average)

        return optax.GradientTransformationExtraArgs(
            lambda params: (inner.init(params), params), update
        )

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return rule_state[1]
