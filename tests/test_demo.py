import pytest

import metaopt


@pytest.mark.slow
def test_a_short_demo_learns_and_beats_tuned_adamw(tmp_path, monkeypatch):
    one_task = metaopt.Recipe.of(metaopt.demo._RECIPE, {"tasks": "teacher_mlp:varied=false"})
    monkeypatch.setattr(metaopt.demo, "_RECIPE", one_task)
    results = metaopt.demo.run(tmp_path, outer_steps=40)

    assert not results.failures
    trained, start = map(results.standing, ("meta-trained", "its untrained start"))
    assert trained.gap.interval[1] < 1 and start.gap.interval[0] > 1.1
    assert "meta-trained" in (tmp_path / "report.html").read_text()
    assert metaopt.learned.read(tmp_path).provenance["step"] > 0


def test_a_folder_of_the_first_demo_keeps_its_recipe(tmp_path):
    stored = tmp_path / "recipe.toml"
    assert metaopt.demo._recipe(stored) == metaopt.demo._RECIPE
    stored.write_text('tasks = ["digits_convnet:varied=false", "china_pixels:varied=false"]')
    assert metaopt.demo._recipe(stored) == stored
    stored.write_text('tasks = ["ackley"]')
    with pytest.raises(metaopt.MetaoptError, match="holds a run with another recipe"):
        metaopt.demo.run(tmp_path)
