"""Any optimizer in a PyTorch training loop."""

import importlib.util

import jax

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "metaopt.torch needs PyTorch: pip install torch, or install metaopt with its extra torch.",
        name="torch",
    )

# JAX only traces here. Left to itself, it would open every card in every process.
if not jax.config.values["jax_platforms"]:
    jax.config.update("jax_platforms", "cpu")

from metaopt.torch._optimizer import Optimizer

__all__ = ["Optimizer"]
