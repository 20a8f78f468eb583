"""Meta-training fits its method to the episodes that its time buys."""

import dataclasses
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Shrinking

import metaopt
from metaopt import MetaoptError, base, baselines, learned
from metaopt.learned.whitened.controller import NETWORK_SCALE, UNITS, Outputs
from metaopt.learned.whitened.signals import CONSTANT
from metaopt.outer_train import budget, problem
from metaopt.outer_train.history import History


@dataclasses.dataclass(frozen=True)
class Rate(base.LearnedOptimizer):
    """On `Shrinking`, the best rate is 1, and from 0.5 up the loss is within a tenth of it."""

    def init(self, key):
        return {"log_rate": jnp.log(0.2), "idle": jnp.zeros(())}

    def opt_fn(self, theta):
        return baselines.SGD(jnp.exp(theta["log_rate"]))

    def directions(self, theta):
        return {name: {key: np.float32(key == name) for key in theta} for name in theta}


def search(out, trials):
    keys = {"optimizer": Rate(), "tasks": Shrinking(), "method": "search", "progress": False}
    return metaopt.train(out=out, outer_steps=trials, **keys)


@pytest.mark.slow
def test_a_search_finds_the_rate_and_continues_as_if_it_had_not_stopped(tmp_path):
    whole = search(tmp_path / "whole", 12)
    assert 0.5 < np.exp(whole.theta["log_rate"]) <= 1.01
    assert (whole.step, whole.verdict.outcome) == (12, "better")
    assert (tmp_path / "whole/training.html").exists()
    search(tmp_path / "parts", 5)
    for _ in range(2):  # the second call only reads
        chex.assert_trees_all_equal(search(tmp_path / "parts", 12).theta, whole.theta)
    curves = (History.read(tmp_path / name / "history.json") for name in ("whole", "parts"))
    assert len({tuple(point.gain.mean for point in c.evaluations) for c in curves}) == 1

    file = tmp_path / "parts/checkpoints/search.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(MetaoptError, match=r"search\.safetensors"):
        search(tmp_path / "parts", 14)


@pytest.mark.parametrize(
    ("keys", "method"),
    [
        ({}, None),
        ({"max_minutes": 30}, None),
        ({"pairs": 2}, "gradient"),
        ({"outer_steps": 9}, "gradient"),
        ({"frozen": "hidden"}, "gradient"),
        ({"optimizer": "closed_loop"}, "gradient"),
        ({"init_from": "pretrained@1"}, "gradient"),
        ({"trial_seeds": 2}, "search"),
    ],
)
def test_the_method_is_left_to_the_budget_only_if_either_would_do(keys, method):
    assert problem.build(None, {"tasks": "quadratic"} | keys).recipe.method == method


def test_a_search_is_refused_with_the_cause():
    with pytest.raises(MetaoptError, match="frozen is set and the objective is mean"):
        problem.build(None, {"method": "search", "frozen": "hidden", "objective": "mean"})


def timed_at(seconds):
    return types.SimpleNamespace(seconds_an_episode=seconds, episodes_at_once=2, run=lambda _: None)


@pytest.mark.parametrize(
    ("seconds", "chosen", "said"),
    [
        (0.1, ("gradient", 1, 8), "about 2,400 episodes of each task."),
        (0.8, ("search", 4, 8), "about 300 episodes of each task."),
        (6.0, ("search", 1, 4), "about 40 episodes of each task."),
        (60.0, ("search", 1, 4), "too few to learn much. --max-minutes 20 would do."),
    ],
)
def test_four_minutes_buy_a_method(seconds, chosen, said):
    built = budget.with_method(problem.build(None, {"tasks": "quadratic"}), timed_at(seconds))
    assert (built.recipe.method, built.recipe.trial_seeds, built.recipe.evaluate_seeds) == chosen
    assert budget.describe(built, timed_at(seconds))[-1].endswith(said)


def test_too_few_outer_steps_are_named():
    built = problem.build(None, {"tasks": "quadratic", "outer_steps": 10, "pairs": 5})
    assert budget.describe(built, timed_at(0.0)) == [
        "The budget buys about 100 episodes of each task.",
        "That is too few to learn much. --outer-steps 50 would do.",
    ]


@pytest.mark.parametrize("name", ["whitened", "closed_loop"])
def test_the_direction_of_the_decay_multiplies_it_by_e_in_every_readout(name):
    architecture = learned.get(name)
    direction = architecture.directions(jax.eval_shape(architecture.init, jax.random.key(0)))
    column = Outputs._fields.index("decay")
    for module, weights in direction["decay"].items():
        assert np.count_nonzero(weights["w"]) == (module != "hidden")
        if module != "hidden":
            effect = NETWORK_SCALE * CONSTANT * weights["w"][0, column] * UNITS[0, column]
            assert effect == pytest.approx(1)
