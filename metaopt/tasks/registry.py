"""Looks tasks and suites up by name."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from metaopt._config import specs
from metaopt._util.errors import MetaoptError, lookup, unknown
from metaopt.tasks import catalog, checks
from metaopt.tasks.augmentation import Augmentation, augment
from metaopt.tasks.base import TaskFamily
from metaopt.tasks.from_files import from_file

_AUGMENTATIONS = [field.name for field in dataclasses.fields(Augmentation)]
_BUILT_IN_OPTIONS = ("width", "batch_size", "varied")


def names() -> list[str]:
    return list(catalog.TASKS)


def suite_names() -> list[str]:
    return list(catalog.SUITES)


def get(name: str, /, **options: Any) -> TaskFamily:
    """A built-in task. Options are `width`, `batch_size`, `varied` and those of `augment`."""
    return _configure(lookup("task", name, catalog.TASKS), name.strip().lower(), options)


def suite(name: str, /, **options: Any) -> list[TaskFamily]:
    """The tasks of `name` or `name@version`, each with the options of `get`."""
    name, _, version = name.partition("@")
    members = lookup("suite", name, catalog.SUITES)
    if version not in ("", str(catalog.SUITE_VERSION)):
        raise MetaoptError(f"{name} has no version {version}; it has {catalog.SUITE_VERSION}.")
    return [get(member, **options) for member in members]


def from_spec(spec: str) -> list[TaskFamily]:
    """The tasks of a SPEC: a name, a suite, `file.py:object`, a text file or an `.npz`."""
    target, options = specs.parse(spec)
    if target.lower().partition("@")[0] in catalog.SUITES:
        return suite(target, **options)
    if target.lower() in catalog.TASKS:
        return [get(target, **options)]
    if source := specs.python_file(target):
        found = specs.load_object(target, "task")
        members = list(found) if isinstance(found, list | tuple) else [found]
        if not members or not all(isinstance(member, TaskFamily) for member in members):
            raise MetaoptError(
                f"{target} is a {type(found).__name__}, not a task or a list of tasks. "
                "Make one with metaopt.tasks.from_arrays."
            )
        label = source.name + target.rpartition(".py")[2]
        return [
            _configure(member, label if member.name == TaskFamily.name else member.name, options)
            for member in members
        ]
    path = Path(target).expanduser()
    if path.is_file():
        family = from_file(path)
        batch_size = options.get("batch_size", family.batch_size)
        configured = _configure(family, path.name, options)
        if (rows := checks.count_rows(configured.data["train"])) < batch_size:
            raise MetaoptError(
                f"{path} gives {rows} training rows, fewer than a batch of {batch_size}. "
                f"Add data, or write {path}:batch_size={rows}."
            )
        return [configured]
    if path.suffix or len(path.parts) > 1:
        raise MetaoptError(f"There is no task file {target!r}.")
    raise unknown("task or suite", target, [*catalog.TASKS, *catalog.SUITES])


def _configure(family: Any, name: str, options: dict[str, Any]) -> TaskFamily:
    is_built_in = type(family) in (catalog.Supervised, catalog.Analytic)
    own = [key for key in _BUILT_IN_OPTIONS if is_built_in and hasattr(family, key)]
    for key in options:
        if key not in (*own, *_AUGMENTATIONS):
            raise unknown(f"option of the task {name}:", key, [*own, *_AUGMENTATIONS])
    if options:
        name += ":" + ",".join(f"{key}={value}" for key, value in sorted(options.items()))
    changes = {key: options[key] for key in own if key in options}
    family = dataclasses.replace(family, **changes) if changes else copy.copy(family)
    object.__setattr__(family, "name", name)  # the copy may be of a frozen dataclass
    limits = {key: options[key] for key in _AUGMENTATIONS if key in options}
    return augment(family, **limits) if limits else family
