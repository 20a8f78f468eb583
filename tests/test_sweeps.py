"""Sweeps, populations and inspection, on a task whose losses are known."""

import dataclasses
import json
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import release_2
from helpers import DATA, Shrinking, assert_close, final_loss

from metaopt import MetaoptError, estimators, learned, outer_train
from metaopt.outer_train import sweeps
from metaopt.outer_train.program import Program

KEYS = {"optimizer": "learnable_sgd", "outer_steps": 4, "evaluate_every": 0, "devices": 1}


def sweep(out, **keys):
    return outer_train.sweep(out=out, progress=False, tasks=Shrinking(), **KEYS | keys)


def test_the_grid():
    vary = ["estimator=pes,nres", "Outer-Rate=1e-1,0.1", "estimator=full_es:sign=true,penalty=1"]
    assert outer_train.Sweep(vary=vary).grid() == [
        {"estimator": name, "outer_rate": 0.1}
        for name in ("pes", "nres", "full_es:penalty=1,sign=True")
    ]


@dataclasses.dataclass(frozen=True)
class Climbing(estimators.Estimator):
    """Under SGD, each outer step raises the log rate by the outer rate."""

    def step(self, unroll, theta, particle, key):
        gradient = {"learning_rate": jnp.float32(-self.window)}
        return particle, estimators.Estimate(gradient, loss=0, steps=1, episodes=1)


CLIMBING = {"estimator": Climbing(), "outer_optimizer": "sgd", "balance": False, "pairs": 1}


def gain(climb):
    start, end = ({"learning_rate": np.log(0.01) + x} for x in (0, climb))
    return np.log(final_loss(start) / final_loss(end))


@pytest.mark.slow
def test_runs_are_ranked_by_their_gain(tmp_path):
    ranking = sweep(tmp_path, vary={"outer_rate": [0.1, 0.5, 0.3]}, seeds=2, **CLIMBING)
    assert [standing.values["outer_rate"] for standing in ranking] == [0.5, 0.3, 0.1]
    assert list(ranking[0].runs) == ["outer_rate-0.5_seed-0", "outer_rate-0.5_seed-1"]
    assert_close([s.gain.mean for s in ranking], [gain(2), gain(1.2), gain(0.4)], 1e-4)


@pytest.mark.slow
def test_the_worst_of_a_population_copies_the_best_and_it_resumes(tmp_path, monkeypatch):
    keys = CLIMBING | {"vary": "outer_rate=0.01,0.2,0.3,0.6", "population_every": 2}
    dispatch, steps = Program.dispatch, []

    def interrupted_once(program, state, done, stop):
        steps.append(done)
        if len(steps) == 11:  # in the first step of the second generation's second run
            signal.raise_signal(signal.SIGINT)
        return dispatch(program, state, done, stop)

    monkeypatch.setattr(Program, "dispatch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, **keys)
    by_rate = {s.values["outer_rate"]: s.gain.mean for s in sweep(tmp_path, **keys)}
    assert len(steps) == 4 * 4  # no step was taken twice
    (rate,) = by_rate.keys() - {0.2, 0.3, 0.6}
    assert rate in (0.4, 0.9)
    assert_close(by_rate[rate], gain(2 * 0.6 + 2 * rate), 1e-4)
    child = json.loads((tmp_path / "sweep.json").read_text())["members"][-1]
    assert child["parent"] == "outer_rate-0.6_seed-0"
    with pytest.raises(MetaoptError, match="another population"):
        sweep(tmp_path, **keys | {"seeds": 2})


@pytest.mark.slow
def test_a_run_that_keeps_diverging_is_replaced(tmp_path):
    optimizers = ["learnable_sgd:learning_rate=1e9", "learnable_sgd"]
    keys = {"vary": {"optimizer": optimizers}, "population_every": 20, "outer_steps": 22}
    with pytest.warns(UserWarning, match="counts as diverged"):
        ranking = sweep(tmp_path, **keys, pairs=1, outer_rate=0.1)
    assert [s.values["optimizer"] for s in ranking] == ["learnable_sgd"] * 2
    assert ranking[1].gain.mean > gain(1.5)


def test_a_run_that_is_added_to_a_released_sweep_is_like_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    folder = shutil.copytree(DATA / "release_2/sweep", tmp_path / "sweep")
    keys = {key: value for key, value in release_2.SWEEP.items() if key != "optimizer"}
    runs = sweeps._Runs(outer_train.Sweep(**keys | {"seeds": 2}), {}, folder, progress=False)
    added = runs._problem(runs._founders[1]).recipe
    assert (added.seed, added.optimizer, added.hold_out) == (1, "learnable_sgd", False)


def test_inspection_has_the_known_steps(tmp_path):
    architecture = learned.get("learnable_sgd", learning_rate=0.25)
    learned.save(tmp_path / "w", architecture, architecture.init(jax.random.key(0)), {"seed": 7})
    baseline = "sgd:learning_rate=0.5"
    found = outer_train.inspect(tmp_path / "w", Shrinking(), baseline=baseline, out=tmp_path)
    for trace, rate in ((found.learned, 0.25), (found.baseline, 0.5)):
        assert_close(*trace.step_sizes.values(), rate * (1 - rate) ** np.arange(5))
    assert found.provenance["seed"] == "7" and "2.2e-01 / 3.8e-01" in str(found)
    assert "2.2e-01 / 3.8e-01" in (tmp_path / "inspection.html").read_text()
