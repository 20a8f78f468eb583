"""What a benchmark measures, as `results.json` stores it. A value that is not finite is null."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pydantic

from metaopt._config import specs
from metaopt._util import files
from metaopt._util.errors import MetaoptError
from metaopt.baselines.spaces import Setting
from metaopt.benchmark.settings import METHOD, Settings
from metaopt.learned import versions
from metaopt.tasks.metrics import Metric

FILE_NAME = "results.json"
FORMAT_VERSION = 3
_MOST_BYTES = 256 << 20
_MIXED = "some validation and test scores count each row once, and older ones sample batches"

Value = float | None
Point = dict[str, Setting]
"""A point of a search space has a value for each tuned option."""


def stored(value: float) -> Value:
    """Returns the value as JSON can hold it."""
    return value if math.isfinite(value) else None


class TaskRecord(pydantic.BaseModel):
    """A task, and how it was judged."""

    name: str
    """The task's name, with its variant."""
    steps: int
    """The step budget."""
    split: str
    """The data on which it was judged."""
    metric: str
    """The metric by which it was judged, as `Metric.parse` reads it."""
    parameters: int
    """The number of the model's parameters."""
    data_digest: str
    """A hash of the data."""
    fingerprint: str
    """A hash of the task's code."""
    variant: str = ""
    """The other horizon or width, or nothing for the main benchmark."""
    description: str = ""
    """The line on its rows, target and model."""
    stream_digest: str = ""
    """A hash of the streamed data that `steps` steps read, if `data_digest` does not cover it."""
    layout: dict[str, Any] | None = None
    """The arguments of the `Layout` that optimizers were given."""
    facts: dict[str, float] = {}
    """Those of its `Facts` that it states."""
    scale_axes: dict[str, float] = {}
    """Its place on each axis of a scale ladder."""

    @property
    def judged_by(self) -> Metric:
        """The metric with its direction."""
        return Metric.parse(self.metric)

    @property
    def curve(self) -> str:
        """The name of the curve whose end is the score."""
        return f"{self.split}/{self.judged_by.name}"


class Trial(pydantic.BaseModel):
    """One setting that a search tried. Lower scores are better, and a diverged one is null."""

    tuned: Point
    """The values of the tuned options."""
    score: Value
    """The mean score on the tuning seeds."""
    reruns: list[Value] = []
    """A finalist's scores on further seeds."""


class Outcome(pydantic.BaseModel):
    """The result of an optimizer on a task at one step budget."""

    steps: int
    """The step budget."""
    tuned: Point
    """The values that the search chose."""
    trials: list[Trial]
    """The settings that the search tried."""
    curve_steps: list[int]
    """The steps at which the runs were scored."""
    curves: dict[str, list[list[Value]]]
    """Each `split/metric` has a row of scores for each seed."""
    on_edge: list[str] = []
    """The options whose chosen value is at an end of its range."""
    stream_digest: str = ""
    """A hash of the streamed data that these runs read."""

    def finals(self, name: str) -> list[Value]:
        """Returns the last value of a curve for each seed."""
        return [row[-1] for row in self.curves[name]]

    def scores(self, task: TaskRecord | Settings) -> np.ndarray:
        """Returns the final score for each seed. Lower is better, and a diverged run is infinite.

        The settings serve for the task wherever all tasks share a split and a metric.
        """
        metric = Metric.parse(task.metric)
        values, losses = (self.finals(f"{task.split}/{name}") for name in (metric.name, "loss"))
        return as_scores(values, losses, metric)


def as_scores(values: Sequence[Value], losses: Sequence[Value], metric: Metric) -> np.ndarray:
    """Signs a metric's values so that lower is better. A run with no finite loss is infinite."""
    scores = metric.sign * np.array(values, float)
    return np.where(np.isfinite(scores) & np.isfinite(np.array(losses, float)), scores, np.inf)


class Timing(pydantic.BaseModel):
    """The time of a training step of one run on one device."""

    step_seconds: pydantic.PositiveFloat
    """The median time of a step."""
    over_reference: pydantic.PositiveFloat
    """That time over the time of the first reference that works on the task, taken in turns."""


class Cell(pydantic.BaseModel):
    """Everything that was measured of one optimizer on one task."""

    optimizer: str
    """The optimizer's label."""
    task: str
    """The task's name."""
    name: str = ""
    """The optimizer's class and settings, with the tuned ones at their chosen values."""
    gradients_per_step: int = 1
    """The number of gradients that a step takes."""
    state_bytes: int = 0
    """The size of the optimizer's state."""
    outcome: Outcome | None = None
    """The result at the task's budget, or None after an error."""
    timing: Timing | None = None
    """The time of a step. An optimizer that runs outside JAX has none that could be compared."""
    other_budgets: list[Outcome] = []
    """A reference's retuned runs of other lengths."""
    misdeclared: dict[int, Outcome] = {}
    """The runs that were told each wrong `num_steps`."""
    error: str | None = None
    """The error that stopped the cell."""
    member: int = 0
    """Its place among the weights that share this label, such as several meta-training seeds."""
    spec: str | None = None
    """The optimizer's SPEC. It is None for an object, and in format 1."""
    weights_digest: str = ""
    """A hash of theta."""
    definition: str = ""
    """A hash of the optimizer's options and search space, which is the same on any machine."""
    program: str = ""
    """A hash of the programs behind `outcome`. It changes with the version of JAX too."""
    reused_from: str | None = None
    """The stored results that it was taken from."""

    @property
    def key(self) -> tuple[str, int, str]:
        """The label, the member and the task, which together identify it."""
        return self.optimizer, self.member, self.task


class SharedSetting(pydantic.BaseModel):
    """The one setting at which an untuned rival runs on every task."""

    point: Point
    """The options' values. Weight decay is a total, wherever the search treats it as one."""
    tasks: list[str]
    """The tasks on which it was chosen."""
    trials: int
    """The number of settings that were tried on each of them."""
    digest: str
    """A hash of the optimizer, the tasks and the method behind the choice."""


class Record(pydantic.BaseModel):
    """The content of `results.json`."""

    format_version: int = FORMAT_VERSION
    """The version of the format in which it was written."""
    settings: Settings
    """The settings, with the defaults filled in."""
    versions: dict[str, str]
    """The versions of Python and the libraries."""
    hardware: dict[str, Any]
    """The platform, and the kind and number of devices."""
    references: list[str]
    """The references' labels."""
    tasks: list[TaskRecord]
    """The tasks, with their variants."""
    cells: list[Cell]
    """The measurements."""
    untuned: dict[str, SharedSetting] = {}
    """The setting of each untuned rival, by its label."""
    evaluation: Literal["each_row", "sampled", "mixed"] = "sampled"
    """How final validation and test scores were taken. Format 1 sampled batches on every task."""

    @staticmethod
    def read(path: files.PathLike) -> "Record":
        """Reads a file in any format, or the `results.json` of a folder."""
        path = files.expand(path)
        path = path / FILE_NAME if path.is_dir() else path
        try:
            content = dict(json.loads(files.read_text(path, "results file", _MOST_BYTES)))
        except MetaoptError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise MetaoptError(f"{path} is cut, or is not a results file: {error}.") from error
        files.check_version(path, content.get("format_version"), FORMAT_VERSION)
        if content["format_version"] < 3:
            with contextlib.suppress(KeyError, TypeError):  # the validation below names the fault
                content["settings"] |= {"finalists": 0}
                judged = {key: content["settings"][key] for key in ("split", "metric")}
                content["tasks"] = [judged | task for task in content["tasks"]]
        try:
            return Record.model_validate(content)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise MetaoptError(
                f"{path} is not a results file: {place} {problem['msg']}."
            ) from error

    def spec_of(self, cell: Cell) -> str | None:
        """Returns the SPEC of what a cell measured, or None if that was an object."""
        spec = cell.spec
        if not cell.definition:  # format 1 lists SPECs only in the settings, among objects' names
            for listed in (*self.settings.optimizers, *self.settings.references):
                with contextlib.suppress(MetaoptError):
                    spec = listed if specs.label_of(listed) == cell.optimizer else spec
        # Formats 1 and 2 stored a bare `pretrained`, when each version had its own architecture.
        return spec and with_version(spec, 2 if "Whitened" in cell.name else 1)

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Record":
        tasks = {task.name: task for task in self.tasks}
        has_content = self.references and (self.cells or self.untuned)
        if not (has_content and all(cell.task in tasks for cell in self.cells)):
            raise ValueError("its cells, tasks and references do not belong together")
        for cell in self.cells:
            needed = {tasks[cell.task].curve, f"{tasks[cell.task].split}/loss"}
            outcomes = [cell.outcome, *cell.other_budgets, *cell.misdeclared.values()]
            for outcome in filter(None, outcomes):
                shape = self.settings.seeds, len(outcome.curve_steps)
                shapes = {np.array(rows, float).shape for rows in outcome.curves.values()}
                if shapes != {shape} or 0 in shape or not needed <= outcome.curves.keys():
                    raise ValueError(
                        f"the curves of {cell.optimizer} on {cell.task} are incomplete"
                    )
        return self


def with_version(spec: str, version: int) -> str:
    """Writes `pretrained@version` for the shipped optimizer's bare name or that version's file."""
    target, options = specs.parse(spec)
    if target.lower() == "pretrained" or target == str(versions.FILES[version]):
        return specs.write(f"pretrained@{version}", options)
    return spec


def differences(one: object, other: object, keys: Iterable[str]) -> list[str]:
    """Describes each of these attributes in which two objects differ."""
    return [
        f"{key} is {getattr(one, key)!r}, not {getattr(other, key)!r}"
        for key in keys
        if getattr(one, key) != getattr(other, key)
    ]


def merged(paths: Sequence[files.PathLike], records: Sequence[Record]) -> Record:
    """Joins records, unless they differ in method or would leave a hole in the table."""
    first = records[0]
    tasks: dict[str, TaskRecord] = {}
    cells: dict[tuple[str, int, str], Cell] = {}
    untuned: dict[str, SharedSetting] = {}
    for path, record in zip(paths, records, strict=True):
        reasons = _other_conditions(record, first)
        for task in record.tasks:
            known_task = tasks.setdefault(task.name, task)
            reasons += differences(task, known_task, ["steps", "split", "judged_by"])
            if not _same_task(known_task, task):
                reasons.append(f"the task {task.name} has other code or data")
            tasks[task.name] = max(known_task, task, key=lambda t: (bool(t.facts), t.description))
        for label, setting in record.untuned.items():
            if untuned.setdefault(label, setting).point != setting.point:
                reasons.append(f"{label} has another setting there")
        for cell in [] if reasons else record.cells:  # other settings give other shapes
            known = cells.setdefault(cell.key, cell)
            if _other_runs(known, cell, tasks[cell.task]) or _mixes_weights(cell, cells.values()):
                reasons.append(
                    f"{cell.optimizer} is another optimizer there (set label= in its SPEC)"
                )
            cells[cell.key] = _combined(known, cell)
        if reasons:
            listed = "; ".join(dict.fromkeys(reasons))
            raise MetaoptError(f"{path} is not comparable with {paths[0]}: {listed}.")
    for optimizer, member in dict.fromkeys([(first.references[0], 0), *(k[:2] for k in cells)]):
        if missing := [task for task in tasks if (optimizer, member, task) not in cells]:
            raise MetaoptError(f"These are not comparable: {optimizer} never ran on {missing[0]}.")
    settings: dict[str, Any] = {
        key: tuple(dict.fromkeys(spec for r in records for spec in getattr(r.settings, key)))
        for key in ("optimizers", "tasks", "untuned")
    }
    for key in "steps", "split", "metric":
        if len({getattr(record.settings, key) for record in records}) > 1:
            settings[key] = Settings.model_fields[key].default
    evaluation = first.evaluation if len({r.evaluation for r in records}) == 1 else "mixed"
    if evaluation == "mixed":
        warnings.warn(f"Only the training scores are comparable: {_MIXED}.", stacklevel=1)
    changes = {
        "format_version": FORMAT_VERSION,
        "settings": first.settings.model_copy(update=settings),
        "tasks": list(tasks.values()),
        "cells": list(cells.values()),
        "untuned": untuned,
        "evaluation": evaluation,
    }
    return first.model_copy(update=changes)


def _other_conditions(record: Record, first: Record) -> list[str]:
    keys = [*METHOD, "references", "max_budget", "tune_learned"]
    reasons = differences(record.settings, first.settings, keys)
    if record.hardware["kind"] != first.hardware["kind"]:
        reasons.append(f"it ran on {record.hardware['kind']}, not {first.hardware['kind']}")
    if record.versions.get("jax") != first.versions.get("jax"):
        reasons.append(f"it used JAX {record.versions.get('jax')}, not {first.versions.get('jax')}")
    if record.evaluation != first.evaluation and record.settings.split != "train":
        reasons.append(f"{_MIXED}; run the older benchmark again")
    return reasons


def _same_task(one: TaskRecord, other: TaskRecord) -> bool:
    ignored = {"description", "steps", "split", "metric"}
    for key in "stream_digest", "facts":  # format 1 has neither
        if not (getattr(one, key) and getattr(other, key)):
            ignored.add(key)
    return one.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)


def _mixes_weights(cell: Cell, known: Iterable[Cell]) -> bool:
    """Says whether its label had other weights on another task, as `pretrained` may have had."""
    alike = [one for one in known if one.key[:2] == cell.key[:2] and one.outcome]
    digests = {one.weights_digest for one in alike} - {""}  # format 1 has none
    architectures = {one.name.partition("_")[0] for one in alike}
    return len(digests) > 1 or (bool(digests) and len(architectures) > 1)


def _other_runs(one: Cell, other: Cell, task: TaskRecord) -> bool:
    if one.outcome is None or other.outcome is None:
        return False
    ours, theirs = one.outcome.scores(task), other.outcome.scores(task)
    return one.name != other.name or not np.allclose(ours, theirs, rtol=1e-2)


def _combined(known: Cell, new: Cell) -> Cell:
    budgets = {outcome.steps: outcome for outcome in new.other_budgets + known.other_budgets}
    return (known if known.outcome else new).model_copy(
        update={
            "other_budgets": list(budgets.values()),
            "misdeclared": new.misdeclared | known.misdeclared,
        }
    )
