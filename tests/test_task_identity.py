"""What `train` and `benchmark` say about a task, how they score it, and what they notice of it."""

import itertools
import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA

import metaopt
from metaopt import MetaoptError, benchmark, tasks
from metaopt._run.mesh import Mesh
from metaopt.benchmark.results import merge
from metaopt.benchmark.workload import Workload
from metaopt.learned import weights
from metaopt.outer_train.checkpoints import Checkpoints

SGD = "sgd:learning_rate=0.4"
BENCHMARK = {"optimizers": SGD, "references": SGD, "steps": 6, "seeds": 1, "max_budget": 1}
BENCHMARK |= {"devices": 1, "eval_batches": 2}
TRAIN = {"optimizer": "learnable_sgd", "pairs": 1, "window": 2, "devices": 1, "evaluate_every": 0}
LINE = (
    "task: streamed in chunks of 8 train, 3 valid rows; each has float32[]; your own model, "
    "batches of 2; 1 parameter"
)


def stream(changed_from=np.inf):
    """Chunks of four steps. Rows are 1, and 5 from that step on."""
    return tasks.from_arrays(
        init=lambda key: jnp.zeros(()),
        loss=lambda params, batch, key: jnp.mean((params - batch) ** 2),
        data=(np.full(2, 1 + 4 * (n >= changed_from), "float32") for n in itertools.count()),
        valid=np.ones(3, "float32"),
        batch_size=2,
        chunk_rows=8,
    )


@pytest.mark.parametrize("route", ["cpu", "accelerator"])
def test_final_scores_count_each_row_once(route, monkeypatch):
    if route == "accelerator":
        monkeypatch.setenv("METAOPT_ROUTE", route)
    rows = np.linspace(0, 1, 1000, dtype="float32")
    task = tasks.from_arrays(
        init=lambda key: jnp.zeros(()),
        loss=lambda params, batch, key: jnp.mean(batch) + params,
        data=np.full(64, 7, "float32"),
        valid=rows,
        test=3 * rows[::-9],
    )
    workload = Workload(task, benchmark.Settings(eval_batches=2), Mesh(2))
    runs = workload.mesh.shard((np.arange(4, dtype="float32"), None))
    points = [workload.evaluate(runs, task.splits, step, horizon=2) for step in (1, 2)]
    for offset, scores in enumerate(workload.read_scores(points, task.splits)):
        finals = [scores[f"{split}/loss"][-1] - offset for split in task.splits]
        assert finals == pytest.approx([7, 0.5, 1.5], abs=1e-5)
    tuning = workload.read_scores([workload.evaluate(runs, ("valid",), 2, 2)], ("valid",))
    assert tuning[0] == {"valid/loss": [pytest.approx(0.5, abs=1e-6)]}
    traced = workload.exact_programs["valid"].trace(workload.feeder.shapes, runs)
    assert "while[" not in str(traced.jaxpr)


def test_the_cache_notices_how_held_out_rows_are_picked():
    def fingerprint(rows=3, factor=1.0):
        task = stream()
        task.num_rows = lambda split: rows
        task.batch_of = lambda data, rows, split: factor * data[split][rows]
        return Workload(task, benchmark.Settings(), Mesh(1)).evaluation_fingerprint

    assert fingerprint() == fingerprint()
    assert len({fingerprint(), fingerprint(rows=2), fingerprint(factor=2.0)}) == 3


@pytest.mark.slow
def test_the_cache_notices_an_array_that_jax_keeps_out_of_the_program():
    code = """
import numpy as np
from metaopt.benchmark.workload import hash_program
arrays = [np.arange(1000.0), np.arange(1000.0), np.arange(1000.0)[::-1]]
first, same, other = (hash_program(lambda x: x * array, 1.0) for array in arrays)
assert first == same != other
"""
    environment = os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.slow
def test_a_benchmark_describes_its_task_and_notices_later_rows(tmp_path, capsys, monkeypatch):
    def run(task, out="out", **options):
        results = benchmark.run(tasks=task, out=tmp_path / out, **BENCHMARK | options)
        return results.cell(SGD, "task").outcome.finals("valid/loss")[0]

    first = run(stream())
    assert capsys.readouterr().err.splitlines()[0] == LINE
    assert LINE in (tmp_path / "out/report.html").read_text()
    (tmp_path / "first.json").write_bytes((tmp_path / "out/results.json").read_bytes())
    with monkeypatch.context() as patch:
        patch.delattr("metaopt.benchmark.trainer.Trainer.train")
        assert run(stream(changed_from=8), progress=False) == first  # rows that it never reads
    assert not capsys.readouterr().err
    assert first < 0.1 and run(stream(changed_from=4)) > 0.5
    with pytest.raises(MetaoptError, match="other code or data"):
        merge([tmp_path / "first.json", tmp_path / "out"])


@pytest.mark.slow
def test_training_describes_its_task_and_notices_later_rows(tmp_path, capsys, monkeypatch):
    def train(task, steps, **options):
        return metaopt.train(tasks=task, out=tmp_path, outer_steps=steps, **TRAIN | options)

    train(stream(), 3)  # two outer steps a chunk
    assert capsys.readouterr().err.splitlines()[0] == LINE
    assert weights.read(tmp_path).provenance["descriptions"] == [LINE]
    with pytest.raises(MetaoptError, match="The data of task has changed"):
        train(stream(changed_from=7), 4, progress=False)
    assert not capsys.readouterr().err

    save = Checkpoints.save

    def save_without_streams(self, step, state, notes, weights):
        save(self, step, state, {key: notes[key] for key in notes.keys() - {"streams"}}, weights)

    monkeypatch.setattr(Checkpoints, "save", save_without_streams)
    assert train(stream(changed_from=8), 4).finished
    assert train(stream(changed_from=7), 4).finished


@pytest.mark.parametrize("split", ["train", "valid"])
def test_sampled_scores_never_merge_silently_with_exact_ones(split, tmp_path):
    old = json.loads((DATA / "format_1/results.json").read_text())
    if split == "valid":
        old = json.loads(json.dumps(old).replace('"train/', '"valid/'))
        old["settings"]["split"] = split
    new = old | {"format_version": 2, "evaluation": "each_row"}
    new["tasks"] = [task | {"description": "new", "stream_digest": "1"} for task in old["tasks"]]
    paths = [tmp_path / "old.json", tmp_path / "new.json"]
    for path, content in zip(paths, (old, new), strict=True):
        path.write_text(json.dumps(content))
    assert [merge([p, p]).record.evaluation for p in paths] == ["sampled", "each_row"]
    if split == "valid":
        with pytest.raises(MetaoptError, match=r"not comparable.*each row once"):
            merge(paths)
    else:
        with pytest.warns(UserWarning, match="Only the training scores are comparable"):
            merged = merge(paths).record
        assert (merged.evaluation, merged.tasks[0].description) == ("mixed", "new")
