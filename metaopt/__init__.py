"""Meta-train learned optimizers in JAX, and benchmark them against hand-designed ones."""

import importlib
import importlib.metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metaopt import (
        base,
        baselines,
        benchmark,
        demo,
        devices,
        estimators,
        layout,
        learned,
        outer_train,
        tasks,
    )
    from metaopt._util.errors import MetaoptError
    from metaopt.layout import Layout
    from metaopt.learned import load, pretrained
    from metaopt.outer_train import Recipe
    from metaopt.outer_train.train import train

__version__ = importlib.metadata.version("metaopt-jax")

__all__ = [
    "Layout",
    "MetaoptError",
    "Recipe",
    "base",
    "baselines",
    "benchmark",
    "demo",
    "devices",
    "estimators",
    "layout",
    "learned",
    "load",
    "outer_train",
    "pretrained",
    "tasks",
    "train",
]

# Not in `__all__`, so that `import *` needs no PyTorch.
_BRIDGES = ("algoperf", "torch")
_HOMES = {
    "Layout": "layout",
    "MetaoptError": "errors",
    "load": "learned",
    "pretrained": "learned",
    "Recipe": "outer_train",
    "train": "outer_train",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that a user who only loads an optimizer does not pay for the trainer.
    if name in _HOMES:
        return getattr(importlib.import_module(f"metaopt.{_HOMES[name]}"), name)
    if name in __all__ or name in _BRIDGES:
        return importlib.import_module(f"metaopt.{name}")
    raise AttributeError(f"module 'metaopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
