import pytest

from metaopt.benchmark import timing


def test_a_drifting_machine_does_not_bias_the_ratio(monkeypatch):
    now = 0.0

    def costing(seconds):
        def run_steps(start, stop):
            nonlocal now
            for step in range(start, stop):
                now += seconds * (1 + now) * (1 + 10 * (step % 10 == 0)) / 2

        return run_steps

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now)
    measured = timing.measure(costing(3e-4), costing(1e-4), horizon=1000)
    assert 1 + now > 2, "the machine should have slowed to less than half its speed"
    assert measured.over_reference == pytest.approx(3, rel=0.1)
    assert 3e-4 < measured.step_seconds < 3e-4 * (1 + now)
    assert timing.measure(costing(1e-4), None, horizon=1000).over_reference == 1
