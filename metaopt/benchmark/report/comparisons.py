"""The tables beyond the ranking: gaps in score, compute, a wrong `num_steps`, the old domain."""

import numpy as np

from metaopt.benchmark import records, scoring, standing
from metaopt.benchmark.records import Cell
from metaopt.benchmark.report import tables
from metaopt.benchmark.report.tables import Table, ratio_text
from metaopt.benchmark.results import Results
from metaopt.benchmark.standing import Gap
from metaopt.tasks.base import SPLITS


def summaries(results: Results) -> list[Table]:
    """Those that these results have anything for."""
    found = [gaps(results), compute(results), misdeclared(results), *further_splits(results)]
    return [table for table in found if table.rows]


def _order(results: Results) -> list[str]:
    return [one.optimizer for one in results.ranking()]


def _with_interval(gap: Gap) -> str:
    low, high = map(ratio_text, gap.interval)
    return f"{ratio_text(gap.ratio)} ({low}-{high})" if np.isfinite(gap.ratio) else "-"


def _worst(ratios: dict[str, float], results: Results) -> str:
    """The task. One without a ratio is the worst."""
    sign = -1 if results.settings.metric.startswith("-") else 1
    return max(ratios, key=lambda task: np.nan_to_num(sign * ratios[task], nan=np.inf))


def gaps(results: Results) -> Table:
    """A row for each task, and a column for each optimizer."""
    reference, settings = results.record.references[0], results.settings
    others = [one for one in results.ranking() if one.optimizer != reference]
    columns = []
    for one in others:
        column = dict(one.gap_by_task)
        if len(column) > 1:
            worst = _worst({task: gap.ratio for task, gap in column.items()}, results)
            column |= {"geometric mean": one.gap, "worst task": column[worst]}
        if tables.has_test_scores(results):
            on_test = settings.model_copy(update={"split": "test"})
            column["mean on test data"] = standing.gaps(results.pairs(one.optimizer), on_test)[0]
        columns.append(column)
    rows = [
        [name, *(_with_interval(column[name]) for column in columns)]
        for name in (columns[0] if columns else ())
    ]
    title = f"Final {tables.score_label(results)} over that of {reference} (95% CI)"
    return Table(title, ["task", *(one.optimizer for one in others)], rows)


def compute(results: Results) -> Table:
    """What it takes a user to get one trained model for each task."""

    def runs(cell: Cell) -> int:
        return 1 + len(cell.outcome.trials) * results.settings.tuning_seeds if cell.outcome else 1

    reference, rows = results.record.references[0], []
    for name in _order(results):
        counts, seconds, step_ratios, total_ratios = [], [], [], []
        for task, ours, theirs in results.pairs(name):
            if ours.timing and theirs.timing:
                counts.append(runs(ours))
                seconds.append(task.steps * ours.timing.step_seconds)
                step_ratios.append(ours.timing.over_reference / theirs.timing.over_reference)
                total_ratios.append(step_ratios[-1] * runs(ours) / runs(theirs))
        if len(counts) == len(results.tasks()):
            ratios = map(scoring.geometric_mean, (step_ratios, total_ratios))
            values = np.mean(counts), sum(seconds), np.dot(counts, seconds), *ratios
            rows.append([name, *(f"{float(f'{value:.3g}'):g}" for value in values)])
    header = ["optimizer", "runs a task", "seconds untuned", "seconds in all"]
    header += [f"a step, over {reference}", f"in all, over {reference}"]
    note = (
        "Each trial and one final run of every task, on one device, without compiling or scoring."
    )
    return Table("Compute, tuning included", header, rows, note)


def misdeclared(results: Results) -> Table:
    """Each optimizer against its own runs with the true `num_steps`."""
    name, rows = records.score_name(results.settings), []

    def ratio(cell: Cell, side: int) -> float:
        if not (cell.outcome and len(cell.misdeclared) == 2):
            return np.nan
        wrong = cell.misdeclared[sorted(cell.misdeclared)[side]]
        ratio = scoring.Ratio(*(np.array(o.finals(name), float) for o in (wrong, cell.outcome)))
        return ratio.value() if ratio.is_defined else np.nan

    for optimizer in _order(results):
        cells = [results.cell(optimizer, task.name) for task in results.tasks()]
        if any(cell.misdeclared for cell in cells):
            rows.append([optimizer])
            for side in (0, 1):
                ratios = {cell.task: ratio(cell, side) for cell in cells}
                mean = scoring.geometric_mean(list(ratios.values()))
                rows[-1] += map(ratio_text, (mean, ratios[_worst(ratios, results)]))
    header = ["optimizer", "half", "half, worst task", "twice", "twice, worst task"]
    title = (
        f"Final {tables.score_label(results)} with a wrong num_steps, over that with the true one"
    )
    return Table(
        title, header, rows, "Every run takes the true number of steps, and is not retuned."
    )


def further_splits(results: Results) -> list[Table]:
    """The loss on data that is neither trained nor selected on, such as the old domain."""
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
            [name, *(tables.final(results.cell(name, task), f"{split}/loss") for task in before)]
            for name in _order(results)
        ]
        start = ["before training", *(f"{loss:.4g}" for loss in before.values())]
        title = f"Loss on the {split} data, before and after training"
        found.append(Table(title, ["optimizer", *before], [start, *after]))
    return found
