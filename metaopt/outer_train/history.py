"""What a run has shown: its gain over the starting weights, and its verdict. `history.json`."""

from typing import Literal, Self

import numpy as np
import pydantic
import scipy.special

from metaopt._util import files
from metaopt._util.errors import MetaoptError

FORMAT_VERSION = 1
FILE_NAME = "history.json"
_MOST_BYTES = 256 << 20
_DIVERGENCE_PENALTY = 3.0


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class Gain(_Record):
    """The start's final score less another theta's, on the same episodes. Above 0 is better.

    For a positive loss it is a difference of logs, so 0.1 is a loss about 10% lower.
    """

    mean: float
    low: float
    high: float
    """With `low`, a 95% interval over seeds."""

    @classmethod
    def of(cls, start: np.ndarray, scores: np.ndarray) -> Self:
        """From scores by family and seed. A run that diverged loses to its partner by a penalty."""
        was_sound, is_sound = np.isfinite(start), np.isfinite(scores)
        gains = _DIVERGENCE_PENALTY * (1.0 * is_sound - was_sound)
        np.subtract(start, scores, out=gains, where=was_sound & is_sound)
        by_seed = gains.mean(0)
        mean, seeds = by_seed.mean(), len(by_seed)
        margin = scipy.special.stdtrit(seeds - 1, 0.975) * by_seed.std(ddof=1) / np.sqrt(seeds)
        return cls(mean=mean, low=mean - margin, high=mean + margin)

    def __str__(self) -> str:
        return f"{self.mean:+.3f} +/- {self.high - self.mean:.3f}"


class TaskResult(_Record):
    """One family's part of a comparison."""

    gain: Gain
    start: float | None
    trained: float | None
    """The median final loss or metric, as `start` is. None if most runs diverged."""


class Evaluation(_Record):
    """A point of the curve. All use the same seeds."""

    step: int
    seconds: float
    """Of meta-training so far."""
    own_seconds: float
    """What this evaluation took."""
    gain: Gain
    tasks: dict[str, TaskResult]
    signal_to_noise: float | None


class Verdict(_Record):
    """How the best weights that a run found compare with its start, on seeds that chose neither.

    Examples:
        >>> import metaopt
        >>> result = metaopt.train(
        ...     optimizer="learnable_sgd", tasks="ackley", outer_steps=1, out="runs/verdict"
        ... )
        >>> result.verdict.outcome in ("better", "worse", "no different")
        True
    """

    outcome: Literal["better", "worse", "no different"]
    """Whether the gain's interval lies above 0, below it, or around it."""
    gain: Gain
    """Its `mean`, and a 95% interval from `low` to `high`. For a loss, 0.1 is about 10% less."""
    test_gain: Gain | None
    """The same on the test split, if the tasks have one. It chooses nothing."""
    tasks: dict[str, TaskResult]
    """Each family's `gain`, and its median final value for the `start` and the `trained`."""
    score: str
    """What was compared, such as `valid loss`."""
    seeds: int
    """Episodes of each family."""
    step: int
    """The outer step of the weights that were compared."""
    kept_step: int
    """The same, or 0 if they gained nothing and the start is kept."""
    last_step: int
    """The run's length."""
    advice: str
    """What to try next."""

    @property
    def headline(self) -> str:
        return f"{self.outcome} {'from' if self.outcome == 'no different' else 'than'} the start"

    @property
    def summary(self) -> str:
        kept = "those weights" if self.kept_step else "the starting weights"
        on_test = f", and {self.test_gain} on the test rows" if self.test_gain else ""
        return (
            f"The best outer step, {self.step} of {self.last_step}, gains {self.gain} in final "
            f"{self.score}{on_test} (95%, {self.seeds} fresh seeds). The run keeps {kept}."
        )

    def __str__(self) -> str:
        tasks = (f"  {n}: {number(t.start)} -> {number(t.trained)}" for n, t in self.tasks.items())
        return "\n".join(
            [f"Verdict: {self.headline}.", self.summary, *tasks, f"Next: {self.advice}"]
        )


class History(_Record):
    format_version: int = FORMAT_VERSION
    evaluations: list[Evaluation] = []
    verdict: Verdict | None = None
    """None until the run has ended."""

    @classmethod
    def read(cls, path: files.PathLike) -> Self:
        try:
            history = cls.model_validate_json(files.read_bytes(path, "history", _MOST_BYTES))
        except pydantic.ValidationError as error:
            raise MetaoptError(f"{path} is damaged, or is from a newer metaopt.") from error
        files.check_version(path, history.format_version, FORMAT_VERSION)
        return history


def number(value: float | None) -> str:
    return "diverged" if value is None else f"{value:.4g}"
