"""Options for XLA's CPU compiler. Accelerators take the compiler's defaults."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # A container may have a lower quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count or 1, -(-quota // period))
    return count or 1


def compiler_options(
    compile_quickly: bool = False, few_loops: bool = False, busy_devices: int = 1
) -> dict[str, Any]:
    """Returns the options for a program of many small kernels.

    `compile_quickly` gives up some speed. `few_loops` says that little of the program's
    time goes to elementwise loops.
    """
    if jax.config.values["jax_disable_most_optimizations"]:
        return {}
    # Level 3 unrolls more, and its code is both slower and slower to make.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1 if compile_quickly else 2}
    options["xla_cpu_prefer_vector_width"] = 512  # XLA stops at 256 bits, even with AVX-512
    if busy_devices >= cores():  # no core is free to share a loop with
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if compile_quickly:
        options["xla_cpu_parallel_codegen_split_count"] = 1
    # The older emitters compile 40% sooner, but can halve the speed of elementwise code.
    if compile_quickly and few_loops and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options
