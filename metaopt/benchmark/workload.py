"""What all optimizers share on a task: its data, its first weights and its evaluation."""

import copy
import functools
import hashlib
import json
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import loops
from metaopt._cpu.repeat import Static
from metaopt._run import inner, memory
from metaopt._run.feed import Feeder
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.benchmark.records import TaskRecord
from metaopt.benchmark.settings import Settings, metric_for, split_for, steps_for
from metaopt.layout import Layout
from metaopt.tasks import TaskFamily, describe
from metaopt.tasks.base import SPLITS, Metrics
from metaopt.tasks.evaluation import mean_over_rows, row_batches
from metaopt.tasks.streams import StreamDigest

CURVE_POINTS = 10
_EVALUATION_SEED = 2**31 - 1
_CACHED_COUNTS = 256
_CURVE_THINNING = 4
_REFRESHES_A_CALL, _MOST_REFRESHES = 10, 200
_OPERATIONS_A_PARAMETER, _OPERATIONS_A_CALL = 100, 10**6

Weights = tuple[Tree, Tree]
"""Weights are the parameters and the model state."""
Counts = Static | jax.Array
Scores = dict[str, list[float]]
"""Each `split/metric` has a value at each point of a run."""


class Evaluation(NamedTuple):
    """The scores of a batch of runs at one point, still on the devices."""

    sampled: Metrics
    """The means over fixed batches, by run and split."""
    exact: dict[str, Metrics]
    """The means by run, for each split in which every row counted once."""


def seed_key(base_seed: int | jax.Array, seed: jax.Array, purpose: int) -> jax.Array:
    """Returns a run's key for one purpose, such as its first weights."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(base_seed), seed), purpose)


def hash_program(function: Callable[..., Tree], *arguments: Tree) -> str:
    """Hashes the program itself, and so notices an edit to any code or constant behind it."""
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(function).lower(*arguments)
    text = lowered.as_text()
    # JAX 0.12 keeps large arrays that the code closes over out of the text; 0.10 may be told to.
    if constants := getattr(lowered._lowering, "const_args", None):
        text += trees.digest(list(map(np.asarray, trees.unwrap_keys(constants))))
    return hashlib.sha256(text.encode()).hexdigest()


class Workload:
    """A task on a mesh. Building one only traces."""

    def __init__(self, family: TaskFamily, settings: Settings, mesh: Mesh) -> None:
        self.family, self.task = family, family.representative()
        self.steps = steps_for(family, settings)
        self.split, self.metric = split_for(family, settings), metric_for(family, settings)
        if self.task.layout is None:
            self.task = copy.copy(self.task)
            object.__setattr__(self.task, "layout", family.layout or Layout())  # it may be frozen
        self.settings, self.mesh, self.feeder = settings, mesh, Feeder(family, mesh)
        self._quick_options = mesh.compiler_options(compile_quickly=True, few_loops=True)
        self.key_shape = jax.eval_shape(jax.random.key, 0)
        self.shapes: Weights = jax.eval_shape(self.task.init, self.key_shape)
        self.parameters = trees.size(self.shapes[0])
        self.description, self.stream_digest = describe(family), StreamDigest(family)
        self._init_all = self.over_runs(lambda base, seed: self.task.init(seed_key(base, seed, 0)))
        self._refresh_all = self.over_runs(self._refreshed_state)
        self.evaluate_all = self.over_runs(self._mean_scores)
        self.exact_programs = {
            split: self.over_runs(functools.partial(self._exact_scores, split, groups))
            for split in family.splits
            if split != "train" and (groups := row_batches(self.task, self.feeder.shapes, split))
        }
        # A copy for each call would take as long as a few steps of a small model.
        self._on_devices = functools.lru_cache(_CACHED_COUNTS)(
            lambda numbers: mesh.replicate(np.array(numbers, np.int32))
        )

    def record(self, name: str, variant: str) -> TaskRecord:
        """Describes the task for the results."""
        given = {key: x for key, x in vars(self.task.layout).items() if x not in (None, ())}
        stated = self.task.facts(self.steps)._asdict()
        return TaskRecord(
            name=name,
            steps=self.steps,
            split=self.split,
            metric=str(self.metric),
            parameters=self.parameters,
            data_digest=self.data_digest,
            fingerprint=self.fingerprint[:16],
            variant=variant,
            description=self.description,
            stream_digest=self.stream_digest.up_to(self.steps),
            layout=json.loads(json.dumps(given)),  # as it will be read back
            facts={name: float(x) for name, x in stated.items() if np.isfinite(x)},
            scale_axes=dict(self.family.scale_axes),
        )

    def operations_a_step(self) -> float:
        """Adds the compiler's count for a gradient, where it has one, to a guess at the rest."""

        def gradient(data: Tree, weights: Weights, key: jax.Array) -> Tree:
            return self.task.gradient(*weights, self.task.batch(data, key, "train"), key)

        lowered = jax.jit(gradient).lower(self.family.data, self.shapes, self.key_shape)
        counted = (lowered.cost_analysis() or {}).get("flops", 0)
        return counted + _OPERATIONS_A_PARAMETER * self.parameters + _OPERATIONS_A_CALL

    def over_runs(
        self, function: Callable[[Tree, Tree], Tree], trains: bool = False
    ) -> jax.stages.Wrapped:
        """Maps `function(common, run)` over runs, and splits the runs over the devices.

        A program that `trains` overwrites its runs. The others are compiled for seldom use.
        """

        def on_device(common: Tree, runs: Tree) -> Tree:
            if self.mesh.on_cpu or len(jax.tree.leaves(runs)[0]) > 1:
                return loops.map_instances(functools.partial(function, common), runs)
            # A run that is timed must not be vmapped, which takes both branches of a `cond`.
            result = function(common, jax.tree.map(lambda leaf: leaf[0], runs))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), result)

        return jax.jit(
            self.mesh.per_device(on_device),
            donate_argnums=(1,) if trains else (),
            out_shardings=self.mesh.sharded,
            compiler_options=self.mesh.compiler_options() if trains else self._quick_options,
        )

    def counts(self, *numbers: int) -> Counts:
        """Packs the arguments that decide how long a loop is. Only a CPU's programs trace them."""
        return self._on_devices(numbers) if self.mesh.on_cpu else Static(numbers)

    def check_memory(self, run_bytes: int, who: str = "") -> None:
        """Checks that a device holds the data, the evaluation batches and one run."""
        batch = jax.eval_shape(self.task.batch, self.feeder.shapes, self.key_shape)
        batches = len(self.family.splits) * self.settings.eval_batches * trees.nbytes(batch)
        needed = trees.nbytes((self.feeder.shapes, self.shapes)) + batches + run_bytes
        remedy = f"Use a smaller task, or lower --eval-batches (now {self.settings.eval_batches})."
        memory.check(self.mesh, needed, f"{who}{self.family.name}", remedy)

    def first_weights(self, seeds: jax.Array) -> Weights:
        """Returns the weights at which every optimizer starts, for each seed."""
        return self._init_all(np.int32(self.settings.seed), seeds)

    @functools.cached_property
    def updates_its_state(self) -> bool:
        """Whether training changes the model's state, which it does not for frozen weights."""
        changes: list[bool] = []

        def forward(data: Tree, weights: Weights, key: jax.Array) -> None:
            _, (state, _) = self.task.loss(*weights, self.task.batch(data, key, "train"), key)
            changes.extend(map(operator.is_not, *map(jax.tree.leaves, (state, weights[1]))))

        if jax.tree.leaves(self.shapes[1]):
            jax.eval_shape(forward, self.family.data, self.shapes, self.key_shape)
        return any(changes)

    def refresh(self, weights: Weights, step: int, horizon: int) -> Weights:
        """Runs averaged weights forward on training batches, so that batch norm's statistics fit.

        The passes never outnumber the steps so far. An early point of a curve takes a tenth.
        """
        passes = min(step, _MOST_REFRESHES) // (1 if step == horizon else CURVE_POINTS)
        data = self.feeder.data_at(max(step - 1, 0))
        for call in range(-(-passes // _REFRESHES_A_CALL)):
            weights = weights[0], self._refresh_all((data, np.int32(call)), weights)
        return weights

    def _refreshed_state(self, common: tuple[Tree, jax.Array], weights: Weights) -> Tree:
        (data, call), (params, first_state) = common, weights

        def forward(state: Tree, key: jax.Array) -> tuple[Tree, None]:
            batch_key, loss_key = jax.random.split(key)
            batch = self.task.batch(data, batch_key, "train")
            _, (new_state, _) = self.task.loss(params, state, batch, loss_key)
            return trees.cast_like(new_state, state), None

        keys = jax.random.split(seed_key(_EVALUATION_SEED, call, 1), _REFRESHES_A_CALL)
        return jax.lax.scan(forward, first_state, keys)[0]

    def evaluate(
        self, weights: Weights, splits: tuple[str, ...], step: int, horizon: int
    ) -> Evaluation:
        """Dispatches the scoring. Final scores count each held-out row once, if rows have numbers.

        So do the first scores of a further split, such as the old domain of a fine-tuned model.
        """
        is_final = step == horizon
        exact = {
            split: program(self.feeder.data_at(0), weights)
            for split, program in self.exact_programs.items()
            if split in splits and (is_final or (step == 0 and split not in SPLITS))
        }
        places = [self.family.splits.index(split) for split in splits if split not in exact]
        if not places:
            return Evaluation({}, exact)
        batches = self.settings.eval_batches if is_final else self._curve_batches
        counts = self.counts(places[0], places[-1] + 1 - places[0], batches)
        return Evaluation(self.evaluate_all((self.batches, counts), weights), exact)

    @property
    def _curve_batches(self) -> int:
        """The batches behind a point of a curve. All points together read no more than training."""
        thinned = -(-self.settings.eval_batches // _CURVE_THINNING)
        affordable = max(self.steps // (CURVE_POINTS * len(self.family.splits)), 1)
        return min(thinned, affordable)

    def read_scores(self, evaluations: list[Evaluation], splits: tuple[str, ...]) -> list[Scores]:
        """Waits for the results of `evaluate` at each point, and sorts them by run."""

        def named(point: Evaluation) -> Metrics:
            scores: Metrics = {}
            for split in splits:
                place = self.family.splits.index(split)
                means = point.exact.get(split) or {k: x[:, place] for k, x in point.sampled.items()}
                scores |= {f"{split}/{metric}": by_run for metric, by_run in means.items()}
            return scores

        points = list(map(named, self.mesh.gather(evaluations)))
        columns = {name: np.stack([p[name] for p in points], -1).tolist() for name in points[0]}
        return [dict(zip(columns, run, strict=True)) for run in zip(*columns.values(), strict=True)]

    @functools.cached_property
    def batches(self) -> Tree:
        """The fixed batches, indexed by split and then by number."""
        draw = jax.jit(self._draw_batches, compiler_options=self._quick_options)
        return self.mesh.replicate(draw(self.family.data))

    def _draw_batches(self, data: Tree) -> Tree:
        shape = len(self.family.splits), self.settings.eval_batches
        keys = jax.random.split(jax.random.key(_EVALUATION_SEED), shape)
        drawn = [
            jax.vmap(functools.partial(self.task.batch, data, split=split))(split_keys)
            for split, split_keys in zip(self.family.splits, keys, strict=True)
        ]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *drawn)

    def _mean_scores(self, common: tuple[Tree, Counts], weights: Weights) -> Metrics:
        """Averages each metric over `count` batches, for `splits` splits from the `first` on."""
        batches, (first, splits, count) = common

        @jax.jit
        def scores(split: jax.Array, index: jax.Array) -> Metrics:
            batch = jax.tree.map(lambda leaf: leaf[split, index], batches)
            return inner.evaluate(self.task, *weights, batch, seed_key(_EVALUATION_SEED, index, 0))

        def add(place: jax.Array, totals: Tree) -> Tree:
            split, index = jnp.divmod(place, count)
            return jax.tree.map(lambda t, x: t.at[split].add(x), totals, scores(split, index))

        names = scores.eval_shape(first, count)
        totals = {name: jnp.zeros(len(self.family.splits), jnp.float32) for name in names}
        totals = jax.lax.fori_loop(first * count, (first + splits) * count, add, totals)
        return {name: total / count for name, total in totals.items()}

    def _exact_scores(
        self, split: str, groups: list[np.ndarray], data: Tree, weights: Weights
    ) -> Metrics:
        def score(rows: jax.Array, key: jax.Array) -> Metrics:
            return inner.evaluate(self.task, *weights, self.task.batch_of(data, rows, split), key)

        return mean_over_rows(score, groups, jax.random.key(_EVALUATION_SEED))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the task, which merged results share. The name `everything` is part of it."""

        def everything(data: Tree, key: jax.Array) -> Tree:
            weights, batch = self.task.init(key), self.task.batch(data, key, "train")
            return self.task.gradient(*weights, batch, key), inner.evaluate(
                self.task, *weights, batch, key
            )

        return hash_program(everything, self.family.data, self.key_shape) + self.data_digest

    @functools.cached_property
    def evaluation_fingerprint(self) -> str:
        """A hash of the code that picks held-out batches, which `fingerprint` leaves out."""

        def held_out_batches(data: Tree, key: jax.Array, rows: jax.Array) -> Tree:
            sampled = [self.task.batch(data, key, split) for split in self.family.splits]
            return sampled, {s: self.task.batch_of(data, rows, s) for s in self.exact_programs}

        rows = [self.task.num_rows(split) for split in self.exact_programs]
        arguments = self.family.data, self.key_shape, np.zeros(1, np.int32)
        return f"{hash_program(held_out_batches, *arguments)} {rows}"

    @functools.cached_property
    def data_digest(self) -> str:
        """A hash of the data."""
        return self.family.data_digest()
