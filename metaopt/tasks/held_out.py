"""Finds out which held-out rows a task really has, and sets rows aside where it has none."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.facts import Facts
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.tasks.arrays import ArrayTask
from metaopt.tasks.base import SPLITS, LossOutput, Task, TaskFamily, is_by_split

_SHARE_SET_ASIDE = {"valid": 0.5, "train": 0.1}
"""The share of a split's rows that goes to each split that is missing."""
_FEWEST_ROWS = 2
_BATCHES_TO_REPEAT = 256
_MOSTLY = 0.998  # generated float32 numbers also collide, now and then


def distinct_splits(family: TaskFamily) -> tuple[str, ...]:
    """Lists the splits that do not repeat an earlier one, as when `batch` ignores its `split`."""
    splits = [split for split in SPLITS if split in family.splits]
    digests = list(map(trees.digest, _batches(family, splits, count=4)))
    return tuple(s for i, s in enumerate(splits) if digests[i] not in digests[:i])


def share_in_a_batch(family: TaskFamily, split: str) -> float:
    """Measures one batch as a share of a split's rows. It is 0 if batches read no stored array."""
    task, data = family.representative(), jax.tree.map(jnp.asarray, family.data)
    traced = jax.make_jaxpr(lambda key: task.batch(data, key, split))(_key_shape())
    if rows := task.num_rows(split):
        return traced.out_avals[0].shape[0] / rows
    stored = max(map(np.size, traced.consts), default=0)
    if isinstance(family, WithRowsSetAside) and split in family.rows:  # its arrays repeat the rows
        stored = stored * len(family.rows[split]) // sum(map(len, family.rows.values()))
    return stored and max((drawn.size for drawn in traced.out_avals), default=0) / stored


def has_finite_rows(family: TaskFamily, split: str) -> bool:
    """Whether batches are drawn from stored rows, which shows when some rows come up twice."""
    if not share_in_a_batch(family, split):
        return False
    if family.representative().num_rows(split) or is_by_split(family.data, family.splits):
        return True
    drawn = _batches(family, [split], _BATCHES_TO_REPEAT)
    drawn = np.asarray(max(jax.tree.leaves(drawn), key=np.size))
    rows = drawn.reshape(math.prod(drawn.shape[:2]), -1)
    return len(set(map(bytes, rows))) < _MOSTLY * len(rows)


def set_aside(family: TaskFamily, splits: tuple[str, ...]) -> TaskFamily:
    """Gives a family the validation and test rows that are not among its distinct `splits`.

    They come from its validation rows, or else from its training rows. The family is returned as it
    is if that split is streamed, has too few rows, or is not a set of equally long arrays.
    """
    missing, data = [split for split in SPLITS if split not in splits], family.data
    source = "valid" if "valid" in splits else "train"
    is_streamed = source == "train" and family.steps_per_chunk is not None
    if not missing or is_streamed or not is_by_split(data, family.splits):
        return family
    rows, *other_lengths = {len(array) for array in jax.tree.leaves(data[source])} or {0}
    count = int(_SHARE_SET_ASIDE[source] * rows)
    if other_lengths or count < _FEWEST_ROWS:
        return family
    order = np.arange(rows)
    if not _is_a_sequence(family, source):
        order = np.random.RandomState(0).permutation(rows)
    parts = np.split(order, rows - count * np.arange(len(missing), 0, -1))
    return WithRowsSetAside(family, source, dict(zip([source, *missing], parts, strict=True)))


def _batches(family: TaskFamily, splits: list[str], count: int) -> Tree:
    """Draws `count` batches of each split, with the same keys for all splits."""
    task = family.representative()

    def draw(data: Tree) -> list[Tree]:
        keys = jax.random.split(jax.random.key(0), count)
        drawn = [jax.lax.map(lambda key, s=s: task.batch(data, key, s), keys) for s in splits]
        return trees.unwrap_keys(drawn)

    return jax.jit(draw)(family.data)


def _is_a_sequence(family: TaskFamily, split: str) -> bool:
    """Whether a batch holds windows of several rows, so that their order must stay."""
    task, data = family.representative(), family.data
    batch = jax.eval_shape(lambda data, key: task.batch(data, key, split), data, _key_shape())
    drawn, stored = (max(map(np.ndim, jax.tree.leaves(x)), default=0) for x in (batch, data[split]))
    return task.num_rows(split) is None and drawn > stored


def _key_shape() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jax.random.key, 0)


class WithRowsSetAside(TaskFamily):
    """A family in which the rows of one split are shared out between several."""

    def __init__(self, inner: TaskFamily, source: str, rows: dict[str, np.ndarray]) -> None:
        self.inner, self.source, self.rows = inner, source, rows
        self.name, self.layout, self.num_steps = inner.name, inner.layout, inner.num_steps
        self.steps_per_chunk, self.metric = inner.steps_per_chunk, inner.metric
        if not isinstance(inner, ArrayTask):  # its `batch` may rely on the arrays' length
            total = sum(map(len, rows.values()))
            rows = {split: np.resize(numbers, total) for split, numbers in rows.items()}
        self._parts = {
            split: jax.tree.map(lambda x, n=numbers: np.asarray(x)[n], inner.data[source])
            for split, numbers in rows.items()
        }

    @property
    def data(self) -> Tree:
        return self.inner.data | self._parts

    def data_at(self, step: int) -> Tree:
        return self.inner.data_at(step) | self._parts

    def data_digest(self) -> str:
        return self.inner.data_digest()

    def chunk_digest(self, index: int) -> str:
        return self.inner.chunk_digest(index)

    def summary(self) -> str:
        moved = [f"{len(n):,} as {split}" for split, n in self.rows.items() if split != self.source]
        return f"{self.inner.summary()}; {self.source} rows set aside: {', '.join(moved)}"

    def sample(self, key: jax.Array) -> Tree:
        return self.inner.sample(key)

    def task(self, values: Tree) -> Task:
        return _Member(self.inner.task(values), self)

    def representative(self) -> Task:
        return _Member(self.inner.representative(), self)


class _Member(Task):
    """It shows the task each part of the rows under the name of the split that they came from."""

    def __init__(self, inner: Task, family: WithRowsSetAside) -> None:
        self._inner, self._family = inner, family
        self.name, self.layout, self.num_steps = inner.name, inner.layout, inner.num_steps
        self.higher_is_better = inner.higher_is_better

    @property
    def data(self) -> Tree:
        return self._family.data

    def _as_source(self, data: Tree, split: str) -> tuple[Tree, str]:
        source = self._family.source
        return (
            (data | {source: data[split]}, source) if split in self._family.rows else (data, split)
        )

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        return self._inner.init(key)

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        data, split = self._as_source(data, split)
        return self._inner.batch(data, key, split)

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        data, split = self._as_source(data, split)
        return self._inner.batch_of(data, rows, split)

    def num_rows(self, split: str) -> int | None:
        if split not in self._family.rows:
            return self._inner.num_rows(split)
        return self._inner.num_rows(self._family.source) and len(self._family.rows[split])

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        return self._inner.loss(params, model_state, batch, key, training)

    def gradient(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array
    ) -> tuple[jax.Array, Tree, Tree]:
        return self._inner.gradient(params, model_state, batch, key)

    def facts(self, num_steps: Any) -> Facts:
        facts, rows = self._inner.facts(num_steps), self._family.rows
        if "train" not in rows:
            return facts
        return facts._replace(
            epochs=facts.epochs * sum(map(len, rows.values())) / len(rows["train"])
        )

    def normalize(self, loss: jax.Array) -> jax.Array:
        return self._inner.normalize(loss)
