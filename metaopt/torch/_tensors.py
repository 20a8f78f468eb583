"""Where a run's tensors live: on which device, on which processes, and in what order in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from metaopt._util.errors import MetaoptError
from metaopt.layout import View
from metaopt.torch._modules import Params
from metaopt.torch._translation.graph import Place, Shape
from metaopt.torch._translation.ranks import Team

if dist.is_available():
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

_WORTH_SPLITTING = 1024
# Older versions gather uneven shards of a later axis into a tensor with gaps in its memory. A
# checkpoint that is broadcast from one process would scramble it.
SPLITS_UNEVENLY = torch.__version__ >= "2.13"


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Returns this process's shard, in the tensor's own memory."""
    return (tensor.to_local() if _is_dtensor(tensor) else tensor).detach()


def signature(param: Any) -> tuple[Any, ...]:
    """Returns all that a translated step assumes of a parameter."""
    split = (param.device_mesh, param.placements) if _is_dtensor(param) else ()
    return param.shape, param.dtype, param.device, *split


def gradient(param: Any) -> Tensor:
    """Returns this process's shard of the gradient, dense, and with JAX's sign of its phase."""
    if (grad := param.grad) is None:
        return local(param).new_zeros(()).expand_as(local(param))
    if _is_dtensor(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    grad = local(grad if grad.layout == torch.strided else grad.to_dense())
    return grad.conj() if grad.is_complex() else grad


def reshard(model: nn.Module) -> None:
    """Has FSDP2 put the shards back, since after a forward pass a module may hold whole copies."""
    if is_distributed():
        from torch.distributed import fsdp

        for module in model.modules():
            if isinstance(module, fsdp.FullyShardedDataParallel):
                raise MetaoptError(
                    "FullyShardedDataParallel flattens the matrices that an optimizer must see. "
                    "Shard the model with torch.distributed.fsdp.fully_shard."
                )
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def replicas(model: nn.Module | None) -> "dist.ProcessGroup | None":
    """Returns the processes that have the same weights and gradients, if DDP guarantees that."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.parallel.DistributedDataParallel) or model.parameters_to_ignore:
        return None
    return None if model._join_config.enable else model.process_group  # some may have run out


class Placement:
    """Checks where the parameters are, and puts the optimizer's state beside them."""

    def __init__(self, params: Params, views: Sequence[View]) -> None:
        self.device, *others = sorted({param.device for param in params.values()}, key=str)
        if others:
            raise MetaoptError(
                f"The parameters are on both {self.device} and {others[0]}. Make an optimizer for "
                "each device's part of the model."
            )
        _check_plain(params)
        self.axes: dict[str, int | None] = dict.fromkeys(params)
        """The axis along which the processes split each parameter, or None."""
        self._params, self._mesh, self._mesh_axis = params, None, 0
        for path, param in params.items():
            if _is_dtensor(param):
                self._find_axis(path, param)
        # Rules keep some state in the shape in which they read a matrix: (inputs, outputs).
        self._matrices = {
            (view.inputs, view.outputs): view for view in views if view.role != "vector"
        }

    def _find_axis(self, path: str, param: Any) -> None:
        for mesh_axis, placement in enumerate(param.placements):
            if placement.is_replicate():
                continue
            if self._mesh is None:
                self._mesh, self._mesh_axis = param.device_mesh, mesh_axis
            if type(placement) is not Shard or (param.device_mesh, mesh_axis) != (
                self._mesh,
                self._mesh_axis,
            ):
                raise MetaoptError(
                    f"{path} is placed as {param.placements}. All parameters must be split over "
                    "one axis of one device mesh, as fully_shard alone splits them."
                )
            self.axes[path] = placement.dim % param.ndim

    def team(self, replicas: "dist.ProcessGroup | None") -> Team | None:
        """Returns the processes that share the step: the shards' holders, or the replicas."""
        group = replicas if self._mesh is None else self._mesh.get_group(self._mesh_axis)
        if group is None or group.size() == 1:
            return None
        return Team(group, group.rank(), group.size())

    def axis(self, owner: str | None, shape: Shape) -> int | None:
        """Chooses the axis along which to split a state: its parameter's, if it has one."""
        if owner is not None and shape == self._params[owner].shape:
            return self.axes[owner]
        if self._mesh is None or len(shape) < 2:
            return None
        view = self._matrices.get(shape[-2:])  # type: ignore[arg-type]
        if view is not None and (axis := self.axes[view.path]) is not None:
            axis = len(shape) - (1 if view.axes[axis] == "o" else 2)
        elif math.prod(shape) >= _WORTH_SPLITTING:
            axis = len(shape) - (1 if shape[-1] > shape[-2] else 2)
        else:
            return None
        is_even = shape[axis] % self._mesh.size(self._mesh_axis) == 0
        return axis if is_even or axis == 0 or SPLITS_UNEVENLY else None

    @torch.inference_mode(False)  # or a step outside that mode could not change the tensor
    def zeros(self, owner: str | None, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Makes a tensor of the state. One that mirrors a transposed matrix is transposed too."""
        if (axis := self.axis(owner, shape)) is None or self._mesh is None:
            view = None if owner is not None else self._matrices.get(shape[-2:])  # type: ignore[arg-type]
            if view is not None and view.axes.endswith("oi"):
                return torch.zeros(
                    *shape[:-2], shape[-1], shape[-2], dtype=dtype, device=self.device
                ).mT
            return torch.zeros(shape, dtype=dtype, device=self.device)
        group = self._mesh.get_group(self._mesh_axis)
        box = Team(group, group.rank(), group.size()).box(Place(axis), shape, group.rank())
        shard = torch.zeros([len(span) for span in box or ()], dtype=dtype, device=self.device)
        places = [
            Shard(axis) if i == self._mesh_axis else Replicate() for i in range(self._mesh.ndim)
        ]
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            shard, self._mesh, places, shape=torch.Size(shape), stride=strides
        )


def fill(target: Any, source: Any) -> None:
    """Copies a saved tensor, whole or split in any way, into one of the state."""
    if _is_dtensor(source) and signature(source)[3:] != signature(target)[3:]:
        source = source.full_tensor()
    if _is_dtensor(target) and not _is_dtensor(source):
        source = distribute_tensor(source, target.device_mesh, target.placements)
    local(target).copy_(local(source))


def _check_plain(params: Params) -> None:
    first_at: dict[int, str] = {}
    for path, param in params.items():
        shard = local(param)
        if type(shard).__name__ not in ("Tensor", "FakeTensor") or shard.layout != torch.strided:
            raise MetaoptError(
                f"{path} is sparse or quantized, so it cannot be trained. Freeze it."
            )
        has_memory = type(shard) is Tensor and not shard.is_meta and shard.numel()
        if has_memory and (other := first_at.setdefault(shard.data_ptr(), path)) != path:
            raise MetaoptError(
                f"{other} and {path} share their memory, so one's step would undo the other's. "
                "Tie them as one Parameter: a.weight = b.weight."
            )
