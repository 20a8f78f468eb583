"""A run's folder: its recipe, checkpoints and weight files."""

import importlib.metadata
from pathlib import Path
from typing import Any

import jax

from metaopt._run.mesh import hardware
from metaopt._util import files, processes
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.learned import weights
from metaopt.outer_train import checkpoints
from metaopt.outer_train.checkpoints import Checkpoint
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.recipe import Recipe, differences


class RunFolder:
    """Every process may read it. Only the main one writes."""

    def __init__(self, path: Path, problem: Problem) -> None:
        self.path, self._problem = path, problem
        self._recipe_path, self._checkpoints = path / "recipe.toml", path / "checkpoints"
        self._digests = {family.name: family.data_digest() for family in problem.families}

    def open(self, template: Tree) -> Checkpoint | None:
        """The checkpoint to continue from. Refuses a folder that holds any other run."""
        recipe = self._problem.recipe
        has_work = (
            checkpoints.steps_in(self._checkpoints) or (self.path / weights.FILE_NAME).exists()
        )
        if not self._recipe_path.exists():
            if has_work:
                raise MetaoptError(
                    f"{self.path} holds weights but no recipe. Choose another --out."
                )
            return None
        if changes := differences(Recipe.read(self._recipe_path), recipe):
            raise MetaoptError(
                f"{self.path} holds a run with another recipe. "
                f"Choose another --out, or undo: {'; '.join(changes)}."
            )
        checkpoint = checkpoints.restore(self._checkpoints, template)
        if checkpoint is None:
            if has_work:
                raise MetaoptError(
                    f"{self.path} holds weights but no checkpoint. To go on from them, pass "
                    f"--init-from {self.path} and another --out."
                )
            return None
        if checkpoint.step > recipe.outer_steps:
            raise MetaoptError(f"{self.path} is at step {checkpoint.step}, past --outer-steps.")
        for name, digest in self._digests.items():
            if checkpoint.notes["data"].get(name) != digest:
                raise MetaoptError(
                    f"The data of {name} has changed since {self.path} began. Choose another --out."
                )
        return checkpoint

    def begin(self, step: int) -> None:
        if processes.is_main_process():
            checkpoints.set_aside_after(self._checkpoints, step)
            files.write_atomically(self._recipe_path, self._problem.recipe.to_toml())

    def save_checkpoint(self, step: int, state: Tree, compute: dict[str, Any]) -> None:
        if processes.is_main_process():
            checkpoint = Checkpoint(step, state, {"data": self._digests, "compute": compute})
            checkpoints.save(self._checkpoints, checkpoint, self._problem.recipe.keep_checkpoints)

    def save_weights(self, theta: Tree, name: str = weights.FILE_NAME, **notes: Any) -> None:
        if not processes.is_main_process():
            return
        recipe = self._problem.recipe
        provenance = {
            "recipe": recipe.model_dump(exclude_none=True),
            "seed": recipe.seed,
            "license": recipe.license,
            "data": self._digests,
            "hardware": hardware(),
            "versions": {
                "metaopt": importlib.metadata.version("metaopt-jax"),
                "jax": jax.__version__,
            },
        }
        weights.save(self.path / name, self._problem.architecture, theta, provenance | notes)
