"""Keeps a task's data on the devices, a chunk at a time if it is streamed."""

from typing import TYPE_CHECKING

from metaopt._run.mesh import Mesh
from metaopt._util.trees import Tree

if TYPE_CHECKING:
    from metaopt.tasks import TaskFamily

_FOREVER = 2**62


class Feeder:
    """Gives the data for each of the caller's steps, which is `inner_steps` steps of training."""

    def __init__(self, family: "TaskFamily", mesh: Mesh, inner_steps: int = 1) -> None:
        self._family, self._mesh = family, mesh
        self._period = max((family.steps_per_chunk or _FOREVER) // inner_steps, 1)
        self._chunk: int | None = None
        self._data: Tree = None
        self.shapes = mesh.shapes(family.data, mesh.replicated)

    def data_at(self, step: int) -> Tree:
        if (chunk := step // self._period) != self._chunk:
            data = self._family.data_at(chunk * (self._family.steps_per_chunk or 0))
            self._chunk, self._data = chunk, self._mesh.replicate(data)
        return self._data

    def inner_steps_read(self, steps: int) -> int:
        """Returns the task's step at which the chunks that the first `steps` steps used end."""
        return -(-steps // self._period) * (self._family.steps_per_chunk or 0)

    def next_change(self, step: int) -> int:
        """Returns the first later step that has other data."""
        return step - step % self._period + self._period
