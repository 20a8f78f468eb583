"""Trains many runs of one optimizer on one task, with a single compile for all of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import route
from metaopt._run import inner
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import OptState
from metaopt.benchmark.arena import Arena, hash_program, seed_key
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.timing import RunSteps

_CURVE_POINTS = 10
_ACCELERATOR_RUNS_PER_DEVICE = 16
_KEYS_AT_ONCE = 10

Scores = dict[str, list[float]]
"""From `split/metric` to its value at each point of a run."""


class Run(NamedTuple):
    tuned: dict[str, float]
    seed: int


class Runner:
    def __init__(self, arena: Arena, candidate: Candidate, tuned_names: Sequence[str]) -> None:
        self._arena, self._candidate = arena, candidate
        self._example = {name: np.float32(candidate.middle()[name]) for name in tuned_names}
        self._theta = arena.mesh.replicate(candidate.theta)
        self._budget = np.int32(arena.settings.steps)
        self._state_shapes = jax.eval_shape(
            self._start, (candidate.theta, self._budget), (self._example, arena.shapes)
        )
        self._start_all = arena.over_runs(self._start)
        self._advance_all = arena.over_runs(self._advance_on_mesh, donate=True)

    def _start(self, common: Any, run: Any) -> OptState:
        (theta, horizon), (tuned, weights) = common, run
        return self._candidate.build(theta, tuned, horizon).init(weights[0], weights[1], horizon)

    def _advance(self, common: Any, run: Any) -> tuple[Any, tuple[Tree, Tree]]:
        (theta, data, (base_seed, start, stop)), (tuned, seed, state) = common, run
        optimizer = self._candidate.build(theta, tuned, state.num_steps)
        task, key = self._arena.task, seed_key(base_seed, seed, 1)

        def stretch(number: jax.Array, state: OptState) -> OptState:
            first = start + number * _KEYS_AT_ONCE
            # On a CPU, hashing one key at a time would take a fifth of a small model's step.
            indices = first + jnp.arange(_KEYS_AT_ONCE, dtype=first.dtype)
            keys = jax.vmap(lambda index: inner.step_keys(jax.random.fold_in(key, index)))(indices)

            def step(index: jax.Array, state: OptState) -> OptState:
                return inner.train_step(task, optimizer, state, data, keys[index])[0]

            return jax.lax.fori_loop(0, jnp.minimum(stop - first, _KEYS_AT_ONCE), step, state)

        state = jax.lax.fori_loop(0, -((start - stop) // _KEYS_AT_ONCE), stretch, state)
        return (tuned, seed, state), (optimizer.get_eval_params(state), optimizer.get_state(state))

    def _advance_on_mesh(self, common: Any, run: Any) -> tuple[Any, tuple[Tree, Tree]]:
        """When `alone`, all devices but the first stay idle, so that one run can be timed."""
        (*given, (seed, start, stop)), (alone,) = common
        is_idle = alone * self._arena.mesh.global_indices(1)[0] > 0
        return self._advance((*given, (seed, start, jnp.where(is_idle, start, stop))), run)

    @property
    def state_bytes(self) -> int:
        return trees.nbytes(self._state_shapes.rule_state)

    @functools.cached_property
    def fingerprint(self) -> str:
        def one_update(theta: Tree, tuned: Tree, weights: Tree, horizon: Any, key: Any) -> Any:
            optimizer = self._candidate.build(theta, tuned, horizon)
            state = optimizer.init(weights[0], weights[1], horizon)
            state = optimizer.update(
                state, weights[0], jnp.float32(horizon), key=key, grad_fn=lambda p: p
            )
            return state, optimizer.get_eval_params(state)

        theta, arena = self._candidate.theta, self._arena
        program = hash_program(
            one_update, theta, self._example, arena.shapes, self._budget, arena.key_shape
        )
        return program + trees.digest(theta) + arena.fingerprint

    @functools.cached_property
    def _batch_size(self) -> int:
        """Runs in one call. On a CPU, one for each device: its cache holds no more."""
        mesh, limit = self._arena.mesh, self._arena.settings.memory_gib
        if route.on_cpu():
            return mesh.size
        report = self._unbatched[0].memory_analysis()
        # A state, the weights that it gives out, and the next batch's state.
        each = 3 * trees.nbytes(self._state_shapes) + getattr(report, "temp_size_in_bytes", 0)
        budget = limit * 2**30 if limit else mesh.bytes_per_device() / 2
        return mesh.size * int(np.clip(budget // each, 1, _ACCELERATOR_RUNS_PER_DEVICE))

    def _begin(self, runs: Sequence[Run], horizon: int) -> Any:
        arena = self._arena
        tuned = {
            name: np.array([run.tuned[name] for run in runs], np.float32) for name in self._example
        }
        tuned, seeds = arena.mesh.shard((tuned, np.array([run.seed for run in runs], np.int32)))
        weights = arena.init(np.int32(arena.settings.seed), seeds)
        common = self._theta, np.int32(horizon)
        return tuned, seeds, self._start_all(common, (tuned, weights))

    def _common(self, start: int, stop: int) -> Any:
        numbers = self._arena.on_devices(self._arena.settings.seed, start, stop)
        return self._theta, self._arena.data_at(start), numbers

    def train(self, runs: Sequence[Run], horizon: int, curves: bool = False) -> list[Scores]:
        """Each run's last score on the split that counts; with `curves`, all splits throughout."""
        results: list[Scores] = []
        finish: Callable[[], list[Scores]] = list
        for first in range(0, len(runs), self._batch_size):
            batch = list(runs[first : first + self._batch_size])
            padding = [batch[0]] * (self._batch_size - len(batch))
            # A batch behind, so that no device waits for the host.
            finish_previous, finish = finish, self._launch(batch + padding, horizon, curves)
            results += finish_previous()
        return [*results, *finish()][: len(runs)]

    def _launch(self, runs: list[Run], horizon: int, curves: bool) -> Callable[[], list[Scores]]:
        """Starts a batch, and returns the function that waits for its scores."""
        arena, settings = self._arena, self._arena.settings
        points = curve_steps(horizon) if curves else [horizon]
        chunk = arena.family.steps_per_chunk or horizon
        carry, start = self._begin(runs, horizon), 0
        splits = arena.family.splits
        wanted = range(len(splits)) if curves else [splits.index(settings.split)]
        evaluations = []
        for stop in sorted({*points, *range(chunk, horizon, chunk)}):
            common = self._common(start, stop), arena.on_devices(False)
            carry, weights = self._advance_all(common, carry)
            start = stop
            if stop in points:
                count = settings.eval_batches if stop == horizon else -(-settings.eval_batches // 4)
                extent = arena.on_devices(wanted[0], wanted[-1], count)
                evaluations.append(arena.evaluate((arena.batches, extent), weights))

        def finish() -> list[Scores]:
            table = jax.tree.map(lambda *x: np.stack(x, -1), *arena.mesh.gather(evaluations))
            return [
                {f"{splits[s]}/{key}": table[key][run, s].tolist() for s in wanted for key in table}
                for run in range(len(runs))
            ]

        return finish

    @functools.cached_property
    def _unbatched(self) -> tuple[Any, Any]:
        common = jax.device_get(self._common(0, 0))
        run = self._example, np.int32(0), self._state_shapes
        return jax.jit(self._advance, donate_argnums=1).lower(common, run).compile(), common

    def single_run(self, tuned: dict[str, float]) -> RunSteps:
        """One run on one device, to be timed."""
        arena = self._arena
        carry = self._begin([Run(tuned, 0)] * self._batch_size, arena.settings.steps)
        theta, data, _ = self._common(0, 0)
        if not route.on_cpu():  # where each device has a single run already
            theta, data, _ = jax.device_put(self._unbatched[1])
            carry = jax.tree.map(lambda leaf: leaf[0], arena.mesh.gather(carry))

        def run_steps(start: int, stop: int) -> None:
            nonlocal carry
            numbers = arena.settings.seed, start, stop
            if route.on_cpu():
                common = theta, data, arena.on_devices(*numbers)
                carry, _ = self._advance_all((common, arena.on_devices(True)), carry)
            else:
                carry, _ = self._unbatched[0]((theta, data, np.array(numbers, np.int32)), carry)
            jax.block_until_ready(carry)

        return run_steps


def curve_steps(horizon: int) -> list[int]:
    return sorted({horizon * point // _CURVE_POINTS for point in range(_CURVE_POINTS + 1)})
