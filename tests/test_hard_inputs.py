"""Every hand-designed optimizer on zeros, huge and non-finite gradients, and extreme settings."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_tree, trajectory

from metaopt import MetaoptError, baselines, pretrained
from metaopt.baselines import registry

SHAPES = {"w": (5, 4), "b": (4,), "dead": (5, 4)}
PARAMS = random_tree(SHAPES)
LIVE = {name: np.full(shape, name != "dead", "float32") for name, shape in SHAPES.items()}
LIVE["w"][1] = LIVE["w"][:, 2] = LIVE["b"][0] = 0
GRADS = jax.tree.map(np.multiply, random_tree(SHAPES, 1, steps=(14,)), LIVE)
QUICK = ("adamw", "muon", "soap")
BUILT_IN = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in baselines.names()
]


def build(name, **options):
    rate = baselines.search_space(name)["learning_rate"].at(0.3)
    return registry.scheduled(name, 100, rate, **options)


def with_entry(value, step=3):
    grads = jax.tree.map(np.copy, GRADS)
    grads["w"][step, 0, 0] = grads["b"][step, 1] = value
    return grads


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", BUILT_IN)
def test_unused_rows_and_columns_rest_and_a_huge_gradient_is_survived(name):
    without_decay = {"weight_decay": 0.0} if hasattr(build(name), "weight_decay") else {}
    optimizer = build(name, **without_decay)
    path = trajectory(optimizer, PARAMS, GRADS)
    if name != "fromage":  # whose definition shrinks every weight
        for key, live in LIVE.items():
            assert_close(path[key][-1][live == 0], PARAMS[key][live == 0], 1e-6, 0)
    assert (path["w"][-1] != PARAMS["w"])[LIVE["w"] == 1].all()
    assert is_finite(trajectory(optimizer, PARAMS, with_entry(1e20)))


@pytest.mark.parametrize("options", [{"clip_norm": 1.0}, {"graft": "sgd"}])
def test_wrappers_take_the_norm_of_a_huge_gradient(options):
    optimizer = baselines.get("sgd", learning_rate=1.0, **options)
    step = trajectory(optimizer, np.zeros(2, "float32"), np.float32([[3e20, 4e20]]))[0]
    assert_close(step, np.array([-0.6, -0.8]) * (5e20 if "graft" in options else 1))


@pytest.mark.parametrize("name", [*BUILT_IN, pytest.param("pretrained", marks=pytest.mark.slow)])
def test_zero_nans_takes_an_infinite_entry_as_zero_and_recovers_from_an_overflow(name):
    optimizer = baselines.ZeroNans(pretrained() if name == "pretrained" else build(name))
    grads = jax.tree.map(lambda *x: np.stack(x), *map(with_entry, (0, np.inf, np.nan, 1e30)))

    def run(grads):
        def step(state, grad):
            state = optimizer.update(state, grad, grad_fn=lambda _: grad)
            return state, state.params["w"]

        return jax.lax.scan(step, optimizer.init(PARAMS, num_steps=20), grads)

    state, (zero, infinite, nan, overflowed) = jax.jit(jax.vmap(run))(grads)
    assert_close((infinite, nan), (zero, zero))
    assert is_finite(state)
    assert (overflowed[-1] != overflowed[6]).any()


@pytest.mark.parametrize("name", BUILT_IN)
def test_settings_at_the_edge_of_their_range_are_finite_or_refused(name):
    usual = build(name)
    settings = {
        field.name: getattr(usual, field.name)
        for field in dataclasses.fields(usual)
        if isinstance(getattr(usual, field.name), float)
    }
    accepted = []
    for key in settings:
        for edge in 0.0, 1 - 1e-7, 1 - 1e-12, 1.0:
            with contextlib.suppress(MetaoptError):
                dataclasses.replace(usual, **{key: edge})
                accepted.append((key, edge))

    def run(values):
        optimizer = dataclasses.replace(usual, **values)

        def step(state, grad):
            return optimizer.update(state, grad, grad_fn=lambda _: grad), None

        state = jax.lax.scan(step, optimizer.init(PARAMS, num_steps=20), GRADS)[0]
        leaves = jax.tree.leaves(optimizer.get_eval_params(state))
        return jnp.isfinite(jnp.concatenate(leaves, axis=None)).all()

    cases = {
        key: np.float32([e if k == key else value for k, e in accepted])
        for key, value in settings.items()
    }
    if cases:
        finite = jax.jit(jax.vmap(run))(cases)
        assert [case for case, fine in zip(accepted, finite, strict=True) if not fine] == []
    assert is_finite(trajectory(registry.scheduled(name, 100, 0.0), PARAMS, GRADS))


@pytest.mark.parametrize("name", BUILT_IN)
def test_meta_gradient_with_dead_units_matches_finite_differences(name):
    architecture = baselines.Learnable(
        name, schedule=None if "piecewise" in name else "warmup_linear"
    )
    theta = architecture.init(None)

    @jax.jit
    @jax.value_and_grad
    def final_loss(theta):
        def loss(params):
            return sum(jnp.sum(LIVE[key] * params[key] ** 2) for key in LIVE) / 20

        def step(state, _):
            grad = jax.grad(loss)(state.params)
            return optimizer.update(state, grad, grad_fn=jax.grad(loss)), None

        optimizer = architecture.opt_fn(theta)
        return loss(jax.lax.scan(step, optimizer.init(PARAMS, num_steps=30), length=6)[0].params)

    gradient = final_loss(theta)[1]
    assert is_finite(gradient)
    up, down = (
        final_loss(theta | {"learning_rate": theta["learning_rate"] + h})[0] for h in (0.03, -0.03)
    )
    assert float(gradient["learning_rate"]) == pytest.approx(float(up - down) / 0.06, 0.05, 2e-5)


@pytest.mark.parametrize("name", registry.all_names())
def test_a_fresh_state_shares_no_buffer_and_so_can_be_donated(name):
    state = build(name, ema=0.9).init({"w": jnp.ones((2, 2))}, num_steps=5)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state) if leaf.size]
    assert len(set(buffers)) == len(buffers)


def test_adafactor_with_factored_moments_on_dead_rows_and_a_huge_gradient():
    optimizer = baselines.Adafactor(0.01, min_dim_size_to_factor=2, eps=0.0, decay_offset=2)
    assert is_finite(trajectory(optimizer, PARAMS, with_entry(1e20)))
