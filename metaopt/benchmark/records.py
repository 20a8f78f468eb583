"""What a benchmark measures, as it is stored in `results.json`. Non-finite values are null."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pydantic

from metaopt._config import specs
from metaopt._util.errors import MetaoptError
from metaopt.baselines.spaces import Setting
from metaopt.benchmark.settings import Settings

FORMAT_VERSION = 2

Value = float | None


def stored(value: float) -> Value:
    return value if math.isfinite(value) else None


def signed(values: Any, settings: Settings) -> np.ndarray:
    """Scores in which lower is better, and a diverged run is infinite."""
    scores = np.array(values, float) * (-1 if settings.metric.startswith("-") else 1)
    return np.where(np.isfinite(scores), scores, np.inf)


def score_name(settings: Settings) -> str:
    return f"{settings.split}/{settings.metric.lstrip('-')}"


def differences(one: object, other: object, keys: Iterable[str]) -> list[str]:
    return [
        f"{key} is {getattr(one, key)!r}, not {getattr(other, key)!r}"
        for key in keys
        if getattr(one, key) != getattr(other, key)
    ]


class TrialRecord(pydantic.BaseModel):
    tuned: dict[str, Setting]
    score: Value


class Round(pydantic.BaseModel):
    """Trials that ran together, as the cache holds them."""

    trials: list[TrialRecord]


class Outcome(pydantic.BaseModel):
    """An optimizer on a task at one step budget."""

    steps: int
    tuned: dict[str, Setting]
    trials: list[TrialRecord]
    curve_steps: list[int]
    curves: dict[str, list[list[Value]]]
    """From `split/metric` to a row for each seed."""

    def finals(self, name: str) -> list[Value]:
        return [row[-1] for row in self.curves[name]]

    def scores(self, settings: Settings) -> np.ndarray:
        """The final score for each seed. A run whose loss is not finite has failed."""
        failed = [loss is None for loss in self.finals(f"{settings.split}/loss")]
        return np.where(failed, np.inf, signed(self.finals(score_name(settings)), settings))


class Timing(pydantic.BaseModel):
    """A training step of one run on one device."""

    step_seconds: pydantic.PositiveFloat
    over_reference: pydantic.PositiveFloat
    """Its time over that of the first reference that works on the task, timed in turns."""


class Cell(pydantic.BaseModel):
    """An optimizer on a task."""

    optimizer: str
    task: str
    name: str = ""
    """The optimizer's class and settings, with the tuned ones at their chosen values."""
    gradients_per_step: int = 1
    state_bytes: int = 0
    outcome: Outcome | None = None
    timing: Timing | None = None
    other_budgets: list[Outcome] = []
    """For a reference: retuned runs of other lengths."""
    misdeclared: dict[int, Outcome] = {}
    """From a wrong `num_steps` to the runs that were told it."""
    error: str | None = None
    member: int = 0
    """Which of the weights that share this label, such as several meta-training seeds."""
    spec: str | None = None
    """None for an object, and in format 1."""
    weights_digest: str = ""
    """Of theta."""
    definition: str = ""
    """A hash of the optimizer's options and search space, which is the same on any machine."""
    program: str = ""
    """A hash of the programs behind `outcome`. It changes with the version of JAX too."""
    reused_from: str | None = None

    @property
    def key(self) -> tuple[str, int, str]:
        return self.optimizer, self.member, self.task


class TaskRecord(pydantic.BaseModel):
    name: str
    steps: int
    parameters: int
    data_digest: str
    fingerprint: str
    variant: str = ""
    """Empty for the main benchmark; else the other horizon or width."""
    description: str = ""
    """The line on its rows, target and model."""
    stream_digest: str = ""
    """Of the streamed data that `steps` steps read, if `data_digest` does not cover it."""
    layout: dict[str, Any] | None = None
    """The arguments of the `Layout` that optimizers were given."""
    facts: dict[str, float] = {}
    """Those of its `Facts` that it states."""


class Record(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    settings: Settings
    versions: dict[str, str]
    hardware: dict[str, Any]
    references: list[str]
    tasks: list[TaskRecord]
    cells: list[Cell]
    evaluation: Literal["each_row", "sampled", "mixed"] = "sampled"
    """How final validation and test scores were taken. Format 1 sampled batches on every task."""

    def spec_of(self, cell: Cell) -> str | None:
        """None for an object. Format 1 lists SPECs only in the settings, among objects' names."""
        if cell.definition:
            return cell.spec
        for spec in (*self.settings.optimizers, *self.settings.references):
            with contextlib.suppress(MetaoptError):
                if specs.label_of(spec) == cell.optimizer:
                    return spec
        return None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Record":
        names = {task.name for task in self.tasks}
        if not (self.references and self.cells and all(cell.task in names for cell in self.cells)):
            raise ValueError("its cells, tasks and references do not belong together")
        needed = {score_name(self.settings), f"{self.settings.split}/loss"}
        for cell in self.cells:
            for outcome in filter(
                None, [cell.outcome, *cell.other_budgets, *cell.misdeclared.values()]
            ):
                shape = self.settings.seeds, len(outcome.curve_steps)
                shapes = {np.array(rows, float).shape for rows in outcome.curves.values()}
                if shapes != {shape} or 0 in shape or not needed <= outcome.curves.keys():
                    raise ValueError(
                        f"the curves of {cell.optimizer} on {cell.task} are incomplete"
                    )
        return self
