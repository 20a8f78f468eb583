"""Narrow weights, rounded matrix products and small gradients cost an optimizer nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_tree, slow_except
from rounding import MANTISSA_BITS, with_rounded_products
from test_every_optimizer import ARCHITECTURES, EVERY, build

from metaopt import Layout, baselines, learned, pretrained
from metaopt._rules import precision
from metaopt._rules.newton_schulz import orthogonalize_whitened
from metaopt._util import trees
from metaopt.baselines import registry

NARROW = [jnp.bfloat16, jnp.float16]
SHAPES = {"w": (4, 3), "b": (3,)}
WRAPPERS = {
    "graft": "sgd",
    "cautious_decay": 0.1,
    "hyperball": 1.0,
    "decay_weights": 1e-3,
    "clip_norm": 1.0,
    "freeze": "b",
    "accumulate": 3,
    "zero_nans": True,
    "ema": 0.9,
}


def in_optax_loop(optimizer, params, grads):
    """The last weights and the evaluated ones, after gradients stacked on the first axis."""
    tx = optimizer.as_optax(num_steps=len(jax.tree.leaves(grads)[0]))

    def step(carry, grad):
        steps, state = tx.update(grad, carry[1], carry[0], value=1.0, grad_fn=lambda _: grad)
        return (optax.apply_updates(carry[0], steps), state), None

    params, state = jax.lax.scan(step, (params, tx.init(params)), grads)[0]
    return params, optimizer.eval_params(state, params)


def assert_narrow_weights_follow_float32(optimizer, dtype):
    """Rounding errors that were not carried would add up to many times the last one."""
    start = jax.tree.map(lambda x: dtype(0.1 * x), random_tree(SHAPES))
    noise = random_tree(SHAPES, 2, steps=(50,))
    grads = jax.tree.map(lambda x, n: dtype(x[None] + n), random_tree(SHAPES, 1), noise)
    run = jax.jit(functools.partial(in_optax_loop, optimizer))
    narrow, wide = run(start, grads), run(*optax.tree.cast((start, grads), jnp.float32))
    assert {leaf.dtype for leaf in jax.tree.leaves(narrow)} == {np.dtype(dtype)}
    gap = float(jnp.finfo(dtype).eps)
    tolerance = 0.6 * gap, 0.05 * gap * float(abs(wide[0]["w"]).max())
    assert_close(optax.tree.cast(narrow, jnp.float32), wide, *tolerance)
    assert not np.allclose(np.float32(start["w"]), wide[0]["w"], *tolerance)


@pytest.mark.parametrize("name", slow_except(EVERY, "prodigy", "schedule_free_adamw"))
def test_bfloat16_weights_are_the_float32_weights_rounded(name):
    assert_narrow_weights_follow_float32(build(name), jnp.bfloat16)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", slow_except(WRAPPERS, "ema", "accumulate"))
def test_narrow_weights_through_every_wrapper(name, dtype):
    optimizer = baselines.get("adam", learning_rate=2e-4, **{name: WRAPPERS[name]})
    assert_narrow_weights_follow_float32(optimizer, dtype)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("gives_params", [True, False])
def test_steps_far_below_the_gap_between_two_weights_add_up(dtype, gives_params):
    tx, ones = baselines.SGD(2**-13).as_optax(), jnp.ones(2, dtype)

    def step(_, carry):
        steps, state = tx.update(ones, carry[1], carry[0] if gives_params else None)
        assert steps.dtype == dtype
        return optax.apply_updates(carry[0], steps), state

    assert jax.lax.fori_loop(0, 2**11, step, (ones, tx.init(ones)))[0].tolist() == [0.75] * 2


def test_a_weight_that_someone_else_changed_restarts_from_its_new_value():
    optimizer, ones = baselines.SGD(3 * 2**-11), jnp.ones(2, jnp.bfloat16)
    state = optimizer.update(optimizer.init(ones), ones)
    state = optimizer.update(optimizer.set_params(state, jnp.array([0, 1])), ones)
    assert state.params.tolist() == [-3 * 2**-11, 1 - 2**-8]


def test_frozen_narrow_weights_keep_every_bit():
    params = {"frozen": jnp.float16([-0.0, 6e-8, 0.3, -np.inf]), "w": jnp.float16(1)}
    optimizer = baselines.get("sgd", learning_rate=0.5, freeze="frozen")
    moved = jax.jit(optimizer.update)(optimizer.init(params), optax.tree.ones_like(params)).params
    assert trees.digest(moved) == trees.digest(params | {"w": jnp.float16(0.5)})


def test_only_narrow_tensors_have_a_master():
    params = {"wide": jnp.ones(3), "narrow": jnp.ones(5, jnp.bfloat16)}
    assert trees.nbytes(baselines.SGD().as_optax().init(params)) == 5 * 4
    assert trees.nbytes(baselines.SGD().as_optax().init(params["wide"])) == 0


def test_a_state_that_was_stored_without_masters_continues():
    optimizer, params = baselines.SGDM(0.25, 0.5), {"w": jnp.ones(2, jnp.bfloat16)}
    state = optimizer.update(optimizer.init(params, layout=Layout()), params)
    stored = precision.without_master(state)
    in_float32 = optimizer.init({"w": jnp.ones(2)}, layout=Layout())
    assert jax.tree.structure(stored) == jax.tree.structure(in_float32)
    ((key, rule),) = stored.rule_state.items()
    restored = stored._replace(rule_state={key: precision.MasterState(rule, {"w": jnp.zeros(2)})})
    assert optimizer.update(restored, params).params["w"].tolist() == [0.375] * 2


WIDTH, STEPS = 48, 1000
_random = np.random.default_rng(0)
_basis = np.linalg.qr(_random.normal(size=(WIDTH, WIDTH)))[0]
MIX = np.float32(_basis * 3 / np.arange(1, WIDTH + 1)[:, None])
FIRST, SECOND, *START = (
    np.float32(scale * _random.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5) for scale in (2, 1, 1, 1)
)


def student_loss(params, key, rows=64):
    """A network imitates another one, on inputs whose covariance is badly conditioned."""
    x = jax.random.normal(key, (rows, WIDTH)) @ MIX
    return jnp.mean((jnp.tanh((x + 1) @ params[0]) @ params[1] - jnp.tanh(x @ FIRST) @ SECOND) ** 2)


def updater(optimizer):
    return lambda state, grad, loss: optimizer.update(state, grad, loss, grad_fn=lambda _: grad)


def final_loss(optimizer, update, steps, seeds):
    """The geometric mean over the seeds."""

    @jax.jit
    def run(key):
        def step(index, state):
            batch_key = jax.random.fold_in(key, index)
            loss, grad = jax.value_and_grad(student_loss)(state.params, batch_key)
            return update(state, grad, loss)

        state = jax.lax.fori_loop(0, steps, step, optimizer.init(START, num_steps=steps))
        return student_loss(optimizer.get_eval_params(state), jax.random.key(99), 2048)

    return np.exp(np.mean([np.log(run(jax.random.key(seed))) for seed in range(seeds)]))


def test_the_emulation_rounds_every_product_that_does_not_ask_for_precision():
    def square(_, x):
        return jax.lax.cond(True, jnp.dot, jnp.add, x, x)

    def products(x):
        in_a_loop = jax.lax.fori_loop(0, 1, square, x)
        return jnp.stack([in_a_loop, jnp.dot(x, x, precision="highest")]).ravel()

    x = 1 + 2**-9 + 2**-11 - 2**-14
    for kind, rounded in ("bfloat16", 1), ("tf32", 1 + 2**-9):
        actual = with_rounded_products(products, kind)(jnp.full((1, 1), x))
        assert_close(actual, np.array([rounded, x]) ** 2, 1e-7, 0)


MATRIX_RULES = ["muon", "normuon", "shampoo", "soap", "kl_shampoo", "splus"]
WITH_PRODUCTS = [*MATRIX_RULES, *ARCHITECTURES, *(f"pretrained@{n}" for n in (1, 2, 3))]


@pytest.mark.parametrize("name", [name for name in EVERY if name not in WITH_PRODUCTS])
def test_the_other_rules_have_no_product_to_round(name):
    optimizer = build(name)
    state = jax.eval_shape(lambda: optimizer.init(START, num_steps=9))
    rounded = with_rounded_products(updater(optimizer), "bfloat16")
    assert "reduce_precision" not in str(jax.make_jaxpr(rounded)(state, START, 1.0))


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_PRODUCTS)
def test_training_ends_as_well_with_the_products_of_a_tpu_and_of_tf32(name):
    steps = STEPS
    if name.startswith("pretrained"):
        optimizer = pretrained(version=int(name[-1]))
    elif name in learned.names():  # Untrained weights learn little, so a short run tells as much.
        architecture, steps = learned.get(name), 100
        optimizer = architecture.opt_fn(jax.jit(architecture.init)(jax.random.key(0)))
    else:
        rate = registry.full_space(name)["learning_rate"].start / 3
        optimizer = registry.scheduled(name, steps, rate)
    update = updater(optimizer)
    # With these, any disturbance moves one run's final loss by about a fifth.
    seeds, allowed = (4, 1.35) if name.startswith(("pretrained", "splus")) else (1, 1.15)
    exact = final_loss(optimizer, update, steps, seeds)
    for kind in MANTISSA_BITS:
        rounded = final_loss(optimizer, with_rounded_products(update, kind), steps, seeds)
        assert rounded < allowed * exact, kind


@pytest.mark.parametrize("least", [0.05, 1e-4])
@pytest.mark.parametrize("steps", [2, 3])
def test_a_wide_matrix_is_orthogonalised_as_well_with_rounded_products(least, steps):
    """Its second step reads the first one's Gram matrix, whose small eigenvalues round away."""
    left, _, right = np.linalg.svd(random_tree({"x": (32, 128)})["x"], full_matrices=False)
    matrix = np.float32(left * np.geomspace(1, least, 32) @ right)
    exact = functools.partial(orthogonalize_whitened, steps=steps)
    error = with_rounded_products(exact, "bfloat16")(matrix) - exact(matrix)
    assert 0 < np.linalg.norm(error) < 0.06 * np.linalg.norm(exact(matrix))


@pytest.mark.slow
def test_soap_keeps_its_small_components_when_products_are_rounded():
    """The second gradient's components span a factor of 1,000 in the basis of the first."""
    optimizer, zeros = baselines.SOAP(1.0), jnp.zeros((WIDTH, WIDTH))
    state = jax.jit(optimizer.update)(optimizer.init(zeros), FIRST)
    left, _, right = np.linalg.svd(FIRST)
    grad = left @ (np.sign(SECOND) * np.float32(1e-3 + np.eye(WIDTH))) @ right
    moved = jax.jit(with_rounded_products(optimizer.update, "bfloat16"))(state, grad).params
    assert np.mean(np.sign(left.T @ moved @ right.T) == -np.sign(SECOND)) > 0.99


# These rules are not normalised, or have a published epsilon or first accumulator above 1e-4.
NOT_SCALE_FREE = {"sgd", "sgdm", "heavy_ball", "nesterov", "adagrad", "yogi"}


@pytest.mark.parametrize(
    "name", slow_except([x for x in baselines.names() if x not in NOT_SCALE_FREE], "kl_shampoo")
)
def test_gradients_of_1e_4_give_steps_as_long_as_gradients_of_1(name):
    rate = baselines.search_space(name)["learning_rate"].at(0.5)
    optimizer, shapes = registry.scheduled(name, 1000, rate), {"w": (12, 8)}
    start, grads = random_tree(shapes), random_tree(shapes, 1, steps=(400,))

    def late_steps(scale):
        def step(state, grad):
            grad = optax.tree.scale(scale, grad)
            new = optimizer.update(state, grad, grad_fn=lambda _: grad)
            return new, optax.tree.norm(optax.tree.sub(new.params, state.params))

        return jax.lax.scan(step, optimizer.init(start, num_steps=1000), grads)[1][-50:].mean()

    small, usual = jax.jit(jax.vmap(late_steps))(jnp.array([1e-4, 1.0]))
    assert 0.65 < small / usual < 1.5
