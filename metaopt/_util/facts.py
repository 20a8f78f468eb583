"""What a user knows of a run before it starts, and how a task passes that to an optimizer."""

import contextlib
import contextvars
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


def stated() -> Facts:
    return _STATED.get()()
