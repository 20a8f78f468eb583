import numpy as np
import pytest
from scipy import stats

from metaopt.benchmark import scoring
from metaopt.benchmark.forecast import Forecast, Job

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
    ("ladder", "score", "expected"),
    [
        ([1.0, 2, 3, 4], 1.5, (0.5, "<")),  # the reference overfits, and its shortest run beats us
        ([4.0, 2, 3, 4], 1.9, (4, ">")),
        ([4.0, 2, 8, 1], 2**0.5, (2 * 2**0.5, "")),  # at 200 steps its best is still 2
        ([np.inf, 2, 1, 1], 3, (1, "<")),
    ],
)
def test_the_reference_scores_its_best_at_each_budget_or_less(ladder, score, expected):
    assert speedup([score] * 2, ladder=np.array(ladder)) == pytest.approx(expected)


def test_summaries():
    assert scoring.geometric_mean([1, 4, 16]) == pytest.approx(4)
    assert scoring.trimmed_mean([1e-9, 2, 8, 1e3], 0.25) == pytest.approx(4)
    assert scoring.expected_best(np.array([3.0, 1, 2])) == pytest.approx([2, 4 / 3, 1])
    profile = scoring.performance_profile(np.array([[2.0, 1], [1, 0]]), np.array([1, 2, 99]))
    assert profile.tolist() == [[1, 1, 1], [0, 0.5, 0.5]]


def simulated(rng, truth, seeds, noise=0.05, members=1, spread=0.0):
    """A loss that falls as a power of the steps. Half of its noise is shared by a seed's runs."""
    budgets, shared = 100 * 2.0 ** np.arange(-3, 4), rng.normal(size=seeds)

    def scores(steps):
        errors = shared + rng.normal(size=(len(steps), seeds))
        return steps[:, None] ** -0.4 * np.exp(noise * errors - noise**2)

    own = 100 * truth * np.exp(spread * np.asarray(members, float))
    return scoring.Match(scores(np.atleast_1d(own)), 100, budgets, scores(budgets), 1 / 8)


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize("seeds", [2, 4, 8])
def test_the_intervals_of_one_task_cover_95_times_in_100(seeds):
    rng = np.random.default_rng(0)
    matches = [simulated(rng, 1.5, seeds) for _ in range(600)]
    assert 0.93 < coverage([match.interval() for match in matches], 1.5) < 0.975
    gaps = [scoring.gap(match.scores[0], match.reference_scores[3]) for match in matches]
    assert 0.93 < coverage([gap.interval for gap in gaps], 1.5**-0.4) < 0.975
    differences = [(gap.difference - gap.margin, gap.difference + gap.margin) for gap in gaps]
    assert 0.93 < coverage(differences, 150**-0.4 - 100**-0.4) < 0.975


@pytest.mark.parametrize("tasks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 20))])
def test_the_intervals_of_a_suite_cover_95_times_in_100(tasks):
    rng = np.random.default_rng(0)
    suites = [
        [simulated(rng, 1.2 * np.exp(0.3 * rng.normal()), seeds=3) for _ in range(tasks)]
        for _ in range(500)
    ]
    for trim in (0, 0.25):
        assert 0.925 < coverage([scoring.mean_speedup(s, trim)[1] for s in suites], 1.2) < 0.975
    pairs = [[(match.scores, match.reference_scores[3]) for match in suite] for suite in suites]
    gaps = [scoring.mean_gap(suite, [1] * tasks).interval for suite in pairs]
    assert 0.925 < coverage(gaps, 1.2**-0.4) < 0.975


@pytest.mark.slow
def test_an_interval_counts_the_spread_between_members():
    """The same weights serve every task, so more tasks cannot average their luck away."""
    rng, intervals = np.random.default_rng(0), []
    for _ in range(300):
        members = rng.normal(size=3)
        suite = [simulated(rng, 1.2, seeds=3, members=members, spread=0.2) for _ in range(6)]
        intervals.append(scoring.mean_speedup(suite)[1])
    assert 0.925 < coverage(intervals, 1.2) < 0.99


def exact(truth, seeds=2):
    return simulated(np.random.default_rng(0), truth, seeds, noise=0.0)


def test_a_suites_interval_is_students():
    truths = [0.94, 1.1, 1.2, 1.3, 1.5, 1.45]
    expected = np.exp(stats.ttest_1samp(np.log(truths), 0).confidence_interval())
    assert scoring.mean_speedup(list(map(exact, truths)))[1] == pytest.approx(expected)


def test_a_bound_leaves_its_side_open_and_one_seed_gives_no_interval():
    assert exact(20).interval() == (8, np.inf) and exact(0.01).interval() == (0, 1 / 8)
    suite = list(map(exact, [1.1, 1.2, 1.3, 20]))
    (_, (low, high)), (_, middle) = (scoring.mean_speedup(suite, trim) for trim in (0, 0.25))
    assert 0 < low < high == np.inf and 0 < middle[0] < middle[1] < np.inf
    alone = exact(2, seeds=1)
    gap = scoring.gap(alone.scores, alone.reference_scores[3])
    assert np.isnan([alone.interval(), scoring.mean_speedup([alone] * 2)[1], gap.interval]).all()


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
