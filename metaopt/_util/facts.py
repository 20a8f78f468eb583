"""What a user knows of a run before it starts, and how a task passes that to an optimizer."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator

from jax.typing import ArrayLike

from metaopt._rules.facts import UNKNOWN as UNKNOWN
from metaopt._rules.facts import Facts as Facts
from metaopt._rules.facts import scaled as scaled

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


def missed(num_steps: ArrayLike | None) -> Facts:
    warnings.warn(
        "In meta-training, these weights were always told the run's epochs, and they may do worse "
        "without. State them, as in metaopt.load(folder, epochs=3).",
        stacklevel=1,
    )
    return Facts()


def stated() -> Facts:
    return _STATED.get()()
