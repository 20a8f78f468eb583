"""The settings of a benchmark."""

from collections.abc import Sequence
from typing import Annotated, Literal

import jax
import pydantic

from metaopt._config import settings as config
from metaopt._config import specs
from metaopt._config.settings import AnyCase, Count, Metric, OneOrMany, Positive, Specs, Whole
from metaopt._util.errors import check_count
from metaopt.tasks import TaskFamily

Search = Literal["grid", "random", "full"]

USUAL_STEPS = 200
_FULL_SEARCH = {"trials": 16, "tuning_seeds": 1}
_MOST = {"steps": 10**8, "horizons": 10**8, "seeds": 10_000, "eval_batches": 100_000}


def _precision(name: object) -> str:
    """Any name that JAX has for a precision. Only its dot algorithms have capitals."""
    name = str(name).strip()
    name = name.upper() if "_" in name else name.lower()
    try:
        with jax.default_matmul_precision(name):
            return name
    except ValueError:
        raise ValueError("must be highest, high, default or another of JAX's precisions") from None


class Settings(config.Settings):
    """Everything that decides a benchmark. Each key is also a flag of `metaopt benchmark`.

    Args:
        **values: The keys below. An unknown key, or a value out of range, raises `MetaoptError`.

    Examples:
        >>> from metaopt import benchmark
        >>> benchmark.Settings(optimizers=["muon", "pretrained"], steps=1000).references
        ('adamw',)
    """

    optimizers: Specs = ("adamw", "muon", "pretrained")
    """SPECs. A hand-designed one is tuned, unless its SPEC gives learning_rate."""
    tasks: Specs = ("quick",)
    """Tasks, suites, data files or my.py:task."""
    steps: Count | None = USUAL_STEPS
    """The step budget. Unless it is given, a task that has a budget of its own takes that."""
    seeds: Count = 4
    """Fresh seeds for the reported runs, the same for every optimizer."""
    seed: Whole = 0
    """Changes every seed."""
    references: Specs = ("adamw",)
    """Speed-ups are measured over each of these. The first decides the ranking."""
    max_budget: Annotated[Count, pydantic.Field(le=1024)] = 8
    """A reference is retuned at steps x 2^k, from steps / max_budget to steps x max_budget."""
    split: Annotated[Literal["train", "valid"], AnyCase] = "train"
    """The data on which trials are selected and speed-ups are measured. With the full search, the
    default is valid, if every task has it."""
    metric: Metric = "loss"
    """What is minimised there. A minus sign maximises, as in -accuracy."""
    search: Annotated[Search, AnyCase] = "grid"
    """A grid of rates that extends itself; quasi-random points of the search space; or full, which
    tunes the rate, the outer layers, momentum and weight decay by Bayesian optimisation."""
    trials: Annotated[Count, pydantic.Field(ge=3, le=10_000)] = 7
    """The size of the first grid, or the number of points. The full search defaults to 16."""
    tuning_seeds: Count = 2
    """Seeds for each trial. No reported run uses them. With the full search, the default is 1."""
    tune_learned: bool = False
    """Also tunes a multiplier on each learned optimizer's steps."""
    misdeclare: bool = False
    """Also runs each winner with half and twice the true num_steps declared."""
    reuse: Annotated[tuple[str, ...], OneOrMany] = ()
    """Stored results, whose cells are taken wherever the method, task and optimizer agree."""
    eval_batches: Count = 64
    """Batches behind a final training score. Points on a curve use a quarter as many."""
    precision: Annotated[str, pydantic.BeforeValidator(_precision)] = "default"
    """Of matrix products: highest, high, or default, which is whatever JAX is set to."""
    horizons: Annotated[tuple[Count, ...], OneOrMany] = ()
    """Further step budgets at which to repeat the benchmark."""
    widths: Annotated[tuple[Positive, ...], OneOrMany] = ()
    """Multiples of the built-in tasks' widths at which to repeat it."""
    devices: Count | None = None
    """Default: all of them."""
    memory_gib: Positive | None = None
    """What a batch of runs may take on each device. Default: half of the device's memory."""

    @pydantic.field_validator("references")
    @classmethod
    def _one_spelling(cls, listed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(specs.canonical, listed))


# Results that differ in any of these cannot share a ranking.
METHOD = (
    *("steps", "seeds", "seed", "references", "max_budget", "split", "metric"),
    *("search", "trials", "tuning_seeds", "tune_learned", "eval_batches", "precision"),
)


def completed(settings: Settings, families: Sequence[TaskFamily]) -> Settings:
    """With the defaults that depend on the search, on the tasks and on JAX, as results record them.

    `steps` is then None if each task takes its own budget.
    """
    defaults: dict[str, object] = {}
    if settings.search == "full":
        has_valid = all("valid" in family.splits for family in families)
        defaults = _FULL_SEARCH | {"split": "valid" if has_valid else "train"}
    if any(family.num_steps is not None for family in families):
        defaults["steps"] = None
    changes = {key: x for key, x in defaults.items() if key not in settings.model_fields_set}
    if settings.precision == "default":
        changes["precision"] = jax.config.values["jax_default_matmul_precision"] or "default"
    return settings.model_copy(update=changes)


def may_saturate(settings: Settings) -> bool:
    """Whether to look for tasks on which more steps do not help the reference."""
    return settings.split != "train" or settings.search == "full"


def steps_for(family: TaskFamily, settings: Settings) -> int:
    if settings.steps is None and family.num_steps is not None:
        check_count(f"The num_steps of {family.name}", family.num_steps, _MOST["steps"])
    return int(settings.steps or family.num_steps or USUAL_STEPS)


def check_limits(settings: Settings) -> None:
    """For a benchmark that is about to run. Stored results may have any settings."""
    for key, most in _MOST.items():
        value = getattr(settings, key)
        for count in value if isinstance(value, tuple) else filter(None, [value]):
            check_count(f"{key} (--{key.replace('_', '-')})", count, most)
    check_count("--trials times --tuning-seeds", settings.trials * settings.tuning_seeds, 1_000_000)
