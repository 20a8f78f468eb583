"""Lays host arrays out so that CPU devices need no copy of their own."""

import numpy as np
from jax.typing import ArrayLike

_ALIGNMENT = 64


def aligned(leaf: ArrayLike) -> np.ndarray:
    """Returns a copy that all CPU devices read in place. NumPy gives a large one huge pages."""
    leaf = np.asarray(leaf)
    memory = np.empty(leaf.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(leaf.shape, leaf.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = leaf
    return copy
