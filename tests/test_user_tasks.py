import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT

from metaopt import MetaoptError, baselines, benchmark, tasks
from metaopt._config import user_code
from metaopt._run import inner
from metaopt.tasks import evaluation, streams

X = np.random.default_rng(0).normal(size=(400, 3)).astype("float32")


def squared(params, batch, key):
    return jnp.mean((batch["x"] @ (params - 1)) ** 2)


def make(loss=squared, data=None, **options):
    data = {"x": X} if data is None else data
    return tasks.from_arrays(
        init=lambda key: jnp.zeros(3), loss=loss, data=data, **{"batch_size": 8} | options
    )


@pytest.mark.parametrize("path", sorted((ROOT / "tasks").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_worked_examples(path):
    for library in {"equinox_loader": ["torch"], "nnx_batch_norm": ["flax.nnx"]}.get(path.stem, []):
        pytest.importorskip(library, exc_type=ImportError)
    (task,), optimizer, key = (
        tasks.from_spec(f"{path}:task"),
        baselines.Adam(0.03),
        jax.random.key(0),
    )

    def before_and_after(data):
        start = optimizer.init(*task.init(key))
        end, _ = jax.lax.scan(
            lambda s, k: inner.train_step(task, optimizer, s, data, inner.step_keys(k)),
            start,
            jax.random.split(key, 150),
        )
        batch = task.batch(data, key, task.splits[-1])
        return [
            inner.evaluate(task, s.params, s.model_state, batch, key)["loss"] for s in (start, end)
        ]

    before, after = jax.jit(before_and_after)(task.data)
    assert after < 0.7 * before


def test_the_common_scale_ignores_units_sign_and_offset():
    def score(factor, offset):
        task = make(lambda *arguments: factor * squared(*arguments) + offset)
        return np.diff(task.normalize(factor * np.float32([3, 1, 0.1]) + offset))

    np.testing.assert_allclose(score(1e-4, 0), np.log([1 / 3, 0.1]), rtol=1e-3)
    np.testing.assert_allclose(score(1e5, 0), np.log([1 / 3, 0.1]), rtol=1e-3)
    negative = score(1, -50)
    assert (negative > -3).all() and (negative < -0.1).all()
    np.testing.assert_allclose(score(1e3, 1e6), negative, rtol=1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": lambda p, b, k: b["x"] @ p}, r"must be a scalar; got shape \(8,\)"),
        ({"loss": lambda p, b, k: jnp.log(p).sum()}, "not finite at the start"),
        ({"loss": lambda p, b, k: b["z"]}, "fails on its first batch. KeyError"),
        ({"data": {"x": X, "y": X[:5]}}, "x has 400 rows, y has 5 rows"),
        ({"data": {"x": X, "y": np.arange(400)}, "classes": {"y": 10}}, "out of range"),
        ({"data": {"x": np.where(np.arange(400)[:, None] == 7, np.nan, X)}}, "NaN.*row 7"),
        ({"data": {"x": X[:5]}}, "5 rows, fewer than batch_size=8"),
        ({"data": {"x": np.array(["a"] * 9)}}, "must be numbers"),
        ({"valid": {"x": X[:, :2]}}, "Rows of the valid data"),
        ({"eval_loss": lambda params: 0}, "fails on its first batch. TypeError"),
        ({"data": iter(())}, "no rows"),
        ({"data": iter([{"x": X}, {"x": X[:, :2]}])}, "batches of the training data differ"),
        ({"data": (1 / 0 for _ in "a")}, "batch 0 of the training data failed. ZeroDivision"),
        ({"data": {"x": [[1, 2], [3]]}}, "rows differ in shape"),
        ({"valid": itertools.repeat({"x": X[:1]})}, "no end to the valid data"),
    ],
)
def test_bad_tasks_name_their_cause(arguments, message):
    with pytest.raises(MetaoptError, match=message):
        make(**arguments)


@pytest.mark.parametrize("source", ["memory map", "iterator"])
def test_streams_cover_the_data_in_repeatable_chunks(source, tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}
    if source == "iterator":
        data = ({"x": rows} for rows in np.array_split(X, 23))
    task = make(data=data, chunk_rows=96)
    chunks = [task.data_at(12 * index)["train"]["x"] for index in range(5)]
    assert {chunk.shape for chunk in chunks} == {(96, 3)}
    assert set(np.concatenate(chunks)[:, 0]) == set(X[:, 0])
    assert (task.data_at(13)["train"]["x"] == chunks[1]).all()


def test_a_benchmark_moves_through_the_stream(tmp_path):
    """Rows count up by chunk, and SGD at rate 1 lands on the latest batch's mean."""
    batches = ({"x": np.full((16, 3), index, "float32")} for index in itertools.count())
    task = make(lambda p, b, k: jnp.sum((p - b["x"].mean(0)) ** 2) / 2, batches, chunk_rows=16)
    results = benchmark.run(
        optimizers=["sgd:learning_rate=1"],
        references=["sgd:learning_rate=1"],
        tasks=[task],
        steps=9,
        seeds=1,
        out=tmp_path,
    )
    assert results.record.cells[0].outcome.finals("train/loss") == [3 * 4**2 / 2]


def write_project(folder, value, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code.replace("VALUE", repr(value)))
    return user_code.load_object(f"{folder}/my.py:value", "")


@pytest.mark.parametrize(
    "files",
    [
        {"my.py": "from neighbour import value", "neighbour.py": "value = lambda: VALUE"},
        {"my.py": "from src.model import value", "src/model.py": "value = lambda: VALUE"},
        {
            "my.py": "def value():\n from src import model\n return model.value()",
            "src/__init__.py": "",
            "src/model.py": "def value():\n from .layers import x\n return x",
            "src/layers.py": "x = VALUE",
        },
    ],
    ids=["module", "package", "inside functions"],
)
def test_each_file_imports_its_own_neighbours(files, tmp_path):
    a, b = (write_project(tmp_path / name, name, files) for name in "ab")
    assert [a(), b(), a()] == ["a", "b", "a"]
    assert write_project(tmp_path / "a", "c", files)() == "c"  # only a neighbour was edited


def test_a_function_in_a_file_gets_the_options_that_it_names(tmp_path):
    code = "import metaopt\ndef make(width=1):\n return metaopt.tasks.get('quadratic', width=width)"
    (tmp_path / "my.py").write_text(code)
    (task,) = tasks.from_spec(f"{tmp_path}/my.py:make:width=2,loss_scale=3")
    assert tasks.describe(task).endswith("augmented; 64 parameters")
    with pytest.raises(MetaoptError, match=r"Calling .* failed: width must be"):
        tasks.from_spec(f"{tmp_path}/my.py:make:width=-1")


def test_augmentation_keeps_what_a_task_states():
    task = make()
    task.metric, task.scale_axes, task.higher_is_better = "score", {"width": 3}, {"score": True}
    varied = tasks.augment(task, loss_scale=2)
    assert (varied.metric, varied.scale_axes) == ("score", {"width": 3})
    assert varied.representative().higher_is_better == {"score": True}


def test_a_file_gets_no_module_of_another_folder(tmp_path):
    files = {"my.py": "from only_here import value", "only_here.py": "value = VALUE"}
    assert write_project(tmp_path / "a", 1, files) == 1
    with pytest.raises(MetaoptError, match="No module named 'only_here'"):
        write_project(tmp_path / "b", 2, {"my.py": files["my.py"]})
    with pytest.raises(MetaoptError, match="already imported another helpers"):
        write_project(tmp_path / "c", 3, {"my.py": "import helpers", "helpers.py": ""})


def test_a_change_in_any_chunk_changes_the_digest_of_runs_that_read_it():
    def digests(changed_from):
        batches = ({"x": X[:16] + (index >= changed_from)} for index in itertools.count())
        task = tasks.augment(make(data=batches, chunk_rows=16))
        return [streams.StreamDigest(task).up_to(steps) for steps in (6, 7)]

    early, late = digests(3), digests(100)  # a chunk serves two steps
    assert early[0] == late[0] and early[1] != late[1]
    assert streams.StreamDigest(make()).up_to(7) == ""


def test_a_bad_later_chunk_is_refused_every_time():
    batches = ({"x": X[:16], "y": np.full(16, index)} for index in (0, 1, 7, 1))
    task = make(data=batches, chunk_rows=16, classes={"y": 2})
    for _ in range(2):
        with pytest.raises(MetaoptError, match=r"chunk 2 .* out of range"):
            task.data_at(4)


def mean_of_split(task, split):
    data, key = task.data, jax.random.key(0)

    def score(rows, key):
        return inner.evaluate(task, *task.init(key), task.batch_of(data, rows, split), key)

    groups = evaluation.row_batches(task, data, split)
    return groups and jax.jit(lambda: evaluation.mean_over_rows(score, groups, key))()["loss"]


@pytest.mark.parametrize("rows", [1, 5, 64, 65, 1000])
def test_each_row_counts_once(rows):
    values = np.random.default_rng(0).exponential(size=rows)
    task = make(lambda p, b, k: b.mean() + p.sum(), X[:, 0], valid=values)
    assert mean_of_split(task, "valid") == pytest.approx(values.mean(), rel=1e-6)


def test_a_loss_for_one_batch_size_falls_back_to_sampling():
    task = make(lambda p, b, k: b.reshape(2, 4).mean() + p.sum(), X[:, 0], valid=X[:13, 0])
    assert mean_of_split(task, "valid") == []


def test_the_description():
    task = make(data={"x": X, "y": np.zeros(400, "int32")}, valid={"x": X[:7], "y": [0] * 7})
    assert tasks.describe(task) == (
        "task: 400 train, 7 valid rows; each has x float32[3], y int32[]; your own model, "
        "batches of 8; 3 parameters"
    )
