"""The frames that learned architectures fill in."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from metaopt._util import limits
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.layout import Layout, View, read
from metaopt.learned.buckets import Bucketed, Buckets, Leaf

Width = Annotated[int, limits.count_up_to(1 << 14)]
Depth = Annotated[int, limits.count_up_to(32)]


class Tensor(NamedTuple):
    """What a rule knows of one tensor at one step.

    Attributes:
        param: Its weights: as they are stored or, given a `Layout`, as a vector, an (inputs,
            outputs) matrix or a (*window, inputs, outputs) kernel.
        grad: Their gradient.
        iteration: The steps taken so far, as a float.
        num_steps: The length of the run, or 1 if none was given.
        loss: The batch's loss, or 0 unless the architecture sets `needs_loss`.
        kind: What the architecture's `kind` says of it.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.learned import Tensor
        >>> tensor = Tensor(jnp.ones(3), jnp.ones(3), iteration=25.0, num_steps=100.0, loss=0.0)
        >>> tensor.iteration / tensor.num_steps
        0.25
    """

    param: jax.Array
    grad: jax.Array
    iteration: jax.Array
    num_steps: jax.Array
    loss: jax.Array
    kind: Hashable = None


class Inputs(NamedTuple):
    """What a rule knows of the whole model at one step. The last three are as in `Tensor`."""

    buckets: Buckets
    params: Bucketed
    grads: Bucketed
    iteration: jax.Array
    num_steps: jax.Array
    loss: jax.Array


@dataclasses.dataclass(frozen=True)
class Architecture(LearnedOptimizer):
    """A rule whose tensors may tell each other things. Its fields are its options."""

    needs_loss: ClassVar[bool] = False
    needs_num_steps: ClassVar[bool] = False
    pools_vectors: ClassVar[bool] = False
    """Whether zeros may be appended to a vector, so that vectors of all lengths compile as one."""
    mostly_products: ClassVar[bool] = False
    """Whether a step's time goes to matrix products, which need little of the compiler."""
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "estimator": "full_es",
        "pairs": 4,
        "sigma": 0.02,
        "outer_optimizer": "adam:beta1=0.7,beta2=0.98",
        "outer_rate": 0.01,
        "outer_steps": 500,
    }

    def __post_init__(self) -> None:
        limits.check_fields(self)

    def kind(self, view: View) -> Hashable:
        """Any label that the rule may branch on in Python, such as `view.role`."""
        return None

    @property
    def theta_mask(self) -> Callable[[Tree, Tree], Tree] | None:
        """A function of theta and the rule's state that marks the entries that a run reads.

        It is None for a rule that reads all of theta in every run.
        """
        return None

    @property
    def _reach(self) -> Callable[[Tree, Tree], Tree] | None:
        return self.theta_mask

    def _leaves(self, layout: Layout | None, params: Tree) -> list[Leaf]:
        """Without a layout, a rule sees tensors as they are stored, as published code does."""
        return [Leaf(view, layout is not None, self.kind(view)) for view in read(layout, params)]

    @abc.abstractmethod
    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> Tree:
        """The rule's first state."""

    @abc.abstractmethod
    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Bucketed, Tree]:
        """What to subtract from the parameters, and the next state."""

    def opt_fn(self, theta: Tree) -> Optimizer:
        return _Learned(self, theta)


@dataclasses.dataclass(frozen=True)
class PerTensor(Architecture):
    """The base of an architecture that steps each tensor by itself.

    A subclass is a frozen dataclass, whose fields are its options, and writes `init`,
    `start_tensor` and `step_tensor`. The base reads the model's `Layout`, and compiles the rule
    once for each shape. Set `needs_loss` or `needs_num_steps` for a rule that reads them.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from metaopt import learned
        >>> class Signum(learned.PerTensor):
        ...     def init(self, key):
        ...         return {"log_rate": jnp.log(0.5)}
        ...
        ...     def start_tensor(self, theta, param, kind):
        ...         return jnp.zeros_like(param)
        ...
        ...     def step_tensor(self, theta, momentum, tensor):
        ...         momentum = 0.9 * momentum + tensor.grad
        ...         return jnp.exp(theta["log_rate"]) * jnp.sign(momentum), momentum
        >>> opt = Signum().opt_fn(Signum().init(jax.random.key(0)))
        >>> print(opt.update(opt.init(jnp.zeros(2)), jnp.array([3.0, -1.0])).params)
        [-0.5  0.5]
    """

    @abc.abstractmethod
    def start_tensor(self, theta: Tree, param: jax.Array, kind: Hashable) -> Tree:
        """One tensor's first state."""

    @abc.abstractmethod
    def step_tensor(self, theta: Tree, state: Tree, tensor: Tensor) -> tuple[jax.Array, Tree]:
        """What to subtract from the tensor, and its next state."""

    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> Bucketed:
        def start_one(kind: Hashable, param: jax.Array) -> tuple[Tree]:
            return (self.start_tensor(theta, param, kind),)

        return buckets.map(start_one, params, by_kind=True)[0]

    def step(self, theta: Tree, state: Bucketed, inputs: Inputs) -> tuple[Bucketed, Bucketed]:
        def step_one(kind: Hashable, param: jax.Array, grad: jax.Array, own: Tree) -> Any:
            tensor = Tensor(param, grad, inputs.iteration, inputs.num_steps, inputs.loss, kind)
            step, own = self.step_tensor(theta, own, tensor)
            chex.assert_equal_shape([step, param])
            return step, own

        return inputs.buckets.map(step_one, inputs.params, inputs.grads, state, by_kind=True)


class LearnedState(NamedTuple):
    iteration: jax.Array
    rule: Tree
    """The architecture's own."""


def own_state(state: Tree) -> Tree:
    """The architecture's part of its optimizer's state."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, LearnedState))
    return next(node.rule for node in nodes if isinstance(node, LearnedState))


class _Learned(Optimizer):
    def __init__(self, architecture: Architecture, theta: Tree) -> None:
        self.architecture, self.theta = architecture, jax.tree.map(jnp.asarray, theta)
        self.needs_loss = architecture.needs_loss
        self.needs_num_steps = architecture.needs_num_steps

    @property
    def name(self) -> str:
        return self.architecture.name

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        architecture, theta = self.architecture, self.theta

        def buckets_of(params: Tree) -> Buckets:
            leaves = architecture._leaves(self.layout, params)
            return Buckets(params, leaves, architecture.pools_vectors)

        def init(params: Tree) -> LearnedState:
            buckets, zero = buckets_of(params), jnp.zeros((), jnp.int32)
            if not buckets.count:
                return LearnedState(zero, ())
            return LearnedState(zero, architecture.start(theta, buckets, buckets.collect(params)))

        def update(
            grads: Tree, state: LearnedState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, LearnedState]:
            buckets = buckets_of(grads)
            if not buckets.count:
                return grads, state
            if params is None:
                raise MetaoptError(f"{self.name} reads the weights: pass params=... to update.")
            weights = buckets.collect(params)
            inputs = Inputs(
                buckets,
                weights,
                [g.astype(w.dtype) for g, w in zip(buckets.collect(grads), weights, strict=True)],
                jnp.float32(state.iteration),
                jnp.float32(1 if num_steps is None else num_steps),
                jnp.float32(extra["value"] if architecture.needs_loss else 0),
            )
            with jax.numpy_rank_promotion("allow"):
                steps, rule_state = architecture.step(theta, state.rule, inputs)
            updates = jax.tree.map(jnp.negative, buckets.distribute(steps))
            return updates, LearnedState(optax.safe_increment(state.iteration), rule_state)

        return optax.GradientTransformationExtraArgs(init, update)
