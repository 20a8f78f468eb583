"""Programs and files made with release 1 keep working, and give what they gave."""

import contextlib
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import release
import release_2
from helpers import DATA, stored_theta
from release import RECORD

import metaopt
from metaopt import cli

SURFACE = json.loads((release_2.RECORD / "surface.json").read_text())
"""That of release 2, which holds all of release 1's."""


NEW_DEFAULTS = {
    "Recipe": set(metaopt.outer_train.recipe.ResolvedRecipe.__annotations__) | {"metric"},
    "Settings": {"steps", "split", "metric", "search", "trials", "tuning_seeds"},
}
NEW_DEFAULTS["Sweep"] = NEW_DEFAULTS["Recipe"]
REMOVED = {"auto_defaults", "--auto-defaults"}
"""The changelog gives the upgrade step for these, and for the new defaults."""


def breaks(name, old, new):
    """The ways in which a call that fitted `old` would fail, or change meaning, with `new`."""
    if new is None:
        return [f"{name} is gone"]
    found, now = [], new.get("parameters", [])
    for place, (parameter, kind, default) in enumerate(was := old.get("parameters", [])):
        if parameter in REMOVED:
            continue
        if parameter in NEW_DEFAULTS.get(name.rpartition(".")[2], ()):
            default = None
        match = now[place : place + 1] if kind.startswith("POSITIONAL") else now
        if not any(p[:2] == [parameter, kind] and default in (None, p[2]) for p in match):
            found.append(f"{name} no longer takes {parameter}={default}")
    for parameter, kind, default in now:
        if default is None and "VAR" not in kind and parameter not in [p[0] for p in was]:
            found.append(f"{name} now requires {parameter}")
    for member, described in old.get("members", {}).items():
        found += breaks(f"{name}.{member}", described, new.get("members", {}).get(member))
    return found


def test_every_public_name_takes_what_it_took():
    today = release.surface(release_2.MODULES)
    names = [name for name in SURFACE if " " not in name]
    assert [text for name in names for text in breaks(name, SURFACE[name], today.get(name))] == []


@pytest.mark.parametrize("command", release_2.COMMANDS)
def test_every_flag_remains(command, capsys):
    with contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    assert set(SURFACE[f"metaopt {command}"]) - REMOVED <= set(
        release.flags(capsys.readouterr().out)
    )


@pytest.mark.parametrize(("name", "model"), release.CASES)
def test_optimizers_take_their_released_steps(name, model):
    with np.load(RECORD / "trajectories.npz") as recorded:
        for key, path in release.path_of(name, model).items():
            expected = recorded[f"{name}/{model}/{key}"]
            allowed = 2e-3 if name == "shampoo" else 5e-5  # its inverse roots amplify rounding
            assert abs(path - expected).max() < allowed * abs(expected).max(), key


@pytest.mark.parametrize("name", release.RUNS)
def test_a_released_run_continues_as_it_would_have(name, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run = shutil.copytree(RECORD / name, tmp_path / "run")
    start, expected = stored_theta(run), stored_theta(RECORD / f"{name}_continued.safetensors")
    steps = release.CONTINUED_TO
    result = metaopt.train(run / "recipe.toml", out=run, outer_steps=steps, progress=False)
    start, expected, actual = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(theta)])
        for theta in (start, expected, result.theta)
    )
    assert abs(actual - expected).max() < 5e-3 * abs(expected - start).max()


def test_a_subclass_may_name_a_type_that_only_the_checker_imports():
    fields = [("extra", "OnlyForTheChecker", None)]
    mine = dataclasses.make_dataclass("Mine", fields, bases=(metaopt.baselines.Adam,), frozen=True)
    assert mine(0.1, extra=3).extra == 3
    with pytest.raises(metaopt.MetaoptError, match="beta1"):
        mine(beta1=2.0)
