"""A CPU takes several runs of a tiny model under one `vmap`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

from metaopt import tasks
from metaopt._cpu import loops
from metaopt._run.mesh import Mesh
from metaopt.outer_train import problem, step
from metaopt.outer_train.episodes import Episode
from metaopt.outer_train.recipe import Horizons


def test_the_count_falls_as_a_model_grows_and_is_one_for_a_native_convolution():
    names = "long_table", "scarce_images", "plentiful_characters"
    assert [problem._runs_at_once(tasks.get(name)) for name in names] == [16, 4, 1]

    class Smoothing(tasks.Task):
        def init(self, key):
            return jnp.ones(3), None

        def batch(self, data, key, split="train"):
            return jax.random.normal(key, (8,))

        def loss(self, params, model_state, batch, key, training=True):
            return jnp.sum(jnp.convolve(batch, params) ** 2), (None, {})

    assert problem._runs_at_once(Smoothing()) == 1


@pytest.mark.parametrize("at_once", [1, 2, 4, 16])
def test_any_count_maps_every_instance(at_once):
    squares = loops.map_instances(jnp.square, jnp.arange(6), at_once=at_once)
    assert squares.tolist() == [0, 1, 4, 9, 16, 25]


def test_a_group_has_like_horizons_and_all_groups_together_have_the_familys():
    built = problem.build(None, {"optimizer": "whitened", "tasks": "long_table"})
    family, shared = built.families[0], step.Shared(0, 0, *[None] * 4)

    def horizon(index):
        key = step._start_of_like_length(built, 0, shared, index, 8)
        return Episode.draw(family, Horizons.of(built.recipe, family), key)[-1]

    logs = np.log(jax.jit(jax.vmap(horizon))(jnp.arange(8 * 400))).reshape(400, 8)
    assert np.mean(logs.max(1) - logs.mean(1)) < 0.06  # it is 1.1 for independent draws
    places = (logs - np.log(600)) / np.log(10_000 / 600)
    assert_close(np.quantile(places, [0.1, 0.5, 0.9]), np.array([0.1, 0.5, 0.9]), atol=0.06)


@pytest.mark.slow
def test_runs_under_one_vmap_give_the_meta_gradient_of_runs_in_turn():
    keys = {"optimizer": "whitened", "tasks": "quadratic", "estimator": "pes", "pairs": 4}
    built, mesh = problem.build(None, keys | {"objective": "mean", "window": 5}), Mesh(1)
    shared, (particles,) = jax.jit(lambda: step.first_state(built, mesh, None, jnp.int32(0)))()

    def gradient(at_once):
        own = dataclasses.replace(built, parts=[built.parts[0]._replace(runs_at_once=at_once)])
        advance = mesh.jit(functools.partial(step.advance, own, mesh, 0))
        return advance(shared, built.families[0].data, particles)[1].estimate.gradient

    in_turn = gradient(1)
    assert_close(gradient(4), in_turn, atol=1e-2 * abs(in_turn).max())
