"""Trains many runs of one optimizer on one task, with a single compile for all of them."""

import functools
import hashlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt import devices, inner, trees
from metaopt.base import OptState
from metaopt.benchmark.contestants import Contestant
from metaopt.benchmark.settings import Settings
from metaopt.tasks import TaskFamily
from metaopt.trees import Tree

_CURVE_POINTS = 10
_ACCELERATOR_RUNS_PER_DEVICE = 16
_TIMING_SECONDS = 0.3
_TIMINGS = 5
_EVALUATION_SEED = 2**31 - 1

Scores = dict[str, list[float]]
"""From `split/metric` to its value at each point of a run."""


class Run(NamedTuple):
    tuned: dict[str, float]
    seed: int


def _key(base_seed: Any, seed: Any, purpose: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(base_seed), seed), purpose)


def _fingerprint(function: Any, *arguments: Any) -> str:
    """A hash of the program itself, so it notices an edit to any code or constant behind it."""
    with jax.default_matmul_precision("highest"):
        text = jax.jit(function).lower(*arguments).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


class Arena:
    """What all optimizers share on a task: its data, its first weights and its evaluation."""

    def __init__(self, family: TaskFamily, settings: Settings, mesh: devices.Mesh) -> None:
        self.family, self.task = family, family.representative()
        self.settings, self.mesh = settings, mesh
        self.key_shape = jax.eval_shape(jax.random.key, 0)
        self.shapes = jax.eval_shape(self.task.init, self.key_shape)
        self.init = self.over_runs(lambda seed_base, seed: self.task.init(_key(seed_base, seed, 0)))
        self.evaluate = self.over_runs(self._mean_scores)
        self._chunk: tuple[int, Tree] = -1, None

    def over_runs(self, function: Any, donate: bool = False) -> Any:
        """`function(common, run)`, mapped over runs and split over devices."""

        def on_device(common: Tree, runs: Tree) -> Tree:
            return devices.map_instances(functools.partial(function, common), runs)

        return jax.jit(self.mesh.per_device(on_device), donate_argnums=(1,) if donate else ())

    def data_at(self, step: int) -> Tree:
        chunk = step // self.family.steps_per_chunk if self.family.steps_per_chunk else 0
        if chunk != self._chunk[0]:
            self._chunk = chunk, self.mesh.replicate(self.family.data_at(step))
        return self._chunk[1]

    @functools.cached_property
    def batches(self) -> Tree:
        """Fixed batches, indexed by split and then by number."""
        return self.mesh.replicate(jax.jit(self._draw_batches)(self.family.data))

    def _draw_batches(self, data: Tree) -> Tree:
        shape = len(self.family.splits), self.settings.eval_batches
        keys = jax.random.split(jax.random.key(_EVALUATION_SEED), shape)
        drawn = [
            jax.vmap(functools.partial(self.task.batch, data, split=split))(split_keys)
            for split, split_keys in zip(self.family.splits, keys, strict=True)
        ]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *drawn)

    def _mean_scores(self, common: Any, weights: tuple[Tree, Tree]) -> dict[str, jax.Array]:
        """Each metric by split, over `count` batches. Only splits `first` to `last` are run."""
        batches, (first, last, count) = common

        @jax.jit
        def scores(split: jax.Array, index: jax.Array) -> dict[str, jax.Array]:
            batch = jax.tree.map(lambda leaf: leaf[split, index], batches)
            return inner.evaluate(self.task, *weights, batch, _key(_EVALUATION_SEED, index, 0))

        def add(place: jax.Array, totals: Tree) -> Tree:
            split, index = jnp.divmod(place, count)
            return jax.tree.map(lambda t, x: t.at[split].add(x), totals, scores(split, index))

        names = scores.eval_shape(first, count)
        totals = {name: jnp.zeros(len(self.family.splits), jnp.float32) for name in names}
        totals = jax.lax.fori_loop(first * count, (last + 1) * count, add, totals)
        return {name: total / count for name, total in totals.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        def everything(data: Tree, key: jax.Array) -> Any:
            weights, batch = self.task.init(key), self.task.batch(data, key, "train")
            return self.task.gradient(*weights, batch, key), inner.evaluate(
                self.task, *weights, batch, key
            )

        return _fingerprint(everything, self.family.data, self.key_shape) + self.data_digest

    @functools.cached_property
    def data_digest(self) -> str:
        return self.family.data_digest()


class Runner:
    def __init__(self, arena: Arena, contestant: Contestant, tuned_names: Sequence[str]) -> None:
        self._arena, self._contestant = arena, contestant
        self._example = {name: np.float32(contestant.middle()[name]) for name in tuned_names}
        self._one = np.int32(arena.settings.steps)
        self._state_shapes = jax.eval_shape(
            self._start, (contestant.theta, self._one), (self._example, arena.shapes)
        )
        self._start_all = arena.over_runs(self._start)
        self._advance_all = arena.over_runs(self._advance_on_mesh, donate=True)

    def _start(self, common: Any, run: Any) -> OptState:
        (theta, horizon), (tuned, weights) = common, run
        return self._contestant.build(theta, tuned, horizon).init(weights[0], weights[1], horizon)

    def _advance(self, common: Any, run: Any) -> tuple[Any, tuple[Tree, Tree]]:
        (theta, data, base_seed, start, stop), (tuned, seed, state) = common, run
        optimizer = self._contestant.build(theta, tuned, state.num_steps)
        key = _key(base_seed, seed, 1)

        def step(index: jax.Array, state: OptState) -> OptState:
            step_key = jax.random.fold_in(key, index)
            return inner.train_step(self._arena.task, optimizer, state, data, step_key)[0]

        state = jax.lax.fori_loop(start, stop, step, state)
        return (tuned, seed, state), (optimizer.get_eval_params(state), optimizer.get_state(state))

    def _advance_on_mesh(self, common: Any, run: Any) -> tuple[Any, tuple[Tree, Tree]]:
        """When `alone`, all devices but the first stay idle, so that one run can be timed."""
        (*given, start, stop), alone = common
        is_idle = alone & (self._arena.mesh.global_indices(1)[0] > 0)
        return self._advance((*given, start, jnp.where(is_idle, start, stop)), run)

    @property
    def state_bytes(self) -> int:
        return trees.nbytes(self._state_shapes.rule_state)

    @functools.cached_property
    def fingerprint(self) -> str:
        def one_update(theta: Tree, tuned: Tree, weights: Tree, horizon: Any, key: Any) -> Any:
            optimizer = self._contestant.build(theta, tuned, horizon)
            state = optimizer.init(weights[0], weights[1], horizon)
            state = optimizer.update(
                state, weights[0], jnp.float32(horizon), key=key, grad_fn=lambda p: p
            )
            return state, optimizer.get_eval_params(state)

        theta, arena = self._contestant.theta, self._arena
        program = _fingerprint(
            one_update, theta, self._example, arena.shapes, self._one, arena.key_shape
        )
        return program + trees.digest(theta) + arena.fingerprint

    @functools.cached_property
    def _batch_size(self) -> int:
        """Runs in one call. On a CPU, one for each device: its cache holds no more."""
        mesh, limit = self._arena.mesh, self._arena.settings.memory_gib
        if devices.on_cpu():
            return mesh.size
        report = self._single_run[0].memory_analysis()
        each = 2 * trees.nbytes(self._state_shapes) + getattr(report, "temp_size_in_bytes", 0)
        budget = limit * 2**30 if limit else mesh.bytes_per_device() / 2
        return mesh.size * int(np.clip(budget // each, 1, _ACCELERATOR_RUNS_PER_DEVICE))

    def _begin(self, runs: Sequence[Run], horizon: int) -> Any:
        arena = self._arena
        tuned = {
            name: np.array([run.tuned[name] for run in runs], np.float32) for name in self._example
        }
        tuned, seeds = arena.mesh.shard((tuned, np.array([run.seed for run in runs], np.int32)))
        weights = arena.init(np.int32(arena.settings.seed), seeds)
        common = self._contestant.theta, np.int32(horizon)
        return tuned, seeds, self._start_all(common, (tuned, weights))

    def _common(self, start: int, stop: int) -> Any:
        numbers = np.array([self._arena.settings.seed, start, stop], np.int32)
        return self._contestant.theta, self._arena.data_at(start), *numbers

    def train(self, runs: Sequence[Run], horizon: int, curves: bool = False) -> list[Scores]:
        """Each run's last score on the split that counts; with `curves`, all splits throughout."""
        results: list[Scores] = []
        for first in range(0, len(runs), self._batch_size):
            batch = list(runs[first : first + self._batch_size])
            padding = [batch[0]] * (self._batch_size - len(batch))
            results += self._train_batch(batch + padding, horizon, curves)[: len(batch)]
        return results

    def _train_batch(self, runs: list[Run], horizon: int, curves: bool) -> list[Scores]:
        arena, settings = self._arena, self._arena.settings
        points = curve_steps(horizon) if curves else [horizon]
        chunk = arena.family.steps_per_chunk or horizon
        carry, start = self._begin(runs, horizon), 0
        splits = arena.family.splits
        wanted = range(len(splits)) if curves else [splits.index(settings.split)]
        evaluations = []
        for stop in sorted({*points, *range(chunk, horizon, chunk)}):
            carry, weights = self._advance_all((self._common(start, stop), False), carry)
            start = stop
            if stop in points:
                count = settings.eval_batches if stop == horizon else -(-settings.eval_batches // 4)
                extent = np.array([wanted[0], wanted[-1], count], np.int32)
                evaluations.append(arena.evaluate((arena.batches, extent), weights))
        table = jax.tree.map(lambda *x: np.stack(x, -1), *arena.mesh.gather(evaluations))
        return [
            {f"{splits[s]}/{name}": table[name][run, s].tolist() for s in wanted for name in table}
            for run in range(len(runs))
        ]

    @functools.cached_property
    def _single_run(self) -> tuple[Any, Any]:
        common = jax.device_get(self._common(0, 0))
        run = self._example, np.int32(0), self._state_shapes
        return jax.jit(self._advance, donate_argnums=1).lower(common, run).compile(), common

    def step_seconds(self, tuned: dict[str, float]) -> float:
        """The time of a training step of one run on one device, compiling apart."""
        horizon = self._arena.settings.steps
        runs = [Run(tuned, 0)] * self._batch_size
        carry = self._begin(runs, horizon)
        if devices.on_cpu():  # each device has a single run already
            data = self._common(0, 0)

            def advance(common: Any, carry: Any) -> Any:
                return self._advance_all((common, True), carry)

        else:
            advance, data = self._single_run[0], jax.device_put(self._single_run[1])
            carry = jax.tree.map(lambda leaf: leaf[0], self._arena.mesh.gather(carry))
        # Whole tens of steps, since some rules do extra work at every tenth; the first ten warm up.
        done, length = 0, 10
        timings: list[float] = []
        while len(timings) < _TIMINGS:
            began = time.perf_counter()
            carry, _ = jax.block_until_ready(
                advance((*data[:3], *np.array([done, done + length], np.int32)), carry)
            )
            seconds = time.perf_counter() - began
            is_short = seconds < _TIMING_SECONDS / _TIMINGS and length < horizon
            if done == 0 or devices.on_any_process(is_short):
                done, length = done + length, length * (2 if done else 1)
            else:
                timings.append(seconds / length)
                done += length
        return min(timings)


def curve_steps(horizon: int) -> list[int]:
    return sorted({horizon * point // _CURVE_POINTS for point in range(_CURVE_POINTS + 1)})
