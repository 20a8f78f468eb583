"""The look-up of tasks and suites by name, and their options."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

from metaopt._util.errors import MetaoptError, lookup, unknown
from metaopt.tasks import catalog, checks
from metaopt.tasks.augmentation import Augmentation, augment
from metaopt.tasks.base import TaskFamily
from metaopt.tasks.real import catalog as real

_AUGMENTATIONS = [field.name for field in dataclasses.fields(Augmentation)]
_BUILT_IN_OPTIONS = ("width", "batch_size", "varied", "rescaling")


def names() -> list[str]:
    """The names of the built-in tasks.

    Examples:
        >>> from metaopt import tasks
        >>> "digits_mlp" in tasks.names()
        True
    """
    return list(catalog.TASKS)


def suite_names() -> list[str]:
    """The names of the built-in suites.

    Examples:
        >>> from metaopt import tasks
        >>> tasks.suite_names()[:4]
        ['quick', 'meta_train', 'meta_valid', 'held_out']
    """
    return list(catalog.SUITES)


def get(name: str, /, **options: Any) -> TaskFamily:
    """A built-in task. Its data is loaded when it is first used.

    Args:
        name: One of `names()`, in any letter case.
        **options: `width` (a factor on hidden sizes), `batch_size`, `varied` (whether
            meta-training samples members), and the limits of `augment`. For a task of
            `real_valid` or `real_test`, also `scale`, which enlarges model, batch and budget.
            For one of `meta_train@2`, `rescaling`: the most by which its weights are rescaled.

    Examples:
        >>> from metaopt import tasks
        >>> tasks.get("digits_mlp", width=2).name
        'digits_mlp:width=2'
    """
    family, name = lookup("task", name, catalog.TASKS), name.strip().lower()
    if name in real.SCALABLE:
        return configure(real.at_scale(name, options.get("scale", 1)), name, options, ["scale"])
    return configure(family, name, options)


def suite(name: str, /, **options: Any) -> list[TaskFamily]:
    """The tasks of a built-in suite.

    Args:
        name: One of `suite_names()`, which is its version 1, or `name@version`.
        **options: Those of `get`, for every task.

    Examples:
        >>> from metaopt import tasks
        >>> [task.name for task in tasks.suite("quick")]
        ['digits_mlp', 'teacher_mlp', 'china_autoencoder']
    """
    name, _, version = name.partition("@")
    lookup("suite", name, catalog.SUITES)
    prefix = f"{name.strip().lower()}@"
    if (members := catalog.VERSIONS.get(prefix + (version or "1"))) is None:
        known = [key.removeprefix(prefix) for key in catalog.VERSIONS if key.startswith(prefix)]
        raise MetaoptError(f"{name} has no version {version}; it has {', '.join(known)}.")
    return [get(member, **options) for member in members]


def check_options(name: str, options: Iterable[str], own: Iterable[str]) -> None:
    """An option must be one of the task's `own`, or a limit of `augment`."""
    known = [*own, *_AUGMENTATIONS]
    for key in options:
        if key not in known:
            raise unknown(f"option of the task {name}:", key, known)


def configure(family: Any, name: str, options: dict[str, Any], used: Iterable[str] = ()) -> Any:
    """A copy of `family` with `options`, named after them. Those in `used` are applied already."""
    is_built_in = isinstance(family, catalog.BuiltIn)
    own = [key for key in _BUILT_IN_OPTIONS if is_built_in and hasattr(family, key)]
    check_options(name, options, [*own, *used])
    if options:
        name += ":" + ",".join(f"{key}={value}" for key, value in sorted(options.items()))
    changes = {key: options[key] for key in own if key in options and key not in used}
    family = dataclasses.replace(family, **changes) if changes else copy.copy(family)
    object.__setattr__(family, "name", name)  # the copy may be of a frozen dataclass
    if "width" in changes:
        checks.check_size(family)
    limits = {key: options[key] for key in _AUGMENTATIONS if key in options}
    return augment(family, **limits) if limits else family
