"""One body for every hand-designed and learned optimizer."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, random_theta, random_tree, slow_except

from metaopt import MetaoptError, baselines, learned
from metaopt._util import trees
from metaopt.baselines import registry

Pair = collections.namedtuple("Pair", "first second")
SMALL = {"velo": {"lstm_size": 4, "mlps": 2}, "celo": {"lstm_size": 4}, "rnn_mlp": {"lstm_size": 4}}
ARCHITECTURES = [name for name in learned.names() if not name.startswith("learnable")]
EVERY = [*baselines.names(), *ARCHITECTURES, "learnable_adam"]
FROM_OPTAX = sorted(set(registry.all_names()) - set(baselines.names()))


def build(name, rate=None):
    if name in learned.names():
        architecture = learned.get(name, **SMALL.get(name, {}))
        return architecture.opt_fn(random_theta(architecture))
    middle = baselines.search_space(name)["learning_rate"].at(0.5)
    return registry.scheduled(name, 100, middle if rate is None else rate)


def step(optimizer, state, grad):
    return optimizer.update(state, grad, loss=jnp.float32(1), grad_fn=lambda _: grad)


def awkward_tree(dtype):
    shapes = [(), (1,), (3, 2), (2, 1, 2), (1, 2, 2, 2), (2, 1, 1, 1, 2), (0,), (2, 0)]
    leaves = [jnp.asarray(np.full(shape, 0.5), dtype) for shape in shapes]
    return {"none": None, "named": Pair(*leaves[:2]), "tuple": tuple(leaves[2:])}


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize(("dtype", "x64"), [(jnp.bfloat16, False), (jnp.bfloat16, True)])
def test_any_tree_keeps_its_types_and_accumulates_in_float32(name, dtype, x64):
    with jax.enable_x64(x64):
        optimizer, params = build(name), awkward_tree(dtype)
        if x64:
            params = {"w": params["tuple"][0], "b": params["named"].first}
        before = jax.eval_shape(lambda p: optimizer.init(p, num_steps=5), params)
        after = jax.eval_shape(lambda s, g: step(optimizer, s, g), before, params)
    assert after == before
    assert jax.tree.map(lambda x: (x.shape, x.dtype), after.params) == jax.tree.map(
        lambda x: (x.shape, x.dtype), params
    )
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(after))
    assert all(leaf.dtype != dtype for leaf in jax.tree.leaves(after.rule_state))


@pytest.mark.parametrize("name", EVERY)
def test_in_a_users_pmap_with_zero_gradients_and_past_the_horizon(name):
    """Device 0 sees zeros, and 1 and 2 the same gradients. All run four times their horizon."""
    optimizer = build(name)
    params = {"w": jnp.full((3, 2), 0.5, jnp.float16), "s": jnp.float32(0.5), "empty": jnp.zeros(0)}
    grads = jax.tree.map(lambda p: np.stack([0 * p, p, p]), jax.device_get(params))

    def run(grad):
        def train(state, _):
            return step(optimizer, state, jax.tree.map(jnp.multiply, grad, state.params)), None

        return jax.lax.scan(train, optimizer.init(params, num_steps=6), length=24)[0]

    state = jax.device_get(jax.pmap(run)(grads))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert state.iteration.tolist() == [24] * 3
    assert state.params["s"][1] == state.params["s"][2] != 0.5


@pytest.mark.parametrize("name", baselines.names())
def test_converges_with_rates_traced_under_vmap(name):
    target = random_tree({"w": (4, 3), "b": (3,)})
    start = random_tree({"w": (4, 3), "b": (3,)}, seed=1)

    def loss(params):
        return sum(jnp.sum((params[key] - target[key]) ** 2) for key in params) / 10

    steps = 1000 if name == "lion" else 100  # its momentum remembers a hundred steps

    def final_loss(rate):
        optimizer = build(name, rate)

        def train(state, _):
            grad = jax.grad(loss)(optimizer.get_params(state))
            return optimizer.update(state, grad, grad_fn=jax.grad(loss)), None

        state = jax.lax.scan(train, optimizer.init(start, num_steps=steps), length=steps)[0]
        return loss(optimizer.get_eval_params(state))

    space = baselines.search_space(name)["learning_rate"]
    with jax.numpy_rank_promotion("raise"):
        losses = jax.jit(jax.vmap(final_loss))(np.float32([0, space.at(0.5), space.at(0.9)]))
    assert float(losses[0]) == pytest.approx(float(loss(start)), rel=1e-4)
    assert min(losses[1:]) < 0.05 * losses[0]


@pytest.mark.parametrize("name", baselines.names())
def test_whole_search_space_may_be_traced_and_learned(name):
    architecture = baselines.Learnable(name)
    theta, params = architecture.init(None), random_tree({"w": (3, 2), "b": (2,)})
    assert theta.keys() == baselines.search_space(name).keys()

    def update(theta):
        optimizer = architecture.opt_fn(theta)
        return step(optimizer, optimizer.init(params, num_steps=9), params).params

    assert jax.eval_shape(update, theta)["w"].shape == (3, 2)


@pytest.mark.parametrize("name", FROM_OPTAX)
def test_any_optax_optimizer_by_name(name):
    optimizer, params = build(name), random_tree({"w": (3, 2), "b": (2,)})
    state = jax.eval_shape(lambda: optimizer.init(params, num_steps=9))
    assert jax.eval_shape(lambda s: step(optimizer, s, params), state) == state


@pytest.mark.parametrize("name", ["adam", "soap", "nn_adam"])
def test_a_restored_state_continues_without_a_new_trace(name):
    optimizer, params, traces = build(name), random_tree({"w": (3, 2)}), []

    @jax.jit
    def update(state):
        traces.append(1)
        return step(optimizer, state, params)

    def five(state):
        for _ in range(5):
            state = update(state)
        return state

    halfway = five(jax.jit(lambda: optimizer.init(params, num_steps=10))())
    restored = jax.tree.map(jnp.asarray, jax.device_get(halfway))
    assert trees.digest(five(restored)) == trees.digest(five(halfway))
    assert len(traces) == 1


@pytest.mark.parametrize("name", slow_except([*EVERY, *FROM_OPTAX, "wrapped"], "sm3", "wrapped"))
def test_nnx_optimizer_takes_the_steps_of_a_plain_loop(name):
    """The kernel is bfloat16 and the bias float32, so only one of them has a master copy."""
    if name == "wrapped":
        options = {"clip_norm": 9, "freeze": "bias", "accumulate": 1, "zero_nans": True, "ema": 0.5}
        optimizer = registry.wrap(baselines.OptaxOptimizer(optax.sm3(0.1)), options)
    else:
        optimizer = build(name)
    tx = optimizer.as_optax(num_steps=10)
    start, grad = (random_tree({"kernel": (2, 2), "bias": (2,)}, seed) for seed in (0, 1))
    start, grad = (x | {"kernel": jnp.bfloat16(x["kernel"])} for x in (start, grad))

    @jax.jit
    def update(state, params):
        return tx.update(grad, state, params, value=1.0, grad_fn=lambda _: grad)

    model = nnx.Dict({key: nnx.Param(jnp.asarray(value)) for key, value in start.items()})
    trainer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step_in_nnx(model, trainer):
        grads = nnx.grad(lambda m: sum(jnp.sum(m[key][...] * grad[key]) for key in grad))(model)
        trainer.update(model, grads, value=1.0, grad_fn=lambda _: nnx.as_pure(grads))

    params, state = start, jax.jit(tx.init)(start)
    for _ in range(3):
        step_in_nnx(model, trainer)
        steps, state = update(state, params)
        params = optax.apply_updates(params, steps)
    actual = {key: np.float32(model[key][...]) for key in params}
    assert_close(actual, jax.tree.map(np.float32, params))


@pytest.mark.parametrize("name", EVERY)
def test_complex_parameters_descend_or_are_refused(name):
    optimizer, start = build(name), jnp.array([1 + 2j, -1j])
    if name not in (
        "sgd",
        "sgdm",
        "adam",
        "adamw",
        "nadamw",
        "piecewise_linear_adam",
        "learnable_adam",
    ):
        with pytest.raises(MetaoptError, match="complex"):
            optimizer.init(start, num_steps=100)
        return
    grad = jax.grad(lambda z: jnp.sum(jnp.abs(z) ** 2))(start)
    run = jax.jit(lambda s: step(optimizer, step(optimizer, s, grad), grad).params)
    moved = run(optimizer.init(start, num_steps=100)) - start
    assert_close(moved / abs(moved), -start / abs(start), atol=1e-3)


@pytest.mark.parametrize("name", slow_except(ARCHITECTURES, "mlp"))
def test_meta_gradient_is_finite_when_the_gradient_is_zero(name):
    architecture = learned.get(name, **SMALL.get(name, {}))
    params = {"w": np.float32([[1, 2], [0, 0]]), "dead": np.zeros((2, 2), "float32")}

    def outcome(theta):
        optimizer = architecture.opt_fn(theta)

        def train(state, _):
            grad = jax.tree.map(jnp.multiply, state.params, params)
            return step(optimizer, state, grad), None

        state = jax.lax.scan(train, optimizer.init(params, num_steps=9), length=3)[0]
        return jnp.sum(state.params["w"] ** 2) + jnp.sum(state.params["dead"] ** 2)

    gradient = jax.tree.leaves(jax.jit(jax.grad(outcome))(random_theta(architecture)))
    assert all(np.isfinite(leaf).all() for leaf in gradient)
    assert any(leaf.any() for leaf in gradient)


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("velo", "num_steps="),
        ("eigen", "num_steps="),
        ("heavy_ball", "num_steps="),
        ("rnn_mlp", "loss="),
    ],
)
def test_a_missing_loss_or_horizon_names_the_keyword(name, keyword):
    optimizer, params = build(name), random_tree({"w": (2, 2)})
    with pytest.raises(MetaoptError, match=keyword):
        jax.eval_shape(lambda: optimizer.update(optimizer.init(params), params))
