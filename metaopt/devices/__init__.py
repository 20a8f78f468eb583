"""Sets JAX up for a run: devices, the compilation cache and other hosts."""

import contextlib
import os

import jax

from metaopt._cpu import compiler
from metaopt._util.errors import MetaoptError, check_count, check_number
from metaopt.devices import compilation_cache, launchers

__all__ = ["configure", "connect"]

_HEARTBEAT_SECONDS = 20


def configure(cpu_devices: int | None = None) -> None:
    """Applies the command line's JAX settings. Call it before any other use of JAX.

    They are one CPU device per core, and a compilation cache on disk whose damaged entries are
    replaced. A device count or cache folder that the environment already sets is kept.

    Args:
        cpu_devices: The number of CPU devices, in place of one per core.

    Examples:
        >>> import metaopt
        >>> metaopt.devices.configure()
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and "host_platform_device_count" not in flags:
        with contextlib.suppress(RuntimeError):  # JAX is already running, and keeps its devices
            jax.config.update("jax_num_cpu_devices", cpu_devices or compiler.cores())
    if not jax.distributed.is_initialized():
        compilation_cache.use_default()
    compilation_cache.repair_when_damaged()


def connect(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins other hosts: as the arguments say, else as SLURM, Open MPI or a TPU pod says.

    On a single host this does nothing. Processes that see the same GPUs divide them evenly, unless
    `JAX_LOCAL_DEVICE_IDS` is set. The default compilation cache is turned off, since hosts may not
    share it.

    Args:
        coordinator: The `host:port` of process 0, which listens there, or on
            `JAX_COORDINATOR_BIND_ADDRESS` if that is set.
        processes: How many there are. Under SLURM or Open MPI it may be left out.
        process_id: This one's number, from 0. Likewise.

    Examples:
        >>> import metaopt
        >>> metaopt.devices.connect()
    """
    launch = launchers.detect()
    if launch and processes is None and process_id is None:
        processes, process_id = launch.processes, launch.process_id
        coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
        if coordinator is None and not launch.names_coordinator:
            raise MetaoptError(
                "Open MPI 5 does not say where process 0 runs. Pass --coordinator HOST:PORT, with "
                "the first host's name and a free port."
            )
    elif (coordinator, processes, process_id) != (None, None, None):
        if None in (coordinator, processes, process_id):
            raise MetaoptError("Give --coordinator, --processes and --process-id together.")
        check_count("--processes", processes)
        allowed = "at least 0 and below --processes"
        check_number("--process-id", process_id, allowed, lambda index: 0 <= index < processes)
    elif not launchers.is_tpu_pod():
        return
    if coordinator is not None and not str(coordinator).rpartition(":")[2].isdigit():
        raise MetaoptError(f"--coordinator must be host:port; got {coordinator!r}.")
    compilation_cache.drop_default()
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=launch.gpus() if launch else None,
        # JAX's default would listen on every interface.
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )
