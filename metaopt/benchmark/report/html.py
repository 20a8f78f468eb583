"""`report.html`: one file that opens offline."""

import base64
from pathlib import Path

import jinja2

from metaopt.benchmark.report import comparisons, snippets, tables
from metaopt.benchmark.report.plots import Plots
from metaopt.benchmark.results import Results


def _embedded(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def render(results: Results, plots: Plots) -> str:
    record = results.record
    source = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    setup = record.settings.model_dump() | record.hardware | record.versions
    has_speedups = tables.has_speedups(results) and bool(results.ranking()[0].counted)
    tasks = [
        (
            t,
            _embedded(plots.task(t)),
            tables.task_details(results, t),
            tables.task_scores(results, t),
            "\n\n".join(snippets.for_task(results, t)),
        )
        for t in record.tasks
    ]
    return jinja2.Template(source, autoescape=True).render(
        settings=record.settings,
        score=tables.score_label(results),
        rankings=tables.rankings(results),
        summaries=comparisons.summaries(results),
        has_speedups=has_speedups,
        ranking_plot=has_speedups and _embedded(plots.ranking(record.references[0])),
        failures=results.failures,
        tasks=tasks,
        profile_plot=has_speedups and _embedded(plots.profile()),
        setup=tables.Table("", ["setting", "value"], [[k, _text(v)] for k, v in setup.items()]),
    )


def _text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
