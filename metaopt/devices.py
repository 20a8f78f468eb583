"""Sets JAX up for a run: devices, the compilation cache and other hosts."""

import contextlib
import os

import jax

from metaopt._cpu import compiler
from metaopt._util import files
from metaopt._util.errors import MetaoptError, check_count, check_number

__all__ = ["configure", "connect"]

_LAUNCHER_PROCESS_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_HEARTBEAT_SECONDS = 20


def configure(cpu_devices: int | None = None) -> None:
    """Applies the command line's JAX settings. Call it before any other use of JAX.

    They are one CPU device per core (or `cpu_devices`) and a compilation cache on disk. A device
    count or cache folder that the environment already sets is kept.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        with contextlib.suppress(RuntimeError):  # JAX is already running, and keeps its devices
            jax.config.update("jax_num_cpu_devices", cpu_devices or compiler.cores())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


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
