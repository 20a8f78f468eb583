"""The full search and users' ranges, on surfaces in NumPy."""

import numpy as np
import pytest

from metaopt import Layout, MetaoptError, baselines, benchmark, layout
from metaopt.baselines.full_spaces import for_model, full_space
from metaopt.baselines.spaces import Choice, Interval
from metaopt.benchmark import bayesian, candidates, tuning

STEPS = 1000


def search(surface, space, budget=16):
    rounds = []

    def evaluate(points):
        rounds.append(points)
        return [tuning.Trial(point, surface(**point)) for point in points]

    return bayesian.search(evaluate, space, budget, STEPS), rounds


def valley(best_rate, best_decay):
    """Zero at its lowest. More decay wants a higher rate, and 20 times too high a rate diverges."""

    def score(learning_rate, weight_decay, outer_rate_factor, embedding_rate_factor, momentum, b2):
        decay = np.log((learning_rate * weight_decay * STEPS + 0.3) / (best_decay + 0.3))
        rate = np.log(learning_rate / best_rate) - 0.3 * decay
        others = np.log(outer_rate_factor / 4) ** 2 + np.log((1 - momentum) / 0.1) ** 2
        routing = 0.05 * (embedding_rate_factor is not None)
        return np.inf if rate > 3 else 0.03 * (rate**2 + decay**2) + 0.01 * others + routing

    return score


@pytest.mark.parametrize(
    ("rate", "decay"), [(0.01, 0.3), (0.02, 8), (1e-4, 0)], ids=["usual", "overfits", "fine-tunes"]
)
def test_sixteen_trials_come_near_the_best(rate, decay):
    trials, rounds = search(valley(rate, decay), full_space("muon"))
    assert len({repr(trial.tuned) for trial in trials}) == 16
    assert all(len({point["embedding_rate_factor"] for point in pair}) == 1 for pair in rounds)
    assert tuning.best(trials).score < 0.02 < 0.08 < trials[0].score


def test_a_larger_budget_continues_a_smaller_one():
    few, many = (search(valley(0.01, 1), full_space("muon"), budget)[0] for budget in (9, 12))
    assert many[:9] == few


def test_the_search_ends_when_everything_diverges_or_has_been_tried():
    trials, _ = search(lambda **_: np.inf, full_space("sgd"), 8)
    assert min(trial.tuned["learning_rate"] for trial in trials) == 0.15 / 2000
    trials, _ = search(lambda a, b: a * b, {"a": Choice((1, 2, 3)), "b": Choice((1, -1))})
    assert len(trials) == 6 and tuning.best(trials).tuned == {"a": 3, "b": -1}


@pytest.mark.parametrize("name", [*baselines.names(), "adan"])
def test_every_full_space_is_within_its_optimizers_limits(name):
    candidates.from_source(name, "full").check(STEPS)


@pytest.mark.parametrize(
    ("tensors", "searched"),
    [
        ({"embed": (9, 4), "hidden": (4, 4)}, {"outer_rate_factor", "embedding_rate_factor"}),
        ({"hidden": (4, 4), "bias": (4,)}, {"outer_rate_factor"}),
        ({"embed": (9, 4), "bias": (4,)}, {"embedding_rate_factor"}),
        ({"hidden": (4, 4)}, set()),
    ],
)
@pytest.mark.parametrize("name", ["muon", "soap"])
def test_no_trial_goes_to_layers_that_the_model_lacks(name, tensors, searched):
    views = layout.read(Layout(), {key: np.zeros(shape) for key, shape in tensors.items()})
    assert {key for key in for_model(full_space(name), views) if "factor" in key} == searched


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


def test_a_factory_must_give_an_optimizer():
    with pytest.raises(MetaoptError, match=r"must give a base\.Optimizer"):
        benchmark.tunable("mine", lambda rate: rate, rate="1..2").check(STEPS)
