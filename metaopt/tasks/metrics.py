"""The quantity that a run or a benchmark optimises, and its direction."""

from collections.abc import Iterable
from typing import NamedTuple

from metaopt._util.errors import MetaoptError, unknown
from metaopt.tasks.base import TaskFamily
from metaopt.tasks.checks import check_shapes


class Metric(NamedTuple):
    """The loss or one of a task's metrics. Its `str` is the form that settings store."""

    name: str = "loss"
    """The name that the task gives it."""
    maximise: bool = False
    """Whether higher values are better."""

    @staticmethod
    def parse(text: str) -> "Metric":
        """Reads a stored setting. `max:name` and `-name` maximise, and the rest minimises."""
        name = text.removeprefix("-").removeprefix("max:").removeprefix("min:")
        return Metric(name, maximise=text.startswith(("-", "max:")))

    @staticmethod
    def resolve(text: str, families: Iterable[TaskFamily]) -> "Metric":
        """Reads what a user asked for. A bare name takes the direction that the tasks declare."""
        metric, directions = Metric.parse(text), set()
        if metric == Metric():
            return metric
        for family in families:
            if metric.name not in (known := ["loss", *check_shapes(family)]):
                raise unknown(f"metric of {family.name}:", metric.name, known)
            declared = family.representative().higher_is_better
            directions.add({name.lower(): x for name, x in declared.items()}.get(metric.name))
        if text != metric.name:
            return metric
        if directions not in ({True}, {False}):
            raise MetaoptError(
                f"Is a higher {text} better, or a lower one? Set metric (--metric) to max:{text} "
                f"or min:{text}, or declare it in the task's higher_is_better."
            )
        return metric._replace(maximise=directions == {True})

    @property
    def sign(self) -> int:
        """The factor that turns a value into a score, of which lower is better."""
        return -1 if self.maximise else 1

    @property
    def heading(self) -> str:
        """The name with its direction, for tables and figures."""
        if self == Metric():
            return self.name
        return f"{self.name} ({'higher' if self.maximise else 'lower'} is better)"

    def __str__(self) -> str:
        return self.name if self == Metric() else f"{'max' if self.maximise else 'min'}:{self.name}"
