"""Names a model's parameters, and reads their layout from its modules."""

import dataclasses
import glob
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import torch
from torch import nn

from metaopt.layout import Layout, read

Params = Mapping[str, nn.Parameter]
"""Parameters by their paths."""

_TABLES = nn.Embedding, nn.EmbeddingBag
_NORMS = nn.LayerNorm, nn.RMSNorm
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_OUTPUTS_FIRST = nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase
# What compilation, activation checkpointing, data parallelism, PEFT and parametrizations add to a
# path, and what the older weight_norm, spectral_norm and prune add to a tensor's name.
_WRAPPING = re.compile(
    r"/(_orig_mod|_checkpoint_wrapped_module|module|base_layer|original_module|parametrizations"
    r"|modules_to_save/[^/]+)(?=/)|/original\d*$|(?<=weight)_(orig|v)$"
)


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the model inside `torch.compile` and data parallelism, which prefix every name."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Lists tied parameters once. With the root `~`, `~/0/weight` cannot match `~/1/0/weight`."""
    return {"~/" + name.replace(".", "/"): param for name, param in model.named_parameters()}


def like(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


def shapes(params: Params) -> dict[str, jax.ShapeDtypeStruct]:
    return {path: like(param) for path, param in params.items()}


def layout(
    model: nn.Module, params: Params, declared: Layout, through_wrappers: bool = True
) -> Layout:
    """Completes `declared` with what the modules say of `params`.

    A state of format 1 was made without `through_wrappers`, and its shapes depend on that.
    """
    layers, gains = _layers(model, through_wrappers)
    if not through_wrappers:  # it also took a head's name to apply at any depth
        anywhere = [name if name.startswith("~") else f"*/{name}" for name in declared.heads]
        declared = dataclasses.replace(declared, heads=anywhere)
    undecided = dataclasses.replace(declared, outputs_first=None)
    embeddings, heads, axes = list(declared.embeddings), list(declared.heads), dict(declared.axes)
    for view in read(undecided, shapes(params)):
        param, rank, pattern = params[view.path], len(view.shape), glob.escape(view.path)
        if rank < 2 or (view.source == "declared" and view.role in ("vector", "embedding")):
            continue
        role = view.role
        if (
            through_wrappers
            and role != "head"
            and (plain := _WRAPPING.sub("", view.path)) != view.path
        ):
            role = read(Layout(), {plain: like(param)})[0].role
        if param in gains:
            axes.setdefault(pattern, "o" * rank)
        elif isinstance(layers[param], _TABLES):
            embeddings.append(pattern)
        elif letters := _axes(layers[param], rank):
            axes.setdefault(pattern, letters)
            if role == "head":  # only its name can tell
                heads.append(pattern)
    order = declared.outputs_first is not False
    return dataclasses.replace(
        declared, outputs_first=order, embeddings=embeddings, heads=heads, axes=axes
    )


def _layers(
    model: nn.Module, through_wrappers: bool
) -> tuple[dict[nn.Parameter, nn.Module], set[nn.Parameter]]:
    """Returns the layer that each parameter belongs to, and the gains of normalised weights."""
    layers: dict[nn.Parameter, nn.Module] = {}
    gains: set[nn.Parameter] = set()
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        if through_wrappers and (lists := dict(module.named_children()).get("parametrizations")):
            for name, originals in lists.named_children():
                own |= dict(originals.named_parameters(name, recurse=False))
        for name, param in own.items():
            if param not in layers or isinstance(module, _TABLES):  # a tied head is a table
                layers[param] = module
            direction = own.get(re.sub(r"(?<=\.original)0$", "1", re.sub("_g$", "_v", name)), param)
            if (
                through_wrappers
                and param.numel() == max(param.shape, default=1) < direction.numel()
            ):
                gains.add(param)
    return layers, gains


def _axes(module: nn.Module, rank: int) -> str | None:
    if isinstance(module, _NORMS):
        return "o" * rank
    if isinstance(module, _CONVOLUTIONS):
        return "oi".ljust(rank, "w")
    if isinstance(module, _TRANSPOSED):
        return "io".ljust(rank, "w")
    if isinstance(module, nn.Bilinear):
        return "oii"
    if isinstance(module, _OUTPUTS_FIRST) and rank == 2:
        return "oi"
    is_gpt = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)  # Hugging Face's layer
    return "io" if is_gpt and rank == 2 else None
