"""The report's tables and plots, from the committed results."""

import numpy as np
import pytest
from helpers import ROOT
from matplotlib.figure import Figure

import metaopt
from metaopt.benchmark import Results
from metaopt.benchmark.report import comparisons, plots, snippets, tables


def test_with_one_budget_the_table_compares_final_scores():
    results = Results.read(ROOT / "baselines/long")
    finals = np.array(
        [
            [results.cell(name, task.name).outcome.finals("train/loss") for task in results.tasks()]
            for name in ("pretrained@1", "adamw")
        ]
    )
    ours, theirs = finals.mean(2)
    table = tables.ranking(results, "adamw")
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert "train loss" in table.title and not any(">" in text for text in row.values())
    assert float(row["loss ratio"]) == pytest.approx(np.prod(ours / theirs) ** 0.25, rel=2e-3)
    assert row["better on"] == f"{(ours < theirs).sum()} of 4"
    mean, deviation = map(float, tables.final_scores(results).rows[0][1].split(" +/- "))
    assert (mean, deviation) == pytest.approx((ours[0], finals[0, 0].std(ddof=1)), rel=0.05)


@pytest.mark.parametrize(
    "span", [(2.31, 2.34), (0.9, 2.4), (0.004, 0.3), (1e-14, 50), (1e-30, 1e9)]
)
@pytest.mark.parametrize("base", [2, 10])
def test_a_log_axis_of_any_span_has_several_ticks(span, base):
    axes = Figure().subplots()
    plots._logarithmic(axes, "y", base)
    axes.set_ylim(*span)
    assert 3 <= len(axes.get_yticks()) <= 10


def test_a_task_on_which_more_steps_do_not_help_leaves_only_the_speedups():
    results = Results.read(ROOT / "baselines/held_out")
    before, task = results.standing("pretrained"), results.tasks()[0].name
    reference = results.cell("adamw", task)
    reference.other_budgets = [reference.outcome.model_copy(update={"steps": 400})]
    settings = results.settings.model_copy(update={"search": "full"})
    results = Results(results.record.model_copy(update={"settings": settings}))
    after = results.standing("pretrained")
    others = [speedup.value for name, speedup in before.by_task.items() if name != task]
    assert after.saturated == (task,) and after.gap == before.gap
    assert after.speedup == pytest.approx(np.prod(others) ** (1 / len(others)))
    assert task in tables.ranking(results, "adamw").note


def test_compute_counts_every_trial():
    results = Results.read(ROOT / "baselines/long")
    settings = results.settings.model_copy(update={"tuning_seeds": 2})
    results = Results(results.record.model_copy(update={"settings": settings}))
    rows = {name: list(map(float, row)) for name, *row in comparisons.compute(results).rows}
    trials = [len(results.cell("adamw", task.name).outcome.trials) for task in results.tasks()]
    runs = 1 + 2 * np.array(trials)
    assert (rows["pretrained@1"][0], rows["adamw"][0]) == pytest.approx((1, runs.mean()), rel=0.01)
    assert rows["pretrained@1"][4] == pytest.approx(
        rows["pretrained@1"][3] / runs.prod() ** 0.25, 0.01
    )


def test_every_snippet_of_results_in_format_1_builds_the_optimizer_that_was_measured():
    results = Results.read(ROOT / "baselines/zoo")
    task = results.tasks()[0]
    cells = [results.cell(name, task.name) for name in results.optimizers]
    for cell in (cell for cell in cells if cell.outcome.tuned):
        exec(snippets.snippet(results, cell, task), names := {"metaopt": metaopt})
        assert names["opt"].name == results.optimizer(cell.optimizer, task.name).name == cell.name


def test_tasks_without_a_speedup_still_count_for_the_ranking():
    """Version 1 beats every baseline on the one task with a speed-up, and overfits the others."""
    ranking = Results.read(ROOT / "baselines/real_valid").ranking()
    fastest = sorted(ranking, key=lambda one: one.speedup)[-2:]
    assert {one.optimizer for one in fastest} == {"pretrained@1", "pretrained@2"}
    assert ranking[-1].optimizer == "pretrained@1" and ranking[-1].gap.ratio > 1.5
