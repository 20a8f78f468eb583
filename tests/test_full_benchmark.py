"""One benchmark under the full search: what it stores, what it gives back, and its reuse."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metaopt
from metaopt import MetaoptError, baselines, benchmark, learned, tasks
from metaopt.benchmark.report import comparisons, export, snippets, tables
from metaopt.benchmark.sweep import Sweep

pytestmark = pytest.mark.slow

STEPS, RATES = 12, (0.02, 0.08)
TARGETS = {"train": 1.0, "valid": 0.8, "test": 0.7, "old": -1.0}
MINE = benchmark.tunable("mine", baselines.SGD, learning_rate="1e-3..0.01..0.1")


class Shifted(tasks.Task):
    """Without noise. The weights start at 0, and each split's rows lie around its own target."""

    name, num_steps, splits = "shifted", STEPS, tuple(TARGETS)

    def __init__(self, curvature=1.0):
        self.curvature = curvature

    @property
    def data(self):
        return {split: np.float32([-0.3, 0, 0.3]) + target for split, target in TARGETS.items()}

    def num_rows(self, split):
        return 3

    def init(self, key):
        return {"w": jnp.zeros((1, 1)), "bias": jnp.zeros(1)}, None

    def batch(self, data, key, split="train"):
        return data[split][1:2]

    def loss(self, params, model_state, batch, key, training=True):
        error = (params["w"][0] + params["bias"]) / 2 - batch
        return (self.curvature if training else 1) * jnp.mean(error**2), (None, {})


def valid_loss(tx):
    task = Shifted()

    def step(carried, _):
        params, state = carried
        updates, state = tx.update(task.gradient(params, None, 1.0, None)[1], state, params)
        return (optax.apply_updates(params, updates), state), None

    params = task.init(None)[0]
    params = jax.lax.scan(step, (params, tx.init(params)), length=STEPS)[0][0]
    return task.loss(params, None, task.data["valid"], None)[0]


def run(out, **changes):
    options = {"tasks": Shifted(), "search": "full", "trials": 6, "seeds": 2, "progress": False}
    return benchmark.run(out=out, **options | {"optimizers": "adamw", "max_budget": 4} | changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out, pooled = tmp_path_factory.mktemp("full"), []
    for rate in RATES:
        architecture = learned.get("learnable_sgd")
        theta = jax.tree.map(lambda _, x=rate: jnp.log(x), architecture.init(jax.random.key(0)))
        learned.save(out / f"{rate}.safetensors", architecture, theta)
        pooled.append(f"{out}/{rate}.safetensors:label=pooled")
    run(out, optimizers=["adamw", MINE, *pooled], misdeclare=True)
    return out


@pytest.fixture
def results(folder):
    return benchmark.Results.read(folder)


@pytest.fixture
def trained(monkeypatch):
    """The number of runs in each call to train. No report is drawn."""
    calls, train = [], Sweep.train
    monkeypatch.setattr(export, "write", lambda *_: None)
    monkeypatch.setattr(
        Sweep,
        "train",
        lambda self, runs, *a, **k: calls.append(len(runs)) or train(self, runs, *a, **k),
    )
    return calls


def test_the_defaults_follow_the_search_and_the_task(results, tmp_path, trained):
    settings = results.settings
    assert (settings.steps, settings.split, settings.tuning_seeds) == (None, "valid", 1)
    assert results.tasks()[0].steps == STEPS and "12 steps" in tables.rankings(results)[0].title
    fixed = dict.fromkeys(["optimizers", "references"], "sgd:learning_rate=0.1")
    given = run(tmp_path, steps=200, split="train", max_budget=1, **fixed)
    assert (given.tasks()[0].steps, given.settings.split) == (200, "train")


def test_the_winner_and_its_snippet_reproduce_the_score(results):
    cell, names = results.cell("adamw", "shifted"), {"metaopt": metaopt}
    exec(snippets.snippet(results, cell, results.tasks()[0]), names)
    assert cell.outcome.tuned["weight_decay"] > 0  # which spares the bias only under a layout
    for tx in names["tx"], results.optimizer("adamw").as_optax(STEPS):
        assert valid_loss(tx) == pytest.approx(cell.outcome.finals("valid/loss")[0], rel=1e-5)


def test_the_winner_knows_what_the_task_told_it(tmp_path):
    class Stating(Shifted):
        def facts(self, num_steps):
            return tasks.Facts(epochs=4.0 * num_steps, fine_tuning=1.0)

    run(tmp_path, tasks=Stating(), optimizers="pretrained", references="sgd", max_budget=1)
    results = benchmark.Results.read(tmp_path)
    losses = results.cell("pretrained", "shifted").outcome.finals("valid/loss")
    measured = pytest.approx(losses[0], rel=1e-4)
    assert valid_loss(results.optimizer("pretrained").as_optax(STEPS)) == measured
    assert valid_loss(metaopt.pretrained().as_optax(STEPS)) != measured
    longer = results.optimizer("pretrained").as_optax(2 * STEPS).init(np.zeros(2, "float32"))
    assert longer.rule.memory.epochs == 8 * STEPS


def test_an_object_or_other_weights_must_be_given_again(results, folder):
    with pytest.raises(MetaoptError, match="given as an object"):
        results.optimizer("mine")
    assert results.optimizer("mine", source=MINE).name == "SGD_lr0.1"
    with pytest.raises(MetaoptError, match="other weights"):
        results.optimizer("pooled", source=folder / f"{RATES[1]}.safetensors")
    results.members("adamw", "shifted")[0].spec = "foreign.py:optimizer"
    with pytest.raises(MetaoptError, match="never import code"):
        results.optimizer("adamw")


def test_weights_under_one_label_pool(results):
    losses = [(0.8 - (1 - (1 - rate) ** STEPS)) ** 2 + 0.06 for rate in RATES]
    reference = results.cell("adamw", "shifted").outcome.finals("valid/loss")[0]
    gap = results.standing("pooled").gap
    assert gap.ratio == pytest.approx(np.mean(losses) / reference, rel=1e-4)
    assert gap.interval == pytest.approx(np.sort(losses) / reference, rel=1e-4)
    second = results.optimizer("pooled", member=1).as_optax(STEPS)
    assert valid_loss(second) == pytest.approx(losses[1], rel=1e-4)


def test_a_wrong_num_steps_changes_only_what_reads_it(results):
    for declared, outcome in results.cell("adamw", "shifted").misdeclared.items():
        expected = valid_loss(results.optimizer("adamw").as_optax(declared))
        assert declared in (6, 24)
        assert outcome.finals("valid/loss")[0] == pytest.approx(float(expected), rel=1e-5)
    rows = {name: row for name, *row in comparisons.misdeclared(results).rows}
    assert rows["mine"] == ["1.000"] * 4 != rows["adamw"]


def test_the_old_domain_counts_each_row_before_and_after(results):
    (table,) = comparisons.further_splits(results)
    assert table.rows[0] == ["before training", "1.06"]
    assert float(dict(table.rows)["mine"]) == pytest.approx((2 - 0.9**STEPS) ** 2 + 0.06, 1e-3)


def test_the_ladder_retunes_only_the_rate(results):
    cell = results.cell("adamw", "shifted")

    def kept(outcome):
        tuned = dict(outcome.tuned)
        return tuned.pop("learning_rate") * tuned.pop(
            "weight_decay"
        ) * outcome.steps, *tuned.values()

    assert cell.other_budgets[0].steps == 2 * STEPS
    assert kept(cell.other_budgets[0]) == pytest.approx(kept(cell.outcome), rel=0.02)


def test_the_ladder_stops_where_more_steps_do_not_help(tmp_path, trained):
    overfits = "sgd:learning_rate=0.2"
    results = run(tmp_path, optimizers=MINE, references=overfits, trials=3)
    budgets = [o.steps for o in results.cell(overfits, "shifted").other_budgets]
    assert max(budgets) == 2 * STEPS and round(STEPS / 2) in budgets
    standing, table = results.standing("mine"), tables.rankings(results)[0]
    assert standing.saturated == ("shifted",) and np.isnan(standing.speedup)
    assert "in steps" not in table.header and "means nothing" in table.note


def edited(folder, to, **versions):
    record = json.loads((folder / "results.json").read_text())
    record["versions"] |= versions
    to.write_text(json.dumps(record))
    return to


def test_reuse_takes_what_agrees_and_runs_the_rest(results, folder, tmp_path, trained):
    options = {"reuse": folder, "max_budget": 2, "optimizers": ["adamw", MINE]}
    again = run(tmp_path / "a", **options)
    assert not trained and again.cell("mine", "shifted").reused_from == str(folder)
    assert again.cell("adamw", "shifted").outcome == results.cell("adamw", "shifted").outcome
    other = benchmark.tunable("mine", baselines.SGD, learning_rate="1e-3..0.05")
    with pytest.warns(UserWarning, match="mine on shifted is not reused.*other options"):
        run(tmp_path / "b", **options | {"optimizers": other})
    assert sum(trained) == 6 + 2


@pytest.mark.parametrize(
    ("jax_version", "changes", "reason"),
    [
        (jax.__version__, {"seed": 1}, "seed is 0, not 1"),
        (jax.__version__, {"steps": 11}, "steps is 12, not 11"),
        (jax.__version__, {"tasks": Shifted(0.5)}, "code of the task"),
        ("0.1", {"tasks": Shifted(0.5)}, "first seed scores otherwise"),
    ],
)
def test_reuse_says_what_disagrees(jax_version, changes, reason, folder, tmp_path, trained):
    stored = edited(folder, tmp_path / "old.json", jax=jax_version)
    with pytest.warns(UserWarning, match=reason):
        again = run(
            tmp_path, reuse=stored, optimizers=MINE, references=MINE, max_budget=1, **changes
        )
    assert again.cell("mine", "shifted").reused_from is None and sum(trained) >= 6 + 2


def test_reuse_across_versions_costs_one_run(folder, tmp_path, trained):
    stored = edited(folder, tmp_path / "old.json", jax="0.1")
    again = run(tmp_path, reuse=stored, optimizers=MINE, references=MINE, max_budget=1)
    assert trained == [1] and again.cell("mine", "shifted").reused_from


def test_more_trials_continue_from_the_cache(folder, tmp_path, trained):
    shutil.copytree(folder / "cells", tmp_path / "cells")
    run(tmp_path, optimizers=MINE, references=MINE, max_budget=1, trials=8)
    assert sum(trained) <= 3 + 2  # a round that the smaller budget cut short runs again
