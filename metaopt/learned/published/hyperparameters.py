"""The classic optimizers with learned hyperparameters, from their published starting values."""

import dataclasses

from metaopt.baselines import Learnable


@dataclasses.dataclass(frozen=True)
class LearnableSGD(Learnable):
    """SGD with a learned rate."""

    optimizer: str = "sgd"
    learning_rate: float | None = 0.01


@dataclasses.dataclass(frozen=True)
class LearnableSGDM(LearnableSGD):
    """Momentum SGD with a learned rate and momentum."""

    optimizer: str = "sgdm"


@dataclasses.dataclass(frozen=True)
class LearnableAdam(Learnable):
    """Adam with a learned rate, betas and epsilon."""

    learning_rate: float | None = 0.001
