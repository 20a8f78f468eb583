"""The real suites. Tests of their data skip where it is not installed."""

import dataclasses
import functools
import gzip
import hashlib

import jax
import numpy as np
import pytest

from metaopt import MetaoptError, layout, tasks
from metaopt.tasks import catalog, checks
from metaopt.tasks.real import models, sources, text, transformers

KEY = jax.random.key(0)
# The digest of the data, and the epochs that the budget makes.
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
}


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


@pytest.mark.slow
def test_the_tasks_are_the_same_everywhere():
    assert list(KNOWN) == [*catalog.SUITES["real_valid"], *catalog.SUITES["real_test"]]
    for name, (digest, epochs) in KNOWN.items():
        family = installed(name)
        assert family.data_digest()[:12] == digest, name
        rows = len(family.data["train"]["x"])
        assert family.num_steps * family.batch_size / rows == pytest.approx(epochs, abs=0.01)
        assert checks.count_parameters(family) == catalog.PARAMETERS[name]
        checks.check_shapes(family)
        params, _ = jax.eval_shape(family.representative().init, KEY)
        roles = {view.role for view in layout.read(family.layout, params)}
        assert bool(roles & {"embedding", "head"}) != name.endswith("lora"), name


def test_the_suites_share_no_data():
    def data(*suites):
        families = [family for suite in suites for family in tasks.suite(suite)]
        named = [f.dataset.name for f in families if hasattr(f, "dataset")]
        return {*named, *(f.data_name for f in families if hasattr(f, "data_name"))}

    groups = data("real_valid"), data("real_test"), data("meta_train", "meta_valid")
    assert len(set.union(*groups)) == sum(map(len, groups))


@pytest.mark.slow
def test_the_published_models_give_what_hugging_faces_code_gives():
    pythia, bert = installed("pythia_lora").model, installed("bert_lora").model

    def log_chances(model, tokens):
        logits = jax.jit(functools.partial(model.logits, model))(model.weights, np.array([tokens]))
        return np.asarray(jax.nn.log_softmax(logits[0]))

    tokens = text.neox_tokens(["The quick brown fox jumps over the lazy dog."])
    chances = log_chances(pythia, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    assert chances.mean() == pytest.approx(-6.0238, abs=0.01)
    tokenizer = text.bert_tokenizer()
    padded = tokenizer.encode("The capital of France is [MASK].").ids + [text.BERT_PAD] * 3
    paris = log_chances(bert, padded)[tokenizer.token_to_id("paris")]
    assert paris == pytest.approx(-5.5546, abs=1e-3)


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


def test_the_spectrum_of_a_tone_peaks_at_its_frequency():
    tone = np.sin(2 * np.pi * 10 * np.arange(256) / 128, dtype=np.float32)
    spectrum = np.asarray(models._spectrum(tone[None]))
    assert spectrum.shape == (3, 1, 65) and (spectrum.argmax(-1) == 10).all()
    assert spectrum.max() == pytest.approx((np.hanning(128).sum() / 2) ** 0.3, rel=1e-3)


def test_scale_enlarges_a_task_within_its_regime():
    gpt, ames = tasks.get("webster_gpt", scale=8), tasks.get("ames_mlp", scale=8)
    assert (gpt.width, gpt.batch_size, gpt.num_steps) == (8, 64, 2000)
    assert (ames.width, ames.batch_size, ames.num_steps) == (8, 128, 300)
    assert tasks.suite("real_valid", scale=4)[-1].model is transformers.BERT_BASE
    with pytest.raises(MetaoptError, match="scale"):
        tasks.get("ames_mlp", scale=0.5)
    with pytest.raises(MetaoptError, match="scale"):
        tasks.get("digits_mlp", scale=2)
    assert dataclasses.replace(gpt, batch_size=2).representative().layout is gpt.layout


def test_missing_or_other_data_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("METAOPT_DATA", str(tmp_path))
    words, checksum = sources.DebianData("words", "/nowhere"), hashlib.sha256(b"a b").hexdigest()
    with pytest.raises(MetaoptError, match="apt install words"):
        words.read("list.gz", checksum)
    (tmp_path / "words").mkdir()
    for content, complaint in [(gzip.compress(b"a c"), "checksum"), (b"a b", "Cannot read")]:
        (tmp_path / "words/list.gz").write_bytes(content)
        with pytest.raises(MetaoptError, match=complaint):
            words.read("list.gz", checksum)
    (tmp_path / "words/list.gz").write_bytes(gzip.compress(b"a b"))
    assert words.read("list.gz", checksum) == b"a b"
    with pytest.raises(MetaoptError, match="`real` extra"):
        sources.PackageFile("no-such-package", "table.csv", checksum).read()
