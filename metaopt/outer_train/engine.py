"""Compiles the outer step, and holds its state on the devices."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import compiler, route
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.outer_train import step
from metaopt.outer_train.problem import Problem

_ACCELERATOR_STEPS_PER_DISPATCH = 10
_COMPILER_THREADS = 2  # each can take a gigabyte
_SUITE_SIZE = 5


class Engine:
    """Building one only traces. Nothing is compiled or allocated until `start`."""

    def __init__(self, problem: Problem) -> None:
        recipe = problem.recipe
        self._problem, self._mesh = problem, Mesh(recipe.devices)
        default = 1 if route.on_cpu() else _ACCELERATOR_STEPS_PER_DISPATCH
        self.steps_per_dispatch = recipe.steps_per_dispatch or default
        self._families = range(len(problem.families))
        self._seed = np.int32(recipe.seed)
        self._first_state = jax.jit(
            self._make_first_state, out_shardings=(self._mesh.replicated, self._mesh.sharded)
        ).trace(problem.first_theta, self._seed)
        self._state: Any = self._first_state.out_info
        self._data = [family.data for family in problem.families]
        self._chunks: list[int | None] = [None for _ in self._families]
        self._check_memory(scratch=0)

    def _make_first_state(self, theta: Tree, seed: jax.Array) -> tuple[step.Shared, list[Tree]]:
        shared = step.first_shared(self._problem, theta, seed)
        count = self._mesh.padded(self._problem.recipe.pairs)
        return shared, [
            step.first_particles(self._problem, i, count, shared) for i in self._families
        ]

    def _check_memory(self, scratch: int) -> None:
        shared, particles = self._state
        # Particles count twice: a checkpoint copies them.
        each = 2 * trees.nbytes(particles) // self._mesh.size
        needed = each + trees.nbytes((shared, self._data)) + scratch
        if needed > (limit := self._mesh.bytes_per_device()):
            raise MetaoptError(
                f"This run needs about {needed / 2**30:,.1f} GiB on each device, and one has "
                f"{limit / 2**30:,.1f} GiB. Lower --pairs (now {self._problem.recipe.pairs}), "
                "use smaller or fewer --tasks, or for backprop a shorter --window."
            )

    def template(self) -> dict[str, Any]:
        """The shapes of a `snapshot`."""
        pairs = self._problem.recipe.pairs
        shared, particles = jax.eval_shape(trees.unwrap_keys, self._state)
        unpadded = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((pairs, *x.shape[1:]), x.dtype), particles
        )
        return {"shared": shared, "particles": unpadded}

    def snapshot(self) -> dict[str, Any]:
        """The state on the host, without the particles that only fill the last device."""
        shared, particles = self._mesh.gather(trees.unwrap_keys(self._state))
        pairs = self._problem.recipe.pairs
        return {"shared": shared, "particles": jax.tree.map(lambda x: x[:pairs], particles)}

    def theta(self) -> Tree:
        shared = self._state[0]
        return self._problem.join(*self._mesh.gather((shared.outer.params, shared.frozen)))

    def start(self, snapshot: dict[str, Any] | None) -> None:
        """Compiles, each family alone and several at a time, and places the first state."""
        for family in self._problem.families:
            jax.eval_shape(family.representative().normalize, np.float32(1))  # may run a probe
        with concurrent.futures.ThreadPoolExecutor(_COMPILER_THREADS) as pool:
            jobs: list[concurrent.futures.Future[Any]] = []

            def compile_soon(traced: Any, takes_inner_steps: bool) -> Callable[..., Any]:
                job = pool.submit(traced.lower().compile, self._options(takes_inner_steps))
                jobs.append(job)
                return lambda *arguments: job.result()(*arguments)

            first_state = None if snapshot else compile_soon(self._first_state, False)
            with jax.default_matmul_precision(self._problem.recipe.precision):
                self._dispatch = self._build_dispatch(compile_soon)
        reports = [job.result().memory_analysis() for job in jobs]
        self._check_memory(max(getattr(report, "temp_size_in_bytes", 0) for report in reports))
        if first_state:
            self._state = first_state(self._problem.first_theta, self._seed)
        elif snapshot:
            rows = np.arange(self._mesh.padded(self._problem.recipe.pairs))
            padded = jax.tree.map(lambda x: x.take(rows, 0, mode="wrap"), snapshot["particles"])
            placed = self._mesh.replicate(snapshot["shared"]), self._mesh.shard(padded)
            self._state = trees.wrap_keys(placed, self._state)

    def _options(self, takes_inner_steps: bool) -> dict[str, Any]:
        if not takes_inner_steps:
            return compiler.compiler_options(hurry=True, few_loops=True)
        mostly_products = getattr(self._problem.architecture, "mostly_products", False)
        is_suite = len(self._families) >= _SUITE_SIZE
        return compiler.compiler_options(is_suite, mostly_products, self._mesh.local_size)

    def _build_dispatch(self, compile_soon: Callable[[Any, bool], Any]) -> Callable[..., Any]:
        problem, mesh = self._problem, self._mesh
        shared, data = _placed((self._state[0], self._data), mesh.replicated)
        particles = _placed(self._state[1], mesh.sharded)
        advances = [functools.partial(step.advance, problem, i, mesh) for i in self._families]
        update = functools.partial(step.update, problem)
        if self.steps_per_dispatch > 1:
            many = functools.partial(_many_steps, advances, update, self.steps_per_dispatch)
            shardings = (mesh.replicated, mesh.sharded), mesh.replicated
            jitted = jax.jit(many, donate_argnums=0, out_shardings=shardings)
            return compile_soon(jitted.trace((shared, particles), data, np.int32(1)), True)
        compiled, rows = [], []
        for advance, *arguments in zip(advances, data, particles, strict=True):
            jitted = jax.jit(advance, donate_argnums=2, out_shardings=mesh.sharded)
            traced = jitted.trace(shared, *arguments)
            compiled.append(compile_soon(traced, True))
            rows.append(_placed(traced.out_info[1], mesh.sharded))
        jitted = jax.jit(lambda *a: _with_step_axis(*update(*a)), out_shardings=mesh.replicated)
        compiled_update = compile_soon(jitted.trace(shared, rows), False)
        return lambda state, data, count: _one_step(compiled, compiled_update, state, data)

    def run(self, done: int, most: int) -> tuple[int, Tree]:
        """Starts up to `most` outer steps without waiting for them: their count and metrics."""
        count = min(most, self.steps_per_dispatch)
        for index, family in enumerate(self._problem.families):
            chunk = 0
            if family.steps_per_chunk:
                period = max(family.steps_per_chunk // self._problem.estimator.window, 1)
                chunk, count = done // period, min(count, period - done % period)
            if chunk != self._chunks[index]:
                data = family.data_at(chunk * (family.steps_per_chunk or 0))
                self._chunks[index], self._data[index] = chunk, self._mesh.replicate(data)
        self._state, metrics = self._dispatch(self._state, self._data, np.int32(count))
        return count, metrics


def _placed(tree: Tree, sharding: jax.sharding.Sharding) -> Tree:
    def place(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)

    return jax.tree.map(place, tree)


def _with_step_axis(shared: step.Shared, metrics: Tree) -> tuple[step.Shared, Tree]:
    return shared, jax.tree.map(lambda value: value[None], metrics)


def _one_step(advances: list[Any], update: Any, state: Any, data: list[Tree]) -> tuple[Any, Tree]:
    shared, particles = state
    results = [f(shared, *given) for f, *given in zip(advances, data, particles, strict=True)]
    shared, metrics = update(shared, [rows for _, rows in results])
    return (shared, [moved for moved, _ in results]), metrics


def _many_steps(
    advances: list[Any], update: Any, most: int, state: Any, data: list[Tree], count: jax.Array
) -> tuple[Any, Tree]:
    """`count` is traced, so a dispatch that a checkpoint cuts short runs the same program."""
    one_step = jax.jit(functools.partial(_one_step, advances, update))

    def body(index: jax.Array, carry: Any) -> Any:
        state, metrics = one_step(carry[0], data)
        return state, jax.tree.map(lambda log, value: log.at[index].set(value), carry[1], metrics)

    shapes = one_step.eval_shape(state, data)[1]
    logs = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(0, count, body, (state, logs))
