"""A benchmark's results: reading, merging and ranking them."""

import collections
import functools
import json
from collections.abc import Sequence

import numpy as np
import pydantic

from metaopt._util import facts, files
from metaopt._util.errors import MetaoptError, unknown
from metaopt.base import Optimizer
from metaopt.benchmark import candidates, merging, standing
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import FORMAT_VERSION, Cell, Outcome, Record, TaskRecord
from metaopt.benchmark.scoring import Match
from metaopt.benchmark.standing import Pair, Standing
from metaopt.layout import Layout

FILE_NAME = "results.json"
_MOST_BYTES = 256 << 20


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
        for the interquartile mean and its intervals. https://arxiv.org/abs/2108.13264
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
        """From `results.json`, or the folder that holds it."""
        path = files.expand(path)
        path = path / FILE_NAME if path.is_dir() else path
        try:
            content = dict(json.loads(files.read_text(path, "results file", _MOST_BYTES)))
        except MetaoptError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise MetaoptError(f"{path} is cut, or is not a results file: {error}.") from error
        files.check_version(path, content.get("format_version"), FORMAT_VERSION)
        try:
            return cls(Record.model_validate(content))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise MetaoptError(
                f"{path} is not a results file: {place} {problem['msg']}."
            ) from error

    def cell(self, optimizer: str, task: str) -> Cell:
        """An optimizer's tuning, curves and step time on a task.

        Of weights that share a label, it has the runs of all, and the tuning of the first.
        """
        missing = Cell(optimizer=optimizer, task=task, error="It was not run.")
        return self._cells.get((optimizer, task), missing)

    def members(self, optimizer: str, task: str) -> list[Cell]:
        """A cell for each of the weights that share this label; usually one."""
        return list(self._members.get((optimizer, task), ()))

    def optimizer(
        self,
        label: str,
        task: str | None = None,
        member: int = 0,
        source: files.PathLike | Optimizer | Candidate | None = None,
    ) -> Optimizer:
        """The optimizer as it was tuned for a task, with its schedule, layout and `Facts`.

        Args:
            label: Its name in these results.
            task: It may be left out if there is only one.
            member: Which of the weights that share the label.
            source: What `benchmark.run` was given, for results that were read from a file, if that
                was an object or your own code, or if its weight file has moved.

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
        optimizer = optimizer._with_facts(
            functools.partial(facts.scaled, stated, tasks[task].steps)
        )
        return optimizer._with_layout(None if layout is None else Layout(**layout))

    def _check_label(self, label: str) -> None:
        if label not in self.optimizers:
            raise unknown("optimizer in these results:", label, self.optimizers)

    def tasks(self, variant: str = "") -> list[TaskRecord]:
        """Those of the main benchmark, or of one of `variants`: another horizon or width."""
        return [task for task in self.record.tasks if task.variant == variant]

    @property
    def failures(self) -> list[Cell]:
        """The cells that raised an error."""
        return [cell for cell in self.record.cells if cell.error]

    def match(self, optimizer: str, task: TaskRecord, reference: str) -> Match | None:
        """None if the reference failed on the task."""
        cells = (self.cell(name, task.name) for name in (optimizer, reference))
        return standing.match(Pair(task, *cells), self.settings)

    def pairs(self, optimizer: str, reference: str | None = None, variant: str = "") -> list[Pair]:
        """For each task, an optimizer's cell and a reference's, by default the first's."""
        names = optimizer, reference or self.record.references[0]
        return [Pair(t, *(self.cell(n, t.name) for n in names)) for t in self.tasks(variant)]

    def standing(self, optimizer: str, reference: str | None = None, variant: str = "") -> Standing:
        """An optimizer's speed-ups and gaps in score over a reference, by default the first."""
        reference = reference or self.record.references[0]
        self._check_label(optimizer)
        if reference not in self.record.references:
            raise unknown("reference in these results:", reference, self.record.references)
        key = optimizer, reference, variant
        if key not in self._standings:
            self._standings[key] = standing.stand(optimizer, self.pairs(*key), self.settings)
        return self._standings[key]

    def ranking(self, reference: str | None = None, variant: str = "") -> list[Standing]:
        """Best first: by speed-up if every task has one, and else by the gap in score."""
        sign = -1 if self.settings.metric.startswith("-") else 1

        def place(one: Standing) -> tuple[float, ...]:
            keys = np.nan_to_num([-one.speedup, sign * one.gap.ratio], nan=np.inf)
            # Or one that overfits would gain by the very tasks that are left out.
            return tuple(keys[::-1] if one.saturated else keys)

        standings = [self.standing(name, reference, variant) for name in self.optimizers]
        return sorted(standings, key=place)


def _pooled(members: list[Cell]) -> Cell:
    """One cell with the runs of all. It has failed if any of them has."""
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
    """One set of results from several, if they were measured alike and form a full table."""
    if not paths:
        raise MetaoptError("Give at least one benchmark folder.")
    records = [Results.read(path).record for path in paths]
    return Results(merging.merged(paths, records))
