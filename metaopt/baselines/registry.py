"""Builds hand-designed optimizers by name, with schedules and wrappers as options."""

import inspect
from collections.abc import Callable
from typing import Any

from metaopt._util.errors import MetaoptError, check_flag, construct, lookup, unknown
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import (
    adagrad,
    adam,
    factored,
    from_optax,
    kronecker,
    layerwise,
    lion,
    muon,
    norm_control,
    prodigy,
    sam,
    schedule_free,
    schedules,
    sgd,
    spaces,
    whitening,
    wrappers,
)
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.groups import Groups
from metaopt.baselines.scaled import ByRole

REGISTRY: dict[str, type[Baseline]] = {
    "sgd": sgd.SGD,
    "sgdm": sgd.SGDM,
    "adam": adam.Adam,
    "piecewise_linear_adam": adam.PiecewiseLinearAdam,
    "rmsprop": adagrad.RMSProp,
    "adabelief": adam.AdaBelief,
    "adamw": adam.AdamW,
    "fromage": layerwise.Fromage,
    "lars": layerwise.Lars,
    "lamb": layerwise.Lamb,
    "radam": adam.RAdam,
    "sm3": factored.SM3,
    "yogi": adam.Yogi,
    "adafactor": factored.Adafactor,
    "adagrad": adagrad.AdaGrad,
    "muon": muon.Muon,
    "shampoo": kronecker.Shampoo,
    "soap": kronecker.SOAP,
    "normuon": muon.NorMuon,
    "kl_shampoo": whitening.KLShampoo,
    "splus": whitening.SPlus,
    "nadamw": adam.NAdamW,
    "lion": lion.Lion,
    "ademamix": adam.AdEMAMix,
    "schedule_free_adamw": schedule_free.ScheduleFreeAdamW,
    "prodigy": prodigy.Prodigy,
    "sam": sam.SAM,
    "heavy_ball": sgd.HeavyBall,
    "nesterov": sgd.Nesterov,
}


def _zero_nans(optimizer: Optimizer, wanted: bool) -> Optimizer:
    check_flag("zero_nans", wanted)
    return wrappers.ZeroNans(optimizer) if wanted else optimizer


def _freeze(optimizer: Optimizer, texts: Any) -> Optimizer:
    return Groups(optimizer, frozen=tuple(map(str, texts if isinstance(texts, tuple) else [texts])))


# The innermost wrapper comes first.
WRAPPER_OPTIONS: dict[str, Callable[[Optimizer, Any], Optimizer]] = {
    "cautious_decay": norm_control.CautiousDecay,
    "hyperball": norm_control.Hyperball,
    "decay_weights": wrappers.WeightDecay,
    "clip_value": wrappers.ClipByValue,
    "clip_norm": wrappers.ClipByGlobalNorm,
    "freeze": _freeze,
    "accumulate": wrappers.Accumulate,
    "zero_nans": _zero_nans,
    "ema": wrappers.EMA,
}


def names() -> list[str]:
    """Lists the built-in optimizers. `get` also takes the name of any other in optax.

    Examples:
        >>> from metaopt import baselines
        >>> baselines.names()[:3]
        ['sgd', 'sgdm', 'adam']
    """
    return list(REGISTRY)


def all_names() -> list[str]:
    """Lists every name that `get` builds."""
    return list(dict.fromkeys([*REGISTRY, *from_optax.factories()]))


def get(name: str, /, **options: Any) -> Optimizer:
    """Builds a hand-designed optimizer by name, with its schedule and wrappers.

    Args:
        name: One of `names()`, or an optimizer of `optax` or `optax.contrib`.
        **options: The optimizer's own arguments; `weight_decay` and `outer_rate_factor`, which
            `ByRole` adds if it lacks them; `schedule`, a name, whose options are `schedule.OPTION`;
            `graft`, the optimizer that sets the step's length; and the wrappers `cautious_decay`,
            `hyperball`, `decay_weights`, `clip_value`, `clip_norm`, `freeze`, `accumulate`,
            `zero_nans` and `ema`.

    Examples:
        >>> from metaopt import baselines
        >>> baselines.get("sgd", learning_rate=0.1, clip_norm=1.0).name
        'ClipByGlobalNorm_(SGD_lr0.1)_limit1.0'
    """
    name = str(name).strip().lower()
    from_optax.refuse_unsupported(name)
    if name not in all_names():
        raise unknown("optimizer", name, all_names())
    options, wrapping = split_wrapper_options(options)
    _resolve_schedule(options)
    graft = options.pop("graft", None)
    optimizer = _build(name, options)
    if graft is not None:
        rate = {key: value for key, value in options.items() if key == "learning_rate"}
        optimizer = wrappers.Graft(optimizer, get(graft, **rate))
    return wrap(optimizer, wrapping)


def _defaults(name: str) -> dict[str, Any]:
    """Returns each argument of the optimizer's class or optax factory, with its default."""
    factory = REGISTRY.get(name) or from_optax.factories()[name]
    return {key: each.default for key, each in inspect.signature(factory).parameters.items()}


def _build(name: str, options: dict[str, Any]) -> Optimizer:
    defaults = _defaults(name)
    lacking = {"outer_rate_factor", "weight_decay"} - defaults.keys()
    added = {key: value for key, value in options.items() if key in lacking}
    own = {key: value for key, value in options.items() if key not in lacking}
    optimizer: Optimizer
    if name in REGISTRY:
        optimizer = baseline = construct(name, REGISTRY[name], own)
        rate = baseline._rate()
    else:
        optimizer = from_optax.NamedOptax(name, own)
        rate = (defaults | own).get("learning_rate")
    return ByRole(optimizer, 1.0 if rate is None else rate, **added) if added else optimizer


def split_wrapper_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the optimizer's own options, and those that name wrappers."""
    own = {key: value for key, value in options.items() if key not in WRAPPER_OPTIONS}
    return own, {key: value for key, value in options.items() if key in WRAPPER_OPTIONS}


def wrap(optimizer: Optimizer, options: dict[str, Any]) -> Optimizer:
    """Applies the wrappers that the options name."""
    for key, wrapper in WRAPPER_OPTIONS.items():
        if key in options:
            try:
                optimizer = wrapper(optimizer, options[key])
            except MetaoptError as error:
                raise MetaoptError(f"In the option {key}: {error}") from error
    return optimizer


def _resolve_schedule(options: dict[str, Any]) -> None:
    own = {
        key.removeprefix("schedule."): options.pop(key)
        for key in list(options)
        if key.startswith("schedule.")
    }
    if (name := options.pop("schedule", None)) is None:
        if own:
            raise MetaoptError(f"schedule.{next(iter(own))} needs schedule=NAME beside it.")
        return
    if "learning_rate" in options:
        own["learning_rate"] = options["learning_rate"]
    schedule = lookup("schedule", name, schedules.REGISTRY)
    options["learning_rate"] = construct(f"the schedule {name}", schedule, own)


def search_space(name: str) -> spaces.Space:
    """Returns the ranges that `Learnable` and a random search use. optax's have only a rate.

    Args:
        name: A name that `get` takes.

    Examples:
        >>> from metaopt import baselines
        >>> baselines.search_space("sgdm")["momentum"]
        Range(low=0.7, high=0.99, is_decay=True)
    """
    name = lookup("optimizer", name, {known: known for known in all_names()})
    return dict(REGISTRY[name].space) if name in REGISTRY else spaces.around(0.01)


def full_space(name: str) -> spaces.Dimensions:
    """Returns what a benchmark's full search tunes for an optimizer, and where it starts."""
    return spaces.for_built_in(name, _defaults(name), search_space(name))


def with_usual_schedule(
    name: str, num_steps: Scalar, /, learning_rate: Scalar, **options: Any
) -> dict[str, Any]:
    """Adds the schedule under which a benchmark tries a rate, unless the options name one."""
    if "schedule" in options:
        return {"learning_rate": learning_rate} | options
    default = schedule_free.ScheduleFreeAdamW if name.startswith("schedule_free") else Baseline
    return REGISTRY.get(name, default).scheduled(learning_rate, num_steps) | options


def scheduled(name: str, num_steps: Scalar, /, learning_rate: Scalar, **options: Any) -> Optimizer:
    """Builds an optimizer `with_usual_schedule`."""
    return get(name, **with_usual_schedule(name, num_steps, learning_rate, **options))
