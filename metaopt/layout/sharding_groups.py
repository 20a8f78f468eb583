"""Tells the partitioner that two traced arrays are split alike, which JAX 0.12 has no call for."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

_GROUPS = itertools.count()
_split_like = Primitive("split_like")


def split_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `array`, split over the devices as `like` is. They have the same shape."""
    if not jax.config.values.get("jax_use_shardy_partitioner", True):
        return array
    return _split_like.bind(array, like, group=next(_GROUPS))


def _first(array: Any, like: Any, group: int) -> Any:
    return array


def _lower(context: Any, array: Any, like: Any, group: int) -> list[Any]:
    for member in (array, like):
        sdy.sharding_group(member, group)
    return [array]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], group: int) -> tuple[Any, Any]:
    return split_like(*primals), tangents[0]


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], group: int) -> tuple[Any, Any]:
    return split_like(*arrays) if axes[0] == axes[1] else arrays[0], axes[0]


_split_like.def_impl(_first)
_split_like.def_abstract_eval(_first)
mlir.register_lowering(_split_like, _lower)
ad.primitive_jvps[_split_like] = _jvp
batching.primitive_batchers[_split_like] = _batch
