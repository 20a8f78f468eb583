"""Compiles a run's programs side by side."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np

from metaopt._run import memory
from metaopt._run.mesh import Mesh
from metaopt.outer_train.problem import Problem

_COMPILER_THREADS = 2  # each can take a gigabyte
_SUITE_SIZE = 5
_LONG_RUN = 300  # outer steps, over which code that is a tenth faster repays its compiling

_Job = concurrent.futures.Future[jax.stages.Compiled]
CompileSoon = Callable[[jax.stages.Traced, dict[str, object]], _Job]


def calibrate(problem: Problem) -> None:
    """A task may run a probe to find its loss's scale, which must not happen inside a trace."""
    for family in problem.families:
        jax.eval_shape(family.representative().normalize, np.float32(1))


def episode_options(problem: Problem, mesh: Mesh, every_step: bool = False) -> dict[str, object]:
    """For a program that runs one family's episodes."""
    is_much_used = every_step and problem.recipe.decay_steps >= _LONG_RUN
    return mesh.compiler_options(
        hurry=len(problem.families) >= _SUITE_SIZE and not is_much_used,
        few_loops=getattr(problem.architecture, "mostly_products", False),
        busy_devices=len(mesh.local_devices),
    )


@contextlib.contextmanager
def in_background(check_scratch: Callable[[int], None]) -> Iterator[CompileSoon]:
    """Compiles in other threads while this one traces. Then passes on the largest scratch size."""
    jobs: list[_Job] = []

    def compile_soon(traced: jax.stages.Traced, options: dict[str, object]) -> _Job:
        jobs.append(pool.submit(traced.lower().compile, options))
        return jobs[-1]

    with concurrent.futures.ThreadPoolExecutor(_COMPILER_THREADS) as pool:
        try:
            yield compile_soon
            check_scratch(max(memory.scratch(job.result()) for job in jobs))
        finally:
            # XLA cannot be interrupted, and aborts the process if Python exits while it compiles.
            while running := [job for job in jobs if not (job.cancel() or job.done())]:
                with contextlib.suppress(KeyboardInterrupt):
                    concurrent.futures.wait(running)
