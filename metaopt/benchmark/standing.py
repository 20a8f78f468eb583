"""One optimizer against one reference, summarised over the tasks."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaopt.benchmark import scoring
from metaopt.benchmark.records import Cell, Outcome, TaskRecord
from metaopt.benchmark.scoring import Match, Speedup
from metaopt.benchmark.settings import Settings, may_saturate

_UNDEFINED = np.nan, np.nan


class Pair(NamedTuple):
    """The optimizer's cell and the reference's on one task."""

    task: TaskRecord
    ours: Cell
    theirs: Cell


class Gap(NamedTuple):
    """A final score over the reference's. NaN unless both are positive, and no run failed."""

    ratio: float
    interval: tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Standing:
    """Means are geometric. Those of speed-ups leave out the `saturated` tasks, and are NaN if that
    leaves none."""

    optimizer: str
    speedup: float
    bound: str
    """`>` or `<` if some tasks gave bounds, and `~` if they gave both kinds."""
    interval: tuple[float, float]
    iqm: float
    iqm_interval: tuple[float, float]
    by_task: dict[str, Speedup]
    wall_clock: dict[str, float]
    """The speed-up in time, for each task of `by_task` on which the optimizer ran."""
    trials: float
    """Per task, on average."""
    diverged: int
    failed_cells: int
    saturated: tuple[str, ...]
    """The tasks on which more steps do not help the reference, so that a speed-up means nothing."""
    gap: Gap
    """Over all tasks."""
    gap_by_task: dict[str, Gap]

    @property
    def counted(self) -> dict[str, Speedup]:
        """The speed-ups behind the means."""
        return {task: s for task, s in self.by_task.items() if task not in self.saturated}


def match(pair: Pair, settings: Settings) -> Match | None:
    """None if the reference failed on the task."""
    task, ours, theirs = pair
    if theirs.outcome is None:
        return None
    ladder = sorted([theirs.outcome, *theirs.other_budgets], key=lambda outcome: outcome.steps)
    return Match(
        _scores(ours.outcome, settings),
        task.steps * ours.gradients_per_step,
        np.array([outcome.steps * theirs.gradients_per_step for outcome in ladder]),
        np.array([outcome.scores(settings) for outcome in ladder]),
        floor=theirs.gradients_per_step / ours.gradients_per_step / settings.max_budget,
    )


def _scores(outcome: Outcome | None, settings: Settings) -> np.ndarray:
    """By seed; for a pooled label, a row of them for each member."""
    if outcome is None:
        return np.full(settings.seeds, np.inf)
    scores = outcome.scores(settings)
    return scores if len(scores) == settings.seeds else scores.reshape(-1, settings.seeds)


def is_saturated(reference: Cell, settings: Settings) -> bool:
    if not (may_saturate(settings) and (main := reference.outcome)):
        return False
    # Only these two budgets count, since the others run or not by who else is in the benchmark.
    by_steps = {other.steps: other.scores(settings) for other in reference.other_budgets}
    half, double = (by_steps.get(round(main.steps * factor)) for factor in (0.5, 2))
    own = main.scores(settings)
    if half is not None and half.mean() < own.mean():
        return True  # or an optimizer that beats the reference could get a speed-up below 1
    return double is not None and not scoring.improves(own, double)


def gaps(pairs: Sequence[Pair], settings: Settings) -> tuple[Gap, dict[str, Gap]]:
    """Over all the tasks, and on each."""
    sign = -1 if settings.metric.startswith("-") else 1
    ratios = {
        task.name: scoring.Ratio(*(sign * _scores(cell.outcome, settings) for cell in cells))
        for task, *cells in pairs
    }

    def gap(among: list[scoring.Ratio]) -> Gap:
        if not all(ratio.is_defined for ratio in among):
            return Gap(np.nan, _UNDEFINED)
        mean = scoring.geometric_mean([ratio.value() for ratio in among])
        return Gap(mean, scoring.bootstrap(among, [scoring.geometric_mean])[0])

    return gap(list(ratios.values())), {task: gap([ratio]) for task, ratio in ratios.items()}


def stand(optimizer: str, pairs: Sequence[Pair], settings: Settings) -> Standing:
    matches = {pair.task.name: m for pair in pairs if (m := match(pair, settings))}
    by_task = {task: one.speedup() for task, one in matches.items()}
    wall_clock = {
        task.name: by_task[task.name].value * theirs / ours
        for task, *cells in pairs
        for ours, theirs in [map(_time_per_gradient, cells)]
        if ours and theirs and task.name in by_task
    }
    saturated = tuple(pair.task.name for pair in pairs if is_saturated(pair.theirs, settings))
    counted = [task for task in matches if task not in saturated]
    statistics = scoring.geometric_mean, scoring.interquartile_mean
    means, intervals = [np.nan] * 2, [_UNDEFINED] * 2
    if counted:
        means = [statistic([by_task[task].value for task in counted]) for statistic in statistics]
        intervals = scoring.bootstrap([matches[task] for task in counted], statistics)
    bounds = {by_task[task].bound for task in counted} - {""}
    outcomes = [pair.ours.outcome for pair in pairs if pair.ours.outcome]
    gap, gap_by_task = gaps(pairs, settings)
    return Standing(
        optimizer,
        speedup=means[0],
        bound="~" if len(bounds) > 1 else "".join(bounds),
        interval=intervals[0],
        iqm=means[1],
        iqm_interval=intervals[1],
        by_task=by_task,
        wall_clock=wall_clock,
        trials=sum(len(outcome.trials) for outcome in outcomes) / max(len(outcomes), 1),
        diverged=sum(int(np.isinf(outcome.scores(settings)).sum()) for outcome in outcomes),
        failed_cells=len(pairs) - len(outcomes),
        saturated=saturated,
        gap=gap,
        gap_by_task=gap_by_task,
    )


def _time_per_gradient(cell: Cell) -> float | None:
    return cell.timing.over_reference / cell.gradients_per_step if cell.timing else None
