"""One run of an optimizer over a fixed set of parameters: its state, and its translated step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from metaopt._rules.facts import Facts
from metaopt._util.errors import MetaoptError
from metaopt.base import Optimizer
from metaopt.layout import Layout, read
from metaopt.torch import _handles, _modules, _tensors
from metaopt.torch._modules import Params
from metaopt.torch._rule import MASTER, OPEN_ENDED, Inputs, Leaf, Rule, ever_averages
from metaopt.torch._translation import kernels
from metaopt.torch._translation.program import Argument, translate

State = dict[str, dict[str, Tensor]]
"""For each parameter's path, its entry in `optimizer.state`."""

TRAINED = "trained_weights"
"""The name under which the trained weights wait, while the model holds their average."""


class Run:
    """The state is in ordinary tensors, which a step overwrites.

    Every parameter's entry has `step`, and `run`, which numbers its run. What the rule keeps under
    a parameter's name is in that one's entry. The rest, such as stacks, is in the first one's.
    """

    def __init__(
        self, opt: Optimizer, params: Params, every_path: Sequence[str], layout: Layout
    ) -> None:
        self.opt, self.params, self._every_path, self._layout = opt, params, every_path, layout
        self.signature = list(map(_tensors.signature, params.values()))
        self.first = next(iter(params))
        self.state: State = {}
        self.num_steps = OPEN_ENDED
        self.replicas: Any = None
        """The group of processes that have the same weights and gradients, or None."""
        self._is_double = any(p.dtype.to_real() == torch.float64 for p in params.values())
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._averages: set[int] = set()  # the checksums of those that the model has held
        self._slots = [(leaf.owner or self.first, leaf.name) for leaf in self.rule.leaves]
        self.device = self._placement.device
        self._handle = _handles.new(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = {k: v for k, v in vars(self).items() if k not in ("rule", "_placement")}
        return kept | {"_programs": {}, "replicas": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=_handles.new(self))

    @functools.cached_property
    def rule(self) -> Rule:
        with jax.enable_x64(self._is_double):
            return Rule(self.opt, self._layout, _modules.shapes(self.params), self._every_path)

    @functools.cached_property
    def _placement(self) -> _tensors.Placement:
        return _tensors.Placement(self.params, read(self._layout, _modules.shapes(self.params)))

    def allocate(self, number: int) -> None:
        """Makes a state of zeros. A `number` of -1 marks it as one that has not started."""
        zeros = self._placement.zeros
        shared = {name: zeros(None, (), torch.int32) for name in ("run", "step")}
        shared["run"].fill_(number)
        self.state = {path: dict(shared) for path in self.params}
        self.state[self.first]["num_steps"] = zeros(None, (), torch.int32)
        for leaf, (path, name) in zip(self.rule.leaves, self._slots, strict=True):
            dtype = getattr(torch, leaf.like.dtype.name)
            self.state[path][name] = zeros(leaf.owner, leaf.like.shape, dtype)
        if ever_averages(self.opt):
            self.forget_trained()

    def start(self, number: int, num_steps: int, facts: Facts | None) -> None:
        self.allocate(number)
        self.plan(num_steps)
        init = functools.partial(self.rule.init, num_steps=num_steps, facts=facts)
        self._translate(init, self._arguments())(self._flat(self._inputs()))

    def plan(self, num_steps: int) -> None:
        self.num_steps = num_steps
        self.state[self.first]["num_steps"].fill_(num_steps)

    @property
    def steps(self) -> int:
        """The number of steps so far. Reading it waits for the device."""
        return int(self.state[self.first]["step"])

    @property
    def is_past_the_end(self) -> bool:
        return self.steps > self.num_steps

    def load(self, number: int, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Copies a saved state, into this run's dtypes and onto its devices."""

        def shapes(state: Mapping[str, Mapping[str, Any]]) -> set[tuple[str, str, Any]]:
            return {
                (path, name, tuple(getattr(tensor, "shape", ())))
                for path, entry in state.items()
                for name, tensor in entry.items()
                if name not in (MASTER, TRAINED)  # a missing master restarts from its weights
            }

        self.allocate(number)
        if misfits := sorted(shapes(saved) ^ shapes(self.state)):
            path, name, shape = misfits[0]
            raise MetaoptError(
                f"The saved state does not fit {self.opt.name}: only one of them has {name} with "
                f"the shape {shape}, under {path}. Was it made by another optimizer or another "
                "version of pretrained, or for another model or layout?"
            )
        for path, entry in self.state.items():
            for name in (
                name for name in entry if name in saved[path] and name not in ("run", TRAINED)
            ):
                _tensors.fill(entry[name], saved[path][name])
        self.num_steps = int(saved[self.first]["num_steps"])

    def load_trained(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        for path, param in self.params.items():
            self.state[path][TRAINED] = torch.empty_like(param.detach())
            _tensors.fill(self.state[path][TRAINED], saved[path][TRAINED])

    def renamed(self, model: Params) -> State | None:
        """Returns the state under the new paths, if parameters were renamed, as pruning does."""
        paths = {param: path for path, param in model.items()}
        new = {path: paths.get(param, path) for path, param in self.params.items()}
        # The rule stacks its state in the order of the paths.
        if list(new.values()) == list(new) or sorted(new, key=new.__getitem__) != sorted(new):
            return None
        entries = {new[path]: dict(entry) for path, entry in self.state.items()}
        state = {path: entries[path] for path in model if path in entries}
        for name in "num_steps", *(leaf.name for leaf in self.rule.leaves if leaf.owner is None):
            next(iter(state.values()))[name] = entries[new[self.first]].pop(name)
        return state

    def keep_trained(self) -> None:
        for path, param in self.params.items():
            self.state[path][TRAINED] = param.detach().clone()

    def show_average(self) -> None:
        """Puts the average in the model, unless that was loaded with an earlier average."""
        is_reloaded = self._checksum() in self._averages
        self._use_average()  # every process takes part, whatever its own shards hold
        if is_reloaded:
            self.use_trained()
        self._averages.add(self._checksum())

    def leave_average(self) -> None:
        """Puts back the trained weights, except in tensors that no longer hold their average."""
        found = [_tensors.local(param).clone() for param in self.params.values()]
        self.use_trained()
        self._use_average()
        for (path, param), held in zip(self.params.items(), found, strict=True):
            average, trained = _tensors.local(param), _tensors.local(self.state[path][TRAINED])
            # Another device may have computed the average.
            rounding = 2 * torch.finfo(held.dtype).eps * (average.abs() + trained.abs())
            average.copy_(torch.where(((held - average).abs() > rounding).any(), held, trained))

    def _checksum(self) -> int:
        shards = map(_tensors.local, self.params.values())
        return hash(tuple(x.abs().sum(dtype=torch.float32).item() for x in shards))

    def _use_average(self) -> None:
        if "average" not in self._programs:
            self._programs["average"] = self._translate(self.rule.average, self._arguments())
        self._programs["average"](self._flat(self._inputs()))

    def holds_trained(self) -> bool:
        pairs = ((param, self.state[path][TRAINED]) for path, param in self.params.items())
        return all(torch.equal(_tensors.local(a), _tensors.local(b)) for a, b in pairs)

    def use_trained(self) -> None:
        for path, param in self.params.items():
            _tensors.local(param).copy_(_tensors.local(self.state[path][TRAINED]))

    def forget_trained(self) -> None:
        """Leaves an empty tensor, since a distributed checkpoint loads only the keys it sees."""
        for entry in self.state.values():
            entry[TRAINED] = torch.empty(0, device=self.device)

    def prepare(
        self, loss: Tensor | None, scale: Tensor | float, again: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Gathers the gradients, and returns the update. Inside `again()` they are new ones."""
        params = list(self.params.values())
        has_grad = [param.grad is not None for param in params]
        real = torch.float64 if self._is_double else torch.float32
        inputs = self._inputs()._replace(
            step=self.state[self.first]["step"],
            num_steps=self.state[self.first]["num_steps"],
            grads=[[_tensors.gradient(param) for param in params]],
            loss=None if loss is None else loss.to(self.device, real),
            scale=torch.ones((), dtype=real, device=self.device) * scale,
            has_grad=None if all(has_grad) else torch.tensor(has_grad, device=self.device),
        )
        for _ in range(self.opt.gradients_per_step - 1):
            with self._restoring():
                self._update(inputs)
                with again():
                    inputs.grads.append([_tensors.gradient(param) for param in params])
        return functools.partial(self._update, inputs)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        before = [_tensors.local(param).clone() for param in self.params.values()]
        try:
            yield
        finally:
            for param, weights in zip(self.params.values(), before, strict=True):
                _tensors.local(param).copy_(weights)

    def _update(self, inputs: Inputs) -> None:
        dtypes = tuple(tuple(grad.dtype for grad in grads) for grads in inputs.grads)
        key = _translated(self._handle, dtypes, inputs.has_grad is not None)
        with _without_autocast(self.device):
            self._programs[key](self._flat(inputs))

    def translate_update(self, dtypes: Sequence[Sequence[torch.dtype]], has_idle: bool) -> str:
        """Translates the update for such gradients unless that is done, and returns its key."""
        is_open_ended = self.num_steps == OPEN_ENDED
        is_rounded = kernels.rounds_products(self.device, torch.float32)
        key = str(hash((dtypes, has_idle, is_open_ended, is_rounded, self.replicas is None)))
        if key not in self._programs:
            arguments = self._arguments()
            count, real = (
                Argument(jax.ShapeDtypeStruct((), t))
                for t in (jnp.int32, jnp.float64 if self._is_double else jnp.float32)
            )
            flags = Argument(jax.ShapeDtypeStruct((len(self.params),), bool))
            grads = [
                [
                    x._replace(
                        like=_modules.like(torch.empty(x.like.shape, dtype=dtype, device="meta"))
                    )
                    for x, dtype in zip(arguments.params, row, strict=True)
                ]
                for row in dtypes
            ]
            arguments = arguments._replace(step=count, num_steps=count, grads=grads, scale=real)
            arguments = arguments._replace(
                loss=real if self.opt.needs_loss else None, has_grad=flags if has_idle else None
            )
            update = functools.partial(self.rule.update, is_open_ended=is_open_ended)
            self._programs[key] = self._translate(update, arguments)
        return key

    def _inputs(self) -> Inputs:
        params = [_tensors.local(param) for param in self.params.values()]
        return Inputs(
            params, [_tensors.local(self.state[path][name]) for path, name in self._slots]
        )

    def _arguments(self) -> Inputs:
        """Describes the tensors of `_inputs`."""
        placement = self._placement

        def of_state(leaf: Leaf) -> Argument:
            return Argument(leaf.like, placement.axis(leaf.owner, leaf.like.shape))

        params = [
            Argument(_modules.like(param), placement.axes[path], number)
            for number, (path, param) in enumerate(self.params.items())
        ]
        return Inputs(params, list(map(of_state, self.rule.leaves)))

    @staticmethod
    def _flat(inputs: Inputs) -> list[Any]:
        """Does what `jax.tree.leaves` does, in a form that `torch.compile` can follow."""
        params, state, step, num_steps, grads, *others = inputs
        leaves = [*params, *state, step, num_steps, *(x for row in grads for x in row), *others]
        return [leaf for leaf in leaves if leaf is not None]

    def _translate(
        self, function: Callable[[Inputs], Inputs], arguments: Inputs
    ) -> Callable[..., Any]:
        flat, structure = jax.tree.flatten(arguments, lambda node: isinstance(node, Argument))

        def changes(*leaves: jax.Array) -> dict[int, jax.Array]:
            new = jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))
            return {
                i: x for i, (x, old) in enumerate(zip(new, leaves, strict=True)) if x is not old
            }

        with jax.enable_x64(self._is_double), torch.inference_mode(False):
            return translate(changes, flat, self.device, self._placement.team(self.replicas))


@torch.compiler.assume_constant_result  # so it runs while `torch.compile` traces, and not after
def _translated(run: str, dtypes: Sequence[Sequence[torch.dtype]], has_idle: bool) -> str:
    return _handles.OBJECTS[run].translate_update(dtypes, has_idle)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "meta":
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)
