import pytest

import metaopt


@pytest.mark.slow
def test_a_short_demo_improves_on_the_shipped_optimizer(tmp_path, monkeypatch):
    monkeypatch.setattr(metaopt.demo, "_TASKS", metaopt.demo._TASKS[1:])
    results = metaopt.demo.run(tmp_path, outer_steps=40)

    assert not results.failures
    trained, shipped = map(results.standing, ("meta-trained", "shipped"))
    assert trained.gap.ratio < shipped.gap.ratio
    assert "meta-trained" in (tmp_path / "report.html").read_text()
    assert metaopt.learned.read(tmp_path).provenance["step"] > 0
