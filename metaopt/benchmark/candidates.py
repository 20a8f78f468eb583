"""An optimizer as a benchmark sees it: a function of values that are traced, and may be tuned."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from metaopt._config import specs, user_code
from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, Scalar
from metaopt.baselines import registry, spaces
from metaopt.baselines.scaled import Scaled
from metaopt.baselines.spaces import Choice, Dimensions
from metaopt.benchmark import factories, ranges, records
from metaopt.benchmark.records import Cell, Point
from metaopt.benchmark.search import RATE
from metaopt.benchmark.settings import USUAL_STEPS, Search, Settings
from metaopt.learned import resolve, versions

_Tuned = dict[str, Scalar]
_ADVICE = "Pass source=, with what the benchmark was given."


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An optimizer with its search space."""

    label: str
    """Its name in the results."""
    build: Callable[[Tree, _Tuned, Scalar], Optimizer]
    """This function makes it from theta, the tuned hyperparameters and the number of steps."""
    space: Dimensions = dataclasses.field(default_factory=dict)
    """The options to tune. One that runs as it is has none."""
    theta: Tree = None
    """A learned optimizer's weights. They are an argument, so that all weights share a compile."""
    is_learned: bool = False
    """Whether it is a learned optimizer."""
    search: Search = "grid"
    """The method by which `space` is searched."""
    for_search: Callable[[Search], "Candidate"] | None = None
    """This function gives the candidate for another search, where that changes its space."""
    spec: str | None = None
    """The SPEC that it came from."""
    member: int = 0
    """Its place among the weights that share its label."""
    setting: Point | None = None
    """An untuned rival's one point of `space`. It is empty until that has been chosen."""
    host_code: str = ""
    """A hash of the code of an optimizer that runs outside JAX, such as PyTorch's."""

    @staticmethod
    def fixed(label: str, optimizer: Optimizer) -> "Candidate":
        """Makes a candidate that runs as it is."""
        return Candidate(label, lambda *_: optimizer)

    @staticmethod
    def learned(
        label: str,
        architecture: LearnedOptimizer,
        theta: Tree,
        wrapping: dict[str, Any] | None = None,
    ) -> "Candidate":
        """Makes a candidate of a learned optimizer. A tuned rate multiplies its steps."""

        def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
            optimizer = architecture.opt_fn(theta)
            if tuned:
                optimizer = Scaled(optimizer, tuned[RATE])
            return registry.wrap(optimizer, wrapping or {})

        return Candidate(label, build, theta=jax.device_get(theta), is_learned=True)

    def given(self, chosen: Point) -> "Candidate":
        """Returns the candidate with these options fixed."""
        return dataclasses.replace(
            self, build=lambda theta, tuned, steps: self.build(theta, tuned | chosen, steps)
        )

    def middle(self) -> Point:
        """Returns the middle of each range, and the first value of each choice."""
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
        """Hashes its class, options and search space, but not its weights."""
        names = []  # a name may spell out theta, unless that is traced
        jax.eval_shape(
            lambda theta: names.append(self.build(theta, self.middle(), USUAL_STEPS).name),
            self.theta,
        )
        search = self.setting or ((self.search, self.space) if self.space else None)
        return hashlib.sha256(repr((names, search)).encode()).hexdigest()[:16]

    def weights_digest(self) -> str:
        """Hashes theta."""
        return "" if self.theta is None else trees.digest(self.theta)


Source = files.PathLike | Optimizer | Candidate


def tunable(label: str, factory: Callable[..., Any], /, **options: Any) -> Candidate:
    """Enters your own optimizer in `benchmark.run`, where it gets what a built-in one gets.

    Its rate gets warm-up and linear decay. The full search also tunes a rate for the outer layers,
    decoupled weight decay, and any option named `momentum`, `b1`, `b2`, `beta1`, `beta2`, `betas`
    or `decay` whose default lies between 0 and 1. An option that you give is left as you give it.

    Args:
        label: Its name in the results.
        factory: A function that returns an optax transformation or a `base.Optimizer`, or a class
            of `base.Optimizer` or of `torch.optim`. Its rate is named `learning_rate`, `lr` or
            `step_size`; without one, the schedule multiplies its steps. If it takes `num_steps`,
            it is told that, and keeps its own schedule.
        **options: The factory's options. `"low..high"` and `"low..start..high"` are searched on a
            log scale, and reach `factory` as traced numbers. `"a|b"` is a choice, and any other
            value is fixed. `schedule` names another schedule, or is None for a constant rate.
            `weight_decay="full"` searches the factory's own decay, in place of the decoupled one.

    Examples:
        >>> import optax
        >>> from metaopt import benchmark
        >>> mine = benchmark.tunable("mine", optax.lion, learning_rate="1e-5..1e-1", b2=0.99)
        >>> list(mine.space)
        ['learning_rate', 'weight_decay', 'outer_rate_factor', 'b1']
    """
    if not callable(factory):
        raise MetaoptError(f"{label} needs a function or a class that makes it; got {factory!r}.")
    if name := next((name for name, cls in registry.REGISTRY.items() if cls is factory), None):
        own = ranges.in_options(options)
        if RATE in own or RATE not in options:
            return _baseline(label, name, options, own, "full")
    return _from_factory(label, factories.Factory(label, factory, options), factory, "full")


def _from_factory(label: str, factory: factories.Factory, owner: Any, search: Search) -> Candidate:
    if not isinstance(factory.example, Optimizer):
        raise MetaoptError(
            f"{label} must give a base.Optimizer or an optax transformation; got "
            f"{factory.example!r}."
        )
    own = ranges.as_declared(factory.own, owner if isinstance(owner, type) else None)
    rate = {key: span for key, span in own.items() if key == RATE}
    usual, host_code = factory.usual_space(), factory.host_code()

    def for_search(search: Search) -> Candidate:
        return Candidate(
            label,
            lambda theta, tuned, num_steps: factory.build(tuned, num_steps),
            {**rate, **(usual if search == "full" else {}), **own},
            search="random" if search == "random" else "full",
            for_search=for_search,
            host_code=host_code,
        )

    return for_search(search)


def _baseline(
    label: str, name: str, options: dict[str, Any], own: ranges.Own, search: Search
) -> Candidate:
    fixed = {key: value for key, value in options.items() if key not in own}

    def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
        return registry.scheduled(name, num_steps, **tuned, **fixed)

    usual = registry.full_space(name) if search == "full" else registry.search_space(name)
    space = {
        key: span
        for key, span in usual.items()
        if key not in fixed and (key == RATE or search != "grid")
    }
    return Candidate(
        label,
        build,
        space | ranges.as_declared(own, registry.REGISTRY.get(name)),
        search="full" if own and search == "grid" else search,  # the grid tunes only a rate
        for_search=lambda other: _baseline(label, name, options, own, other),
    )


def from_source(source: Source, search: Search = "grid") -> Candidate:
    """Makes a candidate of a SPEC or an object. A SPEC's option `label` names it in the results."""
    if isinstance(source, Candidate):
        return source.for_search(search) if source.for_search else source
    if not isinstance(source, str | os.PathLike):
        return _as_it_is(resolve.optimizer(source))
    spec = os.fspath(source)
    candidate = _from_python_file(spec, search) or _from_spec(spec, search)
    return dataclasses.replace(candidate, spec=records.with_version(spec, versions.NEWEST))


def _from_python_file(spec: str, search: Search) -> Candidate | None:
    """Finds a `tunable`, or a factory that needs that treatment, in `file.py:object`."""
    (target, options), label = specs.parse(spec), specs.label_of(spec)
    if not specs.python_file(target):
        return None
    found, has_label = user_code.load_object(target, "optimizer"), options.pop("label", None)
    if isinstance(found, Candidate):
        if options:
            raise MetaoptError(f"{target} comes from tunable, so it takes no options but label.")
        found = from_source(found, search)
        return dataclasses.replace(found, label=label if has_label else found.label)
    if not (callable(found) and factories.rate_name(found, options)):
        return None
    factory = factories.Factory(label, found, options)
    if factory.runs_as_it_is:
        return None
    return _from_factory(label, factory, found, search)


def _from_spec(spec: str, search: Search) -> Candidate:
    own = ranges.in_options(specs.parse(spec).options)
    # A range of rates is tried under the usual schedule, like a rate that is left open.
    named = resolve.optimizer(spec, ranges.lowest(own), is_rate_open=RATE in own)
    if named.name is not None:
        return _baseline(named.label, named.name, named.options, own, search)
    if not own:
        return _as_it_is(named)

    def build(theta: Tree, tuned: _Tuned, num_steps: Scalar) -> Optimizer:
        return dataclasses.replace(resolve.optimizer(spec, tuned), theta=theta).build()

    space = ranges.as_declared(own, type(named.architecture or named.ready))
    theta, is_learned = jax.device_get(named.theta), named.architecture is not None
    search = "random" if search == "random" else "full"
    return Candidate(named.label, build, space, theta, is_learned, search)


def _as_it_is(named: resolve.NamedOptimizer) -> Candidate:
    if named.architecture is not None:
        return Candidate.learned(named.label, named.architecture, named.theta, named.options)
    return Candidate.fixed(named.label, named.build())


def entrants(
    optimizers: Sequence[Source],
    references: Sequence[Source],
    untuned: Sequence[Source],
    settings: Settings,
) -> tuple[list[Candidate], list[str]]:
    """Returns everyone who runs, the references included, and the references' labels."""
    by_source: dict[str | int, Candidate] = {}
    for source in (*optimizers, *references):
        if _identity(source) not in by_source:
            by_source[_identity(source)] = from_source(source, settings.search)
    everyone: list[Candidate] = []
    for one in (*by_source.values(), *(_untuned(source) for source in untuned)):
        one.check(settings.steps or USUAL_STEPS)
        if settings.tune_learned and one.is_learned and not one.space:
            is_full = settings.search == "full"
            space: Dimensions = {RATE: spaces.rates(1.0)} if is_full else spaces.around(1)
            one = dataclasses.replace(one, space=space, search=settings.search)
        members = [other for other in everyone if other.label == one.label]
        if not all(_can_pool(one, other) for other in members):
            raise MetaoptError(
                f"Two optimizers are both named {one.label!r}. Give a SPEC the option label=NAME, "
                "or an object another name. Only different weights of one architecture share a "
                "label."
            )
        everyone.append(dataclasses.replace(one, member=len(members)))
    labels = list(dict.fromkeys(by_source[_identity(source)].label for source in references))
    if pooled := [one.label for one in everyone if one.member and one.label in labels]:
        raise MetaoptError(f"The reference {pooled[0]!r} must be one optimizer, and names several.")
    return everyone, labels


def _identity(source: Source) -> str | int:
    return specs.canonical(source) if isinstance(source, str) else id(source)


def _untuned(source: Source) -> Candidate:
    tuned = from_source(source, "full")
    if not tuned.space:
        raise MetaoptError(f"{tuned.label} has nothing to tune. List it under optimizers.")
    return dataclasses.replace(tuned, label=f"untuned {tuned.label}", setting={})


def _can_pool(one: Candidate, other: Candidate) -> bool:
    return one.definition() == other.definition() and one.weights_digest() != other.weights_digest()


def rebuilt(cell: Cell, spec: str | None, source: Source | None) -> Optimizer:
    """Makes the optimizer that a cell measured, from `source` or else from its stored SPEC."""
    if source is None:
        if (source := spec) is None:
            raise MetaoptError(f"{cell.optimizer} was given as an object. {_ADVICE}")
        if resolve.runs_code(source):
            raise MetaoptError(f"Results never import code, and {source} names some. {_ADVICE}")
    assert cell.outcome is not None
    candidate = from_source(source)
    optimizer = candidate.build(candidate.theta, cell.outcome.tuned, cell.outcome.steps)
    if optimizer.name != cell.name or cell.weights_digest not in ("", candidate.weights_digest()):
        raise MetaoptError(
            f"{cell.optimizer} now has other weights or settings than were measured, which were "
            f"{cell.name}. {_ADVICE}"
        )
    return optimizer
