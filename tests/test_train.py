"""The outer loop, in this process."""

import dataclasses
import errno
import gc
import os
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, PLAIN, ROOT, assert_close, scalars, stored_theta

import metaopt
from metaopt import MetaoptError
from metaopt._run.mesh import Mesh
from metaopt._util import ownership, trees
from metaopt.outer_train import checkpoints, problem, program

RECIPE = PLAIN | {
    "optimizer": "learnable_sgdm",
    "tasks": f"{DATA}/bowl.py:task",
    "estimator": "pes",
    "pairs": 3,
    "window": 4,
    "min_horizon": 5,
    "max_horizon": 12,
    "outer_rate": 0.05,
    "outer_steps": 20,
    "checkpoint_every": 5,
    "devices": 2,
}


def train(out, **changes):
    return metaopt.train(out=out, progress=False, **RECIPE | changes)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole.out, tmp_path / "copy")


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != "lock"
    }


def test_learns_and_leaves_its_files(whole):
    assert metaopt.load(whole.out).learning_rate > 0.015
    stored = metaopt.Recipe.read(whole.out / "recipe.toml")
    assert stored.model_dump(include=set(RECIPE)) == RECIPE | {"tasks": (RECIPE["tasks"],)}
    assert checkpoints.steps_in(whole.out / "checkpoints") == [10, 15, 20]
    tags = "meta_loss", "gradient_norm", "diverged_particles", "inner_steps_per_second"
    for tag in [*(f"train/{tag}" for tag in tags), "meta_loss/bowl.py:task"]:
        assert [step for step, _ in scalars(whole.out, tag)] == list(range(1, 21))


@pytest.mark.parametrize(("sparsity", "share_left"), [(0.25, 0.75), (0.99, 0.01)])
def test_sparsity_takes_a_share_of_the_rate_off_each_move(sparsity, share_left, tmp_path):
    """Adam's first step moves each meta-parameter by its rate."""
    built = problem.build(None, RECIPE)
    run = train(tmp_path, outer_steps=1, sparsity=sparsity)
    moves = jax.tree.map(lambda x, first: abs(x - first), run.theta, built.start())
    assert_close(np.array(jax.tree.leaves(moves)), np.full(2, 0.05 * share_left), atol=1e-5)


def test_sparsity_stops_at_the_start(tmp_path):
    run = train(tmp_path, outer_steps=3, outer_optimizer="sgd:learning_rate=1e-3", sparsity=0.5)
    assert trees.digest(run.theta) == trees.digest(problem.build(None, RECIPE).start())


def test_a_damaged_checkpoint_falls_back_to_the_same_result(whole, copy):
    for path in (copy / "checkpoints/000000020/arrays").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-5])
    with pytest.warns(UserWarning, match="damaged checkpoint 20"):
        again = train(copy)
    assert trees.digest(again.theta) == trees.digest(whole.theta)
    assert scalars(copy, "train/meta_loss") == scalars(whole.out, "train/meta_loss")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_when_every_checkpoint_is_damaged_there_is_one_message(copy, caplog):
    for path in (copy / "checkpoints").glob("*/arrays/**/d/*"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(MetaoptError, match="Every"):
        train(copy)
    gc.collect()
    assert [record.getMessage() for record in caplog.records if record.exc_info] == []


def test_a_run_extends_on_another_device_count_with_many_steps_per_dispatch(whole, tmp_path):
    train(tmp_path, outer_steps=7)
    assert_close(train(tmp_path, devices=4, steps_per_dispatch=3).theta, whole.theta)
    assert_close(
        np.array(scalars(tmp_path, "train/meta_loss")),
        np.array(scalars(whole.out, "train/meta_loss")),
    )


@pytest.mark.parametrize(
    "estimator", ["nres", "truncated_es", "full_es", "backprop", "backprop:whole=true"]
)
@pytest.mark.slow
def test_the_device_count_does_not_change_the_meta_gradient(estimator, tmp_path):
    counts = (1, 2, 4) if estimator in ("nres", "backprop") else (1, 4)
    plain = {
        "outer_optimizer": "sgd",
        "balance": False,
        "outer_steps": 4,
        "horizon_growth_steps": 3,
    }
    thetas = [
        train(tmp_path / str(n), devices=n, estimator=estimator, **plain).theta for n in counts
    ]
    assert abs(thetas[0]["learning_rate"] - np.log(0.01)) > 1e-3
    for theta in thetas[1:]:
        assert_close(theta, thetas[0])


@pytest.mark.parametrize(
    ("change", "message"), [({"pairs": 4}, "pairs: 3 -> 4"), ({"outer_steps": 10}, "past")]
)
def test_another_recipe_is_refused_and_nothing_is_overwritten(change, message, copy):
    before = contents(copy)
    with pytest.raises(MetaoptError, match=message):
        train(copy, **change)
    assert contents(copy) == before


def test_no_cpu_device_enters_the_all_reduce_while_another_is_still_training(monkeypatch):
    """XLA would abort the process after 40 s."""
    built = problem.build(
        None, RECIPE | {"estimator": "full_es", "min_horizon": 10**5, "max_horizon": 10**5}
    )
    submit, ready = program.Compiler.submit, []

    def watched(compiler, traced, options):
        compiled = submit(compiler, traced, options)

        def call(*arguments):
            ready.append(all(jnp.asarray(x).is_ready() for x in jax.tree.leaves(arguments)))
            return compiled.result()(*arguments)

        return types.SimpleNamespace(result=lambda: call)

    monkeypatch.setattr(program.Compiler, "submit", watched)
    outer = program.Program(built, Mesh(devices=jax.devices()[:2]))
    outer.dispatch(outer.start(None), 0, 1)
    assert ready[-1]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        ownership.claim(tmp_path, "benchmark", []),
        pytest.raises(MetaoptError, match="Another run"),
    ):
        train(tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint(whole, copy, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(MetaoptError, match="disk is full"):
        patch.setattr("orbax.checkpoint.CheckpointManager.save", full)
        train(copy, outer_steps=25)
    assert trees.digest(train(copy).theta) == trees.digest(whole.theta)


@pytest.mark.slow
def test_init_from_with_a_frozen_part_and_validation(whole, tmp_path):
    validation = {"validate_every": 10, "validate_tasks": RECIPE["tasks"], "validate_steps": 8}
    result = train(tmp_path, optimizer=None, init_from=whole.out, frozen="momentum", **validation)
    assert result.theta["momentum"] == whole.theta["momentum"]
    assert result.theta["learning_rate"] > whole.theta["learning_rate"]
    speedups = dict(scalars(tmp_path, "valid/speedup"))
    best = metaopt.learned.weights.read(tmp_path / "best.safetensors").provenance
    assert list(speedups) == [10, 20] and best["step"] == max(speedups, key=speedups.get)


@pytest.mark.slow
def test_a_random_key_in_the_model_state_survives_a_checkpoint(tmp_path):
    def loss(params, key, batch, _):
        key, noise_key = jax.random.split(key)
        return (params - jax.random.uniform(noise_key)) ** 2, key

    task = metaopt.tasks.from_arrays(
        init=lambda key: (jnp.float32(5), key),
        loss=loss,
        has_state=True,
        data=np.zeros(1),
        batch_size=1,
    )
    train(tmp_path / "resumed", tasks=task, outer_steps=1)
    resumed, whole = (
        train(tmp_path / name, tasks=task, outer_steps=3) for name in ("resumed", "whole")
    )
    assert trees.digest(resumed.theta) == trees.digest(whole.theta)


def test_stops_when_every_particle_keeps_diverging(tmp_path):
    with pytest.raises(MetaoptError, match="every particle keeps diverging"):
        train(
            tmp_path,
            optimizer="learnable_sgd:learning_rate=1e9",
            outer_steps=99,
            checkpoint_every=99,
        )
    assert scalars(tmp_path, "train/diverged_particles")[0] == (1, 3)


@dataclasses.dataclass(frozen=True)
class Overflowing(metaopt.estimators.Estimator):
    """Each particle's gradient is finite, and their sum is not."""

    def step(self, unroll, theta, particle, key):
        gradient = {name: jnp.float32(3e38) for name in theta}
        return particle, metaopt.estimators.Estimate(gradient, loss=0, steps=1, episodes=1)


def test_a_non_finite_meta_gradient_is_skipped_and_logged(tmp_path):
    train(tmp_path, estimator=Overflowing(), outer_steps=2)
    assert scalars(tmp_path, "train/skipped_updates") == [(1, 1), (2, 1)]
    assert_close(stored_theta(tmp_path)["learning_rate"], np.log(0.01))


def test_a_run_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(MetaoptError, match=r"needs about [\d,.]+ GiB.*Lower --pairs"):
        train(tmp_path / "out", tasks="ackley:width=200", pairs=10**9)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "path", sorted((ROOT / "outer_train").glob("*.toml")), ids=lambda path: path.stem
)
@pytest.mark.slow
def test_every_recipe_gets_a_meta_gradient(path, tmp_path):
    tiny = {key: RECIPE[key] for key in ("pairs", "window", "min_horizon", "max_horizon")}
    tiny["tasks"] = f"{DATA}/bowl.py:matrix_task"
    tiny |= {"init_from": None, "outer_steps": 4, "devices": 1, "evaluate_every": 0}
    result = metaopt.train(path, out=tmp_path, progress=False, **tiny)
    assert trees.digest(stored_theta(tmp_path)) == trees.digest(result.theta)
    assert 0 < max(norm for _, norm in scalars(tmp_path, "train/gradient_norm")) < np.inf
    assert not any(skipped for _, skipped in scalars(tmp_path, "train/skipped_updates"))
