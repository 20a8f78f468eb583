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
from metaopt.outer_train import user_code
from metaopt.outer_train.checkpoints import Checkpoint, Checkpoints, steps_in
from metaopt.outer_train.monitor import Compute
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.program import Program
from metaopt.outer_train.recipe import Recipe, differences
from metaopt.outer_train.step import State
from metaopt.tasks import describe


class RunFolder:
    """Every process makes every call. Each writes its particles, and the main one all else."""

    def __init__(self, path: Path, problem: Problem, mesh: Mesh, program: Program) -> None:
        self.path, self._problem, recipe = path, problem, problem.recipe
        self._recipe_path = path / "recipe.toml"
        self._checkpoints = Checkpoints(
            path / "checkpoints", mesh, program.shapes, recipe.pairs, recipe.keep_checkpoints
        )
        self._digests = {family.name: family.data_digest() for family in problem.families}
        self._stream_digests = program.stream_digests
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
        elif changes := differences(Recipe.read(self._recipe_path), self._problem.recipe):
            raise MetaoptError(
                f"{self.path} holds a run with another recipe. "
                f"Choose another --out, or undo: {'; '.join(changes)}."
            )
        elif has_weights and not has_checkpoints:
            raise MetaoptError(
                f"{self.path} holds weights but no checkpoint. To go on from them, pass "
                f"--init-from {self.path} and another --out."
            )

    def _check_continues(self, checkpoint: Checkpoint) -> None:
        if checkpoint.step > self._problem.recipe.outer_steps:
            raise MetaoptError(f"{self.path} is at step {checkpoint.step}, past --outer-steps.")
        self._check_data(checkpoint.notes["data"], self._digests)
        if streams := checkpoint.notes.get("streams"):
            self._check_data(streams, self._stream_digests(checkpoint.step))
        if stored := checkpoint.notes.get("code"):
            user_code.check_unchanged(user_code.Record(**stored), self._code, self.path)

    def _check_data(self, stored: dict[str, str], today: dict[str, str]) -> None:
        for name, digest in today.items():
            if stored.get(name) != digest:
                raise MetaoptError(
                    f"The data of {name} has changed since {self.path} began. Choose another --out."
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

    def save(self, step: int, state: State, theta: Tree, compute: Compute) -> None:
        notes = {
            "data": self._digests,
            "streams": self._stream_digests(step),
            "code": self._code._asdict(),
            "compute": compute._asdict(),
        }
        self._checkpoints.save(step, state, notes)
        with processes.failing_together():
            self.save_weights(theta, step=step, compute=compute._asdict())

    def save_weights(self, theta: Tree, name: str = weights.FILE_NAME, **notes: Any) -> None:
        if not processes.is_main_process():
            return
        recipe = self._problem.recipe
        provenance = {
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
        weights.save(self.path / name, self._problem.architecture, theta, provenance | notes)
