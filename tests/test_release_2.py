"""Programs and files made with release 2 keep working, and give what they gave."""

import json
import shutil

import numpy as np
import pytest
import release_2
from helpers import DATA, assert_close, stored_theta
from jax.flatten_util import ravel_pytree
from release_2 import RECORD

import metaopt


@pytest.mark.parametrize("regime", release_2.REGIMES)
def test_version_2_takes_its_released_steps(regime):
    with np.load(RECORD / "trajectories.npz") as recorded:
        for key, path in release_2.path_of(regime).items():
            expected = recorded[f"{regime}/{key}"]
            assert abs(path - expected).max() < 1e-4 * abs(expected).max(), key


@pytest.mark.slow
@pytest.mark.parametrize("name", release_2.RUNS)
def test_a_released_run_continues_as_it_would_have(name, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree(RECORD / name, tmp_path / "run")
    earlier = json.loads((run / "history.json").read_text())["evaluations"]
    result = metaopt.train(out=run, outer_steps=release_2.CONTINUED_TO, progress=False)
    start, expected = RECORD / name / "latest.safetensors", RECORD / f"{name}_continued.safetensors"
    start, expected, actual = (
        ravel_pytree(theta)[0]
        for theta in (stored_theta(start), stored_theta(expected), result.latest_theta)
    )
    assert abs(actual - expected).max() < 5e-3 * abs(expected - start).max()
    assert json.loads((run / "history.json").read_text())["evaluations"][:1] == earlier


@pytest.mark.slow
def test_a_released_sweep_continues_with_its_runs_and_ranking(tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    folder = shutil.copytree(RECORD / "sweep", tmp_path / "sweep")
    stored = json.loads((folder / "sweep.json").read_text())["ranking"]
    monkeypatch.delattr(metaopt.outer_train.program.Program, "dispatch")  # nothing is trained anew
    ranking = metaopt.outer_train.sweep(out=folder, progress=False, **release_2.SWEEP)
    assert [standing.values for standing in ranking] == [row["values"] for row in stored]
    assert_close([s.gain.mean for s in ranking], [row["gain"]["mean"] for row in stored], 1e-3)


def test_released_results_open_whole():
    results = metaopt.benchmark.Results.read(RECORD / "results.json")
    for name, speedup in json.loads((RECORD / "speedups.json").read_text()).items():
        assert results.standing(name).speedup == pytest.approx(speedup)


@pytest.mark.parametrize("name", release_2.TORCH)
def test_a_released_state_dict_continues(name):
    torch = pytest.importorskip("torch")
    saved = torch.load(RECORD / f"torch_{name}.pt", weights_only=True)
    model, optimizer, train = release_2.torch_run(name)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(4, 8)
    for key, actual in model.state_dict().items():
        start, expected = saved["model"][key], saved["continued"][key]
        assert abs(actual - expected).max() < 1e-3 * abs(expected - start).max(), key
