"""The architecture `whitened`, and the facts that tasks and users state to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import whitened_in_numpy
from helpers import PLAIN, assert_close, random_theta, random_tree, slow_except, trajectory
from rounding import with_rounded_products

from metaopt import Layout, MetaoptError, baselines, learned, load, tasks, train
from metaopt._rules.newton_schulz import orthogonalize_whitened
from metaopt._run import inner
from metaopt._util import trees
from metaopt.learned.whitened import whitening
from metaopt.outer_train import folder, problem

KEY = jax.random.key(0)


def untrained(**options):
    architecture = learned.get("whitened", **options)
    return architecture.opt_fn(architecture.init(KEY))


def memory_of(state):
    is_memory = lambda node: hasattr(node, "fine_tuning")  # noqa: E731
    return next(filter(is_memory, jax.tree.leaves(state, is_memory)))


@pytest.mark.parametrize("rows", [6, 45])  # the second is two blocks, with a row of padding
@pytest.mark.parametrize("products", ["float32", "bfloat16"])
def test_p_tends_to_the_inverse_root_of_each_blocks_covariance(rows, products):
    rng = np.random.default_rng(0)
    mixing = np.float32(np.eye(rows) + rng.normal(size=(rows, rows)) / rows**0.5)

    def step(p, key):
        whitened = whitening.apply(p, mixing @ jax.random.normal(key, (rows, 24)))
        return whitening.update(p, whitened, 0.003, 1e-3), None

    step = step if products == "float32" else with_rounded_products(step, products)
    p = jax.lax.scan(step, whitening.start(rows, 24, jnp.float32), jax.random.split(KEY, 3000))[0]
    size = p.shape[-1]
    assert p.shape == {6: (6, 6), 45: (2, 23, 23)}[rows]
    for block, first in zip(p.reshape(-1, size, size), range(0, rows, size), strict=True):
        own = mixing[first : first + size]
        whitened = block[: len(own), : len(own)] @ own
        assert_close(whitened @ whitened.T, np.eye(len(own)), atol=0.06)


MODEL = {  # in the order of the keys, as JAX has them
    "bias": ((5,), "vector"),
    "conv": ((3, 3, 5, 4), "matrix"),  # 45 rows are two blocks
    "gain": ((3,), "vector"),
    "head": ((6, 3), "head"),
    "hidden": ((4, 6), "matrix"),
    "table": ((9, 4), "embedding"),
}
RUNS = {
    "two epochs": {"epochs": 2, "fine_tuning": False, "weight_decay": 1.0, "step_size": 0.5},
    "many epochs": {"epochs": 200, "fine_tuning": False},
    "unknown epochs": {"fine_tuning": False},
    "fine-tuning": {"epochs": 3, "fine_tuning": True},
    "adapters": {"fine_tuning": True},
}


@pytest.mark.parametrize("run", slow_except(RUNS, "two epochs"))
@pytest.mark.parametrize("theta", ["shipped", "random"])
def test_the_rule_is_its_plain_statement_in_numpy(run, theta):
    options = {"epochs": None, "weight_decay": 0.0, "step_size": 1.0} | RUNS[run]
    architecture, shipped, _ = learned.read("pretrained@2", **options)
    theta = shipped if theta == "shipped" else random_theta(architecture)
    shapes = {name: shape for name, (shape, _) in MODEL.items()}
    at_zero = ("bias", "conv", "hidden") if run == "adapters" else ("bias",)
    params = {name: x * (name not in at_zero) for name, x in random_tree(shapes).items()}
    drift, fall = random_tree(shapes, 1), np.geomspace(1, 0.1, 32, dtype="float32")
    grads = {k: ((g + drift[k]).T * fall).T for k, g in random_tree(shapes, 2, (32,)).items()}

    layout = Layout(embeddings="table", heads="head")
    found = trajectory(architecture.opt_fn(theta).with_defaults(layout), params, grads, 30)

    def matrices(tree, index=...):
        return [tree[name][index].reshape(-1, shape[-1]) for name, shape in shapes.items()]

    roles, gradients = [role for _, role in MODEL.values()], [matrices(grads, t) for t in range(32)]
    path = whitened_in_numpy.run(theta, matrices(params), roles, gradients, 30, **options)
    for t, expected in enumerate(path):
        for ours, plain, first in zip(matrices(found, t), expected, matrices(params), strict=True):
            assert_close(ours, plain, rtol=1e-6, atol=2e-4 * abs(plain - first).max() + 1e-7)


@pytest.mark.slow
def test_it_ends_where_it_does_in_float32_when_a_tpu_rounds_its_products():
    n, rng, optimizer = 48, np.random.default_rng(0), learned.pretrained(epochs=1)
    mixing = np.linalg.qr(rng.normal(size=(n, n)))[0] * 3 / np.arange(1, n + 1)[:, None]
    first, second, a, b = (np.float32(s * rng.normal(size=(n, n)) / n**0.5) for s in (2, 1, 1, 1))

    def loss(params, key, rows=64):
        x = jax.random.normal(key, (rows, n)) @ np.float32(mixing)
        target = jnp.tanh(x @ first) @ second
        return jnp.mean((jnp.tanh((x + 1) @ params["a"]) @ params["b"] - target) ** 2)

    def final_loss(update):
        def step(state, key):
            return update(state, jax.grad(loss)(state.params, key)), None

        start = optimizer.init({"a": a, "b": b}, num_steps=3000)
        return loss(jax.lax.scan(step, start, jax.random.split(KEY, 3000))[0].params, KEY, 2048)

    rounded = with_rounded_products(optimizer.update, "bfloat16")
    assert final_loss(rounded) < 1.5 * final_loss(optimizer.update)  # runs differ by 15% anyway


def test_the_scale_of_the_loss_changes_no_step():
    architecture, shapes = learned.get("whitened"), {"b": (3,), "w": (4, 3)}
    optimizer = architecture.opt_fn(random_theta(architecture))
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(8,))
    paths = [
        trajectory(optimizer, params, jax.tree.map(lambda g, s=s: s * g, grads))
        for s in (1e-6, 1e6)
    ]
    assert_close(*paths, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("build", "most"), [(untrained, 1e-8), (learned.pretrained, 1e-7)])
def test_it_solves_a_noise_free_problem_of_rank_one(build, most):
    """The last steps set the floor, and version 3's are longer."""
    rng, optimizer = np.random.default_rng(0), build()
    solution = np.float32(rng.normal(size=(32, 1)) * rng.normal(size=32) / 32**0.5)

    def step(state, key):
        x = jax.random.normal(key, (64, 32))
        return optimizer.update(state, x.T @ x @ (state.params - solution)), None

    start = optimizer.init(random_tree({"w": (32, 32)})["w"] / 32**0.5, num_steps=1000)
    end = jax.lax.scan(step, start, jax.random.split(KEY, 1000))[0].params
    assert np.sum((end - solution) ** 2) < most * np.sum(solution**2)


@pytest.mark.parametrize("epochs", [30, 200])
def test_the_decay_of_many_epochs_does_not_keep_small_weights_from_growing(epochs):
    solution, start = random_tree({"solution": (32, 8), "start": (32, 8)}).values()
    optimizer = learned.pretrained(epochs=epochs)

    def step(_, state):
        return optimizer.update(state, state.params - solution)

    end = jax.lax.fori_loop(0, 200, step, optimizer.init(0.1 * start, num_steps=200)).params
    assert np.sum((end - solution) ** 2) < 0.01 * np.sum(solution**2)


def test_entries_without_a_gradient_rest_but_for_the_decay_that_was_asked_for():
    params, grads = random_tree({"w": (6, 5)})["w"], random_tree({"w": (6, 5)}, 1, (20,))["w"]
    idle = np.tri(6, 5, -2, dtype=bool) | (np.arange(5) == 4)
    grads[:, idle] = 0
    assert ((trajectory(untrained(), params, grads, 20)[-1] == params) == idle).all()
    end = trajectory(untrained(weight_decay=1.0), params, grads, 20)[-1]
    assert_close(end[idle], params[idle] * np.exp(-21 / 20))


def test_a_frozen_tensor_changes_no_other_tensors_steps():
    architecture, shapes = learned.get("whitened"), {"frozen": (9, 9), "w": (3, 3)}
    optimizer = architecture.opt_fn(random_theta(architecture))
    params, grads = random_tree(shapes), random_tree(shapes, 1, (5,))
    grads["frozen"][:] = 0
    alone = trajectory(optimizer, {"w": params["w"]}, {"w": grads["w"]})
    assert_close(trajectory(optimizer, params, grads)["w"], alone["w"], 1e-4, 1e-5)


def test_steps_after_the_end_of_a_short_run_are_small():
    params, grads = random_tree({"w": (6, 5)})["w"], random_tree({"w": (6, 5)}, 1, (9,))["w"]
    path = trajectory(untrained(), params, grads, 1)
    assert 0 < np.diff(path, axis=0).std() < 0.02 * params.std()


def test_an_outputs_first_matrix_is_found_without_a_layout():
    params, grads = random_tree({"w": (5, 3)}), random_tree({"w": (5, 3)}, 1, (4,))
    as_in_equinox = ({"weight": tree["w"].mT} for tree in (params, grads))
    found = trajectory(untrained(), *as_in_equinox)["weight"].mT
    assert_close(found, trajectory(untrained(), params, grads)["w"])


def test_an_embedding_of_one_row_leaves_the_vectors_their_own_variances():
    params = {"a": jnp.ones((1, 4)), "b": jnp.ones(4)}
    state = jax.eval_shape(untrained().as_optax(10, Layout(embeddings="a")).init, params)
    assert {x.shape[-1] for x in jax.tree.leaves(state.rule.statistics)} == {4}


@pytest.mark.parametrize(
    ("shape", "floats"),
    [((1024, 1024), 3), ((4096, 1024), 3), ((256, 1024), 2.25), ((9000, 32), 3)],
)
def test_the_state_is_at_most_three_floats_a_parameter(shape, floats):
    params = jax.ShapeDtypeStruct(shape, "float32")
    state = jax.eval_shape(untrained().as_optax(10).init, params)
    assert trees.nbytes(state) / trees.nbytes(params) == pytest.approx(floats, abs=0.01)


@pytest.mark.parametrize(("name", "layout"), [("rows", Layout(embeddings="rows")), ("embed", None)])
def test_an_embedding_has_two(name, layout):
    params = {name: jax.ShapeDtypeStruct((50_000, 64), "float32")}
    state = jax.eval_shape(untrained().as_optax(10, layout).init, params)
    assert trees.nbytes(state) / trees.nbytes(params) == pytest.approx(2 + 1 / 64, abs=1e-3)


@pytest.mark.parametrize(
    ("draw", "vector", "guess"),
    [("normal", 0.0, 0), ("uniform", "random", 0), ("normal", "random", 1)],
    ids=["fresh from Flax", "fresh from PyTorch", "trained"],
)
def test_fine_tuning_is_guessed_from_the_weights_unless_it_is_stated(draw, vector, guess):
    rng = np.random.default_rng(0)
    w = rng.normal(size=(32, 32)) if draw == "normal" else rng.uniform(-1, 1, (32, 32))
    b = rng.normal(size=32) if vector == "random" else np.zeros(32)
    params = {"b": np.float32(b), "w": np.float32(w)}
    for stated, expected in [(None, guess), (not guess, 1 - guess)]:
        state = jax.jit(untrained(fine_tuning=stated).as_optax(10).init)(params)
        assert memory_of(state).fine_tuning == expected


@pytest.mark.parametrize(
    ("names", "stated", "expected"),
    [
        ("wv", {"epochs": 0.5, "fine_tuning": False}, {"plentiful": 1}),
        ("wv", {"epochs": 2, "fine_tuning": False}, {"plentiful": 0.5, "scarce": 0.5}),
        ("wv", {"epochs": 30, "fine_tuning": False}, {"scarce": 1}),
        ("wv", {"fine_tuning": False}, {"unknown": 1}),
        ("wv", {"epochs": 30}, {"tuned": 1}),
        ("ab", {}, {"adapted": 1}),
        ("ab", {"fine_tuning": False}, {"unknown": 1}),
        ("abwv", {}, {"adapted": 1}),  # beside the frozen model
    ],
)
def test_the_regime_follows_from_the_facts_and_the_first_weights(names, stated, expected):
    shapes = {"w": (32, 32), "v": (32,), "a": (32, 2), "b": (2, 32)}
    params = {k: x * (k != "b") for k, x in random_tree({k: shapes[k] for k in names}).items()}
    grads = {k: np.full_like(x, k in names[:2]) for k, x in params.items()}
    optimizer = untrained(**stated)
    state = jax.jit(lambda: optimizer.update(optimizer.init(params, num_steps=9), grads))()
    regimes = memory_of(state).regimes
    assert {k: float(x) for k, x in regimes._asdict().items() if x} == pytest.approx(expected)


def test_a_regime_has_its_own_readout():
    architecture = learned.get("whitened")
    theta = jax.tree.map(np.array, architecture.init(KEY))
    theta["scarce"]["w"][0, 0] = np.log(3)  # from the constant to the rate
    params, grads = {"b": np.zeros(3, "float32")}, random_tree({"b": (3,)}, 1, (1,))

    def first_step(epochs):
        optimizer = learned.get("whitened", epochs=epochs).opt_fn(theta)
        return trajectory(optimizer, params, grads, 100)["b"]

    assert_close(first_step(1), trajectory(untrained(), params, grads, 100)["b"])
    assert_close(first_step(4), 3 * first_step(1))


def test_sharpness_goes_from_keeping_the_singular_values_to_levelling_them():
    matrix = np.diag(np.float32([1, 0.5, 0.1]))
    blunt, sharp = (np.diag(orthogonalize_whitened(matrix, 3, np.float32(s))) for s in (1e-3, 1))
    assert_close(blunt / blunt[0], np.diag(matrix), rtol=1e-3)
    assert_close(sharp, np.ones(3), atol=0.03)


def forty_rows():
    return tasks.from_arrays(
        init=lambda key: jnp.zeros(2),
        loss=lambda params, batch, key: jnp.mean((params[None] - batch) ** 2),
        data=np.ones((40, 2), "float32"),
        batch_size=8,
        fine_tuning=True,
    )


def test_a_task_states_its_facts_through_a_wrapper_and_the_user_overrides_them():
    task = forty_rows()

    def known(optimizer):
        memory = memory_of(jax.jit(lambda: inner.start(task, optimizer, task.init(KEY), 15))())
        return float(memory.epochs), float(memory.fine_tuning)

    assert known(baselines.ZeroNans(untrained())) == (3, 1)
    assert known(untrained(epochs=7, fine_tuning=False)) == (7, 0)
    assert memory_of(untrained().init(jnp.zeros(2), num_steps=15)).epochs == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("error:In meta-training")
def test_weights_that_never_met_unknown_epochs_assume_those_of_their_task(tmp_path):
    task, params = forty_rows(), jnp.zeros(2)
    run = train(out=tmp_path, optimizer="whitened", tasks=task, pairs=1, outer_steps=1, **PLAIN)
    for optimizer in run.optimizer, baselines.ZeroNans(load(tmp_path)):
        with pytest.warns(UserWarning, match="always told the run's epochs"):
            memory = memory_of(jax.jit(optimizer.as_optax(10).init)(params))
        assert (memory.epochs, memory.fine_tuning) == (2, 1)
    jax.eval_shape(load(tmp_path, epochs=2).as_optax(10).init, params)
    jax.eval_shape(lambda: inner.start(task, run.optimizer, task.init(KEY), 10))


@pytest.mark.slow
def test_meta_training_moves_only_the_readout_of_the_regime_that_it_meets(tmp_path):
    keys = {"tasks": forty_rows(), "estimator": "full_es", "pairs": 2, "outer_steps": 2}
    theta = train(out=tmp_path, optimizer="whitened", **PLAIN | keys).theta
    assert theta["tuned"]["w"].all()
    assert not any(theta[x]["w"].any() for x in ("plentiful", "scarce", "unknown", "adapted"))


@pytest.mark.parametrize(
    ("optimizer", "task", "expected"),
    [
        ("whitened", "plentiful_low_rank:varied=false", True),
        ("whitened", "plentiful_low_rank", False),  # some members do not tell
        ("whitened:epochs=3", "plentiful_low_rank:varied=false", False),
        ("learnable_sgd", "plentiful_low_rank:varied=false", False),
    ],
)
def test_which_runs_always_tell_the_epochs(optimizer, task, expected):
    built = problem.build(None, {"optimizer": optimizer, "tasks": task})
    assert ("epochs_per_step" in folder._facts_always_stated(built)) == expected


def test_the_epochs_reach_the_step_only_through_the_network():
    params, grads = random_tree({"w": (3, 3)}), random_tree({"w": (3, 3)}, 1, steps=(2,))

    def differ(network):
        few, many = (learned.get("whitened", network=network, epochs=n) for n in (1, 50))
        ends = [trajectory(a.opt_fn(random_theta(a)), params, grads)["w"] for a in (few, many)]
        return not np.allclose(*ends, atol=1e-4)

    assert differ(network=True) and not differ(network=False)


@pytest.mark.parametrize("options", [{"epochs": 0}, {"epochs": "many"}, {"fine_tuning": "yes"}])
def test_a_fact_that_makes_no_sense_is_refused(options):
    with pytest.raises(MetaoptError, match=next(iter(options))):
        learned.get("whitened", **options)
