"""Runs a per-tensor rule over a model, compiled once for each shape and not for each tensor."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.layout import View

Shape = tuple[int, ...]
Bucketed = list[Any]
"""An array, or a tree of arrays, for each bucket."""

# Joining tensors copies them. For a few large ones, that costs more than compiling each.
_LARGE, _FEW = 1 << 18, 4
_FREE_PADDING = 1 << 16


def is_vector(shape: Shape) -> bool:
    return math.prod(shape[:-1]) == 1


class Leaf(NamedTuple):
    """A leaf of the model, which holds one or more tensors of one `shape`."""

    view: View
    """The layout's reading of the leaf."""
    is_canonical: bool
    """Whether the rule sees it as the layout reads it, or else as it is stored."""
    kind: Hashable
    """A label. Leaves of different kinds never share a bucket."""

    @property
    def shape(self) -> Shape:
        return self.view.canonical_shape if self.is_canonical else self.view.shape

    @property
    def tensors(self) -> int:
        return self.view.stack if self.is_canonical else 1

    def to_tensors(self, stored: jax.Array) -> jax.Array:
        """Rearranges the stored leaf as (tensors, *shape)."""
        return self.view.to_canonical(stored) if self.is_canonical else stored[None]

    def from_tensors(self, tensors: jax.Array) -> jax.Array:
        """Inverts `to_tensors`, and drops any padding."""
        if tensors.shape[1:] != self.shape:
            tensors = tensors[:, : math.prod(self.shape)].reshape(self.tensors, *self.shape)
        return self.view.from_canonical(tensors) if self.is_canonical else tensors[0]


class _Bucket(NamedTuple):
    """Tensors that are stepped together."""

    shape: Shape
    """The shape of each tensor."""
    places: list[int]
    """The places of its leaves in the tree."""
    size: int
    """The number of tensors. Above 1, the bucket's arrays have a leading axis of this length."""


class Buckets:
    """A model's tensors, in buckets of one shape. Each layer of a stacked leaf is a tensor.

    With `pool_vectors`, scalars and vectors of different lengths share buckets too.
    """

    def __init__(self, params: Tree, leaves: Sequence[Leaf], pool_vectors: bool = False) -> None:
        self._structure, self._leaves = jax.tree.structure(params), leaves
        self.count = sum(leaf.tensors for leaf in leaves)
        """The number of tensors."""
        pooled = _pooled_lengths(leaves, trees.size(params)) if pool_vectors else {}
        by_key = collections.defaultdict(list)
        for place, leaf in enumerate(leaves):
            key = ((pooled[place],), None) if place in pooled else (leaf.shape, leaf.kind)
            by_key[key].append(place)
        self._buckets: list[_Bucket] = []
        for (shape, _), places in by_key.items():
            stay_apart = math.prod(shape) >= _LARGE and len(places) <= _FEW
            for part in [[place] for place in places] if stay_apart else [places]:
                self._buckets.append(_Bucket(shape, part, sum(leaves[i].tensors for i in part)))

    def collect(self, tree: Tree) -> Bucketed:
        """Sorts the arrays of a tree like the model into the buckets."""
        stored = jax.tree.leaves(tree)

        def join(bucket: _Bucket) -> jax.Array:
            parts = [self._leaves[place].to_tensors(stored[place]) for place in bucket.places]
            is_even = all(part.shape[1:] == bucket.shape for part in parts)
            joined = jnp.concatenate(parts) if is_even else _join_padded(parts, *bucket.shape)
            return joined if bucket.size > 1 else joined[0]

        return [join(bucket) for bucket in self._buckets]

    def distribute(self, arrays: Bucketed) -> Tree:
        """Inverts `collect`."""
        stored = {}
        for bucket, array in zip(self._buckets, arrays, strict=True):
            counts = [self._leaves[place].tensors for place in bucket.places]
            parts = loops.split(array, counts) if bucket.size > 1 else [array[None]]
            for place, tensors in zip(bucket.places, parts, strict=True):
                stored[place] = self._leaves[place].from_tensors(tensors)
        return jax.tree.unflatten(self._structure, [stored[place] for place in sorted(stored)])

    def map(
        self,
        function: Callable[..., Any],
        *arguments: Bucketed,
        by_kind: bool = False,
        in_place: bool = False,
    ) -> Any:
        """Calls `function` for each tensor. A tuple of results becomes a tuple of `Bucketed`.

        With `by_kind`, the function's first argument is the tensor's kind. With `in_place`, it
        returns a pair, whose first part takes the place of the first of `arguments` in memory.
        """
        over_tensors = loops.update_tensors if in_place else loops.map_tensors

        def over(bucket: _Bucket, *given: Tree) -> Any:
            kind = [self._leaves[bucket.places[0]].kind] if by_kind else []
            if bucket.size == 1:
                return function(*kind, *given)
            entries = math.prod(bucket.shape)
            return over_tensors(lambda *one: function(*kind, *one), entries, *given)

        results = [over(*row) for row in zip(self._buckets, *arguments, strict=True)]
        if results and type(results[0]) is tuple:
            return tuple(list(column) for column in zip(*results, strict=True))
        return results

    def describe(self, fact: Callable[[View], Any]) -> np.ndarray:
        """Returns `fact(view)`, with one row for each tensor."""
        leaves = [self._leaves[place] for bucket in self._buckets for place in bucket.places]
        rows = np.array([fact(leaf.view) for leaf in leaves], np.float32)
        return np.repeat(rows, [leaf.tensors for leaf in leaves], axis=0)

    def join_rows(self, arrays: Bucketed) -> jax.Array:
        """Joins results of `map` that have one shape into an array with a row for each tensor."""
        pairs = zip(self._buckets, arrays, strict=True)
        return jnp.concatenate([rows if bucket.size > 1 else rows[None] for bucket, rows in pairs])

    def split_rows(self, rows: jax.Array | np.ndarray) -> Bucketed:
        """Inverts `join_rows`."""
        parts = loops.split(jnp.asarray(rows), [bucket.size for bucket in self._buckets])
        return [part if len(part) > 1 else part[0] for part in parts]


def _join_padded(parts: Sequence[jax.Array], length: int) -> jax.Array:
    """Pads vectors into rows of one length. Those of each length take one kernel together."""
    by_length = collections.defaultdict(list)
    for place, part in enumerate(parts):
        by_length[part.size // len(part)].append(place)
    padded = []
    for own, places in by_length.items():
        rows = jnp.concatenate([parts[place].reshape(-1, own) for place in places])
        padded.append(jnp.pad(rows, ((0, 0), (0, length - own))))
    owners = [
        place for places in by_length.values() for place in places for _ in range(len(parts[place]))
    ]
    return jnp.concatenate(padded)[np.argsort(owners, kind="stable")]


def _pooled_lengths(leaves: Sequence[Leaf], parameters: int) -> dict[int, int]:
    """Returns the length that each vector is padded to, by its place.

    That is the longest one's, unless the padding would outweigh the model. Then only vectors within
    a factor of two share a length.
    """
    lengths = {i: math.prod(leaf.shape) for i, leaf in enumerate(leaves) if is_vector(leaf.shape)}
    longest = max(lengths.values(), default=0)
    padding = sum(leaves[place].tensors * (longest - length) for place, length in lengths.items())
    if padding <= parameters + _FREE_PADDING:
        return dict.fromkeys(lengths, longest)
    longest_by_octave = {length.bit_length(): length for length in sorted(lengths.values())}
    return {place: longest_by_octave[length.bit_length()] for place, length in lengths.items()}
