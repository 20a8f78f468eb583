"""One set of defaults, from flags, Python and files, and the values that a stored run keeps."""

import json
import shutil

import pytest
from helpers import DATA, Shrinking

from metaopt import MetaoptError, Recipe
from metaopt.cli import flags
from metaopt.outer_train import folder, problem

BOWL = f"{DATA}/bowl.py:task"
TRAIN_ONLY = type("T", (Shrinking,), {"splits": ("train",)})()


def resolved(source=None, stored=None, **keys):
    keys = {"calibrate_loss": False} | keys  # which would compile a probe
    return problem.build(source, keys, stored and folder.stored_run(stored)).recipe


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, {"estimator": "full_es", "sigma": 0.3, "objective": "final", "split": "valid"}),
        ({}, {"max_minutes": 4, "own_horizons": True, "evaluate_every": 18}),
        ({}, {"outer_steps": 200, "decay_steps": 200}),
        ({"outer_steps": 900}, {"decay_steps": 0}),
        ({"max_minutes": 30}, {"decay_steps": 0, "outer_steps": 1_000_000}),
        ({"outer_steps": 7, "max_horizon": 500}, {"max_minutes": None, "own_horizons": False}),
        ({"max_horizon": 50}, {"min_horizon": 50}),
        ({"window": 5, "sigma": 0.5}, {"estimator": "nres", "sigma": 0.5}),
        ({"objective": "late"}, {"split": "valid"}),
        ({"estimator": "truncated_es"}, {"objective": "mean", "split": "valid"}),
        ({"tasks": [BOWL, TRAIN_ONLY]}, {"split": "valid"}),
        ({"tasks": [TRAIN_ONLY]}, {"split": "train"}),
        ({"optimizer": None}, {"init_from": "pretrained@3", "sigma": 0.1}),
        ({"tasks": "wine_mlp", "metric": "accuracy"}, {"metric": "max:accuracy"}),
        ({"metric": "-closeness"}, {"metric": "max:closeness"}),
    ],
)
def test_unset_keys_are_chosen(given, chosen):
    recipe = resolved(**{"optimizer": "learnable_adam", "tasks": BOWL} | given)
    assert recipe.model_dump(include=set(chosen)) == chosen


def test_a_metric_of_unknown_direction_is_asked_about():
    with pytest.raises(MetaoptError, match="max:closeness or min:closeness"):
        resolved(optimizer="learnable_adam", tasks=BOWL, metric="closeness")


def test_flags_python_and_files_get_the_same_defaults(tmp_path):
    path, keys = tmp_path / "mine.toml", {"optimizer": "learnable_adam", "tasks": "ackley"}
    text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    expected = resolved(**keys)
    for content in (text, text + "auto_defaults = true", Recipe(**keys).to_toml()):
        path.write_text(content)
        assert resolved(path) == expected
    given = flags.parse("train", Recipe, ["--optimizer", "learnable_adam", "--tasks", "ackley"])[3]
    assert resolved(**given) == resolved(Recipe(**Recipe(**keys).model_dump())) == expected


def test_a_file_that_turned_the_chosen_defaults_off_keeps_its_meaning(tmp_path):
    (tmp_path / "old.toml").write_text('optimizer = "learnable_adam"\nauto_defaults = false')
    recipe = resolved(tmp_path / "old.toml", tasks="ackley")
    assert (recipe.estimator, recipe.objective, recipe.split) == ("nres", "mean", "train")


@pytest.mark.parametrize("run", ["format_1/run", "release_2/metric"])
def test_a_stored_run_continues_with_the_values_that_it_stored(run, monkeypatch):
    monkeypatch.chdir(DATA)
    stored = Recipe.read(DATA / run / "recipe.toml").model_dump(exclude_unset=True)
    recipe = resolved(stored=DATA / run, metric=stored["metric"])
    assert recipe.metric in ("loss", "min:mae") and not recipe.hold_out
    del stored["metric"]
    assert recipe.model_dump(include=set(stored)) == stored


def test_a_runs_recipe_keeps_the_version_and_architecture_of_its_time(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree(DATA / "format_1/run", tmp_path / "run")
    text = (run / "recipe.toml").read_text()
    for line, key, meant in [
        ('init_from = "pretrained"', "init_from", "pretrained@1"),
        ("", "optimizer", "eigen"),
    ]:
        (run / "recipe.toml").write_text(text.replace('optimizer = "learnable_sgdm"', line))
        assert getattr(resolved(stored=run), key) == meant
        assert getattr(resolved(folder.as_written(run / "recipe.toml")), key) == meant
