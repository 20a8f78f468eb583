"""Keeps what a benchmark measures, and finds what it need not measure again.

The folder `cells` is a cache for one platform and one version of JAX. Stored results serve
anywhere: those that `reuse` names, the folder's `results.json`, and a stopped run's
`unfinished.json`.
"""

import contextlib
import hashlib
import json
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import pydantic

from metaopt._util import files, processes
from metaopt._util.errors import MetaoptError
from metaopt._util.ownership import OutputFolder
from metaopt.benchmark import records
from metaopt.benchmark.records import Cell, Record, SharedSetting, TaskRecord
from metaopt.benchmark.settings import METHOD

UNFINISHED = "unfinished.json"
CACHE = "cells"
EARLIER = "earlier"
_PROCEDURE_VERSION = 4  # raise it when the same programs would be tuned or scored differently
_WRITE_PROGRAMS = ("jax", "optax", "dm-haiku")
_SAME_TASK = ("steps", "split", "judged_by", "parameters", "data_digest", "stream_digest", "layout")
_Measured = TypeVar("_Measured", bound=pydantic.BaseModel)


class Stored(NamedTuple):
    """A stored cell whose method, data and optimizer agree with those of the cell at hand."""

    cell: Cell
    """The stored cell."""
    path: str | None
    """The results that hold it, or None for the output folder's own."""
    needs_check: bool
    """Whether other libraries wrote its programs, so that only a run can show the same code."""
    has_same_timing: bool
    """Whether it was timed on such hardware, beside the same reference."""


class Store:
    """The output folder and the stored results, as a running benchmark uses them.

    Args:
        record: The record that the benchmark is filling.
        path: The output folder.
    """

    def __init__(self, record: Record, path: Path) -> None:
        self._record, self._path = record, path
        self.folder: OutputFolder | None = None
        """The claim on the folder. Only the main process has one, and so only it writes."""
        named = {files.expand(p).resolve(): p for p in record.settings.reuse}
        is_own_named = bool(named.pop(path.resolve(), None))
        self._is_quiet = not is_own_named  # editing a task and running again is no surprise
        self._earlier: list[tuple[str | None, Record]] = []
        self._waiting: Record | None = None  # the stopped run, if this one can continue it
        self._stopped = self._read(None, path / UNFINISHED)  # until it has been copied aside
        if self._earlier:
            self._waiting = self._stopped
        self._read(None, path / records.FILE_NAME)
        for name in named.values():
            self._read(name, files.expand(name))

    def _read(self, name: str | None, path: Path) -> Record | None:
        """Returns the record there, and notes it for reuse if it has this benchmark's method."""
        if name is None and not path.exists():
            return None
        earlier = Record.read(path)
        reasons = records.differences(earlier.settings, self._record.settings, METHOD)
        if earlier.format_version == 1:
            reasons = ["it does not record what its optimizers were"]
        if reasons:
            self._say(name, f"Nothing is reused from {name or path}: {'; '.join(reasons)}.")
        else:
            self._earlier.append((name, earlier))
        return earlier

    def cached(
        self, kind: type[_Measured], inputs: list[Any], measure: Callable[[], _Measured]
    ) -> _Measured:
        """Calls `measure`, unless the cache holds what it gave for these inputs on this machine."""
        machine = self._record.hardware | {"devices": None, "jax": jax.__version__}
        if machine["platform"] == "cpu" and kind is not records.Timing:
            del machine["kind"]  # CPUs differ in speed, but not in the precision of their products
        name = f"{CACHE}/{kind.__name__.lower()}-{digest([inputs, machine])}.json"
        result = None
        with contextlib.suppress(OSError, pydantic.ValidationError):
            result = kind.model_validate_json((self._path / name).read_bytes())
        if processes.on_any_process(result is None) or result is None:
            result = measure()
            if self.folder and not self.folder.is_foreign(name):
                self.folder.write(name, result.model_dump_json())
        return result

    def find(self, cell: Cell, task: TaskRecord) -> Stored | None:
        """Looks for the same cell. If results hold a different one of its name, it says why."""
        found = self._find(cell, task)
        return None if processes.on_any_process(found is None) else found

    def _find(self, cell: Cell, task: TaskRecord) -> Stored | None:
        now, refusals = self._record, []
        for path, record in self._earlier:
            old = next((c for c in record.cells if c.key == cell.key and c.outcome), None)
            if old is None:
                continue
            old_task = next(one for one in record.tasks if one.name == task.name)
            is_comparable = record.hardware["platform"] == now.hardware["platform"] and all(
                record.versions.get(name) == now.versions[name] for name in _WRITE_PROGRAMS
            )
            reasons = records.differences(old_task, task, _SAME_TASK)
            if (old.definition, old.weights_digest) != (cell.definition, cell.weights_digest):
                reasons.append("the optimizer has other options, weights or ranges")
            if is_comparable and not reasons and old.program != cell.program:
                reasons.append("the code of the task or of the optimizer has changed")
            if not reasons:
                is_alike = record.hardware["kind"] == now.hardware["kind"] and is_comparable
                has_same_timing = is_alike and record.references[0] == now.references[0]
                return Stored(old, path, not is_comparable, has_same_timing)
            refusals.append((path, "; ".join(reasons)))
        for path, reason in refusals:
            self.refuse(cell, path, reason)
        return None

    def refuse(self, cell: Cell, path: str | None, reason: str) -> None:
        """Says why a stored cell is not reused."""
        text = f"{cell.optimizer} on {cell.task} is not reused from {path or self._path}: {reason}."
        self._say(path, text)

    def find_setting(self, label: str, wanted: str) -> SharedSetting | None:
        """Looks for an untuned rival's setting that has the digest `wanted`."""
        settings = (record.untuned.get(label) for _, record in self._earlier)
        found = next((one for one in settings if one and one.digest == wanted), None)
        return None if processes.on_any_process(found is None) else found

    def save_unfinished(self) -> None:
        """Writes the cells so far, with those of a stopped run that this one has yet to reach."""
        record = self._with_waiting_cells()
        if self.folder:
            if self._stopped and drops_measurements(self._stopped, record):
                copy_aside(self.folder, UNFINISHED)
                self._stopped = None
            self.folder.write(UNFINISHED, record.model_dump_json() + "\n")

    def finish(self) -> None:
        """Removes `unfinished.json`, unless it holds cells that this benchmark has not."""
        self.save_unfinished()
        if self.folder and not drops_measurements(self._with_waiting_cells(), self._record):
            self.folder.remove(UNFINISHED)

    def _with_waiting_cells(self) -> Record:
        record = self._record.model_copy()
        if earlier := self._waiting:
            tasks, done = {task.name: task for task in record.tasks}, {c.key for c in record.cells}
            kept = {t.name: t for t in earlier.tasks if tasks.get(t.name, t) == t}
            waiting = [c for c in earlier.cells if c.task in kept and c.key not in done]
            record.tasks, record.cells = list((tasks | kept).values()), record.cells + waiting
            record.untuned = earlier.untuned | record.untuned
        return record

    def _say(self, path: str | None, text: str) -> None:
        if processes.is_main_process() and not (path is None and self._is_quiet):
            warnings.warn(text, stacklevel=1)


def drops_measurements(earlier: Record, later: Record) -> bool:
    """Says whether `later` lacks or changes any outcome of `earlier`."""

    def outcomes(cell: Cell) -> list[records.Outcome]:
        return list(filter(None, [cell.outcome, *cell.other_budgets, *cell.misdeclared.values()]))

    kept = {cell.key: outcomes(cell) for cell in later.cells}
    return any(one not in kept.get(c.key, []) for c in earlier.cells for one in outcomes(c))


def copy_aside(folder: OutputFolder, name: str) -> None:
    """Keeps a copy of a file of results that is about to be replaced."""
    content = (folder.path / name).read_bytes()
    copy = f"{EARLIER}/{Path(name).stem}-{zlib.crc32(content):08x}.json"
    if not (folder.path / copy).exists():
        folder.write(copy, content)


def digest(inputs: list[Any]) -> str:
    """Hashes whatever decides a measurement."""
    return hashlib.sha256(json.dumps([_PROCEDURE_VERSION, *inputs]).encode()).hexdigest()[:32]


def stored_setting(path: str, label: str) -> SharedSetting:
    """Reads an untuned rival's setting from the results in which it was chosen."""
    if label not in (settings := Record.read(path).untuned):
        held = ", ".join(settings) or "none"
        raise MetaoptError(f"{path} holds no setting for {label}. It holds these: {held}.")
    return settings[label]
