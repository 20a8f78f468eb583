"""Keeps the devices busy: the host reads a result only after it has started the next work."""

import collections
from collections.abc import Callable


class Pipeline:
    """JAX starts work without waiting for it. This bounds how far ahead the host then runs."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._readers: collections.deque[Callable[[], None]] = collections.deque()

    def add(self, read: Callable[[], None]) -> None:
        """`read` waits for the work just started. It is called once `depth` more have followed."""
        self._readers.append(read)
        if len(self._readers) > self._depth:
            self._readers.popleft()()

    def drain(self) -> None:
        while self._readers:
            self._readers.popleft()()
