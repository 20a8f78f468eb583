"""Runs a whole benchmark."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from metaopt._config.settings import split_objects
from metaopt._run.mesh import Mesh, hardware
from metaopt._util import files, processes, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.progress import track
from metaopt.benchmark import candidates, search, store, variants
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.cell import Measurement, counter, planned_runs
from metaopt.benchmark.forecast import PERCENT, Forecast, Job, OnProgress
from metaopt.benchmark.records import Cell, Point, Record, SharedSetting, TaskRecord
from metaopt.benchmark.report import export
from metaopt.benchmark.results import Results
from metaopt.benchmark.settings import METHOD, Settings, completed, effort_of
from metaopt.benchmark.store import Store
from metaopt.benchmark.workload import Workload
from metaopt.tasks import description
from metaopt.tasks.resolve import families_of

_PACKAGES = ("metaopt-jax", "jax", "optax", "dm-haiku", "numpy")
_LEAST_COPIES = 3  # any run holds its first weights, its own, and their gradient
_TAKE_OBJECTS = ("optimizers", "references", "untuned", "tasks")


def run(
    settings: Settings | files.PathLike | None = None,
    *,
    out: files.PathLike = "runs/benchmark",
    progress: bool = True,
    **overrides: Any,
) -> Results:
    """Tunes, runs and ranks optimizers, and writes the results and the report under `out`.

    An optimizer's speed-up is the steps that the tuned reference needs to reach its final score,
    over the steps that it took. Cells that `out` already holds are not run again, and no file there
    is changed unless a benchmark wrote it.

    Args:
        settings: A `Settings`, or its TOML file.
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
    given, recorded = split_objects(overrides, single=set(), listed={*_TAKE_OBJECTS, "reuse"})
    if recorded.get("untuned_from") is not None:
        recorded["untuned_from"] = str(recorded["untuned_from"])
    settings, path = Settings.of(settings, recorded), files.destination(out)
    given = {key: getattr(settings, key) for key in _TAKE_OBJECTS} | given
    families = families_of(given["tasks"])
    settings = completed(settings, families)
    entries = variants.entries(families, given["tasks"], settings)
    names = [entry.name for entry in entries]
    everyone, references = candidates.entrants(
        given["optimizers"], given["references"], given["untuned"], settings
    )
    mesh = Mesh(settings.devices)
    workloads = {entry.name: Workload(entry.family, entry.settings, mesh) for entry in entries}
    for workload in workloads.values():
        workload.check_memory(_LEAST_COPIES * trees.nbytes(workload.shapes))
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    record = Record.model_construct(
        settings=settings,
        versions=versions | {"python": platform.python_version()},
        hardware=hardware() | {"devices": mesh.size},
        references=references,
        tasks=[],
        cells=[],
        untuned=_stored_settings(everyone, settings),
        evaluation="each_row",
    )

    with contextlib.ExitStack() as stack:
        with processes.failing_together():
            export.check(path, names)
            kept = Store(record, path)
            if processes.is_main_process():
                kept.folder = stack.enter_context(export.claim(path, names))
        if settings.precision != "default":
            stack.enter_context(jax.default_matmul_precision(settings.precision))
        if progress:
            description.show(workload.description for workload in workloads.values())
        work = _plan(workloads, everyone, record, weigh=progress and len(entries) > 1)
        report = stack.enter_context(track("Benchmarking", PERCENT, show=progress))
        forecast = Forecast(work, report)
        record.tasks = [workloads[e.name].record(e.name, e.variant) for e in entries]

        for place, one in enumerate(everyone):
            if one.setting is not None:
                if one.label not in record.untuned:
                    record.untuned[one.label] = _choose(one, workloads, record, kept, forecast)
                    kept.save_unfinished()
                everyone[place] = dataclasses.replace(one, setting=record.untuned[one.label].point)
        for task in record.tasks:
            # A task's data leaves the devices when the next task starts.
            _measure(workloads.pop(task.name), task, everyone, record, kept, forecast)

        report(PERCENT, "")
        labels = [(one.label, one.member) for one in everyone]
        record.cells.sort(key=lambda cell: (names.index(cell.task), labels.index(cell.key[:2])))
        results = Results(record, everyone)
        if kept.folder:
            export.write(results, kept.folder)
            kept.finish()
    return results


def _measure(
    workload: Workload,
    task: TaskRecord,
    everyone: list[Candidate],
    record: Record,
    kept: Store,
    forecast: Forecast,
) -> None:
    """Adds every optimizer's cell on one task to the record, the references' first."""

    def announce(cell: Cell, kind: str, what: str = "") -> OnProgress:
        job = Job(task.name, (cell.optimizer, cell.member, kind))
        return forecast.start(job, f"{cell.optimizer}{what} on {task.name}")

    references: list[Measurement] = []
    clock = None  # steps are timed beside the first reference that works
    order = [*record.references, *(one.label for one in everyone)]
    for one in sorted(everyone, key=lambda one: order.index(one.label)):
        cell = Cell(optimizer=one.label, member=one.member, task=task.name, spec=one.spec)
        report = announce(cell, "main")
        with _recording_failure(cell):
            measurement = Measurement(workload, task, one, cell, kept)
            measurement.run(report)
            if one.label in record.references and record.settings.max_budget > 1:
                measurement.keep_other_budgets()
                references.append(measurement)
            if not one.host_code:  # such a step would time the transfer to the host and back
                measurement.time(clock or measurement)
                clock = clock or (measurement if one.label in record.references else None)
            if record.settings.misdeclare:
                measurement.misdeclare(announce(cell, "misdeclared", " with a wrong num_steps"))
        record.cells.append(cell)
        kept.save_unfinished()
    scores = [c.outcome.scores(task) for c in record.cells if c.task == task.name and c.outcome]
    for reference in references:
        with _recording_failure(reference.cell):
            reference.bracket(
                np.array(scores), announce(reference.cell, "ladder", " at other budgets")
            )


@contextlib.contextmanager
def _recording_failure(cell: Cell) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an optimizer may be anyone's code
        if processes.several_processes() and not isinstance(error, ValueError | TypeError):
            raise  # a host was lost, and the others could not agree on going on
        cell.error = f"{type(error).__name__}: {error}".strip()[:500]


def _stored_settings(everyone: list[Candidate], settings: Settings) -> dict[str, SharedSetting]:
    """Reads the untuned rivals' settings, if they were chosen in another benchmark."""
    found = {}
    for one in everyone:
        if settings.untuned_from is not None and one.setting is not None:
            found[one.label] = store.stored_setting(settings.untuned_from, one.label)
            if (chosen := found[one.label].point.keys()) != one.space.keys():
                raise MetaoptError(
                    f"{settings.untuned_from} chose {', '.join(chosen)} for {one.label}, whose "
                    f"options are now {', '.join(one.space)}. Choose its setting again."
                )
    return found


def _choose(
    rival: Candidate,
    workloads: dict[str, Workload],
    record: Record,
    kept: Store,
    forecast: Forecast,
) -> SharedSetting:
    """Runs the full search for the one setting that has the best mean rank over the tasks."""
    tasks, effort = [t for t in record.tasks if not t.variant], effort_of(record.settings)
    measurements = [
        Measurement(workloads[t.name], t, rival, Cell(optimizer=rival.label, task=t.name), kept)
        for t in tasks
    ]
    method = [getattr(record.settings, name) for name in METHOD]
    digest = store.digest([rival.definition(), method, [m.cell.program for m in measurements]])
    report = forecast.start(Job("", rival.label), f"one setting for {rival.label}")
    if found := kept.find_setting(rival.label, digest):
        return found
    runs = planned_runs(rival, record.settings) - record.settings.seeds
    count = counter(runs * sum(task.steps for task in tasks), report)

    def evaluate(points: Sequence[Point], seeds: range) -> np.ndarray:
        pairs = zip(measurements, tasks, strict=True)
        return np.concatenate([m.score(points, seeds, t.steps, count) for m, t in pairs], axis=2)

    trials = search.Trials(evaluate, effort.tuning_seeds)
    search.bayesian(trials, rival.space, effort.trials)
    point, names = trials.choose(effort.finalists), [task.name for task in tasks]
    return SharedSetting(point=point, tasks=names, trials=len(trials.points), digest=digest)


def _plan(
    workloads: dict[str, Workload], everyone: list[Candidate], record: Record, weigh: bool
) -> dict[Job, float]:
    """Estimates the work of each job, for the ETA. Weighing a task's step takes a trace."""
    settings, work = record.settings, dict[Job, float]()
    for name, workload in workloads.items():
        a_run = workload.steps * (workload.operations_a_step() if weigh else 1.0)
        for one in everyone:
            runs = {"main": planned_runs(one, settings) if one.setting is None else settings.seeds}
            if settings.misdeclare:
                runs["misdeclared"] = 2 * settings.seeds
            if one.label in record.references and settings.max_budget > 1:
                runs["ladder"] = planned_runs(one, settings, True) * settings.max_budget
            work |= {Job(name, (one.label, one.member, k)): n * a_run for k, n in runs.items()}
            if one.setting is not None and one.label not in record.untuned:
                job = Job("", one.label)
                work[job] = work.get(job, 0) + planned_runs(one, settings) * a_run
    return work
