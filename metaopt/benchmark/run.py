"""Runs a whole benchmark."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metaopt._config import resolve, specs
from metaopt._run.mesh import Mesh, hardware
from metaopt._util import files, processes, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.progress import track
from metaopt.benchmark import candidates
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.measure import Measurement, OnProgress
from metaopt.benchmark.records import Cell, Record, TaskRecord
from metaopt.benchmark.report import export
from metaopt.benchmark.results import FILE_NAME, Results
from metaopt.benchmark.settings import USUAL_STEPS, Settings, check_limits, completed
from metaopt.benchmark.workload import Workload
from metaopt.tasks import TaskFamily, description
from metaopt.tasks.checks import check_objective

_PACKAGES = ("metaopt-jax", "jax", "optax", "dm-haiku", "numpy")
_LEAST_COPIES = 3  # of the weights in any run: its first ones, its own, and their gradient


@dataclasses.dataclass(frozen=True)
class _Entry:
    family: TaskFamily
    settings: Settings
    name: str
    variant: str = ""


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
            is, and a task may be a `TaskFamily`.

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
    given, recorded = resolve.split_objects(overrides, single=set(), listed=keys)
    settings = Settings.of(settings, recorded)
    sources = {key: given.get(key, getattr(settings, key)) for key in keys}
    check_limits(settings)
    families = resolve.task_families(sources["tasks"])
    settings = completed(settings, families)
    entries = _entries(families, sources["tasks"], settings)
    everyone, references = _candidates(sources["optimizers"], sources["references"], settings)
    mesh, folder = Mesh(settings.devices), files.expand(out)
    workloads = collections.deque(Workload(e.family, e.settings, mesh) for e in entries)
    for workload in workloads:
        workload.check_memory(_LEAST_COPIES * trees.nbytes(workload.shapes))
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
        total = len(entries) * (len(everyone) * (1 + settings.misdeclare) + len(references))
        report = stack.enter_context(track("Benchmarking", total, show=progress))
        started = iter(range(total))

        def announce(note: str) -> OnProgress:
            report(done := next(started), note)
            return lambda share: report(done + share, f"{note}: {share:.1%}")

        tasks, cells = [], []
        for entry in entries:
            workload = workloads.popleft()  # its data leaves the devices when the next one starts
            tasks.append(
                TaskRecord(
                    name=entry.name,
                    steps=workload.steps,
                    parameters=workload.parameters,
                    data_digest=workload.data_digest,
                    fingerprint=workload.fingerprint[:16],
                    variant=entry.variant,
                    description=workload.description,
                    stream_digest=workload.stream_digest.up_to(workload.steps),
                )
            )
            measured = _measure(workload, everyone, references, folder / "cells", announce)
            cells += [cell.model_copy(update={"task": entry.name}) for cell in measured]
        report(total, "")
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        record = Record(
            settings=settings,
            versions=versions | {"python": platform.python_version()},
            hardware=hardware() | {"devices": mesh.size},
            references=references,
            tasks=tasks,
            cells=cells,
            evaluation="each_row",
        )
        results = Results(record)
        if processes.is_main_process():
            export.write(results, folder)
    return results


def _candidates(
    optimizers: Any, references: Any, settings: Settings
) -> tuple[list[Candidate], list[str]]:
    """Everyone who runs, references included, and the references' labels."""
    by_label: dict[str, Candidate] = {}
    identities: dict[str, Any] = {}
    labels = []
    for source in (*optimizers, *references):
        candidate = candidates.from_source(source, settings.search)
        identity = resolve.canonical(source) if isinstance(source, str) else id(source)
        if identities.setdefault(candidate.label, identity) != identity:
            raise MetaoptError(
                f"Two optimizers are both named {candidate.label!r}. Give a SPEC the option "
                "label=NAME, or an object another name."
            )
        candidate.check(settings.steps or USUAL_STEPS)
        if settings.tune_learned:
            candidate = candidate.with_tuned_multiplier(settings.search)
        by_label[candidate.label] = candidate
        labels.append(candidate.label)
    return list(by_label.values()), list(dict.fromkeys(labels[len(optimizers) :]))


def _entries(families: list[TaskFamily], sources: Any, settings: Settings) -> list[_Entry]:
    for family in families:
        check_objective(family, settings.split, settings.metric)
    entries = [_Entry(family, settings, family.name) for family in families]
    for steps in dict.fromkeys(settings.horizons):
        other = settings.model_copy(update={"steps": steps})
        entries += [
            _Entry(f, other, f"{f.name} ({steps} steps)", f"{steps} steps") for f in families
        ]
    for width in dict.fromkeys(settings.widths):
        if not all(isinstance(source, str) for source in sources):
            raise MetaoptError("widths applies only to built-in tasks that are given by name.")
        wide = [f"{s}{',' if specs.parse(s).options else ':'}width={width:g}" for s in sources]
        for family, wider in zip(families, resolve.task_families(wide), strict=True):
            variant = f"{width:g}x width"
            entries.append(_Entry(wider, settings, f"{family.name} ({variant})", variant))
    return entries


def _measure(
    workload: Workload,
    everyone: list[Candidate],
    references: list[str],
    cache: Path,
    announce: Callable[[str], OnProgress],
) -> list[Cell]:
    task = workload.family.name
    cells = {c.label: Cell(optimizer=c.label, task=task) for c in everyone}
    kept: dict[str, Measurement] = {}

    @contextlib.contextmanager
    def recording_failure(label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # an optimizer may be anyone's code
            if processes.several_processes() and not isinstance(error, ValueError | TypeError):
                raise  # a lost host: the others could not agree on going on
            cells[label].error = f"{type(error).__name__}: {error}".strip()[:500]

    by_label = {candidate.label: candidate for candidate in everyone}
    for label in dict.fromkeys([*references, *by_label]):  # the others are timed beside a reference
        report = announce(f"{label} on {task}")
        with recording_failure(label):
            measurement = Measurement(workload, by_label[label], cache)
            cells[label] = measurement.cell
            measurement.run(report)
            measurement.time(next(iter(kept.values()), measurement))
            if label in references:
                kept[label] = measurement
        if workload.settings.misdeclare:
            report = announce(f"{label} with a wrong num_steps on {task}")
            if not cells[label].error:
                with recording_failure(label):
                    measurement.misdeclare(report)
    outcomes = [cell.outcome for cell in cells.values() if cell.outcome]
    scores = np.array([outcome.scores(workload.settings) for outcome in outcomes])
    for label in references:
        report = announce(f"{label} at other budgets on {task}")
        if label in kept:
            with recording_failure(label):
                kept[label].bracket(scores, report)
    return list(cells.values())
