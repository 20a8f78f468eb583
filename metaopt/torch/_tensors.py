"""Lends tensors to JAX, and takes its results back, with as few copies as is safe."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from metaopt._util.errors import MetaoptError


def check_lendable(params: Mapping[str, torch.Tensor]) -> None:
    first_at: dict[int, str] = {}
    for path, param in params.items():
        if type(param.data) is not torch.Tensor or param.layout != torch.strided:
            raise MetaoptError(f"{path} is sharded, sparse or quantized: JAX cannot read it.")
        if param.numel() and (other := first_at.setdefault(param.data_ptr(), path)) != path:
            raise MetaoptError(
                f"{other} and {path} share their memory, so one's step would undo the other's. "
                "Tie them as one Parameter: a.weight = b.weight."
            )


def jax_device(tensors: Iterable[torch.Tensor]) -> jax.Device:
    """JAX's name for the one device that holds the tensors."""
    device, *others = sorted({tensor.device for tensor in tensors}, key=str)
    if others:
        raise MetaoptError(
            f"The parameters are on both {device} and {others[0]}. Make an optimizer for each "
            "device's part of the model."
        )
    if device.type not in ("cpu", "cuda"):
        raise MetaoptError(f"The parameters are on {device}; JAX can share only cpu and cuda.")
    try:
        by_index = {own.local_hardware_id: own for own in jax.local_devices(backend=device.type)}
        found = by_index[device.index or 0]
    except (RuntimeError, KeyError) as error:
        raise MetaoptError(
            f"The parameters are on {device}, which JAX does not have. Install JAX's CUDA build, "
            "or move the model to the CPU."
        ) from error
    memory = found.memory_stats() or {}
    if memory.get("pool_bytes", 0) >= memory.get("bytes_limit", 0) > 0:
        warnings.warn(
            f"JAX has preallocated {device}. Import metaopt.torch before anything uses JAX, or set "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false.",
            stacklevel=2,
        )
    return found


def lend(tensor: torch.Tensor) -> jax.Array | np.ndarray:
    """An argument for a jitted function. It is the tensor's own memory, if dense and aligned."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if not tensor.is_cpu:
        with torch.cuda.device(tensor.device):  # DLPack makes JAX wait for PyTorch's stream
            return jax.dlpack.from_dlpack(tensor.detach().resolve_conj().contiguous())
    # A NumPy view costs a fraction of DLPack's import, which is felt beside a step of AdamW.
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy(force=True)


def copy_into(tensors: Iterable[torch.Tensor], arrays: Iterable[jax.Array]) -> None:
    """Returns when the copies are done, so that JAX may free or overwrite the arrays."""
    devices = set()
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.detach().copy_(torch.from_dlpack(array.block_until_ready()))
        devices.add(tensor.device)
    for device in devices - {torch.device("cpu")}:
        torch.cuda.current_stream(device).synchronize()


def to_cpu(array: jax.Array) -> torch.Tensor:
    """A copy that JAX cannot overwrite."""
    return torch.from_dlpack(array.block_until_ready()).to("cpu", copy=True)


def can_move(param: torch.Tensor) -> bool:
    """Whether nothing could notice if the parameter's values moved to another address.

    A view, another process, or on a GPU a CUDA graph or cuDNN's packed weights would notice.
    """
    storage = param.untyped_storage()
    return (
        param.is_cpu
        and param.is_contiguous()
        and storage.nbytes() == param.nbytes
        and not storage.is_shared()
        and torch._C._storage_Use_Count(storage._cdata) == 2  # the parameter, and `storage`
    )


@torch.inference_mode(False)  # or the parameters could never be trained again
def move(params: Sequence[torch.Tensor], arrays: Iterable[jax.Array]) -> None:
    """Makes each array's memory its parameter's."""
    for param, array in zip(params, arrays, strict=True):
        param.data = torch.from_dlpack(array.__dlpack__())
    torch.autograd.graph.increment_version(params)
