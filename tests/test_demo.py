import pytest

import metaopt


@pytest.mark.slow
def test_a_short_demo_learns_and_beats_tuned_adamw(tmp_path, monkeypatch):
    for name in metaopt.demo._TASKS:
        metaopt.tasks.get(name)
    monkeypatch.setattr(metaopt.demo, "_TASKS", ("china_pixels",))  # the cheaper to compile
    results = metaopt.demo.run(tmp_path, outer_steps=30)

    assert not results.failures
    trained, start = map(results.standing, ("meta-trained", "its untrained start"))
    assert trained.speedup > start.speedup > 1.3
    assert "meta-trained" in (tmp_path / "report.html").read_text()
    assert metaopt.learned.read(tmp_path).provenance["step"] > 0
