"""The frame that every learned architecture fills in."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from metaopt._util.errors import MetaoptError, check_count, check_flag, check_non_negative
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.learned.tensors import Stacks

Groups = list[Any]
Layers = list[tuple[jax.Array, jax.Array]]

_MOST_UNITS = 1 << 14
_MOST_LAYERS = 32


class Inputs(NamedTuple):
    """What a rule knows at one step. Tensors come in groups of one shape, as `stacks` made them."""

    stacks: Stacks
    params: Groups
    grads: Groups
    iteration: jax.Array
    num_steps: jax.Array
    loss: jax.Array


@dataclasses.dataclass(frozen=True)
class Architecture(LearnedOptimizer):
    """Fields are options. Their annotations say how they are checked."""

    needs_loss: ClassVar[bool] = False
    needs_num_steps: ClassVar[bool] = False
    pools_vectors: ClassVar[bool] = False
    mostly_products: ClassVar[bool] = False
    """Whether a step's time goes to matrix products, which need little of the compiler."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                is_depth = field.name.endswith(("layers", "steps"))
                check_count(field.name, value, _MOST_LAYERS if is_depth else _MOST_UNITS)
            elif field.type is bool:
                check_flag(field.name, value)
            elif field.type is float:
                check_non_negative(field.name, value)
            elif not isinstance(value, field.type):  # type: ignore[arg-type]
                raise MetaoptError(f"{field.name} must be text; got {value!r}.")

    @abc.abstractmethod
    def start(self, theta: Tree, stacks: Stacks, params: Groups) -> Tree:
        """The rule's first state."""

    @abc.abstractmethod
    def step(self, theta: Tree, state: Tree, inputs: Inputs) -> tuple[Groups, Tree]:
        """What to subtract from the parameters, and the next state."""

    def opt_fn(self, theta: Tree) -> Optimizer:
        return _Learned(self, theta)


class _Learned(Optimizer):
    def __init__(self, architecture: Architecture, theta: Tree) -> None:
        self.architecture, self.theta = architecture, jax.tree.map(jnp.asarray, theta)
        self.needs_loss, self.needs_num_steps = (
            architecture.needs_loss,
            architecture.needs_num_steps,
        )

    @property
    def name(self) -> str:
        return self.architecture.name

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        architecture, theta = self.architecture, self.theta

        def init(params: Tree) -> Any:
            stacks = Stacks(params, architecture.pools_vectors)
            state = architecture.start(theta, stacks, stacks.stack(params)) if stacks.count else ()
            return jnp.zeros((), jnp.int32), state

        def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            stacks, (iteration, inner) = Stacks(grads, architecture.pools_vectors), state
            if not stacks.count:
                return grads, state
            if params is None:
                raise MetaoptError(f"{self.name} reads the weights: pass params=... to update.")
            inputs = Inputs(
                stacks,
                stacks.stack(params),
                stacks.stack(grads),
                jnp.float32(iteration),
                jnp.float32(1 if num_steps is None else num_steps),
                jnp.float32(extra["value"] if architecture.needs_loss else 0),
            )
            with jax.numpy_rank_promotion("allow"):
                steps, inner = architecture.step(theta, inner, inputs)
            return stacks.unstack([-step for step in steps]), (
                optax.safe_increment(iteration),
                inner,
            )

        return optax.GradientTransformationExtraArgs(init, update)


def init_network(network: Callable[..., Any], key: jax.Array, *example: Any) -> Tree:
    return jax.tree.map(jnp.float32, hk.transform(network).init(key, *example))


def apply_network(network: Callable[..., Any], params: Tree, *inputs: Any) -> Any:
    return hk.transform(network).apply(params, None, *inputs)


def init_mlp(key: jax.Array, sizes: list[int]) -> Tree:
    """Haiku's parameters for an MLP; `sizes` starts with the input's."""
    return init_network(lambda x: hk.nets.MLP(sizes[1:])(x), key, jnp.zeros((1, sizes[0])))


def mlp_layers(params: Tree) -> Layers:
    modules = (params[f"mlp/~/linear_{index}"] for index in range(len(params)))
    return [(module["w"], module["b"]) for module in modules]


def with_constants(layers: Layers, constants: jax.Array) -> Layers:
    """Folds the last inputs, which are the same for every entry, into the first bias."""
    (weights, bias), count = layers[0], len(constants)
    return [(weights[:-count], bias + constants @ weights[-count:]), *layers[1:]]
