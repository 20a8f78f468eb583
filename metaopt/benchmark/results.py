"""A benchmark's results: reading, merging and ranking them."""

import dataclasses
import json
import warnings
from collections.abc import Sequence

import numpy as np
import pydantic

from metaopt._util import files
from metaopt._util.errors import MetaoptError, unknown
from metaopt.benchmark import scoring
from metaopt.benchmark.records import FORMAT_VERSION, Cell, Record, TaskRecord
from metaopt.benchmark.scoring import Match, Speedup
from metaopt.benchmark.settings import METHOD

FILE_NAME = "results.json"
_MOST_BYTES = 256 << 20
_MIXED = "some validation and test scores count each row once, and older ones sample batches"


@dataclasses.dataclass(frozen=True)
class Standing:
    """One optimizer against one reference, over the tasks. Means are geometric."""

    optimizer: str
    speedup: float
    bound: str
    """`>` or `<` if some tasks gave bounds, and `~` if they gave both kinds."""
    interval: tuple[float, float]
    iqm: float
    iqm_interval: tuple[float, float]
    by_task: dict[str, Speedup]
    wall_clock: dict[str, float]
    """The speed-up in time, for each task on which the optimizer ran."""
    trials: float
    """Per task, on average."""
    diverged: int
    failed_cells: int


class Results:
    """What a benchmark measured, and the speed-ups and rankings that follow from it.

    Args:
        record: The content of a `results.json`. `benchmark.run` and `Results.read` supply it.

    Examples:
        >>> from metaopt import benchmark
        >>> _ = benchmark.run(
        ...     optimizers="sgd", references="sgd", tasks="ackley", steps=10, max_budget=1
        ... )
        >>> results = benchmark.Results.read("runs/benchmark")
        >>> [(standing.optimizer, standing.speedup) for standing in results.ranking()]
        [('sgd', 1.0)]

    References:
        Agarwal et al., Deep Reinforcement Learning at the Edge of the Statistical Precipice, 2021,
        for the interquartile mean and its intervals. https://arxiv.org/abs/2108.13264
    """

    def __init__(self, record: Record) -> None:
        self.record, self.settings = record, record.settings
        self.optimizers = list(dict.fromkeys(cell.optimizer for cell in record.cells))
        self.variants = list(dict.fromkeys(task.variant for task in record.tasks))
        self._cells = {(cell.optimizer, cell.task): cell for cell in record.cells}
        self._standings: dict[tuple[str, str, str], Standing] = {}

    @classmethod
    def read(cls, path: files.PathLike) -> "Results":
        """From `results.json`, or the folder that holds it."""
        path = files.expand(path)
        path = path / FILE_NAME if path.is_dir() else path
        try:
            content = dict(json.loads(files.read_text(path, "results file", _MOST_BYTES)))
        except MetaoptError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise MetaoptError(f"{path} is cut, or is not a results file: {error}.") from error
        files.check_version(path, content.get("format_version"), FORMAT_VERSION)
        try:
            return cls(Record.model_validate(content))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise MetaoptError(
                f"{path} is not a results file: {place} {problem['msg']}."
            ) from error

    def cell(self, optimizer: str, task: str) -> Cell:
        """An optimizer's tuning, curves and step time on a task."""
        missing = Cell(optimizer=optimizer, task=task, error="It was not run.")
        return self._cells.get((optimizer, task), missing)

    def tasks(self, variant: str = "") -> list[TaskRecord]:
        """Those of the main benchmark, or of one of `variants`: another horizon or width."""
        return [task for task in self.record.tasks if task.variant == variant]

    @property
    def failures(self) -> list[Cell]:
        """The cells that raised an error."""
        return [cell for cell in self.record.cells if cell.error]

    def match(self, optimizer: str, task: TaskRecord, reference: str) -> Match | None:
        """None if the reference failed on the task."""
        ours, theirs = self.cell(optimizer, task.name), self.cell(reference, task.name)
        if theirs.outcome is None:
            return None
        ladder = sorted([theirs.outcome, *theirs.other_budgets], key=lambda outcome: outcome.steps)
        failed = np.full(self.settings.seeds, np.inf)
        return Match(
            ours.outcome.scores(self.settings) if ours.outcome else failed,
            task.steps * ours.gradients_per_step,
            np.array([outcome.steps * theirs.gradients_per_step for outcome in ladder]),
            np.array([outcome.scores(self.settings) for outcome in ladder]),
            floor=theirs.gradients_per_step / ours.gradients_per_step / self.settings.max_budget,
        )

    def standing(self, optimizer: str, reference: str | None = None, variant: str = "") -> Standing:
        """An optimizer's speed-ups over a reference, by default the first."""
        reference = reference or self.record.references[0]
        if optimizer not in self.optimizers:
            raise unknown("optimizer in these results:", optimizer, self.optimizers)
        if reference not in self.record.references:
            raise unknown("reference in these results:", reference, self.record.references)
        key = optimizer, reference, variant
        if key not in self._standings:
            self._standings[key] = self._stand(*key)
        return self._standings[key]

    def ranking(self, reference: str | None = None, variant: str = "") -> list[Standing]:
        """Best first."""
        standings = [self.standing(name, reference, variant) for name in self.optimizers]
        return sorted(standings, key=lambda standing: -standing.speedup)

    def _stand(self, optimizer: str, reference: str, variant: str) -> Standing:
        tasks = self.tasks(variant)
        matches = {t.name: m for t in tasks if (m := self.match(optimizer, t, reference))}
        by_task = {task: match.speedup() for task, match in matches.items()}
        wall_clock = {}
        for task, speedup in by_task.items():
            ours, theirs = (_time_per_gradient(self.cell(o, task)) for o in (optimizer, reference))
            if ours and theirs:
                wall_clock[task] = speedup.value * theirs / ours
        values = [speedup.value for speedup in by_task.values()]
        statistics = scoring.geometric_mean, scoring.interquartile_mean
        means, intervals = [np.nan] * 2, [(np.nan, np.nan)] * 2
        if matches:
            means = [statistic(values) for statistic in statistics]
            intervals = scoring.bootstrap(list(matches.values()), statistics)
        bounds = {speedup.bound for speedup in by_task.values()} - {""}
        outcomes = [o for task in tasks if (o := self.cell(optimizer, task.name).outcome)]
        return Standing(
            optimizer,
            speedup=means[0],
            bound="~" if len(bounds) > 1 else "".join(bounds),
            interval=intervals[0],
            iqm=means[1],
            iqm_interval=intervals[1],
            by_task=by_task,
            wall_clock=wall_clock,
            trials=sum(len(outcome.trials) for outcome in outcomes) / max(len(outcomes), 1),
            diverged=sum(int(np.isinf(o.scores(self.settings)).sum()) for o in outcomes),
            failed_cells=len(tasks) - len(outcomes),
        )


def _time_per_gradient(cell: Cell) -> float | None:
    return cell.timing.over_reference / cell.gradients_per_step if cell.timing else None


def merge(paths: Sequence[files.PathLike]) -> Results:
    """One set of results from several, if they were measured alike and form a full table."""
    if not paths:
        raise MetaoptError("Give at least one benchmark folder.")
    records = [Results.read(path).record for path in paths]
    first = records[0]
    tasks: dict[str, TaskRecord] = {}
    cells: dict[tuple[str, str], Cell] = {}
    for path, record in zip(paths, records, strict=True):
        reasons = [
            f"{name} is {getattr(record.settings, name)!r}, not {getattr(first.settings, name)!r}"
            for name in METHOD
            if getattr(record.settings, name) != getattr(first.settings, name)
        ]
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
            tasks[task.name] = known_task if known_task.description else task
        for cell in [] if reasons else record.cells:  # other settings give other shapes
            known = cells.setdefault((cell.optimizer, cell.task), cell)
            if known.outcome and cell.outcome and not _same_runs(known, cell, first):
                reasons.append(
                    f"{cell.optimizer} is another optimizer there (set label= in its SPEC)"
                )
            cells[cell.optimizer, cell.task] = _combined(known, cell)
        if reasons:
            listed = "; ".join(dict.fromkeys(reasons))
            raise MetaoptError(f"{path} is not comparable with {paths[0]}: {listed}.")
    for optimizer in dict.fromkeys(optimizer for optimizer, _ in cells):
        if missing := [task for task in tasks if (optimizer, task) not in cells]:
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
    return Results(first.model_copy(update=changes))


def _same_task(one: TaskRecord, other: TaskRecord) -> bool:
    ignored = {"description"}
    if not (one.stream_digest and other.stream_digest):  # format 1 has none
        ignored.add("stream_digest")
    return one.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)


def _same_runs(one: Cell, other: Cell, record: Record) -> bool:
    assert one.outcome is not None and other.outcome is not None
    ours, theirs = (outcome.scores(record.settings) for outcome in (one.outcome, other.outcome))
    return one.name == other.name and np.allclose(ours, theirs, rtol=1e-2)


def _combined(known: Cell, new: Cell) -> Cell:
    budgets = {outcome.steps: outcome for outcome in new.other_budgets + known.other_budgets}
    return (known if known.outcome else new).model_copy(
        update={"other_budgets": list(budgets.values())}
    )
