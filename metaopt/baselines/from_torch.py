"""Any `torch.optim` class as a `base.Optimizer`, which runs unchanged in a callback on the host."""

import inspect
import io
import pickle
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import schedules
from metaopt.layout import View, read

_TRIAL_STEPS = 3
_SPARE_BYTES = 4096
# PyTorch has one random generator, and each of JAX's devices calls from its own thread.
_ONE_AT_A_TIME = threading.Lock()


class TorchState(NamedTuple):
    """The state of a PyTorch optimizer between two steps."""

    step: jax.Array
    """The number of steps so far."""
    first_rate: jax.Array
    """The rate that the class is made with. A schedule changes it afterwards, as in PyTorch."""
    packed: jax.Array
    """The object's attributes, pickled and padded to a fixed number of bytes."""


def is_torch_class(factory: object) -> bool:
    """Says whether this is a subclass of `torch.optim.Optimizer`, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return bool(torch) and inspect.isclass(factory) and issubclass(factory, torch.optim.Optimizer)  # type: ignore[union-attr]


def from_torch(cls: type, learning_rate: schedules.Rate, **options: Any) -> Optimizer:
    """Returns the optimizer that `cls(params, lr=learning_rate, **options)` is in PyTorch.

    The class sees each tensor as a PyTorch model would store it, so matrices are outputs-first. The
    rate and any number among the options may be traced. A meta-gradient cannot pass through it.
    """
    return _Torch(cls, learning_rate, options)


class _Torch(Optimizer):
    on_host = True
    """Its step time measures the callback, and cannot be compared with a compiled rule's."""

    def __init__(self, cls: type, rate: schedules.Rate, options: dict[str, Any]) -> None:
        self._cls, self._rate = cls, rate
        self._leaves, self._structure = jax.tree.flatten(options)
        self.needs_num_steps = schedules.needs_num_steps(rate)
        self.averages_params = hasattr(cls, "eval") and hasattr(cls, "train")

    @property
    def name(self) -> str:
        return f"torch_{self._cls.__name__}"

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        bound = schedules.bind(self._rate, num_steps)
        rate = bound if callable(bound) else lambda count: bound

        def init(params: Tree) -> TorchState:
            peak = getattr(self._rate, "learning_rate", rate(0))
            packed = jnp.zeros(self._bytes_needed(params), jnp.uint8)
            return TorchState(jnp.zeros((), jnp.int32), jnp.asarray(peak, jnp.float32), packed)

        def update(grads: Tree, state: TorchState, params: Tree) -> tuple[Tree, TorchState]:
            new, packed = self._call(state, params, grads, rate(state.step))
            steps = jax.tree.map(jnp.subtract, new, params)
            return steps, state._replace(step=optax.safe_increment(state.step), packed=packed)

        return optax.GradientTransformation(init, update)  # type: ignore[arg-type]

    def eval_params(self, rule_state: TorchState, params: Tree) -> Tree:
        return self._call(rule_state, params)[0] if self.averages_params else params

    def _call(
        self, state: TorchState, params: Tree, grads: Tree = None, rate: Scalar = 0.0
    ) -> tuple[Tree, jax.Array]:
        """Takes a step on the host, or without `grads` fetches the weights to evaluate."""
        views = read(self.layout, params)
        weights, gradients = (
            _to_torch(views, params),
            None if grads is None else _to_torch(views, grads),
        )
        traced = {i: x for i, x in enumerate(self._leaves) if isinstance(x, jax.Array)}
        fixed = [None if i in traced else x for i, x in enumerate(self._leaves)]
        cls, structure = self._cls, self._structure

        def on_host(*given: Any) -> tuple[list[np.ndarray], np.ndarray]:
            state, weights, gradients, rate, traced = jax.tree.map(np.asarray, given)
            leaves = [traced[i].item() if i in traced else x for i, x in enumerate(fixed)]
            options = jax.tree.unflatten(structure, leaves) | {"lr": state.first_rate.item()}
            packed = state.packed.tobytes() if state.step else b""
            new, packed = _advance(
                cls, options, packed, weights, gradients, rate.item(), state.step
            )
            if len(packed) > state.packed.size:
                raise MetaoptError(f"The state of {cls.__name__} keeps growing, so it cannot run.")
            return new, np.frombuffer(packed.ljust(state.packed.size, b"\0"), np.uint8)

        results = weights, state.packed
        new, packed = jax.pure_callback(
            on_host, results, state, weights, gradients, rate, traced, vmap_method="sequential"
        )
        # Inside `shard_map`, a callback's result must be told that it differs between devices.
        return _from_torch(views, new, params), jnp.where(True, packed, state.packed)

    def _bytes_needed(self, params: Tree) -> int:
        """Measures the state after a few steps on random gradients, and checks that they work."""
        shapes = jax.eval_shape(lambda tree: _to_torch(read(self.layout, tree), tree), params)
        defaults = inspect.signature(self._cls).parameters

        def stand_in(name: str, value: Any) -> Any:
            if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)):
                return jax.tree.map(lambda x: x.item() if isinstance(x, jax.Array) else x, value)
            default = defaults[name].default if name in defaults else inspect.Parameter.empty
            usual = (
                default and default is not inspect.Parameter.empty
            )  # a momentum of 0 has no state
            return default if usual else jax.tree.map(lambda _: 0.5, value)

        given = jax.tree.unflatten(self._structure, self._leaves)
        options = {name: stand_in(name, value) for name, value in given.items()} | {"lr": 1e-3}
        random, packed = np.random.default_rng(0), b""
        arrays = [random.normal(size=x.shape).astype(x.dtype) for x in shapes]
        try:
            for count in range(_TRIAL_STEPS):
                _, packed = _advance(self._cls, options, packed, arrays, arrays, 1e-3, count)
        except Exception as error:
            raise MetaoptError(
                f"{self._cls.__name__} cannot take a plain step() on this model: {error}"
            ) from error
        return len(packed) + len(packed) // 64 + _SPARE_BYTES


def _order(view: View) -> list[int]:
    """Returns PyTorch's axes, (stack, outputs, inputs, *window), among the canonical ones."""
    rank = len(view.canonical_shape)
    if view.role in ("vector", "embedding"):
        return list(range(rank + 1))
    return [0, rank, rank - 1, *range(1, rank - 1)]


def _to_torch(views: Sequence[View], tree: Tree) -> list[jax.Array]:
    """Returns the tensors as PyTorch stores them, with each layer of a stack as one of them."""
    pairs = zip(views, jax.tree.leaves(tree), strict=True)
    return [x for view, leaf in pairs for x in view.to_canonical(leaf).transpose(_order(view))]


def _from_torch(views: Sequence[View], tensors: Sequence[jax.Array], like: Tree) -> Tree:
    left = iter(tensors)
    stacks = [jnp.stack([next(left) for _ in range(view.stack)]) for view in views]
    leaves = [
        view.from_canonical(stack.transpose(np.argsort(_order(view)).tolist()))
        for view, stack in zip(views, stacks, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _advance(
    cls: type,
    options: dict[str, Any],
    packed: bytes,
    weights: Sequence[np.ndarray],
    gradients: Sequence[np.ndarray] | None,
    rate: float,
    count: Any,
) -> tuple[list[np.ndarray], bytes]:
    """Makes the optimizer, gives it its attributes back, and takes a step or evaluates."""
    import torch

    params = [torch.nn.Parameter(torch.tensor(array)) for array in weights]
    with _ONE_AT_A_TIME, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(count))
        optimizer, peak = cls(params, **options), options["lr"]
        # A class may give some groups another rate, which a scheduler scales in proportion.
        shares = [group.get("lr", peak) / peak if peak else 1 for group in optimizer.param_groups]
        if packed:
            vars(optimizer).update(_Unpickler(packed, params).load())
        elif hasattr(optimizer, "train"):
            optimizer.train()
        if gradients is None:
            optimizer.eval()
            return [param.detach().numpy() for param in params], packed
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = torch.tensor(gradient)
        for group, share in zip(optimizer.param_groups, shares, strict=True):
            group["lr"] = share * rate
        try:
            optimizer.step()
        except torch.linalg.LinAlgError:  # the run has diverged
            return [np.full_like(array, np.nan) for array in weights], packed
    return [param.detach().numpy() for param in params], _Pickler(params).attributes(optimizer)


class _Pickler(pickle.Pickler):
    """Stores a parameter as its position, and other tensors as arrays, which is much faster."""

    def __init__(self, params: Sequence[Any]) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self._file, self._torch = file, sys.modules["torch"]
        self._positions = {id(param): position for position, param in enumerate(params)}

    def attributes(self, optimizer: object) -> bytes:
        """Pickles all but the hooks and functions, which the constructor makes again."""
        self.dump(
            {
                name: value
                for name, value in vars(optimizer).items()
                if not (name.startswith("_optimizer_") or callable(value))
            }
        )
        return self._file.getvalue()

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is self._torch.Tensor and value.dtype != self._torch.bfloat16:
            return self._torch.from_numpy, (value.numpy(force=True),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: bytes, params: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(packed))
        self._params = params

    def persistent_load(self, position: int) -> Any:
        return self._params[position]
