"""`torch.optim.Optimizer`'s interface, around runs of a `base.Optimizer`."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from metaopt import base
from metaopt._util.errors import MetaoptError, check_non_negative
from metaopt.baselines.wrappers import Wrapper
from metaopt.layout import Layout
from metaopt.torch import _modules
from metaopt.torch._run import Run, Saved, placement

Loss = torch.Tensor | float

_FORMAT_VERSION = 1
# What PyTorch's own optimizers read from a group, and a loop may try to set.
_FOREIGN_SETTINGS = {"betas", "eps", "momentum", "weight_decay"}


class Optimizer(torch.optim.Optimizer):
    """Trains a PyTorch model with any `base.Optimizer`, whose jitted update reads its tensors.

    `param_groups[0]["lr"]` starts at `opt`'s learning rate, or at 1 if `opt` has a schedule or no
    rate. Changing it, as a scheduler does, scales the step in proportion.

    Args:
        model: Its parameters that require a gradient are trained, and its modules give the layout.
        opt: A hand-designed or learned optimizer.
        num_steps: How often `step` will be called, if `opt` needs to know.
        layout: What the modules cannot tell, such as the head or a tensor of stacked experts.

    Examples:
        >>> import torch
        >>> import metaopt.torch
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.ones_(model.weight)
        >>> optimizer = metaopt.torch.Optimizer(model, metaopt.baselines.SGD(0.25), num_steps=10)
        >>> loss = model(torch.ones(1)).square().sum()
        >>> loss.backward()
        >>> _ = optimizer.step(loss=loss)
        >>> model.weight.item()
        0.5
    """

    def __init__(
        self,
        model: nn.Module,
        opt: base.Optimizer,
        num_steps: int | None = None,
        layout: Layout | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise MetaoptError(
                "Pass the torch.nn.Module itself, since its modules give the layout; got a "
                f"{type(model).__name__}. A list of tensors can go in a torch.nn.ParameterList."
            )
        if not isinstance(opt, base.Optimizer):
            raise MetaoptError(
                f"opt must be a base.Optimizer, such as metaopt.pretrained(); got {opt!r}."
            )
        base.as_optax(opt, num_steps, layout)  # checks both
        if not list(model.parameters()):
            raise MetaoptError(f"{type(model).__name__} has no parameters.")
        self._model, self._opt, self._num_steps = _modules.unwrap(model), opt, num_steps
        self._layout = layout or Layout()
        self._steps = 0
        self._runs: list[Run] = []
        # A copy's runs wait here for its first step, since its model may not be whole yet.
        self._saved: list[Saved] = []
        self._is_averaged = False
        super().__init__(model.parameters(), {"lr": _own_rate(opt)})

    def describe(self) -> str:
        """The table of `Layout.describe`: how the optimizer reads each parameter."""
        params = _modules.parameters(self._model)
        layout = _modules.layout(self._model, params, self._layout)
        return layout.describe(_modules.shapes(params))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused: there is one group, which follows the model."""
        if self.param_groups:
            raise MetaoptError(
                "This optimizer trains every parameter of its model that requires a gradient, even "
                "one that is unfrozen or added later. For a rate per group, use baselines.Groups."
            )
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of the model's parameters."""
        self.param_groups[0]["params"] = list(self._model.parameters())
        super().zero_grad(set_to_none)

    @torch.compiler.disable
    def step(  # type: ignore[override]
        self, closure: Callable[[], Loss] | None = None, *, loss: Loss | None = None
    ) -> Loss | None:
        """Takes one step, and returns the loss.

        Args:
            closure: Zeroes the gradients, computes the loss, calls `backward` and returns the
                loss. SAM needs it, and calls it twice.
            loss: The loss of this batch, for an optimizer that reads it, if there is no closure.
        """
        scale = self._scale()
        if self._is_averaged:
            raise MetaoptError("step was called inside averaged(): the step would be undone.")
        if closure is None and self._opt.gradients_per_step > 1:
            raise MetaoptError(f"{self._opt.name} takes a second gradient: call step(closure).")
        if closure is not None and not callable(closure):
            raise MetaoptError("step's first argument is a closure. Pass a loss as step(loss=...).")
        again = self._repeater(closure)
        if closure is not None:
            with torch.enable_grad():
                returned = closure()
            loss = returned if loss is None else loss
        value = self._value(loss) if self._opt.needs_loss else None
        self._follow_model()
        for update in [run.prepare(value, scale, again) for run in self._runs]:
            update()
        self._steps += 1
        return loss

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside it the model holds the weights to evaluate: schedule-free's or EMA's average."""
        with contextlib.ExitStack() as stack:
            if self._opt.averages_params and self._steps and not self._is_averaged:
                self._follow_model()
                for run in self._runs:
                    stack.enter_context(run.averaged())
            stack.callback(setattr, self, "_is_averaged", self._is_averaged)
            self._is_averaged = True
            yield

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, on the CPU, which `torch.load(weights_only=True)` can read."""
        packed = super().state_dict()
        own = {"version": _FORMAT_VERSION, "steps": self._steps, "runs": self._save_runs()}
        return packed | {"metaopt": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues from a `state_dict`. One that does not fit changes nothing."""
        own = state_dict.get("metaopt")
        if own is None:
            raise MetaoptError("This state_dict was not made by a metaopt.torch.Optimizer.")
        if own["version"] > _FORMAT_VERSION:
            raise MetaoptError(f"This state_dict has format {own['version']}: upgrade metaopt.")
        runs = [self._restore(saved) for saved in own["runs"]]
        super().load_state_dict(state_dict)
        self._steps, self._runs, self._saved = own["steps"], runs, []

    def __getstate__(self) -> dict[str, Any]:
        names = "_model", "_opt", "_num_steps", "_layout", "_steps"
        own = {"_runs": [], "_saved": self._save_runs(), "_is_averaged": False}
        return super().__getstate__() | {name: getattr(self, name) for name in names} | own

    def _save_runs(self) -> list[Saved]:
        return self._saved + [run.save() for run in self._runs]

    def _restore(self, saved: Saved) -> Run:
        params = _modules.parameters(self._model)
        for path, shape in saved["shapes"].items():
            if path not in params or params[path].shape != shape:
                raise MetaoptError(
                    f"The optimizer's state is for a parameter {path} of shape {shape}, which the "
                    "model does not have. Make a new optimizer."
                )
        own = {path: params[path] for path in saved["shapes"]}
        run = Run(self._model, own, self._opt, self._num_steps, self._layout)
        run.load(saved)
        return run

    def _follow_model(self) -> None:
        """Catches up with parameters that were moved, cast, replaced, unfrozen or added."""
        params = _modules.parameters(self._model)
        self.param_groups[0]["params"] = list(params.values())
        self._runs, self._saved = self._runs + list(map(self._restore, self._saved)), []
        for index, run in enumerate(self._runs):
            now = {path: params[path] for path in run.params if path in params}
            if placement(now) == run.placement:
                run.params = now
            else:
                self._runs[index] = self._restore(run.save())
        known = {path for run in self._runs for path in run.params}
        if new := {path: p for path, p in params.items() if p.requires_grad and path not in known}:
            left = self._num_steps and max(self._num_steps - self._steps, 1)
            self._runs.append(Run(self._model, new, self._opt, left, self._layout))

    def _scale(self) -> float:
        group = self.param_groups[0]
        if foreign := sorted(_FOREIGN_SETTINGS & group.keys()):
            raise MetaoptError(f"Only lr can be set in param_groups. Give {foreign[0]} to opt.")
        check_non_negative("lr", group["lr"])
        scale = float(group["lr"]) / _own_rate(self._opt)
        if scale != 1 and self._opt.averages_params:
            raise MetaoptError(
                f"{self._opt.name} averages its own steps, so lr cannot be changed from outside. "
                "Give it one of metaopt's schedules in place of the scheduler."
            )
        return scale

    def _value(self, loss: Loss | None) -> float:
        if loss is None:
            raise MetaoptError(
                f"{self._opt.name} needs the loss: call step(loss=loss), or step(closure) with a "
                "closure that returns it."
            )
        value = torch.as_tensor(loss, dtype=torch.float64).detach()
        if value.numel() != 1:
            raise MetaoptError(f"The loss must be one number; got the shape {tuple(value.shape)}.")
        if dist.is_available() and dist.is_initialized():  # or the replicas would drift apart
            value = value.to(self.param_groups[0]["params"][0].device) / dist.get_world_size()
            dist.all_reduce(value)
        return value.item()

    def _repeater(self, closure: Callable[[], Loss] | None) -> Callable[[], Any]:
        """Repeats the coming call of the closure, with its dropout, and leaves no trace of that."""
        if closure is None or self._opt.gradients_per_step == 1:
            return contextlib.nullcontext
        on_cpu = torch.get_rng_state()
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

        @contextlib.contextmanager
        def again() -> Iterator[None]:
            grads = {param: param.grad for param in self._model.parameters()}
            buffers = {buffer: buffer.clone() for buffer in self._model.buffers()}
            self.zero_grad()
            try:
                with torch.random.fork_rng(range(len(on_gpus))), torch.enable_grad():
                    torch.set_rng_state(on_cpu)
                    torch.cuda.set_rng_state_all(on_gpus)
                    closure()
                yield
            finally:
                for param, grad in grads.items():
                    param.grad = grad
                for buffer, before in buffers.items():
                    buffer.detach().copy_(before)

        return again


def _own_rate(opt: base.Optimizer) -> float:
    """The learning rate, if that is a positive number; else 1."""
    if isinstance(opt, Wrapper):
        return _own_rate(opt.optimizer)
    rate = getattr(opt, "learning_rate", None)
    return float(rate) if isinstance(rate, numbers.Real) and float(rate) > 0 else 1.0
