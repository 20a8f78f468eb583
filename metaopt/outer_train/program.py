"""Compiles the outer step for the devices, and runs it."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from metaopt._run import memory
from metaopt._run.feed import Feeder
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.outer_train import compiling, step
from metaopt.outer_train.compiling import CompileSoon
from metaopt.outer_train.evaluator import Evaluator
from metaopt.outer_train.problem import Problem
from metaopt.outer_train.step import Metrics, State
from metaopt.tasks.streams import StreamDigest

_ACCELERATOR_STEPS_PER_DISPATCH = 10


class Program:
    """The outer step on a mesh. Nothing is compiled or put on a device before `start`.

    So the mesh may be of devices that only a compiler knows:

        problem = metaopt.outer_train.problem.build(None, {"tasks": "quadratic"})
        Program(problem, Mesh(devices=gpus)).trace().lower().compile()
    """

    def __init__(self, problem: Problem, mesh: Mesh) -> None:
        self._problem, self._mesh = problem, mesh
        default = 1 if mesh.on_cpu else _ACCELERATOR_STEPS_PER_DISPATCH
        self._steps_per_dispatch = problem.recipe.steps_per_dispatch or default
        self._feeders = [
            Feeder(family, mesh, estimator.window)
            for family, estimator in zip(problem.families, problem.estimators, strict=True)
        ]
        self.evaluator = Evaluator(problem, mesh, self._feeders)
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
        """The whole outer step, as the one program that an accelerator runs."""
        mesh = self._mesh
        jitted = mesh.jit(
            functools.partial(step.outer_step, self._problem, mesh),
            donate_argnums=0,
            out_shardings=(State(mesh.replicated, mesh.sharded), mesh.replicated),  # type: ignore[arg-type]
        )
        with jax.default_matmul_precision(self._problem.recipe.precision):
            return jitted.trace(self.shapes, [feeder.shapes for feeder in self._feeders])

    def check_memory(self, scratch: int = 0) -> None:
        # Particles count twice: a checkpoint copies each device's share.
        particles = 2 * trees.nbytes(self.shapes.particles) // self._mesh.size
        replicated = trees.nbytes((self.shapes.shared, [f.shapes for f in self._feeders]))
        remedy = (
            f"Lower --pairs (now {self._problem.recipe.pairs}), use smaller or fewer --tasks, or "
            "for backprop a shorter --window."
        )
        memory.check(self._mesh, particles + replicated + scratch, "This run", remedy)

    def start(self, stored: State | None) -> State:
        """Compiles, and returns the state to go on from: `stored`, with what it lacks made anew."""
        compiling.calibrate(self._problem)
        is_whole = stored is not None and bool(stored.particles)
        with compiling.in_background(self.check_memory) as compile_soon:
            if not is_whole:
                options = self._mesh.compiler_options(hurry=True, few_loops=True)
                first_state = compile_soon(self._first_state, options)
            if self._mesh.on_cpu:
                self._outer_step = self._compile_in_parts(compile_soon)
            else:
                whole = compile_soon(self.trace(), {})
                self._outer_step = lambda state, data: whole.result()(state, data)
            if self._problem.recipe.evaluate_every:
                self.evaluator.compile(compile_soon)
        if stored is not None and is_whole:
            return stored
        state = first_state.result()(*self._first_arguments)
        return state._replace(shared=stored.shared) if stored else state

    def dispatch(self, state: State, done: int, stop: int) -> tuple[State, list[Metrics]]:
        """Starts the next outer steps, up to step `stop` at most, and does not wait for them."""
        changes = (feeder.next_change(done) for feeder in self._feeders)
        data, metrics = [feeder.data_at(done) for feeder in self._feeders], []
        for _ in range(done, min(stop, done + self._steps_per_dispatch, *changes)):
            state, measured = self._outer_step(state, data)
            metrics.append(measured)
        return state, metrics

    def stream_digests(self, done: int) -> dict[str, str]:
        """For each task, of the streamed data that `done` outer steps have read."""
        parts = zip(self._problem.families, self._streams, self._feeders, strict=True)
        return {f.name: stream.up_to(feeder.inner_steps_read(done)) for f, stream, feeder in parts}

    def _compile_in_parts(
        self, compile_soon: CompileSoon
    ) -> Callable[[State, list[Tree]], tuple[State, Metrics]]:
        """`step.outer_step` with a program for each family, which a CPU compiles side by side."""
        problem, mesh, shapes = self._problem, self._mesh, self.shapes
        options = compiling.episode_options(problem, mesh, every_step=True)
        advances, sums = [], []
        with jax.default_matmul_precision(problem.recipe.precision):
            for family, feeder in enumerate(self._feeders):
                advance = functools.partial(step.advance, problem, mesh, family)
                jitted = mesh.jit(advance, donate_argnums=2, out_shardings=mesh.sharded)
                traced = jitted.trace(shapes.shared, feeder.shapes, shapes.particles[family])
                advances.append(compile_soon(traced, options))
                sums.append(mesh.shapes(traced.out_info[1], mesh.sharded))
            traced = mesh.jit(
                functools.partial(step.update, problem, mesh), out_shardings=mesh.replicated
            ).trace(shapes.shared, sums)
            update = compile_soon(traced, mesh.compiler_options(hurry=True, few_loops=True))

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
