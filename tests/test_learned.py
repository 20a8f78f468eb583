"""Learned architectures against published trajectories, and their fast paths against plain ones."""

import os
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import pytest
from helpers import DATA, ROOT, assert_close, random_theta, random_tree, trajectory

import metaopt
from metaopt import MetaoptError, learned
from metaopt.learned import entrywise_layers, newton_schulz, per_parameter, tensors
from metaopt.learned.eigen.basis import Side, Statistics

REFERENCE = DATA / "reference"
CELO = Path(os.environ.get("CELO_WEIGHTS", ROOT.parent / "shared/reference/celo.msgpack"))


@pytest.mark.parametrize(
    "name", ["mlp", "adafac_mlp", "rnn_mlp", "nn_adam", "velo", "celo", "celo2"]
)
def test_matches_the_published_trajectory(name, tmp_path):
    source = CELO if name == "celo" else REFERENCE / f"{name}.msgpack"
    if not source.exists():
        pytest.skip("CELO_WEIGHTS is not set")
    learned.import_weights(source, name, tmp_path / "w.safetensors")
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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mlp", {}),
        ("adafac_mlp", {"nominal_step": 1e-3}),
        ("adafac_mlp", {"hidden_size": 12}),
        ("rnn_mlp", {"lstm_size": 4, "hidden_size": 12}),
    ],
)
def test_blocks_and_fused_layers_equal_the_plain_computation(name, options, monkeypatch):
    architecture, shapes = learned.get(name, **options), {"k": (2, 11, 7)}
    plain = moves(architecture, shapes)
    monkeypatch.setattr(entrywise_layers, "_SMALL", 4)
    if name == "adafac_mlp":  # its channels have three shapes, which now stay apart
        assert_close(moves(architecture, shapes), plain, rtol=1e-3, atol=1e-7)
    for size in ("_CPU_PRODUCT_BLOCK", "_CPU_SUM_BLOCK", "_ALWAYS_WHOLE"):
        monkeypatch.setattr(per_parameter, size, 45)
    assert_close(moves(architecture, shapes), plain, rtol=1e-3, atol=1e-7)


def test_large_tensors_take_other_routes_to_the_same_step(monkeypatch):
    architecture = learned.get("mlp", hidden_size=4)
    shapes = {"a": (3, 4), "b": (4,), "c": (3, 4), "d": (4,)}
    plain = moves(architecture, shapes)
    monkeypatch.setattr(tensors, "_LARGE", 12)
    monkeypatch.setattr(tensors, "_FILLS_CACHE", 4)
    assert_close(moves(architecture, shapes), plain, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_each_of_many_stacked_tensors_gets_its_own_step(on_cpu, monkeypatch):
    architecture, shapes = learned.get("adafac_mlp"), dict.fromkeys("abcde", (3, 4))
    monkeypatch.setenv("METAOPT_ROUTE", "auto" if on_cpu else "accelerator")
    monkeypatch.setattr(entrywise_layers, "_SMALL", 4)
    optimizer = architecture.opt_fn(random_theta(architecture))
    params, grads = random_tree(shapes), random_tree(shapes, 1)
    step = jax.jit(lambda p, g: optimizer.rule(None).update(g, optimizer.rule(None).init(p), p)[0])
    alone = {name: step(params[name], grads[name]) for name in shapes}
    assert_close(step(params, grads), alone, rtol=1e-3, atol=1e-8)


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
    transformation = metaopt.pretrained().as_optax(num_steps=10)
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


def test_eigen_rests_without_a_gradient_and_keeps_a_nan_to_its_tensor():
    shapes = dict.fromkeys(["stops", "frozen", "nan", "sound"], (3, 3))
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(30,))
    grads["stops"][10:], grads["frozen"][:], grads["nan"][5] = 0, 0, np.nan
    path = trajectory(metaopt.pretrained(), params, grads)
    assert (path["frozen"] == params["frozen"]).all()
    assert (path["stops"][9:] == path["stops"][9]).all() and (
        path["stops"][9] != params["stops"]
    ).all()
    assert np.isfinite(path["sound"]).all() and (path["sound"][-1] != path["sound"][-2]).all()


def test_pretrained_options():
    ones, zeros = np.ones((2, 2), "float32"), np.zeros((100, 2, 2), "float32")
    decayed = trajectory(metaopt.pretrained(weight_decay=1.0, step_size=0.0), ones, zeros)[-1]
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
