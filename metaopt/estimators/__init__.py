"""Meta-gradient estimators. They know nothing of tasks, optimizers or devices."""

from typing import Any

from metaopt._util.errors import construct, lookup
from metaopt.estimators.backprop import Backprop
from metaopt.estimators.base import Estimate, Estimator, Unroll
from metaopt.estimators.evolution import NRES, PES, FullES, TruncatedES
from metaopt.estimators.resumed import ResumedES
from metaopt.estimators.verify import check, influence_balancing

__all__ = ["Estimate", "Estimator", "Unroll", "check", "get", "influence_balancing", "names"]

REGISTRY: dict[str, type[Estimator]] = {
    "nres": NRES,
    "pes": PES,
    "truncated_es": TruncatedES,
    "full_es": FullES,
    "backprop": Backprop,
    "resumed_es": ResumedES,
}


def names() -> list[str]:
    """The names that `get` takes.

    Examples:
        >>> from metaopt import estimators
        >>> estimators.names()
        ['nres', 'pes', 'truncated_es', 'full_es', 'backprop', 'resumed_es']
    """
    return list(REGISTRY)


def get(name: str, /, **options: Any) -> Estimator:
    """An estimator by name.

    Args:
        name: One of `names()`.
        **options: The fields of `Estimator`. Evolution strategies also take `sigma`, the size of
            their perturbations. `full_es` takes `sign` and `max_steps`, and `backprop` `whole`.

    Examples:
        >>> from metaopt import estimators
        >>> estimators.get("pes", window=50, sigma=0.01).window
        50

    References:
        Vicol et al., Unbiased Gradient Estimation in Unrolled Computation Graphs with Persistent
        Evolution Strategies, 2021. https://arxiv.org/abs/2112.13835

        Li et al., Variance-Reduced Gradient Estimation via Noise-Reuse in Online Evolution
        Strategies, 2023. https://arxiv.org/abs/2304.12180
    """
    return construct(name, lookup("estimator", name, REGISTRY), options)
