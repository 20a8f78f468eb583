"""An optimizer as a benchmark sees it: a function of values that are traced, and may be tuned."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

from metaopt import learned
from metaopt._config import resolve, specs
from metaopt._util import files
from metaopt._util.errors import MetaoptError, unknown
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.baselines import registry, spaces
from metaopt.baselines.wrappers import Wrapper

_FIXED_RATE_OPTIONS = {"learning_rate", "times", "lrs", "schedule.lrs"}


@dataclasses.dataclass(frozen=True)
class Candidate:
    label: str
    build: Callable[[Tree, dict[str, Scalar], Scalar], Optimizer]
    """From theta, the tuned hyperparameters and the horizon."""
    space: spaces.Space = dataclasses.field(default_factory=dict)
    """Empty for one that runs as it is."""
    theta: Tree = None
    """An argument and not a constant, so that all weights of one architecture share a compile."""
    is_learned: bool = False

    @staticmethod
    def fixed(label: str, optimizer: Optimizer) -> "Candidate":
        return Candidate(label, lambda *_: optimizer)

    @staticmethod
    def learned(
        label: str,
        architecture: LearnedOptimizer,
        theta: Tree,
        wrapping: dict[str, Any] | None = None,
    ) -> "Candidate":
        def build(theta: Tree, tuned: dict[str, Scalar], num_steps: Scalar) -> Optimizer:
            optimizer = architecture.opt_fn(theta)
            if tuned:
                optimizer = _Scaled(optimizer, tuned["learning_rate"])
            return registry.wrap(optimizer, wrapping or {})

        return Candidate(label, build, theta=jax.device_get(theta), is_learned=True)

    def with_tuned_multiplier(self) -> "Candidate":
        return dataclasses.replace(self, space=spaces.around(1.0)) if self.is_learned else self

    def middle(self) -> dict[str, float]:
        return {name: span.at(0.5) for name, span in self.space.items()}

    def example(self, num_steps: int) -> Optimizer:
        return self.build(self.theta, self.middle(), num_steps)


@dataclasses.dataclass
class _Scaled(Wrapper):
    factor: Scalar

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        return self._around(num_steps, after=lambda steps: optax.tree.scale(self.factor, steps))


def from_source(source: files.PathLike | Optimizer | Candidate) -> Candidate:
    """A SPEC's option `label` names the optimizer in the results."""
    if isinstance(source, Candidate):
        return source
    if isinstance(source, Optimizer):
        return Candidate.fixed(source.name, source)
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if not isinstance(source, str):
        raise MetaoptError(f"An optimizer must be a SPEC or a base.Optimizer; got {source!r}.")
    target, options = specs.parse(source)
    label = str(options.pop("label", None) or resolve.canonical(source))
    is_name = target.lower() in (*registry.all_names(), *learned.names(), "pretrained")
    if is_name and (Path(target) / learned.weights.FILE_NAME).exists():
        raise MetaoptError(
            f"{target!r} is both an optimizer's name and a run's folder here. Write ./{target} for "
            "the run, or rename the folder."
        )
    if target.lower() in registry.all_names():
        return _hand_designed(label, target.lower(), options)
    options, wrapping = registry.split_wrapper_options(options)
    spec = specs.Spec(target, options)
    found: Any
    if target.lower() in learned.names():
        found = learned.get(target, **options)
    elif specs.python_file(target):
        found = resolve.user_object(spec, "optimizer", (Optimizer, LearnedOptimizer))
    elif resolve.is_weights(target):
        stored = resolve.stored_weights(spec)
        return Candidate.learned(label, stored.architecture, stored.theta, wrapping)
    else:
        raise unknown("optimizer", target, [*registry.all_names(), *learned.names(), "pretrained"])
    if isinstance(found, Optimizer):
        return Candidate.fixed(label, registry.wrap(found, wrapping))
    return Candidate.learned(label, found, jax.jit(found.init)(jax.random.key(0)), wrapping)


def _hand_designed(label: str, name: str, options: dict[str, Any]) -> Candidate:
    if options.keys() & _FIXED_RATE_OPTIONS:
        return Candidate.fixed(label, registry.get(name, **options))

    def build(theta: Tree, tuned: dict[str, Scalar], num_steps: Scalar) -> Optimizer:
        return registry.scheduled(name, num_steps, **tuned, **options)

    space = {key: span for key, span in registry.search_space(name).items() if key not in options}
    return Candidate(label, build, space)
