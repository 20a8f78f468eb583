"""One outer step, as pure functions: each family's particles advance, then theta moves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from metaopt._cpu import loops
from metaopt._run import inner
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import OptState
from metaopt.estimators import Unroll
from metaopt.outer_train.problem import Problem

_NORM_DECAY = 0.95
_CLIP = 3.0
_COUNTS = ("loss", "steps", "episodes", "diverged")


class Shared(NamedTuple):
    """The state that every device holds a copy of."""

    step: jax.Array
    seed: jax.Array
    outer: OptState
    frozen: dict[str, jax.Array]
    running_norms: jax.Array
    divergences_in_a_row: jax.Array


def first_shared(problem: Problem, theta: Tree, seed: jax.Array) -> Shared:
    if theta is None:
        theta = problem.architecture.init(jax.random.key(seed))
    trainable, frozen = problem.split(trees.cast_like(theta, theta))
    zero, norms = jnp.zeros((), jnp.int32), jnp.zeros(len(problem.families), jnp.float32)
    return Shared(zero, seed, problem.outer_optimizer.init(trainable), frozen, norms, zero)


def _unroll(problem: Problem, family: int, shared: Shared, data: Tree) -> Unroll:
    recipe = problem.recipe
    longest: Any = recipe.max_horizon
    if recipe.horizon_growth_steps:
        grown = jnp.minimum(shared.step / recipe.horizon_growth_steps, 1.0)
        longest = recipe.min_horizon * (recipe.max_horizon / recipe.min_horizon) ** grown
    return inner.episodes(
        problem.families[family],
        data,
        lambda trainable: problem.architecture.opt_fn(problem.join(trainable, shared.frozen)),
        problem.objective,
        (recipe.min_horizon, longest),
    )


def _keys(shared: Shared, family: int, step: Any, indices: jax.Array) -> jax.Array:
    """Keys follow a particle's global index, so the device count does not change the samples."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(shared.seed), family + 1), step)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def first_particles(problem: Problem, family: int, count: int, shared: Shared) -> Tree:
    unroll = _unroll(problem, family, shared, None)
    keys = _keys(shared, family, 0, jnp.arange(count))
    return jax.vmap(lambda key: problem.estimator.init(unroll, shared.outer.params, key))(keys)


def advance(
    problem: Problem, family: int, mesh: Mesh, shared: Shared, data: Tree, particles: Tree
) -> tuple[Tree, jax.Array]:
    """Moves one family on by a window. Each device returns one row: its gradient, then counts."""
    pairs = problem.recipe.pairs

    def on_device(common: tuple[Shared, Tree], particles: Tree) -> tuple[Tree, jax.Array]:
        shared, data = common
        unroll = _unroll(problem, family, shared, data)

        def one(particle: Tree, key: jax.Array) -> tuple[Tree, jax.Array]:
            moved, estimate = problem.estimator.step(unroll, shared.outer.params, particle, key)
            gradient = ravel_pytree(estimate.gradient)[0]
            counts = jnp.stack([jnp.float32(getattr(estimate, name)) for name in _COUNTS])
            row = jnp.concatenate([jnp.float32(gradient), counts])
            # Whatever the estimator does, one particle must not poison the others.
            lost = jnp.zeros_like(row).at[-2:].set(1)
            return trees.cast_like(moved, particle), jnp.where(jnp.isfinite(row).all(), row, lost)

        indices = mesh.global_indices(mesh.padded(pairs) // mesh.size)
        keys = _keys(shared, family, shared.step + 1, indices)
        particles, rows = loops.map_instances(one, particles, keys)
        return particles, jnp.where(indices[:, None] < pairs, rows, 0).sum(0, keepdims=True)

    return mesh.per_device(on_device)((shared, data), particles)


def update(
    problem: Problem, shared: Shared, rows: list[jax.Array]
) -> tuple[Shared, dict[str, Any]]:
    """Sums the devices' rows, in the step's one reduction, and moves theta."""
    totals = jnp.stack(rows, 1).sum(0)
    loss, steps, episodes, diverged = totals[:, -len(_COUNTS) :].T
    gradients = totals[:, : -len(_COUNTS)] / (problem.recipe.pairs * problem.estimator.window)
    norms = jnp.linalg.norm(gradients, axis=1)
    gradient_norm = jnp.linalg.norm(gradients.mean(0))
    running = _NORM_DECAY * shared.running_norms + (1 - _NORM_DECAY) * norms
    if problem.recipe.balance:
        typical = running / (1 - _NORM_DECAY ** jnp.float32(shared.step + 1))
        gradients = gradients / (jnp.maximum(typical, norms / _CLIP)[:, None] + 1e-30)
    losses = loss / jnp.maximum(steps, 1)
    gradient = ravel_pytree(shared.outer.params)[1](gradients.mean(0))
    outer = problem.outer_optimizer.update(shared.outer, gradient, loss=losses.mean())
    is_finite = jnp.isfinite(norms).all() & jnp.isfinite(ravel_pytree(outer.params)[0]).all()
    outer, running = trees.select(is_finite, (outer, running), (shared.outer, shared.running_norms))
    in_a_row = shared.divergences_in_a_row + jnp.int32(diverged.sum())
    in_a_row = jnp.where(episodes.sum() > diverged.sum(), 0, in_a_row)
    metrics = {
        "family_losses": losses,
        "gradient_norm": gradient_norm,
        "diverged": diverged.sum(),
        "skipped": ~is_finite,
        "inner_steps": steps.sum() * problem.estimator.runs_per_particle,
        "divergences_in_a_row": in_a_row,
    }
    moved = shared._replace(
        step=shared.step + 1, outer=outer, running_norms=running, divergences_in_a_row=in_a_row
    )
    return trees.cast_like(moved, shared), metrics
