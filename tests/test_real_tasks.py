"""The real suites, the ladder and the published settings. A test skips if its data is missing."""

import dataclasses
import functools
import random
import runpy

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT

from metaopt import MetaoptError, baselines, layout, tasks
from metaopt._run import inner
from metaopt.tasks import catalog, checks, evaluation, layers
from metaopt.tasks.real import catalog as real
from metaopt.tasks.real import (
    environments,
    images,
    mnist1d,
    models,
    molecules,
    physics,
    policy_gradient,
    sources,
    text,
    transformers,
)

KEY = jax.random.key(0)
# These are the digest of each task's data, and the epochs that its budget makes.
KNOWN = {
    "wordnet_gpt": ("f136c8ced685", 0.06),
    "mnist_convnet": ("a5cdb91ebcc0", 12.8),
    "movielens_factors": ("8b7422e73f0a", 11.06),
    "bert_full": ("d408caee25f9", 3.12),
    "bert_lora": ("d408caee25f9", 3.12),
    "webster_gpt": ("dc9a33e64768", 0.53),
    "fashion_resnet": ("16607dc6de03", 0.3),
    "speech_gru": ("928687d98f32", 0.94),
    "fashion_low_rank": ("d3ee5a241795", 0.71),
    "fashion_vit": ("4ccd006b07ab", 16.0),
    "ames_mlp": ("94453d5d19c1", 22.2),
    "pythia_full": ("8fff8f36226f", 0.25),
    "pythia_lora": ("8fff8f36226f", 0.25),
    "fashion_augmented": ("08c0251f4b40", 64.0),
    "fashion_flow": ("08c0251f4b40", 19.2),
    "fashion_simclr": ("9567baf04341", 9.6),
    "kovasznay_pinn": ("6ed6ded13d66", 156.25),
    "cart_pole_a2c": ("f32816963b90", 1.0),
    "wordnet_long": ("f136c8ced685", 0.48),
    "wordnet_large_batch": ("f136c8ced685", 0.41),
    "foldoc_llama": ("a93359ee5f89", 0.32),
    "genders_convnet": ("50c71112b31a", 17.07),
    "minilm_head": ("e97f5122e1f2", 0.45),
    "glyphs_augmented": ("d5daa857322d", 64.0),
    "glyphs_diffusion": ("557838f2acdc", 20.0),
    "smiles_masked": ("30c27a8cbaa7", 6.75),
    "silicon_schnet": ("ee3d8fd3b503", 17.58),
    "snake_a2c": ("f32816963b90", 1.0),
    "german_long": ("80a480335385", 0.16),
    "flights_large_batch": ("2044f0e06e2a", 25.03),
    "cmudict_seq2seq": ("d0691d2b39cc", 0.68),
    "nci_graphs": ("ca21cecb84f0", 78.28),
    "ladder_centre": ("5a90663a7d0a", 0.01),
    "distilbert_full": ("2fc12f37ddfa", 0.16),
    "distilgpt2_full": ("952709cfb500", 0.07),
    "shakespeare_nanogpt": ("53270019dc00", 1.53),
    "mnist1d_linear": ("3b192846322b", 200.0),
    "mnist1d_mlp": ("3b192846322b", 200.0),
    "mnist1d_cnn": ("3b192846322b", 200.0),
    "mnist1d_gru": ("3b192846322b", 200.0),
}
OTHER_RUNGS = set(catalog.SUITES["ladder"]) - {"ladder_centre"}


@functools.cache
def installed(name):
    family = tasks.get(name)
    try:
        tasks.describe(family)
    except MetaoptError as error:
        if "checksum" in str(error):
            raise
        pytest.skip(str(error))
    return family


def trained(task, optimizer, steps):
    """The scores on one validation batch before and after training, and the training losses."""

    def run(data):
        def step(state, key):
            return inner.train_step(task, optimizer, state, data, inner.step_keys(key))

        first = inner.start(task, optimizer, task.init(KEY), steps)
        last, losses = jax.lax.scan(step, first, jax.random.split(KEY, steps))
        both = jax.tree.map(lambda *x: jnp.stack(x), first.params, last.params)
        batch = task.batch(data, KEY, "valid")
        return jax.lax.map(
            lambda p: inner.evaluate(task, p, last.model_state, batch, KEY), both
        ), losses

    return jax.jit(run)(task.data)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in real.TASKS if name not in OTHER_RUNGS])
def test_a_task_is_the_same_everywhere(name):
    family, (digest, epochs) = installed(name), KNOWN[name]
    task = family.representative()
    assert family.data_digest()[:12] == digest
    assert task.facts(task.num_steps).epochs == pytest.approx(epochs, abs=0.01)
    assert task.facts(1).fine_tuning == hasattr(family, "about")
    assert checks.count_parameters(family) == catalog.PARAMETERS[name]
    checks.check_shapes(family)
    assert evaluation.row_batches(task, family.data, "valid")
    params, _ = jax.eval_shape(task.init, KEY)
    family.layout.check(params)
    roles = {view.role for view in layout.read(family.layout, params)}
    assert bool(roles & {"embedding", "head"}) != name.endswith("lora")


def test_the_first_versions_keep_their_tasks():
    old = list(KNOWN)[:13]
    for version in ("", "@1"):
        assert [task.name for task in tasks.suite(f"real_valid{version}")] == old[:5]
        assert [task.name for task in tasks.suite(f"real_test{version}")] == old[5:]
    assert [task.name for task in tasks.suite("real_valid@2")][:13] == old


def test_the_suites_share_no_data_and_no_model():
    def used(*suites):
        pairs = [catalog.sources(name) for suite in suites for name in catalog.VERSIONS[suite]]
        return {data for data, _ in pairs} - {"none"}, {model for _, model in pairs}

    others = [suite for suite in catalog.VERSIONS if suite != "real_test@2"]
    for ours, theirs in zip(used("real_test@2"), used(*others), strict=True):
        assert ours and not ours & theirs
    groups = [
        used(*s)[0] for s in (["real_valid@1"], ["real_test@1"], ["meta_train@1", "meta_valid@1"])
    ]
    assert len(set.union(*groups)) == sum(map(len, groups))
    assert not used("real_valid@2")[0] & used("meta_train@1", "meta_train@2", "meta_valid@1")[0]


def test_each_suite_covers_every_kind():
    valid, test = (set(catalog.VERSIONS[f"real_{name}@2"]) for name in ("valid", "test"))
    assert sorted(sum(real.KINDS.values(), ())) == sorted(valid | test)
    assert all(test & set(names) for names in real.KINDS.values())
    assert sum(not valid & set(names) for names in real.KINDS.values()) == 2
    assert all(tasks.get(name).num_steps >= 10_000 for name in real.KINDS["long run"])


def test_the_ladder_varies_one_thing_at_a_time():
    fields = {"width": "size", "depth": "depth", "batch": "batch_size", "steps": "num_steps"}
    centre, *rungs = ladder = tasks.suite("ladder")
    for rung in rungs:
        ((axis, place),) = rung.scale_axes.items()
        moved = dataclasses.replace(centre, name=rung.name, axes=(axis,), **{fields[axis]: place})
        assert rung == moved and place != centre.scale_axes[axis]
        n = rung.size
        size = (96 + 32 + 1) * n + rung.depth * (12 * n * n + 2 * n)
        assert size == catalog.PARAMETERS[rung.name]
    places = {axis: [t.scale_axes[axis] for t in ladder if axis in t.axes] for axis in fields}
    assert [max(x) / min(x) for x in places.values()] == [16, 8, 64, 100]


@pytest.mark.slow
def test_nanogpt_scores_each_character_once_and_sees_no_later_one():
    stream = np.arange(90, dtype=np.int8)
    task = dataclasses.replace(
        tasks.get("ladder_depth_1"), load=lambda: {"train": stream}, context=8, size=16
    )
    rows = task.batch_of(task.data, np.arange(task.num_rows("train")), "train")
    assert rows["y"].ravel().tolist() == list(range(1, 89)) and (rows["x"] == rows["y"] - 1).all()
    drawn = dataclasses.replace(task, batch_size=2000).batch(task.data, KEY)
    assert set(np.asarray(drawn["x"][:, 0])) == set(range(82)) and drawn["y"].max() == 89
    tokens = np.array([[1, 2, 3, 4], [1, 2, 9, 4]])
    a, b = jax.jit(lambda: transformers.gpt_logits(task.init(KEY)[0], tokens, 1, 1))()
    assert np.isclose(a, b, atol=1e-7).all(-1).tolist() == [True, True, False, False]


def outputs(name, tokens):
    model = installed(name).model
    return jax.jit(functools.partial(model.outputs, model))(model.weights, np.array([tokens]))[0]


def capital_of_france():
    tokenizer = text.bert_tokenizer()
    padded = tokenizer.encode("The capital of France is [MASK].").ids + [text.BERT_PAD] * 3
    return padded, tokenizer.token_to_id("paris")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokenize", "expected"),
    [("pythia_lora", text.neox_tokens, -6.0238), ("distilgpt2_full", text.gpt2_tokens, -5.8550)],
)
def test_a_decoder_gives_what_hugging_faces_code_gives(name, tokenize, expected):
    installed(name)
    tokens = tokenize(["The quick brown fox jumps over the lazy dog."])
    chances = np.asarray(jax.nn.log_softmax(outputs(name, tokens)))
    assert chances[np.arange(len(tokens) - 1), tokens[1:]].mean() == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"), [("bert_lora", -5.5546), ("distilbert_full", -2.4513)]
)
def test_an_encoder_gives_what_hugging_faces_code_gives(name, expected):
    installed(name)
    tokens, paris = capital_of_france()
    assert jax.nn.log_softmax(outputs(name, tokens))[paris] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_minilm_gives_what_hugging_faces_code_gives_with_fewer_tokens_too():
    task = installed("minilm_head")
    embedding = outputs(task.name, capital_of_france()[0])
    np.testing.assert_allclose(embedding[:4], [-0.00129, 0.07115, 0.37535, -0.29315], atol=1e-4)
    params, frozen = task.init(KEY)
    assert {name.split(".")[3] for name in params if ".layer." in name} == {"4", "5"}
    cut = jax.jit(functools.partial(task.model.outputs, task.model))(
        params | frozen, task.data["test"]["x"][:1]
    )
    np.testing.assert_allclose(cut[0], outputs(task.name, task.load()["test"]["x"][0]), atol=1e-5)


@pytest.mark.slow
def test_lora_starts_as_the_published_model_and_merges_into_it():
    full, lora = installed("bert_full"), installed("bert_lora")
    batch = full.batch(full.data, KEY, "old")
    compiled = jax.jit(lambda params, state: full.loss(params, state, batch, KEY)[0])

    def loss(params, state):
        return float(compiled(params, state))

    (weights, _), (adapters, frozen) = full.init(KEY), lora.init(KEY)
    start = loss(weights, None)
    assert loss(adapters, frozen) == pytest.approx(start) and start < 0.7 * np.log(3072)
    at = "bert.encoder.layer.1.intermediate.dense"
    adapters[f"{at}.lora_B.weight"] = b = np.random.default_rng(0).normal(size=(512, 8)) / 3
    weights[f"{at}.weight"] += b @ adapters[f"{at}.lora_A.weight"]
    assert loss(adapters, frozen) == pytest.approx(loss(weights, None), rel=1e-5)
    assert abs(loss(weights, None) - start) > 0.1


@pytest.mark.slow
def test_mnist_1d_gives_a_published_accuracy_and_leaves_the_global_generators_alone():
    expected = np.random.get_state()[1].tolist(), random.getstate()
    script = runpy.run_path(str(ROOT / "scripts/reproduce_published.py"))
    mnist1d._load.cache_clear()
    installed("mnist1d_linear")
    mnist1d.DATASET.load()
    assert (np.random.get_state()[1].tolist(), random.getstate()) == expected
    assert script["scores"]("mnist1d_linear", seeds=1) == [pytest.approx(0.32, abs=0.025)]
    assert list(script["SETTINGS"]) == list(catalog.SUITES["reproductions"])


@pytest.mark.parametrize(
    ("name", "changed"),
    [("foldoc_llama", np.s_[1, 2]), ("cmudict_seq2seq", np.s_[1, 1, 2])],
    ids=["llama", "seq2seq"],
)
@pytest.mark.slow
def test_a_decoder_sees_no_later_symbol(name, changed):
    family = tasks.get(name)
    x = np.ones((2, *family.dataset.shape), np.int32)
    x[changed] = 5
    context = layers.Context(family.dataset.outputs, jax.nn.relu, False, 0.25)
    apply = hk.transform_with_state(lambda: family.model(x, context)).apply
    task = dataclasses.replace(family, width=0.25).representative()
    a, b = jax.jit(lambda: apply(*task.init(KEY), KEY)[0])()
    assert np.isclose(a, b, atol=1e-5).all(-1)[:4].tolist() == [True, True, False, False]


def test_the_spectrum_of_a_tone_peaks_at_its_frequency():
    tone = np.sin(2 * np.pi * 10 * np.arange(256) / 128, dtype=np.float32)
    spectrum = np.asarray(models._spectrum(tone[None]))
    assert spectrum.shape == (3, 1, 65) and (spectrum.argmax(-1) == 10).all()
    assert spectrum.max() == pytest.approx((np.hanning(128).sum() / 2) ** 0.3, rel=1e-3)


def test_a_crop_shifts_mirrors_and_zooms():
    x = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1).repeat(3, 0)
    zoom = np.array([[1, 1, 0.5], [1, -1, 1]], np.float32)
    shift = np.array([[1, 0, 0], [0, 0, 0]], np.float32)
    shifted, mirrored, zoomed = np.asarray(jax.jit(images.crop)(x, zoom, shift))[..., 0]
    assert shifted.tolist() == [[3, 4, 5], [6, 7, 8], [0, 0, 0]]
    assert mirrored[0].tolist() == [2, 1, 0] and zoomed[:, 0].tolist() == [1.5, 3, 4.5]


def test_the_contrastive_loss_pairs_the_two_views_of_an_image():
    views = np.tile(np.eye(3, dtype=np.float32), (2, 1))
    loss, metrics = images.contrastive_loss(views @ views.T - 1e9 * np.eye(6, dtype="f4"), None)
    assert loss == pytest.approx(np.log(np.e + 4) - 1) and metrics["accuracy"] == 1


def test_the_exact_flow_has_no_residual_and_another_has_its_known_one():
    inside, edge = physics.kovasznay_points(64).load()["train"]["x"].swapaxes(0, 1)
    residuals = jax.jit(physics.navier_stokes_residuals, static_argnums=0)
    assert np.abs(residuals(physics.kovasznay_flow, inside)).max() < 1e-4
    x, y = inside.T
    found = residuals(lambda p: jnp.stack([p[:, 1] ** 2, p[:, 1], 3 * p[:, 0]], -1), inside)
    np.testing.assert_allclose(found.T, [2 * y**2 + 3 - 2 / 40, y, 1 + 0 * x], atol=1e-5)
    sides = np.stack([edge[:, 0] == -0.5, edge[:, 0] == 1, edge[:, 1] == -0.5, edge[:, 1] == 1.5])
    assert sides.sum(1).tolist() == [16] * 4


def test_silicon_has_its_known_energies():
    bond = 2 ** (1 / 6)
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) * bond / 3**0.5
    tetrahedron = np.vstack([corners, np.zeros((1, 3))])
    triangle = np.vstack([np.eye(3) * bond / 2**0.5, [[9, 9, 9], [-9, 0, 0]]])
    clusters = np.stack([tetrahedron, triangle], dtype=np.float32)
    bending = 3 * 21 * np.exp(2.4 / (bond - 1.8)) * (1 / 2 + 1 / 3) ** 2
    np.testing.assert_allclose(jax.jit(physics.stillinger_weber)(clusters), [-4, bending - 3], 1e-5)
    forces = jax.jit(jax.grad(lambda x: physics.stillinger_weber(x).sum()))(clusters[:1])
    assert np.abs(forces).max() < 1e-4


def test_a_smiles_string_becomes_its_graph():
    expected = np.diag([1, 1, 2, 1, 3, 7])  # C, C, N, C, O and Cl
    for a, b, order in [(0, 1, 1), (1, 2, 1), (2, 0, 2), (1, 3, 1), (3, 4, 2), (3, 5, 1)]:
        expected[a, b] = expected[b, a] = order
    matrix = molecules.graph("C=1C(N1)C(=O)Cl")
    assert (matrix[:6, :6] == expected).all() and matrix.sum() == expected.sum()
    assert all(molecules.graph(string) is None for string in ("CC.O", "C[Hg]C", "C" * 25))


def test_the_pole_obeys_newtons_laws():
    """The energy changes by the force's power, and the momentum by the force."""
    cart = environments.SwingUp()

    def energy_and_momentum(state):
        _, angle, speed, spin = state
        swing = 0.1 * 0.5 * spin * jnp.cos(angle)
        kinetic = 1.1 * speed**2 / 2 + speed * swing + 0.1 * (1 / 3) * spin**2 / 2
        return jnp.stack([kinetic + 0.1 * 9.8 * 0.5 * jnp.cos(angle), 1.1 * speed + swing])

    @jax.jit
    def changes(state):
        rates = jnp.concatenate([state[2:], cart.accelerations(state, 3.0)])
        return jax.jvp(energy_and_momentum, (state,), (rates,))[1]

    np.testing.assert_allclose(changes(jnp.array([0.3, 2.0, -0.5, 4.0])), [-1.5, 3.0], 1e-5)
    states = jnp.array([[0, 0, 0, 0], [0, np.pi, 0, 0], [2.39, 0, 1, 0]])
    _, rewards, ended = jax.jit(jax.vmap(lambda s: cart.step(s, jnp.zeros(1), KEY)))(states)
    np.testing.assert_allclose(rewards, [1, 0, 0], atol=1e-6)
    assert ended.tolist() == [False, False, True]


def test_the_snake_eats_grows_and_bites_itself():
    snake, (up, down, left, right) = environments.Snake(), range(4)
    body, fruit = np.zeros((7, 7), np.int32), np.zeros((7, 7), bool)
    body[3, 1:4], fruit[3, 4] = (1, 2, 3), True
    step = jax.jit(lambda board, action: snake.step(board, action, KEY))
    board, reward, ended = step(environments.Board(body, fruit), right)
    assert board.body[3].tolist() == [1, 2, 3, 4, 0, 0, 0] and (reward, ended) == (1, False)
    assert board.fruit.sum() == 1 and not (board.fruit & (board.body > 0)).any()
    assert step(board, left)[2]
    board = board._replace(fruit=np.zeros((7, 7), bool))
    for action in (up, left, down, right):  # It follows its tail, which just makes room.
        board, reward, ended = step(board, action)
        assert (reward, ended, (board.body > 0).sum()) == (0, False, 4)


def test_advantages_stop_at_the_end_of_an_episode():
    rewards, values = np.array([[1.0], [2.0], [3.0]]), np.array([[0.5], [1.0], [4.0], [2.0]])
    found = policy_gradient.advantages(rewards, values, np.array([[False], [True], [False]]))
    expected = [1 + 0.97 - 0.5 + 0.9 * 0.97 * (2 - 1), 2 - 1, 3 + 0.97 * 2 - 4]
    np.testing.assert_allclose(found[:, 0], expected, 1e-5)


class Corridor:
    """Each step earns 1. The second action ends the episode."""

    name = about = "corridor"
    actions, is_continuous, horizon, good_return = 2, False, 10, 10.0

    def reset(self, key):
        return jnp.zeros(())

    def observe(self, state):
        return jnp.ones(1)

    def step(self, state, action, key):
        return state, jnp.ones(()), action == 1


@pytest.mark.slow
def test_the_actor_critic_reports_the_true_return_and_learns_the_best_policy():
    task = policy_gradient.PolicyGradient(Corridor(), size=8, batch_size=512, num_steps=60)
    scores, losses = trained(task, baselines.AdamW(0.03), task.num_steps)
    np.testing.assert_allclose(scores["return"], [2, 10], atol=0.15)
    np.testing.assert_array_equal(scores["loss"], -scores["return"])
    assert losses[-1] == pytest.approx(-10, abs=0.15)


@pytest.mark.slow
def test_the_worked_example_of_reinforcement_learning_learns():
    (task,) = tasks.from_spec(f"{ROOT}/tasks/policy_gradient.py:task")
    scores, losses = trained(task, baselines.AdamW(0.01), task.num_steps)
    assert scores["return"][0] < -20 and scores["return"][1] > 40 and losses[0] > 0 > losses[-1]


def test_scale_enlarges_a_task_within_its_regime():
    gpt, ames = tasks.get("webster_gpt", scale=8), tasks.get("ames_mlp", scale=8)
    assert (gpt.width, gpt.batch_size, gpt.num_steps) == (8, 64, 2000)
    assert (ames.width, ames.batch_size, ames.num_steps) == (8, 128, 300)
    assert tasks.suite("real_valid", scale=4)[-1].model is transformers.BERT_BASE
    assert len(tasks.suite("real_test@2", scale=2)) == 12
    with pytest.raises(MetaoptError, match="scale"):
        tasks.get("ames_mlp", scale=0.5)
    for name in ("digits_mlp", "ladder_centre"):
        with pytest.raises(MetaoptError, match="scale"):
            tasks.get(name, scale=2)
    assert dataclasses.replace(gpt, batch_size=2).representative().layout is gpt.layout


def test_a_missing_package_is_named_with_the_remedy():
    with pytest.raises(MetaoptError, match="`real` extra"):
        sources.PackageFile("no-such-package", "table.csv", "0").read()
