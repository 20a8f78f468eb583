"""Agreement between the processes of a run on several hosts."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from metaopt._util.errors import MetaoptError


def is_main_process() -> bool:
    """Whether this is the one process that writes files."""
    return jax.process_index() == 0


def several_processes() -> bool:
    return jax.process_count() > 1


def on_any_process(flag: bool) -> bool:
    """Whether any process passed True. Every process must call it."""
    if not several_processes():
        return flag
    return bool(multihost_utils.process_allgather(np.asarray(flag)).any())


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A MetaoptError on one process stops the others too, so that none waits for it."""
    try:
        yield
    except MetaoptError:
        on_any_process(True)
        raise
    if on_any_process(False):
        raise MetaoptError("Another process of this run failed; see its message.")
