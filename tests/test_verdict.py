"""The gain over the start, the weights that a run keeps, its verdict, and its defaults."""

import dataclasses
import json
import shutil
import types
from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, Shrinking, assert_close, final_loss, scalars, stored_theta

import metaopt
from metaopt import MetaoptError, Recipe
from metaopt._util import trees
from metaopt.outer_train import noise, problem
from metaopt.outer_train.evaluator import Scores
from metaopt.outer_train.history import Gain, History
from metaopt.outer_train.monitor import Compute, Monitor
from metaopt.outer_train.selection import Selection, Weights
from metaopt.outer_train.step import Metrics

BOWL = f"{DATA}/bowl.py:task"


def train(out, **keys):
    return metaopt.train(out=out, progress=False, devices=2, **{"tasks": Shrinking()} | keys)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    keys = {"optimizer": "learnable_sgd", "outer_steps": 30, "evaluate_every": 4}
    return train(tmp_path_factory.mktemp("whole"), **keys)


@pytest.mark.slow
def test_the_verdict_and_the_curve_have_the_known_gain(whole):
    verdict, start = whole.verdict, final_loss({"learning_rate": np.log(0.01)})
    assert (verdict.outcome, verdict.score) == ("better", "valid loss")
    assert_close(verdict.tasks["task"].start, start)
    assert_close(verdict.gain.mean, np.log(start / final_loss(whole.theta)), 1e-4)
    assert final_loss(whole.theta) < 0.011
    curve = dict(scalars(whole.out, "gain/mean"))
    assert list(curve) == [*range(4, 30, 4), 30] and curve[verdict.step] == max(curve.values())
    assert_close(curve[30], np.log(start / final_loss(whole.latest_theta)), 1e-4)
    assert scalars(whole.out, "train/signal_to_noise")[10][1] > 3
    assert stored_theta(whole.out) == whole.theta
    assert stored_theta(whole.out / "latest.safetensors") == whole.latest_theta
    assert "Verdict: better than the start" in (whole.out / "training.html").read_text()


@pytest.mark.slow
def test_a_resumed_run_needs_no_keys_and_keeps_the_same_weights(whole, tmp_path, monkeypatch):
    run = shutil.copytree(whole.out, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/000000030")
    again = train(run)
    assert trees.digest((again.theta, again.latest_theta)) == trees.digest(
        (whole.theta, whole.latest_theta)
    )
    assert again.verdict.gain == whole.verdict.gain
    monkeypatch.delattr("metaopt.outer_train.program.Program.start")
    assert train(run).verdict == again.verdict
    with pytest.raises(MetaoptError, match="num_steps of task has changed"):
        train(run, tasks=type("Longer", (Shrinking,), {"num_steps": 6})())


@dataclasses.dataclass(frozen=True)
class Misleading(metaopt.estimators.Estimator):
    """Always lowers the rate."""

    def step(self, unroll, theta, particle, key):
        gradient = {name: jnp.float32(1) for name in theta}
        return particle, metaopt.estimators.Estimate(gradient, loss=0, steps=1, episodes=1)


@pytest.mark.slow
def test_a_run_that_only_gets_worse_keeps_its_start_and_stops_on_time(tmp_path):
    keys = {"optimizer": "learnable_sgd", "estimator": Misleading(), "max_minutes": 1e-6}
    result = train(tmp_path, **keys)
    assert (result.finished, result.step) == (True, 1)
    assert (result.verdict.outcome, result.verdict.kept_step) == ("worse", 0)
    assert_close(metaopt.load(tmp_path).learning_rate, 0.01)
    assert result.latest_theta["learning_rate"] < result.theta["learning_rate"]
    assert train(tmp_path, **keys).step == 1


@pytest.mark.slow
def test_a_haiku_network_improves_from_random_weights(tmp_path):
    keys = {"tasks": BOWL, "min_horizon": 20, "max_horizon": 20, "outer_steps": 60}
    verdict = train(tmp_path, optimizer="adafac_mlp", **keys).verdict
    (result,) = verdict.tasks.values()
    assert verdict.outcome == "better" and result.trained < 0.2 * result.start
    assert verdict.test_gain.low > 1


def test_noise_is_warned_of_once():
    built = problem.build(None, {"optimizer": "learnable_sgd", "tasks": BOWL})
    monitor = Monitor(built, Mock(), Mock(), Compute())
    samples = np.random.default_rng(0).normal(size=(100, 2, 1000))
    zero = np.zeros(())
    monitor.add(0, [Metrics(np.zeros(1), *[zero] * 5, *sample) for sample in samples])
    with pytest.warns(UserWarning, match="mostly noise.*--pairs 32") as warned:
        monitor.warn_of_noise()
        monitor.warn_of_noise()
    assert len(warned) == 1


def test_noise_after_a_clear_signal_is_convergence():
    signal, samples = noise.SignalToNoise(), np.random.default_rng(0).normal(size=(900, 2, 1000))
    samples[:30, 0] += 1
    for sample in samples:
        signal.add(*sample)
    assert signal.ratio < 0.1 and not signal.is_only_noise


def test_a_gain_has_students_interval_and_charges_for_divergence():
    gain = Gain.of(np.array([[1.0, 2, 3]]), np.zeros((1, 3)))
    assert_close((gain.low, gain.mean, gain.high), (-0.48414, 2, 4.48414), 1e-4)
    nan = np.nan
    assert Gain.of(np.array([[0, 0, nan, nan]]), np.array([[nan, nan, nan, 9]])).mean == -0.75


def test_the_best_of_many_lucky_scores_is_not_called_better():
    built = problem.build(None, {"optimizer": "learnable_sgd", "tasks": BOWL})
    rng = np.random.default_rng(0)

    class OnlyNoise(types.SimpleNamespace):
        def __call__(self, theta, rounds):
            scores = rng.normal(size=(1, 8 * len(rounds)))
            return Scores(scores, scores, scores, np.ones_like(scores))

    flattered, outcomes = [], []
    for _ in range(40):
        selection = Selection(OnlyNoise(problem=built), "start", "start", History())
        selection.score_the_start()
        for step in range(1, 21):
            selection.evaluate(Weights(step, step), Compute(), None)
        selection.conclude(Compute())
        points, verdict = selection.history.evaluations, selection.history.verdict
        flattered.append(points[verdict.step - 1].gain.mean)
        outcomes.append(verdict.outcome)
        kept = selection.kept(Weights(20, 20)).theta
        assert kept == (verdict.step if verdict.gain.mean > 0 else "start")
    assert np.mean(flattered) > 0.5 and outcomes.count("better") <= 3


@pytest.mark.parametrize(("pairs", "signal"), [(3, 0.0), (3, 0.2), (4, 0.1)])
def test_the_signal_to_noise_ratio(pairs, signal):
    rng, meter = np.random.default_rng(0), noise.SignalToNoise()
    weights = np.asarray(noise.cancelling_weights(np.arange(pairs), pairs))
    for estimates in signal + rng.normal(size=(600, pairs, 1000)):
        meter.add(estimates.sum(0), weights @ estimates)
    averaged = pairs * (1 + 0.95) / (1 - 0.95)
    assert meter.ratio == pytest.approx(signal**2 * averaged, rel=0.1, abs=0.08)
    assert meter.is_only_noise == (signal == 0)


def test_a_sketch_keeps_a_length():
    sketched = noise.sketch(jnp.ones(5000))
    assert len(sketched) < 5000 and (sketched**2).sum() == pytest.approx(5000, rel=0.15)


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, {"estimator": "full_es", "sigma": 0.3, "objective": "final", "split": "valid"}),
        ({}, {"max_minutes": 4, "own_horizons": True, "evaluate_every": 18}),
        ({}, {"outer_steps": 200, "decay_steps": 200}),
        ({"outer_steps": 900}, {"decay_steps": 0}),
        ({"max_minutes": 30}, {"decay_steps": 0}),
        ({"outer_steps": 7, "max_horizon": 500}, {"max_minutes": None, "own_horizons": False}),
        ({"window": 5, "sigma": 0.5}, {"estimator": "nres", "sigma": 0.5}),
        ({"objective": "late"}, {"split": "train"}),
        ({"estimator": "truncated_es"}, {"objective": "mean", "split": "train"}),
        ({"tasks": [BOWL, type("T", (Shrinking,), {"splits": ("train",)})()]}, {"split": "train"}),
    ],
)
def test_unset_keys_are_chosen(given, chosen):
    recipe = problem.build(None, {"optimizer": "learnable_adam", "tasks": BOWL} | given).recipe
    assert recipe.model_dump(include=set(chosen)) == chosen


def test_a_recipe_file_keeps_the_fixed_defaults_unless_it_asks(tmp_path):
    path, keys = tmp_path / "mine.toml", {"optimizer": "learnable_adam", "tasks": BOWL}
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    others = {"auto_defaults", "evaluate_every"}
    found = problem.build(path, {}).recipe
    assert found.model_dump(exclude=others) == Recipe(**keys).model_dump(exclude=others)
    path.write_text(path.read_text() + "auto_defaults = true")
    assert problem.build(path, {}).recipe == problem.build(None, keys).recipe


def test_a_stored_recipe_outranks_todays_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    shutil.copy(DATA / "format_1/run/recipe.toml", tmp_path)
    recipe = problem.build(None, {"optimizer": "learnable_sgdm"}, tmp_path).recipe
    assert recipe == Recipe.read(tmp_path / "recipe.toml")
