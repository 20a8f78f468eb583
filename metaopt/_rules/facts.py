"""What a user or a task knows about a run before it starts."""

from typing import NamedTuple

from jax.typing import ArrayLike

UNKNOWN = float("nan")


class Facts(NamedTuple):
    """What a task tells an optimizer about a run. Each value may be traced, and is NaN if unknown.

    Args:
        epochs: The number of passes over the training data in the whole run.
        fine_tuning: 1 if the model starts from trained weights, and 0 if it does not.

    Examples:
        >>> from metaopt import tasks
        >>> tasks.get("wine_mlp").representative().facts(num_steps=90)
        Facts(epochs=10.0, fine_tuning=0.0)
    """

    epochs: ArrayLike = UNKNOWN
    fine_tuning: ArrayLike = UNKNOWN


def scaled(facts: Facts, steps: int, num_steps: ArrayLike | None) -> Facts:
    """Converts the facts of a run of `steps` steps to those of a run of `num_steps`."""
    return facts._replace(
        epochs=facts.epochs * ((steps if num_steps is None else num_steps) / steps)
    )
