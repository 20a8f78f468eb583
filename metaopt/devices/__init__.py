"""Sets JAX up for a run: devices, the compilation cache and other hosts."""

import atexit
import contextlib
import ipaddress
import os
import signal
import socket
import sys

import jax

from metaopt._cpu import compiler
from metaopt._util.errors import MetaoptError, check_count, check_number
from metaopt.devices import compilation_cache, launchers

__all__ = ["configure", "connect"]

_LOOPBACK_NAMES = "localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"
_HEARTBEAT_SECONDS = 20
_SHUTDOWN_SECONDS = 3600  # for which the other processes wait while process 0 writes a report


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
    share it. A process that ends waits up to an hour for the others, or 20 seconds if it crashed.

    Args:
        coordinator: The `host:port` of process 0, which listens on that address alone. If its own
            name gives it only a loopback address, it listens on every interface, so that other
            hosts can join. `JAX_COORDINATOR_BIND_ADDRESS` overrides both.
        processes: The number of processes. Under SLURM or Open MPI it may be left out.
        process_id: This process's number, from 0. It may be left out together with `processes`.

    Examples:
        >>> import metaopt
        >>> metaopt.devices.connect()
    """
    if jax.distributed.is_initialized():
        return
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
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    is_one_host = processes == (launch.on_this_host if launch else 1)
    if coordinator and not bind_address and process_id == 0 and not is_one_host:
        host, _, port = coordinator.rpartition(":")
        bind_address = f"[::]:{port}" if _is_loopback_only_here(host) else None
    compilation_cache.drop_default()
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=launch.gpus() if launch else None,
        coordinator_bind_address=bind_address or coordinator,  # JAX's default is every interface
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
    )
    atexit.register(_exit_soon_after_a_crash)


def _is_loopback_only_here(host: str) -> bool:
    """Whether the name means loopback on this host, though other hosts reach this one by it.

    Debian and Ubuntu list a host's own name as 127.0.1.1. Which of its other addresses the name
    means elsewhere cannot be known here.
    """
    labels = host.lower().rstrip(".").split(".")
    is_address = host.startswith("[") or labels[-1].isdigit()
    if is_address or labels[-1] == "localhost" or labels[0] in _LOOPBACK_NAMES:
        return False
    try:
        found = socket.getaddrinfo(host, None)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def exit_soon() -> None:
    """Makes a process that has failed wait only briefly for the others when it exits.

    They may be waiting for it in a collective. They stop when they miss its heartbeat.
    """
    if jax.distributed.is_initialized():
        atexit.register(signal.alarm, _HEARTBEAT_SECONDS)


def _exit_soon_after_a_crash() -> None:
    if jax.distributed.is_initialized() and hasattr(sys, "last_value"):  # an uncaught exception
        signal.alarm(_HEARTBEAT_SECONDS)
