"""Any optimizer in a PyTorch training loop."""

import importlib.util
import os

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "metaopt.torch needs PyTorch: pip install torch, or install metaopt with its extra torch.",
        name="torch",
    )

from metaopt.torch._optimizer import Optimizer

__all__ = ["Optimizer"]

# JAX reads this when it makes its first array. Without it, JAX takes 75% of each GPU from PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
