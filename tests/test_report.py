"""The report's tables, plots and snippets, from stored results."""

import ast
import csv
import html
import json
import runpy

import markdown
import numpy as np
import pytest
from helpers import DATA, ROOT
from matplotlib.figure import Figure

import metaopt
from metaopt import MetaoptError
from metaopt._util import page
from metaopt.benchmark import Results, records
from metaopt.benchmark.report import export, markup, plots, snippets, tables

FORMAT_1, FORMAT_2 = DATA / "format_1/every_optimizer.json", DATA / "release_2/results.json"
REAL_TEST = ROOT / "baselines/real_test"
NAMES = ["_a_ ~~b~~ *c*", "<b>&amp;$x$|[d](e)`f`\\", "a_b", 'x\nprint("not text")\r\x1b[2J\u2028#']


def with_settings(results, **changes):
    settings = results.settings.model_copy(update=changes)
    return Results(results.record.model_copy(update={"settings": settings}))


def row_of(table, name):
    return next(dict(zip(table.header, row, strict=True)) for row in table.rows if row[0] == name)


def finals(results, optimizer, name="valid/loss"):
    return np.array([results.cell(optimizer, t.name).outcome.finals(name) for t in results.tasks()])


def test_with_one_budget_the_table_compares_final_scores():
    results = with_settings(Results.read(REAL_TEST), max_budget=1)
    ours, theirs = finals(results, "soap"), finals(results, "muon")
    table = tables.ranking(results, "muon")
    row, ratios = row_of(table, "soap"), ours.mean(1) / theirs.mean(1)
    assert "valid loss" in table.title and table.rows[0][0] == "soap" and "in steps" not in row
    assert float(row["loss ratio"]) == pytest.approx(ratios.prod() ** (1 / 8), rel=1e-3)
    assert row["better on"] == f"{(ratios < 1).sum()} of 8"
    on_test = finals(results, "soap", "test/loss").mean(1) / finals(
        results, "muon", "test/loss"
    ).mean(1)
    assert float(row["on test data"]) == pytest.approx(on_test.prod() ** (1 / 8), rel=1e-3)
    mean, _, deviation, _ = tables.final_scores(results).rows[0][1].split()
    assert (float(mean), float(deviation)) == pytest.approx(
        (ours[0].mean(), ours[0].std(ddof=1)), rel=0.05
    )


def test_every_task_counts_in_the_speedup():
    """On two tasks Muon overfits, and a quarter of its steps beats the shipped optimizer."""
    results = Results.read(REAL_TEST)
    standing = results.standing("pretrained@2")
    assert len(standing.by_task) == 8 and results.standing("muon").speedup == 1
    assert {str(standing.by_task[task]) for task in ("fashion_vit", "ames_mlp")} == {"<0.25"}
    assert standing.speedup == pytest.approx(
        np.prod([s.value for s in standing.by_task.values()]) ** (1 / 8)
    )
    row = row_of(tables.ranking(results, "muon"), "pretrained@2")
    assert row["in steps"].startswith("<") and row["95% CI"] == f"<{standing.interval[1]:.2f}"
    assert [
        line.get_marker()
        for line in plots._ranking(results, {n: {"color": "k"} for n in results.optimizers})
        .axes[0]
        .lines
    ].count("<") >= 1


def test_compute_counts_every_run():
    results = with_settings(Results.read(REAL_TEST), tuning_seeds=2)
    for task in results.tasks():
        results.cell("muon", task.name).outcome.trials[0].reruns = [1.0, None]
    rows = {name: list(map(float, row)) for name, *row in tables.compute(results).rows}
    assert (rows["pretrained@1"][0], rows["muon"][0]) == (1, 1 + 2 * 16 + 2)
    assert rows["pretrained@1"][4] == pytest.approx(rows["pretrained@1"][3] / 35, 0.01)


@pytest.mark.parametrize(
    "span", [(2.31, 2.34), (0.9, 2.4), (2.5e-6, 0.5), (0.004, 0.3), (1e-14, 50), (1e-30, 1e9)]
)
@pytest.mark.parametrize("base", [2, 10])
def test_a_log_axis_of_any_span_has_several_ticks(span, base):
    axes = Figure().subplots()
    page.logarithmic(axes, "y", base)
    axes.set_ylim(*span)
    assert 3 <= len(axes.get_yticks()) <= 10


@pytest.mark.slow
def test_the_plots_show_each_axis_of_a_ladder_and_no_labels_overlap():
    results = Results.read(REAL_TEST)
    places = [{"width": 64}, {"width": 16, "depth": 2}, {"depth": 8}, {"batch": 4}]
    for task, place in zip(results.tasks(), places, strict=False):
        task.scale_axes = place
    figures, speedups = plots.draw(results), [*results.ranking()[0].by_task.values()]
    width, depth = figures["scale"].axes
    assert (width.get_xlabel(), depth.get_xlabel()) == ("width", "depth")
    assert width.lines[0].get_xydata().tolist() == [
        [16, speedups[1].value],
        [64, speedups[0].value],
    ]
    for figure in figures.values():
        figure.draw_without_rendering()
        for axes in figure.axes:
            boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
            assert not any(map(type(boxes[0]).overlaps, boxes, boxes[1:]))


def test_every_snippet_of_results_in_format_1_builds_the_optimizer_that_was_measured():
    results = Results.read(FORMAT_1)
    task = results.tasks()[0]
    cells = [results.cell(name, task.name) for name in results.optimizers]
    for cell in (cell for cell in cells if cell.outcome.tuned):
        exec(snippets.snippet(results, cell, task), names := {"metaopt": metaopt})
        assert names["opt"].name == results.optimizer(cell.optimizer, task.name).name == cell.name


def test_every_tuned_baseline_of_results_in_format_2_is_rebuilt():
    results = Results.read(ROOT / "baselines/real_valid")
    for cell in results.record.cells:
        if cell.task == "wordnet_gpt" and cell.outcome.tuned and cell.optimizer != "celo2":
            assert results.optimizer(cell.optimizer, cell.task).name == cell.name


@pytest.mark.parametrize(("path", "version"), [(FORMAT_1, 1), (FORMAT_2, 2)])
def test_a_stored_bare_pretrained_is_the_version_that_was_measured(path, version):
    results = Results.read(path)
    cell = results.cell("pretrained", results.tasks()[0].name)
    assert results.record.spec_of(cell) == f"pretrained@{version}"
    assert results.optimizer("pretrained", cell.task).name == cell.name


def test_one_label_cannot_merge_two_versions():
    old = Results.read(FORMAT_1).record
    new = old.model_copy(deep=True)
    new.tasks[0].name = "another"
    for cell in new.cells:
        cell.task = "another"
    assert len(records.merged("ab", [old, new]).tasks) == 2
    new.cells[0].name, new.cells[0].weights_digest = "Whitened_", "1234"
    with pytest.raises(MetaoptError, match="pretrained is another optimizer"):
        records.merged("ab", [old, new])


def test_a_released_metric_without_a_direction_was_minimised(tmp_path):
    stored = json.loads((REAL_TEST / "results.json").read_text())
    stored["cells"] = [cell for cell in stored["cells"] if cell["task"] == "fashion_vit"]
    stored["tasks"] = [task for task in stored["tasks"] if task["name"] == "fashion_vit"]
    for metric, word, best in [("accuracy", "lower", np.min), ("-accuracy", "higher", np.max)]:
        stored["settings"] |= {"metric": metric, "max_budget": 1}
        (tmp_path / "results.json").write_text(json.dumps(stored))
        results = Results.read(tmp_path)
        means = [finals(results, s.optimizer, "valid/accuracy").mean() for s in results.ranking()]
        assert (
            means[0] == best(means) and f"({word} is better)" in tables.rankings(results)[0].title
        )


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_name_stays_text(name, capsys):
    table = markup.Table("title", ["name"], [[name]])
    rendered = markdown.markdown(markup.markdown(table), extensions=["tables"])
    cell = rendered.partition("<td>")[2].partition("</td>")[0]
    assert "<" not in cell and "~" not in cell and html.unescape(cell) == markup.printable(name)
    assert len(markup.latex(table).splitlines()) == len(
        markup.latex(table._replace(rows=[["a"]])).splitlines()
    )
    results = Results.read(FORMAT_2)
    cell = results.cell("sgd", results.tasks()[0].name)
    cell.spec, cell.optimizer, cell.outcome.tuned = "mine.py:opt", name, {name: 1.0}
    results.record.references = [name if r == "sgd" else r for r in results.record.references]
    results = Results(results.record)
    code = ast.parse("\n".join(snippets.for_task(results, results.tasks()[0])))
    assert code.body and all(isinstance(statement, ast.Assign) for statement in code.body)
    export.show(results)
    assert capsys.readouterr().out.replace("\n", "").isprintable()


def test_a_spreadsheet_runs_no_name():
    text = markup.spreadsheet([{"=key": " =1+1", "b": -1.5, "c": "-x", "d": "a,\n@b"}])
    assert list(csv.reader(text.splitlines(keepends=True))) == [
        ["'=key", "b", "c", "d"],
        ["' =1+1", "-1.5", "'-x", "a,\n@b"],
    ]


def test_the_leaderboard_shows_the_stored_results():
    script = runpy.run_path(str(ROOT / "scripts/write_leaderboard.py"))
    assert (ROOT / "docs/leaderboard.md").read_text("utf-8") == script["page"]()
