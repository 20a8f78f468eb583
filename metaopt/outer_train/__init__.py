"""Meta-training."""

from metaopt.outer_train.history import Verdict
from metaopt.outer_train.loop import TrainResult, train
from metaopt.outer_train.recipe import Recipe

__all__ = ["Recipe", "TrainResult", "Verdict", "train"]
