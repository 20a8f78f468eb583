import numpy as np
import pytest

from metaopt.benchmark import Settings, scoring, standing, tuning
from metaopt.benchmark.forecast import Forecast, Job
from metaopt.benchmark.records import Cell, Outcome

BUDGETS = np.array([50, 100, 200, 400])


def speedup(scores, cost=100, ladder=1 / BUDGETS):
    return scoring.Match(
        np.array(scores), cost, BUDGETS, np.stack([ladder] * 2, 1), 1 / 8
    ).speedup()


@pytest.mark.parametrize(
    ("scores", "value", "bound"),
    [
        ([1 / 100] * 2, 1, ""),
        ([1 / 300] * 2, 3, ""),
        ([1e-9] * 2, 4, ">"),
        ([1.0] * 2, 0.5, "<"),
        ([1e-9, np.inf], 1 / 8, "<"),
    ],
)
def test_speedup_on_a_power_law(scores, value, bound):
    assert speedup(scores) == (pytest.approx(value), bound)


def test_a_second_gradient_and_negative_scores():
    assert speedup([1 / 300] * 2, cost=200).value == pytest.approx(1.5)
    assert speedup([-2.5] * 2, ladder=-np.arange(1.0, 5)).value == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    ("losses", "expected"), [((3, 2, 1), False), ((3, 2, 2), True), ((1.9, 2, 1), True)]
)
def test_a_task_is_saturated_unless_the_reference_gains_from_more_steps(losses, expected):
    half, main, double = (
        Outcome(steps=n, tuned={}, trials=[], curve_steps=[n], curves={"valid/loss": [[loss]] * 2})
        for n, loss in zip((50, 100, 200), losses, strict=True)
    )
    cell = Cell(optimizer="muon", task="any", outcome=main, other_budgets=[half, double])
    assert standing.is_saturated(cell, Settings(split="valid")) == expected


def test_summaries():
    assert scoring.geometric_mean([1, 4, 16]) == pytest.approx(4)
    assert scoring.interquartile_mean([1e-9, 2, 8, 1e3]) == pytest.approx(4)
    assert scoring.expected_best(np.array([3.0, 1, 2])) == pytest.approx([2, 4 / 3, 1])
    profile = scoring.performance_profile(np.array([[2.0, 1], [1, 0]]), np.array([1, 2, 99]))
    assert profile.tolist() == [[1, 1, 1], [0, 0.5, 0.5]]


def test_the_interval_covers_the_spread_of_seeds():
    match = scoring.Match(
        1 / np.array([150, 300]), 100, BUDGETS, np.stack([1 / BUDGETS] * 2, 1), 1 / 8
    )
    assert scoring.bootstrap([match], [scoring.geometric_mean]) == [pytest.approx((1.5, 3))]


@pytest.mark.parametrize(
    ("best", "highest"), [(2.0**9, np.inf), (2.0**-8, np.inf), (2.0**-7, 2.0**-6)]
)
def test_the_grid_extends_until_its_best_is_inside(best, highest):
    def evaluate(points):
        rates = [point["learning_rate"] for point in points]
        scores = [abs(np.log(rate / best)) if rate <= highest else np.inf for rate in rates]
        return list(map(tuning.Trial, points, scores))

    trials = tuning.rate_grid(evaluate, {"learning_rate": 1.0}, 5)
    assert tuning.best(trials).tuned == {"learning_rate": best}
    assert {best / 2, best * 2} <= {trial.tuned["learning_rate"] for trial in trials}


def test_members_are_resampled_together_on_all_tasks():
    """Were each task to draw its own members, ten tasks would hide the difference between them."""
    ratio = scoring.Ratio(np.array([[1.0, 1.0], [3.0, 3.0]]), np.ones(2))
    assert scoring.bootstrap([ratio] * 10, [scoring.geometric_mean]) == [pytest.approx((1, 3))]


@pytest.mark.parametrize(
    ("after", "expected"),
    [([0.9, 0.91, 0.92], True), ([0.8, 1.0, 1.15], False), ([0.5, 0.5, np.inf], False)],
)
def test_more_steps_help_only_beyond_the_noise(after, expected):
    assert scoring.improves(np.ones(3), np.array(after)) == expected


def test_the_forecast_learns_what_each_task_and_optimizer_costs():
    tasks, kinds, now, percents = {"a": 1, "b": 10, "c": 1}, {"x": 1, "y": 5, "z": 2}, 0, []
    work = {Job(task, kind): 1.0 for task in tasks for kind in kinds}
    forecast = Forecast(work, lambda percent, note: percents.append(percent), lambda: now)
    for job in list(work)[:4]:
        on_progress = forecast.start(job, "")
        now += tasks[job.task] * kinds[job.kind]
        on_progress(1.0)
    # 70 seconds on b, and for c a guess between a's 8 and b's 80.
    assert 70 + 8 < forecast.seconds_left() < 70 + 80 and 10 < percents[-1] < 20
