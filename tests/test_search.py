"""The searches and users' ranges, on surfaces in NumPy."""

import numpy as np
import pytest

from metaopt import Layout, MetaoptError, baselines, layout
from metaopt.baselines.registry import full_space
from metaopt.baselines.spaces import Choice, Interval, for_model
from metaopt.benchmark import candidates, search

STEPS = 1000


def trials_on(surface, rounds=None):
    """The surface gives a score, or one for each task."""

    def evaluate(points, seeds):
        if rounds is not None:
            rounds.append(points)
        return np.array(
            [[np.atleast_1d(surface(**point)) for _ in seeds] for point in points], float
        )

    return search.Trials(evaluate, seeds=1)


def searched(surface, space, budget=16, rounds=None):
    search.bayesian(trials := trials_on(surface, rounds), space, budget)
    return trials


def valley(best_rate, best_decay):
    """Zero at its lowest. More decay wants a higher rate, and 20 times too high a rate diverges."""

    def score(learning_rate, weight_decay, outer_rate_factor, embedding_rate_factor, momentum, b2):
        decay = np.log((weight_decay + 0.3) / (best_decay + 0.3))
        rate = np.log(learning_rate / best_rate) - 0.3 * decay
        others = np.log(outer_rate_factor / 4) ** 2 + np.log((1 - momentum) / 0.1) ** 2
        routing = 0.05 * (embedding_rate_factor is not None)
        return np.inf if rate > 3 else 0.03 * (rate**2 + decay**2) + 0.01 * others + routing

    return score


@pytest.mark.parametrize(
    ("rate", "decay"), [(0.01, 0.3), (0.02, 8), (1e-4, 0)], ids=["usual", "overfits", "fine-tunes"]
)
def test_sixteen_trials_come_near_the_best(rate, decay):
    trials = searched(valley(rate, decay), full_space("muon"), rounds=(rounds := []))
    assert len(set(map(repr, trials.points))) == 16
    assert all(len({point["embedding_rate_factor"] for point in pair}) == 1 for pair in rounds)
    assert trials.scores.min() < 0.02 < 0.08 < trials.scores[0]


def test_a_larger_budget_continues_a_smaller_one():
    few, many = (searched(valley(0.01, 1), full_space("muon"), size).points for size in (9, 12))
    assert many[:9] == few


def test_the_search_ends_when_everything_diverges_or_has_been_tried():
    trials = searched(lambda **_: np.inf, full_space("sgd"), 8)
    assert min(point["learning_rate"] for point in trials.points) == 0.15 / 2000
    trials = searched(lambda a, b: a * b, {"a": Choice((1, 2, 3)), "b": Choice((1, -1))})
    assert len(trials.points) == 6 and trials.choose(0) == {"a": 3, "b": -1}


def test_a_finalist_that_was_lucky_on_one_seed_loses():
    scores = {"lucky": [1.0, 9, 9], "sound": [2.0, 2, 2], "fair": [3.0, 3, 3], "out": [4.0, 0, 0]}

    def evaluate(points, seeds):
        return np.array([[[scores[p["name"]][seed % 4]] for seed in seeds] for p in points])

    trials = search.Trials(evaluate, seeds=1)
    trials.run([{"name": name} for name in scores])
    assert (trials.choose(0), trials.choose(3)) == ({"name": "lucky"}, {"name": "sound"})
    assert list(trials.reruns) == [0, 1, 2]


def test_one_setting_for_several_tasks_ignores_their_scales_and_signs():
    def surface(learning_rate):
        errors = np.log(learning_rate / np.array([1e-4, 1e-3, 1e-2])) ** 2
        return errors * [1e6, 1, 1] - [0, 50, 0]

    trials = searched(surface, {"learning_rate": Interval(1e-6, 1.0, start=0.1)})
    assert 3e-4 < trials.choose(3)["learning_rate"] < 3e-3


@pytest.mark.parametrize(
    ("best", "highest"), [(2.0**9, np.inf), (2.0**-8, np.inf), (2.0**-7, 2.0**-6)]
)
def test_the_grid_extends_until_its_best_is_inside(best, highest):
    trials = trials_on(
        lambda learning_rate: (
            abs(np.log(learning_rate / best)) if learning_rate <= highest else np.inf
        )
    )
    search.rate_grid(trials, {"learning_rate": 1.0}, 5)
    assert trials.choose(0) == {"learning_rate": best}
    assert {best / 2, best * 2} <= {point["learning_rate"] for point in trials.points}


@pytest.mark.parametrize("name", [*baselines.names(), "adan"])
def test_every_full_space_is_within_its_optimizers_limits(name):
    candidates.from_source(name, "full").check(STEPS)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"embed": (9, 4), "hidden": (4, 4)}, {"outer_rate_factor", "embedding_rate_factor"}),
        ({"hidden": (4, 4), "bias": (4,)}, {"outer_rate_factor"}),
        ({"embed": (9, 4), "bias": (4,)}, {"embedding_rate_factor"}),
        ({"hidden": (4, 4)}, set()),
    ],
)
@pytest.mark.parametrize("name", ["muon", "soap"])
def test_no_trial_goes_to_layers_that_the_model_lacks(name, tensors, expected):
    views = layout.read(Layout(), {key: np.zeros(shape) for key, shape in tensors.items()})
    assert {key for key in for_model(full_space(name), views) if "factor" in key} == expected


def test_a_spec_fixes_options_and_replaces_ranges():
    spec = "muon:momentum=0.8..0.9..0.99,ns_steps=3|5,weight_decay=0.1"
    own = {"momentum": Interval(0.8, 0.99, is_decay=True, start=0.9), "ns_steps": Choice((3, 5))}
    beside_grid, beside_full = (candidates.from_source(spec, kind) for kind in ("grid", "full"))
    assert beside_grid.search == "full" and set(beside_grid.space) == {"learning_rate", *own}
    assert beside_full.space.items() > own.items() and "weight_decay" not in beside_full.space


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("muon:momentum=0.9..0.8", "must rise"),
        ("muon:momentum=0.8..1", "momentum must be"),
        ("muon:ns_steps=1..9", "list its values"),
        ("pretrained:ns_steps=1..9", "list its values"),
        ("muon:ns_steps=3|0", "ns_steps must be"),
        ("muon:momentun=0.8..0.9", "momentun"),
        ("pretrained:weight_decay=full", "needs a range for learning_rate"),
    ],
)
def test_a_bad_range_is_refused_at_once(spec, message):
    with pytest.raises(MetaoptError, match=message):
        candidates.from_source(spec).check(STEPS)
