"""The settings of a meta-training run."""

from typing import Annotated, Any, Literal, Self

import pydantic

from metaopt._config import specs
from metaopt._config.settings import (
    AnyCase,
    Count,
    Metric,
    OneOrMany,
    Positive,
    Settings,
    Share,
    Specs,
    Whole,
)
from metaopt._util import files
from metaopt._util.errors import MetaoptError

# These change how a run is carried out or when it stops, but not what any step computes.
_FREE_TO_CHANGE = {
    *("outer_steps", "max_minutes", "auto_defaults"),
    *("devices", "steps_per_dispatch", "checkpoint_every", "keep_checkpoints"),
}
FILE_NAME = "recipe.toml"


class Recipe(Settings):
    """Everything that decides a meta-training run. Each key is also a flag of `metaopt train`.

    The values below are the fixed defaults. `train` takes a key that was left unset from the run
    that it continues, or else chooses it for the architecture and the tasks: see `auto_defaults`.

    Args:
        **values: The keys below. An unknown key, or a value out of range, raises `MetaoptError`.

    Examples:
        >>> import metaopt
        >>> recipe = metaopt.Recipe(optimizer="adafac_mlp", estimator="pes", pairs=16)
        >>> recipe.pairs, recipe.window
        (16, 20)
    """

    optimizer: str | None = None
    """The architecture, as a SPEC. Default: that of init_from, else eigen."""
    init_from: str | None = None
    """A weight file, a run's folder or `pretrained` to start from."""
    frozen: Annotated[tuple[str, ...], OneOrMany] = ()
    """Parts of theta to keep fixed: every path that contains one of these."""
    tasks: Specs = ("quick",)
    """Tasks, suites, data files or my.py:task."""
    auto_defaults: bool = True
    """Chooses the keys that are left unset to suit the architecture and the tasks. In a recipe
    file it is false unless the file says otherwise."""
    estimator: str = "nres"
    """The meta-gradient estimator, as a SPEC."""
    pairs: Count = 8
    """Antithetic pairs per task family, over all devices."""
    window: Count = 20
    """Inner steps per outer step."""
    sigma: Positive = 0.02
    """The size of the perturbations of theta."""
    min_horizon: Count = 100
    """Episode lengths are log-uniform from this to max_horizon."""
    max_horizon: Count = 400
    """The longest episode."""
    horizon_growth_steps: Whole = 0
    """The longest episode grows from min_horizon to max_horizon over this many outer steps."""
    own_horizons: bool = False
    """A task that states its num_steps gets episodes of that length instead."""
    objective: Annotated[Literal["mean", "late", "final"], AnyCase] = "mean"
    """How an episode's steps are weighted: evenly, by (t/T)^24, or the last alone."""
    split: Annotated[Literal["train", "valid"], AnyCase] = "train"
    """The data on which the objective is measured."""
    metric: Metric = "loss"
    """What is minimised. A minus sign maximises, as in -accuracy."""
    final_batches: Count = 1
    """Batches behind the final objective. Validation rows that fit in them each count once."""
    teacher: str | None = None
    """An optimizer to imitate, as a SPEC."""
    teacher_steps: Whole = 0
    """The teacher's weight falls from 1 to 0 over this many outer steps; 0 keeps it at 1."""
    outer_steps: Count = 1000
    """When to stop. Raising it extends a finished run."""
    max_minutes: Positive | None = None
    """Stops sooner if the run would take longer. Default: 4, or none if outer_steps is given."""
    outer_optimizer: str = "adam"
    """The optimizer of theta, as a SPEC."""
    outer_rate: Positive = 3e-3
    """Its learning rate."""
    decay_steps: Whole = 0
    """The rate warms up, then falls to a twentieth over this many outer steps; 0 keeps it flat."""
    sparsity: Share = 0.0
    """After each step, every meta-parameter moves back towards its start by this share of the rate.
    Under Adam, one whose meta-gradient is less than this share of its noise stays at its start."""
    balance: bool = True
    """Divides each family's meta-gradient by its running norm, and clips it at three times that."""
    precision: Annotated[Literal["highest", "high", "default"], AnyCase] = "highest"
    """Of matrix products. Lower ones can drown the loss differences that ES reads."""
    seed: Whole = 0
    """Decides theta's start and every sample."""
    evaluate_every: Whole = 0
    """Outer steps between comparisons with the starting weights, on the run's own tasks. With 0
    there are none, and no verdict, and the latest weights are kept."""
    evaluate_seeds: Annotated[Count, pydantic.Field(ge=2, le=10_000)] = 8
    """Episodes of each task family in a comparison."""
    validate_every: Whole = 0
    """Outer steps between benchmarks against tuned AdamW, of which the best is kept as
    best.safetensors; 0 for none."""
    validate_tasks: Specs = ("meta_valid",)
    """The tasks of that benchmark."""
    validate_steps: Count = 200
    """Its step budget."""
    checkpoint_every: Count = 200
    """Outer steps between checkpoints."""
    keep_checkpoints: Annotated[Count, pydantic.Field(ge=2)] = 3
    """Older checkpoints are removed."""
    devices: Count | None = None
    """Default: all of them."""
    steps_per_dispatch: Count | None = None
    """Outer steps that the host starts before it reads any. Default: 1 on a CPU, else 10."""
    license: str | None = None
    """Recorded in the weight file."""

    @classmethod
    def read(cls, path: files.PathLike, **overrides: Any) -> Self:
        """The recipe in a TOML file, with `overrides` in place of its values."""
        recipe = super().read(path, **overrides)
        said = "auto_defaults" in recipe.model_fields_set
        return recipe if said else cls.of(recipe, {"auto_defaults": False})

    @pydantic.field_validator("optimizer", "init_from", "estimator", "outer_optimizer", "teacher")
    @classmethod
    def _one_spelling(cls, spec: str | None) -> str | None:
        return None if spec is None else specs.canonical(spec)

    @pydantic.field_validator("tasks", "validate_tasks")
    @classmethod
    def _one_spelling_each(cls, listed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(specs.canonical, listed))

    @pydantic.model_validator(mode="after")
    def _horizons_in_order(self) -> Self:
        if self.min_horizon > self.max_horizon:
            raise ValueError(
                f"min_horizon (--min-horizon) is {self.min_horizon}, above max_horizon "
                f"(--max-horizon), which is {self.max_horizon}."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _teacher_is_named(self) -> Self:
        if self.teacher_steps and not self.teacher:
            raise ValueError("teacher_steps (--teacher-steps) needs a teacher (--teacher).")
        return self


def check_same_run(stored: Recipe, new: Recipe, folder: files.PathLike) -> None:
    """Refuses the changes that would make `new` another run than the one in `folder`."""
    before, after = stored.model_dump(), new.model_dump()
    changes = [
        f"{key}: {before[key]!r} -> {after[key]!r}"
        for key in before
        if key not in _FREE_TO_CHANGE and before[key] != after[key]
    ]
    if changes:
        raise MetaoptError(
            f"{folder} holds a run with another recipe. "
            f"Choose another --out, or undo: {'; '.join(changes)}."
        )
