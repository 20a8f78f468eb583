"""The results as tables of text, for the terminal and the report alike."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from metaopt.baselines.spaces import Setting
from metaopt.benchmark import scoring
from metaopt.benchmark.records import Cell, Point, TaskRecord
from metaopt.benchmark.report.markup import Table
from metaopt.benchmark.results import Results, Standing
from metaopt.benchmark.scoring import Gap, Interval
from metaopt.benchmark.settings import effort_of
from metaopt.tasks.base import SPLITS

_SPLIT_ORDER = {split: place for place, split in enumerate(SPLITS)}


def interval_text(interval: Interval, write: Callable[[float], str] = "{:.2f}".format) -> str:
    """Writes `1.20-1.50`, or `>1.20` or `<1.50` for an interval that is open on one side."""
    low, high = interval
    if np.isnan(interval).any():
        return "-"
    if low == 0:
        return "open" if high == np.inf else f"<{write(high)}"
    return f">{write(low)}" if high == np.inf else f"{write(low)}-{write(high)}"


def ratio_text(ratio: float) -> str:
    """Writes a ratio. Near 1, a tenth of a percent matters."""
    if not np.isfinite(ratio):
        return "-"
    return f"{ratio:.3f}" if 0.1 <= ratio < 10 else f"{ratio:.3g}"


def gap_text(gap: Gap) -> str:
    """Writes the ratio with its interval, or the signed difference where there is no ratio."""
    if np.isfinite(gap.ratio):
        return _with(ratio_text(gap.ratio), interval_text(gap.interval, ratio_text))
    if not np.isfinite(gap.difference):
        return "-"
    return f"{gap.difference:+.3g}" + (f" ± {gap.margin:.2g}" if np.isfinite(gap.margin) else "")


def _with(value: str, interval: str) -> str:
    return value if interval == "-" else f"{value} ({interval})"


def setting(value: Setting, digits: int = 3) -> str:
    """Writes an option's value."""
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _settings(point: Point, on_edge: Sequence[str] = ()) -> str:
    return ", ".join(
        f"{key}={setting(value)}" + " (end of its range)" * (key in on_edge)
        for key, value in point.items()
    )


def _mean(values: list[float]) -> str:
    return f"{scoring.geometric_mean(values):.2f}" if values else "-"


def score_label(tasks: Sequence[TaskRecord]) -> str:
    """Says what the tasks are judged by, and in which direction."""
    labels = {f"{task.split} {task.judged_by.heading}" for task in tasks}
    return labels.pop() if len(labels) == 1 else "score"


def _ratio_label(tasks: Sequence[TaskRecord]) -> str:
    names = {task.judged_by.name for task in tasks}
    return f"{names.pop() if len(names) == 1 else 'score'} ratio"


def _task_label(task: TaskRecord, among: Sequence[TaskRecord]) -> str:
    return task.name if score_label(among) != "score" else f"{task.name}, {score_label([task])}"


def has_speedups(results: Results) -> bool:
    """Says whether to show speed-ups. With one budget, each would be `>1` or `<1`."""
    return results.settings.max_budget > 1 and bool(results.ranking()[0].by_task)


def _on_test_data(results: Results, tasks: Sequence[TaskRecord]) -> list[TaskRecord]:
    """Returns the tasks as if judged on test data, or nothing unless all have such scores."""
    moved = {task.name: task.model_copy(update={"split": "test"}) for task in tasks}
    cells = [cell for cell in results.record.cells if cell.task in moved]
    has_scores = all(moved[c.task].curve in c.outcome.curves for c in cells if c.outcome)
    return list(moved.values()) if has_scores and all(t.split == "valid" for t in tasks) else []


def _order(results: Results) -> list[str]:
    return [one.optimizer for one in results.ranking()]


def best_first(results: Results, task: TaskRecord) -> list[Cell]:
    """Sorts a task's cells by their mean score."""
    order = sorted(results.optimizers, key=lambda name: results.scores(name, task).mean())
    return [results.cell(name, task.name) for name in order]


def rankings(results: Results) -> list[Table]:
    """Makes a ranking for each reference and variant."""
    references = results.record.references
    return [ranking(results, r, variant) for variant in results.variants for r in references]


def ranking(results: Results, reference: str, variant: str = "") -> Table:
    """Makes the headline table, which has a row for each optimizer."""
    tasks = results.tasks(variant)

    def wins(one: Standing) -> str:
        means = ([results.scores(o, t).mean() for o in (one.optimizer, reference)] for t in tasks)
        return f"{sum(ours < theirs for ours, theirs in means)} of {len(tasks)}"

    def in_time(one: Standing) -> str:
        is_timed = one.wall_clock and one.wall_clock.keys() == one.by_task.keys()
        return one.bound + _mean(list(one.wall_clock.values())) if is_timed else "-"

    def step_time(one: Standing) -> str:
        pairs = results.pairs(one.optimizer, reference, variant)
        return _mean([ratio for _, ours, theirs in pairs if (ratio := _step_ratio(ours, theirs))])

    columns: dict[str, Callable[[Standing], str]] = {"optimizer": lambda s: s.optimizer}
    if has_speedups(results):
        columns |= {
            "in steps": lambda s: f"{s.bound}{s.speedup:.2f}",
            "95% CI": lambda s: interval_text(s.interval),
        }
        if len(tasks) > 1:
            columns |= {
                "IQM (95% CI)": lambda s: _with(f"{s.iqm:.2f}", interval_text(s.iqm_interval)),
                "worst": lambda s: str(min(s.by_task.values(), default="-")),
            }
        columns["in time"] = in_time
    columns[_ratio_label(tasks)] = lambda s: ratio_text(s.gap.ratio)
    if on_test := _on_test_data(results, tasks):
        columns["on test data"] = lambda s: ratio_text(
            results.gap(s.optimizer, reference, on_test).ratio
        )
    if not has_speedups(results):
        columns |= {"better on": wins, "step time ratio": step_time}
    columns["trials"] = lambda s: f"{s.trials:.3g}"
    columns["failed"] = lambda s: (
        f"{s.diverged}" + f" + {s.failed_cells} tasks" * bool(s.failed_cells)
    )
    fewest, most = min(task.steps for task in tasks), max(task.steps for task in tasks)
    budget = variant or (f"{most} steps" if fewest == most else f"{fewest} to {most} steps")
    title = f"Speed-up over {reference} in {score_label(tasks)}, {budget}"
    if not has_speedups(results):
        title = f"Final {score_label(tasks)} against {reference}, {budget}"
    rows = [[cell(s) for cell in columns.values()] for s in results.ranking(reference, variant)]
    return Table(title, list(columns), rows, " ".join(_notes(results, reference, variant)))


def on_the_reference(results: Results, reference: str, variant: str = "") -> list[str]:
    """Names the tasks on which a speed-up over the reference must be read with care."""
    notes, shorter, missed = [], [], []
    if saturated := results.standing(reference, reference, variant).saturated:
        notes.append(
            f"More steps do not help {reference} on {', '.join(saturated)}, so a small "
            "difference in score makes a large one in speed-up there."
        )
    for task in results.tasks(variant):
        own = results.scores(reference, task).mean()
        others = results.cell(reference, task.name).other_budgets
        if any(one.steps < task.steps and one.scores(task).mean() < own for one in others):
            shorter.append(task.name)
        if results.scores(f"untuned {reference}", task).mean() < own:
            missed.append(task.name)
    if shorter:
        notes.append(
            f"A shorter run of {reference} scores better on {', '.join(shorter)}. An optimizer "
            f"must beat that run to reach 1 there, although {reference} itself counts as 1."
        )
    if missed:
        notes.append(
            f"Untuned {reference} beats tuned {reference} on {', '.join(missed)}. The search "
            "missed the best setting there, which flatters the others."
        )
    return notes


def _notes(results: Results, reference: str, variant: str) -> list[str]:
    tasks, notes = results.tasks(variant), on_the_reference(results, reference, variant)
    if score_label(tasks) == "score":
        notes.append("Each task is judged by its own score, as the tables below show.")
    if len({task.judged_by.sign for task in tasks}) > 1:
        notes.append("A maximised score enters a mean ratio inverted, so that lower is better.")
    for name in results.optimizers:
        if (count := len(results.members(name, tasks[0].name))) > 1:
            notes.append(f"The row {name} pools {count} sets of weights, and so do its intervals.")
        cells = [results.cell(name, task.name) for task in tasks]
        if all(cell.outcome and not cell.timing and not cell.error for cell in cells):
            notes.append(f"The step time of {name} is not comparable, since it runs outside JAX.")
    reused = collections.Counter(cell.reused_from for cell in results.record.cells)
    return notes + [f"{count} cells come from {path}." for path, count in reused.items() if path]


def _step_ratio(ours: Cell, theirs: Cell) -> float | None:
    if ours.timing is None or theirs.timing is None:
        return None
    return ours.timing.over_reference / theirs.timing.over_reference


def final(cell: Cell, name: str, spread: bool = False) -> str:
    """Writes the mean over seeds, and with `spread` also their standard deviation."""
    if cell.outcome is None:
        return "failed"
    finals = np.array(cell.outcome.finals(name), float)
    if not np.isfinite(finals).all():
        return "diverged"
    deviation = f" ± {finals.std(ddof=1):.2g}" if spread and len(finals) > 1 else ""
    return f"{finals.mean():.4g}{deviation}"


def _over_seeds(results: Results) -> str:
    seeds = results.settings.seeds
    return f"mean ± deviation of {seeds} fresh seeds" if seeds > 1 else "on one fresh seed"


def final_scores(results: Results) -> Table:
    """Makes a table of the scores that decide, with a column for each task."""
    tasks = results.tasks()
    on_test = {task.name: task.curve for task in _on_test_data(results, tasks)}

    def text(optimizer: str, task: TaskRecord) -> str:
        cell = results.cell(optimizer, task.name)
        return _with(
            final(cell, task.curve, True), final(cell, on_test[task.name]) if on_test else "-"
        )

    rows = [[name, *(text(name, task) for task in tasks)] for name in _order(results)]
    title = f"Final {score_label(tasks)}, {_over_seeds(results)}" + " (on test data)" * bool(
        on_test
    )
    return Table(title, ["optimizer", *(_task_label(task, tasks) for task in tasks)], rows)


def summaries(results: Results) -> list[Table]:
    """Makes those tables beyond the ranking for which these results have any rows."""
    found = [gaps(results), untuned(results), compute(results), misdeclared(results)]
    return [table for table in [*found, *further_splits(results)] if table.rows]


def _worst(ratios: dict[str, float], tasks: Sequence[TaskRecord]) -> str:
    """Names the task with the worst ratio. One that has no ratio is the worst."""
    badness = [np.nan_to_num(ratios[t.name] ** t.judged_by.sign, nan=np.inf) for t in tasks]
    return tasks[int(np.argmax(badness))].name


def gaps(results: Results) -> Table:
    """Makes a table of ratios, with a row for each task and a column for each optimizer."""
    reference, tasks = results.record.references[0], results.tasks()
    others = [one for one in results.ranking() if one.optimizer != reference]
    rows = [(_task_label(t, tasks), [one.gap_by_task[t.name] for one in others]) for t in tasks]
    has_differences = any(
        np.isnan(g.ratio) and np.isfinite(g.difference) for _, r in rows for g in r
    )
    if len(tasks) > 1 and not has_differences:
        ratios = [{task: gap.ratio for task, gap in one.gap_by_task.items()} for one in others]
        worst = [one.gap_by_task[_worst(r, tasks)] for one, r in zip(others, ratios, strict=True)]
        rows += [("geometric mean", [one.gap for one in others]), ("worst task", worst)]
    if on_test := _on_test_data(results, tasks):
        rows.append(
            ("on test data", [results.gap(o.optimizer, reference, on_test) for o in others])
        )
    return Table(
        f"Final {score_label(tasks)} over that of {reference} (95% CI)",
        ["task", *(one.optimizer for one in others)],
        [[name, *map(gap_text, row)] for name, row in rows if row],
        "A signed entry is a difference, since a ratio needs positive scores." * has_differences,
    )


def untuned(results: Results) -> Table:
    """Makes a table of the untuned rivals' settings."""
    names = {task.name for task in results.tasks()}
    rows = []
    for label, chosen in results.record.untuned.items():
        where = f"{len(chosen.tasks)} tasks, {len(names & {*chosen.tasks})} of them here"
        rows.append([label, where, str(chosen.trials), _settings(chosen.point)])
    note = "Weight decay is a total, rate x decay x steps, wherever the full search uses one."
    return Table(
        "One setting for all tasks", ["optimizer", "chosen on", "trials", "setting"], rows, note
    )


def compute(results: Results) -> Table:
    """Makes a table of what it takes a user to get one trained model for each task."""

    def runs(cell: Cell) -> int:
        trials, seeds = cell.outcome.trials if cell.outcome else [], effort_of(results.settings)[1]
        return 1 + sum(seeds + len(trial.reruns) for trial in trials)

    reference, rows = results.record.references[0], []
    for name in _order(results):
        counts, seconds, step_ratios, total_ratios = [], [], [], []
        for task, ours, theirs in results.pairs(name):
            if ours.timing and (ratio := _step_ratio(ours, theirs)):
                counts.append(runs(ours))
                seconds.append(task.steps * ours.timing.step_seconds)
                step_ratios.append(ratio)
                total_ratios.append(ratio * runs(ours) / runs(theirs))
        if len(counts) == len(results.tasks()):
            ratios = map(scoring.geometric_mean, (step_ratios, total_ratios))
            values = np.mean(counts), sum(seconds), np.dot(counts, seconds), *ratios
            rows.append([name, *(f"{float(f'{value:.3g}'):g}" for value in values)])
    header = ["optimizer", "runs a task", "seconds untuned", "seconds in all"]
    header += [f"a step, over {reference}", f"in all, over {reference}"]
    note = "This counts all tuning and one final run, on one device, without compiling or scoring."
    return Table("Compute, tuning included", header, rows, note)


def misdeclared(results: Results) -> Table:
    """Compares each optimizer's runs with a wrong `num_steps` to its runs with the true one."""
    tasks, rows = results.tasks(), []

    def gap(cell: Cell, task: TaskRecord, side: int) -> Gap:
        if not (cell.outcome and len(cell.misdeclared) == 2):
            return Gap()
        outcomes = cell.misdeclared[sorted(cell.misdeclared)[side]], cell.outcome
        ratio, _, difference, _ = scoring.gap(
            *(task.judged_by.sign * o.scores(task) for o in outcomes)
        )
        return Gap(ratio, difference=difference)

    for optimizer in _order(results):
        if any(results.cell(optimizer, task.name).misdeclared for task in tasks):
            rows.append([optimizer])
            for side in (0, 1):
                found = {t.name: gap(results.cell(optimizer, t.name), t, side) for t in tasks}
                ratios, signs = (
                    {k: g.ratio for k, g in found.items()},
                    [t.judged_by.sign for t in tasks],
                )
                mean = scoring.geometric_mean(
                    np.power([*ratios.values()], np.multiply(signs, max(signs)))
                )
                rows[-1] += [ratio_text(mean), gap_text(found[_worst(ratios, tasks)])]
    header = ["optimizer", "half", "half, worst task", "twice", "twice, worst task"]
    title = f"Final {score_label(tasks)} with a wrong num_steps, over that with the true one"
    note = "Every run takes the true number of steps, and is not retuned."
    return Table(title, header, rows, note)


def further_splits(results: Results) -> list[Table]:
    """Shows the loss on data that is neither trained nor selected on, such as the old domain."""
    starts: dict[str, dict[str, float]] = {}
    main = {task.name for task in results.tasks()}
    for cell in results.record.cells:
        for name, rows in cell.outcome.curves.items() if cell.outcome else ():
            split, _, metric = name.partition("/")
            if cell.task in main and split not in SPLITS and metric == "loss":
                first = np.array(rows, float)[:, 0].mean()
                starts.setdefault(split, {}).setdefault(cell.task, first)
    found = []
    for split, before in starts.items():
        after = [
            [name, *(final(results.cell(name, task), f"{split}/loss") for task in before)]
            for name in _order(results)
        ]
        start = ["before training", *(f"{loss:.4g}" for loss in before.values())]
        title = f"Loss on the {split} data, before and after training"
        found.append(Table(title, ["optimizer", *before], [start, *after]))
    return found


def task_scores(results: Results, task: TaskRecord) -> Table:
    """Makes a table of every metric on every split of one task."""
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
    """Makes a table of the speed-ups, the costs and the chosen settings on one task."""
    first = results.record.references[0]
    compared = results.record.references if has_speedups(results) else []
    rows = []
    for cell in best_first(results, task):
        row, standing = [cell.optimizer], results.standing(cell.optimizer, first, task.variant)
        for match in (results.match(cell.optimizer, task, name) for name in compared):
            row.append(
                _with(str(match.speedup()), interval_text(match.interval())) if match else "-"
            )
        if compared:
            in_time = standing.wall_clock.get(task.name)
            row.append(str(standing.by_task[task.name]._replace(value=in_time)) if in_time else "-")
        row.append(ratio_text(standing.gap_by_task[task.name].ratio))
        if outcome := cell.outcome:
            row += [
                f"{1e3 * cell.timing.step_seconds:.3g}" if cell.timing else "-",
                f"{cell.state_bytes / max(task.parameters, 1):.3g}",
                _settings(outcome.tuned, outcome.on_edge) or "nothing",
            ]
        else:
            row += ["-", "-", cell.error or ""]
        rows.append(row)
    header = ["optimizer", *(f"speed-up over {name} (95% CI)" for name in compared)]
    header += [f"in time, over {first}"] * bool(compared)
    header += [
        f"{_ratio_label([task])} to {first}",
        "ms a step",
        "state bytes a parameter",
        "tuned",
    ]
    return Table(f"Speed and cost on {task.name}, by {score_label([task])}", header, rows)
