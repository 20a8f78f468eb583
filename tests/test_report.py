"""The report's tables and plots, from the committed results."""

import numpy as np
import pytest
from helpers import ROOT
from matplotlib.figure import Figure

from metaopt.benchmark import Results
from metaopt.benchmark.report import plots, tables


def test_with_one_budget_the_table_compares_final_scores():
    results = Results.read(ROOT / "baselines/long")
    finals = np.array(
        [
            [results.cell(name, task.name).outcome.finals("train/loss") for task in results.tasks()]
            for name in ("pretrained", "adamw")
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
