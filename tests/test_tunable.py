"""A user's optimizer gets what a built-in one gets."""

import functools

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, random_tree

from metaopt import Layout, MetaoptError, baselines, benchmark
from metaopt.benchmark import candidates, search
from metaopt.benchmark.report import export, tables

STEPS, RATES = 40, "1e-4..1"
SHAPES = {"embed": (9, 4), "hidden": (4, 4), "bias": (4,)}
POINT = {"learning_rate": 0.05, "weight_decay": 0.3, "outer_rate_factor": 3.0}


def weights_after(candidate, point=POINT):
    """As in a benchmark, the point and the number of steps are traced."""

    def run(point, steps):
        optimizer = candidate.build(None, point, steps)
        state = optimizer.init(random_tree(SHAPES), num_steps=steps, layout=Layout())
        grads = random_tree(SHAPES, seed=1, steps=(STEPS,))
        state = jax.lax.scan(lambda state, g: (optimizer.update(state, g), None), state, grads)[0]
        return optimizer.get_eval_params(state)

    return jax.jit(run)(point, STEPS)


def full(source):
    return candidates.from_source(source, "full")


def by_hand(lr, b1=0.9, b2=0.999):
    """It takes no schedule."""
    return optax.chain(optax.scale_by_adam(b1, b2), optax.scale(-lr))


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (optax.adamw, "adamw"),
        (by_hand, "adamw"),
        (optax.inject_hyperparams(optax.adamw), "adamw"),
        (baselines.AdamW, "adamw"),
        (type("Subclass", (baselines.AdamW,), {}), "adamw"),
        (optax.lion, "lion"),
        (optax.rmsprop, "rmsprop"),
    ],
    ids=["optax", "by hand", "injected", "class", "subclass", "lion", "rmsprop"],
)
def test_a_factory_has_the_space_and_the_steps_of_its_built_in_twin(factory, name):
    mine = benchmark.tunable("mine", factory, learning_rate=RATES)
    twin = full(f"{name}:learning_rate={RATES}")
    assert list(mine.space.items()) == list(twin.space.items())
    point = twin.middle() | POINT
    assert_close(weights_after(mine, point), weights_after(twin, point), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "factory",
    [
        lambda **options: optax.adam(**options),
        lambda learning_rate: baselines.OptaxOptimizer(optax.adam(learning_rate)),
        lambda learning_rate: baselines.AdamW(
            baselines.schedules.WarmupLinear(learning_rate), weight_decay=0
        ),
        lambda learning_rate, num_steps: optax.adam(
            lambda step: baselines.schedules.WarmupLinear(learning_rate)(step, num_steps)
        ),
    ],
    ids=["kwargs", "optimizer", "own schedule", "num_steps"],
)
def test_every_factory_decays_its_rate_exactly_once(factory):
    mine = benchmark.tunable("mine", factory, learning_rate=RATES)
    assert_close(weights_after(mine), weights_after(full("adamw")), 1e-4, 1e-5)


def test_a_given_decay_is_the_factorys_own_and_spares_vectors():
    mine = benchmark.tunable("mine", optax.adamw, learning_rate=RATES, weight_decay="full")
    point = POINT | {"outer_rate_factor": 1.0}
    assert "weight_decay0.3" in mine.build(None, point, STEPS).name
    assert_close(weights_after(mine, point), weights_after(full("adamw"), point), 1e-4, 1e-5)


def test_a_schedule_free_factory_only_warms_up_and_is_scored_at_its_average():
    factory = functools.partial(optax.contrib.schedule_free_adamw, b1=0.8)
    mine = benchmark.tunable("mine", factory, learning_rate=RATES)
    assert list(mine.space) == ["learning_rate", "weight_decay", "b2"]
    tx = factory(lambda step: 0.05 * jax.numpy.minimum((step + 1) / (0.05 * STEPS + 1), 1))

    def step(carried, grad):
        steps, state = tx.update(grad, *carried)
        return (state, optax.apply_updates(carried[1], steps)), None

    params, grads = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=(STEPS,))
    expected = optax.contrib.schedule_free_eval_params(
        *jax.lax.scan(step, (tx.init(params), params), grads)[0]
    )
    assert_close(weights_after(mine, {"learning_rate": 0.05}), expected, 1e-4, 1e-5)


def test_an_option_that_cannot_be_traced_keeps_its_default():
    def branching(learning_rate, momentum=0.9):
        return optax.sgd(learning_rate, momentum if momentum > 0 else None)

    assert list(benchmark.tunable("mine", branching).space) == list(POINT)


def test_a_spec_names_a_factory_or_a_tunable_in_a_file(tmp_path):
    (tmp_path / "my.py").write_text(
        "import metaopt, optax\n"
        "def plain(learning_rate): return optax.adam(learning_rate)\n"
        "def ready(learning_rate=0.1): return metaopt.baselines.SGD(learning_rate)\n"
        "entry = metaopt.benchmark.tunable('mine', optax.adam, b1=0.9, b2=0.9)\n"
    )
    for name in "plain", "entry", f"ready:learning_rate={RATES}":
        assert list(full(f"{tmp_path}/my.py:{name}").space) == list(POINT)
    assert full(f"{tmp_path}/my.py:ready").build(None, {}, STEPS).name == "SGD_lr0.1"


def test_a_bad_factory_is_named():
    with pytest.raises(MetaoptError, match=r"must give a base\.Optimizer or an optax"):
        benchmark.tunable("mine", lambda rate: rate, rate="1..2")
    with pytest.raises(MetaoptError, match="needs a function"):
        benchmark.tunable("mine", optax.sgd(0.1))
    with pytest.raises(MetaoptError, match="Did you mean momentum"):
        benchmark.tunable("mine", optax.sgd, momentun=0.5)


def test_a_rate_of_any_name_gets_the_schedule_and_the_total_decay():
    mine = benchmark.tunable("mine", lambda eta: optax.adam(eta), eta=RATES)
    point = {"eta": 0.05, "weight_decay": 0.3 * 0.05 * STEPS, "outer_rate_factor": 3.0}
    ours = weights_after(mine, search.as_options(point, mine.space, STEPS))
    assert_close(ours, weights_after(full("adamw")), 1e-4, 1e-5)


@pytest.mark.slow
def test_an_optax_rule_scores_as_its_built_in_twin(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "write", lambda *_: None)
    results = benchmark.run(
        optimizers=benchmark.tunable("mine", optax.adamw, learning_rate=RATES),
        references=f"adamw:learning_rate={RATES},label=twin",
        tasks="wine_mlp",
        steps=30,
        max_budget=1,
        progress=False,
        out=tmp_path,
    )
    ours, theirs = (results.cell(name, "wine_mlp").outcome for name in ("mine", "twin"))
    assert len(ours.trials) == 16 and sum(len(trial.reruns) for trial in ours.trials) == 6
    assert [trial.tuned for trial in ours.trials] == [trial.tuned for trial in theirs.trials]
    assert np.allclose(ours.finals("valid/loss"), theirs.finals("valid/loss"), rtol=1e-3)
    assert {row[1] for row in tables.compute(results).rows} == {"23"}


@pytest.mark.slow
def test_a_torch_class_is_treated_alike_but_not_timed(tmp_path):
    torch = pytest.importorskip("torch")
    mine = benchmark.tunable("mine", torch.optim.AdamW, lr=RATES)
    twin = full(f"adamw:learning_rate={RATES}")
    assert list(mine.space.values()) == list(twin.space.values())
    ours = weights_after(mine, POINT | {"beta1": 0.7, "beta2": 0.9})
    assert_close(ours, weights_after(twin, POINT | {"b1": 0.7, "b2": 0.9}), 1e-4, 1e-5)
    assert mine.host_code != benchmark.tunable("mine", torch.optim.AdamW, lr=RATES, eps=1).host_code
    settings = {"tasks": "quadratic", "steps": 5, "seeds": 2, "trials": 3, "max_budget": 2}
    results = benchmark.run(
        optimizers=mine, references="sgd:learning_rate=0.1", out=tmp_path, **settings
    )
    table = tables.rankings(results)[0]
    row = next(dict(zip(table.header, r, strict=True)) for r in table.rows if r[0] == "mine")
    assert (row["in time"], row["failed"]) == ("-", "0") and "not comparable" in table.note
