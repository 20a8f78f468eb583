"""Converts a user's data, from whatever library, to trees of NumPy arrays."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.tasks.checks import count_rows

_MOST_HELD_BYTES = 4 << 30
# A source of unknown length that goes past either of these is taken to have no end.
_MOST_UNSIZED_BYTES = 512 << 20
_MOST_UNSIZED_BATCHES = 50_000


def is_batches(data: Any) -> bool:
    """Says whether `data` is an iterable of batches, and not itself a tree of arrays."""
    if isinstance(data, list):  # `[x, y]` is a tree, and `[[1, 2], [3, 4]]` is rows
        first = data[0] if data else None
        parts = list(first.values()) if isinstance(first, Mapping) else first
        return isinstance(parts, Sequence) and any(map(_has_rows, jax.tree.leaves(parts)))
    is_array = hasattr(data, "__array__") or isinstance(data, Mapping | str | range)
    return isinstance(data, Iterable) and not is_array and jax.tree_util.all_leaves([data])


def _has_rows(node: Any) -> bool:
    return len(getattr(node, "shape", ())) > 0


def as_arrays(tree: Any) -> Tree:
    def is_list_of_rows(node: Any) -> bool:
        return isinstance(node, list) and not any(map(_has_rows, jax.tree.leaves(node[:1])))

    def convert(leaf: Any) -> Tree:
        if isinstance(leaf, Mapping):  # one that JAX does not know, such as a tokeniser's output
            return as_arrays(dict(leaf))
        if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.utils.data.Dataset):
            raise MetaoptError("A PyTorch Dataset gives single examples. Wrap it in a DataLoader.")
        if torch and isinstance(leaf, torch.Tensor):
            return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
        try:
            return np.asarray(leaf)
        except ValueError as error:
            raise MetaoptError("The data's rows differ in shape. Pad them to one.") from error

    return jax.tree.map(convert, tree, is_leaf=is_list_of_rows)


def one_pass(source: Iterable[Any], where: str, seed: int = 0) -> Iterator[Tree]:
    """Yields copies of the batches, since a loader may fill the same buffer again."""
    is_loader = not isinstance(source, Iterator)
    batches = _with_torch_seed(source, seed) if is_loader and "torch" in sys.modules else source
    for number in itertools.count():
        try:
            batch = next(batches := iter(batches))
        except StopIteration:
            return
        except Exception as error:  # a loader is anyone's code
            raise MetaoptError(
                f"Reading batch {number} of {where} failed. {type(error).__name__}: {error}"
            ) from error
        yield jax.tree.map(np.array, as_arrays(batch))


def _with_torch_seed(source: Iterable[Any], seed: int) -> Iterator[Any]:
    """Seeds a loader, so that its shuffling repeats. The user's own seed is left alone."""
    torch = sys.modules["torch"]
    state, batches = torch.Generator().manual_seed(seed).get_state(), None
    while True:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            batches = iter(source) if batches is None else batches
            batch = next(batches, None)
            state = torch.get_rng_state()
        if batch is None:
            return
        yield batch


def epochs(source: Iterable[Any], where: str) -> Iterator[Tree]:
    """Yields one pass after another, until a pass is empty. An iterator has only one."""
    for epoch in itertools.count():
        rows = 0
        for batch in one_pass(source, where, seed=epoch):
            rows += count_rows(batch)
            yield batch
        if rows == 0:
            return


def collect(source: Iterable[Any], where: str) -> Tree:
    """Returns all the rows of one pass, as arrays."""
    try:
        length = len(source)  # type: ignore[arg-type]
    except TypeError:  # also from a DataLoader, whose data set decides
        length = None
    parts: list[Tree] = []
    size = 0
    for batch in one_pass(source, where):
        parts.append(batch)
        size += trees.nbytes(batch)
        if length is None and (size > _MOST_UNSIZED_BYTES or len(parts) > _MOST_UNSIZED_BATCHES):
            raise MetaoptError(
                f"There is no end to {where} after {len(parts):,} batches and {size:,} bytes. "
                "Cut it with itertools.islice, or give it as arrays."
            )
        if length and (total := size * length // len(parts)) > _MOST_HELD_BYTES:
            raise MetaoptError(
                f"Holding {where} would take {total:,} bytes, and the limit is "
                f"{_MOST_HELD_BYTES:,}. Use part of it."
            )
    if not parts:
        raise MetaoptError(f"There are no rows in {where}.")
    return join(parts, where)


def join(parts: Sequence[Tree], where: str) -> Tree:
    def row_shapes(batch: Tree) -> dict[str, tuple[int, ...]]:
        count_rows(batch)
        return {name: leaf.shape[1:] for name, leaf in trees.by_path(batch).items()}

    first = row_shapes(parts[0])
    for part in parts[1:]:
        if (other := row_shapes(part)) != first:
            raise MetaoptError(
                f"The batches of {where} differ: rows are {first} in one, and {other} in another. "
                "Pad them all to one shape."
            )
    leaves = map(np.concatenate, zip(*map(jax.tree.leaves, parts), strict=True))
    return jax.tree.unflatten(jax.tree.structure(parts[0]), leaves)
