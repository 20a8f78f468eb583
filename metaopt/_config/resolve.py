"""From SPECs to the objects that they name."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from metaopt import estimators, learned, tasks
from metaopt._config import specs, user_code
from metaopt._util import files
from metaopt._util.errors import MetaoptError, construct, unknown
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer
from metaopt.baselines import from_optax, registry
from metaopt.learned import versions, weights
from metaopt.tasks import from_files
from metaopt.tasks.checks import check_shapes
from metaopt.tasks.registry import configure

_RATE_OPTIONS = {"learning_rate", "times", "lrs", "schedule.lrs"}


@dataclasses.dataclass(frozen=True)
class NamedOptimizer:
    """What an optimizer's SPEC names. Just one of `ready`, `name` and `architecture` is set."""

    label: str
    """Its name in results: the SPEC's option `label`, or else the SPEC."""
    ready: Optimizer | None = None
    """One with nothing left to choose: the user's own, or a baseline whose rate is given."""
    name: str | None = None
    """A baseline whose rate is left open, so that a benchmark tunes it."""
    architecture: LearnedOptimizer | None = None
    theta: Tree = None
    """The stored weights of `architecture`, or fresh ones."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """With `name`, every option. With `architecture`, those of the wrappers."""

    def build(self) -> Optimizer:
        """The optimizer, untuned: what the SPEC leaves open has its default."""
        if self.ready is not None:
            return self.ready
        if self.architecture is not None:
            return registry.wrap(self.architecture.opt_fn(self.theta), self.options)
        return registry.get(str(self.name), **self.options)


def canonical(spec: str) -> str:
    """One spelling for SPECs that mean the same. A path keeps its letter case."""
    target, options = specs.parse(spec)
    if target.replace("_", "").replace("@", "").isalnum() and not os.path.exists(target):
        target = target.lower()
    return specs.write(target, options)


def label_of(spec: str) -> str:
    return str(specs.parse(spec).options.get("label") or canonical(spec))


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
        elif isinstance(source, str | os.PathLike):
            families += task_spec(os.fspath(source))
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


def task_spec(spec: str) -> list[tasks.TaskFamily]:
    """A suite, a built-in task, `file.py:object` or a data file."""
    target, options = specs.parse(spec)
    if target.lower().partition("@")[0] in tasks.suite_names():
        return tasks.suite(target, **options)
    if target.lower() in tasks.names():
        return [tasks.get(target, **options)]
    if source := specs.python_file(target):
        found = user_code.load_object(target, "task")
        members = list(found) if isinstance(found, list | tuple) else [found]
        if not members or not all(isinstance(member, tasks.TaskFamily) for member in members):
            raise MetaoptError(
                f"{target} is a {type(found).__name__}, not a task or a list of tasks. "
                "Make one with metaopt.tasks.from_arrays."
            )
        label = source.name + target.rpartition(".py")[2]
        return [
            configure(member, label if member.name == tasks.Task.name else member.name, options)
            for member in members
        ]
    path = files.expand(target)
    if os.path.isfile(path):
        return [from_files.from_file(path, options)]
    if os.path.isdir(path):
        raise MetaoptError(f"{target} is a folder, and a task is a file.")
    if path.suffix or len(path.parts) > 1:
        raise MetaoptError(f"There is no task file {target!r}.")
    raise unknown("task or suite", target, [*tasks.names(), *tasks.suite_names()])


def user_object(spec: specs.Spec, default_name: str, kinds: tuple[type, ...]) -> Any:
    """The user's instance, or their class or factory called with the SPEC's options."""
    found = user_code.load_object(spec.target, default_name)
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


def optimizer(
    source: files.PathLike | Optimizer,
    values: Mapping[str, Any] | None = None,
    is_rate_open: bool = False,
) -> NamedOptimizer:
    """A baseline, an architecture, `pretrained`, a weight file, a run's folder or `file.py`.

    `values`, which may be traced, replace options of the SPEC. With `is_rate_open`, a baseline's
    `learning_rate` is one that a benchmark will choose.
    """
    if isinstance(source, Optimizer):
        return NamedOptimizer(source.name, ready=source)
    if not isinstance(source, str | os.PathLike):
        raise MetaoptError(f"An optimizer must be a SPEC or a base.Optimizer; got {source!r}.")
    target, options = specs.parse(os.fspath(source))
    label = label_of(os.fspath(source))
    options = {key: value for key, value in options.items() if key != "label"} | dict(values or {})
    name, known = target.lower(), [*registry.all_names(), *learned.names(), "pretrained"]
    is_name = name in known or versions.file_named(name)
    if is_name and (Path(target) / weights.FILE_NAME).exists():
        raise MetaoptError(
            f"{target!r} is both an optimizer's name and a run's folder here. Write ./{target} for "
            "the run, or rename the folder."
        )
    if name in registry.all_names():
        if options.keys() & _RATE_OPTIONS and not is_rate_open:
            return NamedOptimizer(label, ready=registry.get(name, **options))
        return NamedOptimizer(label, name=name, options=options)
    options, wrapping = registry.split_wrapper_options(options)
    spec = specs.Spec(target, options)
    if name in learned.names():
        found = learned.get(target, **options)
    elif specs.python_file(target):
        found = user_object(spec, "optimizer", (Optimizer, LearnedOptimizer))
    elif is_weights(target):
        found, theta, _ = stored_weights(spec)
        return NamedOptimizer(label, architecture=found, theta=theta, options=wrapping)
    else:
        from_optax.refuse_unsupported(name)
        raise unknown("optimizer", target, known)
    if isinstance(found, Optimizer):
        return NamedOptimizer(label, ready=registry.wrap(found, wrapping))
    theta = jax.jit(found.init)(jax.random.key(0))
    return NamedOptimizer(label, architecture=found, theta=theta, options=wrapping)


def is_weights(target: str) -> bool:
    path = files.expand(target)
    return bool(versions.file_named(target) or path.exists() or path.suffix or path.parts[1:])


def stored_weights(spec: specs.Spec, architecture: Any = None) -> weights.Weights:
    """A weight file, a run's folder or `pretrained`. `architecture=my.py:Class` gives the class."""
    options = dict(spec.options)
    if (target := options.pop("architecture", None)) is not None:
        architecture = user_code.load_object(str(target), "optimizer")
    return weights.read_named(spec.target, architecture, options)


def pinned(spec: str, version: int) -> str:
    """With `pretrained@version` for the shipped optimizer's bare name or that version's file."""
    target, options = specs.parse(spec)
    if versions.is_open(target) or target == str(versions.FILES[version]):
        return specs.write(f"pretrained@{version}", options)
    return spec


def estimator(source: str | estimators.Estimator, **defaults: Any) -> estimators.Estimator:
    """`defaults` fill the options that the estimator has and the SPEC does not set."""
    if isinstance(source, estimators.Estimator):
        return source
    spec = specs.parse(source)
    if is_users := specs.python_file(spec.target):
        factory = user_code.load_object(spec.target, "estimator")
    else:
        factory = type(estimators.get(spec.target))
    accepted = inspect.signature(factory).parameters if callable(factory) else ()
    options = {key: value for key, value in defaults.items() if key in accepted} | spec.options
    if is_users:
        return user_object(spec._replace(options=options), "estimator", (estimators.Estimator,))
    return estimators.get(spec.target, **options)
