"""Meta-training, sweeps of it, and a look at its results."""

from metaopt.outer_train.episodes import unroll
from metaopt.outer_train.history import Verdict
from metaopt.outer_train.inspection import Inspection, inspect
from metaopt.outer_train.recipe import Recipe
from metaopt.outer_train.sweeps import Standing, Sweep, sweep
from metaopt.outer_train.train import TrainResult, train

__all__ = [
    "Inspection",
    "Recipe",
    "Standing",
    "Sweep",
    "TrainResult",
    "Verdict",
    "inspect",
    "sweep",
    "train",
    "unroll",
]
