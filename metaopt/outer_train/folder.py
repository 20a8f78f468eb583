"""A run's folder: which files are the run's, what they hold, and what may continue it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import tomli_w

from metaopt._run.mesh import hardware
from metaopt._util import files, ownership, processes, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.events import EventLog
from metaopt.learned import weights
from metaopt.outer_train import checkpoints, fingerprint, history, report
from metaopt.outer_train import recipe as recipes
from metaopt.outer_train.history import Compute, History, Verdict
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.program import Program
from metaopt.outer_train.recipe import Horizons, Recipe, ResolvedRecipe
from metaopt.outer_train.step import State
from metaopt.outer_train.verdict import Selection, Weights
from metaopt.tasks import TaskFamily, describe

RECIPE = "recipe.toml"
"""This is a copy for the user. If the name is taken by their own file, no copy is written."""
LATEST, BEST, VALIDATION = "latest.safetensors", "best.safetensors", "validation"
_STORED_RECIPE = f"checkpoints/{RECIPE}"
_SEARCH = "checkpoints/search.safetensors"
_SEARCH_VERSION = 1
_CHECKPOINTS = [f"checkpoints/{pattern}" for pattern in checkpoints.PATTERNS]
_EVENTS = "events.out.tfevents.*"
_WRITTEN_BY_EVERY_RUN = {"format_version", "validate_steps", "keep_checkpoints", "precision"}
_MEMBERS_ASKED = 64


@dataclasses.dataclass
class Run:
    """What the host holds of a run. A checkpoint stores all of it."""

    recipe: ResolvedRecipe
    """The run's settings."""
    state: State | None = None
    """The state on the devices. It is None until a new run has started, and in a search."""
    latest: Weights = Weights(0, None)  # noqa: RUF009
    """Theta at the last pause of the outer loop."""
    selection: Selection | None = None
    """The best weights and the history, if the run has evaluations."""
    compute: Compute = Compute()  # noqa: RUF009
    """What the run has used so far."""
    minutes_used: float = 0.0
    """The `max_minutes` at which the run stopped, if it did."""

    @property
    def is_finished(self) -> bool:
        is_out_of_time = self.minutes_used >= (self.recipe.max_minutes or math.inf)
        return self.latest.step == self.recipe.outer_steps or is_out_of_time

    @property
    def is_concluded(self) -> bool:
        """Whether nothing is left to compute."""
        return self.is_finished and (self.selection is None or self.verdict is not None)

    @property
    def verdict(self) -> Verdict | None:
        return self.selection.history.verdict if self.selection else None


def stored_run(path: Path) -> tuple[Path, Recipe] | None:
    """Returns the folder and the recipe of the run in `path`, if it holds one."""
    file = _stored_recipe(path)
    return (path, recipes.read_stored(file)) if file else None


def as_written(source: Recipe | files.PathLike | None) -> Recipe | files.PathLike | None:
    """A run's own recipe keeps its meaning when it is run again in another folder."""
    if isinstance(source, str | os.PathLike):
        path = files.expand(source)
        if _stored_recipe(path.parent) == path:
            return recipes.read_stored(path)
    return source


def check(path: Path, recipe: ResolvedRecipe) -> None:
    """Refuses a folder in which the run would replace a file that it did not write."""
    ownership.check(path, "train", _names(recipe), _recognise)


@contextlib.contextmanager
def claim(path: Path, program: Program) -> Iterator["RunFolder"]:
    """Opens the folder for a run, and keeps other runs out of it."""
    with contextlib.ExitStack() as stack:
        output = None
        with processes.failing_together():
            if processes.is_main_process():
                names = _names(program.problem.recipe)
                output = stack.enter_context(ownership.claim(path, "train", names, _recognise))
        yield stack.enter_context(contextlib.closing(RunFolder(path, program, output)))


def _names(recipe: ResolvedRecipe) -> list[str]:
    names = [weights.FILE_NAME, LATEST, _STORED_RECIPE, _SEARCH, *_CHECKPOINTS]
    names += [history.FILE_NAME, report.FILE_NAME] if recipe.evaluate_every else []
    return names + ([BEST, f"{VALIDATION}/*"] if recipe.validate_every else [])


def _stored_recipe(path: Path) -> Path | None:
    """Finds a run's recipe. Where there is none among the checkpoints, it is beside them."""
    has_run = checkpoints.steps_in(path / "checkpoints") or _is_from_a_run(path / weights.FILE_NAME)
    for file in [path / _STORED_RECIPE, *([path / RECIPE] if has_run else [])]:
        with contextlib.suppress(OSError, ValueError):
            if tomllib.loads(file.read_text("utf-8-sig")).keys() >= _WRITTEN_BY_EVERY_RUN:
                return file
    return None


def _is_from_a_run(file: Path) -> bool:
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        return '"recipe"' in (safetensors.safe_open(file, "np").metadata() or {}).get("metaopt", "")
    return False


def _recognise(path: Path) -> Iterator[str]:
    """Lists a run's files in a folder that has no record of them, judging by their content."""
    if (stored := _stored_recipe(path)) is None:
        return
    yield from (name for name in (weights.FILE_NAME, LATEST, BEST) if _is_from_a_run(path / name))
    for pattern in (*_CHECKPOINTS, _SEARCH, _EVENTS, _STORED_RECIPE, f"{VALIDATION}/*"):
        yield from (found.relative_to(path).as_posix() for found in path.glob(pattern))
    marks = {history.FILE_NAME: b',"evaluations":[', report.FILE_NAME: b"<title>Meta-training: "}
    for name, mark in marks.items():
        if (path / name).is_file() and mark in (path / name).read_bytes():
            yield name
    with contextlib.suppress(OSError, ValueError):
        text = (path / RECIPE).read_text("utf-8")
        if text == stored.read_text("utf-8") == tomli_w.dumps(tomllib.loads(text)):
            yield RECIPE  # it is the run's, and nobody has added a comment


class RunFolder:
    """Every process makes every call. Each writes its particles, and the main one all else."""

    def __init__(self, path: Path, program: Program, output: ownership.OutputFolder | None) -> None:
        self.path, self._program, self._output = path, program, output
        self._problem = problem = program.problem
        self._checkpoints = checkpoints.Checkpoints(
            path / "checkpoints",
            program.mesh,
            program.shapes,
            problem.recipe.pairs,
            problem.recipe.keep_checkpoints,
        )
        self._digests = {family.name: family.data_digest() for family in problem.families}
        self._horizons = {f.name: Horizons.of(problem.recipe, f).longest for f in problem.families}
        self._facts = _facts_always_stated(problem)
        self.descriptions = [describe(family) for family in problem.families]

    def close(self) -> None:
        self._checkpoints.close()

    def restore(self) -> Run:
        """Returns the run as its last checkpoint left it. Refuses changed data or code."""
        problem, is_search = self._problem, self._problem.recipe.method == "search"
        checkpoint = self._stored_search() if is_search else self._checkpoints.restore()
        with processes.failing_together():
            if checkpoint is None and (self.path / weights.FILE_NAME).exists():
                raise MetaoptError(
                    f"{self.path} holds weights but no checkpoint. To continue from them, pass "
                    f"--init-from {self.path} and another --out."
                )
            self._code = fingerprint.measure(problem)
            if checkpoint:
                self._check_continues(checkpoint)
        if checkpoint is None:
            return Run(problem.recipe)
        step, state, notes, stored_weights = checkpoint
        if is_search:
            latest = trees.from_paths({"latest": problem.theta_shapes}, stored_weights)["latest"]
        else:
            latest = self._program.theta(state)
        run = Run(problem.recipe, state, Weights(step, latest))
        run.compute, run.minutes_used = Compute(**notes["compute"]), notes.get("minutes_used", 0.0)
        if problem.recipe.evaluate_every:
            shapes = dict.fromkeys(("start", "best"), problem.theta_shapes)
            concluded = self._concluded_history(step) if run.is_finished else None
            run.selection = Selection(
                **trees.from_paths(shapes, stored_weights),
                history=concluded or History.model_validate(notes["history"]),
            )
        return run

    def _stored_search(self) -> checkpoints.Checkpoint | None:
        """A search has no state on the devices, so one file holds its notes and its thetas."""
        if not (file := self.path / _SEARCH).exists():
            return None
        try:
            notes = json.loads(safetensors.safe_open(file, "np").metadata()["notes"])
            thetas = safetensors.numpy.load_file(file)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise MetaoptError(f"{file} is damaged: {error}. Choose another --out.") from error
        if notes["format_version"] > _SEARCH_VERSION:
            raise MetaoptError(f"{file} was written by a newer metaopt. Upgrade to read it.")
        if notes["digest"] != trees.digest(thetas):
            raise MetaoptError(f"{file} is damaged: its checksum differs. Choose another --out.")
        return checkpoints.Checkpoint(notes["step"], None, notes, thetas)  # type: ignore[arg-type]

    def _save_search(self, latest: Weights, notes: dict[str, Any], kept: dict[str, Any]) -> None:
        thetas = kept | trees.by_path({"latest": jax.tree.map(np.array, latest.theta)})
        own = {
            "format_version": _SEARCH_VERSION,
            "step": latest.step,
            "digest": trees.digest(thetas),
        }
        with processes.failing_together():
            if self._output:
                content = safetensors.numpy.save(thetas, {"notes": json.dumps(notes | own)})
                self._output.write(_SEARCH, content)

    def _check_continues(self, checkpoint: checkpoints.Checkpoint) -> None:
        notes = checkpoint.notes
        if checkpoint.step > self._problem.recipe.outer_steps:
            raise MetaoptError(f"{self.path} is at step {checkpoint.step}, past --outer-steps.")
        self._check_same("data", notes["data"], self._digests)
        self._check_same("num_steps", notes.get("horizons", self._horizons), self._horizons)
        if streams := notes.get("streams"):
            self._check_same("data", streams, self._program.stream_digests(checkpoint.step))
        if stored := notes.get("code"):
            fingerprint.check_unchanged(fingerprint.Record(**stored), self._code, self.path)

    def _check_same(self, what: str, stored: dict[str, Any], today: dict[str, Any]) -> None:
        for name, value in today.items():
            if stored.get(name) != value:
                raise MetaoptError(
                    f"The {what} of {name} has changed since {self.path} began. "
                    "Choose another --out."
                )

    def _concluded_history(self, step: int) -> History | None:
        """Returns the stored history, if every process finds a verdict for that step in it."""
        stored = None
        with contextlib.suppress(MetaoptError):  # the checkpoint has all that is needed to redo it
            stored = History.read(self.path / history.FILE_NAME)
        is_concluded = stored and stored.verdict and stored.verdict.last_step == step
        return None if processes.on_any_process(not is_concluded) else stored

    @contextlib.contextmanager
    def log(self, run: Run) -> Iterator[EventLog | None]:
        """Stores the recipe, and gives the main process the log of the steps that follow."""
        with contextlib.ExitStack() as stack:
            log, step = None, run.latest.step
            with processes.failing_together():
                if output := self._output:
                    output.write(_STORED_RECIPE, run.recipe.to_toml())
                    if not output.is_foreign(RECIPE):
                        output.write(RECIPE, run.recipe.to_toml())
                    for pattern in filter(lambda name: "*" in name, _names(run.recipe)):
                        output.reserve(pattern)
                    self._checkpoints.set_aside_after(step)
                    log = _event_log(output, purge_step=step + 1 if step else 0)
                    stack.callback(log.close)
            yield log

    def save(self, run: Run) -> None:
        """Writes a checkpoint, and then the files that follow from it."""
        notes = {
            "data": self._digests,
            "horizons": self._horizons,
            "streams": self._program.stream_digests(run.latest.step),
            "code": self._code._asdict(),
            "compute": run.compute._asdict(),
            "history": run.selection and run.selection.history.model_dump(),
            "minutes_used": run.minutes_used,
        }
        kept = run.selection.stored_weights() if run.selection else None
        if run.state is None:
            self._save_search(run.latest, notes, kept or {})
        else:
            self._checkpoints.save(run.latest.step, run.state, notes, kept)
        self.publish(run)

    def publish(self, run: Run) -> weights.Weights:
        """Writes the weight files, the history and the report. Returns the kept weights."""
        notes: dict[str, Any] = {"compute": run.compute._asdict()}
        latest = self._with_provenance(run.latest, notes)
        notes |= {"verdict": run.verdict.model_dump()} if run.verdict else {}
        kept = self._with_provenance(
            run.selection.kept(run.latest) if run.selection else run.latest, notes
        )
        with processes.failing_together():
            if output := self._output:
                output.write(LATEST, weights.serialize(*latest))
                output.write(weights.FILE_NAME, weights.serialize(*kept))
            if output and run.selection:
                shown = run.selection.history
                if shown.verdict:
                    title = self.path.resolve().name
                    page = report.render(title, run.recipe, self.descriptions, shown)
                    output.write(report.FILE_NAME, page)
                output.write(history.FILE_NAME, shown.model_dump_json())
        return kept

    def keep_if_best(self, latest: Weights, speedup: float) -> None:
        """Stores the weights that have done best in the periodic benchmark."""
        file, architecture = self.path / BEST, self._problem.architecture
        with processes.failing_together():
            if self._output and (
                not file.exists()
                or speedup > weights.read(file, architecture).provenance["speedup"]
            ):
                stored = self._with_provenance(latest, {"speedup": speedup})
                self._output.write(BEST, weights.serialize(*stored))

    def _with_provenance(self, taken: Weights, notes: dict[str, Any]) -> weights.Weights:
        recipe, version = self._problem.recipe, importlib.metadata.version("metaopt-jax")
        provenance = {
            "recipe": recipe.model_dump(exclude_none=True),
            "seed": recipe.seed,
            "license": recipe.license,
            "data": self._digests,
            "descriptions": self.descriptions,
            "hardware": hardware(),
            "versions": {"metaopt": version, "jax": jax.__version__},
            "step": taken.step,
        }
        return weights.Weights(
            self._problem.architecture, taken.theta, provenance | self._facts | notes
        )


def _event_log(output: ownership.OutputFolder, purge_step: int) -> EventLog:
    """TensorBoard shows a folder as one run, so beside the user's events ours get a subfolder."""
    before = set(output.path.glob(_EVENTS))
    if any(output.is_foreign(file.name) for file in before):
        return EventLog(output.path / "metaopt_events", purge_step)
    log = EventLog(output.path, purge_step)
    for file in set(output.path.glob(_EVENTS)) - before:
        output.reserve(file.name)
    return log


def _facts_always_stated(problem: Problem) -> dict[str, Any]:
    """Describes the facts of meta-training, if theta never met a run of unknown epochs.

    The weights then assume these facts in a loop that states none.
    """

    def of_members(family: TaskFamily) -> np.ndarray:
        members = jax.random.split(jax.random.key(0), _MEMBERS_ASKED)
        return np.array(
            jax.jit(jax.vmap(lambda k: family.task(family.sample(k)).facts(1)))(members)
        )

    if not weights.reads_epochs(problem.architecture):
        return {}
    epochs, fine_tuning = np.concatenate(list(map(of_members, problem.families)), 1)
    if not np.isfinite(epochs).all():
        return {}
    found = {"always_told_epochs": True, "epochs_per_step": float(np.median(epochs))}
    is_alike = (fine_tuning == fine_tuning[0]).all()
    return found | ({"fine_tuning": bool(fine_tuning[0])} if is_alike else {})
