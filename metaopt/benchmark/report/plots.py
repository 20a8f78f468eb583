"""The report's figures, as SVG and PDF. No pyplot, so no global state and no display."""

import io
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from metaopt.benchmark import records, scoring
from metaopt.benchmark.records import Outcome, TaskRecord
from metaopt.benchmark.results import Results
from metaopt.benchmark.tuning import RATE

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_SETTINGS: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "svg.hashsalt": "metaopt",
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
}


class Plots:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._order = [standing.optimizer for standing in results.ranking()]
        self.pdfs: dict[str, bytes] = {}
        """Each figure that was drawn so far, by name."""

    def _style(self, optimizer: str) -> dict[str, Any]:
        lap, place = divmod(self._order.index(optimizer), len(_COLOURS))
        return {"color": _COLOURS[place], "linestyle": _DASHES[lap % len(_DASHES)]}

    def _svg(self, figure: Figure, name: str, legend: bool = True) -> str:
        if legend:
            handles = [Line2D([], [], **self._style(label)) for label in self._order]
            columns = int(np.clip(130 // (8 + max(map(len, self._order))), 1, 7))
            figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(handles) // columns))
            figure.legend(
                handles, self._order, loc="outside lower center", ncols=columns, frameon=False
            )
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.2)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # it is laid out already
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        self.pdfs[name] = pdf.getvalue()
        return text.getvalue()

    @matplotlib.rc_context(_SETTINGS)
    def ranking(self, reference: str) -> str:
        standings = self._results.ranking(reference)[::-1]
        figure = Figure((9, 0.9 + 0.3 * len(standings)), layout="constrained")
        axes = figure.subplots()
        for row, standing in enumerate(standings):
            colour = self._style(standing.optimizer)["color"]
            values = [speedup.value for speedup in standing.counted.values()]
            axes.plot(values, [row] * len(values), "|", color=colour, alpha=0.6, markersize=11)
            axes.plot(standing.interval, [row, row], color=colour, linewidth=3)
            axes.plot(standing.speedup, row, "o", color=colour, markersize=8)
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_yticks(range(len(standings)), [standing.optimizer for standing in standings])
        axes.set_ylim(-0.6, len(standings) - 0.4)
        share = f"{len(standings[0].counted)} of {len(self._results.tasks())} tasks"
        axes.set_xlabel(
            f"speed-up in steps over {reference}, on {share} "
            "(dot: mean, bar: 95% interval, ticks: tasks)"
        )
        _logarithmic(axes, "x", base=2)
        return self._svg(figure, "ranking", legend=False)

    @matplotlib.rc_context(_SETTINGS)
    def profile(self) -> str:
        figure = Figure((9, 3), layout="constrained")
        axes, results = figure.subplots(), self._results
        tasks = list(results.standing(self._order[0]).counted)
        speedups = np.array(
            [[self._speedup_or_zero(name, task) for task in tasks] for name in self._order]
        )
        ratios = np.geomspace(1, 16, 200)
        for name, shares in zip(
            self._order, scoring.performance_profile(speedups, ratios), strict=True
        ):
            axes.step(ratios, shares, where="post", **self._style(name))
        axes.set(xlabel="steps, relative to the task's best optimizer", ylabel="share of tasks")
        _logarithmic(axes, "x", base=2)
        return self._svg(figure, "profile")

    def _speedup_or_zero(self, optimizer: str, task: str) -> float:
        outcome = self._results.cell(optimizer, task).outcome
        if outcome is None or np.isinf(outcome.scores(self._results.settings)).any():
            return 0.0
        return self._results.standing(optimizer).by_task[task].value

    @matplotlib.rc_context(_SETTINGS)
    def task(self, task: TaskRecord) -> str:
        """Curves with bands, sensitivity to the rate, and quality against the tuning budget."""
        figure = Figure((12, 3.2), layout="constrained")
        train, valid, rates, budget = figure.subplots(1, 4)
        settings = self._results.settings
        metric = settings.metric.lstrip("-")
        cells = (self._results.cell(name, task.name) for name in self._order)
        outcomes = {cell.optimizer: cell.outcome for cell in cells if cell.outcome}
        for name, outcome in reversed(outcomes.items()):
            for axes, split in ((train, "train"), (valid, "valid")):
                axes.set(xlabel="step", title=f"{split} {metric}")
                _draw_curves(axes, outcome, f"{split}/{metric}", self._style(name))
            self._draw_tuning(rates, budget, outcome, self._style(name))
        rates.set(xlabel="learning rate", title=f"{settings.split} {metric} by rate")
        budget.set(xlabel="trials", title="expected best trial")
        budget.xaxis.set_major_locator(MaxNLocator(integer=True))
        if any(RATE in outcome.tuned for outcome in outcomes.values()):
            _logarithmic(rates, "x", base=10)
        curves = (o.curves[records.score_name(settings)] for o in outcomes.values())
        _frame(figure.axes, [np.array(rows, float) for rows in curves], metric == "loss")
        if not any(outcome.trials for outcome in outcomes.values()):
            rates.remove()
            budget.remove()
        if not valid.lines:
            valid.set_axis_off()
            valid.text(0.5, 0.5, "no validation data", ha="center", transform=valid.transAxes)
        return self._svg(figure, f"task-{task.name}")

    def _draw_tuning(
        self, rates: Axes, budget: Axes, outcome: Outcome, style: dict[str, Any]
    ) -> None:
        settings = self._results.settings
        sign = -1 if settings.metric.startswith("-") else 1
        if not outcome.trials:  # untuned: a level to compare with
            if np.isfinite(level := sign * outcome.scores(settings).mean()):
                rates.axhline(level, **style)
                budget.axhline(level, **style)
            return
        scores = np.array([trial.score for trial in outcome.trials], float)
        if RATE in outcome.tuned:
            tried = np.array([trial.tuned[RATE] for trial in outcome.trials], float)
            order = np.argsort(tried)
            # A line would suggest that nothing but the rate differs.
            line = style.copy()
            if len(outcome.tuned) > 1:
                line["linestyle"] = ""
            rates.plot(tried[order], sign * scores[order], marker=".", **line)
        expected = scoring.expected_best(np.where(np.isnan(scores), np.inf, scores))
        budget.plot(np.arange(1, len(scores) + 1), sign * expected, marker=".", **style)


def _draw_curves(axes: Axes, outcome: Outcome, name: str, style: dict[str, Any]) -> None:
    """The mean, in a band from the lowest seed to the highest. It ends where a seed diverged."""
    if name in outcome.curves:
        rows = np.array(outcome.curves[name], float)
        axes.plot(outcome.curve_steps, rows.mean(0), **style)
        band = rows.min(0), rows.max(0)
        axes.fill_between(outcome.curve_steps, *band, color=style["color"], alpha=0.15, linewidth=0)


def _frame(all_axes: Iterable[Axes], curves: list[np.ndarray], is_loss: bool) -> None:
    """A log scale for a positive loss, cut off just above its start."""
    starts = [rows[:, 0].mean() for rows in curves]
    for axes in all_axes:
        if is_loss and starts and 0 < axes.dataLim.ymin < starts[0]:
            _logarithmic(axes, "y", base=10)
            axes.set_ylim(0.93 * axes.dataLim.ymin, 1.1 * min(starts[0], axes.dataLim.ymax))


class _RoundTicks(Locator):
    """On a log axis of any span: the roundest numbers of which at least four are in view."""

    def __init__(self, base: int) -> None:
        self._choices = [LogLocator(base, numticks=8)]
        self._choices += [
            LogLocator(10, subs, numticks=99) for subs in ((1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7))
        ]

    def __call__(self) -> Any:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        for choice in self._choices:
            ticks = np.asarray(choice.tick_values(low, high))
            if len(ticks := ticks[(ticks >= low) & (ticks <= high)]) >= 4:
                return ticks
        return [tick for tick in MaxNLocator(5).tick_values(low, high) if low <= tick <= high]


def _logarithmic(axes: Axes, which: str, base: int) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(_RoundTicks(base))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())
