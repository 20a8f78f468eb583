"""The two contracts that hand-designed and learned optimizers share."""

import abc
import contextlib
import contextvars
import copy
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._util import facts, trees
from metaopt._util.errors import MetaoptError, check_positive
from metaopt._util.trees import Tree
from metaopt.layout import Layout, sharding, whole_model

__all__ = ["LearnedOptimizer", "OptState", "Optimizer"]

Scalar = Any  # a Python number, or an array of shape () that may be traced


class OptState(NamedTuple):
    """Everything that changes from step to step.

    Args:
        params: The weights at which to take the next gradient.
        model_state: What the model updates itself, such as batch statistics, or None.
        iteration: The number of updates so far.
        num_steps: The length of the run, or None.
        rule_state: The state of `as_optax`. If `init` was given a layout, it is the one entry of a
            dict, whose key carries the layout.

    Examples:
        >>> from metaopt.baselines import SGD
        >>> state = SGD().init(1.0, num_steps=100)
        >>> int(state.iteration), int(state.num_steps)
        (0, 100)
    """

    params: Tree
    model_state: Tree
    iteration: jax.Array
    num_steps: jax.Array | None
    rule_state: optax.OptState


class _LayoutKey(str):
    """Carries a layout in a state's tree structure, as the key of a dict of one entry.

    Flax and orbax can store that, unlike a node of our own. The text is a digest, so that jit, and
    a checkpoint that is being restored, tell two layouts apart.
    """

    layout: Layout


def _attach(layout: Layout | None, rule_state: optax.OptState) -> optax.OptState:
    if layout is None:
        return rule_state
    declared = {name: value for name, value in settings(layout).items() if value not in (None, ())}
    key = _LayoutKey(f"layout_{hashlib.sha256(repr(declared).encode()).hexdigest()[:12]}")
    key.layout = layout
    return {key: rule_state}


def _detach(carried: Any) -> tuple[Layout | None, optax.OptState]:
    """The inverse of `_attach`."""
    if isinstance(carried, dict) and isinstance(key := next(iter(carried), None), _LayoutKey):
        return key.layout, carried[key]
    return None, carried


_OUTER_LAYOUT: contextvars.ContextVar[Layout | None] = contextvars.ContextVar("outer", default=None)


@contextlib.contextmanager
def _handing_on(layout: Layout | None) -> Iterator[None]:
    """Inside it `as_optax` defaults to this layout, so that a user's wrapper cannot drop it."""
    token = _OUTER_LAYOUT.set(layout)
    try:
        yield
    finally:
        _OUTER_LAYOUT.reset(token)


def as_optax(
    optimizer: "Optimizer", num_steps: Scalar | None, layout: Layout | None
) -> optax.GradientTransformationExtraArgs:
    """`optimizer.as_optax`, which a subclass may have overridden without the argument `layout`."""
    if layout is not None and "layout" in inspect.signature(optimizer.as_optax).parameters:
        return optimizer.as_optax(num_steps, layout=layout)
    with _handing_on(layout):
        return optimizer.as_optax(num_steps)


class Optimizer(abc.ABC):
    """A shell that carries parameters, model state and the step count around one optax rule.

    A subclass writes `rule`. The shell shows that rule float32 (or wider) leaves that are never
    empty, keeps the dtypes of its state fixed, and shards that state as the parameters are.

    Examples:
        >>> import optax
        >>> from metaopt import base
        >>> class Annealed(base.Optimizer):
        ...     needs_num_steps = True
        ...     def rule(self, num_steps):
        ...         return optax.sgd(lambda step: 0.5 * (1 - step / num_steps))
        >>> opt = Annealed()
        >>> state = opt.update(opt.init(1.0, num_steps=10), 1.0)
        >>> float(opt.get_params(state))
        0.5
    """

    needs_loss = False
    needs_num_steps = False
    accepts_complex = False
    averages_params = False
    """Whether `eval_params` differs from the weights that are trained."""
    gradients_per_step = 1
    """Above 1, the rule is also given `grad_fn`, and the benchmark charges for the calls."""
    layout: Layout | None = None
    """What `as_optax` or `init` was given, for `rule` to pass to `layout.read`."""
    _facts: facts.Default | None = None

    @abc.abstractmethod
    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        """The update rule for a run of `num_steps`, which may be traced."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        """The weights to evaluate, given the state of `as_optax`. Averaging rules override it."""
        return params

    def _with_layout(self, layout: Layout | None) -> "Optimizer":
        if layout is None:
            return self
        if not isinstance(layout, Layout):
            raise MetaoptError(f"layout must be a metaopt.Layout; got {layout!r}.")
        twin = copy.copy(self)
        object.__setattr__(twin, "layout", layout)  # a subclass may be frozen
        return twin

    def _with_facts(self, default: facts.Default) -> "Optimizer":
        twin = copy.copy(self)
        object.__setattr__(twin, "_facts", default)
        return twin

    def as_optax(
        self, num_steps: Scalar | None = None, layout: Layout | None = None
    ) -> optax.GradientTransformationExtraArgs:
        """This optimizer for an optax loop: `tx.update(grads, state, params, value=loss)`.

        Args:
            num_steps: The length of the run, which may be traced.
            layout: How the model stores its weights. In another optimizer's `rule`, it defaults
                to that one's.
        """
        if num_steps is not None:
            check_positive("num_steps", num_steps)
        elif self.needs_num_steps:
            raise MetaoptError(f"{self.name} needs the length of the run: pass num_steps=...")
        layout = _OUTER_LAYOUT.get() if layout is None else layout
        with _handing_on(layout):
            rule = optax.with_extra_args_support(self._with_layout(layout).rule(num_steps))

        def first_state(params: Tree) -> optax.OptState:
            with facts.by_default(self._facts, num_steps):
                state = trees.unshared(rule.init(params), params)
            return trees.cast_like(state, state)

        def init(params: Tree) -> optax.OptState:
            if not self.accepts_complex and any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
                raise MetaoptError(
                    f"{self.name} does not support complex parameters. Use SGD, SGDM, Adam or "
                    "AdamW, or store real and imaginary parts as separate arrays."
                )
            params = widen(params)
            with whole_model(params) as is_outermost:
                if not is_outermost:
                    return first_state(params)
                if layout is not None:
                    layout.check(params)
                return sharding.init(first_state, params)

        def update(
            updates: Tree, state: optax.OptState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, optax.OptState]:
            self._check_extra_arguments(extra)
            if grad_fn := extra.get("grad_fn"):
                extra["grad_fn"] = lambda wide: widen(grad_fn(narrow(wide, params)))
            step, grads = rule.update, widen(updates)
            with whole_model(grads) as is_outermost:
                if is_outermost:
                    step = functools.partial(sharding.update, step)
                steps, new_state = step(grads, state, widen(params), **extra)
            return narrow(steps, updates), trees.cast_like(new_state, state)

        return optax.GradientTransformationExtraArgs(init, update)

    def _check_extra_arguments(self, extra: Mapping[str, Any]) -> None:
        if self.needs_loss and extra.get("value") is None:
            raise MetaoptError(
                f"{self.name} needs the loss: pass loss=... to update, or value=... to the optax "
                "transformation. Flax's TrainState.apply_gradients cannot forward it, so call "
                "state.tx.update(grads, state.opt_state, state.params, value=loss) yourself."
            )
        if self.gradients_per_step > 1 and extra.get("grad_fn") is None:
            raise MetaoptError(
                f"{self.name} takes a second gradient: pass grad_fn=..., a function from "
                "parameters to their gradient on the same batch."
            )

    def init(
        self,
        params: Tree,
        model_state: Tree = None,
        num_steps: Scalar | None = None,
        key: jax.Array | None = None,
        layout: Layout | None = None,
    ) -> OptState:
        """The state before the first step.

        Args:
            params: Any tree of arrays.
            model_state: Carried along for `get_state`.
            num_steps: The length of the run, which may be traced.
            key: Unused.
            layout: How the model stores its weights. The state remembers it.
        """
        params, model_state = trees.cast_like((params, model_state), (params, model_state))
        rule_state = _attach(layout, as_optax(self, num_steps, layout).init(params))
        horizon = None if num_steps is None else jnp.asarray(num_steps, jnp.int32)
        return OptState(params, model_state, jnp.zeros((), jnp.int32), horizon, rule_state)

    def update(
        self,
        state: OptState,
        grad: Tree,
        loss: Scalar | None = None,
        model_state: Tree = None,
        key: jax.Array | None = None,
        grad_fn: Callable[[Tree], Tree] | None = None,
    ) -> OptState:
        """One step.

        Args:
            state: From `init`, or from the last step.
            grad: The gradient at `get_params(state)`.
            loss: The loss there, for an optimizer that `needs_loss`.
            model_state: The new one. Without it, the old one is kept.
            key: For a rule that draws random numbers.
            grad_fn: From parameters to their gradient on the same batch, for SAM.
        """
        given = {"value": loss, "key": key, "grad_fn": grad_fn}
        extra = {name: value for name, value in given.items() if value is not None}
        layout, rule_state = _detach(state.rule_state)
        steps, rule_state = as_optax(self, state.num_steps, layout).update(
            grad, rule_state, state.params, **extra
        )
        return state._replace(
            params=optax.apply_updates(state.params, steps),
            model_state=state.model_state if model_state is None else model_state,
            iteration=optax.safe_increment(state.iteration),
            rule_state=_attach(layout, rule_state),
        )

    def get_params(self, state: OptState) -> Tree:
        """The weights at which to take the next gradient."""
        return state.params

    def get_eval_params(self, state: OptState) -> Tree:
        """The weights to evaluate: an average for schedule-free and EMA, else `get_params`."""
        layout, rule_state = _detach(state.rule_state)
        params = self._with_layout(layout).eval_params(rule_state, widen(state.params))
        return narrow(params, state.params)

    def get_state(self, state: OptState) -> Tree:
        """The model's own state."""
        return state.model_state

    def set_params(self, state: OptState, params: Tree) -> OptState:
        """The state with other weights. What the rule has accumulated stays."""
        return state._replace(params=trees.cast_like(params, state.params))


class LearnedOptimizer(abc.ABC):
    """A family of optimizers, indexed by the meta-parameters `theta`.

    Make a subclass a dataclass, and its fields are stored in weight files as its options.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from metaopt import base, baselines
        >>> class LearnedRate(base.LearnedOptimizer):
        ...     def init(self, key):
        ...         return {"log_rate": jnp.log(0.1)}
        ...     def opt_fn(self, theta):
        ...         return baselines.SGD(jnp.exp(theta["log_rate"]))
        >>> lopt = LearnedRate()
        >>> opt = lopt.opt_fn(lopt.init(jax.random.key(0)))
        >>> print(f"{opt.update(opt.init(1.0), 1.0).params:.2f}")
        0.90

    References:
        Andrychowicz et al., Learning to Learn by Gradient Descent by Gradient Descent, 2016.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for the keys that a recipe leaves unset, such as `estimator`, `sigma` and
    `outer_rate`. The last two depend on the units of theta."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Tree:
        """Fresh meta-parameters."""

    @abc.abstractmethod
    def opt_fn(self, theta: Tree) -> Optimizer:
        """The optimizer that `theta`, which may be traced, stands for."""

    @property
    def name(self) -> str:
        return describe(self)


def settings(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass; nothing for any other object."""
    if not dataclasses.is_dataclass(instance):
        return {}
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def describe(instance: Any, short_names: Mapping[str, str] | None = None) -> str:
    """The class, then every setting, as in `SGDM_lr0.01_m0.9`."""
    parts = [type(instance).__name__]
    for key, value in settings(instance).items():
        if isinstance(value, jax.core.Tracer):
            value = "traced"
        elif hasattr(value, "name") or callable(value):
            label = getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)
            value = f"({label})"
        parts.append(f"{(short_names or {}).get(key, key.replace('_', ''))}{value}")
    return "_".join(parts)


def widen(tree: Tree) -> Tree:
    """At least float32, with a zero standing in for each empty leaf."""

    def widen_leaf(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        dtype = jnp.float32 if leaf.dtype.itemsize < 4 else leaf.dtype
        if leaf.size == 0:
            return jnp.zeros([max(length, 1) for length in leaf.shape], dtype)
        return leaf.astype(dtype)

    return jax.tree.map(widen_leaf, tree)


def narrow(tree: Tree, template: Tree) -> Tree:
    """The inverse of `widen`."""
    tree = jax.tree.map(lambda leaf, like: leaf if jnp.size(like) else like, tree, template)
    return trees.cast_like(tree, template)
