"""Learned architectures, the parts to build more from, and their weight files."""

import importlib
from typing import TYPE_CHECKING, Any

from metaopt.learned import features
from metaopt.learned.architecture import PerTensor, Tensor
from metaopt.learned.registry import get, names
from metaopt.learned.weights import PRETRAINED, Weights, load, pretrained, read, read_source, save

if TYPE_CHECKING:
    from metaopt.learned.entrywise import EntrywiseMLP
    from metaopt.learned.published.adafac_mlp import AdafacMLP
    from metaopt.learned.published.importing import import_weights

__all__ = [
    "PRETRAINED",
    "AdafacMLP",
    "EntrywiseMLP",
    "PerTensor",
    "Tensor",
    "Weights",
    "features",
    "get",
    "import_weights",
    "load",
    "names",
    "pretrained",
    "read",
    "read_source",
    "save",
]

# These need haiku or msgpack, which the shipped optimizer does not.
_LAZY = {
    "AdafacMLP": "published.adafac_mlp",
    "EntrywiseMLP": "entrywise",
    "import_weights": "published.importing",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
