"""Writes and reads an optimizer's `state_dict`, in format 2 or in the released format 1.

Format 2 has only PyTorch's usual keys, `state` and `param_groups`, since a distributed checkpoint
drops any other. Format 1 kept everything under a third key, `metaopt`.
"""

import collections
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from metaopt._util.errors import MetaoptError
from metaopt.torch import _tensors
from metaopt.torch._modules import Params
from metaopt.torch._rule import OPEN_ENDED, ever_averages
from metaopt.torch._run import TRAINED, Run

PROGRESS = {
    "metaopt_format": 2,
    # The model holds the trained weights in the mode "train", and their average in "eval" and in
    # "averaged", which lasts for one block. A state that was saved in that block is "reloaded":
    # its trained weights go back into the model, whether that is loaded before or after.
    "mode": "train",
    # The length of the run that a trainer last stated, or 0.
    "planned_steps": 0,
    # A run that began in format 1 goes on reading parametrized layers as it did.
    "reads_through_wrappers": True,
    # Format 1 started the `lr` of an optimizer from optax at 1, and so did any saved scheduler.
    "lr_was_a_factor": False,
}
"""What the parameter group holds besides its settings."""

NewRun = Callable[[Params, bool], Run]
"""Makes a run over some parameters, given `reads_through_wrappers`."""


def copied(packed: dict[str, Any], params: Sequence[nn.Parameter]) -> dict[str, Any]:
    """Replaces the live tensors of a `state_dict` with copies, and fills in the trained weights."""
    is_training = packed["param_groups"][0]["mode"] == "train"

    def copy(tensor: Tensor) -> Tensor:
        device = tensor.device if _tensors.is_distributed() or tensor.is_meta else "cpu"
        return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)

    def entry(index: int, own: dict[str, Tensor]) -> dict[str, Tensor]:
        if TRAINED in own and (is_training or not own[TRAINED].numel()):
            own = own | {TRAINED: params[index]}
        return {name: copy(tensor) for name, tensor in own.items()}

    return packed | {"state": {index: entry(index, own) for index, own in packed["state"].items()}}


def read(
    packed: dict[str, Any], params: Params, new_run: NewRun
) -> tuple[dict[str, Any], list[Run]]:
    """Returns the saved parameter group, and the saved runs with their state."""
    group = dict(packed["param_groups"][0]) if packed.get("param_groups") else {}
    version = packed["metaopt"]["version"] if "metaopt" in packed else group.get("metaopt_format")
    if version is None:
        raise MetaoptError("This state_dict was not made by a metaopt.torch.Optimizer.")
    if version > 2:
        raise MetaoptError(f"This state_dict has format {version}: upgrade metaopt.")
    if version == 1:
        saved = packed["metaopt"]["runs"]
        runs = [_migrated(number, run, params, new_run) for number, run in enumerate(saved)]
        return PROGRESS | group | {
            "reads_through_wrappers": not runs,
            "lr_was_a_factor": True,
        }, runs

    paths = dict(zip(group["params"], params, strict=False))
    by_run: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    if len(group["params"]) != len(params):
        raise MetaoptError(
            f"The optimizer's state is for a model of {len(group['params'])} parameter tensors, "
            f"but this one has {len(params)}."
        )
    for key, path in paths.items():
        if (entry := packed["state"].get(key)) and (number := int(entry["run"])) >= 0:
            by_run[number][path] = entry
    runs = []
    for number, saved in sorted(by_run.items()):
        runs.append(
            new_run({path: params[path] for path in saved}, group["reads_through_wrappers"])
        )
        runs[-1].load(number, saved)
        if group["mode"] != "train" and ever_averages(runs[-1].opt):
            runs[-1].load_trained(saved)
    return group | ({"mode": "reloaded"} if group["mode"] == "averaged" else {}), runs


def replan(runs: Sequence[Run], num_steps: float) -> None:
    """Gives loaded runs the length that the user states, unless it is that of their plan's rest."""
    done, planned = runs[0].steps, runs[0].num_steps
    if num_steps in (planned, planned - done):
        return
    if num_steps <= done and planned != OPEN_ENDED:
        raise MetaoptError(
            f"num_steps is {num_steps}, but the saved run has taken {done} of its {planned} steps. "
            "State the length of the whole run."
        )
    for run in runs:
        is_open = not done < num_steps < math.inf
        run.plan(OPEN_ENDED if is_open else run.steps + int(num_steps) - done)


def matching(params: Params, shapes: Mapping[str, Sequence[int]]) -> dict[str, nn.Parameter]:
    """Returns the parameters that a run's state is for."""
    for path, shape in shapes.items():
        if path not in params or params[path].shape != tuple(shape):
            raise MetaoptError(
                f"The optimizer's state is for a parameter {path} of shape {tuple(shape)}, which "
                "the model does not have. Make a new optimizer."
            )
    return {path: params[path] for path in shapes}


def _migrated(number: int, saved: dict[str, Any], params: Params, new_run: NewRun) -> Run:
    """Loads a run of format 1, whose tensors are named by their paths in a `base.OptState`."""
    run, tensors = new_run(matching(params, saved["shapes"]), False), dict(saved["state"])
    shared = {"run": torch.tensor(number), "step": tensors.pop("iteration")}
    state = {path: dict(shared) for path in run.params}
    state[run.first]["num_steps"] = tensors.pop("num_steps", torch.tensor(0))
    leaves = {leaf.path: leaf for leaf in run.rule.leaves}
    for path, tensor in tensors.items():
        leaf = leaves.get(re.sub(r"^rule_state/layout_\w+/0/?", "", path))
        state[(leaf and leaf.owner) or run.first][leaf.name if leaf else path] = tensor
    run.load(number, state)
    return run
