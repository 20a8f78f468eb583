"""A learned optimizer inside other people's training loops."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close, random_theta, random_tree
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import metaopt

PARAMS, GRAD = random_tree({"w": (4, 4)}), random_tree({"w": (4, 4)}, 1)


def build(name, **options):
    architecture = metaopt.learned.get(name, **options)
    return architecture.opt_fn(random_theta(architecture)).as_optax(num_steps=10)


def last_update(transformation, params=PARAMS, grad=GRAD, steps=1):
    def run(params, grad):
        def step(state, _):
            return transformation.update(grad, state, params, value=1.0)[::-1]

        return jax.lax.scan(step, transformation.init(params), length=steps)[1]

    return jax.tree.map(lambda x: np.asarray(x)[-1], jax.jit(run)(params, grad))


@pytest.fixture(scope="module")
def celo():
    transformation = build("celo", lstm_size=4)
    return transformation, last_update(transformation)


def test_chain_partition_and_multi_steps_forward_the_loss(celo):
    transformation, alone = celo
    inner = optax.partition(
        {"learned": transformation, "sgd": optax.sgd(1.0)}, {"w": "learned", "b": "sgd"}
    )
    combined = optax.MultiSteps(optax.chain(inner, optax.scale(2.0)), 2)
    update = last_update(combined, PARAMS | {"b": 1.0}, GRAD | {"b": 3.0}, steps=2)
    assert_close(update, {"w": 2 * alone["w"], "b": -6.0}, 1e-4, 1e-9)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["adafac_mlp", "eigen", "whitened"])
def test_parameters_sharded_over_a_mesh(name, axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    sharded = jax.device_put((PARAMS, GRAD), NamedSharding(mesh, PartitionSpec("x", "y")))
    assert_close(last_update(build(name), *sharded), last_update(build(name)), 1e-3, 1e-7)


def test_flax_train_state(celo):
    transformation = metaopt.pretrained().as_optax(num_steps=10)
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=transformation)
    moved = jax.jit(lambda s: s.apply_gradients(grads=GRAD))(state).params["w"] - PARAMS["w"]
    assert np.sum(moved * GRAD["w"]) < 0
    with pytest.raises(metaopt.MetaoptError, match=r"state.tx.update\(.*value=loss"):
        TrainState.create(apply_fn=None, params=PARAMS, tx=celo[0]).apply_gradients(grads=GRAD)


def test_nnx_optimizer(celo):
    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(PARAMS["w"]))

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: jnp.sum(model.w[...] * GRAD["w"]))(model)
        optimizer.update(model, grads, value=1.0)

    model = Model()
    step(model, nnx.Optimizer(model, celo[0], wrt=nnx.Param))
    assert_close(model.w[...], PARAMS["w"] + celo[1]["w"], 0, 2e-7)
    assert (model.w[...] != PARAMS["w"]).any()


def test_loading_is_silent_light_and_changes_no_setting():
    program = """
import sys, jax
before = dict(jax.config.values)
import metaopt
metaopt.pretrained().as_optax(num_steps=5)
heavy = {"orbax", "tensorflow", "sklearn", "metaopt.outer_train", "metaopt.benchmark"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("frozen", ["value", "value/kernel", "value/kernel/value"])
def test_patterns_name_nnx_modules_and_not_the_value_of_every_variable(frozen):
    layers = {name: nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for name in ("policy", "value")}
    params = nnx.state(nnx.Dict(layers), nnx.Param)
    sgd = metaopt.baselines.SGD(1.0)
    for optimizer in (
        metaopt.baselines.Groups(sgd, frozen=frozen),
        metaopt.baselines.Groups(sgd, {frozen: 0}),
    ):
        steps = last_update(optimizer.as_optax(), params, params)
        assert [name for name in layers if steps[name]["kernel"][...].any()] == ["policy"]
