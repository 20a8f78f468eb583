"""Finds what is wrong with a task before anything slow is compiled."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util import trees
from metaopt._util.errors import MetaoptError, check_number
from metaopt._util.trees import Tree
from metaopt.tasks.base import Metrics, Task, TaskFamily

_MOST_PARAMETERS = 2**31 - 1


def count_rows(arrays: Tree) -> int:
    leaves = trees.by_path(arrays)
    if not leaves:
        raise MetaoptError("The data holds no arrays.")
    if scalars := [name for name, leaf in leaves.items() if np.ndim(leaf) == 0]:
        raise MetaoptError(f"The data's {scalars[0]!r} is not an array with a row per example.")
    lengths = {name: len(leaf) for name, leaf in leaves.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length:,} rows" for name, length in lengths.items())
        raise MetaoptError(f"The data's arrays differ in length: {listed}.")
    return next(iter(lengths.values()))


def check_arrays(arrays: Tree, where: str) -> None:
    count_rows(arrays)
    for name, leaf in trees.by_path(arrays).items():
        if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
            raise MetaoptError(f"In {where}, {name!r} has dtype {leaf.dtype}; it must be numbers.")
        if not (finite := np.isfinite(leaf)).all():
            row = np.argwhere(~finite)[0][0]
            raise MetaoptError(f"In {where}, {name!r} holds NaN or infinity, first in row {row}.")


def check_labels(labels: np.ndarray, classes: int, name: str) -> None:
    if labels.size and not 0 <= labels.min() <= labels.max() < classes:
        raise MetaoptError(
            f"The labels in {name} are out of range: they run from {labels.min()} to "
            f"{labels.max()}, but must be from 0 to {classes - 1}."
        )


def check_width(width: float) -> None:
    check_number("width", width, "above 0 and at most 100,000", lambda x: 0 < x <= 1e5)


def count_parameters(family: TaskFamily) -> int:
    key = jax.eval_shape(jax.random.key, 0)
    return trees.size(jax.eval_shape(family.representative().init, key)[0])


def check_size(family: TaskFamily) -> None:
    with naming_failures(family.name, "cannot be built"):
        count = count_parameters(family)
    if count > _MOST_PARAMETERS:
        raise MetaoptError(
            f"{family.name} has {count:,} parameters; a built-in model has at most "
            f"{_MOST_PARAMETERS:,}. Lower its width."
        )


@contextlib.contextmanager
def naming_failures(task: str, what: str) -> Iterator[None]:
    """Turns whatever the task's own code raises into one line."""
    try:
        yield
    except MetaoptError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise MetaoptError(f"The task {task} {what}. {cause}") from error


def check_shapes(family: TaskFamily) -> list[str]:
    """Traces the task without compiling it, and returns the names of its metrics."""
    task = family.representative()

    def trace(data: Tree, key: jax.Array) -> None:
        params, model_state = task.init(key)
        batch = task.batch(data, key, "train")
        for training in (True, False):
            loss, (_, metrics) = task.loss(params, model_state, batch, key, training)
            _check_scalars(family.name, loss, metrics)
        names.extend(name.lower() for name in metrics)
        for path, leaf in trees.by_path(params).items():
            if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
                raise MetaoptError(f"The parameter {path!r} of {family.name} is not a float.")

    names: list[str] = []
    data, key = family.data, jax.eval_shape(jax.random.key, 0)
    with naming_failures(family.name, "fails on its first batch"):
        jax.eval_shape(trace, data, key)
    return names


def _check_scalars(task: str, loss: Any, metrics: Metrics) -> None:
    for name, value in {"loss": loss, **metrics}.items():
        if getattr(value, "shape", None) != ():
            found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise MetaoptError(
                f"The {name} of {task} must be a scalar; got {found}. Take its mean."
            )
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise MetaoptError(f"The loss of {task} must be a real float; got {loss.dtype}.")


def check_start(task: Task) -> None:
    """Runs one loss and gradient."""

    def start(data: Tree, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, grad, _ = task.gradient(*task.init(key), task.batch(data, key, "train"), key)
        return loss, jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grad)]).all()

    loss, is_gradient_finite = jax.jit(start)(task.data, jax.random.key(0))
    if not (np.isfinite(loss) and is_gradient_finite):
        part = "gradient" if np.isfinite(loss) else f"loss ({loss})"
        raise MetaoptError(
            f"The {part} of {task.name} is not finite at the start. Look for labels out of range, "
            "a log or square root of zero, or a division by zero."
        )
