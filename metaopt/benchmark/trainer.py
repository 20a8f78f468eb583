"""Trains many runs of one optimizer on one task. Rates, seeds and budgets are traced values."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import repeat
from metaopt._run import inner, memory
from metaopt._run.pipeline import Pipeline
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.records import Point
from metaopt.benchmark.timing import RunSteps
from metaopt.benchmark.workload import (
    CURVE_POINTS,
    Counts,
    Evaluation,
    Scores,
    Weights,
    Workload,
    hash_program,
    seed_key,
)

_ACCELERATOR_RUNS_PER_DEVICE = 16
_ACCELERATOR_STEPS_PER_CALL = 10
# Progress is reported after about this many parameter updates, within these numbers of steps.
_UPDATES_PER_REPORT, _STEPS_PER_REPORT = 10**8, (10, 10_000)


Run = tuple[Point, int]
"""A run is a value for each tuned option, and a seed."""


class RunState(NamedTuple):
    """The state of one run, between two calls to the devices."""

    tuned: dict[str, jax.Array]
    """The run's hyperparameters."""
    key: jax.Array
    """This key and the step pick the batch and the dropout."""
    step: jax.Array
    """The number of steps so far."""
    opt_state: OptState
    """The weights, and the optimizer's state."""


class Trainer:
    """One optimizer's compiled programs for one task.

    Nothing is compiled or put on a device before `train`, so the mesh may hold devices that only
    a compiler knows:

        workload = Workload(metaopt.tasks.get("quadratic"), Settings(), Mesh(devices=gpus))
        trainer = Trainer(workload, candidates.from_source("adamw"), ["learning_rate"])
        trainer.trace(runs=14).lower().compile()
    """

    def __init__(
        self, workload: Workload, candidate: Candidate, tuned_names: Sequence[str]
    ) -> None:
        self._workload, self._mesh, self._candidate = workload, workload.mesh, candidate
        self._example = {name: np.float32(candidate.middle()[name]) for name in tuned_names}
        self._start_all = workload.over_runs(self._start)
        self._advance_all = workload.over_runs(self._advance, trains=True)
        self._programs: dict[tuple[int, int], jax.stages.Compiled] = {}
        common = candidate.theta, np.zeros(2, np.int32)
        run = self._example, np.int32(0), workload.shapes
        self._shapes: RunState = self._mesh.jit(self._start).trace(common, run).out_info[0]
        example = candidate.build(candidate.theta, candidate.middle(), workload.steps)
        self._has_stale_state = example.averages_params and workload.updates_its_state
        self.state_bytes = trees.nbytes(self._shapes.opt_state.rule_state)

    def train(
        self,
        runs: Sequence[Run],
        horizon: int,
        curves: bool = False,
        on_steps: Callable[[int], None] = lambda steps: None,
        declared: int | None = None,
    ) -> list[Scores]:
        """Returns each run's last score on the split that counts, or its curves on all splits.

        `on_steps` hears of the steps taken since it was last called, summed over runs. The
        optimizer is told that the run has `declared` steps, by default the true number.
        """
        workload, pipeline = self._workload, Pipeline(depth=1)
        points = curve_steps(horizon) if curves else [horizon]
        splits = workload.family.splits if curves else (workload.split,)
        period = int(np.clip(_UPDATES_PER_REPORT // (workload.parameters + 1), *_STEPS_PER_REPORT))
        period -= period % _ACCELERATOR_STEPS_PER_CALL
        results: list[Scores] = []

        def note_progress(marker: jax.Array, steps: int) -> None:
            jax.block_until_ready(marker)
            on_steps(steps)

        def collect(evaluations: list[Evaluation], count: int, steps: int) -> None:
            results.extend(workload.read_scores(evaluations, splits)[:count])
            on_steps(steps)

        for first in range(0, len(runs), self._batch_size):
            batch = runs[first : first + self._batch_size]
            states, weights = self._begin(batch, declared or horizon)
            step, reported, evaluations = 0, 0, []
            for point in points:
                while step < point:
                    pause = min(reported + period, workload.feeder.next_change(step))
                    stop = min(point, pause)
                    data = workload.feeder.data_at(step)
                    states, weights = self._take_steps(states, data, stop - step, len(batch))
                    step = stop
                    if step == pause < horizon:
                        marker = min(jax.tree.leaves(weights), key=jnp.size)
                        steps, reported = (step - reported) * len(batch), step
                        pipeline.add(functools.partial(note_progress, marker, steps))
                if self._has_stale_state:
                    weights = workload.refresh(weights, step, horizon)
                evaluations.append(workload.evaluate(weights, splits, step, horizon))
            steps = (horizon - reported) * len(batch)
            pipeline.add(functools.partial(collect, evaluations, len(batch), steps))
        pipeline.drain()
        return results

    def _begin(self, runs: Sequence[Run], horizon: int) -> tuple[RunState, Weights]:
        """Starts the runs. Copies of the first one fill the last devices."""
        runs = [*runs, *[runs[0]] * (self._mesh.padded(len(runs)) - len(runs))]
        tuned = {
            name: np.array([point[name] for point, _ in runs], np.float32) for name in self._example
        }
        tuned, seeds = self._mesh.shard((tuned, np.array([seed for _, seed in runs], np.int32)))
        common = self._theta, np.array([self._workload.settings.seed, horizon], np.int32)
        return self._start_all(common, (tuned, seeds, self._workload.first_weights(seeds)))

    def _start(
        self, common: tuple[Tree, jax.Array], run: tuple[dict[str, jax.Array], jax.Array, Weights]
    ) -> tuple[RunState, Weights]:
        (theta, (base_seed, horizon)), (tuned, seed, weights) = common, run
        optimizer = self._candidate.build(theta, tuned, horizon)
        opt_state = inner.start(self._workload.task, optimizer, weights, horizon)
        state = RunState(tuned, seed_key(base_seed, seed, 1), jnp.int32(0), opt_state)
        return state, _to_evaluate(optimizer, opt_state)

    def _take_steps(
        self, states: RunState, data: Tree, steps: int, runs: int
    ) -> tuple[RunState, Weights]:
        """Dispatches steps. An accelerator's programs have fixed lengths: ten steps, and one.

        On a CPU only the first `runs` move, since devices that repeat one would take its cores.
        """
        tens, ones = divmod(steps, _ACCELERATOR_STEPS_PER_CALL)
        fixed_lengths = [_ACCELERATOR_STEPS_PER_CALL] * tens + [1] * ones
        for length in [steps] if self._mesh.on_cpu else fixed_lengths:
            counts = self._workload.counts(length, runs if self._mesh.on_cpu else 0)
            program = self._program(len(states.step), length)
            states, weights = program((self._theta, data, counts), states)
        return states, weights

    def _advance(
        self, common: tuple[Tree, Tree, Counts], run: RunState
    ) -> tuple[RunState, Weights]:
        theta, data, (steps, runs) = common
        if self._mesh.on_cpu:
            steps = jnp.where(self._mesh.global_indices(1)[0] < runs, steps, 0)
        optimizer = self._candidate.build(theta, run.tuned, run.opt_state.num_steps)

        def keys_at(index: jax.Array) -> jax.Array:
            return inner.step_keys(jax.random.fold_in(run.key, run.step + index))

        def step(keys: jax.Array, state: OptState) -> OptState:
            return inner.train_step(self._workload.task, optimizer, state, data, keys)[0]

        state = repeat.with_inputs(steps, step, run.opt_state, keys_at)
        return run._replace(step=run.step + steps, opt_state=state), _to_evaluate(optimizer, state)

    def trace(self, runs: int, steps: int = _ACCELERATOR_STEPS_PER_CALL) -> jax.stages.Traced:
        """Traces the program that moves `runs` runs on by `steps` steps."""
        mesh, workload = self._mesh, self._workload
        states = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((mesh.padded(runs), *x.shape), x.dtype), self._shapes
        )
        common = self._candidate.theta, workload.feeder.shapes, workload.counts(steps, 0)
        return self._advance_all.trace(
            mesh.shapes(common, mesh.replicated), mesh.shapes(states, mesh.sharded)
        )

    def _program(self, runs: int, steps: int) -> jax.stages.Compiled:
        key = runs, 0 if self._mesh.on_cpu else steps
        if key not in self._programs:
            self._programs[key] = self.trace(runs, steps).lower().compile()
        return self._programs[key]

    @functools.cached_property
    def _theta(self) -> Tree:
        return self._mesh.replicate(self._candidate.theta)

    @functools.cached_property
    def _batch_size(self) -> int:
        """The most runs in one call. A CPU device takes one, since its cache holds no more."""
        mesh, workload = self._mesh, self._workload
        state = trees.nbytes(self._shapes)
        scratch = memory.scratch(self._program(mesh.size, _ACCELERATOR_STEPS_PER_CALL))
        workload.check_memory(state + scratch, f"{self._candidate.label} on ")
        if mesh.on_cpu:
            return mesh.size
        limit = workload.settings.memory_gib
        budget = limit * memory.GIB if limit else memory.per_device(mesh) / 2
        each = 3 * state + scratch  # with the weights that it gives out, and the next batch's state
        return mesh.size * int(np.clip(budget // each, 1, _ACCELERATOR_RUNS_PER_DEVICE))

    def single_run(self, tuned: Point) -> RunSteps:
        """Starts one run that has a device to itself, to be timed."""
        states, _ = self._begin([(tuned, 0)], self._workload.steps)
        data = self._workload.feeder.data_at(0)

        def run_steps(start: int, stop: int) -> None:
            nonlocal states
            states, _ = self._take_steps(states, data, stop - start, runs=1)
            jax.block_until_ready(states)

        return run_steps

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that changes with the optimizer's code, settings or weights, and with the task."""

        def one_update(
            theta: Tree, tuned: Tree, weights: Weights, horizon: jax.Array, key: jax.Array
        ) -> tuple[OptState, Tree]:
            optimizer = self._candidate.build(theta, tuned, horizon)
            state = inner.start(workload.task, optimizer, weights, horizon)
            state = optimizer.update(
                state, weights[0], jnp.float32(horizon), key=key, grad_fn=lambda p: p
            )
            return state, optimizer.get_eval_params(state)

        theta, workload = self._candidate.theta, self._workload
        program = hash_program(
            one_update, theta, self._example, workload.shapes, np.int32(1), workload.key_shape
        )
        return program + self._candidate.host_code + trees.digest(theta) + workload.fingerprint


def _to_evaluate(optimizer: Optimizer, state: OptState) -> Weights:
    return optimizer.get_eval_params(state), optimizer.get_state(state)


def curve_steps(horizon: int) -> list[int]:
    """Lists the steps at which a curve has points."""
    return sorted({horizon * point // CURVE_POINTS for point in range(CURVE_POINTS + 1)})
