"""The only module that knows of devices, meshes and hosts."""

import contextlib
import functools
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from metaopt import files
from metaopt.errors import MetaoptError, check_count, check_number
from metaopt.trees import Tree

__all__ = ["configure", "connect"]

_AXIS = "instances"
_LAUNCHER_PROCESS_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_HEARTBEAT_SECONDS = 20
_ALIGNMENT = 64


def configure(cpu_devices: int | None = None) -> None:
    """Applies the command line's JAX settings. Call it before any other use of JAX.

    They are one CPU device per core (or `cpu_devices`) and a compilation cache on disk. A device
    count or cache folder that the environment already sets is kept.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        with contextlib.suppress(RuntimeError):  # JAX is already running, and keeps its devices
            jax.config.update("jax_num_cpu_devices", cpu_devices or _cores())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # a container's quota, if there is one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, -(-quota // period))
    return cores or 1


def connect(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins other hosts: as the arguments say, else as SLURM, Open MPI or a TPU pod says.

    On a single host this does nothing. Process 0 listens on `coordinator`, a `host:port`.
    """
    given = [value is not None for value in (coordinator, processes, process_id)]
    if any(given):
        if not all(given):
            raise MetaoptError("Give --coordinator, --processes and --process-id together.")
        check_count("--processes", processes)
        allowed = "at least 0 and below --processes"
        check_number("--process-id", process_id, allowed, lambda index: 0 <= index < processes)
        if not str(coordinator).rpartition(":")[2].isdigit():
            raise MetaoptError(f"--coordinator must be host:port; got {coordinator!r}.")
    elif not _launched_on_several_hosts():
        return
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,  # the default would listen on every interface
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def _launched_on_several_hosts() -> bool:
    counts = (os.environ.get(name, "1") for name in _LAUNCHER_PROCESS_COUNTS)
    is_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return is_pod or any(count.isdigit() and int(count) > 1 for count in counts)


def is_main_process() -> bool:
    """Whether this is the one process that writes files."""
    return jax.process_index() == 0


def process_index() -> int:
    return jax.process_index()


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


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compiler_options(
    hurry: bool = False, few_loops: bool = False, busy_devices: int = 1
) -> dict[str, Any]:
    """For a program of many small kernels. `hurry` gives up some speed to compile sooner.

    `few_loops` says that little of the program's time goes to elementwise loops.
    """
    if not on_cpu() or jax.config.values["jax_disable_most_optimizations"]:
        return {}
    # Level 3 unrolls more, and its code is both slower and slower to make.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1 if hurry else 2}
    if busy_devices >= _cores():  # no core is free to share a loop with
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if hurry:
        options["xla_cpu_parallel_codegen_split_count"] = 1
    # The older emitters compile 40% sooner, but can halve the speed of elementwise code.
    if hurry and few_loops and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def hardware() -> dict[str, Any]:
    kind = jax.devices()[0].device_kind
    if on_cpu():
        kind = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, IndexError):
            kind = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return {"platform": jax.default_backend(), "kind": kind, "devices": jax.device_count()}


def map_instances(function: Callable[..., Any], *batched: Tree) -> Any:
    """`vmap`, except on a CPU, where one instance at a time stays in the core's cache."""
    if on_cpu():
        return jax.lax.map(lambda arguments: function(*arguments), batched)
    return jax.vmap(function)(*batched)


def unfused(function: Callable[[], jax.Array]) -> jax.Array:
    """Stores the result whole. On a CPU, XLA fuses across a barrier, but not across a branch."""
    if not on_cpu():
        return function()
    like, always = jax.eval_shape(function), jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, function, lambda: jnp.zeros(like.shape, like.dtype))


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
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.sharded = NamedSharding(self._mesh, PartitionSpec(_AXIS))

    def padded(self, instances: int) -> int:
        """The least count from `instances` up that the devices share evenly."""
        return -(-instances // self.size) * self.size

    def per_device(self, function: Callable[[Tree, Tree], Tree]) -> Callable[[Tree, Tree], Tree]:
        """Runs `function(common, share)` on each device, and joins results on the first axis."""
        split = PartitionSpec(_AXIS)
        return jax.shard_map(
            function,
            mesh=self._mesh,
            in_specs=(PartitionSpec(), split),
            out_specs=split,
            check_vma=False,  # users' losses and optax rules know nothing of mesh axes
        )

    def global_indices(self, local_count: int) -> jax.Array:
        """Inside `per_device`: the place of each of this device's instances among all."""
        return jax.lax.axis_index(_AXIS) * local_count + jnp.arange(local_count)

    def replicate(self, tree: Tree) -> Tree:
        arrays = jax.tree.map(_aligned, tree) if on_cpu() else tree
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
