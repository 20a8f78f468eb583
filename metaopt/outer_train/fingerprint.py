"""Notices that the user's task or architecture was edited, by what it computes on fixed inputs.

A hash of the program would change with every release of JAX. A hash of the source would refuse a
new comment, and miss an edit to an imported file or to a value that a function closes over.
"""

import functools
import importlib.metadata
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu import route
from metaopt._run import inner
from metaopt._run.mesh import hardware
from metaopt._util import trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import OptState
from metaopt.outer_train.problem import Part, Problem

_TOLERANCE = 1e-4
_NUDGE = 0.05  # weights that start at zero would hide whatever they multiply
_STEPS = 4


class Record(NamedTuple):
    """What the user's code computed, and where."""

    environment: str
    """The versions and the kind of device."""
    numbers: dict[str, list[list[float]]]
    """Each task, and the architecture, has a `_summary` of each thing that it computed."""


def measure(problem: Problem) -> Record:
    numbers = {}
    for part in problem.parts:
        if part.is_users_code:
            numbers[part.family.name] = _run(functools.partial(_task, part), part.family.data)
    if not type(problem.architecture).__module__.startswith("metaopt."):
        steps = functools.partial(_architecture, problem)
        numbers["the optimizer"] = _run(steps, problem.families[0].data)
    version = importlib.metadata.version("metaopt-jax")
    return Record(f"metaopt {version} and JAX {jax.__version__} on {hardware()['kind']}", numbers)


def check_unchanged(stored: Record, today: Record, folder: Path) -> None:
    for name, numbers in today.numbers.items():
        if name not in stored.numbers or _agree(stored.numbers[name], numbers):
            continue
        if stored.environment == today.environment:
            raise MetaoptError(
                f"The code of {name} has changed since {folder} began: it computes other numbers. "
                f"Undo the edit, or pass --init-from {folder} and another --out."
            )
        warnings.warn(
            f"The code of {name} computes other numbers than it did with {stored.environment}. "
            f"That may be due to {today.environment}, so the run goes on. If you edited the code, "
            "stop and choose another --out.",
            stacklevel=1,
        )


def _agree(stored: list[list[float]], today: list[list[float]]) -> bool:
    if len(stored) != len(today):
        return False
    allowed = _TOLERANCE * np.nan_to_num(stored)[:, :1]
    return bool(np.isclose(today, stored, rtol=0, atol=allowed, equal_nan=True).all())


def _run(function: Callable[[Tree], list[Tree]], data: Tree) -> list[list[float]]:
    """Runs it on the plain route, whatever the run's own, and at full precision."""
    summarised = route.compiled_for("accelerator", lambda data: list(map(_summary, function(data))))
    with jax.default_matmul_precision("highest"):
        return np.array(jax.jit(summarised)(data), float).tolist()


def _task(part: Part, data: Tree) -> list[Tree]:
    values_key, init_key, batch_key, loss_key = jax.random.split(jax.random.key(0), 4)
    task = part.family.task(part.family.sample(values_key))
    params, model_state = task.init(init_key)
    batch = task.batch(data, batch_key, "train")
    loss, gradient, new_model_state = task.gradient(_nudged(params), model_state, batch, loss_key)
    batch = task.batch(data, batch_key, part.objective.split)
    scores = inner.evaluate(task, _nudged(params), model_state, batch, loss_key)
    score = scores[part.objective.metric.name]
    # It stands beside a 1, since a normalised loss near zero is no more exact than any other.
    return [params, loss, gradient, new_model_state, score, (1.0, task.normalize(loss))]


def _architecture(problem: Problem, data: Tree) -> list[Tree]:
    task, key = problem.families[0].representative(), jax.random.key(0)
    optimizer = problem.architecture.opt_fn(_nudged(problem.architecture.init(key)))
    start = inner.start(task, optimizer, task.init(key), _STEPS)

    def step(state: OptState, key: jax.Array) -> tuple[OptState, jax.Array]:
        return inner.train_step(task, optimizer, state, data, inner.step_keys(key))

    end, _ = jax.lax.scan(step, start, jax.random.split(key, _STEPS))
    return [jax.tree.map(jnp.subtract, optimizer.get_eval_params(end), start.params)]


def _wave(size: int) -> jax.Array:
    """Makes numbers in [-1, 1] that depend on no model, and on no random generator's version."""
    return jnp.cos(jnp.arange(size) % 1009)


def _nudged(tree: Tree) -> Tree:
    def nudge(leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        return leaf + (_NUDGE * _wave(leaf.size)).reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(nudge, tree)


def _summary(tree: Tree) -> jax.Array:
    """Returns the norm of a tree's numbers, and their component along a fixed direction."""
    parts = [jnp.float32(x.real) + jnp.float32(x.imag) for x in trees.pack(tree).values()]
    vector = jnp.concatenate([jnp.zeros(0), *parts])
    return jnp.stack([jnp.linalg.norm(vector), vector @ _wave(vector.size)])
