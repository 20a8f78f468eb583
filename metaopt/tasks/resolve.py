"""Turns a SPEC into the tasks that it names."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

from metaopt._config import specs, user_code
from metaopt._util import files
from metaopt._util.errors import MetaoptError, unknown
from metaopt.tasks import from_files, registry
from metaopt.tasks.base import Task, TaskFamily
from metaopt.tasks.checks import check_shapes


def families_of(sources: Iterable[files.PathLike | TaskFamily]) -> list[TaskFamily]:
    """Returns the families, with their data loaded and their shapes checked."""
    families: list[TaskFamily] = []
    for source in sources:
        if isinstance(source, TaskFamily):
            families.append(source)
        elif isinstance(source, str | os.PathLike):
            families += from_spec(os.fspath(source))
        else:
            raise MetaoptError(f"A task must be a SPEC or a tasks.TaskFamily; got {source!r}.")
    names = [family.name for family in families]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise MetaoptError(
            f"The task {twice!r} is given twice. Give each task, or its file, its own name."
        )
    for family in families:
        check_shapes(family)
    return families


def from_spec(spec: str) -> list[TaskFamily]:
    """Returns the tasks that a SPEC names, as `--tasks` reads it.

    Args:
        spec: A task, a suite, `file.py:object`, a table, an `.npz` or a text file, and then any
            options, as in `houses.csv:target=price,batch_size=32`. If the object is a function or
            a class, it is called with the options that it names, as in `my.py:make:width=128`.

    Examples:
        >>> from metaopt import tasks
        >>> [task.name for task in tasks.from_spec("quadratic:gradient_noise=0.1")]
        ['quadratic:gradient_noise=0.1']
    """
    target, options = specs.parse(spec)
    if target.lower().partition("@")[0] in registry.suite_names():
        return registry.suite(target, **options)
    if target.lower() in registry.names():
        return [registry.get(target, **options)]
    if source := specs.python_file(target):
        return _from_python(target, source.name + target.rpartition(".py")[2], options)
    path = files.expand(target)
    if os.path.isfile(path):
        return [from_files.from_file(path, options)]
    if os.path.isdir(path):
        raise MetaoptError(f"{target} is a folder, and a task is a file.")
    if path.suffix or len(path.parts) > 1:
        raise MetaoptError(f"There is no task file {target!r}.")
    raise unknown("task or suite", target, [*registry.names(), *registry.suite_names()])


def _from_python(target: str, label: str, options: dict[str, Any]) -> list[TaskFamily]:
    found, own = user_code.load_object(target, "task"), {}
    if callable(found) and not isinstance(found, TaskFamily):
        parameters = inspect.signature(found).parameters
        own = {key: value for key, value in options.items() if key in parameters}
        try:
            found = found(**own)
        except Exception as error:  # it is anyone's code
            cause = "" if isinstance(error, MetaoptError) else f"{type(error).__name__}: "
            raise MetaoptError(f"Calling {target} failed: {cause}{error}") from error
    members = list(found) if isinstance(found, list | tuple) else [found]
    if not members or not all(isinstance(member, TaskFamily) for member in members):
        raise MetaoptError(
            f"{target} gives a {type(found).__name__}, not a task or a list of tasks. "
            "Make one with metaopt.tasks.from_arrays."
        )
    return [
        registry.configure(member, label if member.name == Task.name else member.name, options, own)
        for member in members
    ]
