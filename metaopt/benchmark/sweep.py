"""These names remain until their users have moved to `trainer`."""

from metaopt.benchmark.trainer import Trainer as Sweep  # noqa: F401


def Run(tuned: dict, seed: int) -> tuple[dict, int]:
    return tuned, seed
