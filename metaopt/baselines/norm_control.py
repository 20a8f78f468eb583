"""Hyperball and cautious decay: wrappers that take the place of an optimizer's weight decay."""

import abc
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import optax

from metaopt._util.errors import MetaoptError
from metaopt._util.limits import NonNegative, Positive
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import schedules
from metaopt.baselines.baseline import Baseline, norm
from metaopt.baselines.schedules import Rate
from metaopt.baselines.wrappers import Accumulate, Wrapper
from metaopt.layout import View, is_declared, read

_State = tuple[optax.OptState, jax.Array, list[jax.Array | None]]
"""The inner state, the steps taken, and what the wrapper remembers of each tensor's start."""


def _learning_rate_of(optimizer: Optimizer) -> Rate | None:
    if isinstance(optimizer, Baseline):
        return optimizer._rate()
    # Inside Accumulate, a schedule counts other steps.
    if isinstance(optimizer, Wrapper) and not isinstance(optimizer, Accumulate):
        return _learning_rate_of(optimizer.optimizer)
    return None


@dataclass
class _AtLearningRate(Wrapper):
    """Changes each tensor's step, in proportion to a learning rate."""

    learning_rate: Rate | None = field(default=None, kw_only=True)

    def _rate(self) -> Rate:
        rate = self.learning_rate
        if rate is None and (rate := _learning_rate_of(self.optimizer)) is None:
            raise MetaoptError(
                f"{type(self).__name__} finds no learning rate to follow in {self.optimizer.name}. "
                f"Give it one: baselines.{type(self).__name__}(..., learning_rate=...)."
            )
        return rate

    def _adjust(self) -> None:
        self.accepts_complex = False
        self.needs_num_steps |= schedules.needs_num_steps(self._rate())

    def _remember(self, param: jax.Array, view: View) -> jax.Array | None:
        return None

    @abc.abstractmethod
    def _step(
        self, step: jax.Array, param: jax.Array, view: View, start: jax.Array | None, rate: Scalar
    ) -> jax.Array:
        """Returns one tensor's step, given the optimizer's step and what `_remember` returned."""

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        inner = self.optimizer.as_optax(num_steps, self.layout, self.facts)
        schedule = schedules.bind(self._rate(), num_steps)

        def init(params: Tree) -> _State:
            starts = map(self._remember, jax.tree.leaves(params), read(self.layout, params))
            return inner.init(params), jnp.zeros((), jnp.int32), list(starts)

        def update(
            grad: Tree, state: _State, params: Tree = None, **extra: object
        ) -> tuple[Tree, _State]:
            if params is None:
                raise MetaoptError(f"{type(self).__name__} needs the parameters: pass params=...")
            inner_state, count, starts = state
            steps, inner_state = inner.update(grad, inner_state, params, **extra)
            rate = schedule(count) if callable(schedule) else schedule
            leaves, structure = jax.tree.flatten(steps)
            views = read(self.layout, params)
            tensors = zip(leaves, jax.tree.leaves(params), views, starts, strict=True)
            steps = jax.tree.unflatten(structure, [self._step(*each, rate) for each in tensors])
            return steps, (inner_state, optax.safe_increment(count), starts)

        return optax.GradientTransformationExtraArgs(init, update)


@dataclass
class Hyperball(_AtLearningRate):
    """Keeps each matrix at its first Frobenius norm R, and moves it by a set share of R.

        q = p + factor lr R step / |step|
        p <- R q / |q|

    Vectors, the layout's embeddings, and matrices that start at zero take the optimizer's own step.
    It is meant for models with normalisation layers: without their gains, outputs cannot grow.

    Args:
        optimizer: The optimizer that gives the direction. Its own weight decay should be zero.
        factor: The matrices' rate, as a multiple of the learning rate.
        learning_rate: A number or a schedule. The default is that of a built-in `optimizer`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import Hyperball, SGD
        >>> opt = Hyperball(SGD(0.75))
        >>> state = opt.update(opt.init(jnp.array([[5.0, 0.0]])), jnp.array([[0.0, -9.0]]))
        >>> print("{:.1f} {:.1f}".format(*state.params[0]))
        4.0 3.0

    References:
        Wen et al., Fantastic Pretraining Optimizers and Where to Find Them II: Hyperball
        Optimization, 2026. arXiv:2606.16899.
    """

    factor: Positive = 1.0

    def _remember(self, param: jax.Array, view: View) -> jax.Array | None:
        if view.role in ("vector", "embedding"):
            return None
        return jax.vmap(lambda matrix: norm(matrix) * matrix.any())(view.to_matrices(param))

    def _step(
        self, step: jax.Array, param: jax.Array, view: View, start: jax.Array | None, rate: Scalar
    ) -> jax.Array:
        def on_sphere(step: jax.Array, matrix: jax.Array, radius: jax.Array) -> jax.Array:
            moved = matrix + self.factor * rate * radius * (step / norm(step))
            return jnp.where(radius > 0, radius * (moved / norm(moved)) - matrix, step)

        if start is None:
            return step
        matrices = view.to_matrices(step), view.to_matrices(param)
        return view.from_matrices(jax.vmap(on_sphere)(*matrices, start))


@dataclass
class CautiousDecay(_AtLearningRate):
    """Weight decay on only those entries that the optimizer is not moving away from zero.

        p <- p + step - lr weight_decay p [step p <= 0]

    With a layout, vectors are spared.

    Args:
        optimizer: The optimizer to wrap. Its own weight decay should be zero.
        weight_decay: The share of such an entry taken off, per unit of learning rate.
        learning_rate: A number or a schedule. The default is that of a built-in `optimizer`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.baselines import CautiousDecay, SGD
        >>> opt = CautiousDecay(SGD(0.1), weight_decay=2.0)
        >>> state = opt.update(opt.init(jnp.ones(2)), jnp.array([1.0, -1.0]))
        >>> print("{:.1f} {:.1f}".format(*state.params))
        0.7 1.1

    References:
        Chen et al., Cautious Weight Decay, 2025. arXiv:2510.12402.
    """

    weight_decay: NonNegative

    def _step(
        self, step: jax.Array, param: jax.Array, view: View, start: jax.Array | None, rate: Scalar
    ) -> jax.Array:
        if is_declared(self.layout) and view.role == "vector":
            return step
        return step - rate * self.weight_decay * jnp.where(jnp.sign(step) * param <= 0, param, 0)
