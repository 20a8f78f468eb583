"""The settings of a meta-training run, and the values of those that its user leaves unset."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import pydantic

from metaopt._config import specs
from metaopt._config.settings import AnyCase, Metric, OneOrMany, Settings, Specs
from metaopt._util.errors import MetaoptError
from metaopt._util.limits import Count, Decay, Positive, Whole
from metaopt.base import LearnedOptimizer, Scalar
from metaopt.estimators import Estimator
from metaopt.estimators.resolve import estimator_of
from metaopt.learned import resolve, versions
from metaopt.tasks import Task, TaskFamily, metrics

Weighting = Annotated[Literal["mean", "late", "final"], AnyCase]
Split = Annotated[Literal["train", "valid"], AnyCase]
Method = Annotated[Literal["gradient", "search"], AnyCase]
Seeds = Annotated[Count, pydantic.Field(ge=2, le=10_000)]

FINAL_BATCHES = 32
_FOR_ANY_ARCHITECTURE = {
    "estimator": "nres",
    "pairs": 8,
    "window": 20,
    "sigma": 0.02,
    "evaluate_seeds": 8,
    "outer_optimizer": "adam",
    "outer_rate": 3e-3,
    "outer_steps": 1000,
    "decay_steps": 0,
}
"""An architecture's `recipe_defaults` take the place of these."""
_MIN_HORIZON, _MAX_HORIZON = 100, 400
_MINUTES = 4.0
SEEDS_AFTER_A_SEARCH = 4
_UNLIMITED_STEPS = 1_000_000
_TRAINING_PER_EVALUATION = 12

_LENGTH = {"outer_steps", "max_minutes"}
_MACHINE = {"devices", "steps_per_dispatch"}
_FREE_TO_CHANGE = _LENGTH | _MACHINE | {"checkpoint_every", "keep_checkpoints"}
"""These change how a run is carried out or when it stops, but not what any step computes."""
_NOT_FOR_A_SEARCH = {"frozen", "teacher", "horizon_growth_steps", "validate_every"}
_STEER_THE_GRADIENT = {"estimator", "pairs", "window", "sigma", "sparsity", "outer_steps"}
_STEER_THE_GRADIENT |= {"outer_optimizer", "outer_rate", "decay_steps"}
_STEER_THE_GRADIENT |= {"evaluate_every", "evaluate_seeds"}
_SHIPPED_WEIGHTS = "init_from", "teacher"
"""These may name the shipped optimizer, whose version a run must keep."""

_ADDED_SINCE: dict[str, Any] = {
    "own_horizons": False,
    "final_batches": 1,
    "evaluate_every": 0,
    "evaluate_seeds": 8,
    "hold_out": False,
    "calibrate_loss": False,
    "method": "gradient",
    "group_horizons": False,
}
"""A stored run that lacks one of these keys is older than the key, and behaved as this value."""


class Recipe(Settings):
    """Everything that decides a meta-training run. Each key is also a flag of `metaopt train`.

    `train` takes a key that is unset or None from the run that it continues. For a new run, it
    chooses the value to suit the architecture and the tasks.

    Args:
        **values: The keys below. An unknown key, or a value out of range, raises `MetaoptError`.

    Examples:
        >>> import metaopt
        >>> recipe = metaopt.Recipe(optimizer="adafac_mlp", estimator="pes", pairs=16)
        >>> recipe.pairs, recipe.sigma
        (16, None)
    """

    optimizer: str | None = None
    """The architecture, as a SPEC. Default: that of init_from."""
    init_from: str | None = None
    """A weight file, a run's folder or `pretrained` to start from. Default: `pretrained`, or fresh
    weights if you name an optimizer."""
    frozen: Annotated[tuple[str, ...], OneOrMany] = ()
    """Every part of theta whose path contains one of these stays fixed."""
    tasks: Specs = ("quick",)
    """Tasks, suites, data files or my.py:task."""
    method: Method | None = None
    """Whether all of theta follows a meta-gradient, or a search moves it in a few directions, one
    trial an outer step. Default: search, if the time buys under 500 episodes of each task, the run
    has an init_from, and you give no key that steers the gradient."""
    trial_seeds: Count = 1
    """The episodes of each task family in a trial of the search."""
    estimator: str | None = None
    """The meta-gradient estimator, as a SPEC. Default: the architecture's."""
    pairs: Count | None = None
    """The antithetic pairs for each task family, over all devices. Default: the architecture's."""
    window: Count | None = None
    """The inner steps in an outer step, unless the estimator runs whole episodes. Default: 20."""
    sigma: Positive | None = None
    """The size of the perturbations of theta. Default: the architecture's."""
    min_horizon: Count | None = None
    """Episode lengths are log-uniform from this to max_horizon. Default: 100."""
    max_horizon: Count | None = None
    """The length of the longest episode. Default: 400."""
    horizon_growth_steps: Whole = 0
    """The longest episode grows from min_horizon to max_horizon over this many outer steps."""
    own_horizons: bool | None = None
    """A task that states its num_steps gets episodes of that length. Default: true, unless you
    give a horizon."""
    group_horizons: bool = True
    """A tiny model's episodes come in groups of about one length, which a CPU runs at once."""
    objective: Weighting | None = None
    """An episode's steps are weighted evenly, by (t/T)^24, or on the last alone. Default: final, or
    mean for an estimator that cannot see beyond its window."""
    split: Split | None = None
    """The data on which the objective is measured. Default: valid, where a task has it."""
    metric: Metric | None = None
    """What to optimise, as in accuracy, max:return or min:error. Default: each task's own metric,
    which is usually its loss."""
    final_batches: Count | None = None
    """The final objective is a mean over this many batches. Default: 32."""
    hold_out: bool | None = None
    """Some rows are set aside if a task lacks validation or test rows. Default: true, unless you
    ask for the split train."""
    calibrate_loss: bool = True
    """Short runs find a scale for a loss of your own that a log does not suit."""
    teacher: str | None = None
    """An optimizer to imitate, as a SPEC."""
    teacher_steps: Whole = 0
    """The teacher's weight falls from 1 to 0 over this many outer steps. With 0 it stays at 1."""
    outer_steps: Count | None = None
    """The run stops after this many. Raising it extends a run. Default: the architecture's."""
    max_minutes: Positive | None = None
    """The run stops sooner if it would take longer. Default: 4, unless you give outer_steps."""
    outer_optimizer: str | None = None
    """The optimizer of theta, as a SPEC. Default: the architecture's."""
    outer_rate: Positive | None = None
    """The outer optimizer's learning rate. Default: the architecture's."""
    decay_steps: Whole | None = None
    """The outer rate warms up, then falls to a twentieth over this many outer steps. With 0 it is
    constant. Default: the architecture's, or 0 if you give the run's length."""
    sparsity: Decay = 0.0
    """After each step, every meta-parameter moves back towards its start by this share of the rate.
    Under Adam, one whose meta-gradient is less than this share of its noise stays at its start."""
    balance: bool = True
    """Each family's meta-gradient is divided by its running norm, and clipped at three times it."""
    precision: Annotated[Literal["highest", "high", "default"], AnyCase] = "highest"
    """The precision of matrix products. Lower ones can drown the loss differences that ES reads."""
    seed: Whole = 0
    """It decides theta's start and every sample."""
    evaluate_every: Whole | None = None
    """The outer steps between comparisons with the starting weights. With 0 there is no verdict,
    and the latest weights are kept. Default: the steps that cost as much as 12 comparisons."""
    evaluate_seeds: Seeds | None = None
    """The episodes of each task family in a comparison. Default: the architecture's."""
    validate_every: Whole = 0
    """The outer steps between benchmarks against tuned AdamW. The best weights in these are kept
    as best.safetensors. With 0 there are none."""
    validate_tasks: Specs = ("meta_valid",)
    """The tasks of that benchmark."""
    validate_steps: Count = 200
    """The length of that benchmark's runs."""
    checkpoint_every: Count | None = None
    """The outer steps between checkpoints. Default: 200, or 20 if episodes run whole."""
    keep_checkpoints: Annotated[Count, pydantic.Field(ge=2)] = 3
    """This many checkpoints are kept, and older ones are removed."""
    devices: Count | None = None
    """The number of devices to use. Default: all of them."""
    steps_per_dispatch: Count | None = None
    """The host starts this many outer steps before it reads any. Default: 1 on a CPU, else 10."""
    license: str | None = None
    """The weight file records this licence."""

    @classmethod
    def _migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A file that turned `auto_defaults` off gets the values that this stood for."""
        if str(values.pop("auto_defaults", True)).lower() != "false":
            return values
        meant = {"objective": "mean", "split": "train", "checkpoint_every": 200}
        meant |= {"own_horizons": False, "final_batches": 1}
        meant |= {} if "init_from" in values else {"optimizer": "eigen"}
        meant |= {"outer_steps": _UNLIMITED_STEPS} if "max_minutes" in values else {}
        return _FOR_ANY_ARCHITECTURE | meant | values

    @pydantic.field_validator("optimizer", "init_from", "estimator", "outer_optimizer", "teacher")
    @classmethod
    def _one_spelling(cls, spec: str | None) -> str | None:
        return None if spec is None else specs.canonical(spec)

    @pydantic.field_validator("tasks", "validate_tasks")
    @classmethod
    def _one_spelling_each(cls, listed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(specs.canonical, listed))

    @pydantic.model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.min_horizon and self.max_horizon and self.min_horizon > self.max_horizon:
            raise ValueError(
                f"min_horizon (--min-horizon) is {self.min_horizon}, above max_horizon "
                f"(--max-horizon), which is {self.max_horizon}."
            )
        if self.teacher_steps and not self.teacher:
            raise ValueError("teacher_steps (--teacher-steps) needs a teacher (--teacher).")
        return self

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)


class ResolvedRecipe(Recipe):
    """A recipe in which every default has been chosen, but perhaps `method`. A run stores this."""

    estimator: str
    pairs: Count
    window: Count
    sigma: Positive
    min_horizon: Count
    max_horizon: Count
    own_horizons: bool
    objective: Weighting
    split: Split
    final_batches: Count
    hold_out: bool
    outer_steps: Count
    outer_optimizer: str
    outer_rate: Positive
    decay_steps: Whole
    evaluate_every: Whole
    evaluate_seeds: Seeds
    checkpoint_every: Count


class Horizons(NamedTuple):
    """The lengths of a family's episodes, which are log-uniform."""

    shortest: int
    """The fewest updates in an episode."""
    longest: int
    """The most updates in an episode."""
    are_own: bool = False
    """Whether they are the family's `num_steps`. A member may then state a shorter one."""
    grown: Scalar | None = None
    """The share of the way from `shortest` to `longest`, in logs, that is open so far."""

    @staticmethod
    def of(recipe: ResolvedRecipe, family: TaskFamily) -> "Horizons":
        if recipe.own_horizons and family.num_steps:
            return Horizons(family.num_steps, family.num_steps, are_own=True)
        return Horizons(recipe.min_horizon, recipe.max_horizon)

    @property
    def mean(self) -> float:
        spread = self.longest - self.shortest
        return spread / math.log(self.longest / self.shortest) if spread else self.longest

    def draw(self, task: Task, key: jax.Array) -> jax.Array:
        if self.are_own and task.num_steps is not None:
            return jnp.clip(task.num_steps, 1, self.longest)
        shortest, longest = self.shortest, self.longest
        if self.grown is not None:
            longest = shortest * (longest / shortest) ** self.grown
        return jnp.round(shortest * (longest / shortest) ** jax.random.uniform(key))


def read_stored(path: Path) -> Recipe:
    """Reads the recipe that a run stored, with the meaning that it had when it was written."""
    values = _ADDED_SINCE | Recipe.read(path)._given()
    if not values.keys() & {"optimizer", "init_from"}:
        values["optimizer"] = "eigen"
    for key in values.keys() & _SHIPPED_WEIGHTS:
        values[key] = resolve.pinned(values[key], 1)  # no version was named while there was one
    if "metric" in values:  # a name without a direction was minimised
        values["metric"] = str(metrics.Metric.parse(values["metric"]))
    return Recipe(**values)


def starting_point(asked: Recipe, stored: Recipe | None) -> Recipe:
    """Lays what was asked for over the stored run, and names the shipped optimizer's version."""
    values = asked._given()
    for key in values.keys() & _SHIPPED_WEIGHTS:
        by_version = [resolve.pinned(values[key], version) for version in versions.FILES]
        was = stored and getattr(stored, key)
        values[key] = was if was in by_version else resolve.pinned(values[key], versions.NEWEST)
    if stored:
        if (metric := values.get("metric")) and stored.metric:
            settled = metrics.Metric.parse(stored.metric)
            if metric == settled.name or metrics.Metric.parse(metric) == settled:
                values["metric"] = stored.metric
        left_out = _MACHINE | (_LENGTH if _LENGTH & values.keys() else set())
        values = stored.model_dump(exclude=left_out, exclude_none=True) | values
    elif not values.keys() & {"optimizer", "init_from"}:
        values["init_from"] = f"pretrained@{versions.NEWEST}"
    return Recipe(**values)


def with_defaults(
    recipe: Recipe,
    architecture: LearnedOptimizer,
    families: list[TaskFamily],
    estimator: Estimator | None,
) -> ResolvedRecipe:
    """Chooses every key that is unset. `estimator` is the object that the caller gave, if any."""
    given = recipe._given()
    chosen: dict[str, Any] = {**_FOR_ANY_ARCHITECTURE, **architecture.recipe_defaults}
    if "window" in given and chosen["estimator"] == "full_es":  # which would ignore the window
        chosen["estimator"] = "nres"
    if _LENGTH & given.keys():  # the architecture's schedule suits only its own length
        chosen |= {"outer_steps": _UNLIMITED_STEPS, "decay_steps": 0}
    else:
        chosen.setdefault("max_minutes", _MINUTES)
    values = chosen | given
    estimator = estimator_of(estimator or values["estimator"], window=values["window"])

    gives_horizons = recipe.min_horizon or recipe.max_horizon or recipe.horizon_growth_steps
    has_valid = any("valid" in family.splits for family in families)
    values.setdefault("own_horizons", not gives_horizons)
    values.setdefault("min_horizon", min(_MIN_HORIZON, values.get("max_horizon", _MAX_HORIZON)))
    values.setdefault("max_horizon", max(_MAX_HORIZON, values["min_horizon"]))
    values.setdefault("objective", "mean" if estimator.truncated else "final")
    values.setdefault("hold_out", recipe.split != "train")
    values.setdefault("split", "valid" if has_valid else "train")
    values.setdefault("final_batches", FINAL_BATCHES)
    values.setdefault("checkpoint_every", 20 if estimator.whole_episodes else 200)
    if len(asked := {values.get("metric", family.metric) for family in families}) == 1:
        values["metric"] = str(metrics.Metric.resolve(asked.pop(), families))
    if values["split"] == "valid" and not has_valid:
        raise MetaoptError(f"The task {families[0].name} has no valid data.")
    _settle_the_method(values, given, architecture)
    resolved = ResolvedRecipe.of(None, {"evaluate_every": 0} | values)
    values.setdefault("evaluate_every", _evaluation_period(resolved, families, estimator))
    return ResolvedRecipe(**values)


def _settle_the_method(
    values: dict[str, Any], given: dict[str, Any], architecture: LearnedOptimizer
) -> None:
    """Leaves the method open only if either would do. `budget.with_method` then chooses."""
    obstacles = [f"{key} is set" for key in sorted(_NOT_FOR_A_SEARCH) if values.get(key)]
    if values.get("evaluate_every") == 0:
        obstacles.append("evaluate_every is 0")
    if values["objective"] != "final":
        obstacles.append(f"the objective is {values['objective']}")
    if not architecture.directions(jax.eval_shape(lambda: architecture.init(jax.random.key(0)))):
        obstacles.append(f"{architecture.name} names no directions")
    if values.get("trial_seeds", 1) > 1:
        values.setdefault("method", "search")
    if values.get("method") == "search":
        if obstacles:
            raise MetaoptError(f"The method cannot be search, since {' and '.join(obstacles)}.")
        values["evaluate_seeds"] = given.get("evaluate_seeds", SEEDS_AFTER_A_SEARCH)
    if obstacles or _STEER_THE_GRADIENT & given.keys() or "init_from" not in values:
        values.setdefault("method", "gradient")


def _evaluation_period(
    recipe: ResolvedRecipe, families: list[TaskFamily], estimator: Estimator
) -> int:
    """Counts the outer steps that take as long as `_TRAINING_PER_EVALUATION` evaluations."""
    on_cpu = jax.default_backend() == "cpu"
    # This is the cost of an evaluation over that of an outer step, if both ran whole episodes.
    cost = recipe.evaluate_seeds / (recipe.pairs * estimator.runs_per_particle)
    if not on_cpu:  # an accelerator runs few episodes no sooner than many
        cost = max(cost, 1)
    if not estimator.whole_episodes:
        horizons = [Horizons.of(recipe, family) for family in families]
        cost *= max(max(h.mean if on_cpu else h.longest for h in horizons) / estimator.window, 1)
    return math.ceil(_TRAINING_PER_EVALUATION * cost)


def check_same_run(stored: Recipe, new: Recipe, folder: Path) -> None:
    """Refuses the changes that would make `new` another run than the one in `folder`."""
    before: Mapping[str, Any] = stored.model_dump(exclude=_FREE_TO_CHANGE)
    changes = [
        f"{key}: {value!r} -> {getattr(new, key)!r}"
        for key, value in before.items()
        if value != getattr(new, key)
    ]
    if changes:
        raise MetaoptError(
            f"{folder} holds a run with another recipe. "
            f"Choose another --out, or undo: {'; '.join(changes)}."
        )
