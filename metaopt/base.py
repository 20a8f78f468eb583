"""The two contracts that hand-designed and learned optimizers share."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._rules import precision, shell
from metaopt._rules.facts import Facts
from metaopt._util import names, trees
from metaopt._util.trees import Tree
from metaopt.layout import Layout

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
            dict, whose key holds the layout.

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


class Optimizer(abc.ABC):
    """An update rule, with methods that carry the parameters, model state and step count.

    A subclass writes `rule`. The rule sees only leaves that are float32 or wider and not empty. For
    bfloat16 and float16 weights it sees float32 master copies, so that no step is lost to rounding.
    Its state keeps fixed dtypes, and is sharded as the parameters are.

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
    """Whether `update` must be given the loss."""
    needs_num_steps = False
    """Whether `init` and `as_optax` must be given the length of the run."""
    accepts_complex = False
    """Whether the parameters may be complex."""
    averages_params = False
    """Whether `eval_params` differs from the weights that are trained, up to `num_steps`."""
    averages_past_the_end = False
    """Whether it differs only after `num_steps`, and in a run that declares none."""
    gradients_per_step = 1
    """The number of gradients that a step takes. Above 1, the rule is also given `grad_fn`."""
    layout: Layout | None = None
    """How the model stores its weights. A `rule` passes it to `layout.read`."""
    facts: Facts | None = None
    """What was stated about the run, or None. Only the `init` of a `rule` sees it."""
    _default_facts: Callable[[Scalar | None], Facts] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "eval_params" in vars(cls):  # an optax loop calls it directly, with the whole state
            cls.eval_params = precision.on_master_weights(cls.eval_params)  # type: ignore[method-assign]

    @abc.abstractmethod
    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        """Builds the update rule for a run of `num_steps`, which may be traced."""

    @property
    def name(self) -> str:
        """The name that results and logs use."""
        return type(self).__name__

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        """Returns the weights to evaluate, given the state of `as_optax`.

        A rule that averages its weights overrides this method.
        """
        return params

    def with_defaults(
        self, layout: Layout | None = None, facts: Callable[[Scalar | None], Facts] | None = None
    ) -> "Optimizer":
        """Returns a copy that uses this layout and these facts where a caller gives none.

        Args:
            layout: How the model stores its weights.
            facts: A function from `num_steps` to the facts of a run of that length.
        """
        shell.check_layout(layout)
        given = {"layout": layout, "_default_facts": facts}
        return shell.replaced(self, **{k: v for k, v in given.items() if v is not None})

    def as_optax(
        self,
        num_steps: Scalar | None = None,
        layout: Layout | None = None,
        facts: Facts | None = None,
    ) -> optax.GradientTransformationExtraArgs:
        """Returns the rule for an optax loop: `tx.update(grads, state, params, value=loss)`.

        Inside another optimizer's `rule`, `layout` and `facts` default to that optimizer's.

        Args:
            num_steps: The length of the run, which may be traced.
            layout: How the model stores its weights.
            facts: What is known about the run, as a `tasks.Facts`.
        """
        return shell.transformation(self, num_steps, layout, facts)

    def init(
        self,
        params: Tree,
        model_state: Tree = None,
        num_steps: Scalar | None = None,
        key: jax.Array | None = None,
        layout: Layout | None = None,
        facts: Facts | None = None,
    ) -> OptState:
        """Returns the state before the first step.

        Args:
            params: Any tree of arrays.
            model_state: What the model updates itself. The state carries it for `get_state`.
            num_steps: The length of the run, which may be traced.
            key: It is accepted and not used.
            layout: How the model stores its weights. The state remembers it.
            facts: What is known about the run, as a `tasks.Facts`.
        """
        params, model_state = trees.cast_like((params, model_state), (params, model_state))
        rule_state = shell.attach(layout, self.as_optax(num_steps, layout, facts).init(params))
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
        """Takes one step, and returns the new state.

        Args:
            state: The state from `init`, or from the last step.
            grad: The gradient at `get_params(state)`.
            loss: The loss there, for an optimizer that `needs_loss`.
            model_state: The model's new state. Without it, the old one is kept.
            key: A key for a rule that draws random numbers.
            grad_fn: A function from parameters to their gradient on the same batch, for SAM.
        """
        given = {"value": loss, "key": key, "grad_fn": grad_fn}
        extra = {name: value for name, value in given.items() if value is not None}
        layout, rule_state = shell.detach(state.rule_state)
        steps, rule_state = self.as_optax(state.num_steps, layout).update(
            grad, rule_state, state.params, **extra
        )
        return state._replace(
            params=optax.apply_updates(state.params, steps),
            model_state=state.model_state if model_state is None else model_state,
            iteration=optax.safe_increment(state.iteration),
            rule_state=shell.attach(layout, rule_state),
        )

    def get_params(self, state: OptState) -> Tree:
        """Returns the weights at which to take the next gradient."""
        return state.params

    def get_eval_params(self, state: OptState) -> Tree:
        """Returns the weights to evaluate: an average if the rule keeps one, else `get_params`."""
        layout, rule_state = shell.detach(state.rule_state)
        return self.with_defaults(layout).eval_params(rule_state, state.params)

    def get_state(self, state: OptState) -> Tree:
        """Returns the model's own state."""
        return state.model_state

    def set_params(self, state: OptState, params: Tree) -> OptState:
        """Returns the state with other weights. What the rule has accumulated stays."""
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
    """The values for the keys that a recipe leaves unset, such as `estimator`, `sigma` and
    `outer_rate`. The last two depend on the units of theta."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Tree:
        """Returns fresh meta-parameters."""

    @abc.abstractmethod
    def opt_fn(self, theta: Tree) -> Optimizer:
        """Returns the optimizer that `theta`, which may be traced, stands for."""

    def directions(self, theta: Tree) -> dict[str, Tree]:
        """Returns the few directions of theta that matter most, as trees like theta, by name.

        With few episodes, meta-training searches along these alone. A move of 1 should multiply
        something, such as the step size, by about e. Without any, it always follows a gradient.
        """
        return {}

    @property
    def name(self) -> str:
        """The name that results and logs use."""
        return names.describe(self)
