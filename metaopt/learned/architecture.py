"""The base classes of learned architectures, and the optimizer that runs one with a theta."""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from metaopt._rules.buckets import Bucketed, Buckets, Leaf
from metaopt._rules.facts import Facts
from metaopt._util import limits
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.layout import Layout, View, is_declared, read
from metaopt.layout.reading import by_rank

Width = Annotated[int, limits.count_up_to(1 << 14)]
Depth = Annotated[int, limits.count_up_to(32)]


class Tensor(NamedTuple):
    """What a rule knows of one tensor at one step.

    Attributes:
        param: The weights as they are stored. Given a `Layout`, they are a vector, an (inputs,
            outputs) matrix or a (*window, inputs, outputs) kernel.
        grad: The gradient of the weights.
        iteration: The number of steps taken so far, as a float.
        num_steps: The length of the run, or 1 if none was given.
        loss: The batch's loss, or 0 unless the architecture sets `needs_loss`.
        kind: The label that the architecture's `kind` gives the tensor.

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
    """What a rule knows of the whole model at one step."""

    buckets: Buckets
    """The model's tensors, grouped by shape."""
    params: Bucketed
    """The weights of each bucket."""
    grads: Bucketed
    """The gradients of each bucket."""
    iteration: jax.Array
    """The number of steps taken so far, as a float."""
    num_steps: jax.Array
    """The length of the run, or 1 if none was given."""
    loss: jax.Array
    """The batch's loss, or 0 unless the architecture sets `needs_loss`."""


@dataclasses.dataclass(frozen=True)
class Architecture(LearnedOptimizer):
    """The base of an architecture whose step sees all tensors at once. Its fields are options."""

    needs_loss: ClassVar[bool] = False
    """Whether the rule reads the batch's loss."""
    needs_num_steps: ClassVar[bool] = False
    """Whether the rule must be given the length of the run."""
    averages_past_the_end: ClassVar[bool] = False
    """Whether the rule has `eval_offsets`."""
    reads_facts: ClassVar[bool] = False
    """Whether `start` also takes the run's `Facts`, as its last argument."""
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
        """Returns any label that the rule may branch on in Python, such as `view.role`."""
        return None

    @property
    def theta_mask(self) -> Callable[[Tree, Tree], Tree] | None:
        """A function of theta and the rule's state that marks the entries that a run reads.

        It is None for a rule that reads all of theta in every run.
        """
        return None

    def _leaves(self, layout: Layout | None, params: Tree) -> list[Leaf]:
        """Says how the rule sees each leaf: without a layout as stored, like published code."""
        return [Leaf(view, is_declared(layout), self.kind(view)) for view in views(layout, params)]

    @abc.abstractmethod
    def start(self, theta: Tree, buckets: Buckets, params: Bucketed) -> Tree:
        """Returns the rule's first state."""

    @abc.abstractmethod
    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Bucketed, Tree]:
        """Returns what to subtract from the parameters, and the next state."""

    def eval_offsets(self, state: Tree) -> Bucketed:
        """Returns the parameters minus the weights to evaluate, for a rule that averages them."""
        raise NotImplementedError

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
        """Returns one tensor's first state."""

    @abc.abstractmethod
    def step_tensor(self, theta: Tree, state: Tree, tensor: Tensor) -> tuple[jax.Array, Tree]:
        """Returns what to subtract from the tensor, and its next state."""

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


def views(layout: Layout | None, params: Tree) -> list[View]:
    """Reads the tensors as the stored weights of every architecture but `whitened` expect.

    Without a layout they know of no embedding or head, and a matrix's last axis is its outputs.
    Only vectors, attention kernels, stacks and outputs-first convolutions are still recognised.
    """

    def by_shape(view: View) -> View:
        stack = view.axes.count("s")
        shape, axes = view.shape[stack:], view.axes[stack:]
        is_attention = view.role == "matrix" and axes in ("ioo", "iio")
        is_evident = view.role == "vector" or is_attention or axes.endswith("w")
        if is_evident and math.prod(shape[:-1]) > 1:
            return view
        role, axes = by_rank(shape)
        return View(
            view.path, role, view.shape, "s" * stack + axes, "inferred" if stack else "rank"
        )

    found = read(layout, params)
    return found if is_declared(layout) else list(map(by_shape, found))


class LearnedState(NamedTuple):
    """The optax state of a learned optimizer."""

    iteration: jax.Array
    """The number of steps taken so far."""
    rule: Tree
    """The state that the architecture's `start` and `step` return."""


def own_state(state: Tree) -> Tree:
    """Returns the architecture's part of its optimizer's state."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, LearnedState))
    return next(node.rule for node in nodes if isinstance(node, LearnedState))


class _Learned(Optimizer):
    """The optimizer that an architecture becomes with a theta."""

    def __init__(self, architecture: Architecture, theta: Tree) -> None:
        self.architecture, self.theta = architecture, jax.tree.map(jnp.asarray, theta)
        self.needs_loss = architecture.needs_loss
        self.needs_num_steps = architecture.needs_num_steps
        self.averages_past_the_end = architecture.averages_past_the_end

    @property
    def name(self) -> str:
        return self.architecture.name

    def _buckets(self, params: Tree) -> Buckets:
        leaves = self.architecture._leaves(self.layout, params)
        return Buckets(params, leaves, self.architecture.pools_vectors)

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        if not (self.averages_past_the_end and (buckets := self._buckets(params)).count):
            return params
        offsets = buckets.distribute(self.architecture.eval_offsets(own_state(rule_state)))
        return jax.tree.map(jnp.subtract, params, offsets)

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        architecture, theta = self.architecture, self.theta

        def init(params: Tree) -> LearnedState:
            buckets, zero = self._buckets(params), jnp.zeros((), jnp.int32)
            if not buckets.count:
                return LearnedState(zero, ())
            weights = buckets.collect(params)
            facts = [self.facts or Facts()] if architecture.reads_facts else []
            return LearnedState(zero, architecture.start(theta, buckets, weights, *facts))

        def update(
            grads: Tree, state: LearnedState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, LearnedState]:
            buckets = self._buckets(grads)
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
            steps, rule_state = architecture.step(theta, state.rule, inputs)
            updates = jax.tree.map(jnp.negative, buckets.distribute(steps))
            return updates, LearnedState(optax.safe_increment(state.iteration), rule_state)

        return optax.GradientTransformationExtraArgs(init, update)
