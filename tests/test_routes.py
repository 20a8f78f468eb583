"""Meta-training and benchmarks on the accelerator's route, which CPU devices run here."""

import re

import jax
import numpy as np
import pytest
from helpers import DATA, PLAIN, assert_close, scalars, stored_theta

import metaopt
from metaopt import benchmark, cli
from metaopt._run.mesh import Mesh
from metaopt.benchmark import candidates
from metaopt.benchmark.trainer import Trainer
from metaopt.benchmark.workload import Workload
from metaopt.outer_train import problem
from metaopt.outer_train.evaluation import Evaluator
from metaopt.outer_train.program import Program

ESTIMATORS = [*metaopt.estimators.names(), "backprop:whole=true"]
RECIPE = PLAIN | {"optimizer": "learnable_sgdm", "pairs": 3, "window": 4, "devices": 2}
RECIPE |= {"tasks": [f"{DATA}/bowl.py:task", f"{DATA}/bowl.py:matrix_task"]}
RECIPE |= {"min_horizon": 5, "max_horizon": 12, "outer_optimizer": "sgd", "balance": False}


def waits_for_the_host(traced):
    """A `scan` has a fixed length. A `while` or a `cond` decides as it runs."""
    return set(re.findall(r"\b(while|cond)\[", str(traced.jaxpr)))


def streamed():
    rows = np.random.RandomState(0).randn(96, 2).astype("float32")
    return metaopt.tasks.from_arrays(
        init=lambda key: jax.random.normal(key, (2,)),
        loss=lambda params, batch, key: ((params[None] - batch) ** 2).mean(),
        data=rows,
        valid=rows[:8],
        batch_size=2,
        chunk_rows=26,
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_outer_step_has_fixed_lengths_and_one_all_reduce(estimator, monkeypatch):
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    final = {"estimator": estimator, "objective": "final", "split": "valid", "final_batches": 4}
    program = Program(problem.build(None, RECIPE | final | {"teacher": "sgd"}), Mesh(2))
    traced = program.trace()
    evaluator = Evaluator(program.problem, program.mesh, program.feeders)
    assert not waits_for_the_host(traced) and not waits_for_the_host(evaluator.trace(0))
    if estimator == "pes":
        collectives = r" (all-reduce|all-gather|all-to-all|collective-permute)\("
        assert re.findall(collectives, traced.lower().compile().as_text()) == ["all-reduce"]


def test_the_cpu_leaves_a_window_early():
    assert "while" in waits_for_the_host(Program(problem.build(None, RECIPE), Mesh(2)).trace())


def test_a_sweep_and_its_evaluation_have_fixed_lengths(monkeypatch):
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    workload = Workload(metaopt.tasks.get("quadratic"), benchmark.Settings(), Mesh(2))
    trainer = Trainer(workload, candidates.from_source("adamw"), ["learning_rate"])
    assert not waits_for_the_host(trainer.trace(runs=4))
    weights = jax.tree.map(lambda x: np.zeros((4, *x.shape), x.dtype), workload.shapes)
    evaluate = workload.evaluate_all.trace((workload.batches, workload.counts(0, 1, 5)), weights)
    assert not waits_for_the_host(evaluate)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_routes_meta_train_alike(estimator, tmp_path, monkeypatch):
    recipe = RECIPE | {"estimator": estimator, "outer_steps": 13, "checkpoint_every": 11}
    recipe["tasks"] = streamed() if estimator == "nres" else RECIPE["tasks"][0]
    if estimator in ("full_es", "backprop:whole=true"):
        recipe |= {"objective": "final", "split": "valid", "final_batches": 4}
    recipe["evaluate_every"] = 6 * (estimator == "nres")
    cpu = metaopt.train(out=tmp_path / "cpu", progress=False, **recipe)
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    plain = metaopt.train(out=tmp_path / "plain", progress=False, **recipe)
    assert abs(cpu.theta["learning_rate"] - np.log(0.01)) > 1e-3
    assert_close(plain.theta, cpu.theta)
    for tag in ("train/meta_loss", "train/inner_steps", *["gain/mean"] * (estimator == "nres")):
        assert_close(*(np.array(scalars(run.out, tag)) for run in (plain, cpu)), rtol=1e-4)


@pytest.mark.slow
def test_the_routes_give_the_same_curves_on_streamed_data(monkeypatch):
    def curves():
        workload = Workload(streamed(), benchmark.Settings(eval_batches=5), Mesh(2))
        trainer = Trainer(workload, candidates.from_source("sgdm"), ["learning_rate"])
        runs, steps = [({"learning_rate": 0.01 * n}, n) for n in (1, 2, 3)], []
        scores = trainer.train(runs, 123, curves=True, on_steps=steps.append)
        assert sum(steps) == 3 * 123 and len(scores) == 3
        return scores

    cpu = curves()
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    assert_close(curves(), cpu)


@pytest.mark.slow
def test_the_command_meta_trains_a_network_alike_on_both_routes(tmp_path, monkeypatch):
    try:
        metaopt.tasks.get("fashion8_mlp32").data_digest()
    except metaopt.MetaoptError as error:  # Fashion-MNIST is not installed
        pytest.skip(str(error))
    command = "train --optimizer adafac_mlp:hidden_size=4 --tasks fashion8_mlp32 --estimator pes"
    command += " --pairs 2 --window 5 --min-horizon 12 --max-horizon 30 --outer-steps 12"
    command += " --outer-optimizer sgd --devices 2 --evaluate-every 0"
    command += " --objective mean --split train --outer-rate 0.003 --sigma 0.02 --out"
    for route in ("auto", "accelerator"):
        monkeypatch.setenv("METAOPT_ROUTE", route)
        assert cli.main([*command.split(), str(tmp_path / route)]) == 0
    cpu, plain = tmp_path / "auto", tmp_path / "accelerator"
    assert_close(stored_theta(plain), stored_theta(cpu), atol=1e-4)
    for tag in ("train/meta_loss", "train/gradient_norm"):
        assert_close(*(np.array(scalars(run, tag)) for run in (plain, cpu)), 1e-2, 1e-5)
    assert min(norm for _, norm in scalars(cpu, "train/gradient_norm")) > 1e-4
