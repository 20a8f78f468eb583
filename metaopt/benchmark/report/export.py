"""Writes a benchmark's files, and prints its tables."""

import contextlib
import csv
import io
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich.box
import rich.console
import rich.table

from metaopt._util import files
from metaopt._util.events import EventLog
from metaopt.benchmark import records
from metaopt.benchmark import results as stored
from metaopt.benchmark.report import comparisons, markup, snippets, tables
from metaopt.benchmark.results import Results

_MOST_TASK_COLUMNS = 6
_MOST_SNIPPETS = 12


def report(*folders: files.PathLike, out: files.PathLike | None = None) -> Results:
    """Merges benchmarks that are comparable, and writes their report.

    Args:
        *folders: Benchmark folders, or their `results.json` files.
        out: Default: the folder itself when there is one, and else `runs/report`.

    Examples:
        >>> from metaopt import benchmark
        >>> fixed = "sgd:learning_rate=0.1"
        >>> settings = {"tasks": "quadratic", "steps": 2, "seeds": 1, "progress": False}
        >>> _ = benchmark.run(optimizers=fixed, references=fixed, out="a", **settings)
        >>> benchmark.report("a", out="merged").optimizers
        ['sgd:learning_rate=0.1']
    """
    merged = stored.merge(folders)
    folder = report_folder(folders, out)
    with files.exclusive(folder):
        write(merged, folder)
    return merged


def report_folder(folders: Sequence[files.PathLike], out: files.PathLike | None) -> Path:
    is_alone = len(folders) == 1 and files.expand(folders[0]).is_dir()
    return files.expand(out or (folders[0] if is_alone else "runs/report"))


def _keep_earlier_results(results: Results, folder: Path) -> None:
    """Copies results aside if the new ones would drop or change any of their measurements."""
    path = folder / stored.FILE_NAME
    if path.exists():
        earlier = Results.read(path).record.cells
        outcomes = {cell.key: cell.outcome for cell in results.record.cells}
        if any(cell.outcome not in (None, outcomes.get(cell.key)) for cell in earlier):
            content = path.read_bytes()
            files.write_atomically(
                folder / f"earlier/results-{zlib.crc32(content):08x}.json", content
            )


def write(results: Results, folder: Path) -> None:
    from metaopt.benchmark.report import html, plots  # matplotlib is slow to import

    _keep_earlier_results(results, folder)
    files.write_atomically(folder / stored.FILE_NAME, results.record.model_dump_json() + "\n")
    files.write_atomically(folder / "results.csv", _csv(results))
    figures = plots.Plots(results)
    files.write_atomically(folder / "report.html", html.render(results, figures))
    for pattern in ("ranking.pdf", "profile.pdf", "task-*.pdf"):  # these results may have fewer
        for old in (folder / "figures").glob(pattern):
            old.unlink()
    for name, pdf in figures.pdfs.items():
        files.write_atomically(folder / "figures" / f"{_folder_name(name)}.pdf", pdf)
    content = [*tables.rankings(results), *comparisons.summaries(results)]
    for task in results.record.tasks:
        content += [tables.task_details(results, task), tables.task_scores(results, task)]
    for name, written in [("tables.md", markup.markdown), ("tables.tex", markup.latex)]:
        files.write_atomically(folder / name, "\n\n".join(map(written, content)) + "\n")
    _write_events(results, folder / "events")


def show(results: Results) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    shown = tables.rankings(results)
    if len(results.tasks()) <= _MOST_TASK_COLUMNS:
        shown.append(tables.final_scores(results))
    for content in [*shown, *comparisons.summaries(results)]:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(content.header):
            table.add_column(name, justify="right" if index else "left", overflow="fold")
        for row in content.rows:
            table.add_row(*row)
        if not console.is_terminal:
            console.width = 200
        console.print(f"\n{content.title}", style="bold")
        console.print(table)
        if content.note:
            console.print(content.note)
    by_task = [snippets.for_task(results, task) for task in results.tasks()]
    is_long = sum(map(len, by_task)) > _MOST_SNIPPETS
    if code := [text for texts in by_task for text in (texts[:1] if is_long else texts)]:
        title = "The best tuned optimizer of each task; the report has all" if is_long else "Tuned"
        console.print(f"\n{title}", style="bold")
        console.print("\n".join(["import metaopt", *code]), soft_wrap=True)
    for cell in results.failures:
        console.print(f"\n{cell.optimizer} failed on {cell.task}: {cell.error}", style="red")


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _csv(results: Results) -> str:
    """A row for each optimizer and task. Scores are means over seeds, or empty if one diverged."""
    rows: list[dict[str, Any]] = []
    for task in results.record.tasks:
        for optimizer in results.optimizers:
            cell = results.cell(optimizer, task.name)
            row: dict[str, Any] = {"optimizer": optimizer, "task": task.name, "steps": task.steps}
            for reference in results.record.references:
                standing = results.standing(optimizer, reference, task.variant)
                row[f"ratio to {reference}"] = records.stored(standing.gap_by_task[task.name].ratio)
                if speedup := standing.counted.get(task.name):
                    row[f"speedup over {reference}"] = round(speedup.value, 4)
                    row[f"bound over {reference}"] = speedup.bound
                    row[f"time speedup over {reference}"] = standing.wall_clock.get(task.name)
            if outcome := cell.outcome:
                row["diverged"] = int(np.isinf(outcome.scores(results.settings)).sum())
                row |= {
                    "trials": len(outcome.trials),
                    "step_seconds": cell.timing and cell.timing.step_seconds,
                }
                row |= {"state_bytes": cell.state_bytes} | outcome.tuned
                for name in outcome.curves:
                    row[name] = records.stored(np.array(outcome.finals(name), float).mean())
            rows.append(row | {"error": cell.error})
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(
        {k: _as_text(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows
    )
    return text.getvalue()


def _folder_name(name: str) -> str:
    safe = re.sub(r"[^\w=,+-]", "_", name)[:80]
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"


def _write_events(results: Results, folder: Path) -> None:
    for old in folder.glob("*/*/events.out.tfevents.*"):
        old.unlink()
    # TensorBoard takes the HParams columns from a single run, so every run lists them all.
    cells = (results.cell(c.optimizer, c.task) for c in results.record.cells if not c.member)
    outcomes = [(cell, cell.outcome) for cell in cells if cell.outcome]
    columns = {name: "" for _, outcome in outcomes for name in outcome.tuned}
    metrics = {f"final/{name}": 0.0 for _, outcome in outcomes for name in outcome.curves}
    variants = {task.name: task.variant for task in results.record.tasks}
    for cell, outcome in outcomes:
        place = folder / _folder_name(cell.task) / _folder_name(cell.optimizer)
        means = {name: np.array(rows, float).mean(0) for name, rows in outcome.curves.items()}
        finals = {f"final/{name}": mean[-1] for name, mean in means.items()}
        standing = results.standing(cell.optimizer, variant=variants[cell.task])
        if speedup := standing.counted.get(cell.task):
            finals["final/speedup"] = speedup.value
        tuned = {name: tables.setting(value, 4) for name, value in outcome.tuned.items()}
        with contextlib.closing(EventLog(place)) as log:
            names = {"optimizer": cell.optimizer, "task": cell.task}
            log.hparams(names | columns | tuned, metrics | {"final/speedup": 0.0})
            for index, step in enumerate(outcome.curve_steps):
                log.scalars(
                    step, {f"{cell.task}/{name}": mean[index] for name, mean in means.items()}
                )
            log.scalars(outcome.steps, finals)
