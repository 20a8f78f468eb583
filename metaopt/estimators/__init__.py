"""Meta-gradient estimators. They know nothing of tasks, optimizers or devices."""

from typing import Any

from metaopt._util.errors import construct, lookup
from metaopt.estimators.backprop import Backprop
from metaopt.estimators.base import Estimate, Estimator, Unroll
from metaopt.estimators.evolution import NRES, PES, FullES, TruncatedES
from metaopt.estimators.verify import check, influence_balancing

__all__ = ["Estimate", "Estimator", "Unroll", "check", "get", "influence_balancing", "names"]

REGISTRY: dict[str, type[Estimator]] = {
    "nres": NRES,
    "pes": PES,
    "truncated_es": TruncatedES,
    "full_es": FullES,
    "backprop": Backprop,
}


def names() -> list[str]:
    return list(REGISTRY)


def get(name: str, /, **options: Any) -> Estimator:
    """An estimator by name, such as `get("pes", window=50, sigma=0.01)`."""
    return construct(name, lookup("estimator", name, REGISTRY), options)
