"""Builds learned architectures by name."""

import pkgutil
from typing import Any

from metaopt._util.errors import construct, lookup
from metaopt.base import LearnedOptimizer

# Each is imported when it is asked for, so that only those with a network load haiku.
_CLASSES = {
    "eigen": "metaopt.learned.eigen.rule:Eigen",
    "whitened": "metaopt.learned.whitened.architecture:Whitened",
    "closed_loop": "metaopt.learned.whitened.architecture:ClosedLoop",
    "learnable": "metaopt.baselines.learnable:Learnable",
    "learnable_sgd": "metaopt.learned.published.hyperparameters:LearnableSGD",
    "learnable_sgdm": "metaopt.learned.published.hyperparameters:LearnableSGDM",
    "learnable_adam": "metaopt.learned.published.hyperparameters:LearnableAdam",
    "mlp": "metaopt.learned.published.mlp:MLP",
    "adafac_mlp": "metaopt.learned.published.adafac_mlp:AdafacMLP",
    "rnn_mlp": "metaopt.learned.published.rnn_mlp:RNNMLP",
    "nn_adam": "metaopt.learned.published.nn_adam:NNAdam",
    "velo": "metaopt.learned.published.velo:VeLO",
    "celo": "metaopt.learned.published.velo:Celo",
    "celo2": "metaopt.learned.published.celo2:Celo2",
}


def names() -> list[str]:
    """Returns the names of the built-in architectures.

    Examples:
        >>> from metaopt import learned
        >>> "velo" in learned.names()
        True
    """
    return list(_CLASSES)


def get(name: str, /, **options: Any) -> LearnedOptimizer:
    """Builds an architecture by name. Its `init` makes a theta, and `opt_fn` an optimizer.

    Args:
        name: One of `names()`.
        **options: The architecture's fields.

    Examples:
        >>> from metaopt import learned
        >>> learned.get("mlp", hidden_size=8).hidden_size
        8
    """
    return construct(
        name, pkgutil.resolve_name(lookup("learned optimizer", name, _CLASSES)), options
    )


def name_of(architecture: LearnedOptimizer) -> str | None:
    """Returns a built-in architecture's name, or None for a user's own."""
    kind = f"{type(architecture).__module__}:{type(architecture).__qualname__}"
    return next((name for name, known in _CLASSES.items() if known == kind), None)
