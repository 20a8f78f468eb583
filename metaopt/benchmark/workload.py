"""What all optimizers share on a task: its data, its first weights and its evaluation."""

import functools
import hashlib
from collections.abc import Callable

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
from metaopt.benchmark.settings import Settings
from metaopt.tasks import TaskFamily

_EVALUATION_SEED = 2**31 - 1
_CACHED_COUNTS = 256
_CURVE_THINNING = 4

Weights = tuple[Tree, Tree]
"""Parameters and model state."""
Counts = Static | jax.Array
Scores = dict[str, list[float]]
"""From `split/metric` to its value at each point of a run."""


def seed_key(base_seed: int | jax.Array, seed: jax.Array, purpose: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(base_seed), seed), purpose)


def hash_program(function: Callable[..., Tree], *arguments: Tree) -> str:
    """A hash of the program itself, so it notices an edit to any code or constant behind it."""
    with jax.default_matmul_precision("highest"):
        text = jax.jit(function).lower(*arguments).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


class Workload:
    """A task on a mesh. Building one only traces."""

    def __init__(self, family: TaskFamily, settings: Settings, mesh: Mesh) -> None:
        self.family, self.task = family, family.representative()
        self.settings, self.mesh, self.feeder = settings, mesh, Feeder(family, mesh)
        self.key_shape = jax.eval_shape(jax.random.key, 0)
        self.shapes: Weights = jax.eval_shape(self.task.init, self.key_shape)
        self.parameters = trees.size(self.shapes[0])
        self._init_all = self.over_runs(lambda base, seed: self.task.init(seed_key(base, seed, 0)))
        self.evaluate_all = self.over_runs(self._mean_scores)
        # A copy for each call would take as long as a few steps of a small model.
        self._on_devices = functools.lru_cache(_CACHED_COUNTS)(
            lambda numbers: mesh.replicate(np.array(numbers, np.int32))
        )

    def over_runs(
        self, function: Callable[[Tree, Tree], Tree], donate: bool = False
    ) -> jax.stages.Wrapped:
        """`function(common, run)`, mapped over runs and split over devices."""

        def on_device(common: Tree, runs: Tree) -> Tree:
            if self.mesh.on_cpu or len(jax.tree.leaves(runs)[0]) > 1:
                return loops.map_instances(functools.partial(function, common), runs)
            # A run that is timed must not be vmapped, which takes both branches of a `cond`.
            result = function(common, jax.tree.map(lambda leaf: leaf[0], runs))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), result)

        return jax.jit(
            self.mesh.per_device(on_device),
            donate_argnums=(1,) if donate else (),
            out_shardings=self.mesh.sharded,
            compiler_options=self.mesh.compiler_options(),
        )

    def counts(self, *numbers: int) -> Counts:
        """Arguments that decide how long a loop is. Only a CPU's programs trace them."""
        return self._on_devices(numbers) if self.mesh.on_cpu else Static(numbers)

    def check_memory(self, run_bytes: int, who: str = "") -> None:
        """That a device holds the data, the evaluation batches and one run, with its weights."""
        batch = jax.eval_shape(self.task.batch, self.feeder.shapes, self.key_shape)
        batches = len(self.family.splits) * self.settings.eval_batches * trees.nbytes(batch)
        needed = trees.nbytes((self.feeder.shapes, self.shapes)) + batches + run_bytes
        remedy = f"Use a smaller task, or lower --eval-batches (now {self.settings.eval_batches})."
        memory.check(self.mesh, needed, f"{who}{self.family.name}", remedy)

    def first_weights(self, seeds: jax.Array) -> Weights:
        return self._init_all(np.int32(self.settings.seed), seeds)

    def evaluate(
        self, weights: Weights, splits: tuple[str, ...], is_final: bool
    ) -> dict[str, jax.Array]:
        """Each metric by run and split, without waiting. `splits` is one of them, or all."""
        batches = self.settings.eval_batches
        batches = batches if is_final else -(-batches // _CURVE_THINNING)
        counts = self.counts(self.family.splits.index(splits[0]), len(splits), batches)
        return self.evaluate_all((self.batches, counts), weights)

    def read_scores(
        self, evaluations: list[dict[str, jax.Array]], splits: tuple[str, ...]
    ) -> list[Scores]:
        """Waits for the results of `evaluate` at each point, and sorts them by run."""
        table = jax.tree.map(lambda *x: np.stack(x, -1), *self.mesh.gather(evaluations))
        columns = {
            f"{split}/{metric}": table[metric][:, self.family.splits.index(split)].tolist()
            for split in splits
            for metric in table
        }
        return [dict(zip(columns, run, strict=True)) for run in zip(*columns.values(), strict=True)]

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

    def _mean_scores(self, common: tuple[Tree, Counts], weights: Weights) -> dict[str, jax.Array]:
        """Each metric by split, over `count` batches. Only `splits` splits from `first` are run."""
        batches, (first, splits, count) = common

        @jax.jit
        def scores(split: jax.Array, index: jax.Array) -> dict[str, jax.Array]:
            batch = jax.tree.map(lambda leaf: leaf[split, index], batches)
            return inner.evaluate(self.task, *weights, batch, seed_key(_EVALUATION_SEED, index, 0))

        def add(place: jax.Array, totals: Tree) -> Tree:
            split, index = jnp.divmod(place, count)
            return jax.tree.map(lambda t, x: t.at[split].add(x), totals, scores(split, index))

        names = scores.eval_shape(first, count)
        totals = {name: jnp.zeros(len(self.family.splits), jnp.float32) for name in names}
        totals = jax.lax.fori_loop(first * count, (first + splits) * count, add, totals)
        return {name: total / count for name, total in totals.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Results merge only if this agrees. Even the name `everything` is part of it."""

        def everything(data: Tree, key: jax.Array) -> Tree:
            weights, batch = self.task.init(key), self.task.batch(data, key, "train")
            return self.task.gradient(*weights, batch, key), inner.evaluate(
                self.task, *weights, batch, key
            )

        return hash_program(everything, self.family.data, self.key_shape) + self.data_digest

    @functools.cached_property
    def data_digest(self) -> str:
        return self.family.data_digest()
