"""`benchmark` and `report` change only the files that they wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA

from metaopt import MetaoptError, benchmark, cli
from metaopt.benchmark.trainer import Trainer

SGD = "sgd:learning_rate=0.1"
QUICK = {"optimizers": SGD, "references": SGD, "steps": 2, "seeds": 1, "progress": False}
RELEASED = DATA / "release_2/results.json"
OTHERS = [
    "notes.txt",
    "figures/task-overview.pdf",
    "events/exp1/train/events.out.tfevents.1.host",
    "cells/outcome-0.json",
    "earlier/results-0.json",
]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"my {name}")


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        *("results.json", "unfinished.json", "results.csv", "report.html", "tables.tex"),
        *("figures/profile.pdf", "figures/task-quadratic.pdf", "figures", "cells", "events"),
    ],
)
def test_a_clash_is_refused_before_any_work(name, monkeypatch):
    monkeypatch.delattr(Trainer, "train")
    put([name])
    with pytest.raises(MetaoptError, match=f"{name}.*choose another --out"):
        benchmark.run(tasks="quadratic", out=".", **QUICK)
    if "task-" not in name:
        with pytest.raises(MetaoptError, match=f"{name}.*choose another --out"):
            benchmark.report(RELEASED, out=".")
    assert contents() == {name: f"my {name}".encode()}


@pytest.mark.parametrize("command", ["benchmark --tasks quadratic", f"report {RELEASED}", "demo"])
def test_a_url_is_no_folder(command, capsys):
    assert cli.main([*command.split(), "--out", "nowhere://bucket/run"]) == 2
    assert "nowhere://bucket/run: it is a URL" in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_released_folder_is_ours_but_for_what_the_user_added():
    benchmark.report(RELEASED, out=".")
    shutil.rmtree(".metaopt")  # a release kept no record
    shutil.copy(RELEASED, "results.json")
    released = contents()
    put(["tables.md", *OTHERS])
    with pytest.raises(MetaoptError, match=r"would replace tables\.md in"):
        benchmark.report(".")
    Path("tables.md").unlink()
    benchmark.report(".")
    assert Path("results.json").read_bytes() == RELEASED.read_bytes()
    benchmark.run(tasks="quadratic", max_budget=1, out=".", **QUICK)
    after = contents()
    assert all(after[name] == f"my {name}".encode() for name in OTHERS)
    assert RELEASED.read_bytes() in after.values()
    assert not [name for name in released if "/" in name and name in after]
    Path("tables.tex").write_text(Path("tables.tex").read_text() + "% my caption")
    with pytest.raises(MetaoptError, match=r"tables\.tex.*edited"):
        benchmark.report(".")


@pytest.mark.slow
def test_by_default_memorising_noise_wins_nothing(capsys):
    rows = np.random.default_rng(0).normal(size=(300, 9))
    np.savetxt("noise.csv", rows, "%.4f", ",", header="a,b,c,d,e,f,g,h,y", comments="")
    put(OTHERS)
    before = contents()
    slow = "adam:learning_rate=1e-4,label=slow"
    assert (
        cli.main(f"benchmark --tasks noise.csv --optimizers {slow} --max-budget 1 --out .".split())
        == 0
    )
    assert before.items() <= contents().items()
    shown = capsys.readouterr().out
    assert "valid loss" in shown and "on test data" in shown
    assert benchmark.Results.read(".").standing("slow").gap.ratio == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("change", "kept_as"),
    [
        ({"tasks": "ackley"}, "unfinished.json"),
        ({"steps": 3}, "earlier/unfinished-*.json"),
        ({"seeds": 2}, "earlier/unfinished-*.json"),
    ],
)
def test_another_benchmark_loses_nothing_of_a_stopped_one(change, kept_as, monkeypatch):
    settings = QUICK | {"tasks": "quadratic", "max_budget": 1}
    stopped = benchmark.run(**settings, out="first").cell(SGD, "quadratic").outcome
    Path("out").mkdir()
    shutil.copy("first/results.json", "out/unfinished.json")
    benchmark.run(**settings | change, out="out")
    (kept,) = Path("out").rglob("unfinished*")
    assert kept.match(f"out/{kept_as}")
    monkeypatch.delattr(Trainer, "train")
    again = benchmark.run(**settings, reuse=[kept], out="again")
    assert again.cell(SGD, "quadratic").outcome == stopped
