"""The gain over the start, the weights that a run keeps, and its verdict."""

import copy
import dataclasses
import shutil
import types
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, Shrinking, assert_close, final_loss, scalars, stored_theta

import metaopt
from metaopt import MetaoptError
from metaopt._run.feed import Feeder
from metaopt._run.mesh import Mesh
from metaopt._util import trees
from metaopt.outer_train import noise, problem, program
from metaopt.outer_train.evaluation import Evaluator, Scores
from metaopt.outer_train.folder import Run
from metaopt.outer_train.history import Compute, History
from metaopt.outer_train.monitor import Monitor
from metaopt.outer_train.step import Metrics
from metaopt.outer_train.verdict import Selection, Weights, gain
from metaopt.tasks import held_out
from metaopt.tasks.base import draw_rows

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
    assert verdict.rows == ["fresh samples"] and verdict.test_gain is None
    assert "test rows" not in str(verdict)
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
    monkeypatch.delattr(program.Program, "start")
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
    monitor = Monitor(built, Mock(), Mock(), Run(built.recipe))
    samples = np.random.default_rng(0).normal(size=(100, 2, 1000))
    zero = np.zeros(())
    with pytest.warns(UserWarning, match="mostly noise") as warned:
        for _ in range(2):
            monitor.add(0, [Metrics(np.zeros(1), *[zero] * 5, *sample) for sample in samples])
        monitor.drain()
    assert "--" not in str(warned[0].message)  # only the verdict advises
    assert len(warned) == 1


def test_noise_after_a_clear_signal_is_convergence():
    signal, samples = noise.SignalToNoise(), np.random.default_rng(0).normal(size=(900, 2, 1000))
    samples[:30, 0] += 1
    for sample in samples:
        signal.add(*sample)
    assert signal.ratio < 0.1 and not signal.is_only_noise


def scores_of(values, resampled=(0.0, 0.0), least=0.01, rows=np.inf):
    values = np.array(values, float)
    ones = np.ones_like(values)
    return Scores(values, values, ones[..., None] * resampled, ones, least * ones, rows * ones)


def test_a_gain_has_students_interval_and_charges_for_divergence():
    found = gain(scores_of([[1, 2, 3]]), scores_of([[0, 0, 0]]))
    assert_close((found.low, found.mean, found.high), (-0.48414, 2, 4.48414), 1e-4)
    nan = np.nan
    assert gain(scores_of([[0, 0, nan, nan]]), scores_of([[nan, nan, nan, 9]])).mean == -0.75
    of_rows = gain(scores_of([[1, 1]], (1, 2, 3)), scores_of([[0, 0]], (0, 0, 0)))
    assert_close(of_rows.high, 1 + 4.30265, 1e-4)
    of_two = gain(scores_of([[1, 1]], (1, 2, 3), rows=2), scores_of([[0, 0]], (0, 0, 0)))
    assert_close(of_two.high, 1 + 12.7062, 1e-4)
    in_large_units = (scores_of([x], least=300) for x in ([3e4] * 4, [2.5e4] * 3 + [nan]))
    assert gain(*in_large_units).mean == (3 * 5000 - 3 * 3e4) / 4


def concluded(evaluator, start, candidates):
    """The selection of a run whose outer steps gave these thetas."""
    selection = Selection(start, start, History())
    selection.begin(evaluator)
    for step, theta in enumerate(candidates, 1):
        selection.evaluate(Weights(step, theta), Compute(), None)
    selection.conclude(Compute())
    return selection


class Scripted(types.SimpleNamespace):
    """In place of an evaluator, it draws the scores of a theta from `script`."""

    def __call__(self, theta, rounds, on_verdict_rows=False):
        return scores_of([self.script(theta, 8 * len(rounds))])


@pytest.fixture(scope="module")
def bowl():
    return problem.build(None, {"optimizer": "learnable_sgd", "tasks": BOWL})


def test_the_best_of_many_lucky_scores_is_not_called_better(bowl):
    rng, flattered, outcomes = np.random.default_rng(0), [], []
    for _ in range(40):
        evaluator = Scripted(problem=bowl, script=lambda theta, seeds: rng.normal(size=seeds))
        selection = concluded(evaluator, "start", range(1, 21))
        points, verdict = selection.history.evaluations, selection.history.verdict
        flattered.append(points[verdict.step - 1].gain.mean)
        outcomes.append(verdict.outcome)
        kept = selection.kept(Weights(20, 20)).theta
        assert kept == (verdict.step if verdict.gain.mean > 0 else "start")
    assert np.mean(flattered) > 0.5 and outcomes.count("better") <= 3


@pytest.mark.parametrize(
    ("each_step", "outcome", "advice"),
    [(1e-4, "no different", "suits these tasks"), (1e-3, "better", "still rising")],
)
def test_a_certain_gain_counts_only_if_it_matters(each_step, outcome, advice, bowl):
    evaluator = Scripted(problem=bowl, script=lambda step, seeds: [-each_step * step] * seeds)
    verdict = concluded(evaluator, 0, range(1, 41)).history.verdict
    assert verdict.gain.low > 0 and verdict.outcome == outcome and advice in verdict.advice


def linear_rows(rng, count, signal):
    """A linear model can explain the share `signal` of the targets' variance."""
    x = rng.normal(size=(count, 8))
    y = np.sqrt(signal) * x[:, 0] + np.sqrt(1 - signal) * rng.normal(size=count)
    return {"x": np.float32(x), "y": np.float32(y)}


def linear_task(splits):
    return metaopt.tasks.from_arrays(
        init=lambda key: {"w": jnp.zeros(8)},
        loss=lambda p, batch, key: jnp.mean((batch["x"] @ p["w"] - batch["y"]) ** 2),
        batch_size=32,
        **splits,
    )


def simulate(sizes, signal, trials):
    """Verdicts on fresh data sets, after a search for the rate that suits the validation rows."""
    rng = np.random.default_rng(0)

    def fresh():
        return linear_task({split: linear_rows(rng, n, signal) for split, n in sizes.items()})

    keys = {"optimizer": "learnable_sgd", "tasks": fresh(), "min_horizon": 40, "max_horizon": 40}
    built, mesh = problem.build(None, keys), Mesh(1)
    evaluator = Evaluator(built, mesh, [Feeder(built.families[0], mesh)])
    with program.compiling(mesh, print) as compiler:
        evaluator.compile(compiler)
    start, *candidates = (
        {"learning_rate": np.log(np.float32(r))} for r in (1e-6, 1e-3, 5e-3, 0.02)
    )
    for _ in range(trials):
        task = copy.copy(keys["tasks"])
        names = {"data": "train", "valid": "valid", "test": "test"}
        task._splits = {names[s]: linear_rows(rng, n, signal) for s, n in sizes.items()}
        evaluator._data = [mesh.replicate(held_out.set_aside(task, task.splits).data)]
        yield concluded(evaluator, start, candidates).history.verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{"data": 400, "valid": 50, "test": 50}, {"data": 400, "valid": 50}, {"data": 400}]
)
def test_with_nothing_to_learn_the_verdict_is_better_at_most_one_time_in_twenty(sizes):
    verdicts = list(simulate(sizes, signal=0, trials=60))
    assert sum(verdict.outcome == "better" for verdict in verdicts) <= 3
    assert verdicts[0].rows == ["test rows" if "test" in sizes else "rows set aside"]


@pytest.mark.slow
def test_a_gain_of_five_percent_is_found_on_a_few_thousand_rows():
    verdicts = list(simulate({"data": 3000, "valid": 1000, "test": 1000}, 0.055, trials=40))
    assert np.mean([verdict.gain.mean for verdict in verdicts]) == pytest.approx(0.05, abs=0.008)
    assert sum(verdict.outcome == "better" for verdict in verdicts) >= 36


def test_rows_that_are_set_aside_are_in_no_other_split():
    class Counting(metaopt.tasks.Task):
        """Its `batch` knows the number of rows, and it leaves `splits` at the default."""

        data = dict.fromkeys(("train", "valid", "test"), np.arange(100.0))
        init = loss = None

        def batch(self, data, key, split="train"):
            return data[split][jax.random.randint(key, (2000,), 0, 100)]

    splits = held_out.distinct_splits(Counting())
    assert splits == ("train",)
    family = held_out.set_aside(Counting(), splits)
    task, key = family.representative(), jax.random.key(0)
    drawn = [
        set(task.batch(jax.device_put(family.data), key, split).tolist()) for split in family.splits
    ]
    assert list(map(len, drawn)) == [80, 10, 10] and len(set().union(*drawn)) == 100
    assert max(drawn[2]) - min(drawn[2]) > 10  # sorted rows are shuffled first
    assert held_out.share_in_a_batch(family, "test") == 2000 / 10


@pytest.mark.parametrize(
    ("draws", "split", "rows", "outcome"),
    [
        (True, None, "training rows", "no different"),
        (True, "train", "training rows", "better"),
        (False, None, "fresh samples", "better"),
    ],
)
def test_a_gain_on_fitted_rows_counts_only_if_it_was_the_aim(draws, split, rows, outcome):
    stored = np.random.default_rng(0).normal(size=(30, 30)).astype("float32")

    class Unsplit(Shrinking):
        data = stored

        def batch(self, data, key, split="train"):
            return draw_rows(data, key, 8) if draws else jax.random.normal(key, (8, 30)) @ data

        def loss(self, params, model_state, batch, key, training=True):
            return params**2, (None, {})

    built = problem.build(None, {"optimizer": "learnable_sgd", "tasks": Unsplit(), "split": split})
    evaluator = Scripted(problem=built, script=lambda step, seeds: [-step] * seeds)
    verdict = concluded(evaluator, 0, [1]).history.verdict
    assert (verdict.rows, verdict.outcome) == ([rows], outcome)


@pytest.mark.slow
def test_the_least_gain_is_a_share_of_a_positive_loss_on_any_scale(tmp_path):
    """The loss falls from 1.002 to 1, so its scale has the unit 0.002."""
    task = metaopt.tasks.from_arrays(
        init=lambda key: jnp.ones(()),
        loss=lambda p, batch, key: 1 + 0.002 * p**2,
        data=np.arange(100.0),
        num_steps=20,
    )
    verdict = train(tmp_path, tasks=task, optimizer="learnable_adam", outer_steps=10).verdict
    assert verdict.gain.low > 0.05 and verdict.outcome == "no different"


def test_rows_that_a_task_closes_over_are_counted():
    rows = np.zeros((500, 3), "float32")
    task = type("T", (Shrinking,), {"batch": lambda s, d, key, split: draw_rows(rows, key, 10)})()
    assert held_out.share_in_a_batch(task, "valid") == 10 / 500
    assert held_out.share_in_a_batch(Shrinking(), "valid") == 0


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
