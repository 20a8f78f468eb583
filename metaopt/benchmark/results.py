"""A benchmark's results, and the standings that follow from them."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metaopt._rules import facts
from metaopt._util import files
from metaopt._util.errors import MetaoptError, unknown
from metaopt.base import Optimizer
from metaopt.benchmark import candidates, records, scoring
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Cell, Outcome, Record, TaskRecord
from metaopt.benchmark.scoring import Gap, Interval, Match, Speedup
from metaopt.layout import Layout


class Pair(NamedTuple):
    """Two cells on one task."""

    task: TaskRecord
    """The task."""
    ours: Cell
    """The optimizer's cell."""
    theirs: Cell
    """The reference's cell."""


@dataclasses.dataclass(frozen=True)
class Standing:
    """One optimizer against one reference. Means over tasks are geometric."""

    optimizer: str
    """The optimizer's label."""
    speedup: float
    """The mean speed-up in steps."""
    bound: str
    """It is `>` or `<` if some tasks gave bounds, and `~` if they gave both kinds."""
    interval: Interval
    """The 95% interval of the mean. An open side ends in 0 or infinity, and one seed gives NaN."""
    iqm: float
    """The interquartile mean of the speed-ups."""
    iqm_interval: Interval
    """The 95% interval of the interquartile mean."""
    by_task: dict[str, Speedup]
    """The speed-up on each task on which the reference ran."""
    wall_clock: dict[str, float]
    """The speed-up in time on each of those tasks on which both optimizers were timed."""
    trials: float
    """The mean number of trials on a task."""
    diverged: int
    """The number of reported runs that diverged."""
    failed_cells: int
    """The number of tasks on which the optimizer raised an error."""
    saturated: tuple[str, ...]
    """The tasks on which more steps did not help the reference. They count like any other."""
    gap: Gap
    """The mean ratio of the final values to the reference's."""
    gap_by_task: dict[str, Gap]
    """The ratio and the difference on each task."""


class Results:
    """What a benchmark measured, and the speed-ups and rankings that follow from it.

    Args:
        record: The content of a `results.json`. `benchmark.run` and `Results.read` supply it.
        measured: The optimizers that ran, which `benchmark.run` supplies for `optimizer`.

    Examples:
        >>> from metaopt import benchmark
        >>> _ = benchmark.run(
        ...     optimizers="sgd", references="sgd", tasks="ackley", steps=10, max_budget=1
        ... )
        >>> results = benchmark.Results.read("runs/benchmark")
        >>> [(standing.optimizer, standing.speedup) for standing in results.ranking()]
        [('sgd', 1.0)]

    References:
        Agarwal et al., Deep Reinforcement Learning at the Edge of the Statistical Precipice, 2021,
        for the interquartile mean. https://arxiv.org/abs/2108.13264
    """

    def __init__(self, record: Record, measured: Sequence[Candidate] = ()) -> None:
        self.record, self.settings = record, record.settings
        self.optimizers = list(dict.fromkeys(cell.optimizer for cell in record.cells))
        self.variants = list(dict.fromkeys(task.variant for task in record.tasks))
        self._measured = {(one.label, one.member): one for one in measured}
        self._members = collections.defaultdict(list)
        for cell in record.cells:
            self._members[cell.optimizer, cell.task].append(cell)
        self._cells = {key: _pooled(members) for key, members in self._members.items()}
        self._standings: dict[tuple[str, str, str], Standing] = {}

    @classmethod
    def read(cls, path: files.PathLike) -> "Results":
        """Reads a `results.json`, or the folder that holds it."""
        return cls(Record.read(path))

    def cell(self, optimizer: str, task: str) -> Cell:
        """Returns an optimizer's tuning, curves and step time on a task.

        Where weights share a label, the cell has the runs of all, and the tuning of the first.
        """
        missing = Cell(optimizer=optimizer, task=task, error="It was not run.")
        return self._cells.get((optimizer, task), missing)

    def members(self, optimizer: str, task: str) -> list[Cell]:
        """Returns a cell for each of the weights that share this label, which is usually one."""
        return list(self._members.get((optimizer, task), ()))

    def optimizer(
        self,
        label: str,
        task: str | None = None,
        member: int = 0,
        source: files.PathLike | Optimizer | Candidate | None = None,
    ) -> Optimizer:
        """Returns the optimizer as it was tuned for a task, with its schedule, layout and `Facts`.

        Args:
            label: Its name in these results.
            task: The task's name, which may be left out if there is only one.
            member: Its place among the weights that share the label.
            source: What `benchmark.run` was given. Results that were read from a file need it for
                an object, for your own code, and for a weight file that has moved.

        Examples:
            >>> from metaopt import benchmark
            >>> results = benchmark.run(
            ...     optimizers="sgd", references="sgd", tasks="ackley", steps=10, max_budget=1
            ... )
            >>> tx = results.optimizer("sgd", task="ackley").as_optax(num_steps=10)
        """
        self._check_label(label)
        tasks = {one.name: one for one in self.record.tasks}
        if task is None and len(self.tasks()) > 1:
            raise MetaoptError(f"{label} was tuned for each task: give one of {', '.join(tasks)}.")
        if (task := self.tasks()[0].name if task is None else task) not in tasks:
            raise unknown("task in these results:", task, tasks)
        cell = next((c for c in self.members(label, task) if c.member == member), None)
        if cell is None or cell.outcome is None:
            reason = cell.error if cell else f"It has no member {member}."
            raise MetaoptError(f"{label} has no result on {task}. {reason}")
        given = self._measured.get((label, member)) if source is None else source
        optimizer = candidates.rebuilt(cell, self.record.spec_of(cell), given)
        stated, layout = facts.Facts(**tasks[task].facts), tasks[task].layout
        return optimizer.with_defaults(
            layout=None if layout is None else Layout(**layout),
            facts=functools.partial(facts.scaled, stated, tasks[task].steps),
        )

    def _check_label(self, label: str) -> None:
        if label not in self.optimizers:
            raise unknown("optimizer in these results:", label, self.optimizers)

    def tasks(self, variant: str = "") -> list[TaskRecord]:
        """Lists the tasks of the main benchmark, or of one of `variants`."""
        return [task for task in self.record.tasks if task.variant == variant]

    @property
    def failures(self) -> list[Cell]:
        """The cells that raised an error."""
        return [cell for cell in self.record.cells if cell.error]

    def pairs(self, optimizer: str, reference: str | None = None, variant: str = "") -> list[Pair]:
        """Lists an optimizer's cell and a reference's on each task, by default the first's."""
        names = optimizer, reference or self.record.references[0]
        return [Pair(t, *(self.cell(n, t.name) for n in names)) for t in self.tasks(variant)]

    def scores(self, optimizer: str, task: TaskRecord) -> np.ndarray:
        """Returns the final score of each seed, with a row for each member if there are several.

        Lower is better, and a failure is infinite.
        """
        outcome, seeds = self.cell(optimizer, task.name).outcome, self.settings.seeds
        scores = outcome.scores(task) if outcome else np.full(seeds, np.inf)
        return scores if len(scores) == seeds else scores.reshape(-1, seeds)

    def match(self, optimizer: str, task: TaskRecord, reference: str) -> Match | None:
        """Sets an optimizer against a reference's budgets, unless the reference failed."""
        ours, theirs = self.cell(optimizer, task.name), self.cell(reference, task.name)
        if theirs.outcome is None:
            return None
        ladder = sorted([theirs.outcome, *theirs.other_budgets], key=lambda outcome: outcome.steps)
        return Match(
            self.scores(optimizer, task),
            task.steps * ours.gradients_per_step,
            np.array([outcome.steps * theirs.gradients_per_step for outcome in ladder]),
            np.array([outcome.scores(task) for outcome in ladder]),
            floor=theirs.gradients_per_step / ours.gradients_per_step / self.settings.max_budget,
        )

    def gap(self, optimizer: str, reference: str, tasks: Sequence[TaskRecord]) -> Gap:
        """Compares the final values. If the tasks' directions differ, a lower ratio is better."""
        signs = [task.judged_by.sign for task in tasks]
        pairs = [
            (sign * self.scores(optimizer, task), sign * self.scores(reference, task))
            for sign, task in zip(signs, tasks, strict=True)
        ]
        return scoring.mean_gap(pairs, [sign * max(signs) for sign in signs])

    def standing(self, optimizer: str, reference: str | None = None, variant: str = "") -> Standing:
        """Returns an optimizer's speed-ups and gaps over a reference, by default the first."""
        reference = reference or self.record.references[0]
        self._check_label(optimizer)
        if reference not in self.record.references:
            raise unknown("reference in these results:", reference, self.record.references)
        key = optimizer, reference, variant
        if key not in self._standings:
            self._standings[key] = self._stand(optimizer, reference, self.tasks(variant))
        return self._standings[key]

    def _stand(self, optimizer: str, reference: str, tasks: list[TaskRecord]) -> Standing:
        matches = {t.name: m for t in tasks if (m := self.match(optimizer, t, reference))}
        by_task = {task: match.speedup() for task, match in matches.items()}
        wall_clock = {}
        for task, speedup in by_task.items():
            ours, theirs = self.cell(optimizer, task), self.cell(reference, task)
            if ours.timing and theirs.timing:
                in_steps = speedup.value * ours.gradients_per_step / theirs.gradients_per_step
                wall_clock[task] = (
                    in_steps * theirs.timing.over_reference / ours.timing.over_reference
                )
        mean, interval = scoring.mean_speedup(list(matches.values()))
        iqm, iqm_interval = scoring.mean_speedup(list(matches.values()), trim=0.25)
        bounds = {speedup.bound for speedup in by_task.values()} - {""}
        ran = [(t, o) for t in tasks if (o := self.cell(optimizer, t.name).outcome)]
        return Standing(
            optimizer,
            speedup=mean,
            bound="~" if len(bounds) > 1 else "".join(bounds),
            interval=interval,
            iqm=iqm,
            iqm_interval=iqm_interval,
            by_task=by_task,
            wall_clock=wall_clock,
            trials=sum(len(outcome.trials) for _, outcome in ran) / max(len(ran), 1),
            diverged=sum(int(np.isinf(outcome.scores(task)).sum()) for task, outcome in ran),
            failed_cells=len(tasks) - len(ran),
            saturated=tuple(task.name for task in tasks if self._is_saturated(reference, task)),
            gap=self.gap(optimizer, reference, tasks),
            gap_by_task={task.name: self.gap(optimizer, reference, [task]) for task in tasks},
        )

    def _is_saturated(self, reference: str, task: TaskRecord) -> bool:
        others = self.cell(reference, task.name).other_budgets
        means = [(self.scores(reference, task).mean(), task.steps)]
        means += [(outcome.scores(task).mean(), outcome.steps) for outcome in others]
        return min(means)[1] <= task.steps < max(steps for _, steps in means)

    def ranking(self, reference: str | None = None, variant: str = "") -> list[Standing]:
        """Lists the best first: by speed-up, then by the ratio, then by wins on single tasks."""
        tasks = self.tasks(variant)
        sign = max(task.judged_by.sign for task in tasks)
        standings = [self.standing(name, reference, variant) for name in self.optimizers]
        has_ratios = all(s.gap.ratio > 0 or s.diverged or s.failed_cells for s in standings)
        means = {
            name: np.array([self.scores(name, task).mean() for task in tasks])
            for name in self.optimizers
        }

        def place(one: Standing) -> tuple[float, ...]:
            speedup = round(one.speedup, 9) if self.settings.max_budget > 1 else 1
            wins = sum((means[one.optimizer] < theirs).sum() for theirs in means.values())
            ratio = sign * one.gap.ratio if has_ratios else 0
            return tuple(np.nan_to_num([-speedup, ratio, -wins], nan=np.inf))

        return sorted(standings, key=place)


def _pooled(members: list[Cell]) -> Cell:
    """Makes one cell with the runs of all. It has failed if any of them has."""
    if len(members) == 1 or not all(cell.outcome for cell in members):
        return next((cell for cell in members if not cell.outcome), members[0])

    def joined(outcomes: list[Outcome]) -> Outcome:
        first = outcomes[0]
        curves = {name: [row for o in outcomes for row in o.curves[name]] for name in first.curves}
        return first.model_copy(update={"curves": curves})

    changes = {
        "outcome": joined([cell.outcome for cell in members if cell.outcome]),
        "misdeclared": {
            steps: joined([cell.misdeclared[steps] for cell in members])
            for steps in members[0].misdeclared
            if all(steps in cell.misdeclared for cell in members)
        },
    }
    return members[0].model_copy(update=changes)


def merge(paths: Sequence[files.PathLike]) -> Results:
    """Makes one set of results from several, if they were measured alike and form a full table."""
    if not paths:
        raise MetaoptError("Give at least one benchmark folder.")
    return Results(records.merged(paths, [Record.read(path) for path in paths]))
