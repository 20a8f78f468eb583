"""An optimizer as a benchmark sees it: a function of values that are traced, and may be tuned."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any

import jax

from metaopt._config import specs
from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError, construct
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.baselines import full_spaces, registry, spaces
from metaopt.baselines.scaled import Scaled
from metaopt.baselines.spaces import Choice, Dimensions
from metaopt.benchmark import ranges
from metaopt.benchmark.records import Cell
from metaopt.benchmark.settings import USUAL_STEPS, Search
from metaopt.benchmark.tuning import RATE, Point
from metaopt.learned import resolve, versions

_Tuned = dict[str, Scalar]
_ADVICE = "Pass source=, with what the benchmark was given."


@dataclasses.dataclass(frozen=True)
class Candidate:
    label: str
    build: Callable[[Tree, _Tuned, Scalar], Optimizer]
    """From theta, the tuned hyperparameters and the horizon."""
    space: Dimensions = dataclasses.field(default_factory=dict)
    """Empty for one that runs as it is."""
    theta: Tree = None
    """An argument and not a constant, so that all weights of one architecture share a compile."""
    is_learned: bool = False
    search: Search = "grid"
    """How `space` is searched."""
    spec: str | None = None
    member: int = 0
    """Its place among the weights that share its label."""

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
        def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
            optimizer = architecture.opt_fn(theta)
            if tuned:
                optimizer = Scaled(optimizer, tuned[RATE])
            return registry.wrap(optimizer, wrapping or {})

        return Candidate(label, build, theta=jax.device_get(theta), is_learned=True)

    def with_tuned_multiplier(self, search: Search) -> "Candidate":
        if self.space or not self.is_learned:
            return self
        space: Dimensions = {RATE: full_spaces.rates(1.0)} if search == "full" else spaces.around(1)
        return dataclasses.replace(self, space=space, search=search)

    def given(self, chosen: Point) -> "Candidate":
        """With these settings no longer open."""
        return dataclasses.replace(
            self, build=lambda theta, tuned, steps: self.build(theta, tuned | chosen, steps)
        )

    def middle(self) -> Point:
        return {
            name: span.values[0] if isinstance(span, Choice) else spaces.rounded(span.at(0.5))
            for name, span in self.space.items()
        }

    def check(self, num_steps: int) -> None:
        """Names a bad option, or a range that leaves an option's limits, before anything runs."""
        self.build(self.theta, middle := self.middle(), num_steps)
        for name, span in self.space.items():
            for value in span.values if isinstance(span, Choice) else (span.low, span.high):
                self.build(self.theta, middle | {name: value}, num_steps)

    def definition(self) -> str:
        """A hash of its class, options and search space, but not of its weights."""
        names = []  # a name may spell out theta, unless that is traced
        jax.eval_shape(
            lambda theta: names.append(self.build(theta, self.middle(), USUAL_STEPS).name),
            self.theta,
        )
        search = (self.search, self.space) if self.space else None
        return hashlib.sha256(repr((names, search)).encode()).hexdigest()[:16]

    def weights_digest(self) -> str:
        return "" if self.theta is None else trees.digest(self.theta)


def tunable(label: str, factory: Callable[..., Optimizer], /, **options: Any) -> Candidate:
    """Your own optimizer with its search space, for the `optimizers` of `benchmark.run`.

    Args:
        label: Its name in the results.
        factory: A class or a function that takes `options`, and gives a `base.Optimizer`.
        **options: As in a SPEC, `"low..high"` and `"low..start..high"` are searched on a log scale,
            and reach `factory` as traced numbers. `"a|b"` is a choice. Any other value is fixed.

    Examples:
        >>> from metaopt import baselines, benchmark
        >>> mine = benchmark.tunable("mine", baselines.SGDM, learning_rate="1e-3..1", momentum=0.5)
        >>> list(mine.space)
        ['learning_rate']
    """
    space = ranges.in_options(options)

    def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
        optimizer = construct(label, factory, options | tuned)
        if not isinstance(optimizer, Optimizer):
            raise MetaoptError(f"{label} must give a base.Optimizer; got {optimizer!r}.")
        return optimizer

    owner = factory if isinstance(factory, type) else None
    return Candidate(label, build, ranges.as_declared(space, owner), search="full")


def from_source(
    source: files.PathLike | Optimizer | Candidate, search: Search = "grid"
) -> Candidate:
    """A SPEC's option `label` names the optimizer in the results."""
    if isinstance(source, Candidate):
        return source
    if not isinstance(source, str | os.PathLike):
        return _named(resolve.optimizer(source))
    spec = os.fspath(source)
    own = ranges.in_options(specs.parse(spec).options)
    # A range of rates is tried under the usual schedule, like a rate that is left open.
    named = resolve.optimizer(spec, ranges.lowest(own), is_rate_open=RATE in own)
    if named.name is not None:
        candidate = _baseline(named, own, search)
    else:
        candidate = _searched(spec, named, own) if own else _named(named)
    if own and search == "grid":  # which would ignore all but the rate
        search = "full"
    return dataclasses.replace(candidate, spec=spec, search=search if candidate.space else "grid")


def _named(named: resolve.NamedOptimizer) -> Candidate:
    if named.architecture is not None:
        return Candidate.learned(named.label, named.architecture, named.theta, named.options)
    return Candidate.fixed(named.label, named.build())


def _searched(spec: str, named: resolve.NamedOptimizer, own: ranges.Own) -> Candidate:
    def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
        return dataclasses.replace(resolve.optimizer(spec, tuned), theta=theta).build()

    space = ranges.as_declared(own, type(named.architecture or named.ready))
    theta, is_learned = jax.device_get(named.theta), named.architecture is not None
    return Candidate(named.label, build, space, theta, is_learned)


def _baseline(named: resolve.NamedOptimizer, own: ranges.Own, search: Search) -> Candidate:
    name = str(named.name)
    fixed = {key: value for key, value in named.options.items() if key not in own}

    def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
        return registry.scheduled(name, num_steps, **tuned, **fixed)

    usual = full_spaces.full_space(name) if search == "full" else registry.search_space(name)
    space = {
        key: span
        for key, span in usual.items()
        if key not in fixed and (key == RATE or search != "grid")
    }
    space |= ranges.as_declared(own, registry.REGISTRY.get(name))
    return Candidate(named.label, build, space)


def rebuilt(
    cell: Cell, spec: str | None, source: files.PathLike | Optimizer | Candidate | None
) -> Optimizer:
    """The optimizer that a cell measured, from `source` or else from its stored SPEC."""
    if source is None:
        if (source := spec) is None:
            raise MetaoptError(f"{cell.optimizer} was given as an object. {_ADVICE}")
        target, options = specs.parse(source)
        if specs.python_file(target) or "architecture" in options:
            raise MetaoptError(f"Results never import code, and {source} names some. {_ADVICE}")
    if not isinstance(source, str | os.PathLike):
        return _as_measured(cell, from_source(source))
    given = os.fspath(source)  # `pretrained` may have been an older version
    return versions.newest_that_fits(
        lambda version: _as_measured(cell, from_source(resolve.pinned(given, version)))
    )


def _as_measured(cell: Cell, candidate: Candidate) -> Optimizer:
    assert cell.outcome is not None
    optimizer = candidate.build(candidate.theta, cell.outcome.tuned, cell.outcome.steps)
    if optimizer.name != cell.name or cell.weights_digest not in ("", candidate.weights_digest()):
        raise MetaoptError(
            f"{cell.optimizer} now has other weights or settings than were measured. {_ADVICE}"
        )
    return optimizer
