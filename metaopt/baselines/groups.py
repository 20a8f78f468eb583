"""An optimizer or a rate for each group of parameters, and freezing."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.names import settings
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import schedules
from metaopt.baselines.wrappers import Wrapper
from metaopt.layout import paths

_FROZEN = -1
_States = list[optax.OptState]
"""The state of each member, or None for a member that has no parameters."""


@dataclasses.dataclass
class Groups(Wrapper):
    """An optimizer or a rate for each group of parameters, and freezing.

    Args:
        optimizer: The optimizer for the leaves that no pattern matches.
        groups: A mapping from a pattern to an optimizer, or to a rate for `optimizer`. A pattern
            is a leaf's name, a part of a path such as `mlp/linear_0`, or a glob over paths. The
            first pattern that matches decides, and one that matches nothing is an error. A group
            with rate 0 never changes.
        frozen: A tensor whose path contains one of these texts never changes.

    Examples:
        >>> from metaopt.baselines import SGD, Groups
        >>> opt = Groups(SGD(0.5), {"b": 0.25}, frozen=["embed"])
        >>> ones = {"b": 1.0, "embedding": 1.0, "w": 1.0}
        >>> {name: float(p) for name, p in opt.update(opt.init(ones), ones).params.items()}
        {'b': 0.75, 'embedding': 1.0, 'w': 0.5}
    """

    groups: Mapping[str, Optimizer | schedules.Rate] = dataclasses.field(default_factory=dict)
    frozen: Sequence[str] | str = ()

    def _members(self) -> list[Optimizer]:
        return [self.optimizer, *(self._at_rate(*group) for group in self.groups.items())]

    def _at_rate(self, pattern: str, rate: schedules.Rate) -> Optimizer:
        if isinstance(rate, Optimizer):
            return rate
        schedules.check_rate(f"the rate of the group {pattern!r}", rate)
        if _is_zero(rate):
            return self.optimizer
        if (default := settings(self.optimizer).get("learning_rate")) is None:
            raise MetaoptError(
                f"{self.optimizer.name} has no learning_rate: give {pattern!r} an optimizer."
            )
        if "learning_rate" in settings(default) and not callable(rate):
            rate = dataclasses.replace(default, learning_rate=rate)
        return dataclasses.replace(self.optimizer, learning_rate=rate)  # type: ignore[type-var]

    @property
    def name(self) -> str:
        groups = {key: getattr(value, "name", value) for key, value in self.groups.items()}
        return f"Groups_({self.optimizer.name})_{groups}_frozen{self.frozen}"

    def _labels(self, params: Tree) -> list[int]:
        """Returns, for each leaf, its optimizer's place in `_members`."""
        frozen = [self.frozen] if isinstance(self.frozen, str) else self.frozen
        claims = [(_FROZEN, _select(part, params, lambda a, b: a in b)) for part in frozen]
        for index, (pattern, choice) in enumerate(self.groups.items(), start=1):
            label = _FROZEN if _is_zero(settings(choice).get("learning_rate", choice)) else index
            claims.append((label, _select(pattern, params)))
        return [
            next((label for label, selected in claims if selected[leaf]), 0)
            for leaf in range(len(jax.tree.leaves(params)))
        ]

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rules = [member.as_optax(num_steps, self.layout, self.facts) for member in self._members()]

        def init(params: Tree) -> _States:
            labels = self._labels(params)
            return [
                rule.init(_part(params, labels, label)) if label in labels else None
                for label, rule in enumerate(rules)
            ]

        def update(
            grad: Tree, state: _States, params: Tree = None, **extra: Any
        ) -> tuple[Tree, _States]:
            labels, state = self._labels(grad), list(state)
            # Adding minus zero changes no bit, not even of a weight that is minus zero.
            steps = jax.tree.map(lambda leaf: -jnp.zeros_like(leaf), grad)
            for label in sorted(set(labels) - {_FROZEN}):
                own = dict(extra)
                if grad_fn := extra.get("grad_fn"):
                    own["grad_fn"] = _restricted(grad_fn, params, labels, label)
                part, state[label] = rules[label].update(
                    _part(grad, labels, label), state[label], _part(params, labels, label), **own
                )
                steps = _merge(steps, part, labels, label)
            return steps, state

        return optax.GradientTransformationExtraArgs(init, update)

    def eval_params(self, rule_state: _States, params: Tree) -> Tree:
        labels, members = self._labels(params), self._members()
        for label in sorted(set(labels) - {_FROZEN}):
            part = members[label].eval_params(rule_state[label], _part(params, labels, label))
            params = _merge(params, part, labels, label)
        return params


def _is_zero(rate: schedules.Rate) -> bool:
    return isinstance(rate, int | float) and rate == 0


def _select(
    pattern: str, params: Tree, matches: Callable[[str, str], bool] = paths.matches
) -> list[bool]:
    """Tells which leaves the pattern names. It may spell out the `/value` that a Flax box adds."""
    model = paths.with_hidden(params)
    for paths_of in (paths.of, trees.by_path) if pattern.endswith("/value") else (paths.of,):
        if any(matches(pattern, path) for path in paths_of(model)):
            return [matches(pattern, path) for path in paths_of(params)]
    raise paths.no_match(pattern, paths.of(model))


def _part(tree: Tree, labels: list[int], label: int) -> Tree:
    """Returns the tree, with None for the leaves of other groups."""
    if tree is None:
        return None
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [x if own == label else None for x, own in zip(leaves, labels, strict=True)]
    )


def _merge(tree: Tree, part: Tree, labels: list[int], label: int) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    new = iter(jax.tree.leaves(part))
    return jax.tree.unflatten(
        structure, [next(new) if own == label else x for x, own in zip(leaves, labels, strict=True)]
    )


def _restricted(
    grad_fn: Callable[[Tree], Tree], params: Tree, labels: list[int], label: int
) -> Callable[[Tree], Tree]:
    return lambda part: _part(grad_fn(_merge(params, part, labels, label)), labels, label)
