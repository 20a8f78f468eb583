"""Turns a SPEC into the optimizer, architecture or stored weights that it names."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from metaopt import learned
from metaopt._config import specs, user_code
from metaopt._util import files
from metaopt._util.errors import MetaoptError, unknown
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer
from metaopt.baselines import from_optax, registry
from metaopt.learned import versions, weights

_RATE_OPTIONS = {"learning_rate", "times", "lrs", "schedule.lrs"}


@dataclasses.dataclass(frozen=True)
class NamedOptimizer:
    """The optimizer that a SPEC names. Just one of `ready`, `name` and `architecture` is set."""

    label: str
    """Its name in results, which is the SPEC's option `label` or else the SPEC."""
    ready: Optimizer | None = None
    """An optimizer with nothing left to choose: the user's own, or a baseline with a rate."""
    name: str | None = None
    """The name of a baseline whose rate is left open, so that a benchmark tunes it."""
    architecture: LearnedOptimizer | None = None
    """A learned architecture."""
    theta: Tree = None
    """The stored weights of `architecture`, or fresh ones."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A baseline's options, or those of the wrappers around a learned optimizer."""
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The record of how the stored weights were made."""

    def build(self) -> Optimizer:
        """Returns the untuned optimizer, with defaults for what the SPEC leaves open."""
        if self.ready is not None:
            return self.ready
        if self.architecture is not None:
            stored = weights.Weights(self.architecture, self.theta, self.provenance)
            return registry.wrap(stored.optimizer(), self.options)
        return registry.get(str(self.name), **self.options)


def architecture(source: str | LearnedOptimizer) -> LearnedOptimizer:
    """Returns a built-in architecture by name, or the user's own from `file.py`."""
    if isinstance(source, LearnedOptimizer):
        return source
    spec = specs.parse(source)
    if specs.python_file(spec.target):
        return user_code.user_object(spec, "optimizer", (LearnedOptimizer,))
    return learned.get(spec.target, **spec.options)


def optimizer(
    source: files.PathLike | Optimizer,
    values: Mapping[str, Any] | None = None,
    is_rate_open: bool = False,
) -> NamedOptimizer:
    """Finds a baseline, an architecture, `pretrained`, a weight file, a run or `file.py`.

    `values`, which may be traced, replace options of the SPEC. With `is_rate_open`, a baseline's
    `learning_rate` is one that a benchmark will choose.
    """
    if isinstance(source, Optimizer):
        return NamedOptimizer(source.name, ready=source)
    if not isinstance(source, str | os.PathLike):
        raise MetaoptError(f"An optimizer must be a SPEC or a base.Optimizer; got {source!r}.")
    target, options = specs.parse(os.fspath(source))
    label = specs.label_of(os.fspath(source))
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
        found = user_code.user_object(spec, "optimizer", (Optimizer, LearnedOptimizer))
    elif is_weights(target):
        return NamedOptimizer(label, options=wrapping, **stored_weights(spec)._asdict())
    else:
        from_optax.refuse_unsupported(name)
        raise unknown("optimizer", target, known)
    if isinstance(found, Optimizer):
        return NamedOptimizer(label, ready=registry.wrap(found, wrapping))
    theta = jax.jit(found.init)(jax.random.key(0))
    return NamedOptimizer(label, architecture=found, theta=theta, options=wrapping)


def runs_code(spec: str) -> bool:
    """Whether resolving this SPEC may run a Python file, or the source in a weight file."""
    target, options = specs.parse(spec)
    return bool(specs.python_file(target) or options.keys() & {"architecture", "trust_source"})


def is_weights(target: str) -> bool:
    """Whether the target is the shipped optimizer, or looks like a path."""
    path = files.expand(target)
    return bool(versions.file_named(target) or path.exists() or path.suffix or path.parts[1:])


def stored_weights(spec: specs.Spec, architecture: Any = None) -> weights.Weights:
    """Reads a weight file, a run's folder or `pretrained`.

    For a custom architecture, the option `architecture=my.py:Class` supplies the class, and
    `trust_source=true` runs the source that the file carries.
    """
    options = dict(spec.options)
    trust = options.pop("trust_source", False)
    if (target := options.pop("architecture", None)) is not None:
        architecture = user_code.load_object(str(target), "optimizer")
    return weights.read_named(spec.target, architecture, options, trust)


def pinned(spec: str, version: int) -> str:
    """Writes `pretrained@version` for the shipped optimizer's bare name or that version's file."""
    target, options = specs.parse(spec)
    paths = str(weights.PRETRAINED), str(versions.FILES[version])
    if target.lower() == "pretrained" or target in paths:
        return specs.write(f"pretrained@{version}", options)
    return spec
