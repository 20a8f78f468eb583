"""The results as tables of text, for the terminal and the HTML report alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from metaopt.baselines.spaces import Setting
from metaopt.benchmark import records, scoring
from metaopt.benchmark.records import Cell, TaskRecord
from metaopt.benchmark.results import Results, Standing


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _interval(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.2f}-{bounds[1]:.2f}"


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
    sign = -1 if results.settings.metric.startswith("-") else 1
    scores = sign * np.array(
        [[_mean_score(results, o, task.name) for task in tasks] for o in (optimizer, reference)]
    )
    is_defined = np.isfinite(scores).all() and (scores > 0).all()
    return f"{scoring.geometric_mean(scores[0] / scores[1]):.3g}" if is_defined else "-"


def _in_time(standing: Standing) -> str:
    return (standing.bound if standing.wall_clock else "") + _mean(
        list(standing.wall_clock.values())
    )


def ranking(results: Results, reference: str, variant: str = "") -> Table:
    """Where speed-ups are only bounds, the final scores say how large the difference is."""
    standings, tasks = results.ranking(reference, variant), results.tasks(variant)
    columns: dict[str, Callable[[Standing], str]] = {"optimizer": lambda s: s.optimizer}
    if has_speedups(results):
        columns |= {
            "in steps": lambda s: f"{s.bound}{s.speedup:.2f}",
            "95% CI": lambda s: _interval(s.interval),
            "IQM (95% CI)": lambda s: f"{s.iqm:.2f} ({_interval(s.iqm_interval)})",
            "worst": lambda s: str(min(s.by_task.values(), default="-")),
            "in time": _in_time,
        }
    if not has_speedups(results) or any(s.bound for s in standings):
        name = f"{results.settings.metric.lstrip('-')} ratio"
        columns[name] = lambda s: score_ratio(results, s.optimizer, reference, tasks)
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
    if not has_speedups(results):
        title = f"Final {score_label(results)} against {reference}, {budget}"
    return Table(title, list(columns), [[cell(s) for cell in columns.values()] for s in standings])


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
    rows = [
        [s.optimizer, *(final(results.cell(s.optimizer, t.name), name, True) for t in tasks)]
        for s in results.ranking()
    ]
    title = f"Final {score_label(results)}, {_over_seeds(results)}"
    return Table(title, ["optimizer", *(task.name for task in tasks)], rows)


def _cells(results: Results, task: TaskRecord) -> list[Cell]:
    """Best first."""
    order = sorted(results.optimizers, key=lambda name: _mean_score(results, name, task.name))
    return [results.cell(name, task.name) for name in order]


def task_scores(results: Results, task: TaskRecord) -> Table:
    cells = _cells(results, task)
    names = sorted(
        {name for cell in cells if cell.outcome for name in cell.outcome.curves},
        key=lambda n: (not n.endswith("/loss"), n.partition("/")[2], n[:4] == "test", n),
    )
    rows = [[cell.optimizer, *(final(cell, name, True) for name in names)] for cell in cells]
    header = ["optimizer", *(name.replace("/", " ", 1) for name in names)]
    return Table(f"Final scores, {_over_seeds(results)}", header, rows)


def task_details(results: Results, task: TaskRecord) -> Table:
    references = results.record.references
    compared = references if has_speedups(results) else []
    rows = []
    for cell in _cells(results, task):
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
    return Table("Speed and cost", [*header, "state bytes a parameter", "tuned"], rows)
