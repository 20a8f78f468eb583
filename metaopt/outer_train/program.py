"""Compiles the outer step for the devices, and runs it."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from metaopt._run import memory
from metaopt._run.feed import Feeder
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.outer_train import step
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.step import Metrics, State
from metaopt.tasks.streams import StreamDigest

_ACCELERATOR_STEPS_PER_DISPATCH = 10
_COMPILER_THREADS = 2  # each can take a gigabyte
_SUITE_SIZE = 5
_LONG_RUN = 300  # outer steps, over which code that is a tenth faster repays its compiling

_Job = concurrent.futures.Future[jax.stages.Compiled]


class Compiler:
    """It compiles programs in other threads, while the caller traces the next."""

    def __init__(self, mesh: Mesh, pool: concurrent.futures.Executor) -> None:
        self._mesh, self._pool = mesh, pool
        self.jobs: list[_Job] = []

    def submit(self, traced: jax.stages.Traced, options: dict[str, object]) -> _Job:
        self.jobs.append(self._pool.submit(traced.lower().compile, options))
        return self.jobs[-1]

    def episode_options(self, problem: Problem, every_step: bool = False) -> dict[str, object]:
        """Chooses the options for a program that runs one family's episodes."""
        is_much_used = every_step and problem.recipe.decay_steps >= _LONG_RUN
        few_loops = getattr(problem.architecture, "mostly_products", False)
        return self._mesh.compiler_options(
            compile_quickly=len(problem.parts) >= _SUITE_SIZE and (few_loops or not is_much_used),
            few_loops=few_loops and not is_much_used,
            busy_devices=len(self._mesh.local_devices),
        )


@contextlib.contextmanager
def compiling(mesh: Mesh, check_scratch: Callable[[int], None]) -> Iterator[Compiler]:
    """Waits at its end for every program, and passes on the largest scratch size."""
    with concurrent.futures.ThreadPoolExecutor(_COMPILER_THREADS) as pool:
        compiler = Compiler(mesh, pool)
        try:
            yield compiler
            check_scratch(max((memory.scratch(job.result()) for job in compiler.jobs), default=0))
        finally:
            # XLA cannot be interrupted, and aborts the process if Python exits while it compiles.
            while running := [job for job in compiler.jobs if not (job.cancel() or job.done())]:
                with contextlib.suppress(KeyboardInterrupt):
                    concurrent.futures.wait(running)


class Program:
    """The outer step on a mesh. Nothing is compiled or put on a device before `start`.

    So the mesh may be of devices that only a compiler knows:

        problem = metaopt.outer_train.problem.build(None, {"tasks": "quadratic"})
        Program(problem, Mesh(devices=gpus)).trace().lower().compile()
    """

    def __init__(self, problem: Problem, mesh: Mesh) -> None:
        self.problem, self.mesh = problem, mesh
        default = 1 if mesh.on_cpu else _ACCELERATOR_STEPS_PER_DISPATCH
        self._steps_per_dispatch = problem.recipe.steps_per_dispatch or default
        self.feeders = [Feeder(p.family, mesh, p.estimator.window) for p in problem.parts]
        self._streams = [StreamDigest(family) for family in problem.families]
        self._first_arguments = problem.first_theta, np.int32(problem.recipe.seed)
        self._first_state = mesh.jit(
            functools.partial(step.first_state, problem, mesh),
            out_shardings=State(mesh.replicated, mesh.sharded),  # type: ignore[arg-type]
        ).trace(*self._first_arguments)
        shared, particles = self._first_state.out_info
        self.shapes = State(
            mesh.shapes(shared, mesh.replicated), mesh.shapes(particles, mesh.sharded)
        )

    def trace(self) -> jax.stages.Traced:
        """Traces the whole outer step, as the one program that an accelerator runs."""
        mesh = self.mesh
        jitted = mesh.jit(
            functools.partial(step.outer_step, self.problem, mesh),
            donate_argnums=0,
            out_shardings=(State(mesh.replicated, mesh.sharded), mesh.replicated),  # type: ignore[arg-type]
        )
        with jax.default_matmul_precision(self.problem.recipe.precision):
            return jitted.trace(self.shapes, [feeder.shapes for feeder in self.feeders])

    def check_memory(self, scratch: int = 0) -> None:
        # Particles count twice: a checkpoint copies each device's share.
        particles = 2 * trees.nbytes(self.shapes.particles) // self.mesh.size
        replicated = trees.nbytes((self.shapes.shared, [f.shapes for f in self.feeders]))
        remedy = (
            f"Lower --pairs (now {self.problem.recipe.pairs}), use smaller or fewer --tasks, or "
            "for backprop a shorter --window."
        )
        memory.check(self.mesh, particles + replicated + scratch, "This run", remedy)

    def start(
        self, stored: State | None, compile_too: Callable[[Compiler], None] | None = None
    ) -> State:
        """Compiles, and returns the first state. That is `stored`, with what it lacks made anew."""
        is_whole = stored is not None and bool(stored.particles)
        with compiling(self.mesh, self.check_memory) as compiler:
            if not is_whole:
                options = self.mesh.compiler_options(compile_quickly=True, few_loops=True)
                first_state = compiler.submit(self._first_state, options)
            if self.mesh.on_cpu:
                self._outer_step = self._compile_in_parts(compiler)
            else:
                whole = compiler.submit(self.trace(), {})
                self._outer_step = lambda state, data: whole.result()(state, data)
            if compile_too:
                compile_too(compiler)
        if stored is not None and is_whole:
            return stored
        state = first_state.result()(*self._first_arguments)
        return state._replace(shared=stored.shared) if stored else state

    def dispatch(self, state: State, done: int, stop: int) -> tuple[State, list[Metrics]]:
        """Starts the next outer steps, up to step `stop` at most, and does not wait for them."""
        changes = (feeder.next_change(done) for feeder in self.feeders)
        data, metrics = [feeder.data_at(done) for feeder in self.feeders], []
        for _ in range(done, min(stop, done + self._steps_per_dispatch, *changes)):
            state, measured = self._outer_step(state, data)
            metrics.append(measured)
        return state, metrics

    def theta(self, state: State) -> Tree:
        """Copies theta to the host."""
        theta = self.problem.join(state.shared.outer.params, state.shared.frozen)
        return jax.tree.map(np.array, theta)

    def stream_digests(self, done: int) -> dict[str, str]:
        """Returns for each task a digest of the streamed data that `done` outer steps have read."""
        parts = zip(self.problem.families, self._streams, self.feeders, strict=True)
        return {f.name: stream.up_to(feeder.inner_steps_read(done)) for f, stream, feeder in parts}

    def _compile_in_parts(
        self, compiler: Compiler
    ) -> Callable[[State, list[Tree]], tuple[State, Metrics]]:
        """Compiles `step.outer_step` as one program a family, which a CPU builds side by side."""
        problem, mesh, shapes = self.problem, self.mesh, self.shapes
        options = compiler.episode_options(problem, every_step=True)
        advances, sums = [], []
        with jax.default_matmul_precision(problem.recipe.precision):
            for family, feeder in enumerate(self.feeders):
                advance = functools.partial(step.advance, problem, mesh, family)
                jitted = mesh.jit(advance, donate_argnums=2, out_shardings=mesh.sharded)
                traced = jitted.trace(shapes.shared, feeder.shapes, shapes.particles[family])
                advances.append(compiler.submit(traced, options))
                sums.append(mesh.shapes(traced.out_info[1], mesh.sharded))
            traced = mesh.jit(
                functools.partial(step.update, problem, mesh), out_shardings=mesh.replicated
            ).trace(shapes.shared, sums)
            update = compiler.submit(
                traced, mesh.compiler_options(compile_quickly=True, few_loops=True)
            )

        def outer_step(state: State, data: list[Tree]) -> tuple[State, Metrics]:
            parts = zip(advances, data, state.particles, strict=True)
            advanced = [advance.result()(state.shared, *given) for advance, *given in parts]
            sums = [rows for _, rows in advanced]
            if mesh.size > 1:
                # XLA aborts the process if one CPU device waits 40 s for another in an all-reduce.
                jax.block_until_ready(sums)
            shared, metrics = update.result()(state.shared, sums)
            return State(shared, [particles for particles, _ in advanced]), metrics

        return outer_step
