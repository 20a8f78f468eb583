"""What fits in a device's memory."""

import contextlib
from pathlib import Path

import jax
import psutil

from metaopt._run.mesh import Mesh
from metaopt._util.errors import MetaoptError

GIB = 2**30


def per_device(mesh: Mesh) -> int:
    """Returns the memory of one device in bytes. CPU devices share the host's memory."""
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    if limit is None:
        total = psutil.virtual_memory().total
        with contextlib.suppress(OSError, ValueError):  # A container may have a lower limit.
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        limit = total // len(mesh.local_devices)
    return int(limit)


def scratch(program: jax.stages.Compiled) -> int:
    """Returns the bytes that a program uses on each device, besides its arguments and results."""
    return getattr(program.memory_analysis(), "temp_size_in_bytes", 0)


def check(mesh: Mesh, needed: int, what: str, remedy: str) -> None:
    if needed > (limit := per_device(mesh)):
        raise MetaoptError(
            f"{what} needs about {needed / GIB:,.1f} GiB on each device, and one has "
            f"{limit / GIB:,.1f} GiB. {remedy}"
        )
