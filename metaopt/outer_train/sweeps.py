"""Many runs of one recipe: over a grid of values and seeds, or as a population."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic

from metaopt._config.settings import OneOrMany, read_record
from metaopt._run import memory
from metaopt._run.feed import Feeder
from metaopt._run.mesh import Mesh
from metaopt._util import files, ownership, processes, trees
from metaopt._util.errors import MetaoptError, unknown
from metaopt._util.limits import Count, Whole
from metaopt._util.trees import Tree
from metaopt.learned import weights
from metaopt.outer_train import folder as folders
from metaopt.outer_train import problem as problems
from metaopt.outer_train import program, verdict
from metaopt.outer_train.evaluation import CURVE_ROUNDS, RANKING_ROUNDS, Evaluator, Scores
from metaopt.outer_train.history import UNSEEN_ROWS, Gain
from metaopt.outer_train.monitor import KeepsDiverging
from metaopt.outer_train.recipe import Recipe, starting_point
from metaopt.outer_train.train import TrainResult, train
from metaopt.tasks import description

FORMAT_VERSION = 1
FILE_NAME = "sweep.json"
_PARENT = "parent.safetensors"
_MOST_BYTES = 64 << 20
_SHARED_KEYS = [
    {"optimizer", "init_from"},
    {"objective", "split", "hold_out"},
    *({key} for key in ("teacher", "metric", "calibrate_loss")),
]
"""The keys of a group choose each other's defaults."""
_MOST_RUNS = 10_000
_REPLACED_SHARE = 0.25
_PERTURBATIONS = (1 / 1.5, 1.5)

Values = dict[str, Any]
"""The varied keys of one run."""


def _as_text(vary: Any) -> Any:
    if not isinstance(vary, Mapping):
        return vary
    listed = {key: v if isinstance(v, list | tuple) else [v] for key, v in vary.items()}
    return [f"{key}={value}" for key, values in listed.items() for value in values]


class Sweep(Recipe):
    """A recipe, and the values to try in it. Each key is also a flag of `metaopt sweep`.

    Args:
        **values: The keys of `Recipe`, and those below.

    Examples:
        >>> from metaopt import outer_train
        >>> outer_train.Sweep(vary="sigma=0.1,0.3").grid()
        [{'sigma': 0.1}, {'sigma': 0.3}]
    """

    vary: Annotated[tuple[str, ...], OneOrMany, pydantic.BeforeValidator(_as_text)] = ()
    """Keys and their values, as in sigma=0.05,0.1. For a SPEC with options, repeat the key."""
    seeds: Count = 1
    """The number of runs of each combination."""
    population_every: Whole = 0
    """After this many outer steps, the worst quarter of the runs copy the best, and perturb the
    varied real numbers. With 0 the runs are independent."""

    def grid(self) -> list[Values]:
        """Lists every combination of the varied values."""
        choices: dict[str, list[str]] = {}
        for item in self.vary:
            key, _, text = (part.strip() for part in item.partition("="))
            if not text:
                raise MetaoptError(f"--vary takes key=value,value; got {item!r}.")
            if (key := key.lower().replace("-", "_")) not in Recipe.model_fields:
                raise unknown("key in --vary:", key, Recipe.model_fields)
            choices.setdefault(key, []).extend([text] if ":" in text else text.split(","))
        if (runs := self.seeds * np.prod([float(len(c)) for c in choices.values()])) > _MOST_RUNS:
            raise MetaoptError(f"That is {runs:,.0f} runs; a sweep has at most {_MOST_RUNS:,}.")
        grid = []
        for combination in itertools.product(*choices.values()):
            recipe = self.recipe(dict(zip(choices, combination, strict=True)))
            grid.append(recipe.model_dump(mode="json", include=set(choices)))
        return [values for place, values in enumerate(grid) if values not in grid[:place]]

    def recipe(self, values: Values) -> Recipe:
        """Returns the recipe with these values."""
        said = self.model_dump(include=set(Recipe.model_fields), exclude_unset=True)
        return Recipe(**said | values)

    @pydantic.model_validator(mode="after")
    def _population_counts_steps(self) -> Self:
        keys = {item.partition("=")[0].strip().lower().replace("-", "_") for item in self.vary}
        if self.population_every and (self.max_minutes or keys & {"max_minutes", "outer_steps"}):
            raise ValueError("The runs of a population must all have the same --outer-steps.")
        return self


class Member(pydantic.BaseModel):
    """One run of a sweep."""

    name: str
    """Its folder, under the sweep's."""
    values: Values
    """Its values of the varied keys."""
    seed: int
    """Its recipe's seed."""
    born: int = 0
    """The population's outer step at which it copied its `parent`."""
    parent: str | None = None
    """The name of the run whose weights it started from."""


class Standing(pydantic.BaseModel):
    """One row of a sweep's ranking: the runs that share their values.

    Examples:
        >>> from metaopt import outer_train
        >>> list(outer_train.Standing.model_fields)
        ['values', 'gain', 'runs', 'test_gain']
    """

    values: Values
    """The values of the varied keys."""
    gain: Gain
    """The runs' mean gain over the first run's starting weights, on the objective's rows and on
    seeds that no run has seen. It decides the order."""
    runs: dict[str, float]
    """Each run's folder and its own gain, best first."""
    test_gain: Gain | None = None
    """The same gain on held-out rows, which decide nothing. It is None if a task has none."""


class _Record(pydantic.BaseModel):
    """The schema of `sweep.json`."""

    format_version: int = FORMAT_VERSION
    """The version of this schema."""
    founders: list[Member]
    """The runs with which the sweep began."""
    members: list[Member]
    """The runs that it has now."""
    population_every: int
    """The setting of that name."""
    step: int = 0
    """The outer step after which the population last changed."""
    ranking: list[Standing] = []
    """The result, once the sweep has ended."""


class _Trained(NamedTuple):
    """A run that has been trained as far as it should be for now."""

    member: Member
    """The run's place in the sweep."""
    problem: problems.Problem
    """The objects of its recipe."""
    result: TrainResult | None
    """Its result, or None if it kept diverging."""


def sweep(
    settings: Recipe | files.PathLike | None = None,
    *,
    out: files.PathLike = "runs/sweep",
    progress: bool = True,
    **overrides: Any,
) -> list[Standing]:
    """Meta-trains a recipe with several values and seeds, and ranks the results, best first.

    All runs are ranked on the same episodes: those of the recipe without the varied values. The
    same call continues a sweep that was interrupted.

    Args:
        settings: A `Sweep` or a `Recipe`, or its TOML file.
        out: The folder for the runs' folders, and for `sweep.json`.
        progress: Whether to show each run's progress on standard error.
        **overrides: Keys of `Sweep`, with objects where `train` takes them. `vary` may be a dict.

    Examples:
        >>> from metaopt import outer_train
        >>> best, *others = outer_train.sweep(
        ...     optimizer="learnable_sgd", tasks="quadratic", vary={"sigma": [0.1, 0.3]}, seeds=2
        ... )  # doctest: +SKIP

    References:
        Jaderberg et al., Population Based Training of Neural Networks, 2017.
        https://arxiv.org/abs/1711.09846
    """
    given, recorded = problems.split_objects(overrides)
    folder = files.destination(out)
    runs = _Runs(Sweep.of(settings, recorded), given, folder, progress)
    with contextlib.ExitStack() as stack:
        with processes.failing_together():
            if processes.is_main_process():
                claim = ownership.claim(
                    folder, "sweep", [FILE_NAME, f"step-*/{_PARENT}"], _recognise
                )
                runs.output = stack.enter_context(claim)
            record = runs.first_record()
        if every := runs.settings.population_every:
            last = runs.judged.recipe.outer_steps
            for step in range(record.step + every, last, every):
                members = runs.next_population(runs.train(record.members, step), step)
                record = runs.save(record, members=members, step=step, ranking=[])
            trained = runs.train(record.members, last)
        else:
            trained = runs.train(record.members)
        return runs.save(record, ranking=runs.rank(trained)).ranking


def _read(path: Path) -> _Record:
    return read_record(_Record, path, "sweep", _MOST_BYTES, FORMAT_VERSION)


def _recognise(folder: Path) -> list[str]:
    try:
        _read(folder / FILE_NAME)
    except MetaoptError:
        return []
    parents = folder.glob(f"step-*/{_PARENT}")
    return [FILE_NAME, *(path.relative_to(folder).as_posix() for path in parents)]


class _Judge:
    """It scores the weights of many runs, of any architecture, on one recipe's episodes."""

    def __init__(self, problem: problems.Problem) -> None:
        self._problem, self._mesh = problem, Mesh(problem.recipe.devices)
        self._feeders = [Feeder(family, self._mesh) for family in problem.families]
        self._evaluators: dict[str, Evaluator] = {}
        self._scores: dict[tuple[str, str, range, bool], Scores] = {}
        self.has_test_rows = {part.verdict_rows for part in problem.parts} <= UNSEEN_ROWS

    def scores(self, run: problems.Problem, theta: Tree, rounds: range, on_test: bool) -> Scores:
        key = run.architecture.name, trees.digest(theta), rounds, on_test
        if key not in self._scores:
            self._scores[key] = self._evaluator(run)(theta, rounds, on_test)
        return self._scores[key]

    def _evaluator(self, run: problems.Problem) -> Evaluator:
        if (name := run.architecture.name) not in self._evaluators:
            problem = dataclasses.replace(
                self._problem, architecture=run.architecture, theta_shapes=run.theta_shapes
            )
            self._evaluators[name] = Evaluator(problem, self._mesh, self._feeders)
            with program.compiling(self._mesh, self._check_memory) as compiler:
                self._evaluators[name].compile(compiler)
        return self._evaluators[name]

    def _check_memory(self, scratch: int) -> None:
        memory.check(self._mesh, scratch, "Ranking the runs", "Lower --evaluate-seeds.")


@dataclasses.dataclass
class _Runs:
    """It trains, replaces and ranks the runs of a sweep."""

    settings: Sweep
    """The recipe, and the values to try."""
    objects: dict[str, Any]
    """What the caller gave in place of SPECs."""
    folder: Path
    """The sweep's folder."""
    progress: bool
    """Whether each run shows its progress."""
    output: ownership.OutputFolder | None = None
    """The folder as the main process may change it."""

    def __post_init__(self) -> None:
        """Checks every combination before any is run."""
        seed, grid = self.settings.seed, self.settings.grid()
        self._founders = [
            Member(name=_name(values | {"seed": number}), values=values, seed=number)
            for values in grid
            for number in range(values.get("seed", seed), 2**31)[: self.settings.seeds]
        ]
        if len({member.name for member in self._founders}) < len(self._founders):
            raise MetaoptError("--vary seed and --seeds give one seed twice. Use just one of them.")
        if self.settings.population_every and len(self._founders) < 2:
            raise MetaoptError("A population needs two runs or more: give --vary or --seeds.")
        self._follow_a_stored_run()
        built = list(map(self._problem, self._founders))
        for member, problem in zip(self._founders, built, strict=True):
            folders.check(self.folder / member.name, problem.recipe)
        self.first = built[0]
        self.judged = problems.build(self.settings.recipe({}), self.objects)
        self._judge = _Judge(self.judged)

    def _follow_a_stored_run(self) -> None:
        """Runs that are added to a sweep share its start and objective, whatever the defaults."""
        stored = (folders.stored_run(self.folder / member.name) for member in self._founders)
        if found := next(filter(None, stored), None):
            varied = set(self._founders[0].values)
            varied |= {"objective"} if "estimator" in varied else set()
            shared = {key for keys in _SHARED_KEYS if not keys & varied for key in keys}
            asked = self.settings.recipe(self._founders[0].values)
            kept = starting_point(asked, found[1]).model_dump(include=shared, exclude_none=True)
            self.settings = Sweep.of(self.settings, kept)

    def _objects(self, values: Values) -> dict[str, Any]:
        return {key: value for key, value in self.objects.items() if key not in values}

    def _problem(self, member: Member) -> problems.Problem:
        """Builds a run's recipe. A copy has its own start, which `train` is told."""
        stored = None if member.parent else folders.stored_run(self.folder / member.name)
        keys = self._objects(member.values) | {"seed": member.seed}
        return problems.build(self.settings.recipe(member.values), keys, stored)

    def first_record(self) -> _Record:
        """Independent runs keep their own state, so only a population needs the stored one."""
        every, path = self.settings.population_every, self.folder / FILE_NAME
        fresh = _Record(founders=self._founders, members=self._founders, population_every=every)
        if not path.exists():
            return fresh
        stored = _read(path)
        if stored.population_every != every or (every and stored.founders != fresh.founders):
            raise MetaoptError(
                f"{self.folder} holds another population, or none. Choose another --out."
            )
        return stored if every else fresh

    def save(self, record: _Record, **changes: Any) -> _Record:
        record = record.model_copy(update=changes)
        with processes.failing_together():
            if self.output:
                self.output.write(FILE_NAME, record.model_dump_json(indent=1))
        return record

    def train(self, members: list[Member], step: int | None = None) -> list[_Trained]:
        """Trains up to the population's `step`, or else to each run's own end."""
        trained = []
        for place, member in enumerate(members, 1):
            if self.progress:
                description.show([f"\nRun {place} of {len(members)}: {member.name}"])
            problem, keys = self._problem(member), self._objects(member.values)
            keys |= {"seed": member.seed} | ({"outer_steps": step - member.born} if step else {})
            keys |= {"method": problem.recipe.method or "gradient"}  # the same for every run
            if member.parent:
                keys |= {"optimizer": problem.architecture, "init_from": self._start_of(member)}
            recipe, out = self.settings.recipe(member.values), self.folder / member.name
            try:
                result = train(recipe, out=out, progress=self.progress, **keys)
            except KeepsDiverging as error:
                warnings.warn(f"{member.name} counts as diverged. {error}", stacklevel=1)
                result = None
            if result and not result.finished:
                raise KeyboardInterrupt
            trained.append(_Trained(member, problem, result))
        return trained

    def _start_of(self, member: Member) -> Path:
        return (self.folder / member.name / _PARENT).resolve()

    def _gain(self, runs: list[_Trained], rounds: range, on_test: bool = False) -> Gain:
        start = self._judge.scores(self.first, self.first.start(), rounds, on_test)
        scores = [
            self._judge.scores(run.problem, run.result.theta, rounds, on_test)
            if run.result
            else start._replace(scores=start.scores * np.nan)
            for run in runs
        ]
        joined = (map(np.concatenate, zip(*x, strict=True)) for x in ([start] * len(runs), scores))
        return verdict.gain(*(Scores(*arrays) for arrays in joined))

    def next_population(self, trained: list[_Trained], step: int) -> list[Member]:
        """Each of the worst gives its place to a perturbed copy of one of the best."""
        rng = np.random.default_rng([self.settings.seed, step])
        order = sorted(trained, key=lambda run: -self._gain([run], CURVE_ROUNDS).mean)
        count = max(int(_REPLACED_SHARE * len(order)), 1)
        members = [run.member for run in order[:-count]]
        for number, (parent, problem, result) in enumerate(order[:count]):
            if result is None:
                raise MetaoptError(f"Nearly every run has diverged by outer step {step}.")
            values = {
                key: float(f"{x * rng.choice(_PERTURBATIONS):.3g}") if isinstance(x, float) else x
                for key, x in parent.values.items()
            }
            child = Member(
                name=_name({"step": step, "copy": number} | values),
                values=values,
                seed=int(rng.integers(2**31)),
                born=step,
                parent=parent.name,
            )
            with processes.failing_together():
                if self.output:
                    content = weights.serialize(problem.architecture, result.theta, {})
                    self.output.write(f"{child.name}/{_PARENT}", content)
            members.append(child)
        return members

    def rank(self, trained: list[_Trained]) -> list[Standing]:
        groups: dict[str, list[_Trained]] = {}
        for run in trained:
            key = run.member.name if self.settings.population_every else _name(run.member.values)
            groups.setdefault(key, []).append(run)
        ranking = []
        for runs in groups.values():
            gains = {run.member.name: self._gain([run], RANKING_ROUNDS).mean for run in runs}
            best_first = dict(sorted(gains.items(), key=lambda item: -item[1]))
            gain = self._gain(runs, RANKING_ROUNDS)
            on_test = self._gain(runs, RANKING_ROUNDS, True) if self._judge.has_test_rows else None
            values = runs[0].member.values
            ranking.append(Standing(values=values, gain=gain, runs=best_first, test_gain=on_test))
        return sorted(ranking, key=lambda standing: -standing.gain.mean)


def _name(values: Values) -> str:
    """Names a run's folder. Where characters are lost, a digest keeps two names apart."""
    text = "_".join(f"{key}-{value}" for key, value in values.items())
    safe = re.sub(r"[^\w.-]+", "-", text)[:100]
    return text if safe == text else f"{safe}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
