"""Learned architectures against published trajectories and known answers."""

import subprocess
import sys

import flax.serialization
import jax
import numpy as np
import optax
import pytest
from helpers import DATA, assert_close, random_theta, random_tree, trajectory

import metaopt
from metaopt import MetaoptError, learned
from metaopt._rules import buckets, newton_schulz
from metaopt._util import trees
from metaopt._util.names import settings
from metaopt.learned.eigen.basis import Side, Statistics

REFERENCE = DATA / "reference"


@pytest.mark.parametrize(
    "name", ["mlp", "adafac_mlp", "rnn_mlp", "nn_adam", "velo", "celo", "celo2"]
)
@pytest.mark.parametrize("route", ["auto", pytest.param("accelerator", marks=pytest.mark.slow)])
def test_matches_the_published_trajectory(name, route, tmp_path, monkeypatch):
    monkeypatch.setenv("METAOPT_ROUTE", route)
    learned.import_weights(REFERENCE / f"{name}.msgpack", name, tmp_path / "w.safetensors")
    with np.load(REFERENCE / f"{name}.npz") as stored:
        recorded = dict(stored)
    params, grads = (
        {key.partition("/")[2]: value for key, value in recorded.items() if key.startswith(kind)}
        for kind in ("params/", "grads/")
    )
    start = {key: value[0] for key, value in params.items()}
    optimizer = metaopt.load(tmp_path / "w.safetensors")
    ours = trajectory(optimizer, start, grads, recorded["num_steps"], recorded["loss"])
    for key, theirs in params.items():
        assert abs(ours[key] - theirs[1:]).max() < 1e-3 * abs(theirs - theirs[0]).max(), key


def moves(architecture, shapes, scale=1.0, theta=None, steps=3):
    optimizer = architecture.opt_fn(theta or random_theta(architecture))
    params = jax.tree.map(lambda x: x * np.float32(0.01), random_tree(shapes))
    grads = jax.tree.map(lambda x: x * np.float32(scale), random_tree(shapes, 1, steps=(steps,)))
    return jax.tree.map(
        lambda path, start: path[-1] - start, trajectory(optimizer, params, grads), params
    )


@pytest.mark.parametrize(("steps", "error"), [(2, 0.3), (3, 0.02), (4, 1e-3)])
def test_minimax_iteration_reaches_the_polar_factor(steps, error):
    left, _, right = np.linalg.svd(random_tree({"x": (40, 12)})["x"], full_matrices=False)
    matrix = np.float32(1e5 * left * np.geomspace(1, 0.05, 12) @ right)
    result = jax.jit(newton_schulz.orthogonalize_whitened, static_argnums=1)(matrix, steps)
    assert_close(left.T @ np.asarray(result) @ right.T, np.eye(12), rtol=0, atol=error)


def test_a_refresh_changes_the_basis_and_not_the_momentum():
    gradient = random_tree({"g": (5, 3)})["g"]

    @jax.jit
    def refreshed(g):
        sides = (Side.start(len(x), True, g.dtype).observe(x, 1.0, 1.0) for x in (g, g.T))
        statistics = Statistics(g, g, *sides).refreshed()
        return statistics.rotate_out(statistics.fast), statistics.right.covariance

    momentum, covariance = refreshed(gradient)
    assert_close(momentum, gradient, atol=1e-5)
    assert_close(covariance, np.diag(np.linalg.svd(gradient)[1][::-1] ** 2), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "rotated"),
    [
        ((128, 2), [True, True]),
        ((256, 64), [False, True]),
        ((255, 64), [True, True]),
        ((3, 3, 64, 64), [True, True]),
        ((1000, 2000), [True, False]),
        ((7,), [False, False]),
    ],
)
def test_which_sides_eigen_rotates(shape, rotated):
    transformation = metaopt.pretrained(version=1).as_optax(num_steps=10)
    state = jax.eval_shape(transformation.init, jax.ShapeDtypeStruct(shape, "float32"))
    is_side = lambda node: isinstance(node, Side)  # noqa: E731
    sides = filter(is_side, jax.tree.leaves(state, is_side))
    assert [side.basis is not None for side in sides] == rotated


def test_star_adds_adam_to_the_network():
    architecture = learned.get("adafac_mlp", nominal_step=0.5)
    theta = jax.tree.map(np.zeros_like, random_theta(architecture))
    g = random_tree({"b": (3,)}, 1, steps=(1,))["b"][0]
    expected = -0.5 * 0.037 * g / np.sqrt(0.001 * g**2 + 1e-6)
    assert_close(moves(architecture, {"b": (3,)}, theta=theta, steps=1)["b"], expected, rtol=1e-3)


def test_mulo_divides_hidden_steps_by_the_fan_in():
    shapes = {"first": (4, 3), "middle": (4, 3)}
    plain = moves(learned.get("adafac_mlp"), shapes, steps=1)
    aware = moves(
        learned.get("adafac_mlp", width_aware=True, input_layers="first"), shapes, steps=1
    )
    assert_close(aware, {"first": plain["first"], "middle": plain["middle"] / 4}, 1e-3, 1e-8)


def test_eigen_ignores_the_gradients_scale_and_the_padding_of_vectors():
    architecture, shapes = learned.get("eigen"), {"a": (3,), "w": (3, 3)}
    plain = moves(architecture, shapes, steps=12)
    assert_close(moves(architecture, shapes, scale=2.0**-13, steps=12), plain, 1e-2, 1e-4)
    padded = moves(architecture, shapes | {"z": (9,)}, steps=12)
    assert_close({key: padded[key] for key in shapes}, plain, 1e-2, 1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_pretrained_rests_without_a_gradient_and_keeps_a_nan_to_its_tensor(version):
    shapes = dict.fromkeys(["stops", "frozen", "nan", "sound"], (3, 3))
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(30,))
    grads["stops"][10:], grads["frozen"][:], grads["nan"][5] = 0, 0, np.nan
    path = trajectory(metaopt.pretrained(version=version), params, grads)
    assert (path["frozen"] == params["frozen"]).all()
    assert (path["stops"][9:] == path["stops"][9]).all() and (
        path["stops"][9] != params["stops"]
    ).all()
    assert np.isfinite(path["sound"]).all() and (path["sound"][-1] != path["sound"][-2]).all()


@pytest.mark.parametrize("version", [1, 2])
def test_pretrained_options(version):
    ones, zeros = np.ones((2, 2), "float32"), np.zeros((100, 2, 2), "float32")
    optimizer = metaopt.pretrained(weight_decay=1.0, step_size=0.0, version=version)
    decayed = trajectory(optimizer, ones, zeros)[-1]
    assert_close(decayed, ones / np.e, rtol=0.03)


def test_learnable_adam_from_its_published_layout(tmp_path):
    logs = {"log_lr": 0.1, "one_minus_beta1": 0.2, "one_minus_beta2": 0.3, "log_epsilon": 0.4}
    (tmp_path / "t").write_bytes(
        flax.serialization.to_bytes({k: np.log(np.float32(v)) for k, v in logs.items()})
    )
    learned.import_weights(tmp_path / "t", "learnable_adam", tmp_path / "w")
    adam = metaopt.load(tmp_path / "w")
    assert_close([adam.learning_rate, adam.beta1, adam.beta2, adam.epsilon], [0.1, 0.8, 0.7, 0.4])


def test_import_from_a_hub_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--lopt", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "theta.state").write_bytes(
        (REFERENCE / "velo.msgpack").read_bytes()
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    learned.import_weights("someone/lopt", "velo", tmp_path / "w", mixing_factor=1)
    assert learned.weights.read(tmp_path / "w").architecture == learned.get(
        "velo", lstm_size=16, mlps=4, mixing_factor=1
    )
    with pytest.raises(MetaoptError, match="Cannot get theta"):
        learned.import_weights("someone/absent", "velo", tmp_path / "other")


@pytest.mark.parametrize(
    ("source", "arch", "length", "message"),
    [
        ("mlp", "velo", None, "expected 'ff_mod_stack.*found mlp"),
        ("velo", "celo", None, r"expected shape \(18, 16\) and found shape \(30, 16\)"),
        ("velo", "celo2", None, "found 'lstm_init_state/cell'"),
        ("mlp", "mlp", 3000, "3,000 bytes. is cut"),
    ],
)
def test_import_says_what_it_expected_and_found(source, arch, length, message, tmp_path):
    (tmp_path / "theta").write_bytes((REFERENCE / f"{source}.msgpack").read_bytes()[:length])
    with pytest.raises(MetaoptError, match=message):
        learned.import_weights(tmp_path / "theta", arch, tmp_path / "w")
    assert not (tmp_path / "w").exists()


def test_velo_imports_as_google_stores_it(tmp_path):
    theta = flax.serialization.msgpack_restore((REFERENCE / "velo.msgpack").read_bytes())
    stored = {"params": theta, "gen_id": "a1", "step": 4000}
    (tmp_path / "params").write_bytes(flax.serialization.msgpack_serialize(stored))
    for source in (tmp_path / "params", REFERENCE / "velo.msgpack"):
        learned.import_weights(source, "velo", tmp_path / f"{source.stem}.safetensors")
    assert_close(*(learned.read(tmp_path / f"{n}.safetensors").theta for n in ("params", "velo")))


def test_celo2_as_its_authors_run_it():
    shapes = {"bias": (3,), "embedding": (5, 3), "hidden": (3, 4)}
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(6,))
    theta = random_theta(learned.get("celo2"))
    options = {"schedule": "warmup_cosine", "warmup_fraction": 0.2, "adamw": True}
    ours = learned.get("celo2", learning_rate=0.01, vector_factor=3, weight_decay=0.1, **options)
    rate = optax.warmup_cosine_decay_schedule(0, 0.01, 2, 10)
    unit = learned.get("celo2", learning_rate=1.0, weight_decay=0.1).opt_fn(theta).as_optax()
    rules = {
        "celo2": optax.chain(unit, optax.scale_by_schedule(rate)),
        "adamw": optax.adamw(lambda step: 3 * rate(step), 0.9, 0.95, weight_decay=0.1),
    }
    labels = {"bias": "adamw", "embedding": "adamw", "hidden": "celo2"}
    theirs = metaopt.baselines.OptaxOptimizer(optax.partition(rules, labels))
    assert_close(*(trajectory(opt, params, grads, 10) for opt in (ours.opt_fn(theta), theirs)))


def test_entries_without_a_gradient_rest_but_for_the_decay_that_was_asked_for():
    params, grads = random_tree({"w": (6, 5)})["w"], random_tree({"w": (6, 5)}, 1, (20,))["w"]
    idle = np.tri(6, 5, -2, dtype=bool) | (np.arange(5) == 4)
    grads[:, idle] = 0
    end = trajectory(metaopt.pretrained(version=1), params, grads, 20)[-1]
    assert ((end == params) == idle).all()
    end = trajectory(metaopt.pretrained(weight_decay=1.0, version=1), params, grads, 20)[-1]
    assert_close(end[idle], params[idle] * np.prod(1 - 2 * (1 - np.arange(20) / 20) / 20))


# The others clip.
@pytest.mark.parametrize("name", ["eigen", "whitened", "mlp", "adafac_mlp", "rnn_mlp"])
def test_a_huge_gradient_entry_is_survived(name):
    architecture, shapes = learned.get(name), {"w": (3, 3)}
    optimizer = architecture.opt_fn(random_theta(architecture))
    params, grads, paths = random_tree(shapes), random_tree(shapes, 1, steps=(6,)), []
    for entry in (1e20, 0):
        grads["w"][2, 0, 0] = entry
        paths.append(trajectory(optimizer, params, grads)["w"])
    assert np.isfinite(paths[0]).all() and (paths[0][-1] != paths[0][-2]).any()
    assert name not in ("eigen", "whitened") or (paths[0] == paths[1]).all()


def test_uneven_vectors_are_not_all_padded_to_the_longest(monkeypatch):
    def state_bytes(params):
        return trees.nbytes(jax.eval_shape(metaopt.pretrained().as_optax(10).init, params))

    params = [jax.ShapeDtypeStruct((n,), "float32") for n in (10**6, *[8] * 300)]
    assert state_bytes(params) < 4 * trees.nbytes(params)
    architecture, shapes = learned.get("eigen"), {"a": (2,), "b": (3,), "c": (3,), "d": (40,)}
    pooled = moves(architecture, shapes)
    monkeypatch.setattr(buckets, "_FREE_PADDING", 0)
    assert_close(moves(architecture, shapes), pooled)


def test_the_eigenbasis_stays_orthogonal_when_products_are_rounded_as_on_a_tpu(monkeypatch):
    exact = jax.lax.dot_general
    grads = random_tree({"g": (8, 8)}, steps=(4000,))["g"]

    def rounded(a, b, *arguments, **options):
        a, b = (jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in (a, b))
        return exact(a, b, *arguments, **options)

    tx = metaopt.load("pretrained@1", refresh_every=1).as_optax(len(grads))
    monkeypatch.setattr("jax._src.lax.lax.dot_general", rounded)
    with jax.default_matmul_precision("bfloat16"):  # so that no earlier trace is reused
        step = lambda state, g: (tx.update(g, state, grads[0])[1], None)  # noqa: E731
        state = jax.jit(lambda: jax.lax.scan(step, tx.init(grads[0]), grads)[0])()
    errors = abs(np.linalg.svd(state.rule.statistics[0].left.basis)[1] - 1)
    assert 1e-4 < errors.max() < 0.02


def test_an_added_feature_with_no_weight_changes_nothing():
    class WithSign(learned.AdafacMLP):
        def features(self, entries):
            return [jax.numpy.sign(entries.grad), *super().features(entries)]

    shapes, theta = {"b": (3,), "w": (4, 3)}, random_theta(WithSign())
    first = theta["mlp"]["mlp/~/linear_0"]
    used = moves(WithSign(), shapes, theta=theta)
    first["w"][0] = 0
    unused = moves(WithSign(), shapes, theta=theta)
    first["w"] = first["w"][1:]
    assert_close(unused, moves(learned.AdafacMLP(), shapes, theta=theta), atol=1e-8)
    assert not np.allclose(used["w"], unused["w"], atol=1e-7)


@pytest.mark.parametrize(
    ("version", "rule", "unused"), [(1, "eigen", ("haiku", "msgpack")), (2, "whitened", ())]
)
def test_the_shipped_optimizer_imports_only_what_it_needs(version, rule, unused):
    code = f"import sys, metaopt; metaopt.pretrained(version={version}); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    unwanted = {*unused, "pydantic", "orbax", "metaopt.baselines", "metaopt.tasks"}
    assert f"metaopt.learned.{rule}.rule" in loaded and not loaded & unwanted


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["eigen", "whitened", "mlp", "adafac_mlp", "nn_adam", "velo", "celo2"]
)
def test_zero_options_zero_weights_and_a_run_of_one_step_stay_finite(name):
    small = {"lstm_size": 1, "mlps": 1} if name == "velo" else {}
    usual = settings(learned.get(name))
    edges = {key: 0.0 for key, value in usual.items() if isinstance(value, float)}
    edges |= {key: 1 for key, value in usual.items() if type(value) is int}
    shapes = {"b": (3,), "w": (3, 2)}
    params, grads = trees.zeros(random_tree(shapes)), random_tree(shapes, 1, steps=(4,))
    for options in (small, edges):
        architecture = learned.get(name, **options)
        path = trajectory(architecture.opt_fn(random_theta(architecture)), params, grads, 1)
        assert all(np.isfinite(leaf).all() for leaf in path.values())
