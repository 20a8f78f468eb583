"""The devices of a run, and how arrays are laid out on them."""

import contextlib
import functools
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

from metaopt._cpu import compiler, route
from metaopt._cpu.arrays import aligned
from metaopt._util.errors import MetaoptError
from metaopt._util.processes import several_processes
from metaopt._util.trees import Tree

_AXIS = "instances"


def hardware() -> dict[str, Any]:
    kind = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        kind = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, IndexError):
            kind = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return {"platform": jax.default_backend(), "kind": kind, "devices": jax.device_count()}


class Mesh:
    """Devices in a row, over which independent instances are split.

    Args:
        count: The number of JAX's devices to use. By default all are used.
        devices: The devices to use instead of JAX's. For tracing and compiling, they may be those
            of `jax.experimental.topologies`.
    """

    def __init__(
        self, count: int | None = None, devices: Sequence[jax.Device] | None = None
    ) -> None:
        available = list(devices or jax.devices())
        if count is not None and count > len(available):
            raise MetaoptError(f"--devices is {count}, but JAX has {len(available)}.")
        if several_processes() and count not in (None, len(available)):
            raise MetaoptError(f"On several hosts, --devices must be all {len(available)}.")
        self._mesh = jax.sharding.Mesh(np.array(available[:count]), (_AXIS,))
        self.size, self.local_devices = self._mesh.size, self._mesh.local_devices
        self.platform = available[0].platform
        self.on_cpu = route.is_cpu(self.platform)
        """Whether programs take the CPU's route."""
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.sharded = NamedSharding(self._mesh, PartitionSpec(_AXIS))

    def jit(self, function: Callable[..., Tree], **options: Any) -> jax.stages.Wrapped:
        """Applies `jax.jit`, with the CPU's shortcuts only if these devices take them."""
        routed = route.compiled_for(self.platform, function)
        routed.__name__ = getattr(function, "func", function).__name__  # a partial has no name
        return jax.jit(routed, **options)

    def compiler_options(self, **hints: Any) -> dict[str, Any]:
        return compiler.compiler_options(**hints) if self.on_cpu else {}

    def padded(self, instances: int) -> int:
        """Returns the least count from `instances` up that the devices share evenly."""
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

    def sum(self, rows: Tree) -> Tree:
        """Sums arrays that have a row for each device. All travel in a single all-reduce."""

        def on_device(rows: Tree) -> Tree:
            vector, unflatten = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], rows))
            return unflatten(jax.lax.psum(vector, _AXIS))

        return jax.shard_map(
            on_device, mesh=self._mesh, in_specs=PartitionSpec(_AXIS), out_specs=PartitionSpec()
        )(rows)

    def global_indices(self, local_count: int) -> jax.Array:
        """Returns the place of each of this device's instances among all, inside `per_device`."""
        return jax.lax.axis_index(_AXIS) * local_count + jnp.arange(local_count)

    def shapes(self, tree: Tree, sharding: NamedSharding) -> Tree:
        """Returns what stands for `tree` on the devices, to trace a program with."""

        def shape(leaf: Tree) -> jax.ShapeDtypeStruct:
            like = jax.typeof(leaf)
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

        return jax.tree.map(shape, tree)

    def replicate(self, tree: Tree) -> Tree:
        arrays = jax.tree.map(aligned, tree) if self.on_cpu else tree
        return jax.tree.map(functools.partial(_place, self.replicated), arrays)

    def shard(self, tree: Tree) -> Tree:
        return jax.tree.map(functools.partial(_place, self.sharded), tree)

    def gather(self, tree: Tree) -> Tree:
        """Returns NumPy copies of whole arrays. Every process must call it."""
        if several_processes():
            tree = jax.jit(_identity, out_shardings=self.replicated)(tree)
        return jax.tree.map(np.array, tree)

    def own_indices(self, instances: int) -> np.ndarray:
        """Returns the rows of a sharded array that this process holds, padding included."""
        is_own = [device in self.local_devices for device in self._mesh.devices]
        return np.arange(self.padded(instances)).reshape(self.size, -1)[is_own].ravel()

    def own_rows(self, array: jax.Array) -> np.ndarray:
        """Returns a copy of this process's rows of a sharded array."""
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        return np.concatenate([shards[device] for device in self.local_devices])

    def from_own_rows(self, rows: np.ndarray) -> jax.Array:
        """Inverts `own_rows`."""
        parts = np.split(rows, len(self.local_devices))
        shape = self.size * len(parts[0]), *rows.shape[1:]
        shards = list(map(jax.device_put, parts, self.local_devices))
        return jax.make_array_from_single_device_arrays(shape, self.sharded, shards)


def _identity(tree: Tree) -> Tree:
    return tree


def _place(sharding: NamedSharding, leaf: jax.typing.ArrayLike) -> jax.Array:
    leaf = np.asarray(leaf)
    return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])
