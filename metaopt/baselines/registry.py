"""Builds hand-designed optimizers by name, with schedules and wrappers as options."""

from collections.abc import Callable
from typing import Any

from metaopt._util.errors import MetaoptError, check_flag, construct, lookup, unknown
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import (
    core,
    factored,
    from_optax,
    kronecker,
    modern,
    muon,
    norm_control,
    normuon,
    schedules,
    spaces,
    whitening,
    wrappers,
)
from metaopt.baselines.baseline import Baseline
from metaopt.baselines.groups import Groups

REGISTRY: dict[str, type[Baseline]] = {
    "sgd": core.SGD,
    "sgdm": core.SGDM,
    "adam": core.Adam,
    "piecewise_linear_adam": core.PiecewiseLinearAdam,
    "rmsprop": core.RMSProp,
    "adabelief": core.AdaBelief,
    "adamw": core.AdamW,
    "fromage": core.Fromage,
    "lars": core.Lars,
    "lamb": core.Lamb,
    "radam": core.RAdam,
    "sm3": factored.SM3,
    "yogi": core.Yogi,
    "adafactor": factored.Adafactor,
    "adagrad": core.AdaGrad,
    "muon": muon.Muon,
    "shampoo": kronecker.Shampoo,
    "soap": kronecker.SOAP,
    "normuon": normuon.NorMuon,
    "kl_shampoo": whitening.KLShampoo,
    "splus": whitening.SPlus,
    "nadamw": modern.NAdamW,
    "lion": modern.Lion,
    "ademamix": modern.AdEMAMix,
    "schedule_free_adamw": modern.ScheduleFreeAdamW,
    "prodigy": modern.Prodigy,
    "sam": modern.SAM,
    "heavy_ball": modern.HeavyBall,
    "nesterov": modern.Nesterov,
}


def _zero_nans(optimizer: Optimizer, wanted: bool) -> Optimizer:
    check_flag("zero_nans", wanted)
    return wrappers.ZeroNans(optimizer) if wanted else optimizer


def _freeze(optimizer: Optimizer, texts: Any) -> Optimizer:
    return Groups(optimizer, frozen=tuple(map(str, texts if isinstance(texts, tuple) else [texts])))


# Innermost first.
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
    """The names of the built-in optimizers. `get` also takes that of any other in optax.

    Examples:
        >>> from metaopt import baselines
        >>> baselines.names()[:3]
        ['sgd', 'sgdm', 'adam']
    """
    return list(REGISTRY)


def all_names() -> list[str]:
    """Every name that `get` builds."""
    return list(dict.fromkeys([*REGISTRY, *from_optax.factories()]))


def get(name: str, /, **options: Any) -> Optimizer:
    """A hand-designed optimizer by name, with its schedule and wrappers.

    Args:
        name: One of `names()`, or an optimizer of `optax` or `optax.contrib`.
        **options: Its own arguments; `schedule`, a name, whose options are `schedule.OPTION`;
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
    optimizer: Optimizer
    if name in REGISTRY:
        optimizer = construct(name, REGISTRY[name], options)
    else:
        optimizer = from_optax.NamedOptax(name, options)
    if graft is not None:
        rate = {key: value for key, value in options.items() if key == "learning_rate"}
        optimizer = wrappers.Graft(optimizer, get(graft, **rate))
    return wrap(optimizer, wrapping)


def split_wrapper_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    own = {key: value for key, value in options.items() if key not in WRAPPER_OPTIONS}
    return own, {key: value for key, value in options.items() if key in WRAPPER_OPTIONS}


def wrap(optimizer: Optimizer, options: dict[str, Any]) -> Optimizer:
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
    """The ranges over which an optimizer is tuned. One from optax has only its rate.

    Args:
        name: A name that `get` takes.

    Examples:
        >>> from metaopt import baselines
        >>> baselines.search_space("sgdm")["momentum"]
        Range(low=0.7, high=0.99, is_decay=True)
    """
    name = lookup("optimizer", name, {known: known for known in all_names()})
    return dict(REGISTRY[name].space) if name in REGISTRY else spaces.around(0.01)


def with_usual_schedule(
    name: str, num_steps: Scalar, /, learning_rate: Scalar, **options: Any
) -> dict[str, Any]:
    """The options for `get` with which a benchmark tries a rate, unless they name a schedule."""
    if "schedule" in options:
        return {"learning_rate": learning_rate} | options
    default = modern.ScheduleFreeAdamW if name.startswith("schedule_free") else Baseline
    return REGISTRY.get(name, default).scheduled(learning_rate, num_steps) | options


def scheduled(name: str, num_steps: Scalar, /, learning_rate: Scalar, **options: Any) -> Optimizer:
    return get(name, **with_usual_schedule(name, num_steps, learning_rate, **options))
