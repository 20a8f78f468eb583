"""Benchmarks theta during meta-training, and keeps the best."""

from metaopt import benchmark
from metaopt._util.trees import Tree
from metaopt.benchmark.candidates import Candidate
from metaopt.learned import weights
from metaopt.outer_train.folder import RunFolder
from metaopt.outer_train.problem import Problem
from metaopt.tasks.resolve import families_of

BEST = "best.safetensors"


class Validator:
    def __init__(self, problem: Problem, folder: RunFolder) -> None:
        self._problem, self._folder = problem, folder
        self._families = families_of(problem.recipe.validate_tasks)
        self._best = -1.0
        if (folder.path / BEST).exists():
            self._best = weights.read(folder.path / BEST, problem.architecture).provenance[
                "speedup"
            ]

    def __call__(self, step: int, theta: Tree) -> dict[str, float]:
        """The speed-ups over tuned AdamW, whose runs are cached after the first call."""
        recipe = self._problem.recipe
        results = benchmark.run(
            out=self._folder.path / "validation",
            optimizers=[Candidate.learned("learned", self._problem.architecture, theta)],
            tasks=self._families,
            steps=recipe.validate_steps,
            devices=recipe.devices,
            progress=False,
        )
        standing = results.standing("learned")
        if standing.speedup > self._best:
            self._best = standing.speedup
            self._folder.save_weights(theta, BEST, step=step, speedup=standing.speedup)
        by_task = {f"valid_speedup/{task}": s.value for task, s in standing.by_task.items()}
        return by_task | {"valid/speedup": standing.speedup}
