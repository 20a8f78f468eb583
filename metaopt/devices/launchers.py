"""Reads what SLURM, Open MPI or a TPU pod tells a process about its place in a job."""

import os
import re
from typing import NamedTuple

import jax
from jax._src import clusters


class Launch(NamedTuple):
    """The place of this process in a job of several."""

    processes: int
    """The number of processes in the job."""
    process_id: int
    """This process's number in the job, from 0."""
    on_this_host: int
    """The number of processes on this host, this one included."""
    local_id: int
    """This process's number on its host, from 0."""
    has_own_gpus: bool
    """Whether the launcher shows each process only its own GPUs."""
    names_coordinator: bool
    """Whether JAX can find process 0 by itself."""

    def gpus(self) -> list[int] | None:
        """Returns this process's share of the visible GPUs, as JAX's `local_device_ids`.

        An empty list means all of them. With None, JAX takes the GPU whose number is `local_id`.
        """
        if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            return None
        sharing = 1 if self.has_own_gpus else self.on_this_host
        listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
        if not listed:
            return [] if sharing == 1 else None
        visible = len(listed.split(","))
        if sharing == 1 or visible < sharing:  # these are its own already
            return list(range(visible))
        each = visible // sharing
        return list(range(self.local_id * each, (self.local_id + 1) * each))


def detect() -> Launch | None:
    """Returns what Open MPI or SLURM says, or None if neither started several processes."""
    # Open MPI comes first: inside a SLURM job, SLURM's variables describe its daemons.
    if (processes := _number("OMPI_COMM_WORLD_SIZE")) > 1:
        return Launch(
            processes,
            process_id=_number("OMPI_COMM_WORLD_RANK"),
            on_this_host=_number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1,
            local_id=_number("OMPI_COMM_WORLD_LOCAL_RANK"),
            has_own_gpus=False,
            names_coordinator="OMPI_MCA_orte_hnp_uri" in os.environ,
        )
    if (processes := _number("SLURM_STEP_NUM_TASKS")) > 1:
        has_own_gpus = "SLURM_GPUS_PER_TASK" in os.environ
        has_own_gpus |= "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        return Launch(
            processes,
            process_id=_number("SLURM_PROCID"),
            on_this_host=_slurm_tasks_on_this_node(),
            local_id=_number("SLURM_LOCALID"),
            has_own_gpus=has_own_gpus,
            names_coordinator=True,
        )
    return None


def is_tpu_pod() -> bool:
    """Whether this is one of several TPU hosts, on Kubernetes Engine or on Compute Engine.

    It uses JAX's own tests, which ask the cloud's metadata server only on a host that has a TPU.
    """
    uses_tpu = "tpu" in (jax.config.values["jax_platforms"] or "tpu")
    if not uses_tpu or os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # one host works alone
        return False
    try:
        kinds = clusters.GkeTpuCluster, clusters.GceTpuCluster
        cluster = next((kind for kind in kinds if kind.is_env_present()), None)
        return cluster is not None and cluster.get_process_count() > 1
    except OSError:  # a hosted notebook has a TPU, but no metadata server
        return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0


def _slurm_tasks_on_this_node() -> int:
    """SLURM writes `4(x2),3` for nodes with 4, 4 and 3 tasks."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return by_node[min(_number("SLURM_NODEID"), len(by_node) - 1)]
