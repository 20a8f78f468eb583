"""Builds learned architectures by name."""

from typing import Any

from metaopt._util.errors import construct, lookup
from metaopt.base import LearnedOptimizer
from metaopt.baselines import Learnable
from metaopt.learned.eigen.rule import Eigen
from metaopt.learned.published.adafac_mlp import AdafacMLP
from metaopt.learned.published.celo2 import Celo2
from metaopt.learned.published.hyperparameters import LearnableAdam, LearnableSGD, LearnableSGDM
from metaopt.learned.published.mlp import MLP
from metaopt.learned.published.nn_adam import NNAdam
from metaopt.learned.published.rnn_mlp import RNNMLP
from metaopt.learned.published.velo import Celo, VeLO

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
