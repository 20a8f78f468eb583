"""Checkpoints: a folder per step, which orbax writes atomically and removes when it is old.

Orbax takes milliseconds for each array, and a suite has thousands. So the leaves are stored end
to end, in two arrays of bytes: one row for the shared state, and a row for each particle. Every
process writes and reads its own rows. A row ends in a checksum, and an index names the leaves.
A third array, of one row, holds whatever weights the host keeps beside the state.
"""

import errno
import functools
import json
import logging
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from metaopt._run.mesh import Mesh
from metaopt._util import files, packed, processes, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.outer_train.step import State

FORMAT_VERSION = 2
_INDEX_OF_FORMAT_1 = "checkpoint.json"
_DIGITS = 9
_STEP = "[0-9]" * _DIGITS
PATTERNS = f"{_STEP}*", "*.orbax-checkpoint-tmp*"
"""These cover all that is written or removed in the folder of the checkpoints."""
_INNER_STATE = re.compile(r"particles/.*rule_state")
_MASTER_WEIGHTS = re.compile(r"rule_state(/layout_\w+)?/master(/|$)")
_CHECKSUM = np.dtype("<u4")

Notes = dict[str, Any]
"""JSON that is stored beside the state."""


class Checkpoint(NamedTuple):
    """A checkpoint that has been read."""

    step: int
    """The outer step after which it was saved."""
    state: State
    """The state, on the devices. It has no particles if the episodes must start again."""
    notes: Notes
    """The notes that were stored with it."""
    weights: dict[str, np.ndarray]
    """The weights that the host keeps, such as the best theta so far."""


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob(_STEP))


def _orbax() -> ModuleType:
    import orbax.checkpoint  # slow to import

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # failures reach us as exceptions
    return orbax.checkpoint


class Checkpoints:
    """It stores states like `shapes`, with `pairs` real particles. All processes make each call."""

    def __init__(self, folder: Path, mesh: Mesh, shapes: State, pairs: int, keep: int) -> None:
        self._folder, self._mesh, self._shapes = folder.resolve(), mesh, shapes
        self._pairs, self._keep = pairs, keep
        self._plain: State = jax.eval_shape(trees.unwrap_keys, shapes)
        particle = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self._plain.particles
        )
        self._row = self._plain._replace(particles=particle)

    def save(
        self, step: int, state: State, notes: Notes, weights: dict[str, np.ndarray] | None = None
    ) -> None:
        ocp, mesh = _orbax(), self._mesh
        index = {"format_version": FORMAT_VERSION, "leaves": packed.describe(self._row)}
        index = _with_checksum(index | {"notes": notes, "has_weights": bool(weights)})
        shared, particles = trees.unwrap_keys(state)
        shared_row = (np.asarray(leaf)[None] for leaf in jax.tree.leaves(shared))
        own_rows = map(mesh.own_rows, jax.tree.leaves(particles))
        arrays = {
            "shared": _join(shared_row, step, [0]),
            "particles": mesh.from_own_rows(_join(own_rows, step, mesh.own_indices(self._pairs))),
        }
        if weights:
            content = np.frombuffer(safetensors.numpy.save(weights), np.uint8)
            arrays["weights"] = _join([content], step, [0])
        items = {"index": ocp.args.JsonSave(index), "arrays": ocp.args.PyTreeSave(arrays)}
        try:
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        except Exception as error:  # orbax passes on whatever its storage layer raises
            is_full = os.strerror(errno.ENOSPC) in str(error)
            raise MetaoptError(
                f"Cannot save a checkpoint in {self._folder}: "
                f"{'the disk is full' if is_full else error}. Earlier checkpoints are intact, and "
                "the same command continues from the last one."
            ) from error

    @functools.cached_property
    def _manager(self) -> Any:
        options = _orbax().CheckpointManagerOptions(
            max_to_keep=self._keep,
            step_format_fixed_length=_DIGITS,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        return _orbax().CheckpointManager(self._folder, options=options)

    def close(self) -> None:
        if "_manager" in vars(self):
            self._manager.close()

    def restore(self) -> Checkpoint | None:
        """Reads the newest checkpoint that is sound on every process, if there was one."""
        steps = steps_in(self._folder)
        for step in reversed(steps):
            checkpoint, reason = None, "another process cannot read its share"
            with processes.failing_together():
                try:
                    checkpoint = self._read(step)
                except MetaoptError:
                    raise
                except Exception as error:  # as in `save`
                    reason = str(error).partition("\n")[0][:200]
            if not processes.on_any_process(checkpoint is None):
                return checkpoint
            warnings.warn(f"Skipping the damaged checkpoint {step}: {reason}", stacklevel=1)
        if steps:
            raise MetaoptError(
                f"Every checkpoint in {self._folder} is damaged. To continue from the saved "
                f"weights, pass --init-from {self._folder.parent} and another --out."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that `restore` skipped, to free their steps."""
        for later in (other for other in steps_in(self._folder) if other > step):
            damaged = self._path(later).with_suffix(".damaged")
            shutil.rmtree(damaged, ignore_errors=True)
            self._path(later).rename(damaged)

    def _path(self, step: int) -> Path:
        return self._folder / f"{step:0{_DIGITS}d}"

    def _read(self, step: int) -> Checkpoint:
        path, mesh = self._path(step), self._mesh
        where = path / ("index/metadata" if (path / "index").exists() else _INDEX_OF_FORMAT_1)
        index = json.loads(where.read_text())
        files.check_version(path, index["format_version"], FORMAT_VERSION)
        if index["format_version"] == 1:
            return Checkpoint(step, self._read_format_1(path, index), index["notes"], {})
        if _with_checksum(index) != index:
            raise OSError("its index does not match its checksum")
        is_stored = self._stored_bytes(index["leaves"], (path / _INDEX_OF_FORMAT_1).exists())
        whole = ["shared", "weights"] if index.get("has_weights") else ["shared"]
        arrays = {name: _array(path, name).read().result() for name in whole}
        for name in whole:
            _verify(arrays[name], step, [0])
        weights = {}
        if "weights" in whole:
            weights = safetensors.numpy.load(arrays["weights"][0, : -_CHECKSUM.itemsize].tobytes())
        shared = jax.tree.map(lambda x: x[0], _split(arrays["shared"], self._row.shared))
        state = State(trees.wrap_keys(mesh.replicate(shared), self._shapes.shared), [])
        if is_stored is None:
            return Checkpoint(step, _without_episodes(state, path), index["notes"], weights)
        # On another number of devices, the rows that only pad are left out or filled with zeros.
        indices = mesh.own_indices(self._pairs)
        is_real, filled = indices < self._pairs, np.zeros((len(indices), len(is_stored)), np.uint8)
        if is_real.any():
            own_rows = _array(path, "particles")[indices[is_real]].read(order="C").result()
            _verify(own_rows, step, indices[is_real])
            filled[np.ix_(is_real, is_stored)] = own_rows
        particles = jax.tree.map(mesh.from_own_rows, _split(filled, self._row.particles))
        state = state._replace(particles=trees.wrap_keys(particles, self._shapes.particles))
        return Checkpoint(step, state, index["notes"], weights)

    def _stored_bytes(self, found: dict[str, str], is_older: bool) -> np.ndarray | None:
        """Marks the bytes of today's row that are in a stored one, and refuses other differences.

        A row may lack the float32 master copies of narrow weights, which restart from zeros. The
        result is None if an older release gave the inner optimizers another state than today's.
        """
        expected = packed.describe(self._row)
        older = [text for path, text in expected.items() if not _MASTER_WEIGHTS.search(path)]
        if len(older) < len(expected) and older == list(found.values()):
            is_master = packed.marked_bytes(self._row.particles, _MASTER_WEIGHTS.search)
            return np.append(~is_master, np.ones(_CHECKSUM.itemsize, bool))
        changed = {path for path, _ in found.items() ^ expected.items()}
        if is_older and changed and all(_INNER_STATE.match(path) for path in changed):
            return None
        self._check_fit(found, expected)
        return np.ones(trees.nbytes(self._row.particles) + _CHECKSUM.itemsize, bool)

    def _read_format_1(self, path: Path, index: dict[str, Any]) -> State:
        """Reads one array of bytes. The paths have changed since, so the order decides."""
        content = _array(path, "bytes").read().result()
        leaves, offset = {}, 0
        for name, dtype, shape in index["arrays"]:
            leaves[name] = np.ndarray(shape, np.dtype(dtype), content, offset)
            offset += leaves[name].nbytes
        if trees.digest(leaves) != index["digest"]:
            raise OSError("its arrays do not match their digest")
        shared = {name: x for name, x in leaves.items() if name.startswith("shared/")}
        rows = np.arange(self._mesh.padded(self._pairs))
        particles = [x.take(rows, 0, mode="wrap") for n, x in leaves.items() if n not in shared]
        if not _fits(shared.values(), self._plain.shared):
            self._check_fit(*map(packed.describe, (shared, {"shared": self._plain.shared})))
        placed = self._mesh.replicate(list(shared.values()))
        state = State(_arrange(placed, self._shapes.shared), [])
        particles = _with_masks(particles, self._plain.particles)
        if _fits(particles, self._plain.particles):
            placed = self._mesh.shard(particles)
            return state._replace(particles=_arrange(placed, self._shapes.particles))
        return _without_episodes(state, path)

    def _check_fit(self, found: dict[str, str], expected: dict[str, str]) -> None:
        for path in found | expected:
            if (was := found.get(path, "absent")) != (now := expected.get(path, "absent")):
                raise self._changed(f"{path} was {was} and is now {now}")
        if list(found) != list(expected):
            raise self._changed("its arrays were in another order")

    def _changed(self, difference: str) -> MetaoptError:
        return MetaoptError(
            f"A task or the optimizer has changed since the checkpoint in {self._folder}: "
            f"{difference}. Choose another --out."
        )


def _without_episodes(state: State, path: Path) -> State:
    warnings.warn(
        f"The inner training runs in {path} have other shapes than today's. Theta and the outer "
        "optimizer continue, and the episodes start again.",
        stacklevel=1,
    )
    return state._replace(particles=[])


def _array(path: Path, name: str) -> Any:
    """Opens one of the arrays that orbax wrote.

    Orbax's own reader starts many reads at once, and prints a traceback for each that it abandons.
    """
    import tensorstore  # slow to import

    is_zarr3 = json.loads((path / "arrays" / "_METADATA").read_text()).get("use_zarr3")
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/arrays/"}, "path": name}
    return tensorstore.open({"driver": "zarr3" if is_zarr3 else "zarr", "kvstore": store}).result()


def _with_checksum(index: dict[str, Any]) -> dict[str, Any]:
    return index | {"checksum": zlib.crc32(json.dumps(index | {"checksum": None}).encode())}


def _checksums(rows: np.ndarray, step: int, indices: Iterable[int]) -> np.ndarray:
    """They depend on the step and the place too, so a row from elsewhere does not pass."""
    starts = (zlib.crc32(f"{step} {index}".encode()) for index in indices)
    sums = [zlib.crc32(row, start) for row, start in zip(rows, starts, strict=True)]
    return np.array(sums, _CHECKSUM)[:, None].view(np.uint8)


def _verify(rows: np.ndarray, step: int, indices: Iterable[int]) -> None:
    content, stored = np.split(rows, [-_CHECKSUM.itemsize], axis=1)
    if not np.array_equal(_checksums(content, step, indices), stored):
        raise OSError("its arrays do not match their checksums")


def _join(leaves: Iterable[np.ndarray], step: int, indices: list[int] | np.ndarray) -> np.ndarray:
    """Makes a row of bytes for each index on the leaves' first axis."""
    parts = [np.ascontiguousarray(x).reshape(len(indices), -1).view(np.uint8) for x in leaves]
    rows = np.concatenate([*parts, np.zeros((len(indices), _CHECKSUM.itemsize), np.uint8)], 1)
    rows[:, -_CHECKSUM.itemsize :] = _checksums(rows[:, : -_CHECKSUM.itemsize], step, indices)
    return rows


def _split(rows: np.ndarray, row: Tree) -> Tree:
    """Undoes `_join`, for the shapes of one `row`."""
    likes, structure = jax.tree.flatten(row)
    *parts, _ = np.split(rows, np.cumsum([trees.nbytes(like) for like in likes], dtype=int), 1)
    leaves = (
        np.frombuffer(part.tobytes(), like.dtype).reshape(len(rows), *like.shape)
        for part, like in zip(parts, likes, strict=True)
    )
    return jax.tree.unflatten(structure, leaves)


def _fits(leaves: Iterable[np.ndarray], shapes: Tree) -> bool:
    expected = [(like.dtype, like.shape) for like in jax.tree.leaves(shapes)]
    return [(leaf.dtype, leaf.shape) for leaf in leaves] == expected


def _with_masks(leaves: list[np.ndarray], shapes: Tree) -> list[np.ndarray]:
    """Format 1 lacks `eigen`'s masks of idle entries. With none idle, episodes go on as before."""
    leaves = list(leaves)
    for place, like in enumerate(jax.tree.leaves(shapes)):
        if like.dtype == bool and like.ndim > 1 and not _fits(leaves[place : place + 1], like):
            leaves.insert(place, np.zeros(like.shape, bool))
    return leaves


def _arrange(leaves: list[jax.Array], shapes: Tree) -> Tree:
    return trees.wrap_keys(jax.tree.unflatten(jax.tree.structure(shapes), leaves), shapes)
