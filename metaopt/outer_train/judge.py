"""Scores the weights of many runs, whatever their architectures, on one recipe's episodes."""

import dataclasses

import numpy as np

from metaopt._run import memory
from metaopt._run.feed import Feeder
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.outer_train import compiling
from metaopt.outer_train.evaluator import Evaluator
from metaopt.outer_train.problem import Problem


class Judge:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._mesh = problem, Mesh(problem.recipe.devices)
        self._feeders = [Feeder(family, self._mesh) for family in problem.families]
        self._evaluators: dict[str, Evaluator] = {}
        self._scores: dict[tuple[str, str, range], np.ndarray] = {}

    def scores(self, run: Problem, theta: Tree, rounds: range) -> np.ndarray:
        """By family and seed, for a theta of `run`'s architecture. Lower is better."""
        key = run.architecture.name, trees.digest(theta), rounds
        if key not in self._scores:
            self._scores[key] = self.evaluator(run)(theta, rounds).scores
        return self._scores[key]

    def evaluator(self, run: Problem) -> Evaluator:
        if (name := run.architecture.name) not in self._evaluators:
            problem = dataclasses.replace(
                self._problem, architecture=run.architecture, theta_shapes=run.theta_shapes
            )
            self._evaluators[name] = Evaluator(problem, self._mesh, self._feeders)
            compiling.calibrate(problem)
            with compiling.in_background(self._check_memory) as compile_soon:
                self._evaluators[name].compile(compile_soon)
        return self._evaluators[name]

    def _check_memory(self, scratch: int) -> None:
        memory.check(self._mesh, scratch, "Ranking the runs", "Lower --evaluate-seeds.")
