"""Readers of SPECs and files: old files keep opening, and bad ones are refused clearly."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from helpers import DATA, assert_close, stored_theta
from hypothesis import given
from hypothesis import strategies as st

import metaopt
from metaopt import MetaoptError, Recipe
from metaopt._config import specs
from metaopt.benchmark import Results
from metaopt.learned import resolve

V1 = DATA / "format_1"
WEIGHTS = (V1 / "run/optimizer.safetensors").read_bytes()
WORDS = st.from_regex(r"x[a-z_]{0,5}", fullmatch=True)
SCALARS = st.one_of(
    st.integers(-(10**9), 10**9), st.floats(allow_nan=False), st.booleans(), st.none(), WORDS
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("formats") / "file"


def test_version_1_run_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    result = metaopt.train(run / "recipe.toml", out=run, outer_steps=6, progress=False)
    assert_close(result.theta, stored_theta(V1 / "continued.safetensors"), 1e-4)


def test_version_1_results_open():
    results = Results.read(V1 / "results.json")
    standing = results.standing("sgd:learning_rate=0.04")
    assert standing.speedup == pytest.approx(2, rel=0.05)
    assert list(standing.wall_clock) == ["bowl.py:task"]


@given(WORDS, st.dictionaries(WORDS, st.one_of(SCALARS, st.tuples(SCALARS, SCALARS)), min_size=1))
def test_a_spec_reads_back(name, options):
    spec = f"{name}:" + ",".join(f"{key}={value}" for key, value in options.items())
    assert specs.parse(spec) == specs.parse(specs.canonical(spec)) == (name, options)


@pytest.mark.parametrize(
    ("written", "label"),
    [("1.10", "1.10"), ("007", "007"), ("'Adam, tuned'", "Adam, tuned"), ("true", "true"),
     ("Bob's", "Bob's"), ('"a (b"', "a (b"), ("(ours)", "(ours)"), ("'a:b=1'", "a:b=1")],
)  # fmt: skip
def test_text_stays_text(written, label):
    spec = specs.canonical(f"adam:label={written},beta1=0.5")
    assert specs.parse(spec).options == {"label": label, "beta1": 0.5}
    assert resolve.optimizer(spec).label == label


def test_an_optimizer_spec_builds():
    tuned, fixed = resolve.optimizer("SGDM:momentum=0.5"), resolve.optimizer("sgd:learning_rate=2")
    assert (tuned.name, tuned.build().momentum, fixed.ready.learning_rate) == ("sgdm", 0.5, 2)
    stored = resolve.optimizer(f"{V1}/run:clip_norm=1")
    assert stored.options == {"clip_norm": 1} and stored.build().name.startswith("ClipBy")


@given(st.text("ab1.:=,()[] '-e/", max_size=20))
def test_any_text_is_a_spec_or_an_error(text):
    try:
        assert specs.parse(text).target in text
    except MetaoptError as error:
        assert str(error)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeffoptimizer = "mlp"\r\npairs = 1000\r\nsigma = 0.001\r\n',
        'optimizer = "MLP"\npairs = 1000.0\nsigma = 1e-3\nprecision = "Highest"\ntasks = "Quick"',
        'Optimizer = " mlp"\nPAIRS = "1e3"\nsigma = "1e-3"',
    ],
)
def test_spellings_of_one_recipe(text, scratch):
    scratch.write_bytes(text.encode())
    expected = Recipe(optimizer="mlp", pairs=1000, sigma=0.001)
    assert Recipe.read(scratch) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("outer_step = 5", "Did you mean outer_steps"),
        ("[train]\npairs = 5", "Unknown setting 'train'"),
        ("pairs = true", "pairs.*must be a whole number"),
        ("sigma = nan", "sigma.*above 0; got nan"),
        ("pairs = ", "not valid TOML"),
        ("format_version = 2", "Upgrade metaopt"),
    ],
)
def test_bad_recipes(text, message, scratch):
    scratch.write_text(text)
    with pytest.raises(MetaoptError, match=message):
        Recipe.read(scratch)


@given(
    st.sampled_from(list(Recipe.model_fields)),
    st.one_of(SCALARS, st.text(max_size=6), st.lists(SCALARS, max_size=2)),
)
def test_any_value_is_refused_or_survives_saving(scratch, key, value):
    with contextlib.suppress(MetaoptError):
        recipe = Recipe(**{key: value})
        scratch.write_text(recipe.to_toml(), "utf-8")
        if Recipe.read(scratch) != recipe:
            pytest.fail(f"{key} changed")


@given(st.integers(0, len(WEIGHTS) - 1))
def test_a_cut_weight_file_is_refused(scratch, length):
    scratch.write_bytes(WEIGHTS[:length])
    with pytest.raises(MetaoptError, match="cut"):
        metaopt.load(scratch)


@given(st.integers(0, len(WEIGHTS) - 1), st.integers(0, 255))
def test_a_changed_byte_never_crashes_the_reader(scratch, place, byte):
    scratch.write_bytes(WEIGHTS[:place] + bytes([byte]) + WEIGHTS[place + 1 :])
    with contextlib.suppress(MetaoptError):
        assert stored_theta(scratch).keys() == {"learning_rate", "momentum"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "not a metaopt optimizer"),
        ({"format_version": 2}, "Upgrade metaopt"),
        ({"architecture": "os:system", "built_in": False}, "Supply the class"),
        ({"options": {"hidden_layers": 10**9}}, "hidden_layers must be"),
        ({}, r"expected shape \(32,\) and found nothing"),
    ],
)
def test_foreign_and_newer_weight_files(change, message, scratch):
    header = {
        "format_version": 1,
        "architecture": "mlp",
        "built_in": True,
        "options": {},
        "provenance": {},
    }
    metadata = None if change is None else {"metaopt": json.dumps(header | change)}
    safetensors.numpy.save_file({"x": np.zeros(1)}, scratch, metadata)
    with pytest.raises(MetaoptError, match=message):
        metaopt.load(scratch)


@pytest.mark.parametrize("read", [metaopt.load, Results.read, Recipe.read])
def test_oversized_files_are_not_read(read, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(MetaoptError, match="at most"):
        read(tmp_path / "huge")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((V1 / "results.json").read_text()[:500], "is cut"),
        ('{"accuracy": 1}', "did not write it"),
        ('{"format_version": 1}', "not a results file"),
        ('{"format_version": 4}', "Upgrade metaopt"),
    ],
    ids=["cut", "foreign", "empty", "newer"],
)
def test_bad_results(text, message, scratch):
    scratch.write_text(text)
    with pytest.raises(MetaoptError, match=message):
        Results.read(scratch)
