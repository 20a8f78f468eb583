"""From SPECs to the objects that they name."""

import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from metaopt import estimators, learned, tasks
from metaopt._config import specs
from metaopt._util import files
from metaopt._util.errors import MetaoptError, construct
from metaopt.base import LearnedOptimizer
from metaopt.learned import weights
from metaopt.tasks.checks import check_shapes


def canonical(spec: str) -> str:
    """One spelling for SPECs that mean the same. A path keeps its letter case."""
    target, options = specs.parse(spec)
    if target.replace("_", "").replace("@", "").isalnum() and not Path(target).exists():
        target = target.lower()
    listed = ",".join(f"{key}={specs.write_value(value)}" for key, value in sorted(options.items()))
    return f"{target}:{listed}" if listed else target


def split_objects(
    overrides: dict[str, Any], single: set[str], listed: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """For keys that take an object in place of a SPEC: what was given, and what settings record."""
    given, recorded = {}, dict(overrides)
    for key in single & overrides.keys():
        given[key], recorded[key] = overrides[key], _label(overrides[key])
    for key in listed & overrides.keys():
        value = overrides[key]
        is_many = isinstance(value, Iterable) and not isinstance(value, str)
        given[key] = list(value) if is_many else [value]
        recorded[key] = list(map(_label, given[key]))
    return given, recorded


def _label(source: Any) -> Any:
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if isinstance(source, estimators.Estimator):
        return repr(source)
    return getattr(source, "label", None) or getattr(source, "name", source)


def task_families(sources: Iterable[files.PathLike | tasks.TaskFamily]) -> list[tasks.TaskFamily]:
    """The families, with their data loaded and their shapes checked."""
    families: list[tasks.TaskFamily] = []
    for source in sources:
        if isinstance(source, tasks.TaskFamily):
            families.append(source)
        else:
            families += tasks.from_spec(os.fspath(source))
    names = [family.name for family in families]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise MetaoptError(
            f"The task {twice!r} is given twice. Give each task, or its file, its own name."
        )
    for family in families:
        check_shapes(family)
    return families


def user_object(spec: specs.Spec, default_name: str, kinds: tuple[type, ...]) -> Any:
    """The user's instance, or their class or factory called with the SPEC's options."""
    found = specs.load_object(spec.target, default_name)
    if inspect.isclass(found) or inspect.isfunction(found):
        found = construct(spec.target, found, spec.options)
    elif spec.options:
        raise MetaoptError(f"{spec.target} is an instance, so it takes no options.")
    if not isinstance(found, kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise MetaoptError(f"{spec.target} is a {type(found).__name__}; expected a {expected}.")
    return found


def architecture(source: str | LearnedOptimizer) -> LearnedOptimizer:
    if isinstance(source, LearnedOptimizer):
        return source
    spec = specs.parse(source)
    if specs.python_file(spec.target):
        return user_object(spec, "optimizer", (LearnedOptimizer,))
    return learned.get(spec.target, **spec.options)


def is_weights(target: str) -> bool:
    path = Path(target).expanduser()
    return target.lower() == "pretrained" or path.exists() or bool(path.suffix or path.parts[1:])


def stored_weights(spec: specs.Spec, architecture: Any = None) -> weights.Weights:
    """A weight file, a run's folder or `pretrained`. `architecture=my.py:Class` gives the class."""
    options = dict(spec.options)
    if (target := options.pop("architecture", None)) is not None:
        architecture = specs.load_object(str(target), "optimizer")
    path = weights.PRETRAINED if spec.target.lower() == "pretrained" else spec.target
    return weights.read(path, architecture, **options)


def estimator(source: str | estimators.Estimator, **defaults: Any) -> estimators.Estimator:
    """`defaults` fill the options that the estimator has and the SPEC does not set."""
    if isinstance(source, estimators.Estimator):
        return source
    spec = specs.parse(source)
    if is_users := specs.python_file(spec.target):
        factory = specs.load_object(spec.target, "estimator")
    else:
        factory = type(estimators.get(spec.target))
    accepted = inspect.signature(factory).parameters if callable(factory) else ()
    options = {key: value for key, value in defaults.items() if key in accepted} | spec.options
    if is_users:
        return user_object(spec._replace(options=options), "estimator", (estimators.Estimator,))
    return estimators.get(spec.target, **options)
