"""Training problems: built-in families and suites, and the user's own."""

from metaopt._rules.facts import Facts
from metaopt.tasks.arrays import from_arrays
from metaopt.tasks.augmentation import augment
from metaopt.tasks.base import Task, TaskFamily
from metaopt.tasks.description import describe
from metaopt.tasks.registry import get, names, suite, suite_names
from metaopt.tasks.resolve import from_spec

__all__ = [
    "Facts",
    "Task",
    "TaskFamily",
    "augment",
    "describe",
    "from_arrays",
    "from_spec",
    "get",
    "names",
    "suite",
    "suite_names",
]
