"""The results as tables of text, for the terminal and the HTML report alike."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from metaopt.baselines.spaces import Setting
from metaopt.benchmark import records, scoring
from metaopt.benchmark.records import Cell, TaskRecord
from metaopt.benchmark.results import Results
from metaopt.benchmark.standing import Standing
from metaopt.tasks.base import SPLITS

_SPLIT_ORDER = {split: place for place, split in enumerate(SPLITS)}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def _interval(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.2f}-{bounds[1]:.2f}"


def ratio_text(ratio: float) -> str:
    """Near 1, a tenth of a percent matters."""
    if not np.isfinite(ratio):
        return "-"
    return f"{ratio:.3f}" if 0.1 <= ratio < 10 else f"{ratio:.3g}"


def setting(value: Setting, digits: int = 3) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _budget(tasks: Sequence[TaskRecord]) -> str:
    fewest, most = min(task.steps for task in tasks), max(task.steps for task in tasks)
    return f"{most} steps" if fewest == most else f"{fewest} to {most} steps"


def _mean(values: list[float]) -> str:
    return f"{scoring.geometric_mean(values):.2f}" if values else "-"


def _failures(standing: Standing) -> str:
    errors = f" + {standing.failed_cells} tasks" if standing.failed_cells else ""
    return f"{standing.diverged}{errors}"


def score_label(results: Results) -> str:
    return records.score_name(results.settings).replace("/", " ", 1)


def has_speedups(results: Results) -> bool:
    """With one budget for the reference, every speed-up would be `>1` or `<1`."""
    return results.settings.max_budget > 1


def has_test_scores(results: Results) -> bool:
    """Whether to show them beside the validation scores that decide."""
    name = f"test/{results.settings.metric.lstrip('-')}"
    outcomes = [cell.outcome for cell in results.record.cells if cell.outcome]
    return results.settings.split == "valid" and all(name in one.curves for one in outcomes)


def _mean_score(results: Results, optimizer: str, task: str) -> float:
    """Lower is better, and a failure is infinite."""
    outcome = results.cell(optimizer, task).outcome
    return float(outcome.scores(results.settings).mean()) if outcome else np.inf


def _wins(results: Results, optimizer: str, reference: str, tasks: Sequence[TaskRecord]) -> int:
    scores = (
        [_mean_score(results, o, task.name) for o in (optimizer, reference)] for task in tasks
    )
    return sum(ours < theirs for ours, theirs in scores)


def score_ratio(
    results: Results, optimizer: str, reference: str, tasks: Sequence[TaskRecord]
) -> str:
    """The final score over the reference's, as a geometric mean. Both must be positive."""
    standings = (results.standing(optimizer, reference, task.variant) for task in tasks)
    ratios = [s.gap_by_task[task.name].ratio for s, task in zip(standings, tasks, strict=True)]
    return ratio_text(scoring.geometric_mean(ratios))


def _in_time(standing: Standing) -> str:
    values = [value for task, value in standing.wall_clock.items() if task in standing.counted]
    return (standing.bound if values else "") + _mean(values)


def _notes(results: Results, reference: str, variant: str) -> str:
    tasks, notes = results.tasks(variant), []
    if saturated := results.standing(reference, reference, variant).saturated:
        notes.append(
            f"More steps do not help {reference} on {', '.join(saturated)}, so a speed-up means "
            f"nothing there. Speed-ups cover {len(tasks) - len(saturated)} of {len(tasks)} tasks, "
            "and the ratio, which decides the order, covers all."
        )
    for name in results.optimizers:
        if (count := len(results.members(name, tasks[0].name))) > 1:
            notes.append(f"{name} pools {count} sets of weights, which its intervals resample too.")
    reused = collections.Counter(cell.reused_from for cell in results.record.cells)
    notes += [f"{count} cells come from {path}." for path, count in reused.items() if path]
    return " ".join(notes)


def ranking(results: Results, reference: str, variant: str = "") -> Table:
    """Where speed-ups are only bounds or mean nothing, the ratio gives the difference."""
    standings, tasks = results.ranking(reference, variant), results.tasks(variant)
    columns: dict[str, Callable[[Standing], str]] = {"optimizer": lambda s: s.optimizer}
    if has_speedups(results) and standings[0].counted:
        columns |= {
            "in steps": lambda s: f"{s.bound}{s.speedup:.2f}",
            "95% CI": lambda s: _interval(s.interval),
            "IQM (95% CI)": lambda s: f"{s.iqm:.2f} ({_interval(s.iqm_interval)})",
            "worst": lambda s: str(min(s.counted.values())),
            "in time": _in_time,
        }
    columns[f"{results.settings.metric.lstrip('-')} ratio"] = lambda s: ratio_text(s.gap.ratio)
    if not has_speedups(results):
        standings = sorted(
            standings,
            key=lambda s: -sum(_wins(results, s.optimizer, o, tasks) for o in results.optimizers),
        )
        columns |= {
            "better on": lambda s: (
                f"{_wins(results, s.optimizer, reference, tasks)} of {len(tasks)}"
            ),
            "step time ratio": lambda s: _mean(
                [s.by_task[t].value / x for t, x in s.wall_clock.items()]
            ),
        }
    columns |= {"trials": lambda s: f"{s.trials:.3g}", "failed": _failures}
    budget = variant or _budget(tasks)
    title = f"Speed-up over {reference} in {score_label(results)}, {budget}"
    if "in steps" not in columns:
        title = f"Final {score_label(results)} against {reference}, {budget}"
    rows = [[cell(s) for cell in columns.values()] for s in standings]
    return Table(title, list(columns), rows, _notes(results, reference, variant))


def rankings(results: Results) -> list[Table]:
    references = results.record.references
    return [ranking(results, r, variant) for variant in results.variants for r in references]


def final(cell: Cell, name: str, spread: bool = False) -> str:
    """The mean over seeds; with `spread`, also their standard deviation."""
    if cell.outcome is None:
        return "failed"
    finals = np.array(cell.outcome.finals(name), float)
    if not np.isfinite(finals).all():
        return "diverged"
    deviation = f" +/- {finals.std(ddof=1):.2g}" if spread and len(finals) > 1 else ""
    return f"{finals.mean():.4g}{deviation}"


def _over_seeds(results: Results) -> str:
    seeds = results.settings.seeds
    return f"mean +/- deviation of {seeds} fresh seeds" if seeds > 1 else "on one fresh seed"


def final_scores(results: Results) -> Table:
    """One column for each task."""
    name, tasks = records.score_name(results.settings), results.tasks()
    on_test = f"test/{name.partition('/')[2]}" if has_test_scores(results) else None

    def text(cell: Cell) -> str:
        return final(cell, name, True) + (f" ({final(cell, on_test)})" if on_test else "")

    rows = [
        [s.optimizer, *(text(results.cell(s.optimizer, task.name)) for task in tasks)]
        for s in results.ranking()
    ]
    title = f"Final {score_label(results)}, {_over_seeds(results)}"
    title += " (on test data)" if on_test else ""
    return Table(title, ["optimizer", *(task.name for task in tasks)], rows)


def best_first(results: Results, task: TaskRecord) -> list[Cell]:
    order = sorted(results.optimizers, key=lambda name: _mean_score(results, name, task.name))
    return [results.cell(name, task.name) for name in order]


def task_scores(results: Results, task: TaskRecord) -> Table:
    cells = best_first(results, task)
    names = sorted(
        {name for cell in cells if cell.outcome for name in cell.outcome.curves},
        key=lambda n: (
            not n.endswith("/loss"),
            n.partition("/")[2],
            _SPLIT_ORDER.get(n.partition("/")[0], len(SPLITS)),
            n,
        ),
    )
    rows = [[cell.optimizer, *(final(cell, name, True) for name in names)] for cell in cells]
    header = ["optimizer", *(name.replace("/", " ", 1) for name in names)]
    return Table(f"Final scores on {task.name}, {_over_seeds(results)}", header, rows)


def task_details(results: Results, task: TaskRecord) -> Table:
    references = results.record.references
    compared = [
        name
        for name in references
        if has_speedups(results) and task.name in results.standing(name, name, task.variant).counted
    ]
    rows = []
    for cell in best_first(results, task):
        standings = [results.standing(cell.optimizer, r, task.variant) for r in compared]
        row = [cell.optimizer, *(str(s.by_task.get(task.name, "-")) for s in standings)]
        for s in standings[:1]:
            in_time = s.wall_clock.get(task.name)
            row.append(str(s.by_task[task.name]._replace(value=in_time)) if in_time else "-")
        row.append(score_ratio(results, cell.optimizer, references[0], [task]))
        if outcome := cell.outcome:
            tuned = ", ".join(f"{key}={setting(value)}" for key, value in outcome.tuned.items())
            row += [
                f"{1e3 * cell.timing.step_seconds:.3g}" if cell.timing else "-",
                f"{cell.state_bytes / max(task.parameters, 1):.3g}",
                tuned or "nothing",
            ]
        else:
            row += ["-", "-", cell.error or ""]
        rows.append(row)
    header = ["optimizer", *(f"speed-up over {reference}" for reference in compared)]
    header += [f"in time, over {reference}" for reference in compared[:1]]
    header += [f"{results.settings.metric.lstrip('-')} ratio to {references[0]}", "ms a step"]
    return Table(
        f"Speed and cost on {task.name}", [*header, "state bytes a parameter", "tuned"], rows
    )
