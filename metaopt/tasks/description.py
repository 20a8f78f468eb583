"""The line that says what a task was understood to be."""

import contextlib
import sys
from collections.abc import Iterable

from metaopt._util import processes
from metaopt.tasks.base import TaskFamily
from metaopt.tasks.checks import count_parameters


def describe(family: TaskFamily) -> str:
    """Returns one line on a task's rows, features, target, model and size. Nothing is compiled.

    `train` and `benchmark` print this line before they start, and record it with their results.

    Args:
        family: Any task or family. Its data is loaded.

    Examples:
        >>> from metaopt import tasks
        >>> print(tasks.describe(tasks.get("rosenbrock")))
        rosenbrock: the rosenbrock function, at a noisy point; 8 parameters
    """
    count = count_parameters(family)
    parts = family.summary(), f"{count:,} parameter{'s' * (count != 1)}"
    return f"{family.name}: {'; '.join(filter(None, parts))}"


def show(descriptions: Iterable[str]) -> None:
    """Prints each description once, on the main process's standard error."""
    if processes.is_main_process():
        with contextlib.suppress(BrokenPipeError):  # the first line of progress deals with it
            print(*dict.fromkeys(descriptions), sep="\n", file=sys.stderr, flush=True)
