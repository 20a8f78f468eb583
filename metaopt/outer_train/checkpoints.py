"""Checkpoints: a folder per step, with the arrays in orbax's format beside a JSON index.

A checkpoint is written under another name and renamed when it is whole, and its index holds a
digest of the arrays. So a kill leaves no half checkpoint, and later damage is noticed.
"""

import contextlib
import json
import logging
import os
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metaopt._util import files, processes, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree

FORMAT_VERSION = 1
_INDEX = "checkpoint.json"


class Checkpoint(NamedTuple):
    step: int
    state: Tree
    notes: dict[str, Any]


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # failures reach us as exceptions
    # Whole arrays are on the host, so each process acts alone.
    me = processes.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


def _path(folder: Path, step: int) -> Path:
    return folder.resolve() / f"{step:09d}"


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    leaves = trees.by_path(checkpoint.state)
    index = {
        "format_version": FORMAT_VERSION,
        "digest": trees.digest(leaves),
        "notes": checkpoint.notes,
        "arrays": [[path, leaf.dtype.name, leaf.shape] for path, leaf in leaves.items()],
    }
    # One array of bytes: orbax takes milliseconds for each array, and a suite has thousands.
    packed = np.frombuffer(b"".join(leaf.tobytes() for leaf in leaves.values()), np.uint8)
    partial = folder.resolve() / "partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        files.write_atomically(partial / _INDEX, json.dumps(index))
        with contextlib.closing(_checkpointer()) as checkpointer:
            checkpointer.save(partial / "arrays", {"bytes": packed})
        partial.rename(_path(folder, checkpoint.step))
    except Exception as error:  # orbax passes on whatever its storage layer raises
        shutil.rmtree(partial, ignore_errors=True)
        is_full = os.strerror(28) in str(error)
        raise MetaoptError(
            f"Cannot save a checkpoint in {folder}: {'the disk is full' if is_full else error}. "
            "Earlier checkpoints are intact, and the same command continues from the last one."
        ) from error
    for step in steps_in(folder)[:-keep]:
        shutil.rmtree(_path(folder, step).rename(partial))


def restore(folder: Path, template: Tree) -> Checkpoint | None:
    """The newest checkpoint that is sound; None if there never was one."""
    steps = steps_in(folder)
    for step in reversed(steps):
        try:
            leaves, notes = _read(_path(folder, step))
        except MetaoptError:
            raise
        except Exception as error:  # as in `save`
            reason = str(error).partition("\n")[0][:200]
            warnings.warn(f"Skipping the damaged checkpoint {step}: {reason}", stacklevel=1)
            continue
        _check_fit(leaves, trees.by_path(template), folder)
        return Checkpoint(step, trees.from_paths(template, leaves), notes)
    if steps:
        raise MetaoptError(
            f"Every checkpoint in {folder} is damaged. To go on from the saved weights, pass "
            f"--init-from {folder.parent} and another --out."
        )
    return None


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the damaged checkpoints that `restore` skipped, so that their steps can be saved."""
    for later in (other for other in steps_in(folder) if other > step):
        damaged = _path(folder, later).with_suffix(".damaged")
        shutil.rmtree(damaged, ignore_errors=True)
        _path(folder, later).rename(damaged)


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    index = json.loads((path / _INDEX).read_text())
    files.check_version(path, index["format_version"], FORMAT_VERSION)
    with contextlib.closing(_checkpointer()) as checkpointer:
        packed = np.asarray(checkpointer.restore(path / "arrays")["bytes"])
    leaves, offset = {}, 0
    for name, dtype, shape in index["arrays"]:
        leaves[name] = np.ndarray(shape, np.dtype(dtype), packed, offset)
        offset += leaves[name].nbytes
    if trees.digest(leaves) != index["digest"]:
        raise OSError("its arrays do not match their digest")
    return leaves, index["notes"]


def _check_fit(found: dict[str, Any], expected: dict[str, Any], folder: Path) -> None:
    for path in sorted(found.keys() | expected.keys()):
        was, now = (
            f"{leaves[path].dtype}{list(leaves[path].shape)}" if path in leaves else "absent"
            for leaves in (found, expected)
        )
        if was != now:
            raise MetaoptError(
                f"A task or the optimizer has changed since the checkpoint in {folder}: "
                f"{path} was {was} and is now {now}. Choose another --out."
            )
