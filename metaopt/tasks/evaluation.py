"""Scores that count each validation or test row exactly once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.trees import Tree
from metaopt.tasks.base import Metrics, Task


def row_batches(task: Task, data: Tree, split: str) -> list[np.ndarray]:
    """Lists every row number of a split, once, in arrays of shape (batches, rows in each).

    Batches are as even as can be, and no larger than the task's own: a last batch of one row would
    upset a loss that compares rows. The list is empty where only sampling works: the task does not
    number its rows, or its loss takes just one batch size.
    """
    if not (rows := task.num_rows(split)):
        return []
    key = jax.eval_shape(jax.random.key, 0)
    usual = jax.tree.leaves(jax.eval_shape(lambda d, k: task.batch(d, k, split), data, key))[0]
    count = -(-rows // usual.shape[0])
    size, larger = divmod(rows, count)
    first, second = np.split(np.arange(rows, dtype=np.int32), [larger * (size + 1)])
    groups = [g for g in (first.reshape(-1, size + 1), second.reshape(-1, size)) if g.size]

    def loss(data: Tree, key: jax.Array, numbers: jax.Array) -> jax.Array:
        return task.loss(*task.init(key), task.batch_of(data, numbers, split), key, False)[0]

    try:
        for group in groups:
            jax.eval_shape(loss, data, key, group[0])
    except (TypeError, ValueError, AssertionError):
        return []
    return groups


def mean_over_rows(
    score: Callable[[jax.Array, jax.Array], Metrics], groups: list[np.ndarray], key: jax.Array
) -> Metrics:
    """Averages `score(row numbers, key)` over `row_batches`, and weights each by its rows."""
    rows, sums = sum(group.size for group in groups), []
    for group, group_key in zip(groups, jax.random.split(key, len(groups)), strict=True):
        count, size = group.shape
        starts, keys = group[0, 0] + size * jnp.arange(count), jax.random.split(group_key, count)
        scores = jax.lax.map(lambda x, n=size: score(x[0] + jnp.arange(n), x[1]), (starts, keys))
        sums.append({name: values.sum() * (size / rows) for name, values in scores.items()})
    return jax.tree.map(lambda *parts: sum(parts), *sums)
