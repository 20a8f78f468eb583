"""Draws the report's figures. They use no pyplot, and so need no display."""

import collections
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from metaopt._util import page
from metaopt.benchmark import scoring
from metaopt.benchmark.records import Outcome, TaskRecord
from metaopt.benchmark.report import tables
from metaopt.benchmark.report.markup import printable
from metaopt.benchmark.results import Results
from metaopt.benchmark.search import RATE

SETTINGS: Any = {
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.titlesize": 9,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
}
"""Figures are drawn and saved under these settings of matplotlib."""
_DASHES = ("-", "--", ":", "-.")

_Styles = dict[str, dict[str, Any]]


@matplotlib.rc_context(SETTINGS)
def draw(results: Results) -> dict[str, Figure]:
    """Returns each figure by its name, which is `ranking`, `profile`, `scale` or `task-NAME`."""
    styles = {}
    for place, standing in enumerate(results.ranking()):
        lap, colour = divmod(place, len(page.COLOURS))
        dashes = _DASHES[lap % len(_DASHES)]
        styles[standing.optimizer] = {"color": page.COLOURS[colour], "linestyle": dashes}
    figures = {f"task-{task.name}": _task(results, task, styles) for task in results.record.tasks}
    if tables.has_speedups(results):
        figures["profile"] = _profile(results, styles)
        if axes := scale_axes(results):
            figures["scale"] = _scale(results, axes, styles)
    for figure in figures.values():
        _add_legend(figure, styles)
    if tables.has_speedups(results):
        figures["ranking"] = _ranking(results, styles)
    return figures


@matplotlib.rc_context(SETTINGS)
def pdf(figure: Figure) -> bytes:
    """Saves a figure for a paper."""
    figure.savefig(content := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return content.getvalue()


def _add_legend(figure: Figure, styles: _Styles) -> None:
    handles, labels = (
        [Line2D([], [], **style) for style in styles.values()],
        [*map(printable, styles)],
    )
    columns = int(np.clip(130 // (8 + max(map(len, labels))), 1, 7))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(handles) // columns))
    legend = figure.legend(handles, [""] * len(labels), loc="outside lower center", ncols=columns)
    legend.set_frame_on(False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # matplotlib would hide a label that starts with an underscore


def _ranking(results: Results, styles: _Styles) -> Figure:
    standings = results.ranking()[::-1]
    figure = page.panels(1, 1, 0.9 + 0.3 * len(standings))
    (axes,) = figure.axes
    values = [speedup.value for one in standings for speedup in one.by_task.values()]
    # An interval may be far wider than the speed-ups. An arrow shows that it goes on.
    left, right = min(1, *values) / 1.5, max(1, *values) * 1.5
    for row, standing in enumerate(standings):
        colour, (low, high) = styles[standing.optimizer]["color"], standing.interval
        by_task = [speedup.value for speedup in standing.by_task.values()]
        axes.plot(by_task, [row] * len(by_task), "|", color=colour, alpha=0.6, markersize=13)
        axes.plot(np.clip([low, high], left, right), [row, row], color=colour, linewidth=2.5)
        for goes_on, end, arrow in [(low < left, left, "<"), (high > right, right, ">")]:
            if goes_on:
                axes.plot(end, row, arrow, color=colour, markersize=7)
        face = "white" if standing.bound else colour
        axes.plot(standing.speedup, row, "o", color=colour, markerfacecolor=face, markersize=8)
    axes.axvline(1, color=page.GREY, linewidth=1)
    axes.set_yticks(range(len(standings)), [printable(one.optimizer) for one in standings])
    axes.set_xlabel(
        f"speed-up in steps over {printable(results.record.references[0])}\n"
        "dot: mean, hollow if it is a bound;  bar: 95% interval;  arrow: it goes on;  ticks: tasks"
    )
    page.logarithmic(axes, "x", base=2)
    axes.set(xlim=(left / 1.05, right * 1.05), ylim=(-0.6, len(standings) - 0.4))
    return figure


def _profile(results: Results, styles: _Styles) -> Figure:
    figure, ratios = page.panels(1, 1, 3), np.geomspace(1, 16, 200)
    (axes,) = figure.axes
    speedups = [
        [
            speedup.value * np.isfinite(results.scores(name, task)).all()
            for task in results.tasks()
            if (speedup := results.standing(name).by_task.get(task.name))
        ]
        for name in styles
    ]
    profiles = scoring.performance_profile(np.array(speedups), ratios)
    for style, shares in zip(styles.values(), profiles, strict=True):
        axes.step(ratios, shares, where="post", **style)
    axes.set(xlabel="steps, relative to the task's best optimizer", ylabel="share of tasks")
    page.logarithmic(axes, "x", base=2)
    return figure


def scale_axes(results: Results) -> dict[str, list[TaskRecord]]:
    """Finds the tasks along each axis of a scale ladder, in rising order."""
    found = collections.defaultdict(list)
    for task in results.tasks():
        for axis in task.scale_axes:
            found[axis].append(task)
    return {
        axis: sorted(tasks, key=lambda task: task.scale_axes[axis])
        for axis, tasks in found.items()
        if len(tasks) > 1
    }


def _scale(results: Results, ladder: dict[str, list[TaskRecord]], styles: _Styles) -> Figure:
    figure, reference = page.panels(len(ladder), 4, 3), results.record.references[0]
    for axes, (axis, tasks) in zip(figure.axes, ladder.items(), strict=True):
        axes.sharey(figure.axes[0])
        for name, style in styles.items():
            found = results.standing(name).by_task
            points = [(t.scale_axes[axis], found[t.name]) for t in tasks if t.name in found]
            axes.plot([x for x, _ in points], [speedup.value for _, speedup in points], **style)
            for x, (value, bound) in points:
                marker = {">": "^", "<": "v", "": "."}[bound]
                axes.plot(x, value, marker, color=style["color"], markersize=6)
        page.logarithmic(axes, "x", base=2)
        page.logarithmic(axes, "y", base=2)
        axes.set_xticks([task.scale_axes[axis] for task in tasks])
        axes.set_xlabel(printable(axis))
    figure.axes[0].set_ylabel(f"speed-up in steps over {printable(reference)}")
    return figure


def _task(results: Results, task: TaskRecord, styles: _Styles) -> Figure:
    """Draws the curves, the sensitivity to the rate, and quality against the number of trials."""
    outcomes = {name: o for name in styles if (o := results.cell(name, task.name).outcome)}
    metric = task.judged_by
    has_valid = any(f"valid/{metric.name}" in outcome.curves for outcome in outcomes.values())
    splits = ["train", "valid"] if has_valid else ["train"]
    is_tuned = any(outcome.trials for outcome in outcomes.values())
    figure = page.panels(len(splits) + 2 * is_tuned, 4, 2.8)
    for axes, split in zip(figure.axes, splits, strict=False):
        axes.set(xlabel="step", title=printable(f"{split} {metric.heading}"))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        for name, outcome in reversed(outcomes.items()):
            _draw_curve(axes, outcome, f"{split}/{metric.name}", styles[name])
    if is_tuned:
        rates, budget = figure.axes[-2:]
        for name, outcome in reversed(outcomes.items()):
            _draw_tuning(rates, budget, outcome, task, styles[name])
        rates.set(xlabel="learning rate", title=printable(f"{task.split} {metric.name} by rate"))
        budget.set(xlabel="trials", title="expected best trial")
        budget.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if any(outcome.trials and RATE in outcome.tuned for outcome in outcomes.values()):
            # A narrow panel has room only for powers of ten.
            low, high = np.log10([rates.dataLim.minposx, rates.dataLim.xmax])
            page.logarithmic(rates, "x")
            if np.isfinite([low, high]).all():
                powers = np.arange(np.floor(low), np.floor(high) + 2)
                powers = powers[:: -(-len(powers) // 5)]
                rates.set_xticks(10**powers, [f"1e{power:.0f}" for power in powers])
    for outcome in list(outcomes.values())[:1]:
        start = np.array(outcome.curves[task.curve], float)[:, 0].mean()
        for axes in figure.axes:
            _frame(axes, start, metric.maximise)
    return figure


def _draw_curve(axes: Axes, outcome: Outcome, name: str, style: dict[str, Any]) -> None:
    """Draws the mean, in a band from the lowest seed to the highest, until a seed diverges."""
    if name in outcome.curves:
        rows = np.array(outcome.curves[name], float)
        axes.plot(outcome.curve_steps, rows.mean(0), **style)
        band = rows.min(0), rows.max(0)
        axes.fill_between(outcome.curve_steps, *band, color=style["color"], alpha=0.15, linewidth=0)


def _draw_tuning(
    rates: Axes, budget: Axes, outcome: Outcome, task: TaskRecord, style: dict[str, Any]
) -> None:
    sign = task.judged_by.sign
    if not outcome.trials:  # an untuned optimizer is a level to compare with
        if np.isfinite(level := sign * outcome.scores(task).mean()):
            rates.axhline(level, **style)
            budget.axhline(level, **style)
        return
    scores = np.array([trial.score for trial in outcome.trials], float)
    if RATE in outcome.tuned:
        tried = np.array([trial.tuned[RATE] for trial in outcome.trials], float)
        order = np.argsort(tried)
        # A line would suggest that nothing but the rate differs.
        line = style | {"linestyle": ""} if len(outcome.tuned) > 1 else style
        rates.plot(tried[order], sign * scores[order], marker=".", **line)
    expected = scoring.expected_best(np.where(np.isnan(scores), np.inf, scores))
    budget.plot(np.arange(1, len(scores) + 1), sign * expected, marker=".", **style)


def _frame(axes: Axes, start: float, maximise: bool) -> None:
    """Cuts off what is far worse than the start. A falling positive score gets a log scale."""
    low, high = axes.dataLim.intervaly
    if not maximise and 0 < low < min(start, high):
        page.logarithmic(axes, "y")
        top = min(start, high)
        axes.set_ylim(low / (top / low) ** 0.05, top * (top / low) ** 0.05)
    elif low < start < high:
        best = high if maximise else low
        axes.set_ylim(*sorted([best + 0.05 * (best - start), start - 0.1 * (best - start)]))
