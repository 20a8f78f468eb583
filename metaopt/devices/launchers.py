"""What SLURM, Open MPI or a TPU pod tells a process about its place, through the environment."""

import os
import re
from typing import NamedTuple


class Launch(NamedTuple):
    """One of several processes."""

    processes: int
    process_id: int
    sharing: int
    """The processes that see the same GPUs as this one, itself included."""
    local_id: int
    """Its number on its host."""
    names_coordinator: bool
    """Whether JAX can find process 0 by itself."""

    def gpus(self) -> list[int] | None:
        """Its share of the visible GPUs, as JAX's `local_device_ids`, where no ids means all.

        JAX's own choice is the one GPU whose number is `local_id`.
        """
        if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
            return None
        listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
        if not listed:
            return [] if self.sharing == 1 else None
        visible = len(listed.split(","))
        if self.sharing == 1 or visible < self.sharing:  # these are its own already
            return list(range(visible))
        each = visible // self.sharing
        return list(range(self.local_id * each, (self.local_id + 1) * each))


def detect() -> Launch | None:
    # Open MPI comes first: inside a SLURM job, SLURM's variables describe its daemons.
    if (processes := _number("OMPI_COMM_WORLD_SIZE")) > 1:
        return Launch(
            processes,
            process_id=_number("OMPI_COMM_WORLD_RANK"),
            sharing=_number("OMPI_COMM_WORLD_LOCAL_SIZE") or 1,
            local_id=_number("OMPI_COMM_WORLD_LOCAL_RANK"),
            names_coordinator="OMPI_MCA_orte_hnp_uri" in os.environ,
        )
    if (processes := _number("SLURM_STEP_NUM_TASKS")) > 1:
        has_own_gpus = "SLURM_GPUS_PER_TASK" in os.environ
        has_own_gpus |= "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        return Launch(
            processes,
            process_id=_number("SLURM_PROCID"),
            sharing=1 if has_own_gpus else _slurm_tasks_on_this_node(),
            local_id=_number("SLURM_LOCALID"),
            names_coordinator=True,
        )
    return None


def is_tpu_pod() -> bool:
    return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0


def _slurm_tasks_on_this_node() -> int:
    """SLURM writes `4(x2),3` for nodes with 4, 4 and 3 tasks."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return by_node[min(_number("SLURM_NODEID"), len(by_node) - 1)]
