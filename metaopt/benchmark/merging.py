"""Joins the records of benchmarks that were measured alike."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from metaopt._util import files
from metaopt._util.errors import MetaoptError
from metaopt.benchmark.records import FORMAT_VERSION, Cell, Record, TaskRecord, differences
from metaopt.benchmark.settings import METHOD

_MIXED = "some validation and test scores count each row once, and older ones sample batches"


def merged(paths: Sequence[files.PathLike], records: Sequence[Record]) -> Record:
    """Refuses records that differ in method, or that leave a hole in the table."""
    first = records[0]
    tasks: dict[str, TaskRecord] = {}
    cells: dict[tuple[str, int, str], Cell] = {}
    for path, record in zip(paths, records, strict=True):
        reasons = differences(record.settings, first.settings, METHOD)
        if record.hardware["kind"] != first.hardware["kind"]:
            reasons.append(f"it ran on {record.hardware['kind']}, not {first.hardware['kind']}")
        if record.versions.get("jax") != first.versions.get("jax"):
            reasons.append(
                f"it used JAX {record.versions.get('jax')}, not {first.versions.get('jax')}"
            )
        if record.evaluation != first.evaluation and record.settings.split != "train":
            reasons.append(f"{_MIXED}; run the older benchmark again")
        for task in record.tasks:
            if not _same_task(known_task := tasks.setdefault(task.name, task), task):
                reasons.append(f"the task {task.name} has other code or data")
            tasks[task.name] = max(known_task, task, key=_recorded)
        for cell in [] if reasons else record.cells:  # other settings give other shapes
            known = cells.setdefault(cell.key, cell)
            differs = known.outcome and cell.outcome and not _same_runs(known, cell, first)
            if differs or _mixes_weights(cell, cells.values()):
                reasons.append(
                    f"{cell.optimizer} is another optimizer there (set label= in its SPEC)"
                )
            cells[cell.key] = _combined(known, cell)
        if reasons:
            listed = "; ".join(dict.fromkeys(reasons))
            raise MetaoptError(f"{path} is not comparable with {paths[0]}: {listed}.")
    for optimizer, member in dict.fromkeys(key[:2] for key in cells):
        if missing := [task for task in tasks if (optimizer, member, task) not in cells]:
            raise MetaoptError(f"These are not comparable: {optimizer} never ran on {missing[0]}.")
    listed_specs = {
        key: tuple(dict.fromkeys(spec for r in records for spec in getattr(r.settings, key)))
        for key in ("optimizers", "tasks")
    }
    evaluation = first.evaluation if len({r.evaluation for r in records}) == 1 else "mixed"
    if evaluation == "mixed":
        warnings.warn(f"Only the training scores are comparable: {_MIXED}.", stacklevel=1)
    changes = {
        "format_version": FORMAT_VERSION,
        "settings": first.settings.model_copy(update=listed_specs),
        "tasks": list(tasks.values()),
        "cells": list(cells.values()),
        "evaluation": evaluation,
    }
    return first.model_copy(update=changes)


def _same_task(one: TaskRecord, other: TaskRecord) -> bool:
    ignored = {"description"}
    for key in "stream_digest", "facts":  # format 1 has neither
        if not (getattr(one, key) and getattr(other, key)):
            ignored.add(key)
    return one.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)


def _recorded(task: TaskRecord) -> tuple[bool, bool]:
    return bool(task.facts), bool(task.description)


def _mixes_weights(cell: Cell, known: Iterable[Cell]) -> bool:
    """Whether its label had others on another task, as `pretrained` may have had."""
    alike = [one for one in known if one.key[:2] == cell.key[:2] and one.outcome]
    digests = {one.weights_digest for one in alike} - {""}  # format 1 has none
    architectures = {one.name.partition("_")[0] for one in alike}
    return len(digests) > 1 or (bool(digests) and len(architectures) > 1)


def _same_runs(one: Cell, other: Cell, record: Record) -> bool:
    assert one.outcome is not None and other.outcome is not None
    ours, theirs = (outcome.scores(record.settings) for outcome in (one.outcome, other.outcome))
    return one.name == other.name and np.allclose(ours, theirs, rtol=1e-2)


def _combined(known: Cell, new: Cell) -> Cell:
    budgets = {outcome.steps: outcome for outcome in new.other_budgets + known.other_budgets}
    return (known if known.outcome else new).model_copy(
        update={
            "other_budgets": list(budgets.values()),
            "misdeclared": new.misdeclared | known.misdeclared,
        }
    )
