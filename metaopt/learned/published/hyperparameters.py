"""The classic optimizers with learned hyperparameters, from their published starting values."""

import dataclasses

from metaopt.baselines import Learnable


@dataclasses.dataclass(frozen=True)
class LearnableSGD(Learnable):
    optimizer: str = "sgd"
    learning_rate: float | None = 0.01


@dataclasses.dataclass(frozen=True)
class LearnableSGDM(LearnableSGD):
    optimizer: str = "sgdm"


@dataclasses.dataclass(frozen=True)
class LearnableAdam(Learnable):
    learning_rate: float | None = 0.001
