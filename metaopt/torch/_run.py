"""One run of an optimizer over a fixed set of parameters: its state, and its jitted update."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from metaopt._cpu import route
from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.baselines.scaled import Scaled
from metaopt.layout import Layout
from metaopt.torch import _modules, _tensors

Params = Mapping[str, nn.Parameter]


class Saved(TypedDict):
    """A run in types that `torch.load(weights_only=True)` accepts."""

    shapes: dict[str, tuple[int, ...]]
    """Of the parameters, by path."""
    state: dict[str, torch.Tensor]
    """The optimizer's state, by path."""


class Inputs(NamedTuple):
    """What one update reads besides its state."""

    params: Tree
    grads: list[Tree]
    """The gradient at `params`, then those at the other points that the rule has asked for."""
    loss: np.floating | None
    scale: np.floating
    """Multiplies the step."""
    has_grad: np.ndarray | None
    """A flag for each parameter, or None if all have one. Traced, so any pattern is one compile."""


def placement(params: Params) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(param.shape, param.dtype, param.device) for param in params.values()]


class Run:
    """XLA never writes to memory that it does not own, so an update fills spare arrays.

    A parameter that can move then takes its array, and the one that it leaves is the next spare.
    Any other is copied into.
    """

    def __init__(
        self,
        model: nn.Module,
        params: Params,
        optimizer: Optimizer,
        num_steps: int | None,
        declared: Layout,
    ) -> None:
        self.params, self.placement = dict(params), placement(params)
        self._optimizer, self._every_path = optimizer, list(_modules.parameters(model))
        self._device = _tensors.jax_device(params.values())
        _tensors.check_lendable(params)
        self._is_double = any(param.dtype.to_real() == torch.float64 for param in params.values())
        layout = _modules.layout(model, params, declared)

        def init(params: Tree) -> tuple[OptState, Tree]:
            state = Scaled(optimizer).init(params, num_steps=num_steps, layout=layout)
            return jax.tree.map(jnp.copy, state._replace(params=None)), trees.zeros(params)

        self._state, self._spare = self._commit(self._jit(init)(self._lend(params)))
        self._held: dict[str, jax.Array] = {}
        self._step = self._jit(self._stepped, donate_argnums=(0, 1), keep_unused=True)
        self._next_point = self._jit(lambda state, inputs: self._update(state, inputs)[1])
        self._average = self._jit(
            lambda state, params: Scaled(optimizer).get_eval_params(state._replace(params=params))
        )

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        precision = jax.enable_x64(True) if self._is_double else contextlib.nullcontext()
        with precision, jax.default_device(self._device):
            yield

    def _jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        routed = route.compiled_for(self._device.platform, function)
        return self._settings()(jax.jit(routed, **options))

    def _commit(self, tree: Tree) -> Tree:
        """Commits arrays to the device, so that the first step compiles what later ones run."""
        with self._settings():
            return jax.block_until_ready(jax.device_put(tree, self._device))

    def _lend(self, tensors: Mapping[str, torch.Tensor]) -> Tree:
        with self._settings():
            lent = {path: _tensors.lend(tensor) for path, tensor in tensors.items()}
        return _modules.tree(lent, self._every_path)

    def _gradients(self) -> Tree:
        def gradient(param: nn.Parameter) -> torch.Tensor:
            if (grad := param.grad) is None:
                return torch.zeros_like(param)
            return grad.conj() if grad.is_complex() else grad  # JAX's is the conjugate

        return self._lend({path: gradient(param) for path, param in self.params.items()})

    def _update(self, state: OptState, inputs: Inputs) -> tuple[OptState, Tree]:
        """The next state, and the first point whose gradient is wanted but not yet in `inputs`."""
        known, wanted = iter(inputs.grads[1:]), []

        def grad_fn(point: Tree) -> Tree:
            if (grad := next(known, None)) is None:
                wanted.append(point)
            return inputs.grads[0] if grad is None else grad

        new = Scaled(self._optimizer, inputs.scale).update(
            state._replace(params=inputs.params),
            inputs.grads[0],
            loss=inputs.loss,
            key=jax.random.fold_in(jax.random.key(0), state.iteration),
            grad_fn=grad_fn,
        )
        return new, wanted[0] if wanted else None

    def _stepped(self, spare: Tree, state: OptState, inputs: Inputs) -> tuple[Tree, OptState]:
        new, _ = self._update(state, inputs)
        params, new = new.params, new._replace(params=None)
        if inputs.has_grad is None:
            return params, new
        has_grad = dict(zip(self.params, inputs.has_grad, strict=True))

        def rest(path: tuple[Any, ...], after: jax.Array, before: jax.Array) -> jax.Array:
            owners = [key.key for key in path if getattr(key, "key", None) in has_grad]
            return jnp.where(has_grad[owners[0]], after, before) if owners else after

        return params, jax.tree.map_with_path(rest, new, state)

    @contextlib.contextmanager
    def _moved_to(self, point: Tree) -> Iterator[None]:
        trained = {path: param.detach().clone() for path, param in self.params.items()}
        try:
            _tensors.copy_into(self.params.values(), [point[path] for path in self.params])
            yield
        finally:
            for path, param in self.params.items():
                param.detach().copy_(trained[path])

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        return self._moved_to(self._average(self._state, self._lend(self.params)))

    def prepare(
        self, loss: float | None, scale: float, again: Callable[[], Any]
    ) -> Callable[[], None]:
        """Gathers the gradients, and returns the update. `again()` is a context with new ones."""
        has_grad = {path: param.grad is not None for path, param in self.params.items()}
        if not any(has_grad.values()):
            return lambda: None
        # Before `_lend`, whose views would count as other users of the memory.
        moving: dict[str, nn.Parameter] = {}
        copied: dict[str, nn.Parameter] = {}
        for path, param in self.params.items():
            if has_grad[path]:
                (moving if _tensors.can_move(param) else copied)[path] = param
        real = np.float64 if self._is_double else np.float32
        inputs = Inputs(
            self._lend(self.params),
            [self._gradients()],
            None if loss is None else real(loss),
            real(scale),
            None if all(has_grad.values()) else np.array(list(has_grad.values())),
        )
        for _ in range(self._optimizer.gradients_per_step - 1):
            if point := jax.block_until_ready(self._next_point(self._state, inputs)):
                with self._moved_to(point), again():
                    inputs.grads.append(self._gradients())
                # Lent anew, so that on a GPU the update waits until they are back in place.
                inputs = inputs._replace(params=self._lend(self.params))

        def update() -> None:
            new, self._state = self._step(self._spare, self._state, inputs)
            self._spare = dict(jax.block_until_ready(new))
            _tensors.copy_into(copied.values(), [new[path] for path in copied])
            _tensors.move(list(moving.values()), [new[path] for path in moving])
            with self._settings():
                for path in moving:
                    left, self._held[path] = self._held.get(path), new[path]
                    self._spare[path] = jnp.copy(new[path]) if left is None else left

        return update

    def save(self) -> Saved:
        state = trees.by_path(trees.unwrap_keys(self._state))
        return {
            "shapes": {p: tuple(at[0]) for p, at in zip(self.params, self.placement, strict=True)},
            "state": {path: _tensors.to_cpu(array) for path, array in state.items()},
        }

    def load(self, saved: Saved) -> None:
        """Takes the saved state, in this run's dtypes and on its device."""
        found = {path: tuple(tensor.shape) for path, tensor in saved["state"].items()}
        own = {path: x.shape for path, x in trees.by_path(trees.unwrap_keys(self._state)).items()}
        if misfits := sorted(found.items() ^ own.items()):
            raise MetaoptError(
                f"The saved state does not fit {self._optimizer.name}: only one of them has "
                f"{misfits[0][0]} with the shape {misfits[0][1]}. Was it made by another "
                "optimizer, another version of pretrained, or with another layout?"
            )

        def restore(arrays: dict[str, jax.Array], like: OptState) -> OptState:
            state = trees.wrap_keys(trees.from_paths(like, arrays), like)
            return jax.tree.map(jnp.copy, trees.cast_like(state, like))

        arrays = {path: _tensors.lend(tensor.cpu()) for path, tensor in saved["state"].items()}
        self._state = self._commit(self._jit(restore)(arrays, self._state))
