"""Runs a whole benchmark."""

import collections
import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._config.settings import split_objects
from metaopt._run.mesh import Mesh, hardware
from metaopt._util import files, processes, trees
from metaopt._util.progress import track
from metaopt.benchmark import lineup
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.forecast import PERCENT, Forecast, Job
from metaopt.benchmark.measure import Measurement
from metaopt.benchmark.records import Cell, Record, TaskRecord
from metaopt.benchmark.report import export
from metaopt.benchmark.results import FILE_NAME, Results
from metaopt.benchmark.reuse import Shelf
from metaopt.benchmark.runner import OnProgress, planned_runs
from metaopt.benchmark.settings import Settings, check_limits, completed
from metaopt.benchmark.workload import Workload
from metaopt.tasks import description
from metaopt.tasks.resolve import families_of

_PACKAGES = ("metaopt-jax", "jax", "optax", "dm-haiku", "numpy")
_LEAST_COPIES = 3  # of the weights in any run: its first ones, its own, and their gradient


def run(
    settings: Settings | files.PathLike | None = None,
    *,
    out: files.PathLike = "runs/benchmark",
    progress: bool = True,
    **overrides: Any,
) -> Results:
    """Tunes, runs and ranks optimizers, and writes the results and the report under `out`.

    An optimizer's speed-up is the steps that the tuned reference needs to reach its final score,
    over the steps that it took. Cells that `out` already holds are not run again.

    Args:
        settings: A `Settings`, or its TOML file. Default: the default settings.
        out: The folder for the results, the report and the cache of cells.
        progress: Whether to show a line on each task, and progress, on standard error.
        **overrides: Keys of `Settings`. An optimizer may be a `base.Optimizer`, which runs as it
            is, or come from `tunable`. A task may be a `TaskFamily`.

    Examples:
        >>> from metaopt import benchmark
        >>> results = benchmark.run(
        ...     optimizers="sgd", references="sgd", tasks="ackley", steps=10, max_budget=1
        ... )
        >>> results.standing("sgd").speedup
        1.0

    References:
        Dahl et al., Benchmarking Neural Network Training Algorithms, 2023.
        https://arxiv.org/abs/2306.07179
    """
    keys = {"optimizers", "references", "tasks"}
    given, recorded = split_objects(overrides, single=set(), listed=keys | {"reuse"})
    settings = Settings.of(settings, recorded)
    sources = {key: given.get(key, getattr(settings, key)) for key in keys}
    check_limits(settings)
    families = families_of(sources["tasks"])
    settings = completed(settings, families)
    entries = lineup.tasks(families, sources["tasks"], settings)
    everyone, references = lineup.optimizers(sources["optimizers"], sources["references"], settings)
    mesh, folder = Mesh(settings.devices), files.expand(out)
    workloads = collections.deque(Workload(e.family, e.settings, mesh) for e in entries)
    for workload in workloads:
        workload.check_memory(_LEAST_COPIES * trees.nbytes(workload.shapes))
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    shelf = Shelf(settings, versions, hardware())
    if progress:
        description.show(workload.description for workload in workloads)

    with contextlib.ExitStack() as stack:
        if settings.precision != "default":
            stack.enter_context(jax.default_matmul_precision(settings.precision))
        with processes.failing_together():
            if processes.is_main_process():
                stack.enter_context(files.exclusive(folder))
            if (folder / FILE_NAME).exists():
                Results.read(folder)  # refuses to replace a foreign or newer file
        work: dict[Job, float] = {}
        for entry, workload in zip(entries, workloads, strict=True):
            # Only for the ETA, and only to compare tasks: the count takes a trace.
            step = workload.operations_a_step() if progress and len(entries) > 1 else 1.0
            for kind, runs in _plan(everyone, references, settings).items():
                work[Job(entry.name, kind)] = runs * workload.steps * step
        report = stack.enter_context(track("Benchmarking", PERCENT, show=progress))
        forecast = Forecast(work, report)
        tasks, cells = [], []
        for entry in entries:
            workload = workloads.popleft()  # its data leaves the devices when the next one starts
            tasks.append(task := workload.record(entry.name, entry.variant))
            cells += _measure(
                workload, task, everyone, references, folder / "cells", shelf, forecast
            )
        report(PERCENT, "")
        record = Record(
            settings=settings,
            versions=versions | {"python": platform.python_version()},
            hardware=hardware() | {"devices": mesh.size},
            references=references,
            tasks=tasks,
            cells=cells,
            evaluation="each_row",
        )
        results = Results(record, everyone)
        if processes.is_main_process():
            export.write(results, folder)
    return results


def _plan(
    everyone: list[Candidate], references: list[str], settings: Settings
) -> dict[tuple[str, int, str], float]:
    """For each kind of job on a task, about how many runs of the task's budget it takes."""
    runs: dict[tuple[str, int, str], float] = {}
    for one in everyone:
        runs[one.label, one.member, "main"] = planned_runs(one, settings)
        if settings.misdeclare:
            runs[one.label, one.member, "misdeclared"] = 2 * settings.seeds
        if one.label in references and settings.max_budget > 1:
            runs[one.label, 0, "ladder"] = planned_runs(one, settings, True) * settings.max_budget
    return runs


def _measure(
    workload: Workload,
    task: TaskRecord,
    everyone: list[Candidate],
    references: list[str],
    cache: Path,
    shelf: Shelf,
    forecast: Forecast,
) -> list[Cell]:
    settings = workload.settings
    cells = [
        Cell(optimizer=c.label, member=c.member, task=task.name, spec=c.spec) for c in everyone
    ]
    kept: list[Measurement] = []

    def announce(cell: Cell, kind: str, what: str = "") -> OnProgress:
        job = Job(task.name, (cell.optimizer, cell.member, kind))
        return forecast.start(job, f"{cell.optimizer}{what} on {task.name}")

    # The others are timed beside the first reference that works.
    order = [*references, *(one.label for one in everyone)]
    for one, cell in sorted(
        zip(everyone, cells, strict=True), key=lambda x: order.index(x[0].label)
    ):
        report = announce(cell, "main")
        with _recording_failure(cell):
            measurement = Measurement(workload, one, cell, cache)
            measurement.run(report, shelf.find(cell, task, references[0]))
            measurement.time(next(iter(kept), measurement))
            if one.label in references:
                kept.append(measurement)
            if settings.misdeclare:
                measurement.misdeclare(announce(cell, "misdeclared", " with a wrong num_steps"))
    scores = np.array([cell.outcome.scores(settings) for cell in cells if cell.outcome])
    for reference in kept if settings.max_budget > 1 else ():
        with _recording_failure(reference.cell):
            reference.bracket(scores, announce(reference.cell, "ladder", " at other budgets"))
    return cells


@contextlib.contextmanager
def _recording_failure(cell: Cell) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an optimizer may be anyone's code
        if processes.several_processes() and not isinstance(error, ValueError | TypeError):
            raise  # a lost host: the others could not agree on going on
        cell.error = f"{type(error).__name__}: {error}".strip()[:500]
