"""Finds the cells of stored results that a new benchmark need not run again."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from metaopt._util import processes
from metaopt.benchmark import records
from metaopt.benchmark.records import Cell, Outcome, Record, TaskRecord
from metaopt.benchmark.results import Results
from metaopt.benchmark.settings import METHOD, Settings

# These decide which runs are made, and not how one turns out. A task records its own steps.
_MAY_DIFFER = ("steps", "references", "max_budget", "tune_learned")
_WRITE_PROGRAMS = ("jax", "optax", "dm-haiku")
_START_TOLERANCE, _END_TOLERANCE, _DEVIATIONS = 2e-3, 0.01, 3


class Stored(NamedTuple):
    """A cell whose method, data and optimizer agree with those of the cell at hand."""

    cell: Cell
    path: str
    needs_check: bool
    """Other libraries wrote its programs, so only a run can show that the code is the same."""
    has_same_timing: bool
    """It was timed on such hardware, beside the same reference."""


class Shelf:
    """The results that `settings.reuse` names."""

    def __init__(
        self, settings: Settings, versions: Mapping[str, str], hardware: Mapping[str, Any]
    ) -> None:
        self._settings, self._versions, self._hardware = settings, versions, hardware
        self._records: dict[str, Record] = {}
        for path in settings.reuse:
            record = Results.read(path).record
            keys = [key for key in METHOD if key not in _MAY_DIFFER]
            reasons = records.differences(record.settings, settings, keys)
            if not any(cell.definition for cell in record.cells):
                reasons = ["it does not record what its optimizers were"]
            if reasons:
                say(f"Nothing is reused from {path}: {'; '.join(reasons)}.")
            else:
                self._records[path] = record

    def find(self, cell: Cell, task: TaskRecord, reference: str) -> Stored | None:
        """Says why, if results hold this optimizer on this task, and the cell is not the same."""
        for path, record in self._records.items():
            old = next((c for c in record.cells if c.key == cell.key and c.outcome), None)
            if old is None:
                continue
            old_task = next(one for one in record.tasks if one.name == task.name)
            is_comparable = record.hardware["platform"] == self._hardware["platform"] and all(
                record.versions.get(name) == self._versions[name] for name in _WRITE_PROGRAMS
            )
            keys = ["steps", "parameters", "data_digest", "stream_digest", "layout"]
            reasons = records.differences(old_task, task, keys)
            if (old.definition, old.weights_digest) != (cell.definition, cell.weights_digest):
                reasons.append("the optimizer has other options, weights or ranges")
            if is_comparable and not reasons and old.program != cell.program:
                reasons.append("the code of the task or of the optimizer has changed")
            if not reasons:
                is_alike = record.hardware["kind"] == self._hardware["kind"] and is_comparable
                has_same_timing = is_alike and record.references[0] == reference
                return Stored(old, path, not is_comparable, has_same_timing)
            refuse(cell, path, "; ".join(reasons))
        return None


def repeats(stored: Outcome, again: Outcome, settings: Settings) -> bool:
    """Whether a run of the first seed starts as the stored one did, and ends among the seeds.

    Rounding differs between versions and machines, and training amplifies it.
    """
    name = records.score_name(settings)
    old, (new,) = np.array(stored.curves[name], float), np.array(again.curves[name], float)
    spread = _DEVIATIONS * np.nan_to_num(old[:, -1].std())
    return bool(
        np.isclose(new[0], old[0, 0], _START_TOLERANCE, equal_nan=True)
        and np.isclose(new[-1], old[0, -1], _END_TOLERANCE, spread, equal_nan=True)
    )


def refuse(cell: Cell, path: str, reason: str) -> None:
    say(f"{cell.optimizer} on {cell.task} is not reused from {path}: {reason}.")


def say(text: str) -> None:
    if processes.is_main_process():
        warnings.warn(text, stacklevel=1)
