"""One benchmark under the full search: what it stores, what it gives back, and its reuse."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import metaopt
from metaopt import MetaoptError, baselines, benchmark, learned, tasks
from metaopt.benchmark.report import export, snippets, tables
from metaopt.benchmark.trainer import Trainer

pytestmark = pytest.mark.slow

STEPS, RATES = 12, (0.02, 0.08)
TARGETS = {"train": 1.0, "valid": 0.8, "test": 0.7, "old": -1.0}
PLAIN = {"schedule": None, "weight_decay": 0.0, "outer_rate_factor": 1.0}
MINE = benchmark.tunable("mine", baselines.SGD, learning_rate="1e-3..0.01..0.1", **PLAIN)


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
    options = {"tasks": Shifted(), "trials": 6, "seeds": 2, "progress": False}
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
    calls, train = [], Trainer.train
    monkeypatch.setattr(export, "write", lambda *_: None)
    monkeypatch.setattr(
        Trainer,
        "train",
        lambda self, runs, *a, **k: calls.append(len(runs)) or train(self, runs, *a, **k),
    )
    return calls


def test_the_defaults_follow_the_search_and_the_task(results, tmp_path, trained):
    settings = results.settings
    assert (settings.steps, settings.split, settings.tuning_seeds) == (None, "valid", 1)
    assert (settings.search, settings.finalists) == ("full", 3)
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
            return tasks.Facts(epochs=4.0 * num_steps, fine_tuning=0.0)

    run(tmp_path, tasks=Stating(), optimizers="pretrained", references="pretrained", max_budget=1)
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
    assert results.optimizer("mine", source=MINE).name.startswith("ByRole_(SGD_lr0.1)")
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
    spread = 12.706 * abs(np.log(losses[0] / losses[1])) / 2  # by Student's t for two members
    assert gap.interval == pytest.approx(gap.ratio * np.exp([-spread, spread]), rel=1e-2)
    second = results.optimizer("pooled", member=1).as_optax(STEPS)
    assert valid_loss(second) == pytest.approx(losses[1], rel=1e-4)


def test_a_wrong_num_steps_changes_only_what_reads_it(results):
    for declared, outcome in results.cell("adamw", "shifted").misdeclared.items():
        expected = valid_loss(results.optimizer("adamw").as_optax(declared))
        assert declared in (6, 24)
        assert outcome.finals("valid/loss")[0] == pytest.approx(float(expected), rel=1e-5)
    rows = {name: row for name, *row in tables.misdeclared(results).rows}
    assert rows["mine"] == ["1.000"] * 4 != rows["adamw"]


def test_the_old_domain_counts_each_row_before_and_after(results):
    (table,) = tables.further_splits(results)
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


def test_a_task_counts_where_more_steps_do_not_help(tmp_path, trained):
    overfits = "sgd:learning_rate=0.2"
    results = run(tmp_path, optimizers="sgd:learning_rate=0.16,label=mine", references=overfits)
    budgets = [o.steps for o in results.cell(overfits, "shifted").other_budgets]
    assert max(budgets) == 2 * STEPS and round(STEPS / 2) in budgets
    standing, table = results.standing("mine"), tables.rankings(results)[0]
    assert standing.saturated == ("shifted",) and "More steps do not help" in table.note
    assert standing.speedup < 0.5 and standing.gap.ratio < 1  # a shorter run beats them both
    assert f"A shorter run of {overfits} scores better on shifted." in table.note


@pytest.mark.parametrize(("rate", "is_named"), [(0.02, True), (1e-5, False)])
def test_a_task_is_named_where_the_untuned_reference_wins(tmp_path, rate, is_named):
    specs = {"optimizers": f"sgd:learning_rate={rate},label=untuned slow"}
    results = run(tmp_path, references="sgd:learning_rate=1e-4,label=slow", max_budget=1, **specs)
    assert (
        "Untuned slow beats tuned slow on shifted" in tables.rankings(results)[0].note
    ) == is_named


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
    other = benchmark.tunable("mine", baselines.SGD, learning_rate="1e-3..0.05", **PLAIN)
    with pytest.warns(UserWarning, match="mine on shifted is not reused.*other options"):
        run(tmp_path / "b", **options | {"optimizers": other})
    assert sum(trained) == 6 + 3 * 2 + 2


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
    assert sum(trained) <= 3 + 3 * 2 + 2  # a round that the smaller budget cut short runs again


def test_a_stopped_benchmark_resumes_from_one_file(results, tmp_path, trained, monkeypatch):
    """That file may be committed, and the next machine has no cache."""
    options, train = {"optimizers": ["adamw", MINE], "max_budget": 2}, Trainer.train

    def stopping_at(steps):
        def stopping(self, runs, horizon, *arguments, **more):
            if (self._candidate.label, horizon) == steps:
                raise KeyboardInterrupt
            return train(self, runs, horizon, *arguments, **more)

        return stopping

    for place, stop in enumerate([("mine", STEPS), ("adamw", STEPS // 2)]):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "train", stopping_at(stop))
            run(tmp_path / str(place), **options)
        (tmp_path / str(place + 1)).mkdir()
        shutil.copy(tmp_path / f"{place}/unfinished.json", tmp_path / str(place + 1))
    trained.clear()
    resumed = run(tmp_path / "2", **options)
    budgets = resumed.cell("adamw", "shifted").other_budgets
    assert sum(trained) == len(budgets[1].trials) + 2 and budgets[1].steps == STEPS // 2
    assert resumed.cell("mine", "shifted").outcome == results.cell("mine", "shifted").outcome
    assert not (tmp_path / "2/unfinished.json").exists()


def test_an_untuned_rival_takes_one_setting_from_another_suite(tmp_path):
    def named(name, curvature, steps):
        task = Shifted(curvature)
        task.name, task.num_steps = name, steps
        return task

    options = dict.fromkeys(["optimizers", "references"], "sgd:learning_rate=0.1")
    options |= {"untuned": "sgd", "max_budget": 1, "trials": 8}
    chosen = run(tmp_path / "a", tasks=[named("a", 1.0, 10), named("b", 2.0, 20)], **options)
    point = chosen.record.untuned["untuned sgd"].point
    applied = run(tmp_path / "b", untuned_from=tmp_path / "a", **options)
    for results, task, steps in [(chosen, "a", 10), (chosen, "b", 20), (applied, "shifted", STEPS)]:
        outcome = results.cell("untuned sgd", task).outcome
        rate, decay = outcome.tuned["learning_rate"], outcome.tuned["weight_decay"]
        assert rate == point["learning_rate"] and not outcome.trials
        assert rate * decay * steps == pytest.approx(point["weight_decay"], rel=0.01)
    stored = benchmark.Results.read(tmp_path / "b")
    loss = valid_loss(stored.optimizer("untuned sgd").as_optax(STEPS))
    assert loss == pytest.approx(outcome.finals("valid/loss")[0], rel=1e-4) and loss < 0.08
    assert tables.untuned(stored).rows[0][1:3] == ["2 tasks, 0 of them here", "8"]
    with pytest.raises(MetaoptError, match="no setting for untuned adamw"):
        run(tmp_path / "c", untuned_from=tmp_path / "a", **options | {"untuned": "adamw"})


class Rewarded(Shifted):
    """It is judged by a return, which changes sign, as its loss does."""

    name, metric, splits = "rewarded", "max:return", ("train",)

    def loss(self, params, model_state, batch, key, training=True):
        loss = super().loss(params, model_state, batch, key, training)[0] - 0.5
        return loss, (None, {"return": -loss})


def test_each_task_is_judged_by_its_own_split_and_metric(tmp_path):
    slow, fast = "sgd:learning_rate=0.01", "sgd:learning_rate=0.02"
    run(tmp_path, tasks=[Shifted(), Rewarded()], optimizers=[fast, MINE], references=slow)
    results = benchmark.Results.read(tmp_path)
    assert [task.curve for task in results.tasks()] == ["valid/loss", "train/return"]
    for speedup in results.standing(fast).by_task.values():
        assert speedup == (pytest.approx(2, rel=0.02), "")
    assert [one.optimizer for one in results.ranking()] == ["mine", fast, slow]
    assert results.cell("mine", "rewarded").outcome.tuned == {"learning_rate": 0.1}
    gain = 0.99 ** (2 * STEPS) - 0.98 ** (2 * STEPS)
    name, _, text = tables.gaps(results).rows[1]
    assert name == "rewarded, train return (higher is better)" and text == f"+{gain:.3g} ± 0"
    assert "learning_rate=0.1 (end of its range)" in (tmp_path / "tables.md").read_text()


class Normalised(Shifted):
    """Its state follows the weights, as batch norm's does, and its score is how far it lags."""

    def init(self, key):
        return super().init(key)[0], jnp.zeros(1)

    def loss(self, params, model_state, batch, key, training=True):
        if not training:
            return abs(model_state - params["bias"])[0], (model_state, {})
        return super().loss(params, None, batch, key)[0], ((model_state + params["bias"]) / 2, {})


def test_the_models_state_is_refreshed_at_averaged_weights(tmp_path, trained):
    both = dict.fromkeys(["optimizers", "references"], "sgd:learning_rate=0.05,ema=0.9,label=ema")
    results = run(tmp_path, tasks=Normalised(), max_budget=1, **both)
    assert results.cell("ema", "shifted").outcome.finals("valid/loss")[0] < 1e-5


def test_the_search_is_not_left_behind_by_an_ordinary_point(tmp_path, trained):
    """On this autoencoder, high rates do well on some seeds and badly on others."""
    rows = np.float32(load_digits().data[np.random.default_rng(0).permutation(1797)] / 16)

    def init(key):
        sizes = zip(("l0", "head"), jax.random.split(key), [(64, 24), (24, 64)], strict=True)
        return {
            name: {"w": jax.random.normal(k, (a, b)) / a**0.5, "b": jnp.zeros((b,))}
            for name, k, (a, b) in sizes
        }

    def loss(params, batch, key):
        first, head = params["l0"], params["head"]
        hidden = jax.nn.relu(batch @ first["w"] + first["b"][None])
        return jnp.mean((hidden @ head["w"] + head["b"][None] - batch) ** 2)

    task = tasks.from_arrays(
        init=init, loss=loss, data=rows[:1100], valid=rows[1100:1450], batch_size=32
    )
    plain = "adamw:learning_rate=0.025,b1=0.7,b2=0.9,schedule=warmup_linear,label=plain"
    results = run(
        tmp_path, tasks=task, optimizers=plain, steps=100, trials=16, seeds=4, max_budget=1
    )
    assert results.standing("plain").gap.ratio > 1 / 1.15
