"""Writes a benchmark's files, and prints its tables."""

import contextlib
import re
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich.box
import rich.console
import rich.table

from metaopt._util import files, ownership
from metaopt._util.errors import MetaoptError
from metaopt._util.events import EventLog
from metaopt._util.ownership import OutputFolder
from metaopt.benchmark import records, store
from metaopt.benchmark.records import FILE_NAME, Record
from metaopt.benchmark.report import markup, snippets, tables
from metaopt.benchmark.results import Results, merge

_COMMAND = "benchmark"  # `report` writes the same files, so the two share a record
_MOST_TASK_COLUMNS = 6
_MOST_SNIPPETS = 12
_EVENTS = "events.out.tfevents"
# Every release has written these files, with this near their start.
_BEGINNINGS = {
    "results.csv": rb"\Aoptimizer,task,steps,",
    "report.html": rb"<title>metaopt benchmark</title>",
    "tables.md": rb"\A\*\*(Speed-up over|Final) ",
    "tables.tex": rb"\A\\begin\{table\}\s+\\centering\s+\\caption\{(Speed-up over|Final) ",
}


def report(*folders: files.PathLike, out: files.PathLike | None = None) -> Results:
    """Merges benchmarks that are comparable, and writes their report.

    Args:
        *folders: Benchmark folders, or their `results.json` files.
        out: The output folder. The default is the folder itself, or `runs/report` for several.

    Examples:
        >>> from metaopt import benchmark
        >>> fixed = "sgd:learning_rate=0.1"
        >>> settings = {"tasks": "quadratic", "steps": 2, "seeds": 1, "progress": False}
        >>> _ = benchmark.run(optimizers=fixed, references=fixed, out="a", **settings)
        >>> benchmark.report("a", out="merged").optimizers
        ['sgd:learning_rate=0.1']
    """
    path, merged = report_folder(folders, out), merge(folders)
    with claim(path, [task.name for task in merged.record.tasks]) as folder:
        write(merged, folder)
    return merged


def report_folder(folders: Sequence[files.PathLike], out: files.PathLike | None) -> Path:
    """Returns the folder to which `report` writes."""
    is_alone = len(folders) == 1 and files.expand(folders[0]).is_dir()
    return files.destination(out or (folders[0] if is_alone else "runs/report"))


def check(path: Path, tasks: Sequence[str]) -> None:
    """Refuses a folder in which the results for these tasks would replace someone else's file."""
    ownership.check(path, _COMMAND, _names(tasks), _recognise)


def claim(path: Path, tasks: Sequence[str]) -> contextlib.AbstractContextManager[OutputFolder]:
    """Does what `check` does, and keeps other runs out of the folder."""
    return ownership.claim(path, _COMMAND, _names(tasks), _recognise)


def _names(tasks: Sequence[str]) -> list[str]:
    """Lists what may be written. Other files have unique names, and need only their folders."""
    folders = [store.CACHE, store.EARLIER, *(f"events/{_file_name(task)}" for task in tasks)]
    names = [FILE_NAME, store.UNFINISHED, *_BEGINNINGS, *_figures(tasks)]
    return names + [f"{folder}/{_COMMAND}.placeholder" for folder in folders]


def _figures(tasks: Iterable[str]) -> list[str]:
    names = ["ranking", "profile", "scale", *(f"task-{task}" for task in tasks)]
    return [f"figures/{_file_name(name)}.pdf" for name in names]


def _recognise(path: Path) -> Iterator[str]:
    """Finds what a `results.json` implies, in a folder from a release or from version control."""
    with contextlib.suppress(MetaoptError):
        Record.read(path / store.UNFINISHED)
        yield store.UNFINISHED
    if not (path / FILE_NAME).is_file():
        return
    try:
        record = Record.read(path)
    except MetaoptError as error:
        raise MetaoptError(f"{error} Move that file, or choose another --out.") from error
    yield FILE_NAME
    figures = dict.fromkeys(_figures(task.name for task in record.tasks), rb"/Creator \(Matplotlib")
    for name, sign in (_BEGINNINGS | figures).items():
        if (path / name).is_file() and re.search(sign, (path / name).read_bytes()):
            yield name
    for cell in record.cells:
        for file in path.glob(f"{_events_folder(cell)}/{_EVENTS}.*.000000"):
            yield file.relative_to(path).as_posix()


def write(results: Results, folder: OutputFolder) -> None:
    """Writes `results.json` first, and then everything that follows from it."""
    from metaopt.benchmark.report import html, plots  # matplotlib is slow to import

    _write_results(results.record, folder)
    folder.write("results.csv", markup.spreadsheet(list(_rows(results))))
    content = [*tables.rankings(results), *tables.summaries(results)]
    for task in results.record.tasks:
        content += [tables.task_details(results, task), tables.task_scores(results, task)]
    for name, written in [("tables.md", markup.markdown), ("tables.tex", markup.latex)]:
        folder.write(name, "\n\n".join(map(written, content)) + "\n")
    figures = plots.draw(results)
    folder.write("report.html", html.render(results, figures))
    folder.remove("figures/*.pdf")  # these results may have fewer
    for name, figure in figures.items():
        figure.set_layout_engine("none")  # the page has laid it out
        folder.write(f"figures/{_file_name(name)}.pdf", plots.pdf(figure))
    _write_events(results, folder)


def _write_results(record: Record, folder: OutputFolder) -> None:
    """Copies earlier results aside if the new ones drop or change any of their measurements."""
    if (path := folder.path / FILE_NAME).exists():
        earlier = Record.read(path)
        if earlier.model_dump(exclude={"format_version"}) == record.model_dump(
            exclude={"format_version"}
        ):
            return
        if store.drops_measurements(earlier, record):
            store.copy_aside(folder, FILE_NAME)
    folder.write(FILE_NAME, record.model_dump_json() + "\n")


def _rows(results: Results) -> Iterator[dict[str, Any]]:
    """Yields a row for each optimizer and task. A score is a mean, unless a seed diverged."""
    for task in results.record.tasks:
        for optimizer in results.optimizers:
            cell = results.cell(optimizer, task.name)
            row: dict[str, Any] = {"optimizer": optimizer, "task": task.name, "steps": task.steps}
            row["judged by"] = tables.score_label([task])
            for reference in results.record.references:
                standing = results.standing(optimizer, reference, task.variant)
                row[f"ratio to {reference}"] = records.stored(standing.gap_by_task[task.name].ratio)
                if speedup := standing.by_task.get(task.name):
                    row[f"speedup over {reference}"] = round(speedup.value, 4)
                    row[f"bound over {reference}"] = speedup.bound
                    row[f"time speedup over {reference}"] = standing.wall_clock.get(task.name)
            if outcome := cell.outcome:
                row["diverged"] = int(np.isinf(outcome.scores(task)).sum())
                row["trials"], row["state_bytes"] = len(outcome.trials), cell.state_bytes
                row["step_seconds"] = cell.timing and cell.timing.step_seconds
                row |= {key: value for key, value in outcome.tuned.items() if key not in row}
                for name in outcome.curves:
                    row[name] = records.stored(np.array(outcome.finals(name), float).mean())
            yield row | {"error": cell.error}


def _file_name(name: str) -> str:
    safe = re.sub(r"[^\w=,+-]", "_", name)[:80]
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"


def _events_folder(cell: records.Cell) -> str:
    return f"events/{_file_name(cell.task)}/{_file_name(cell.optimizer)}"


def _write_events(results: Results, folder: OutputFolder) -> None:
    folder.remove(f"events/*/*/{_EVENTS}.*")
    # TensorBoard takes the HParams columns from a single run, so every run lists them all.
    cells = (results.cell(c.optimizer, c.task) for c in results.record.cells if not c.member)
    outcomes = [(cell, cell.outcome) for cell in cells if cell.outcome]
    columns = {name: "" for _, outcome in outcomes for name in outcome.tuned}
    metrics = {f"final/{name}": 0.0 for _, outcome in outcomes for name in outcome.curves}
    variants = {task.name: task.variant for task in results.record.tasks}
    for cell, outcome in outcomes:
        means = {name: np.array(rows, float).mean(0) for name, rows in outcome.curves.items()}
        finals = {f"final/{name}": mean[-1] for name, mean in means.items()}
        standing = results.standing(cell.optimizer, variant=variants[cell.task])
        if speedup := standing.by_task.get(cell.task):
            finals["final/speedup"] = speedup.value
        tuned = {name: tables.setting(value, 4) for name, value in outcome.tuned.items()}
        with tempfile.TemporaryDirectory() as scratch:
            with contextlib.closing(EventLog(Path(scratch))) as log:
                names = {"optimizer": cell.optimizer, "task": cell.task}
                log.hparams(names | columns | tuned, metrics | {"final/speedup": 0.0})
                for index, step in enumerate(outcome.curve_steps):
                    log.scalars(
                        step, {f"{cell.task}/{k}": mean[index] for k, mean in means.items()}
                    )
                log.scalars(outcome.steps, finals)
            (written,) = Path(scratch).iterdir()
            name = f"{_events_folder(cell)}/{_EVENTS}.{int(time.time())}.{_COMMAND}.000000"
            folder.write(name, written.read_bytes())


def show(results: Results, snippets: bool = True) -> None:
    """Prints the tables, any failures and, with `snippets`, the tuned optimizers as Python."""
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200

    def plain(text: str) -> str:
        return markup.printable(text).encode(console.encoding, "replace").decode(console.encoding)

    shown = tables.rankings(results)
    if len(results.tasks()) <= _MOST_TASK_COLUMNS:
        shown.append(tables.final_scores(results))
    for content in [*shown, *tables.summaries(results)]:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(content.header):
            table.add_column(plain(name), justify="right" if index else "left", overflow="fold")
        for row in content.rows:
            table.add_row(*map(plain, row))
        console.print(f"\n{plain(content.title)}", style="bold")
        console.print(table)
        if content.note:
            console.print(plain(content.note))
    if snippets and (lines := _code(results)):
        console.print(f"\n{lines[0]}", style="bold")
        console.print("\n".join(map(plain, lines[1:])), soft_wrap=True)
    for cell in results.failures:
        text = f"{cell.optimizer} failed on {cell.task}: {' '.join(str(cell.error).split())}"
        console.print(f"\n{plain(text)}", style="red")


def _code(results: Results) -> list[str]:
    """Returns a title and then lines of code, or nothing if no optimizer was tuned."""
    by_task = [snippets.for_task(results, task) for task in results.tasks()]
    is_long = sum(map(len, by_task)) > _MOST_SNIPPETS
    code = "\n".join(text for texts in by_task for text in (texts[:1] if is_long else texts))
    title = "The best tuned optimizer of each task; the report has all" if is_long else "Tuned"
    return [title, "import metaopt", *code.split("\n")] if code else []
