"""Every optimizer's state is split over the devices that hold the parameters."""

import collections

import jax
import numpy as np
import pytest
from helpers import assert_close, random_tree
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from test_every_optimizer import EVERY, build

from metaopt import Layout, baselines

SPECS = {
    "a": PartitionSpec("x", "y"),
    "b": PartitionSpec("y", "x"),
    "stack": PartitionSpec(None, ("x", "y")),
    "bias": PartitionSpec(),
}
SHAPES = {"a": (32, 32), "b": (32, 32), "stack": (2, 32, 32), "bias": (32,)}
PARAMS, GRAD = random_tree(SHAPES), random_tree(SHAPES, 1)
LAYOUT = Layout(outputs_first=True, stacked=["stack"])
MESHES = [AxisType.Auto, AxisType.Explicit]


def on_mesh(tree, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    return {key: jax.device_put(tree[key], NamedSharding(mesh, SPECS[key])) for key in tree}


def bytes_on_fullest_device(state):
    held = collections.Counter()
    for leaf in jax.tree.leaves(state):
        held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
    return max(held.values(), default=0)


def same_places(tree, other):
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=True)
    return all(a.sharding.is_equivalent_to(b.sharding, a.ndim) for a, b in pairs)


@pytest.mark.parametrize("axis_type", MESHES)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "soap" else pytest.mark.slow) for name in EVERY]
)
def test_state_is_split_after_init_and_after_a_step(name, axis_type):
    params, grad = on_mesh(PARAMS, axis_type), on_mesh(GRAD, axis_type)
    tx = build(name).as_optax(num_steps=10, layout=LAYOUT)
    state = tx.init(params)

    @jax.jit
    def step(grad, state, params):
        def grad_fn(point):
            return jax.tree.map(lambda p, g: p * g, point, grad)

        return tx.update(grad, state, params, value=(params["a"] ** 2).mean(), grad_fn=grad_fn)

    steps, new_state = step(grad, state, params)
    total, small = sum(leaf.nbytes for leaf in jax.tree.leaves(state)), 2000
    assert bytes_on_fullest_device(state) <= 0.3 * total + small
    assert bytes_on_fullest_device(new_state) <= 0.3 * total + small
    assert same_places(steps, params)
    assert same_places(new_state, state)


def test_a_learned_rules_stacked_moments_are_split_by_a_compiled_init():
    params = on_mesh({"a": PARAMS["a"]}, AxisType.Auto)
    state = jax.jit(build("celo2").as_optax(num_steps=10, layout=Layout(True)).init)(params)
    assert bytes_on_fullest_device(state) < 0.4 * sum(x.nbytes for x in jax.tree.leaves(state))


@pytest.mark.parametrize("axis_type", MESHES)
@pytest.mark.parametrize("compile_init", [False, True])
def test_moments_of_tensors_of_one_shape_each_follow_their_own(axis_type, compile_init):
    params, optimizer = on_mesh(PARAMS, axis_type), baselines.get("adamw", learning_rate=1, ema=0.5)
    state = (jax.jit(optimizer.init) if compile_init else optimizer.init)(params)
    for each in state, optimizer.update(state, params):
        adam = each.rule_state[0][1][0]
        assert same_places([adam.mu, adam.nu, optimizer.get_eval_params(each)], [params] * 3)


@pytest.mark.parametrize("axis_type", MESHES)
def test_splitting_changes_no_step(axis_type):
    optimizer = baselines.get("muon", learning_rate=0.1, clip_norm=1.0, zero_nans=True)

    @jax.jit
    def train(state, grad):
        return jax.lax.scan(lambda s, _: (optimizer.update(s, grad), None), state, length=3)[0]

    whole = train(optimizer.init(PARAMS, layout=LAYOUT), GRAD).params
    split = train(
        optimizer.init(on_mesh(PARAMS, axis_type), layout=LAYOUT), on_mesh(GRAD, axis_type)
    )
    for key in whole:
        np.testing.assert_allclose(split.params[key], whole[key], atol=1e-5)


@pytest.mark.parametrize("axis_type", MESHES)
def test_the_masters_of_bfloat16_weights_are_split_and_carry_small_steps(axis_type):
    ones = on_mesh(jax.tree.map(lambda x: np.ones_like(x, jax.numpy.bfloat16), PARAMS), axis_type)
    optimizer = baselines.get("sgd", learning_rate=2**-11, ema=0.5)
    state, update = optimizer.init(ones, layout=LAYOUT), jax.jit(optimizer.update)
    for _ in range(16):
        (carried,) = state.rule_state.values()
        assert same_places([carried.master, state.params], [ones] * 2)
        state = update(state, ones)
    for weights in state.params, optimizer.get_eval_params(state):
        assert all((np.float32(x) == 1 - 2**-7).all() for x in weights.values())


def test_a_split_step_can_be_mapped_and_differentiated():
    params, grad = on_mesh(PARAMS, AxisType.Auto), on_mesh(GRAD, AxisType.Auto)

    def moved(rate, params):
        tx = baselines.SGDM(rate).as_optax()
        return tx.update(grad, tx.init(params), params)[0]["a"].sum()

    slopes = jax.jit(jax.vmap(jax.grad(moved), (0, None)))(jax.numpy.ones(2), params)
    assert_close(slopes, -GRAD["a"].sum(), 1e-4)
