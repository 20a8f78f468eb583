"""The few functions that a translated program calls at each step, besides PyTorch's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

_LEAST_FOR_ONEDNN = 1 << 21  # multiplications
# BLAS adds a dot product's entries in sequence, so its error grows with their number.
_MOST_FOR_DOT = 1 << 22
# PyTorch's default product does not use AVX-512 on AMD's processors, and oneDNN's does.
_PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def product(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, laid out in memory as the factor of the same shape is.

    Rules see PyTorch's matrices transposed, and mixing the two layouts slows elementwise work.
    """
    like = b if a.shape[-2] == b.shape[-2] else a if a.shape[-1] == b.shape[-1] else None
    if like is None or like.stride(-1) == 1:
        return _matmul(a, b)
    result = _matmul(b.mT, a.mT).mT
    return result if like.mT.is_contiguous() else torch.empty_like(like).copy_(result)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    is_large = a.shape[-2] * a.shape[-1] * b.shape[-1] >= _LEAST_FOR_ONEDNN and a.numel() > 0
    if not (is_large and _PREFERS_ONEDNN and a.is_cpu and a.dtype == torch.float32):
        return a @ b
    if torch.compiler.is_compiling() or type(a) is not Tensor:
        return a @ b
    if a.ndim > 2:
        parts = [_matmul(x, y) for x, y in zip(a, b, strict=True)]
        return parts[0][None] if len(parts) == 1 else torch.stack(parts)
    b = b if b.mT.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b.mT, None, "none", [], "")


def inner_product(a: Tensor, b: Tensor) -> Tensor:
    """Returns the sum of `a * b`, without storing that if the two are laid out alike."""
    if a.shape == b.shape and not torch.compiler.is_compiling() and a.numel() <= _MOST_FOR_DOT:
        if a.is_contiguous() and b.is_contiguous():
            return a.view(-1) @ b.view(-1)
        if a.ndim > 1 and a.mT.is_contiguous() and b.mT.is_contiguous():
            return a.mT.view(-1) @ b.mT.view(-1)
    return (a * b).sum()


def rounds_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Says whether the user has let float32 products run in TF32 or bfloat16."""
    if dtype != torch.float32 or device.type not in ("cpu", "cuda"):
        return False
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if precision := getattr(getattr(backend, "matmul", None), "fp32_precision", None):
        return precision in ("tf32", "bf16")
    return torch.get_float32_matmul_precision() != "highest"  # before PyTorch 2.9


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies in float64, which needs no change to the settings of the whole process."""
    return product(a.double(), b.double()).float()


def with_entries(x: Tensor, index: tuple[Any, ...], new: Tensor) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    x[index] = new
    return x


def _decomposition(function: Callable[..., Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    """Gives NaN for a matrix that is not finite, as JAX does, where PyTorch would raise."""

    @functools.wraps(function)
    def decompose(matrices: Tensor, option: Any) -> list[Tensor]:
        is_finite = matrices.isfinite().all(-1, keepdim=True).all(-2, keepdim=True)
        finite = torch.where(is_finite, matrices, 0)
        results = function(finite.cpu() if finite.is_mps else finite, option)  # MPS lacks them
        flags = {matrices.ndim: is_finite, matrices.ndim - 1: is_finite[..., 0]}
        return [torch.where(flags[x.ndim], x.to(matrices.device), torch.nan) for x in results]

    return decompose


@_decomposition
def eigh(matrices: Tensor, triangle: str) -> Sequence[Tensor]:
    values, vectors = torch.linalg.eigh(matrices, triangle)
    return vectors, values


@_decomposition
def qr(matrices: Tensor, is_full: bool) -> Sequence[Tensor]:
    return torch.linalg.qr(matrices, "complete" if is_full else "reduced")


@_decomposition
def svd(matrices: Tensor, is_full: bool) -> Sequence[Tensor]:
    left, values, right = torch.linalg.svd(matrices, is_full)
    return values, left, right


def to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype == jnp.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def on_host(function: Callable[..., list[np.ndarray]]) -> Callable[..., list[Tensor]]:
    @torch.compiler.disable
    def through_numpy(device: torch.device, *tensors: Tensor) -> list[Tensor]:
        return [from_numpy(array).to(device) for array in function(*map(to_numpy, tensors))]

    return through_numpy
