import itertools
import unicodedata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT

from metaopt import MetaoptError, baselines, benchmark, tasks
from metaopt._config import specs
from metaopt._run import inner

X = np.random.default_rng(0).normal(size=(400, 3)).astype("float32")
TEXT = "Naïve café, déjà vu.\nThe quick brown fox jumps.\n" * 30


def squared(params, batch, key):
    return jnp.mean((batch["x"] @ (params - 1)) ** 2)


def make(loss=squared, data=None, **options):
    data = {"x": X} if data is None else data
    return tasks.from_arrays(
        init=lambda key: jnp.zeros(3), loss=loss, data=data, **{"batch_size": 8} | options
    )


@pytest.mark.parametrize("path", sorted((ROOT / "tasks").glob("*.py")), ids=lambda path: path.stem)
def test_worked_examples(path):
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


def test_each_file_imports_its_own_neighbours(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "neighbour.py").write_text(f"value = {name!r}")
        (tmp_path / name / "my.py").write_text("from neighbour import value")
        assert specs.load_object(f"{tmp_path / name}/my.py:value", "") == name


def digest(path):
    return tasks.from_spec(str(path))[0].data_digest()


@pytest.mark.parametrize(
    ("encoding", "newline", "form"),
    [("utf-8-sig", "\n", "NFD"), ("utf-8", "\r\n", "NFC"), ("utf-16", "\r\n", "NFC")],
)
def test_text_reads_as_its_clean_form(encoding, newline, form, tmp_path):
    (tmp_path / "clean.txt").write_text(TEXT, "utf-8")
    (tmp_path / "other.txt").write_text(
        unicodedata.normalize(form, TEXT), encoding, newline=newline
    )
    assert digest(tmp_path / "other.txt") == digest(tmp_path / "clean.txt")


def test_npz_with_labels_or_targets(tmp_path):
    np.savez(tmp_path / "labels.npz", x=X, y=np.arange(400) % 5)
    np.savez(tmp_path / "targets.npz", x=X, y=X[:, :2])
    assert [
        tasks.from_spec(str(tmp_path / n))[0].dataset.outputs for n in ("labels.npz", "targets.npz")
    ] == [5, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b"short", "5 characters"),
        ("a.txt", TEXT.encode("cp1252"), "Windows-1252"),
        ("a.txt", "plain".encode("utf-16-le"), "UTF-16"),
        ("a.npz", b"", "is empty"),
        ("a.npz", {"x": X}, "named x and y; it holds x"),
        ("a.npz", {"x": X, "y": -np.ones(400, int)}, "out of range"),
        ("a.npz", {"x": X[:20], "y": X[:20]}, "fewer than a batch"),
        ("a.npz", {"x": X, "y": np.array([{}] * 400)}, "allow_pickle"),
    ],
)
def test_bad_files_name_their_cause(name, content, message, tmp_path):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.savez(path, **content)
    with pytest.raises(MetaoptError, match=message):
        tasks.from_spec(str(path))
