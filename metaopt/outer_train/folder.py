"""A run's folder: its recipe, checkpoints and weight files."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from metaopt._run.mesh import Mesh, hardware
from metaopt._util import files, processes
from metaopt._util.errors import MetaoptError
from metaopt._util.events import EventLog
from metaopt._util.trees import Tree
from metaopt.learned import weights
from metaopt.outer_train import history, pins, user_code
from metaopt.outer_train.checkpoints import Checkpoint, Checkpoints, steps_in
from metaopt.outer_train.episodes import Horizons
from metaopt.outer_train.monitor import Compute
from metaopt.outer_train.problem import Problem, always_tells_epochs
from metaopt.outer_train.program import Program
from metaopt.outer_train.recipe import FILE_NAME, check_same_run
from metaopt.outer_train.selection import Selection, Weights
from metaopt.outer_train.step import State
from metaopt.tasks import describe

LATEST = "latest.safetensors"


class RunFolder:
    """Every process makes every call. Each writes its particles, and the main one all else."""

    def __init__(self, path: Path, problem: Problem, mesh: Mesh, program: Program) -> None:
        self.path, self._problem, recipe = path, problem, problem.recipe
        self._recipe_path = path / FILE_NAME
        self._checkpoints = Checkpoints(
            path / "checkpoints", mesh, program.shapes, recipe.pairs, recipe.keep_checkpoints
        )
        self._digests = {family.name: family.data_digest() for family in problem.families}
        self._horizons = {f.name: Horizons.of(recipe, f).longest for f in problem.families}
        self._stream_digests = program.stream_digests
        self.always_told_epochs = always_tells_epochs(problem)
        self.descriptions = [describe(family) for family in problem.families]

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other runs out."""
        is_main = processes.is_main_process()
        return files.exclusive(self.path) if is_main else contextlib.nullcontext()

    def open(self) -> Checkpoint | None:
        """The checkpoint to continue from. Refuses a folder that holds any other run."""
        with processes.failing_together():
            self._check_recipe()
        checkpoint = self._checkpoints.restore()
        with processes.failing_together():
            self._code = user_code.measure(self._problem)
            if checkpoint:
                self._check_continues(checkpoint)
        return checkpoint

    def _check_recipe(self) -> None:
        has_weights = (self.path / weights.FILE_NAME).exists()
        has_checkpoints = bool(steps_in(self.path / "checkpoints"))
        if not self._recipe_path.exists():
            if has_weights or has_checkpoints:
                raise MetaoptError(
                    f"{self.path} holds weights but no recipe. Choose another --out."
                )
            return
        check_same_run(pins.read_stored(self._recipe_path), self._problem.recipe, self.path)
        if has_weights and not has_checkpoints:
            raise MetaoptError(
                f"{self.path} holds weights but no checkpoint. To go on from them, pass "
                f"--init-from {self.path} and another --out."
            )

    def _check_continues(self, checkpoint: Checkpoint) -> None:
        if checkpoint.step > self._problem.recipe.outer_steps:
            raise MetaoptError(f"{self.path} is at step {checkpoint.step}, past --outer-steps.")
        self._check_same("data", checkpoint.notes["data"], self._digests)
        self._check_same(
            "num_steps", checkpoint.notes.get("horizons", self._horizons), self._horizons
        )
        if streams := checkpoint.notes.get("streams"):
            self._check_same("data", streams, self._stream_digests(checkpoint.step))
        if stored := checkpoint.notes.get("code"):
            user_code.check_unchanged(user_code.Record(**stored), self._code, self.path)

    def _check_same(self, what: str, stored: dict[str, Any], today: dict[str, Any]) -> None:
        for name, value in today.items():
            if stored.get(name) != value:
                raise MetaoptError(
                    f"The {what} of {name} has changed since {self.path} began. "
                    "Choose another --out."
                )

    @contextlib.contextmanager
    def begin(self, step: int) -> Iterator[EventLog | None]:
        """Makes ready to save what follows `step`. The main process gets the log."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._checkpoints.close)
            log = None
            with processes.failing_together():
                if processes.is_main_process():
                    self._checkpoints.set_aside_after(step)
                    files.write_atomically(self._recipe_path, self._problem.recipe.to_toml())
                    log = EventLog(self.path, purge_step=step + 1 if step else 0)
                    stack.callback(log.close)
            yield log

    def save(
        self,
        state: State,
        latest: Weights,
        selection: Selection | None,
        compute: Compute,
        **more: Any,
    ) -> None:
        """A checkpoint, with `more` among its notes, and then the files that follow from it."""
        notes = {
            "data": self._digests,
            "horizons": self._horizons,
            "streams": self._stream_digests(latest.step),
            "code": self._code._asdict(),
            "compute": compute._asdict(),
            "history": selection and selection.history.model_dump(),
        }
        kept = selection.stored_weights() if selection else None
        self._checkpoints.save(latest.step, state, notes | more, kept)
        self.publish(latest, selection, compute)

    def publish(self, latest: Weights, selection: Selection | None, compute: Compute) -> None:
        """Writes the weight files and the history."""
        kept = selection.kept(latest) if selection else latest
        notes: dict[str, Any] = {"compute": compute._asdict()}
        with processes.failing_together():
            self.save_weights(latest.theta, LATEST, step=latest.step, **notes)
            if selection and (verdict := selection.history.verdict):
                notes["verdict"] = verdict.model_dump()
            self.save_weights(kept.theta, step=kept.step, **notes)
            if selection and processes.is_main_process():
                content = selection.history.model_dump_json()
                files.write_atomically(self.path / history.FILE_NAME, content)

    def verdict_at(self, step: int) -> history.History | None:
        """The stored history, if the run was concluded after that step."""
        path = self.path / history.FILE_NAME
        with contextlib.suppress(MetaoptError):  # the checkpoint has all that is needed to redo it
            stored = history.History.read(path)
            if stored.verdict and stored.verdict.last_step == step:
                return stored
        return None

    def save_weights(self, theta: Tree, name: str = weights.FILE_NAME, **notes: Any) -> None:
        if not processes.is_main_process():
            return
        recipe = self._problem.recipe
        provenance: dict[str, Any] = {
            "recipe": recipe.model_dump(exclude_none=True),
            "seed": recipe.seed,
            "license": recipe.license,
            "data": self._digests,
            "descriptions": self.descriptions,
            "hardware": hardware(),
            "versions": {
                "metaopt": importlib.metadata.version("metaopt-jax"),
                "jax": jax.__version__,
            },
        }
        if self.always_told_epochs:
            provenance["always_told_epochs"] = True
        weights.save(self.path / name, self._problem.architecture, theta, provenance | notes)
