"""An optimizer as a benchmark sees it: a function of values that are traced, and may be tuned."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from metaopt._config import resolve
from metaopt._util import files
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.baselines import registry, spaces
from metaopt.baselines.scaled import Scaled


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
                optimizer = Scaled(optimizer, tuned["learning_rate"])
            return registry.wrap(optimizer, wrapping or {})

        return Candidate(label, build, theta=jax.device_get(theta), is_learned=True)

    def with_tuned_multiplier(self) -> "Candidate":
        return dataclasses.replace(self, space=spaces.around(1.0)) if self.is_learned else self

    def middle(self) -> dict[str, float]:
        return {name: span.at(0.5) for name, span in self.space.items()}

    def example(self, num_steps: int) -> Optimizer:
        return self.build(self.theta, self.middle(), num_steps)


def from_source(source: files.PathLike | Optimizer | Candidate) -> Candidate:
    """A SPEC's option `label` names the optimizer in the results."""
    if isinstance(source, Candidate):
        return source
    named = resolve.optimizer(source)
    if named.ready is not None:
        return Candidate.fixed(named.label, named.ready)
    if named.architecture is not None:
        return Candidate.learned(named.label, named.architecture, named.theta, named.options)
    name, options = str(named.name), named.options

    def build(theta: Tree, tuned: dict[str, Scalar], num_steps: Scalar) -> Optimizer:
        return registry.scheduled(name, num_steps, **tuned, **options)

    space = {key: span for key, span in registry.search_space(name).items() if key not in options}
    return Candidate(named.label, build, space)
