"""NorMuon, KL-Shampoo, SPlus, hyperball and cautious decay, against their definitions in NumPy."""

import functools

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, random_tree

from metaopt import Layout, MetaoptError, baselines

RATE, DECAY, STEPS = 0.05, 0.1, 8
SHAPES = {"layers": (2, 4, 5), "embed": (3, 3), "b": (5,)}
PARAMS, GRADS = random_tree(SHAPES), random_tree(SHAPES, 2, steps=(STEPS,))
LAYOUT = Layout(stacked=["layers"], embeddings=["embed"])
INNER_RATES = 0.1 / np.arange(1, STEPS + 1)


def train(optimizer, params=PARAMS, grads=GRADS, layout=LAYOUT):
    """The last state, and the weights after each step."""

    def step(state, grad):
        state = optimizer.update(state, grad)
        return state, state.params

    def run():
        return jax.lax.scan(step, optimizer.init(params, layout=layout), grads)

    return jax.device_get(jax.jit(run)())


def assert_each_layer_follows(maths, params):
    for n, layer in enumerate(params["layers"]):
        expected = maths(PARAMS["layers"][n], GRADS["layers"][:, n].astype(float))
        assert_close(layer, expected, atol=2e-5)


def is_refresh(count):
    return count <= 3 or count % 3 == 0


def numpy_normuon(p, grads):
    """The paper's Algorithm 1, whose rows are neurons, on optax's Nesterov momentum."""
    p, m, v = p.T, 0, 0
    for t, g in enumerate(grads.swapaxes(1, 2), 1):
        m = 0.95 * m + 0.05 * g
        o = 0.95 * m / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t)
        o /= np.linalg.norm(o)
        for _ in range(5):
            o = 3.4445 * o - 4.7750 * o @ o.T @ o + 2.0315 * o @ o.T @ o @ o.T @ o
        v = 0.95 * v + 0.05 * np.mean(o * o, 1, keepdims=True)
        o /= np.sqrt(v)
        p = p - RATE * DECAY * p - 0.2 * RATE * np.sqrt(o.size) / np.linalg.norm(o) * o
    return p.T


def numpy_kl_shampoo(p, grads, one_sided=False):
    def power(side, exponent):
        return bases[side] @ np.diag(values[side] ** exponent) @ bases[side].T

    (rows, columns), first = p.shape, grads[0]
    bases = [np.linalg.eigh(side)[1][:, ::-1] for side in (first @ first.T, first.T @ first)]
    bases[0] = np.eye(rows) if one_sided else bases[0]
    m, statistics, values = 0, [0, 0], [np.full(n, 0.1) for n in p.shape]
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        for side, new in enumerate(
            [g @ power(1, -1) @ g.T / columns, g.T @ power(0, -1) @ g / rows]
        ):
            statistics[side] = 0.95 * statistics[side] + 0.05 * new
            values[side] = 0.95 * values[side] + 0.05 * np.diag(bases[side].T @ new @ bases[side])
            if t > 1 and is_refresh(t) and (side or not one_sided):
                bases[side] = np.linalg.qr(statistics[side] @ bases[side])[0]
        p = p - RATE * (power(0, -0.5) @ m @ power(1, -0.5) + DECAY * p)
    return p


def numpy_splus(p, grads, one_sided=False):
    m = left = right = 0
    q_left, q_right = map(np.eye, p.shape)
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        u = q_left @ np.sign(q_left.T @ m @ q_right) @ q_right.T * 2 / sum(p.shape)
        p = p - RATE * (u + DECAY * p)
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if is_refresh(t):
            q_left, q_right = np.linalg.eigh(left)[1], np.linalg.eigh(right)[1]
            q_left = np.eye(len(p)) if one_sided else q_left
    return p


def numpy_one_sided_shampoo(p, grads):
    m = v = right = 0
    for t, g in enumerate(grads, 1):
        m, v, right = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2, 0.95 * right + 0.05 * g.T @ g
        if is_refresh(t):
            values, q = np.linalg.eigh(right)
        d, adam = m @ q / np.sqrt(values) @ q.T, m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.99**t))
        p = p - RATE * (d * np.linalg.norm(adam) / np.linalg.norm(d) + DECAY * p)
    return p


def numpy_one_sided_soap(p, grads):
    m, v, right = 0, 0, 0.05 * grads[0].T @ grads[0]
    p, q = p - RATE * DECAY * p, np.linalg.eigh(right)[1][:, ::-1]
    for t, g in enumerate(grads[1:], 1):
        m, v, right = (
            0.9 * m + 0.1 * g,
            0.99 * v + 0.01 * (g @ q) ** 2,
            0.95 * right + 0.05 * g.T @ g,
        )
        p = p - RATE * (m @ q / (1 - 0.9**t) / np.sqrt(v / (1 - 0.99**t)) @ q.T + DECAY * p)
        if is_refresh(t + 1):
            order = np.argsort(-np.diag(q.T @ right @ q))
            v, q = v[:, order], np.linalg.qr(right @ q[:, order])[0]
    return p


@pytest.mark.parametrize(
    ("name", "maths"),
    [
        ("shampoo", numpy_one_sided_shampoo),
        ("soap", numpy_one_sided_soap),
        ("kl_shampoo", functools.partial(numpy_kl_shampoo, one_sided=True)),
        ("splus", functools.partial(numpy_splus, one_sided=True)),
    ],
)
def test_a_long_embedding_or_head_is_preconditioned_on_its_short_side(name, maths):
    table, grads = (
        random_tree({"x": (7, 3)})["x"],
        random_tree({"x": (7, 3)}, 2, steps=(STEPS,))["x"],
    )
    options = {"weight_decay": DECAY, "update_every": 3, "block_size": 4}
    optimizer = baselines.get(name, learning_rate=RATE, one_sided_embeddings=True, **options)
    both = [{"embed": x, "head": x.swapaxes(-1, -2)} for x in (table, grads)]
    params = train(optimizer, *both, Layout(embeddings=["embed"], heads=["head"]))[0].params
    expected = maths(table, grads.astype(float))
    assert_close(params, {"embed": expected, "head": expected.T}, atol=5e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {"weight_decay": 0}),
        ("schedule_free_adamw", {}),
        ("muon", {}),
        ("muon", {"embedding_rate_factor": 1}),
        ("normuon", {}),
        ("shampoo", {}),
        ("splus", {"embedding_rate_factor": 1}),
    ],
)
def test_the_outer_rate_factor_scales_the_steps_of_embeddings_and_vectors(name, options):
    @jax.jit
    def moved(factor):
        optimizer = baselines.get(name, learning_rate=RATE, outer_rate_factor=factor, **options)
        state = optimizer.init(PARAMS, layout=LAYOUT)
        state = jax.lax.scan(lambda *both: (optimizer.update(*both), None), state, GRADS)[0]
        return optax.tree.sub(state.params, PARAMS)

    usual = moved(1.0)
    expected = {"layers": usual["layers"], "embed": 3 * usual["embed"], "b": 3 * usual["b"]}
    assert_close(moved(3.0), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "options", "maths", "embedding_rate"),
    [
        ("normuon", {}, numpy_normuon, 3 * RATE),
        ("kl_shampoo", {"update_every": 3}, numpy_kl_shampoo, 3 * RATE),
        ("splus", {"update_every": 3}, numpy_splus, 0.03 * RATE),
    ],
    ids=["normuon", "kl_shampoo", "splus"],
)
def test_matrices_follow_the_definition_and_embeddings_take_adam(
    name, options, maths, embedding_rate
):
    shared = {"learning_rate": RATE, "weight_decay": DECAY, "b2": 0.99, "embedding_rate_factor": 3}
    params = train(baselines.get(name, **shared, **options))[0].params
    assert_each_layer_follows(maths, params)
    decay = DECAY * RATE / embedding_rate
    adam = optax.adamw(embedding_rate, b2=0.99, weight_decay=decay, nesterov=name == "normuon")
    assert_close(params["embed"], train(baselines.OptaxOptimizer(adam))[0].params["embed"])


def test_splus_moves_vectors_by_a_sign_and_averages_the_weights_that_a_wrapper_leaves():
    optimizer = baselines.get("splus", learning_rate=2.0, decay_weights=0.1)
    state, path = train(optimizer, {"b": PARAMS["b"]}, {"b": GRADS["b"]}, None)
    m, visited = 0, [PARAMS["b"]]
    for g in GRADS["b"]:
        m = 0.9 * m + 0.1 * g
        visited.append(0.9 * visited[-1] - 2.0 * 0.01 * np.sign(m))
    assert_close(path["b"], np.array(visited[1:]))
    average = np.average(visited, 0, 0.9 ** np.arange(STEPS, -1, -1))
    assert_close(optimizer.get_eval_params(state)["b"], average)


@pytest.mark.parametrize("kind", [baselines.KLShampoo, baselines.SPlus])
def test_a_side_of_1024_is_whole(kind):
    state = jax.eval_shape(kind(RATE).init, np.zeros((1024, 2), "float32"))
    assert (1, 1024, 1024) in [leaf.shape for leaf in jax.tree.leaves(state)]


@pytest.mark.parametrize("name", ["lion", "ademamix", "adamw"])
def test_by_role_gives_an_optax_rule_the_outer_rate_and_decay_of_its_built_in_twin(name):
    rate, options = wrapped_sgd().learning_rate, {"outer_rate_factor": 3.0, "weight_decay": DECAY}
    factory = getattr(optax, name, None) or getattr(optax.contrib, name)
    plain = baselines.OptaxOptimizer(factory(rate, weight_decay=0.0))
    twin = baselines.get(name, learning_rate=rate, **options)
    assert_close(train(baselines.ByRole(plain, rate, **options))[1], train(twin)[1])


def test_an_optimizer_without_an_outer_rate_or_a_decay_is_given_them():
    params = train(wrapped_sgd(outer_rate_factor=3.0, weight_decay=0.5))[0].params
    assert_close(params["b"], PARAMS["b"] + 3 * (after_sgd("b") - PARAMS["b"]))
    expected = PARAMS["layers"]
    for rate, grad in zip(INNER_RATES, GRADS["layers"], strict=True):
        expected = expected - rate * (grad + 0.5 * expected)
    assert_close(params["layers"], expected)
    with pytest.raises(MetaoptError, match="averages its own steps"):
        baselines.get("schedule_free_sgd", learning_rate=0.1, outer_rate_factor=2.0)


def wrapped_sgd(**wrapper):
    return baselines.get("sgd", learning_rate=lambda step: 0.1 / (step + 1), **wrapper)


def after_sgd(key):
    return PARAMS[key] - np.tensordot(INNER_RATES, GRADS[key], 1)


def numpy_hyperball(p, grads):
    radius = np.linalg.norm(p)
    for rate, u in zip(2 * INNER_RATES, grads, strict=True):
        p = p - rate * radius * u / np.linalg.norm(u)
        p = radius * p / np.linalg.norm(p)
    return p


def numpy_cautious_decay(p, grads):
    for rate, u in zip(INNER_RATES, grads, strict=True):
        p = p - rate * (u + 0.5 * (u * p >= 0) * p)
    return p


def test_hyperball_follows_the_inner_schedule_and_spares_vectors_and_embeddings():
    params = train(wrapped_sgd(hyperball=2.0))[0].params
    assert_each_layer_follows(numpy_hyperball, params)
    assert_close((params["b"], params["embed"]), (after_sgd("b"), after_sgd("embed")))


def test_hyperball_lets_a_matrix_that_starts_at_zero_train_and_one_without_a_gradient_rest():
    params = {"zero": 0 * PARAMS["embed"], "unused": PARAMS["embed"]}
    grads = {"zero": GRADS["embed"], "unused": 0 * GRADS["embed"]}
    end = train(wrapped_sgd(hyperball=1.0), params, grads, None)[0].params
    assert_close(end, params | {"zero": after_sgd("embed") - PARAMS["embed"]})


def test_cautious_decay_follows_the_inner_schedule_and_spares_vectors_only_with_a_layout():
    optimizer = wrapped_sgd(cautious_decay=0.5)
    params = train(optimizer)[0].params
    assert_each_layer_follows(numpy_cautious_decay, params)
    assert_close(params["b"], after_sgd("b"))
    without_layout = train(optimizer, layout=None)[0].params
    assert_close(without_layout["b"], numpy_cautious_decay(PARAMS["b"], GRADS["b"]))


@pytest.mark.parametrize(
    ("kind", "value", "maths"),
    [
        (baselines.Hyperball, 2.0, numpy_hyperball),
        (baselines.CautiousDecay, 0.5, numpy_cautious_decay),
    ],
)
def test_an_optimizer_whose_rate_is_unknown_needs_one(kind, value, maths):
    rate = wrapped_sgd().learning_rate
    opaque = baselines.OptaxOptimizer(optax.sgd(rate))
    for inner in opaque, baselines.Accumulate(wrapped_sgd(), 2):
        with pytest.raises(MetaoptError, match="learning_rate="):
            kind(inner, value)
    with pytest.raises(MetaoptError, match="-1"):
        kind(wrapped_sgd(), -1.0)
    assert_each_layer_follows(maths, train(kind(opaque, value, learning_rate=rate))[0].params)
