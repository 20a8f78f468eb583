"""Brings numbers in any unit to one scale."""

import numpy as np


def standardize(
    array: np.ndarray, train: np.ndarray | slice, padded_above: float = np.inf
) -> np.ndarray:
    """Gives each column mean 0 and deviation 1 over the rows `train`, in any unit.

    Deviations above `padded_above` get 1e-8 added, as the arrays behind stored digests had.
    """
    result = np.empty(array.shape, np.float32)
    # A few columns at a time, so that their float64 copies stay small.
    blocks = max(min(array.size >> 22, array.shape[1] // 2), 1)
    for block, out in zip(*(np.array_split(a, blocks, 1) for a in (array, result)), strict=True):
        block = block.astype(np.float64)
        known = block[train]
        low, high = known.min(0), known.max(0)
        unit = np.ldexp(1.0, np.frexp(np.maximum(-low, high))[1] - 1)  # squares cannot overflow
        deviation = (known / unit).std(0) * unit
        deviation += 1e-8 * ((deviation > padded_above) | (low == high))
        if not isinstance(train, slice):  # other rows may differ where the training rows do not
            deviation[low == high] = np.inf
        out[:] = (block - known.mean(0)) / deviation
    return result
