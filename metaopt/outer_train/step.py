"""One outer step, as pure functions: each family's particles advance, then theta moves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from metaopt._cpu import loops
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt._util.trees import Tree
from metaopt.base import OptState
from metaopt.estimators import Estimate, Unroll
from metaopt.learned.architecture import Architecture, own_state
from metaopt.outer_train import noise
from metaopt.outer_train.episodes import Episode, episodes
from metaopt.outer_train.imitation import Teacher
from metaopt.outer_train.problem import Problem, outer_schedule
from metaopt.outer_train.recipe import Horizons

_NORM_DECAY = 0.95
_CLIP = 3.0
_BLOCKS = 32


class Shared(NamedTuple):
    """The state that every device holds a copy of."""

    step: jax.Array
    """The number of outer steps so far."""
    seed: jax.Array
    """With the step, it decides every random key."""
    outer: OptState
    """The outer optimizer's state. Its `params` are theta's trainable leaves, by path."""
    frozen: dict[str, jax.Array]
    """Theta's other leaves."""
    running_norms: jax.Array
    """The running norm of each family's meta-gradient."""
    divergences_in_a_row: jax.Array
    """The number of episodes that have diverged since one last ended soundly."""


class State(NamedTuple):
    """All that meta-training carries from one outer step to the next."""

    shared: Shared
    """The part that every device holds a copy of."""
    particles: list[Tree]
    """Each family's particles. A particle is a row, and the rows are split over the devices."""


class Metrics(NamedTuple):
    """What an outer step reports."""

    family_losses: jax.Array
    """Each family's meta-loss per inner step."""
    gradient_norm: jax.Array
    """The norm of the mean meta-gradient, before balancing."""
    diverged: jax.Array
    """The number of particles that diverged in this step."""
    skipped: jax.Array
    """Whether theta stayed as it was, because its update was not finite."""
    inner_steps: jax.Array
    """The number of inner steps that were inside an episode, over all runs."""
    divergences_in_a_row: jax.Array
    """The number of episodes that have diverged since one last ended soundly."""
    gradient: jax.Array
    """A `noise.sketch` of the balanced meta-gradient."""
    noise: jax.Array
    """A `noise.sketch` of a vector that has as much noise as the meta-gradient, and no signal."""


class Sums(NamedTuple):
    """Sums over one family's particles, with a row for each device."""

    estimate: Estimate
    """The sum of their estimates."""
    noise: jax.Array
    """A `noise.sketch` of their gradients' sum, under weights that cancel the signal."""


def outer_step(
    problem: Problem, mesh: Mesh, state: State, data: list[Tree]
) -> tuple[State, Metrics]:
    """Advances every family's particles, and then moves theta."""
    advanced = [
        advance(problem, mesh, family, state.shared, data[family], particles)
        for family, particles in enumerate(state.particles)
    ]
    particles, sums = map(list, zip(*advanced, strict=True))
    shared, metrics = update(problem, mesh, state.shared, sums)
    return State(shared, particles), metrics


def advance(
    problem: Problem, mesh: Mesh, family: int, shared: Shared, data: Tree, particles: Tree
) -> tuple[Tree, Sums]:
    """Moves one family's particles on by a window."""
    pairs, part = problem.recipe.pairs, problem.parts[family]
    estimator = part.estimator
    at_once = int(np.clip(part.runs_at_once // estimator.runs_per_particle, 1, pairs))
    if estimator.whole_episodes and not problem.recipe.group_horizons:
        at_once = 1

    def on_device(common: tuple[Shared, Tree], particles: Tree) -> tuple[Tree, Sums]:
        shared, data = common
        unroll = _unroll(problem, family, shared, data)

        def one(particle: Tree, key: jax.Array, index: jax.Array) -> tuple[Tree, Estimate]:
            own = unroll
            if at_once > 1 and estimator.whole_episodes:
                start = _start_of_like_length(problem, family, shared, index, at_once)
                own = unroll._replace(init=lambda theta, _: unroll.init(theta, start))
            moved, estimate = estimator.step(own, shared.outer.params, particle, key)
            return trees.cast_like(moved, particle), _flat_and_finite(estimate)

        indices = mesh.global_indices(mesh.padded(pairs) // mesh.size)
        keys = _keys(shared, family, shared.step + 1, indices)
        particles, estimates = loops.map_instances(one, particles, keys, indices, at_once=at_once)

        def sum_of_real(rows: jax.Array) -> jax.Array:
            """The other rows only fill the last devices."""
            return rows.T.sum(-1, where=jnp.broadcast_to(indices < pairs, rows.T.shape))

        total = jax.tree.map(lambda x: sum_of_real(x)[None], estimates)
        weighted = estimates.gradient * noise.cancelling_weights(indices, pairs)[:, None]
        return particles, Sums(total, noise.sketch(sum_of_real(weighted))[None])

    return mesh.per_device(on_device)((shared, data), particles)


def _start_of_like_length(
    problem: Problem, family: int, shared: Shared, index: jax.Array, group_size: int
) -> jax.Array:
    """Returns a key for `Episode.start`, which gives the particles of a group like horizons.

    Runs under one `vmap` all wait for the longest. So a group draws many starts, sorts them by
    horizon, and takes a random block of neighbours. No start is more likely than another.
    """
    group, place = jnp.divmod(index, group_size)
    (key,) = _keys(shared, len(problem.parts) + family, shared.step + 1, group[None])
    keys = jax.random.split(key, _BLOCKS * group_size + 1)
    horizons = _horizons(problem, family, shared)
    lengths = jax.vmap(lambda key: Episode.draw(problem.families[family], horizons, key)[-1])
    block = jax.random.randint(keys[-1], (), 0, _BLOCKS)
    return keys[jnp.argsort(lengths(keys[:-1]))[block * group_size + place]]


def _flat_and_finite(estimate: Estimate) -> Estimate:
    """Makes the gradient one vector. A particle whose estimate is not finite has diverged."""
    flat = estimate._replace(gradient=ravel_pytree(estimate.gradient)[0])
    flat = jax.tree.map(jnp.float32, flat)
    diverged = trees.zeros(flat)._replace(episodes=1.0, diverged=1.0)
    return trees.select(_is_finite(flat), flat, diverged)


def update(
    problem: Problem, mesh: Mesh, shared: Shared, sums: list[Sums]
) -> tuple[Shared, Metrics]:
    """Sums the devices' estimates, in the step's one all-reduce, and moves theta."""
    total, noises = mesh.sum(jax.tree.map(lambda *families: jnp.stack(families, 1), *sums))
    steps = problem.recipe.pairs * np.array(
        [[p.estimator.window] for p in problem.parts], np.float32
    )
    gradients, noises = total.gradient / steps, noises / steps
    losses = total.loss / jnp.maximum(total.steps, 1)
    gradient_norm = jnp.linalg.norm(gradients.mean(0))

    norms = jnp.linalg.norm(gradients, axis=1)
    running = _NORM_DECAY * shared.running_norms + (1 - _NORM_DECAY) * norms
    if problem.recipe.balance:
        typical = running / (1 - _NORM_DECAY ** jnp.float32(shared.step + 1))
        divisors = jnp.maximum(typical, norms / _CLIP)[:, None] + 1e-30
        gradients, noises = gradients / divisors, noises / divisors

    _, unflatten = ravel_pytree(shared.outer.params)
    gradient = unflatten(gradients.mean(0))
    outer = problem.outer_optimizer.update(shared.outer, gradient, loss=losses.mean())
    if problem.recipe.sparsity:
        outer = outer._replace(params=_towards_the_start(problem, shared, outer.params))
    is_finite = _is_finite((norms, outer.params))
    outer, running = trees.select(is_finite, (outer, running), (shared.outer, shared.running_norms))

    diverged = total.diverged.sum()
    in_a_row = shared.divergences_in_a_row + jnp.int32(diverged)
    in_a_row = jnp.where(total.episodes.sum() > diverged, 0, in_a_row)
    moved = shared._replace(
        step=shared.step + 1, outer=outer, running_norms=running, divergences_in_a_row=in_a_row
    )
    return trees.cast_like(moved, shared), Metrics(
        family_losses=losses,
        gradient_norm=gradient_norm,
        diverged=diverged,
        skipped=~is_finite,
        inner_steps=total.steps.sum() * problem.parts[0].estimator.runs_per_particle,
        divergences_in_a_row=in_a_row,
        gradient=noise.sketch(gradients.mean(0)),
        noise=noises.mean(0),
    )


def _towards_the_start(problem: Problem, shared: Shared, trainable: Tree) -> Tree:
    """Takes the proximal step of an L1 penalty on theta's distance from its start."""
    start, _ = problem.split(_first_theta(problem, problem.first_theta, shared.seed))
    most = problem.recipe.sparsity * outer_schedule(problem.recipe)(shared.step, None)
    return jax.tree.map(lambda x, first: jnp.clip(first, x - most, x + most), trainable, start)


def _first_theta(problem: Problem, theta: Tree, seed: jax.Array) -> Tree:
    """Without a `theta`, the seed draws one."""
    if theta is None:
        theta = problem.architecture.init(jax.random.key(seed))
    return trees.cast_like(theta, theta)


def first_state(problem: Problem, mesh: Mesh, theta: Tree, seed: jax.Array) -> State:
    """Makes the state before the first outer step."""
    trainable, frozen = problem.split(_first_theta(problem, theta, seed))
    zero, norms = jnp.zeros((), jnp.int32), jnp.zeros(len(problem.families), jnp.float32)
    shared = Shared(zero, seed, problem.outer_optimizer.init(trainable), frozen, norms, zero)

    def first_particles(family: int) -> Tree:
        unroll = _unroll(problem, family, shared, None)
        keys = _keys(shared, family, 0, jnp.arange(mesh.padded(problem.recipe.pairs)))
        estimator = problem.parts[family].estimator
        return jax.vmap(lambda key: estimator.init(unroll, trainable, key))(keys)

    return State(shared, [first_particles(family) for family in range(len(problem.families))])


def _horizons(problem: Problem, family: int, shared: Shared) -> Horizons:
    horizons = Horizons.of(problem.recipe, problem.families[family])
    if steps := problem.recipe.horizon_growth_steps:
        return horizons._replace(grown=jnp.minimum(shared.step / steps, 1.0))
    return horizons


def _unroll(problem: Problem, family: int, shared: Shared, data: Tree) -> Unroll:
    recipe, teacher = problem.recipe, None
    if problem.teacher:
        faded = shared.step / recipe.teacher_steps if recipe.teacher_steps else 0.0
        teacher = Teacher(problem.teacher, jnp.maximum(jnp.float32(1 - faded), 0))
    unroll = episodes(
        problem.families[family],
        data,
        lambda trainable: problem.architecture.opt_fn(problem.join(trainable, shared.frozen)),
        problem.parts[family].objective,
        _horizons(problem, family, shared),
        teacher,
    )._replace(runs_at_once=problem.parts[family].runs_at_once)
    # Beside a teacher, the state may be that of two learned optimizers.
    if teacher or not isinstance(problem.architecture, Architecture):
        return unroll
    if not (mask := problem.architecture.theta_mask):
        return unroll

    def trainable_mask(trainable: Tree, episode: Episode) -> Tree:
        theta = problem.join(trainable, shared.frozen)
        return problem.split(mask(theta, own_state(episode.opt_state)))[0]

    return unroll._replace(theta_mask=trainable_mask)


def _keys(shared: Shared, family: int, step: int | jax.Array, indices: jax.Array) -> jax.Array:
    """Keys follow a particle's global index, so the device count does not change the samples."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(shared.seed), family + 1), step)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def _is_finite(tree: Tree) -> jax.Array:
    return jnp.isfinite(ravel_pytree(tree)[0]).all()
