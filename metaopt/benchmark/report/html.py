"""Lays out `report.html`."""

import matplotlib
from matplotlib.figure import Figure

from metaopt._util import page
from metaopt._util.page import Section
from metaopt.benchmark.report import plots, snippets, tables
from metaopt.benchmark.report.markup import Table
from metaopt.benchmark.results import Results
from metaopt.benchmark.settings import effort_of

TITLE = "metaopt benchmark"


def render(results: Results, figures: dict[str, Figure]) -> str:
    """Returns the page, given what `plots.draw` gave."""
    record = results.record
    sections = list(map(_section, tables.rankings(results)))
    if "ranking" in figures:
        sections.insert(1, Section("", figure=figures["ranking"]))
    if "scale" in figures:
        text = (
            "Each panel varies one thing. A triangle marks a bound, and points to the true value."
        )
        sections.append(Section("Speed-up by scale", (text,), figures["scale"]))
    sections += map(_section, tables.summaries(results))
    if failures := [f"{c.optimizer} failed on {c.task}: {c.error}" for c in results.failures]:
        sections.append(Section("Failures", tuple(failures)))
    sections += [Section("How to read this", _guide(results)), Section("Tasks")]
    for task in record.tasks:
        about = task.description or f"{task.parameters:,} parameters"
        code = "\n\n".join(snippets.for_task(results, task))
        sections += [
            Section(task.name, (f"{about}.",), figures[f"task-{task.name}"], level=3),
            _section(tables.task_details(results, task), level=4),
            _section(tables.task_scores(results, task), level=4),
            Section("", code=code and f"import metaopt\n\n{code}"),
        ]
    if "profile" in figures:
        text = (
            "The share of tasks on which an optimizer needs at most a multiple of the fewest steps."
        )
        sections.append(Section("Performance profile", (text,), figures["profile"]))
    setup = record.settings.model_dump() | record.hardware | record.versions
    rows = [
        [k, " ".join(map(str, x)) if isinstance(x, tuple) else str(x)] for k, x in setup.items()
    ]
    sections.append(Section("Set-up", table=[["setting", "value"], *rows]))
    with matplotlib.rc_context(plots.SETTINGS):
        return page.render(TITLE, sections)


def _section(table: Table, level: int = 2) -> Section:
    return Section(table.title, table=[table.header, *table.rows], note=table.note, level=level)


def _guide(results: Results) -> tuple[str, ...]:
    settings, effort = results.settings, effort_of(results.settings)
    on_speedups = (
        "A speed-up in steps is the number of gradients that the reference needs to reach the same "
        "final score, over the number that the optimizer took. The reference is retuned at each of "
        "several budgets, and its score at a budget is its best at that budget or less. A speed-up "
        "in time also counts the cost of a step, for a single run on one device.",
        "The signs > and < mark a bound, where the true value lies beyond the reference's budgets. "
        "The sign ~ marks a mean of bounds of both kinds. A task on which a run diverged counts as "
        f"1/{settings.max_budget}. The IQM is the mean of the middle half of the tasks.",
    )
    reruns = f" The best {effort.finalists} ran on two more seeds." * (effort.finalists > 1)
    return (
        *(on_speedups if tables.has_speedups(results) else ()),
        "A ratio is the optimizer's final score over the reference's. Means over tasks are "
        "geometric. Intervals come from Student's t: over the seeds for one task, and over the "
        "tasks for several. Bands on curves run from the lowest seed to the highest.",
        f"Trials are the settings that the {settings.search} search tried on each task, with "
        f"tuning_seeds={effort.tuning_seeds}.{reruns} Reported runs use {settings.seeds} other "
        "seeds, the same for every optimizer. The column 'failed' counts the runs that diverged.",
    )
