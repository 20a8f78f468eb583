"""The devices of a run, and how arrays are laid out on them."""

import contextlib
import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import NamedSharding, PartitionSpec

from metaopt._cpu import route
from metaopt._util.errors import MetaoptError
from metaopt._util.processes import several_processes
from metaopt._util.trees import Tree

_AXIS = "instances"
_ALIGNMENT = 64


def hardware() -> dict[str, Any]:
    kind = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        kind = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, IndexError):
            kind = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return {"platform": jax.default_backend(), "kind": kind, "devices": jax.device_count()}


class Mesh:
    """Devices in a row, over which independent instances are split."""

    def __init__(self, count: int | None = None) -> None:
        available = jax.devices()
        if count is not None and count > len(available):
            raise MetaoptError(f"--devices is {count}, but JAX has {len(available)}.")
        if several_processes() and count not in (None, len(available)):
            raise MetaoptError(f"On several hosts, --devices must be all {len(available)}.")
        self._mesh = jax.sharding.Mesh(np.array(available[:count]), (_AXIS,))
        self.size, self.local_size = self._mesh.size, len(self._mesh.local_devices)
        self.platform = available[0].platform
        self.on_cpu = route.is_cpu(self.platform)
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.sharded = NamedSharding(self._mesh, PartitionSpec(_AXIS))

    def padded(self, instances: int) -> int:
        """The least count from `instances` up that the devices share evenly."""
        return -(-instances // self.size) * self.size

    def per_device(self, function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree, Tree], Tree]:
        """Runs `function(common, share)` on each device, and joins results on the first axis."""
        split = PartitionSpec(_AXIS)
        return jax.shard_map(
            route.compiled_for(self.platform, function),
            mesh=self._mesh,
            in_specs=(PartitionSpec(), split),
            out_specs=split,
            check_vma=False,  # users' losses and optax rules know nothing of mesh axes
        )

    def global_indices(self, local_count: int) -> jax.Array:
        """Inside `per_device`: the place of each of this device's instances among all."""
        return jax.lax.axis_index(_AXIS) * local_count + jnp.arange(local_count)

    def replicate(self, tree: Tree) -> Tree:
        arrays = jax.tree.map(_aligned, tree) if self.on_cpu else tree
        return jax.tree.map(functools.partial(_place, self.replicated), arrays)

    def shard(self, tree: Tree) -> Tree:
        return jax.tree.map(functools.partial(_place, self.sharded), tree)

    def gather(self, tree: Tree) -> Tree:
        """NumPy copies of whole arrays. Every process must call it."""
        if several_processes():
            tree = jax.jit(_identity, out_shardings=self.replicated)(tree)
        return jax.tree.map(np.array, tree)

    def bytes_per_device(self) -> int:
        device = self._mesh.local_devices[0]
        limit = (device.memory_stats() or {}).get("bytes_limit")
        if limit is None:
            total = psutil.virtual_memory().total
            with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
                total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
            limit = total // self.local_size
        return int(limit)


def _identity(tree: Tree) -> Tree:
    return tree


def _aligned(leaf: Any) -> np.ndarray:
    """A copy that all CPU devices read in place. NumPy gives a large one huge pages."""
    leaf = np.asarray(leaf)
    memory = np.empty(leaf.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(leaf.shape, leaf.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    aligned[...] = leaf
    return aligned


def _place(sharding: NamedSharding, leaf: Any) -> jax.Array:
    leaf = np.asarray(leaf)
    return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])
