import csv
import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import optax
import pytest
from helpers import DATA, ROOT, assert_close, scalars
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from metaopt import MetaoptError, base, benchmark, tasks
from metaopt._util import progress
from metaopt.benchmark import settings, variants
from metaopt.benchmark.trainer import Trainer
from metaopt.cli import flags
from metaopt.tasks.resolve import families_of

SLOW = "sgd:learning_rate=0.02"
NASTY = "=<script>$x_$/../a"
COMMON = {
    "tasks": f"{DATA}/bowl.py:task",
    "steps": 20,
    "seeds": 3,
    "references": SLOW,
    "search": "grid",
    "split": "train",
    "progress": False,
}


class TwoSteps(base.Optimizer):
    name = NASTY

    def rule(self, num_steps):
        def update(grad, state, params, grad_fn, **_):
            return -0.02 * (grad + grad_fn(params - 0.02 * grad)), state

        return optax.GradientTransformationExtraArgs(lambda _: (), update)


class Charged(TwoSteps):
    name, gradients_per_step = "charged", 2


class Broken(base.Optimizer):
    def rule(self, num_steps):
        raise RuntimeError("no rule today")


class Huge(tasks.Task):
    def init(self, key):
        return jax.numpy.zeros((10**6, 10**6)), None

    def batch(self, data, key, split="train"):
        return ()

    def loss(self, params, model_state, batch, key, training=True):
        return params.sum(), (None, {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("benchmark")
    others = ["sgd", "sgd:learning_rate=1e9", f"{SLOW},ema=0.999999,label=ema"]
    benchmark.run(optimizers=[TwoSteps(), Charged(), Broken(), *others], out=out, **COMMON)
    return out


@pytest.fixture
def results(folder):
    return benchmark.Results.read(folder)


def test_known_speedups(results):
    assert results.standing(SLOW).speedup == 1
    assert results.standing(NASTY).speedup == pytest.approx(2, rel=0.03)
    assert results.standing("charged").speedup == pytest.approx(1, rel=0.03)
    assert results.standing("ema").bound == "<"


def test_failures_are_counted_and_the_rest_finish(results):
    diverged, broken = results.standing("sgd:learning_rate=1000000000"), results.standing("Broken")
    assert (diverged.diverged, diverged.speedup) == (3, pytest.approx(1 / 8))
    assert (broken.failed_cells, broken.speedup) == (1, pytest.approx(1 / 8))
    assert [cell.error for cell in results.failures] == ["RuntimeError: no rule today"]


def test_tuning_has_its_own_seeds(results):
    outcome = results.cell("sgd", "bowl.py:task").outcome
    chosen = min(outcome.trials, key=lambda trial: trial.score or np.inf)
    assert chosen.tuned == outcome.tuned and len(outcome.trials) >= 7
    assert chosen.score != pytest.approx(np.mean(outcome.finals("train/loss")[:2]), rel=1e-6)
    assert results.standing("sgd").speedup > 4


def test_outputs_keep_names_as_text(folder):
    json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "=&lt;script&gt;" in page and 'src="http' not in page
    assert (
        next(csv.DictReader((folder / "results.csv").read_text().splitlines()))["optimizer"]
        == f"'{NASTY}"
    )
    assert (folder / "figures/ranking.pdf").read_bytes().startswith(b"%PDF")
    assert len(list((folder / "figures").glob("task-*.pdf"))) == 1
    assert r"=$<$script$>$\$x\_\$/../a & 1.9" in (folder / "tables.tex").read_text()
    assert r"| =&lt;script>&#36;x\_&#36;/../a | 1.9" in (folder / "tables.md").read_text()
    runs = [path.parent for path in (folder / "events").rglob("events.*")]
    assert len(runs) == 6 and {run.parent.parent for run in runs} == {folder / "events"}
    for run in runs:
        assert [step for step, _ in scalars(run, "bowl.py:task/valid/loss")] == list(
            range(0, 21, 2)
        )
        content = (
            EventAccumulator(str(run))
            .Reload()
            .PluginTagToContent("hparams")["_hparams_/experiment"]
        )
        columns = {
            info.name for info in HParamsPluginData.FromString(content).experiment.hparam_infos
        }
        assert columns == {"optimizer", "task", "learning_rate"}


@pytest.mark.slow
def test_only_new_or_changed_cells_run(folder, tmp_path, monkeypatch):
    out, trained, train = shutil.copytree(folder, tmp_path / "out"), set(), Trainer.train
    monkeypatch.setattr(
        Trainer,
        "train",
        lambda self, *a, **k: trained.add(self._candidate.label) or train(self, *a, **k),
    )
    benchmark.run(optimizers=["sgd", "sgd:learning_rate=0.03,label=new"], out=out, **COMMON)
    assert trained == {"new"}
    (earlier,) = (out / "earlier").iterdir()
    assert earlier.read_bytes() == (folder / "results.json").read_bytes()
    (tmp_path / "bowl.py").write_text((DATA / "bowl.py").read_text().replace("/ 4", "/ 5"))
    benchmark.run(optimizers=[SLOW], out=out, **COMMON | {"tasks": f"{tmp_path}/bowl.py:task"})
    assert trained == {"new", SLOW}
    with pytest.raises(MetaoptError, match="other code or data"):
        benchmark.report(folder, out, out=tmp_path / "merged")


def test_report_merges_and_refuses(folder, results, tmp_path):
    stored = json.loads((folder / "results.json").read_text())
    parts = [stored | {"cells": stored["cells"][:2]}, stored | {"cells": stored["cells"][2:]}]
    parts.append(parts[1] | {"settings": stored["settings"] | {"seed": 1}})
    paths = [tmp_path / f"{index}.json" for index in range(3)]
    for path, part in zip(paths, parts, strict=True):
        path.write_text(json.dumps(part))
    assert benchmark.report(*paths[:2], out=tmp_path / "merged").ranking() == results.ranking()
    with pytest.raises(MetaoptError, match=r"not comparable.*seed is 1, not 0"):
        benchmark.report(paths[0], paths[2], out=tmp_path / "refused")


@pytest.mark.slow
def test_random_search_on_a_validation_metric_at_two_horizons(tmp_path):
    options = {
        "search": "random",
        "trials": 4,
        "split": "valid",
        "metric": "-closeness",
        "horizons": 5,
    }
    results = benchmark.run(
        optimizers=["sgdm", "learnable_sgd"], tune_learned=True, out=tmp_path, **COMMON | options
    )
    outcome = results.cell("sgdm", "bowl.py:task (5 steps)").outcome
    assert outcome.steps == 5 and len({trial.tuned["momentum"] for trial in outcome.trials}) == 4
    assert all(-1 < trial.score < 0 for trial in outcome.trials)
    assert results.standing("learnable_sgd").trials == 4
    assert results.standing("sgdm", variant="5 steps").speedup > 1


@pytest.mark.slow
def test_the_accelerators_batches_give_the_same_scores(tmp_path, monkeypatch):
    options = COMMON | {"optimizers": "sgd", "references": "sgd", "steps": 60, "max_budget": 1}
    plain = benchmark.run(out=tmp_path / "plain", **options)
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    sizes, trace = set(), Trainer.trace
    monkeypatch.setattr(
        Trainer, "trace", lambda self, runs, *a: sizes.add(runs) or trace(self, runs, *a)
    )
    # 14 tuning runs, 4 more if the grid extends, 3 seeds, and one for each device to be timed.
    for name, limit, expected in [("roomy", None, {14, 4, 2}), ("tight", 1e-9, {2})]:
        sizes.clear()
        batched = benchmark.run(out=tmp_path / name, memory_gib=limit, devices=2, **options)
        assert sizes == expected and not batched.failures
        ours, theirs = (r.cell("sgd", "bowl.py:task").outcome for r in (batched, plain))
        assert ours.tuned == theirs.tuned and batched.cell("sgd", "bowl.py:task").timing
        assert_close(ours.finals("train/loss"), theirs.finals("train/loss"), rtol=1e-2)


@dataclasses.dataclass
class Wide(tasks.Task):
    width: int = 3

    def init(self, key):
        return jax.numpy.ones(self.width), None

    def batch(self, data, key, split="train"):
        return ()

    def loss(self, params, model_state, batch, key, training=True):
        return (params**2).sum(), (None, {})


def test_other_widths(tmp_path):
    (tmp_path / "my.py").write_text(
        "import jax, metaopt\ndef make(width=4):\n    return metaopt.tasks.from_arrays("
        "init=lambda key: jax.numpy.ones(width), loss=lambda p, b, k: p.sum(), "
        "data=jax.numpy.ones(400))"
    )
    sources = ["ackley:width=0.5", Wide(), f"{tmp_path}/my.py:make"]
    entries = variants.entries(families_of(sources), sources, benchmark.Settings(widths=2))
    sizes = [tasks.checks.count_parameters(entry.family) for entry in entries]
    assert sizes[3:] == [2 * size for size in sizes[:3]] and entries[4].name == "task (2x width)"
    with pytest.raises(MetaoptError, match="take a width"):
        benchmark.run(optimizers=SLOW, widths=2, out=tmp_path, **COMMON)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "baselines").glob("*.toml")), ids=lambda path: path.stem
)
def test_committed_results_belong_to_their_files(path):
    given = benchmark.Settings.read(path).model_dump(exclude_unset=True)
    names = [family.name for spec in given.pop("tasks") for family in tasks.from_spec(spec)]
    if not (path.with_suffix("") / "results.json").exists():
        return  # it has yet to run
    results = benchmark.Results.read(path.with_suffix(""))
    assert [task.name for task in results.tasks()] == names  # they may be merged from several runs
    named = {*given.pop("optimizers"), *results.settings.references}
    assert named == {*results.settings.optimizers, *results.settings.references}
    given.pop("reuse", None)
    assert given.items() <= results.settings.model_dump().items() and not results.failures


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval_batches": 1e6}, "--eval-batches.* to 100,000"),
        ({"seeds": 1e9}, "--seeds.* to 10,000"),
        ({"tuning_seeds": 1e9}, "--trials times --tuning-seeds"),
        ({"steps": 2e9}, "--steps.* to 100,000,000"),
        ({"horizons": [5, 2e9]}, "--horizons.* to 100,000,000"),
        ({"tasks": Huge()}, r"needs about [\d,.]+ GiB"),
        ({"precision": "best"}, "--precision.*highest"),
    ],
)
def test_a_benchmark_that_cannot_run_is_refused_at_once(change, message, tmp_path):
    with pytest.raises(MetaoptError, match=message):
        benchmark.run(optimizers="sgd", out=tmp_path / "out", **COMMON | change)
    assert not (tmp_path / "out").exists()


def test_results_beyond_the_limits_still_open(tmp_path):
    stored = json.loads((DATA / "format_1/results.json").read_text())
    stored["settings"] |= {"eval_batches": 10**6, "tuning_seeds": 10**9}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    read = benchmark.Results.read(tmp_path).settings
    assert (read.eval_batches, read.precision) == (10**6, "default")


@pytest.mark.slow
def test_precision_reaches_the_programs_the_cache_and_the_results(tmp_path, monkeypatch):
    seen, train = [], Trainer.train

    def watched(self, *arguments, **options):
        seen.append(jax.config.jax_default_matmul_precision)
        return train(self, *arguments, **options)

    def run(**changes):
        return benchmark.run(optimizers=SLOW, max_budget=1, out=tmp_path, **COMMON | changes)

    monkeypatch.setattr(Trainer, "train", watched)
    run(), run(precision="Highest"), run()
    with jax.default_matmul_precision("high"):
        assert run().settings.precision == "high"
    assert seen == [None, "highest", "high"]
    with pytest.raises(MetaoptError, match="precision is 'default', not 'high'"):
        benchmark.report(tmp_path, DATA / "format_1/results.json", out=tmp_path / "merged")


def test_progress_moves_within_a_cell(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    options = {"steps": 40_000, "max_budget": 1, "progress": True}
    benchmark.run(optimizers=SLOW, out=tmp_path, **COMMON | options)
    shares = re.findall(r"ETA .* part 1 of 1, .* on bowl.py:task: (\d+)", capsys.readouterr().err)
    assert shares == ["25", "50", "75", "99"]


@pytest.mark.parametrize(("given", "trials"), [({}, 16), ({"search": "grid"}, 7)])
def test_flags_python_and_files_share_their_defaults(given, trials, tmp_path):
    (tmp_path / "b.toml").write_text(benchmark.Settings().to_toml())
    _, _, _, parsed = flags.parse(
        "benchmark", benchmark.Settings, [f"--{k}={v}" for k, v in given.items()]
    )
    task = Wide()
    task.num_steps = 33
    for source in None, benchmark.Settings(), tmp_path / "b.toml":
        found = settings.completed(benchmark.Settings.of(source, parsed), [task])
        assert (settings.steps_for(task, found), found.split, found.trials) == (33, "valid", trials)
