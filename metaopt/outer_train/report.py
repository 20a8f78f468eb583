"""`training.html`: a finished run's verdict, curves and recipe."""

from typing import TYPE_CHECKING

import numpy as np

from metaopt._util import page
from metaopt._util.page import Section
from metaopt.outer_train.history import Gain, History, number
from metaopt.outer_train.recipe import Recipe

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FILE_NAME = "training.html"


def render(name: str, recipe: Recipe, descriptions: list[str], history: History) -> str:
    """Returns the page of a run that has its verdict."""
    verdict, points = history.verdict, history.evaluations
    assert verdict is not None
    results = [
        [name, number(task.start), number(task.trained), str(task.gain)]
        for name, task in verdict.tasks.items()
    ]
    curve = (
        f"The gain is the start's final {verdict.score} less theta's, on the same "
        f"{recipe.evaluate_seeds} episodes of each task, with a 95% interval. For a positive loss "
        "it is a difference of logs: 0.1 is about 10% less. These episodes and rows chose the best "
        "step, so the verdict uses others."
    )
    cost = (
        f"{points[-1].step:,} outer steps took {points[-1].seconds:,.0f} s. Where the "
        "signal-to-noise ratio stays near 0, theta only wanders."
    )
    if recipe.method == "search":
        curve = (
            "Each outer step is a trial of the search. Its gain is the start's final "
            f"{verdict.score} less its own, on the same episodes. For a positive loss that is a "
            "difference of logs. These episodes chose the best trial, so the verdict uses others."
        )
        cost = f"{points[-1].step:,} trials took {points[-1].seconds:,.0f} s."
    settings = [
        [key, " ".join(value) if isinstance(value, tuple) else str(value)]
        for key, value in recipe.model_dump(exclude_none=True).items()
    ]
    sections = [
        Section(
            f"Verdict: {verdict.headline}",
            (verdict.summary, f"Next: {verdict.advice}"),
            table=[
                ["task", f"median {verdict.score.partition(' ')[2]}: start", "trained", "gain"],
                *results,
            ],
        ),
        Section("Gain over the start", (curve, cost), _overview(history, recipe)),
        Section("Tasks", tuple(descriptions), _by_task(history) if len(results) > 1 else None),
        Section("Recipe", table=[["key", "value"], *settings]),
    ]
    return page.render(f"Meta-training: {name}", sections)


def _overview(history: History, recipe: Recipe) -> "Figure":
    count = 1 if recipe.method == "search" else 2
    figure, points, verdict = page.panels(count, 2, 3.2), history.evaluations, history.verdict
    assert verdict is not None
    gains, signal = figure.axes[0], figure.axes[-1]
    plot_gains(gains, "Gain", {point.step: point.gain for point in points})
    mean, margin = verdict.gain.mean, verdict.gain.high - verdict.gain.mean
    gains.errorbar(verdict.step, mean, margin, fmt="D", color=page.ORANGE, label="the verdict")
    gains.legend(frameon=False)
    if signal is gains:
        return figure
    ratios = np.array([point.signal_to_noise for point in points], float)
    signal.plot([point.step for point in points], ratios, ".-", color=page.BLUE)
    signal.set_yscale("function", functions=(np.arcsinh, np.sinh))
    top = 1.3 * np.nanmax([*ratios, 1])
    ticks = [tick for tick in (0, 0.5, 1, 2, 5, *np.logspace(1, 8, 8)) if tick <= top]
    signal.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    signal.set(title="The meta-gradient's signal-to-noise ratio", xlabel="outer step")
    signal.set(xlim=gains.get_xlim(), ylim=(0, top))
    return figure


def _by_task(history: History) -> "Figure":
    names = list(history.evaluations[0].tasks)
    figure = page.panels(len(names), 3, 2.4)
    for axes, name in zip(figure.axes, names, strict=True):
        plot_gains(
            axes, name, {point.step: point.tasks[name].gain for point in history.evaluations}
        )
    return figure


def plot_gains(axes: "Axes", title: str, by_step: dict[int, Gain]) -> None:
    steps = [0, *by_step]
    mean, low, high = np.array([(0, 0, 0), *((g.mean, g.low, g.high) for g in by_step.values())]).T
    axes.axhline(0, color=page.GREY, linewidth=1)
    axes.plot(steps, mean, ".-", color=page.BLUE)
    axes.fill_between(steps, low, high, color=page.BLUE, alpha=0.2, linewidth=0)
    axes.set(title=title, xlabel="outer step")
