"""The results as tables of text, for the terminal and the HTML report alike."""

from typing import NamedTuple

import numpy as np

from metaopt.benchmark import records, scoring
from metaopt.benchmark.records import Cell, TaskRecord
from metaopt.benchmark.results import Results, Standing


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _interval(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.2f}-{bounds[1]:.2f}"


def _mean(values: list[float]) -> str:
    return f"{scoring.geometric_mean(values):.2f}" if values else "-"


def _failures(standing: Standing) -> str:
    errors = f" + {standing.failed_cells} tasks" if standing.failed_cells else ""
    return f"{standing.diverged}{errors}"


def ranking(results: Results, reference: str, variant: str = "") -> Table:
    rows = [
        [
            s.optimizer,
            f"{s.bound}{s.speedup:.2f}",
            _interval(s.interval),
            f"{s.iqm:.2f} ({_interval(s.iqm_interval)})",
            str(min(s.by_task.values(), default="-")),
            _mean(list(s.wall_clock.values())),
            f"{s.trials:.3g}",
            _failures(s),
        ]
        for s in results.ranking(reference, variant)
    ]
    header = [
        "optimizer",
        "in steps",
        "95% CI",
        "IQM (95% CI)",
        "worst",
        "in time",
        "trials",
        "failed",
    ]
    setting = variant or f"{results.settings.steps} steps"
    return Table(f"Speed-up over {reference}, {setting}", header, rows)


def rankings(results: Results) -> list[Table]:
    references = results.record.references
    return [ranking(results, r, variant) for variant in results.variants for r in references]


def final(cell: Cell, name: str) -> str:
    if cell.outcome is None:
        return "failed"
    finals = np.array(cell.outcome.finals(name), float)
    return f"{finals.mean():.4g}" if np.isfinite(finals).all() else "diverged"


def final_scores(results: Results) -> Table:
    """One column for each task."""
    name, tasks = records.score_name(results.settings), results.tasks()
    rows = [
        [s.optimizer, *(final(results.cell(s.optimizer, t.name), name) for t in tasks)]
        for s in results.ranking()
    ]
    title = f"Final {name}, mean of {results.settings.seeds} fresh seeds"
    return Table(title, ["optimizer", *(task.name for task in tasks)], rows)


def task_details(results: Results, task: TaskRecord) -> Table:
    cells = [results.cell(s.optimizer, task.name) for s in results.ranking(variant=task.variant)]
    names = sorted({name for cell in cells if cell.outcome for name in cell.outcome.curves})
    references = results.record.references
    rows = []
    for cell in cells:
        standings = [results.standing(cell.optimizer, r, task.variant) for r in references]
        row = [cell.optimizer, *(str(s.by_task.get(task.name, "-")) for s in standings)]
        row.append(
            _mean([s.wall_clock[task.name] for s in standings[:1] if task.name in s.wall_clock])
        )
        row += [final(cell, name) for name in names]
        if outcome := cell.outcome:
            tuned = ", ".join(f"{key}={value:.3g}" for key, value in outcome.tuned.items())
            milliseconds = 1e3 * (cell.timing.step_seconds if cell.timing else np.nan)
            row += [
                f"{milliseconds:.3g}",
                f"{cell.state_bytes / max(task.parameters, 1):.3g}",
                tuned,
            ]
        else:
            row += ["-", "-", cell.error or ""]
        rows.append(row)
    header = ["optimizer", *(f"over {reference}" for reference in references), "in time"]
    header += [name.replace("/", " ", 1) for name in names]
    header += ["ms a step", "state bytes a parameter", "tuned"]
    return Table(
        f"{task.name}: {task.parameters:,} parameters, data {task.data_digest}", header, rows
    )
