"""Lists a benchmark's tasks, with their repeats at other horizons and widths."""

import inspect
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from metaopt._config import specs, user_code
from metaopt._util.errors import MetaoptError
from metaopt.benchmark.settings import Settings
from metaopt.tasks import TaskFamily
from metaopt.tasks.resolve import families_of


class Entry(NamedTuple):
    """A task as the benchmark runs it."""

    family: TaskFamily
    """The task."""
    settings: Settings
    """The settings, with this entry's step budget."""
    name: str
    """Its name in the results."""
    variant: str = ""
    """The other horizon or width, or nothing for the main benchmark."""


def entries(families: list[TaskFamily], sources: Sequence[Any], settings: Settings) -> list[Entry]:
    """Lists the main benchmark first. `families` are the tasks that `sources` name."""
    found = [Entry(family, settings, family.name) for family in families]
    for steps in dict.fromkeys(settings.horizons):
        other, variant = settings.model_copy(update={"steps": steps}), f"{steps} steps"
        found += [
            Entry(family, other, f"{family.name} ({variant})", variant) for family in families
        ]
    for factor in dict.fromkeys(settings.widths):
        wide = [family for source in sources for family in _widened(source, factor)]
        variant = f"{factor:g}x width"
        for family, wider in zip(families, wide, strict=True):
            found.append(Entry(wider, settings, f"{family.name} ({variant})", variant))
    return found


def _widened(source: Any, factor: float) -> list[TaskFamily]:
    if isinstance(source, TaskFamily):
        return families_of([_rebuilt(source, factor)])
    target, options = specs.parse(os.fspath(source))
    if not specs.python_file(target):  # for a built-in task or a data file, width is a factor
        width = options.get("width", 1) * factor
        return families_of([specs.write(target, options | {"width": width})])
    found = user_code.load_object(target, "task")
    if isinstance(found, TaskFamily) or not callable(found):
        if options:
            raise MetaoptError(f"widths cannot rebuild {target} together with its options.")
        listed = found if isinstance(found, list | tuple) else [found]
        return [wider for family in listed for wider in _widened(family, factor)]
    parameter = inspect.signature(found).parameters.get("width")
    width = _times(options.get("width", parameter and parameter.default), factor, target)
    return families_of([specs.write(target, options | {"width": width})])


def _rebuilt(family: TaskFamily, factor: float) -> TaskFamily:
    """Calls the task's class again, with the arguments that it keeps as attributes."""
    names = inspect.signature(type(family)).parameters
    is_kept = "width" in names and all(hasattr(family, name) for name in names)
    arguments = {name: getattr(family, name) for name in names} if is_kept else {}
    return type(family)(
        **arguments | {"width": _times(arguments.get("width"), factor, family.name)}
    )


def _times(width: Any, factor: float, name: str) -> float:
    if not isinstance(width, int | float):
        raise MetaoptError(
            f"widths needs tasks that take a width, and {name} does not. Name a function with a "
            "width argument, as in my.py:make_task, or give your class that argument and keep each "
            "of its arguments as an attribute."
        )
    return max(round(width * factor), 1) if isinstance(width, int) else width * factor
