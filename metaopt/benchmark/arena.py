"""What all optimizers share on a task: its data, its first weights and its evaluation."""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import compiler, loops
from metaopt._run import inner
from metaopt._run.mesh import Mesh
from metaopt._util.trees import Tree
from metaopt.benchmark.settings import Settings
from metaopt.tasks import TaskFamily

_EVALUATION_SEED = 2**31 - 1
_CACHED_NUMBERS = 256


def seed_key(base_seed: Any, seed: Any, purpose: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(base_seed), seed), purpose)


def hash_program(function: Any, *arguments: Any) -> str:
    """A hash of the program itself, so it notices an edit to any code or constant behind it."""
    with jax.default_matmul_precision("highest"):
        text = jax.jit(function).lower(*arguments).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


class Arena:
    def __init__(self, family: TaskFamily, settings: Settings, mesh: Mesh) -> None:
        self.family, self.task = family, family.representative()
        self.settings, self.mesh = settings, mesh
        self.key_shape = jax.eval_shape(jax.random.key, 0)
        self.shapes = jax.eval_shape(self.task.init, self.key_shape)
        self.init = self.over_runs(
            lambda seed_base, seed: self.task.init(seed_key(seed_base, seed, 0))
        )
        self.evaluate = self.over_runs(self._mean_scores)
        self._chunk: tuple[int, Tree] = -1, None
        # A copy for each call would take as long as a few steps of a small model.
        self.on_devices = functools.lru_cache(_CACHED_NUMBERS)(
            lambda *numbers: mesh.replicate(np.array(numbers, np.int32))
        )

    def over_runs(self, function: Any, donate: bool = False) -> Any:
        """`function(common, run)`, mapped over runs and split over devices."""

        def on_device(common: Tree, runs: Tree) -> Tree:
            return loops.map_instances(functools.partial(function, common), runs)

        return jax.jit(
            self.mesh.per_device(on_device),
            donate_argnums=(1,) if donate else (),
            compiler_options=compiler.compiler_options(),
        )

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
            return inner.evaluate(self.task, *weights, batch, seed_key(_EVALUATION_SEED, index, 0))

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

        return hash_program(everything, self.family.data, self.key_shape) + self.data_digest

    @functools.cached_property
    def data_digest(self) -> str:
        return self.family.data_digest()
