"""What `--search full` tunes for each hand-designed optimizer, and where it starts."""

import dataclasses
from collections.abc import Sequence

from metaopt.baselines import registry, roles
from metaopt.baselines.spaces import Choice, Dimensions, Interval, Range, rounded
from metaopt.layout import View

TOTAL_DECAY = Interval(0.0, 30.0, start=1.0, is_total=True)
_OUTER_RATE = {"outer_rate_factor": Interval(1 / 30, 30.0, start=1.0)}
_ROUTING = {"embedding_rate_factor": Choice((1.0, None))}  # to Adam, or to the matrix rule


def _momentum(start: float) -> Interval:
    return Interval(0.5, 0.99, is_decay=True, start=start)


_ADAMW: Dimensions = {
    "weight_decay": TOTAL_DECAY,
    **_OUTER_RATE,
    "b1": _momentum(0.9),
    "b2": Interval(0.9, 0.999, is_decay=True, start=0.99),
}
_MATRIX_RULE: Dimensions = {"weight_decay": TOTAL_DECAY, **_OUTER_RATE, **_ROUTING}
_MUON: Dimensions = {**_MATRIX_RULE, "momentum": _momentum(0.95), "b2": Choice((0.95,))}
_KRONECKER: Dimensions = {
    **_MATRIX_RULE,
    "b1": _momentum(0.9),
    "block_size": Choice((1024,)),
    "one_sided_embeddings": Choice((True,)),
}
# SOAP's authors rotate embeddings too, so its search starts there.
_SOAP: Dimensions = {**_KRONECKER, "embedding_rate_factor": Choice((None, 1.0))}
_BESIDES_THE_RATE: dict[str, Dimensions] = {
    **dict.fromkeys(("adamw", "nadamw", "schedule_free_adamw"), _ADAMW),
    **dict.fromkeys(("muon", "normuon"), _MUON),
    **dict.fromkeys(("soap", "kl_shampoo"), _SOAP),
    **dict.fromkeys(("shampoo", "splus"), _KRONECKER),
    "sam": {**_ADAMW, "rho": Interval(0.005, 0.2, start=0.05)},
}
_DECAY_PER_UNIT_OF_RATE = ("lion", "lamb", "ademamix")


def rates(start: float) -> Interval:
    """Far enough below the first guess for fine-tuning."""
    return Interval(rounded(start / 2000), rounded(start * 100), start=start)


def full_space(name: str) -> Dimensions:
    """An optimizer that has no entry above searches its `search_space`, from its defaults."""
    usual = registry.search_space(name)
    rate = {"learning_rate": rates(rounded(usual.pop("learning_rate").at(0.5) / 2))}
    if name in _BESIDES_THE_RATE:
        return {**rate, **_BESIDES_THE_RATE[name]}
    others = {key: _from_default(name, key, span) for key, span in usual.items()}
    decay = {"weight_decay": TOTAL_DECAY} if name in _DECAY_PER_UNIT_OF_RATE else {}
    return {**rate, **others, **decay}


def _from_default(name: str, key: str, span: Range) -> Interval:
    default = getattr(registry.REGISTRY[name], key, None)
    start = None if default is None else min(max(default, span.low), span.high)
    return Interval(**dataclasses.asdict(span), start=start)


def for_model(space: Dimensions, views: Sequence[View]) -> Dimensions:
    """Without what makes no difference to this model, so that no trial is spent on it."""
    found = {view.role for view in views}
    idle = []
    if not found & roles.EMBEDDING_ROLES:
        idle += [*_ROUTING.values(), _SOAP["embedding_rate_factor"]]
    if found <= roles.OUTER_ROLES or not found & roles.OUTER_ROLES:
        idle += _OUTER_RATE.values()
    return {key: span for key, span in space.items() if not any(span is one for one in idle)}
