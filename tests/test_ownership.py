"""A command changes only the files that it wrote, and refuses a clash before any work."""

import shutil

import pytest
from helpers import DATA, PLAIN, Shrinking

import metaopt
from metaopt import MetaoptError
from metaopt._util import ownership
from metaopt.outer_train import checkpoints

THEIRS = ["notes.txt", ".lock", "best.safetensors", "checkpoints/100/model", "checkpoints/last.pt"]
THEIRS += ["events.out.tfevents.1.host"]
THEIRS += ["events/exp/events.out.tfevents.1.host", ".optimizer.safetensors.partial"]
RECIPE = PLAIN | {"optimizer": "learnable_sgd", "pairs": 1, "devices": 1, "progress": False}


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_file_is_ours_until_someone_else_changes_it(tmp_path):
    for content in ("first", "second"):
        with ownership.claim(tmp_path, "one", ["a/*.txt"]) as folder:
            folder.write("a/x.txt", content)
    with pytest.raises(MetaoptError, match=r"a/x\.txt"):
        ownership.check(tmp_path, "another", ["a/*.txt"])
    with ownership.claim(tmp_path, "one", ["a/*.txt"]) as folder:
        folder.write("a/y.txt", "ours")
        put(tmp_path, ["a/x.txt"])
        with pytest.raises(MetaoptError, match="changed while"):
            folder.write("a/x.txt", "third")
        folder.remove("a/*.txt")
    assert [path.read_text() for path in (tmp_path / "a").iterdir()] == ["my a/x.txt"]


def test_links_and_files_in_the_way_are_clashes(tmp_path):
    put(tmp_path, ["figures"])
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    for pattern in ("figures/*.pdf", "link"):
        with pytest.raises(MetaoptError, match="would replace"):
            ownership.check(tmp_path, "one", [pattern])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("train", name) for name in ("optimizer.safetensors", "latest.safetensors")),
        *(("train", name) for name in ("history.json", "training.html", "checkpoints")),
        ("train", "checkpoints/000000200/x"),
        *(("sweep", name) for name in ("sweep.json", "seed-1/history.json")),
        ("inspect", "inspection.html"),
    ],
)
def test_a_clash_is_refused_and_nothing_is_written(command, name, tmp_path):
    put(tmp_path, [name])
    before, keys = contents(tmp_path), {"tasks": "ackley", "optimizer": "learnable_sgd"}
    keys = {"train": keys, "sweep": keys | {"seeds": 2}, "inspect": {"weights": "pretrained"}}
    with pytest.raises(MetaoptError, match="would replace"):
        getattr(metaopt.outer_train, command)(out=tmp_path, **keys[command])
    assert contents(tmp_path) == before


def test_a_run_leaves_other_files_and_its_users_recipe_as_they_are(tmp_path):
    put(tmp_path, THEIRS)
    (tmp_path / "recipe.toml").write_text("outer_rate = 0.1\n")
    before = contents(tmp_path)
    keys = {"tasks": Shrinking(), "checkpoint_every": 1, "keep_checkpoints": 2} | RECIPE
    del keys["outer_rate"]
    for steps in (2, 4):
        metaopt.train(tmp_path / "recipe.toml", out=tmp_path, outer_steps=steps, **keys)
        shutil.rmtree(tmp_path / ".metaopt")  # as `cp *` would leave it behind
    assert checkpoints.steps_in(tmp_path / "checkpoints") == [3, 4]
    assert before.items() <= contents(tmp_path).items()
    (tmp_path / "recipe.toml").write_text("outer_rate = 0.2\n")
    with pytest.raises(MetaoptError, match=r"outer_rate: 0\.1 -> 0\.2"):
        metaopt.train(tmp_path / "recipe.toml", out=tmp_path, outer_steps=5, **keys)


def test_a_recipe_in_the_runs_folder_is_not_taken_for_an_old_runs(tmp_path):
    text = (DATA / "format_1/run/recipe.toml").read_text()
    (tmp_path / "recipe.toml").write_text(text)
    assert metaopt.outer_train.folder.stored_run(tmp_path) is None
    assert (
        metaopt.outer_train.folder.as_written(tmp_path / "recipe.toml") == tmp_path / "recipe.toml"
    )


def test_a_released_folder_is_ours_but_not_what_its_user_put_there(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree(DATA / "release_2/metric", tmp_path / "run")
    recipe = metaopt.outer_train.folder.stored_run(run)[1]
    metaopt.outer_train.folder.check(run, recipe)
    put(run, ["training.html"])
    with pytest.raises(MetaoptError, match=r"would replace training\.html in"):
        metaopt.outer_train.folder.check(run, recipe)
