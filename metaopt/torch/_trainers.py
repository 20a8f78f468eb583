"""Connects the optimizer to Hugging Face's `Trainer` or to Lightning's, if one is calling it.

Neither tells an optimizer how long the run is or what the loss was. So the optimizer finds the
trainer among its callers, and adds a callback to it.
"""

import copy
import dataclasses
import functools
import importlib
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from metaopt._rules.facts import Facts
from metaopt._util.errors import MetaoptError

_HUGGING_FACE = "transformers.trainer"
_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


@dataclasses.dataclass
class Host:
    """What the loop around an optimizer has told it."""

    wrapped_model: nn.Module | None = None
    """The model as the loop calls it, perhaps inside `DistributedDataParallel`."""
    steps_left: float | None = None
    """The number of steps that a trainer will take, which may be infinite."""
    facts: Facts | None = None
    """The epochs that a trainer will run."""
    losses: list[Tensor] = dataclasses.field(default_factory=list)
    """Each microbatch's share of the loss of the coming step."""

    def take_loss(self, otherwise: Any) -> Any:
        losses, self.losses = self.losses, []
        return sum(losses) if losses else otherwise


def _callers(*modules: str) -> Iterator[tuple[str, str, Any]]:
    """Yields the module, the name and the `self` of each running method of those modules."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module in modules and frame.f_code.co_varnames[:1] == ("self",):
            yield module, frame.f_code.co_name, frame.f_locals["self"]


def is_preparing() -> bool:
    """Says whether Accelerate is asking for the state only to move it to the device."""
    return any(name == "__init__" for _, name, _ in _callers("accelerate.optimizer"))


def model_behind(given: Any) -> Any:
    """Returns the model, where Hugging Face's `Trainer` passes groups of its parameters."""
    for _, name, trainer in _callers(_HUGGING_FACE) if isinstance(given, list) else ():
        if name == "create_optimizer":
            if trainer.args.weight_decay:
                raise MetaoptError(
                    "Give weight_decay to opt, and leave it out of TrainingArguments."
                )
            return trainer.model
    return given


def join(is_training: bool = False) -> None:
    """Adds the callback to the trainer that is calling, if there is one and it lacks it."""
    for module, _, trainer in _callers(_HUGGING_FACE, *_LIGHTNING):
        is_hugging_face = module == _HUGGING_FACE
        callbacks = (trainer.callback_handler if is_hugging_face else trainer).callbacks
        if not any(isinstance(callback, _Callback) for callback in callbacks):
            if is_hugging_face:
                callbacks.append(
                    _subclass(_HuggingFace, "transformers", "TrainerCallback")(trainer)
                )
                if is_training:
                    callbacks[-1].on_train_begin(trainer.args, trainer.state, trainer.control)
            else:  # before the callbacks that save, which must come last
                package = module.removesuffix(".trainer.trainer")
                callbacks.insert(0, _subclass(_Lightning, package, "Callback")())
                if is_training and trainer.training:
                    callbacks[0].on_train_start(trainer, trainer.lightning_module)
        return


@functools.cache
def _subclass(hooks: type, package: str, name: str) -> type:
    """Makes a callback class without importing its framework before it is needed."""
    return type("MetaoptCallback", (hooks, getattr(importlib.import_module(package), name)), {})


def _ours(optimizers: list[Any]) -> list[Any]:
    """Returns those optimizers that are metaopt's, without the frameworks' wrappers."""
    found = []
    for optimizer in optimizers:
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = inner
        found += [optimizer] if isinstance(getattr(optimizer, "_host", None), Host) else []
    return found


class _Callback:
    """Marks both callbacks."""


class _HuggingFace(_Callback):
    """`Trainer` itself calls `train` before each step, and `eval` before each evaluation."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._backward = trainer, None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        for optimizer in _ours([trainer.optimizer]):
            if optimizer._opt.gradients_per_step > 1:
                raise MetaoptError(
                    f"{optimizer._opt.name} takes a second gradient, which Trainer cannot supply. "
                    "Use Lightning, or your own loop with step(closure)."
                )
            optimizer._host.wrapped_model = trainer.model_wrapped
            optimizer._plan(state.max_steps, state.global_step, self._epochs(args, state))
            if trainer._created_lr_scheduler and not optimizer._takes_schedules:
                self._drop_scheduler(args, optimizer._opt.name)
            if optimizer._opt.needs_loss and trainer.accelerator.backward != self._add_loss:
                self._backward = trainer.accelerator.backward
                trainer.accelerator.backward = self._add_loss

    def _epochs(self, args: Any, state: Any) -> float | None:
        if args.max_steps <= 0:
            return args.num_train_epochs
        try:
            batches = len(self._trainer.callback_handler.train_dataloader)
        except TypeError:  # a stream has no epochs
            return None
        return state.max_steps / max(math.ceil(batches / args.gradient_accumulation_steps), 1)

    def _drop_scheduler(self, args: Any, name: str) -> None:
        """Replaces the scheduler that `Trainer` made, which would decay the rate a second time."""
        if args.lr_scheduler_type not in ("linear", "constant") or args.warmup_steps:
            warnings.warn(
                f"{name} sets its own rate, so lr_scheduler_type and warmup_steps are not used.",
                stacklevel=1,
            )
        trainer, transformers = self._trainer, importlib.import_module("transformers")
        trainer.lr_scheduler = transformers.get_constant_schedule(trainer.optimizer)
        trainer.callback_handler.lr_scheduler = trainer.lr_scheduler

    def _add_loss(self, loss: Tensor, **options: Any) -> None:
        for optimizer in _ours([self._trainer.optimizer]):
            optimizer._host.losses.append(loss.detach())
        assert self._backward is not None
        self._backward(loss, **options)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for optimizer in _ours([self._trainer.optimizer]):
            optimizer._host.losses.clear()  # loss scaling may have skipped the step
            if control.should_save:
                optimizer.eval()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        """Leaves the averaged weights in the model, for a checkpoint or for the end of the run."""
        for optimizer in _ours([self._trainer.optimizer]):
            optimizer.eval()


class _Lightning(_Callback):
    """The model holds the averaged weights at all times but during a batch of training."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        total = trainer.estimated_stepping_batches
        total = math.inf if total < 0 else total
        if trainer.max_steps > 0:  # this counts the steps of every optimizer
            total = min(total, math.ceil(trainer.max_steps / len(trainer.optimizers)))
        batches = trainer.num_training_batches
        per_epoch = (
            math.ceil(batches / trainer.accumulate_grad_batches) if 0 < batches < math.inf else None
        )
        epochs = total / per_epoch if per_epoch and total < math.inf else None
        for optimizer in _ours(trainer.optimizers):
            optimizer._host.wrapped_model = trainer.strategy.model
            optimizer._plan(total, trainer.global_step // len(trainer.optimizers), epochs)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        for optimizer in _ours(trainer.optimizers):
            if optimizer._opt.gradients_per_step > 1 and trainer.accumulate_grad_batches > 1:
                raise MetaoptError(
                    f"{optimizer._opt.name} takes a second gradient, and Lightning repeats only "
                    "the last microbatch. Set accumulate_grad_batches=1."
                )
            optimizer.train()

    def on_before_zero_grad(self, trainer: Any, *_: Any) -> None:
        for optimizer in _ours(trainer.optimizers):
            optimizer._host.losses.clear()

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        for optimizer in _ours(trainer.optimizers):
            if optimizer._opt.needs_loss and module.automatic_optimization:
                scaler = getattr(trainer.precision_plugin, "scaler", None)
                scale = 1 if scaler is None else scaler.scale(torch.ones_like(loss))
                optimizer._host.losses.append(loss.detach() / scale)

    def _evaluate(self, trainer: Any, module: Any) -> None:
        for optimizer in _ours(trainer.optimizers):
            optimizer.eval()

    on_validation_start = on_train_epoch_end = on_train_end = _evaluate

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Makes a checkpoint from the middle of an epoch hold the averaged weights too."""
        training = [
            optimizer
            for optimizer in _ours(trainer.optimizers)
            if optimizer._has_average and optimizer.param_groups[0]["mode"] == "train"
        ]
        if training:
            self._evaluate(trainer, module)
            weights = trainer.strategy.lightning_module_state_dict()
            checkpoint["state_dict"] = copy.deepcopy(weights)
            if "optimizer_states" in checkpoint:
                states = map(trainer.strategy.optimizer_state, trainer.optimizers)
                checkpoint["optimizer_states"] = list(states)
        for optimizer in training:
            optimizer.train()
