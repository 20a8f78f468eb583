"""Many sums over arrays of one shape."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import route

_FILLS_CACHE = 1 << 13


def sum_each(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns the sum of each array. On a CPU, XLA would give each a loop of its own."""
    return route.choose(plain=lambda: _apart(arrays), shortcut=lambda: _in_one_pass(list(arrays)))


def sum_each_by_rows(arrays: Sequence[jax.Array]) -> jax.Array:
    """Equals `sum_each` up to rounding. It reads a large matrix in order, which is faster."""
    if arrays[0].size < _FILLS_CACHE or arrays[0].ndim < 2:
        return sum_each(arrays)
    return route.choose(plain=lambda: _apart(arrays), shortcut=lambda: _by_rows(list(arrays)))


def _apart(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([array.sum() for array in arrays])


@jax.custom_jvp
def _in_one_pass(arrays: Sequence[jax.Array]) -> jax.Array:
    shape = arrays[0].shape
    # Sums down the columns vectorise; a sum along one long row does not.
    lanes = shape[-1] if len(shape) > 1 and shape[-1] > 1 else math.gcd(math.prod(shape), 64)
    return jnp.stack(_sum_along(_sum_along([array.reshape(-1, lanes) for array in arrays], 0), 0))


@jax.custom_jvp
def _by_rows(arrays: list[jax.Array]) -> jax.Array:
    return _apart(_sum_along(arrays, arrays[0].ndim - 1))


def _sum_along(arrays: list[jax.Array], axis: int) -> list[jax.Array]:
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return jax.lax.reduce(arrays, zeros, lambda a, b: list(map(jax.lax.add, a, b)), (axis,))


@_in_one_pass.defjvp
def _in_one_pass_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _in_one_pass(*primals), _apart(*tangents)


@_by_rows.defjvp
def _by_rows_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _by_rows(*primals), _apart(*tangents)
