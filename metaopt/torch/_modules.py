"""A model's parameters as a tree, and their layout as its modules define it."""

import dataclasses
import glob
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from torch import nn

from metaopt._util.trees import Tree
from metaopt.layout import Layout, read

_TABLES = nn.Embedding, nn.EmbeddingBag
_NORMS = nn.LayerNorm, nn.RMSNorm
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_OUTPUTS_FIRST = nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data parallelism, which would prefix every name."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(inner) if (inner := getattr(model, "_orig_mod", None)) is not None else model


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By path, tied ones once. With the root `~`, `~/0/weight` does not match `~/1/0/weight`."""
    return {"~/" + name.replace(".", "/"): param for name, param in model.named_parameters()}


def tree(leaves: Mapping[str, Tree], every_path: Collection[str]) -> Tree:
    """Marks the model's other parameters as hidden, so that patterns may still name them."""
    return dict.fromkeys(every_path, optax.MaskedNode()) | dict(leaves)


def shapes(params: Mapping[str, nn.Parameter]) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        path: jax.ShapeDtypeStruct(tuple(p.shape), jnp.dtype(str(p.dtype).removeprefix("torch.")))
        for path, p in params.items()
    }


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
    if type(module).__name__ == "Conv1D" and rank == 2:  # Hugging Face's linear layer in GPT-2
        return "io"
    return None


def layout(model: nn.Module, params: Mapping[str, nn.Parameter], declared: Layout) -> Layout:
    """`declared`, completed with what the modules say of `params`."""
    owners: dict[nn.Parameter, nn.Module] = {}
    for module in model.modules():
        for param in module.parameters(recurse=False):
            if param not in owners or isinstance(module, _TABLES):  # a tied head is a table
                owners[param] = module
    embeddings, heads, axes = list(declared.embeddings), list(declared.heads), dict(declared.axes)
    for view in read(dataclasses.replace(declared, outputs_first=None), shapes(params)):
        rank, pattern = len(view.shape), glob.escape(view.path)
        if rank < 2 or (view.source == "declared" and view.role in ("vector", "embedding")):
            continue
        module = owners[params[view.path]]
        if isinstance(module, _TABLES):
            embeddings.append(pattern)
        elif letters := _axes(module, rank):
            axes.setdefault(pattern, letters)
            if view.role == "head":  # only its name can tell
                heads.append(pattern)
    order = declared.outputs_first is not False
    return dataclasses.replace(
        declared, outputs_first=order, embeddings=embeddings, heads=heads, axes=axes
    )
