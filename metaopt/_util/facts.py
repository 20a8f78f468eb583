"""What a user knows of a run before it starts, and how a task passes that to an optimizer."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax.typing import ArrayLike

UNKNOWN = float("nan")


class Facts(NamedTuple):
    """What a task tells an optimizer that can use it. Each may be traced, and is NaN if unknown.

    Args:
        epochs: Passes over the training data in the whole run.
        fine_tuning: 1 if the model starts from trained weights, else 0.

    Examples:
        >>> from metaopt import tasks
        >>> tasks.get("wine_mlp").representative().facts(num_steps=90)
        Facts(epochs=10.0, fine_tuning=0.0)
    """

    epochs: ArrayLike = UNKNOWN
    fine_tuning: ArrayLike = UNKNOWN


Default = Callable[[ArrayLike | None], Facts]
"""From `num_steps` to the facts that an optimizer takes where no task states any."""

_STATED: contextvars.ContextVar[Callable[[], Facts]] = contextvars.ContextVar(
    "facts", default=Facts
)


@contextlib.contextmanager
def stating(facts: Callable[[], Facts]) -> Iterator[None]:
    """Around an optimizer's `init`. The facts reach the rule through any wrapper."""
    token = _STATED.set(facts)
    try:
        yield
    finally:
        _STATED.reset(token)


def by_default(
    default: Default | None, num_steps: ArrayLike | None
) -> contextlib.AbstractContextManager[None]:
    """Like `stating`, unless a task is stating its own."""
    if default is None or _STATED.get() is not Facts:
        return contextlib.nullcontext()
    return stating(lambda: default(num_steps))


def scaled(facts: Facts, steps: int, num_steps: ArrayLike | None) -> Facts:
    """Those of a run of `steps`, for one of `num_steps`."""
    return facts._replace(
        epochs=facts.epochs * ((steps if num_steps is None else num_steps) / steps)
    )


def missed(num_steps: ArrayLike | None) -> Facts:
    warnings.warn(
        "In meta-training, these weights were always told the run's epochs, and they may do worse "
        "without. State them, as in metaopt.load(folder, epochs=3).",
        stacklevel=1,
    )
    return Facts()


def stated() -> Facts:
    return _STATED.get()()
