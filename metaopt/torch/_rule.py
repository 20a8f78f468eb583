"""The JAX side of a run: an optimizer's state as named tensors, and pure functions over them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metaopt._cpu import route
from metaopt._rules import precision
from metaopt._rules.facts import Facts
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import EMA
from metaopt.baselines.wrappers import Wrapper
from metaopt.layout import Layout

Arrays = Sequence[jax.Array]
Flags = Mapping[str, jax.Array]
"""For each parameter's path, whether the parameter takes part in this step."""

OPEN_ENDED = 0
"""The `num_steps` of a run whose length is not known."""
MASTER = "master"
"""The name of the float32 copy of a bfloat16 or float16 parameter."""
_FIRST_HORIZON = 1000


class Leaf(NamedTuple):
    """One array of the optimizer's state."""

    owner: str | None
    """The path of the parameter under whose name the rule keeps it, or None if it is shared."""
    name: str
    """Its key in `optimizer.state[parameter]`."""
    path: str
    """Its path in the rule's state."""
    like: jax.ShapeDtypeStruct
    """Its shape and dtype. A random key is held as its integers."""


class Inputs(NamedTuple):
    """What one update reads. Programs take its leaves, in this order."""

    params: Any
    """The weights, as a list."""
    state: Any
    """The optimizer's state, as a list in the order of `Rule.leaves`."""
    step: Any = None
    """The number of steps so far."""
    num_steps: Any = None
    """The length of the run, or `OPEN_ENDED`."""
    grads: Any = ()
    """The gradients at `params`, then those at each other point that the rule has asked for."""
    loss: Any = None
    """The loss, for an optimizer that reads it."""
    scale: Any = None
    """The factor by which a scheduler has changed the rate."""
    has_grad: Any = None
    """A flag for each parameter, or None if all have a gradient."""


class Rule:
    """An optimizer on some of a model's parameters. Each method returns the inputs that change."""

    def __init__(
        self,
        opt: Optimizer,
        layout: Layout,
        shapes: Mapping[str, jax.ShapeDtypeStruct],
        every_path: Sequence[str],
    ) -> None:
        self._opt, self._layout, self._paths = opt, layout, list(shapes)
        # The model's other parameters are hidden, so that patterns may still name them.
        self._hidden = dict.fromkeys(every_path, optax.MaskedNode())
        init = route.compiled_for("accelerator", opt.as_optax(_FIRST_HORIZON, layout).init)
        self._state = jax.eval_shape(init, self._tree(list(shapes.values())))
        plain = jax.eval_shape(trees.unwrap_keys, self._state)
        self.leaves = [
            self._leaf(*pair) for pair in jax.tree.leaves_with_path(precision.without_master(plain))
        ]
        if isinstance(plain, precision.MasterState):
            masters = jax.tree.leaves_with_path(plain.master)
            self.leaves += [Leaf(key.key, MASTER, MASTER, like) for (key,), like in masters]

    def _leaf(self, path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> Leaf:
        own = [key for key in path if getattr(key, "key", None) in self._hidden]
        name = f"rule/{trees.path_name(tuple(key for key in path if key not in own[:1]))}"
        return Leaf(own[0].key if own else None, name, trees.path_name(path), like)

    def _tree(self, leaves: Sequence[Any]) -> Tree:
        return self._hidden | dict(zip(self._paths, leaves, strict=True))

    def _list(self, tree: Tree) -> Arrays:
        return [tree[path] for path in self._paths]

    def _unflatten(self, leaves: Arrays) -> optax.OptState:
        state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)
        return trees.wrap_keys(state, self._state)

    def init(self, inputs: Inputs, num_steps: int, facts: Facts | None) -> Inputs:
        horizon = num_steps or (_FIRST_HORIZON if self._opt.needs_num_steps else None)
        state = self._opt.as_optax(horizon, self._layout, facts).init(self._tree(inputs.params))
        return inputs._replace(state=jax.tree.leaves(trees.unwrap_keys(state)))

    def average(self, inputs: Inputs) -> Inputs:
        opt = self._opt.with_defaults(layout=self._layout)
        average = opt.eval_params(self._unflatten(inputs.state), self._tree(inputs.params))
        return inputs._replace(params=self._list(average))

    def update(self, inputs: Inputs, is_open_ended: bool) -> Inputs:
        """Takes a step. If the rule wants a gradient that `inputs` lacks, it only moves there."""
        params, state = self._tree(inputs.params), self._unflatten(inputs.state)
        first, *later = map(self._tree, inputs.grads)
        points = []

        def grad_fn(point: Tree) -> Tree:
            points.append(point)
            return later[len(points) - 1] if len(points) <= len(later) else first

        horizon = None if is_open_ended else inputs.num_steps
        if is_open_ended and self._opt.needs_num_steps:  # the end is always as far off as the start
            horizon = jnp.maximum(2 * inputs.step, _FIRST_HORIZON)
        opt, flags = _scaled(self._opt, inputs.scale), None
        if inputs.has_grad is not None:
            flags = _taking_part(dict(zip(self._paths, inputs.has_grad, strict=True)), state)
            opt = _Changed.of(_resting_in_averages(opt, flags), flags=flags)
        extra = {"key": jax.random.fold_in(jax.random.key(0), inputs.step), "grad_fn": grad_fn}
        extra |= {} if inputs.loss is None else {"value": inputs.loss}
        steps, new = opt.as_optax(horizon, self._layout).update(first, state, params, **extra)
        if len(inputs.grads) < self._opt.gradients_per_step:
            point = points[len(later)] if len(points) > len(later) else params
            return inputs._replace(params=self._list(trees.cast_like(point, params)))
        leaves = jax.tree.leaves(trees.unwrap_keys(new))
        return inputs._replace(
            params=self._list(optax.apply_updates(params, steps)),
            state=leaves if flags is None else self._rested(leaves, inputs, flags),
            step=optax.safe_increment(inputs.step),
        )

    def _rested(self, new: Arrays, old: Inputs, flags: Flags) -> Arrays:
        """Keeps the state of each resting parameter, except its average and its summed gradient."""
        state = precision.without_master(self._unflatten(old.state))
        wide = self._tree([p.astype(jnp.promote_types(p.dtype, jnp.float32)) for p in old.params])
        averages = self._opt.with_defaults(layout=self._layout).eval_params(state, wide)
        sums = [window.acc_grads for window in _windows(state)]
        going_on = set(map(id, jax.tree.leaves((averages, sums))))
        return [
            after
            if leaf.owner is None or id(before) in going_on
            else jnp.where(flags[leaf.owner], after, before)
            for leaf, after, before in zip(self.leaves, new, old.state, strict=True)
        ]


def beneath_averages(opt: Optimizer) -> Optimizer:
    """Returns the optimizer that takes the steps, inside any `EMA`s."""
    return beneath_averages(opt.optimizer) if isinstance(opt, EMA) else opt


def ever_averages(opt: Optimizer) -> bool:
    return opt.averages_params or opt.averages_past_the_end


def _windows(state: optax.OptState) -> list[optax.MultiStepsState]:
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, optax.MultiStepsState))
    found = [node for node in nodes if isinstance(node, optax.MultiStepsState)]
    return found + [inner for window in found for inner in _windows(window.inner_opt_state)]


def _taking_part(has_grad: Flags, state: optax.OptState) -> Flags:
    """A parameter takes part if it has a gradient now, or had one in an accumulation's window."""
    flags = dict(has_grad)
    for window in _windows(state):
        for (key, *_), total in jax.tree.leaves_with_path(window.acc_grads):
            flags[key.key] |= (window.mini_step > 0) & jnp.any(total != 0)
    return flags


def _replaced(opt: Optimizer, /, **attributes: Any) -> Optimizer:
    twin = copy.copy(opt)
    vars(twin).update(attributes)  # it may be a frozen dataclass
    return twin


def _scaled(opt: Optimizer, scale: jax.Array) -> Optimizer:
    """Scales the steps before an average sees them."""
    if isinstance(opt, EMA):
        return _replaced(opt, optimizer=_scaled(opt.optimizer, scale))
    return opt if opt.averages_params else _Changed.of(opt, scale=scale)


def _resting_in_averages(opt: Optimizer, flags: Flags) -> Optimizer:
    """Keeps each average from following a step that a resting parameter does not take."""
    averages_here = opt.averages_params and (isinstance(opt, EMA) or not isinstance(opt, Wrapper))

    def member(value: Any) -> Any:
        if isinstance(value, dict) and any(isinstance(x, Optimizer) for x in value.values()):
            return {key: member(x) for key, x in value.items()}
        if not isinstance(value, Optimizer):
            return value
        inner = _resting_in_averages(value, flags)
        return _Changed.of(inner, flags=flags) if averages_here else inner

    return _replaced(opt, **{name: member(value) for name, value in vars(opt).items()})


@dataclasses.dataclass
class _Changed(Wrapper):
    """Changes an optimizer's steps. Its state is that optimizer's, so checkpoints do not see it."""

    change: Callable[[str, jax.Array], jax.Array]

    @staticmethod
    def of(opt: Optimizer, scale: Scalar = None, flags: Flags | None = None) -> "_Changed":
        if flags is None:
            return _Changed(opt, lambda path, step: jnp.asarray(scale, step.dtype) * step)
        return _Changed(opt, lambda path, step: jnp.where(flags[path], step, -0.0))

    @property
    def name(self) -> str:
        return self.optimizer.name

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        inner = self.optimizer.as_optax(num_steps, self.layout, self.facts)

        def update(*arguments: Tree, **extra: Any) -> tuple[Tree, optax.OptState]:
            steps, state = inner.update(*arguments, **extra)
            return jax.tree.map_with_path(lambda at, x: self.change(at[0].key, x), steps), state

        return optax.GradientTransformationExtraArgs(inner.init, update)

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        return self.optimizer.eval_params(rule_state, params)
