"""Builds learned architectures by name."""

from typing import Any

from metaopt.base import LearnedOptimizer
from metaopt.baselines import Learnable
from metaopt.errors import construct, lookup
from metaopt.learned.adafac_mlp import AdafacMLP
from metaopt.learned.celo2 import Celo2
from metaopt.learned.eigen import Eigen
from metaopt.learned.hyperparameters import LearnableAdam, LearnableSGD, LearnableSGDM
from metaopt.learned.mlp import MLP
from metaopt.learned.nn_adam import NNAdam
from metaopt.learned.rnn_mlp import RNNMLP
from metaopt.learned.velo import Celo, VeLO

REGISTRY: dict[str, type[LearnedOptimizer]] = {
    "eigen": Eigen,
    "learnable": Learnable,
    "learnable_sgd": LearnableSGD,
    "learnable_sgdm": LearnableSGDM,
    "learnable_adam": LearnableAdam,
    "mlp": MLP,
    "adafac_mlp": AdafacMLP,
    "rnn_mlp": RNNMLP,
    "nn_adam": NNAdam,
    "velo": VeLO,
    "celo": Celo,
    "celo2": Celo2,
}


def names() -> list[str]:
    return list(REGISTRY)


def get(name: str, /, **options: Any) -> LearnedOptimizer:
    """An architecture by name, such as `get("mlp", hidden_size=32)`."""
    return construct(name, lookup("learned optimizer", name, REGISTRY), options)


def name_of(architecture: LearnedOptimizer) -> str | None:
    """None for a user's own."""
    return next((name for name, kind in REGISTRY.items() if type(architecture) is kind), None)
