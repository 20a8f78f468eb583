"""`torch.optim.Optimizer`'s interface, around runs of a `base.Optimizer`."""

import contextlib
import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from metaopt import base
from metaopt._rules import shell
from metaopt._rules.facts import Facts
from metaopt._util.errors import MetaoptError, check_non_negative, check_positive
from metaopt.baselines.from_optax import NamedOptax
from metaopt.baselines.wrappers import Wrapper
from metaopt.layout import Layout
from metaopt.torch import _checkpoints, _closure, _handles, _modules, _tensors, _trainers
from metaopt.torch._modules import Params
from metaopt.torch._rule import OPEN_ENDED, beneath_averages, ever_averages
from metaopt.torch._run import Run, State

Loss = Tensor | float

# PyTorch's own optimizers read these from a group, so a loop may try to set them.
_FOREIGN_SETTINGS = ("betas", "eps", "momentum", "weight_decay")


class Optimizer(torch.optim.Optimizer):
    """Trains a PyTorch model with any `base.Optimizer`, as PyTorch's own operations.

    JAX traces the update once, on the CPU. Each step then runs on the parameters' device, and the
    state is in `optimizer.state`. Inside Hugging Face's `Trainer` or Lightning's, the trainer
    supplies the length of the run, the epochs and the loss.

    `param_groups[0]["lr"]` starts at `opt`'s learning rate, or at 1 if `opt` has a schedule or no
    rate. Changing it, as a scheduler does, scales the step in proportion.

    Args:
        model: Its parameters that require a gradient are trained, and its modules give the layout.
            Pass a `DistributedDataParallel` itself, and its processes share the matrix products.
        opt: A hand-designed or learned optimizer.
        num_steps: How often `step` will be called, if you know. With `math.inf`, an `opt` that must
            know is told 1,000 steps at first, and later twice the steps so far.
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
        num_steps: float | None = None,
        layout: Layout | None = None,
    ) -> None:
        model = _trainers.model_behind(model)
        if not isinstance(model, nn.Module):
            raise MetaoptError(
                "Pass the torch.nn.Module itself, since its modules give the layout; got a "
                f"{type(model).__name__}. A list of tensors can go in a torch.nn.ParameterList."
            )
        if not isinstance(opt, base.Optimizer):
            raise MetaoptError(
                f"opt must be a base.Optimizer, such as metaopt.pretrained(); got {opt!r}."
            )
        if num_steps is not None and num_steps != math.inf:
            check_positive("num_steps", num_steps)
        shell.check_layout(layout)
        if not list(model.parameters()):
            raise MetaoptError(f"{type(model).__name__} has no parameters.")
        self._model, self._opt, self._layout = _modules.unwrap(model), opt, layout or Layout()
        self._num_steps = num_steps
        self._runs: list[Run] = []
        self._handle = _handles.new(self)
        self._host = _trainers.Host(wrapped_model=model)
        self._own_rate = _own_setting(opt, "learning_rate") or 1.0
        defaults = {"lr": self._own_rate, "weight_decay": _own_setting(opt, "weight_decay")}
        super().__init__(model.parameters(), defaults | _checkpoints.PROGRESS)
        self._publish()
        _trainers.join()

    def __getstate__(self) -> dict[str, Any]:
        names = "_model", "_opt", "_layout", "_num_steps", "_runs", "_own_rate"
        own = {name: getattr(self, name) for name in names}
        return super().__getstate__() | own | {"_host": _trainers.Host(facts=self._host.facts)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_handle": _handles.new(self)})

    def describe(self) -> str:
        """Returns the table of `Layout.describe`: how the optimizer reads each parameter."""
        params = _modules.parameters(self._model)
        layout = _modules.layout(self._model, params, self._layout)
        return layout.describe(_modules.shapes(params))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses a second group, since the only one follows the model."""
        if self.param_groups:
            raise MetaoptError(
                "This optimizer trains every parameter of its model that requires a gradient, even "
                "one that is unfrozen or added later. For a rate per group, use baselines.Groups."
            )
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of the model's parameters."""
        if not torch.compiler.is_compiling():
            _trainers.join(is_training=True)
        if self.param_groups[0]["mode"] == "reloaded":
            self._set_mode("train")
        super().zero_grad(set_to_none)
        self._model.zero_grad(set_to_none)  # it may have new parameters

    def step(  # type: ignore[override]
        self, closure: Callable[[], Loss] | None = None, *, loss: Loss | None = None
    ) -> Loss | None:
        """Takes one step, and returns the loss.

        Args:
            closure: A function that zeroes the gradients, computes the loss, calls `backward` and
                returns the loss. SAM needs it, and calls it twice.
            loss: The loss of this batch, for an optimizer that reads it, if there is no closure.
        """
        if closure is None and self._opt.gradients_per_step > 1:
            raise MetaoptError(f"{self._opt.name} takes a second gradient: call step(closure).")
        if closure is not None and not callable(closure):
            raise MetaoptError("step's first argument is a closure. Pass a loss as step(loss=...).")
        again: Callable[[], Any] = contextlib.nullcontext
        stated = loss
        if closure is not None:
            if self._opt.gradients_per_step > 1:
                again = _closure.repeater(closure, self._model)
            with torch.enable_grad():
                returned = closure()
            loss = returned if loss is None else loss
        with torch.no_grad():
            value = None
            if self._opt.needs_loss:
                value = self._mean_loss(self._host.take_loss(loss) if stated is None else stated)
            guarded = self._model.parameters() if torch.compiler.is_compiling() else ()
            # PyTorch 2.11 does not guard on `requires_grad`, but it notices a new gradient.
            flags = tuple((p.requires_grad, p.grad is None) for p in guarded)
            _get_ready(self._handle, flags, self.param_groups[0]["mode"])
            scale = self._scale()
            updates = [run.prepare(value, scale, again) for run in self._stepping_runs()]
            for update in updates:
                update()
        return loss

    def eval(self) -> None:
        """Puts the weights to evaluate in the model: the optimizer's average, if it has one."""
        if self._has_average and self.param_groups[0]["mode"] != "averaged":
            self._set_mode("eval")

    def train(self) -> None:
        """Puts the trained weights back in the model, except those changed since `eval`."""
        _trainers.join(is_training=True)
        self._set_mode("train")

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Does what `eval` does, for the length of a `with` block."""
        before = self.param_groups[0]["mode"]
        self._set_mode("averaged")
        try:
            yield
        finally:
            self._set_mode("train" if before == "reloaded" else before)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, which `torch.load(weights_only=True)` can read.

        The copy is on the CPU, unless `torch.distributed` is in use.
        """
        _trainers.join()
        params = self._follow_model()
        trained = {path: param for path, param in params.items() if param.requires_grad}
        # A distributed checkpoint loads only into tensors that the `state_dict` has already.
        if trained and not self._runs and not _trainers.is_preparing():
            blank = self._new_run(trained)
            blank.allocate(number=-1)
            self.state.update({trained[path]: entry for path, entry in blank.state.items()})

        def copy(_: object, packed: dict[str, Any]) -> dict[str, Any]:
            return _checkpoints.copied(packed, list(params.values()))

        with self.register_state_dict_post_hook(copy, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues from a `state_dict`. One that does not fit changes nothing.

        If this optimizer was given another `num_steps`, that becomes the length of the whole run.
        """
        _trainers.join()
        params, runs = self._follow_model(), []

        def read(_: object, packed: dict[str, Any]) -> dict[str, Any]:
            group, loaded = _checkpoints.read(packed, params, self._new_run)
            runs.extend(loaded)
            if runs and self._num_steps is not None:
                _checkpoints.replan(runs, self._num_steps)
            own = {
                "params": list(range(len(params))),
                "weight_decay": self.defaults["weight_decay"],
            }
            return {"state": {}, "param_groups": [group | own]}

        def take(_: object) -> None:
            self._runs[:] = runs
            self._publish()
            if self.param_groups[0]["mode"] == "reloaded":
                for run in self._averaging_runs():
                    run.use_trained()

        # As hooks, these run after and before the user's own, and PyTorch casts no state.
        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(take, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @property
    def _rate(self) -> float:
        """The `lr` at which the steps are `opt`'s own."""
        is_optax = isinstance(_innermost(self._opt), NamedOptax)
        return 1.0 if is_optax and self.param_groups[0]["lr_was_a_factor"] else self._own_rate

    @property
    def _has_average(self) -> bool:
        """An average that starts past the end knows nothing of steps that a scheduler scaled."""
        return self._opt.averages_params or (
            self._opt.averages_past_the_end
            and bool(self.param_groups[0]["lr"] == self._rate)
            and any(run.is_past_the_end for run in self._runs)
        )

    @property
    def _takes_schedules(self) -> bool:
        """Whether `opt` has only constant rates, which it expects a scheduler to lower."""
        has_own = self._opt.needs_num_steps or beneath_averages(self._opt).averages_params
        return _has_constant_rates(self._opt) and not has_own

    def _plan(self, total: float, done: int, epochs: float | None) -> None:
        """Takes the length of the run from a trainer, unless the user has stated one."""
        self._host.facts = None if epochs is None else Facts(epochs=float(epochs))
        group = self.param_groups[0]
        self._host.steps_left = left = total - done
        if self._num_steps is None and (group["planned_steps"] not in (0, total) or not done):
            for run in self._runs:
                run.plan(OPEN_ENDED if left == math.inf else run.steps + max(int(left), 1))
        group["planned_steps"] = total

    def _stepping_runs(self) -> list[Run]:
        """Returns the runs that are not frozen, or none if no parameter has a gradient."""
        if all(p.grad is None for run in self._runs for p in run.params.values()):
            return []
        return [
            run
            for run in self._runs
            if any(p.requires_grad or p.grad is not None for p in run.params.values())
        ]

    def _averaging_runs(self) -> list[Run]:
        return self._runs if ever_averages(self._opt) else []

    @torch.no_grad()
    def _set_mode(self, mode: str) -> None:
        """Puts the weights of a mode in the model. `_checkpoints.PROGRESS` explains the modes."""
        group = self.param_groups[0]
        if group["mode"] != mode and ever_averages(self._opt):
            self._follow_model()
            for run in self._runs:
                if group["mode"] != "train" and (mode == "train" or group["mode"] == "reloaded"):
                    if group["mode"] == "eval":
                        run.leave_average()
                    elif group["mode"] != "reloaded" or not run.holds_trained():
                        run.use_trained()
                    run.forget_trained()
                if mode != "train" and group["mode"] in ("train", "reloaded"):
                    run.keep_trained()
                    if self._has_average:
                        run.show_average()
        group["mode"] = mode

    def _new_run(self, params: Params, through_wrappers: bool | None = None) -> Run:
        if through_wrappers is None:
            through_wrappers = self.param_groups[0]["reads_through_wrappers"]
        layout = _modules.layout(self._model, params, self._layout, through_wrappers)
        return Run(self._opt, params, list(_modules.parameters(self._model)), layout)

    def _publish(self) -> None:
        """Makes `state` show the runs. It is never empty, or PyTorch would step to fill it."""
        self.state.clear()
        for run in self._runs:
            self.state.update({run.params[path]: entry for path, entry in run.state.items()})
        if not self._runs:
            waiting = (param for param in self.param_groups[0]["params"] if param.requires_grad)
            self.state.update({param: {"run": torch.tensor(-1)} for param in waiting})

    def _follow_model(self) -> dict[str, nn.Parameter]:
        """Catches up with parameters that were moved, cast or replaced, and returns them all."""
        _tensors.reshard(self._model)
        params = _modules.parameters(self._model)
        self.param_groups[0]["params"] = list(params.values())
        if not self.state:  # the user has cleared it, to start again
            self._runs.clear()
        has_changed = not self._runs
        for number, run in enumerate(self._runs):
            if renamed := run.renamed(params):
                self._runs[number] = run = self._resumed(number, params, renamed)
                has_changed = True
            shapes = {
                path: tuple(at[0]) for path, at in zip(run.params, run.signature, strict=True)
            }
            now = _checkpoints.matching(params, shapes)
            has_changed |= any(now[path] is not param for path, param in run.params.items())
            if list(map(_tensors.signature, now.values())) == run.signature:
                run.params = now
                continue
            self._runs[number], has_changed = self._resumed(number, params, run.state), True
        if has_changed:
            self._publish()
        return params

    def _resumed(self, number: int, params: Params, state: State) -> Run:
        """Makes a run that goes on from `state`, with the parameters as they now are."""
        run = self._new_run({path: params[path] for path in state})
        run.load(number, state)
        if ever_averages(self._opt) and self.param_groups[0]["mode"] != "train":
            run.load_trained(state)
        return run

    def _get_ready(self) -> None:
        """Checks that a step may be taken, and starts a run for the parameters that have none."""
        _trainers.join(is_training=True)
        params, mode = self._follow_model(), self.param_groups[0]["mode"]
        if mode == "reloaded" and all(run.holds_trained() for run in self._averaging_runs()):
            self._set_mode("train")
        elif mode == "averaged":
            raise MetaoptError("step was called inside averaged(): the step would be undone.")
        elif mode != "train":
            raise MetaoptError(
                "The model holds its averaged weights. Call optimizer.train() before it runs."
            )
        known = {path for run in self._runs for path in run.params}
        if new := {path: p for path, p in params.items() if p.requires_grad and path not in known}:
            run = self._new_run(new)
            run.start(len(self._runs), self._steps_left(), self._host.facts)
            self._runs.append(run)
            self._publish()
        replicas = _tensors.replicas(self._host.wrapped_model)
        for run in self._runs:
            run.replicas = replicas

    def _steps_left(self) -> int:
        if self._runs:
            left = [max(run.num_steps - run.steps, 1) for run in self._runs if run.num_steps]
            return min(left, default=OPEN_ENDED)
        stated = self._host.steps_left if self._num_steps is None else self._num_steps
        if stated is None and self._opt.needs_num_steps:
            raise MetaoptError(f"{self._opt.name} needs the length of the run: pass num_steps=...")
        return OPEN_ENDED if stated is None or stated == math.inf else max(int(stated), 1)

    def _scale(self) -> Tensor | float:
        group = self.param_groups[0]
        for name in _FOREIGN_SETTINGS:
            if name in group and group[name] != self.defaults.get(name):
                raise MetaoptError(f"Only lr can be set in param_groups. Give {name} to opt.")
        if not (isinstance(group["lr"], Tensor) or torch.compiler.is_compiling()):
            check_non_negative("lr", group["lr"])
        if beneath_averages(self._opt).averages_params and group["lr"] != self._rate:
            raise MetaoptError(
                f"{self._opt.name} averages its own steps, so lr cannot be changed from outside. "
                "Give it one of metaopt's schedules in place of the scheduler."
            )
        scale = group["lr"] / self._rate
        return scale.reshape(()) if isinstance(scale, Tensor) else scale

    def _mean_loss(self, loss: Loss | None) -> Tensor:
        if loss is None:
            raise MetaoptError(
                f"{self._opt.name} needs the loss: call step(loss=loss), or step(closure) with a "
                "closure that returns it."
            )
        value = loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
        if value.numel() != 1:
            raise MetaoptError(f"The loss must be one number; got the shape {tuple(value.shape)}.")
        value = _tensors.local(value).reshape(())
        if _tensors.is_distributed():  # or the processes would drift apart
            device = self.param_groups[0]["params"][0].device
            value = value.to(device, torch.promote_types(value.dtype, torch.float32))
            value = value / dist.get_world_size()
            dist.all_reduce(value)
        return value


@torch.compiler.assume_constant_result  # so it runs while `torch.compile` traces, and not after
def _get_ready(optimizer: str, *guards: Hashable) -> bool:
    """A compiled step is traced again, and so comes here, when one of the `guards` changes."""
    _handles.OBJECTS[optimizer]._get_ready()
    return True


def _innermost(opt: base.Optimizer) -> base.Optimizer:
    return _innermost(opt.optimizer) if isinstance(opt, Wrapper) else opt


def _settings(opt: base.Optimizer) -> Mapping[str, Any]:
    """Returns the settings of the innermost optimizer. One from optax keeps them as options."""
    inner = _innermost(opt)
    return inner.options if isinstance(inner, NamedOptax) else vars(inner)


def _own_setting(opt: base.Optimizer, name: str) -> float:
    """Returns a setting of the innermost optimizer if that is a number, and else 0."""
    value = getattr(_innermost(opt), name, _settings(opt).get(name))
    return float(value) if isinstance(value, numbers.Real) else 0.0


def _has_constant_rates(opt: base.Optimizer) -> bool:
    if isinstance(opt, Wrapper):
        return all(map(_has_constant_rates, opt._members()))
    return isinstance(_settings(opt).get("learning_rate"), numbers.Real)
