"""The settings of a benchmark."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import jax
import pydantic

from metaopt._config import settings as config
from metaopt._config import specs
from metaopt._config.settings import AnyCase, OneOrMany, Specs
from metaopt._util.errors import MetaoptError, check_count
from metaopt._util.limits import Count, Positive, Whole
from metaopt.tasks import TaskFamily
from metaopt.tasks.metrics import Metric

Search = Literal["full", "grid", "random"]

USUAL_STEPS = 200
_FULL_SEARCH = {"trials": 16, "tuning_seeds": 1, "finalists": 3}
_OTHER_SEARCHES = {"trials": 7, "tuning_seeds": 2, "finalists": 0}
_MOST = {"steps": 10**8, "horizons": 10**8, "seeds": 10_000, "eval_batches": 100_000}


def _precision(name: object) -> str:
    """Accepts any name that JAX has for a precision. Only its dot algorithms have capitals."""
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
    """The SPECs to compare. A hand-designed optimizer is tuned, unless it has a learning_rate."""
    tasks: Specs = ("quick",)
    """The tasks, as names, suites, data files or my.py:task."""
    steps: Count | None = None
    """The step budget. By default each task takes its own, or 200 if it has none."""
    seeds: Count = 4
    """The number of fresh seeds for the reported runs. Every optimizer gets the same ones."""
    seed: Whole = 0
    """Another value changes every seed."""
    references: Specs = ("adamw",)
    """Speed-ups are measured over each of these. The first decides the ranking."""
    max_budget: Annotated[Count, pydantic.Field(le=1024)] = 8
    """A reference is retuned at steps x 2^k, from steps / max_budget to steps x max_budget."""
    split: Annotated[Literal["auto", "train", "valid"], AnyCase] = "auto"
    """The data on which runs are judged. Auto is valid where a task has it, and else train."""
    metric: Annotated[str, AnyCase] = "auto"
    """What is judged there, such as loss, accuracy, max:NAME or min:NAME. Auto is the task's own
    choice, which is usually its loss."""
    search: Annotated[Search, AnyCase] = "full"
    """The full search tunes the rate, weight decay, the outer layers and momentum together. The
    grid tunes only the rate. The random search tries quasi-random points."""
    trials: Annotated[Count, pydantic.Field(ge=3, le=10_000)] | None = None
    """The settings that each optimizer tries. The default is 16 for the full search, else 7."""
    tuning_seeds: Count | None = None
    """The seeds of each trial. The default is 1 for the full search, else 2."""
    finalists: Whole | None = None
    """This many of the best trials run on two more seeds before one is chosen. The default is 3
    for the full search, else 0."""
    untuned: Annotated[tuple[str, ...], OneOrMany] = ()
    """These SPECs also run with one setting for all tasks, as rivals to an untuned optimizer."""
    untuned_from: str | None = None
    """The stored results that give those settings. By default they are chosen on these tasks."""
    tune_learned: bool = False
    """Whether to tune a multiplier on each learned optimizer's steps."""
    misdeclare: bool = False
    """Whether to rerun each winner with half and twice the true num_steps declared."""
    reuse: Annotated[tuple[str, ...], OneOrMany] = ()
    """Cells are taken from these stored results wherever the method, task and optimizer agree."""
    eval_batches: Count = 64
    """The number of batches behind a final score that does not count each row once."""
    precision: Annotated[str, pydantic.BeforeValidator(_precision)] = "default"
    """The precision of matrix products: highest, high, or default, which is JAX's setting."""
    horizons: Annotated[tuple[Count, ...], OneOrMany] = ()
    """The benchmark is repeated at each of these step budgets."""
    widths: Annotated[tuple[Positive, ...], OneOrMany] = ()
    """The benchmark is repeated at each of these multiples of the tasks' widths."""
    devices: Count | None = None
    """The number of devices to use. The default is all of them."""
    memory_gib: Positive | None = None
    """The memory that a batch of runs may take on each device. The default is half of it."""

    @pydantic.field_validator("references")
    @classmethod
    def _one_spelling(cls, listed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(specs.canonical, listed))


METHOD = (
    *("seeds", "seed", "eval_batches", "precision"),
    *("search", "trials", "tuning_seeds", "finalists"),
)
"""These settings decide how a cell turns out, along with its task's steps, split and metric."""


class Effort(NamedTuple):
    """The tuning that each optimizer gets on each task. `Settings` explains the fields."""

    trials: int
    tuning_seeds: int
    finalists: int


def effort_of(settings: Settings) -> Effort:
    """Fills what the settings leave open with the defaults of their search."""
    usual = _FULL_SEARCH if settings.search == "full" else _OTHER_SEARCHES
    return Effort(**usual | settings.model_dump(include=set(usual), exclude_none=True))


def steps_for(family: TaskFamily, settings: Settings) -> int:
    """Returns a task's step budget."""
    if settings.steps is None and family.num_steps is not None:
        check_count(f"The num_steps of {family.name}", family.num_steps, _MOST["steps"])
    return int(settings.steps or family.num_steps or USUAL_STEPS)


def split_for(family: TaskFamily, settings: Settings) -> str:
    """Returns the split on which a task is judged."""
    usual = "valid" if "valid" in family.splits else "train"
    if (split := usual if settings.split == "auto" else settings.split) not in family.splits:
        raise MetaoptError(f"The task {family.name} has no {split} data.")
    return split


def metric_for(family: TaskFamily, settings: Settings) -> Metric:
    """Returns the metric by which a task is judged."""
    own = family.metric if isinstance(family.metric, str) else "loss"  # it may be a user's method
    return Metric.resolve(own if settings.metric == "auto" else settings.metric, [family])


def completed(settings: Settings, families: Sequence[TaskFamily]) -> Settings:
    """Checks the limits, and fills in each default on which the tasks agree, for the record."""
    for key, most in _MOST.items():  # stored results may exceed these, so `Settings` allows it
        value = getattr(settings, key)
        for count in value if isinstance(value, tuple) else filter(None, [value]):
            check_count(f"{key} (--{key.replace('_', '-')})", count, most)
    effort = effort_of(settings)
    check_count("--trials times --tuning-seeds", effort.trials * effort.tuning_seeds, 1_000_000)
    changes: dict[str, object] = effort._asdict()
    for key, choose in [("split", split_for), ("metric", metric_for)]:
        if len(chosen := {str(choose(family, settings)) for family in families}) == 1:
            changes[key] = chosen.pop()
    if all(family.num_steps is None for family in families):
        changes["steps"] = settings.steps or USUAL_STEPS
    if settings.precision == "default":
        changes["precision"] = jax.config.values["jax_default_matmul_precision"] or "default"
    return settings.model_copy(update=changes)
