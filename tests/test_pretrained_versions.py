import hashlib

import chex
import jax
import pytest
from helpers import DATA, PLAIN

import metaopt
from metaopt import learned
from metaopt._config import specs
from metaopt.learned import resolve, versions, weights
from metaopt.learned.eigen.rule import Eigen
from metaopt.outer_train import problem

TINY = PLAIN | {"tasks": f"{DATA}/bowl.py:task", "pairs": 1, "window": 2, "progress": False}


@pytest.mark.parametrize(
    ("version", "digest"),
    [(1, "a6abda90fb082fd6"), (2, "320cba4118afcdf8"), (3, "befa3b5c657078f5")],
)
def test_a_versions_weights_never_change(version, digest):
    assert hashlib.sha256(versions.FILES[version].read_bytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    "build",
    [
        lambda: metaopt.pretrained(version=1, step_size=0.5),
        lambda: metaopt.load("pretrained@1", step_size=0.5),
        lambda: resolve.optimizer("Pretrained@1:step_size=0.5"),
        lambda: resolve.stored_weights(specs.parse("pretrained@1:step_size=0.5")),
    ],
)
def test_a_version_can_be_named_wherever_weights_are(build):
    found, expected = build(), learned.read(versions.FILES[1], step_size=0.5)
    assert found.architecture == expected.architecture
    chex.assert_trees_all_equal(found.theta, expected.theta)


@pytest.mark.parametrize("version", [0, 99, 1.5, "", "newest"])
def test_an_unknown_version_is_refused(version):
    for build in (
        lambda: metaopt.pretrained(version=version),
        lambda: metaopt.load(f"pretrained@{version}"),
        lambda: resolve.optimizer(f"pretrained@{version}:step_size=2"),
    ):
        with pytest.raises(metaopt.MetaoptError, match=r"has no version .*; it has 1"):
            build()


def test_load_opens_a_run_that_has_the_name_and_a_spec_refuses_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(metaopt.MetaoptError, match="no weight file"):
        metaopt.load("./pretrained@1")
    (tmp_path / "pretrained@1").mkdir()
    own = learned.get("learnable_sgd")
    learned.save(f"pretrained@1/{weights.FILE_NAME}", own, own.init(jax.random.key(0)))
    assert learned.read("pretrained@1").architecture == own
    with pytest.raises(metaopt.MetaoptError, match="both an optimizer's name and a run's folder"):
        resolve.optimizer("pretrained@1")


def test_the_bare_name_is_version_3():
    newest = learned.read("pretrained@3")
    for found in learned.read("pretrained"), learned.read(learned.PRETRAINED):
        assert found.architecture == learned.get("closed_loop")
        chex.assert_trees_all_equal(found.theta, newest.theta)
    told = metaopt.pretrained(0.5, 2.0, epochs=3, fine_tuning=False)
    options = {"weight_decay": 0.5, "step_size": 2.0, "epochs": 3, "fine_tuning": False}
    assert told.name == metaopt.load("pretrained@3", **options).name != metaopt.pretrained().name


def test_version_1_refuses_the_facts_that_it_would_ignore():
    with pytest.raises(metaopt.MetaoptError, match=r"Version 1 .* cannot use epochs"):
        metaopt.pretrained(epochs=3, version=1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: learned.read(learned.PRETRAINED, refresh_every=10),
        lambda: learned.read(learned.PRETRAINED, Eigen),
        lambda: learned.read("pretrained", Eigen()),
        lambda: resolve.optimizer("pretrained:max_side=1024"),
    ],
)
def test_what_only_version_1_has_is_refused_with_its_name(build):
    with pytest.raises(metaopt.MetaoptError, match="write pretrained@1"):
        build()


@pytest.mark.parametrize("spec", ["pretrained:max_side=8,epochs=3", "pretrained:epoch=3"])
def test_an_option_that_fits_no_version_is_refused_without_that_advice(spec):
    with pytest.raises(metaopt.MetaoptError, match="closed_loop") as refusal:
        resolve.optimizer(spec)
    assert "pretrained@1" not in str(refusal.value)


@pytest.mark.parametrize(
    ("said", "stored"),
    [
        ({}, "pretrained@3"),
        ({"init_from": learned.PRETRAINED}, "pretrained@3"),
        ({"init_from": "Pretrained:step_size=0.5"}, "pretrained@3:step_size=0.5"),
        ({"frozen": "hidden"}, "pretrained@3"),
        ({"init_from": "pretrained@1", "frozen": "shaping"}, "pretrained@1"),
    ],
)
def test_a_recipe_records_the_version(said, stored):
    keys = {"tasks": TINY["tasks"], "init_from": "pretrained", "teacher": "pretrained"} | said
    recipe = problem.build(None, keys).recipe
    assert (recipe.init_from, recipe.teacher) == (stored, "pretrained@3")


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"optimizer": "eigen"}, "write pretrained@1"),
        ({"optimizer": "whitened"}, "write pretrained@2"),
        ({"frozen": "shaping"}, "shaping"),
    ],
)
def test_a_recipe_never_falls_back_to_an_older_version(said, message):
    with pytest.raises(metaopt.MetaoptError, match=message):
        problem.build(None, {"tasks": TINY["tasks"], "init_from": "pretrained"} | said)


@pytest.mark.slow
def test_a_run_that_named_no_version_goes_on_from_version_1(tmp_path):
    metaopt.train(out=tmp_path, init_from="pretrained@1", outer_steps=1, **TINY)
    path = tmp_path / "recipe.toml"
    current = path.read_text()
    for steps, (stored, said) in enumerate(
        [("pretrained", "pretrained"), (versions.FILES[1], learned.PRETRAINED)], 2
    ):
        path.write_text(current.replace("pretrained@1", str(stored)))
        run = metaopt.train(out=tmp_path, init_from=said, outer_steps=steps, **TINY)
        assert run.finished and learned.read(tmp_path).architecture == Eigen()
    with pytest.raises(metaopt.MetaoptError, match="'pretrained@1' -> 'pretrained@2'"):
        metaopt.train(out=tmp_path, init_from="pretrained@2", outer_steps=4, **TINY)


def test_a_recipe_that_lies_beside_weights_still_means_the_newest_version(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text('init_from = "pretrained"\ntasks = ["quadratic"]')
    (tmp_path / weights.FILE_NAME).touch()
    assert problem.build(path, {}).recipe.init_from == "pretrained@3"


@pytest.mark.parametrize(("saved", "used"), [(1, 2), (1, 3), (2, 3), (3, 2)])
def test_a_state_of_another_version_is_refused_with_the_remedy(saved, used):
    old, new = (metaopt.pretrained(version=n).as_optax(10) for n in (saved, used))
    params = jax.numpy.ones(3)
    with pytest.raises(metaopt.MetaoptError, match=rf"pretrained\(version={saved}\)"):
        jax.eval_shape(lambda: new.update(params, old.init(params), params))
