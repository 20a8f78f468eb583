"""The schema of `history.json`: a run's gain over its starting weights, and its verdict."""

from typing import Any, Literal, NamedTuple, Self

import pydantic

from metaopt._config.settings import read_record
from metaopt._util import files

FORMAT_VERSION = 2
FILE_NAME = "history.json"
_MOST_BYTES = 256 << 20

Outcome = Literal["better", "worse", "no different"]
Rows = Literal["test rows", "rows set aside", "fresh samples", "validation rows", "training rows"]
UNSEEN_ROWS = {"test rows", "rows set aside"}
"""These rows neither trained a model nor chose theta."""


class Compute(NamedTuple):
    """What a run has used, over its whole life."""

    seconds: float = 0.0
    """The time spent in outer steps, evaluations and saving."""
    inner_steps: int = 0
    """The steps inside episodes, over all inner runs."""


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class Gain(_Record):
    """The start's final score less another theta's, on the same episodes. Above 0 is better.

    For a positive loss it is a difference of logs, so 0.1 is a loss about 10% lower.
    """

    mean: float
    """The mean over tasks and seeds."""
    low: float
    """The lower end of a 95% interval."""
    high: float
    """The upper end of that interval."""

    def __str__(self) -> str:
        return f"{self.mean:+.3f} +/- {self.high - self.mean:.3f}"


class TaskResult(_Record):
    """One family's part of a comparison."""

    gain: Gain
    """The gain on this family alone."""
    start: float | None
    """The start's median final loss or metric. It is None if most runs diverged."""
    trained: float | None
    """The same for the trained weights."""


class Evaluation(_Record):
    """A point of the curve. All points use the same seeds, and the rows of the objective."""

    step: int
    """The outer step."""
    seconds: float
    """The time that meta-training had taken."""
    own_seconds: float
    """The time that this evaluation took."""
    gain: Gain
    """The gain over the start. Its interval counts the seeds' error alone."""
    tasks: dict[str, TaskResult]
    """Each family's result."""
    signal_to_noise: float | None
    """The meta-gradient's signal-to-noise ratio. A single pair gives none."""


class Verdict(_Record):
    """How a run's best weights compare with its start, on seeds and rows that chose neither.

    Examples:
        >>> import metaopt
        >>> result = metaopt.train(
        ...     optimizer="learnable_sgd", tasks="ackley", outer_steps=1, out="runs/verdict"
        ... )
        >>> result.verdict.outcome in ("better", "worse", "no different")
        True
    """

    outcome: Outcome
    """It is `no different` unless the interval excludes 0 and the gain or loss exceeds 1%."""
    gain: Gain
    """It has a `mean`, and a 95% interval from `low` to `high` that counts the sampling error of
    seeds and of held-out rows. For a loss, 0.1 is about 10% less."""
    test_gain: Gain | None
    """The gain on test rows, or on rows set aside. It is None unless every task has some."""
    rows: list[Rows]
    """The kinds of rows on which `gain` was measured."""
    tasks: dict[str, TaskResult]
    """Each family's `gain`, and its median final value for the `start` and the `trained`."""
    score: str
    """What meta-training optimised, such as `valid loss`."""
    seeds: int
    """The number of episodes of each family."""
    step: int
    """The outer step of the weights that were compared."""
    kept_step: int
    """The same step, or 0 if those weights gained nothing and the start is kept."""
    last_step: int
    """The run's length."""
    advice: str
    """What to try next."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        """Such a verdict measured its gain on the rows of the objective."""
        if not isinstance(stored, dict):
            return stored
        is_valid = str(stored.get("score")).startswith("valid")
        return {"rows": ["validation rows" if is_valid else "training rows"]} | stored

    @property
    def headline(self) -> str:
        return f"{self.outcome} {'from' if self.outcome == 'no different' else 'than'} the start"

    @property
    def summary(self) -> str:
        kept = "those weights" if self.kept_step else "the starting weights"
        also = (
            f", and {self.test_gain} on test rows"
            if self.test_gain not in (None, self.gain)
            else ""
        )
        return (
            f"The best outer step, {self.step} of {self.last_step}, gains {self.gain} in final "
            f"{self.score.partition(' ')[2]} on {' and '.join(self.rows)}{also} (95%, {self.seeds} "
            f"fresh seeds). The run keeps {kept}."
        )

    def __str__(self) -> str:
        tasks = (f"  {n}: {number(t.start)} -> {number(t.trained)}" for n, t in self.tasks.items())
        return "\n".join(
            [f"Verdict: {self.headline}.", self.summary, *tasks, f"Next: {self.advice}"]
        )


class History(_Record):
    """What a run has shown so far."""

    format_version: int = FORMAT_VERSION
    """The version of this schema."""
    evaluations: list[Evaluation] = []
    """The points of the curve, in order."""
    verdict: Verdict | None = None
    """It is None until the run has ended."""

    @classmethod
    def read(cls, path: files.PathLike) -> Self:
        return read_record(cls, path, "history", _MOST_BYTES, FORMAT_VERSION)


def number(value: float | None) -> str:
    return "diverged" if value is None else f"{value:.4g}"
