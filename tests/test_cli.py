import re
import shutil

import jax
import pytest
from helpers import DATA

import metaopt
from metaopt import cli
from metaopt.benchmark.report import html


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean train"),
        ("train --optimizer adafac_mpl", "Did you mean adafac_mlp"),
        ("train --optimizer mlp:hidden_size=0", "hidden_size must be"),
        ("train --optimizer mlp:hiden_size=3", "Did you mean hidden_size"),
        ("train --estimator nrse", "Did you mean nres"),
        ("train --pairs 0", "--pairs"),
        ("train --window 2.5", "--window"),
        ("train --min-horizon 500 --max-horizon 400", "above max_horizon"),
        ("train --tasks quadratic --devices 99", "--devices is 99"),
        ("train --tasks quadratic --metric -accuracy", "Unknown metric"),
        ("train --tasks quadratic --frozen readuot", "Did you mean readout"),
        ("train --tasks mnist_mlp128", "mnist is missing.*Save https://.*METAOPT_DATA"),
        ("train --tasks quadratic --out gs://bucket/run", "Mount the bucket"),
        ("train --tasks quadratic --init-from pretrained --frozen shaping", "part of theta"),
        ("train --processes 2", "together"),
        ("train absent.toml", "Cannot read"),
        ("train --init-from absent", "no weight file"),
        ("train --teacher-steps 5", "needs a teacher"),
        ("sweep --vary sigam=1,2", "Did you mean sigma"),
        ("sweep --vary sigma", "key=value"),
        ("sweep --vary sigma=0.1,-1", "--sigma"),
        ("sweep --tasks quadratic --population-every 5", "two runs"),
        ("sweep --seeds 2 --population-every 5 --max-minutes 1", "same --outer-steps"),
        ("inspect pretrained --task quick", "is 3 tasks"),
        ("benchmark --tasks quadratic --optimizers adamv", "Did you mean adam"),
        ("benchmark --tasks quadratic --optimizers adam:beta1=1", "beta1 must be"),
        ("benchmark --tasks quadratic --optimizers sophia", "Hessian"),
        ("benchmark --tasks quadratic --optimizers adam:name=x", "Unknown option of adam"),
        ("benchmark --steps -5", "--steps"),
        ("benchmark --tasks quadratic quadratic", "given twice"),
        ("report absent", "Cannot read"),
        ("import absent.state --arch velo", "Cannot read"),
    ],
)
def test_bad_input_is_one_message_before_any_compiling(
    command, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("METAOPT_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", None)
    assert cli.main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and not list(tmp_path.iterdir())
    assert re.search(message, line), line


def test_version_and_list(capsys):
    assert cli.main(["--version"]) == cli.main(["list"]) == 0
    version, *lines = capsys.readouterr().out.splitlines()
    assert version == f"metaopt {metaopt.__version__}"
    entries = {words[0]: words[1:] for line in lines if line[:1] == " " and (words := line.split())}
    assert entries["digits_mlp"][:4] == ["2,410", "digits", "quick", "meta_train"]
    assert {"muon", "adan", "pes", "pretrained"} <= entries.keys() and all(entries.values())
    assert not {"dpsgd", "sophia"} & entries.keys()


@pytest.mark.parametrize(
    "command", ["train", "benchmark", "report", "import", "demo", "sweep", "inspect"]
)
def test_help_names_each_value(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    text = capsys.readouterr().out
    assert not re.search(r"\b(X|STR|INT|None)\b|>>>", text)
    assert ("[FILE.toml]" in text) == (command in ("train", "benchmark", "sweep"))


@pytest.mark.parametrize(("out", "folder"), [("~/merged", "home/merged"), ("~tilde", "~tilde")])
def test_a_tilde_in_a_path(out, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(html, "render", lambda *_: "")
    shutil.copytree(DATA / "format_1", tmp_path / "home/old")
    shutil.copy(DATA / "reference/mlp.msgpack", tmp_path / "home")
    assert cli.main(["report", "~/old", f"--out={out}"]) == 0
    assert cli.main(["import", "~/mlp.msgpack", "--arch", "mlp", f"--out={out}/w"]) == 0
    assert {"results.json", "w"} <= {path.name for path in (tmp_path / folder).iterdir()}
    assert not (tmp_path / "~").exists()


def test_import_and_never_overwrite_other_weights(tmp_path):
    def convert(name):
        return cli.main(
            ["import", f"{DATA}/reference/{name}.msgpack", "--arch", name, "--out", f"{tmp_path}/w"]
        )

    assert [convert("mlp"), convert("mlp"), convert("celo2")] == [0, 0, 2]
    assert metaopt.load(tmp_path / "w").name.startswith("MLP")
