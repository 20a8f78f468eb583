"""Runs the code in the docs, a page at a time, in an empty folder, and checks what they name."""

import functools
import importlib
import re
import runpy
import shlex
import subprocess
import sys
import tomllib

import jax
import nbclient
import nbformat
import pytest
from helpers import ROOT

from metaopt import cli
from metaopt.benchmark import Settings
from metaopt.cli import flags
from metaopt.outer_train import Recipe

CONTRIBUTING, TUTORIAL = ROOT / "CONTRIBUTING.md", ROOT / "docs" / "tutorial.md"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    CONTRIBUTING,
    *sorted((ROOT / "docs").glob("*.md")),
]
QUICK_PAGES = {"README", "pretrained"}


def blocks(page):
    return re.findall(r'^```(\w+)(?: title="(\S+)")?\n(.*?)^```', page.read_text(), re.M | re.S)


def pages_to_run():
    for page in PAGES:
        # The tutorial runs as a notebook.
        if page != TUTORIAL and {"python", "sh"} & {language for language, _, _ in blocks(page)}:
            marks = () if page.stem in QUICK_PAGES else pytest.mark.slow
            yield pytest.param(page, id=page.stem, marks=marks)


@pytest.fixture(autouse=True)
def broadcasting_as_a_user_has_it(monkeypatch):
    monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "allow")
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("page", list(pages_to_run()))
def test_code_runs(page, tmp_path, monkeypatch):
    if re.search(r"^import .*\btorch\b", page.read_text(), re.M):
        pytest.importorskip("torch")
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, title, code in blocks(page):
        if title:
            (tmp_path / title).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                assert program == "metaopt" and cli.main(words) == 0


def test_long_commands_have_valid_settings():
    """A `console` block is too slow to run here."""
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"^\$ (?:scripts/)?metaopt (train|benchmark) (.*)", text, re.M)
    assert commands
    for name, rest in commands:
        kind = Recipe if name == "train" else Settings
        file, _, _, given = flags.parse(name, kind, shlex.split(rest, comments=True))
        kind.of(file and ROOT / file, given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_map_names_functions_that_exist():
    rows = [line for line in CONTRIBUTING.read_text().splitlines() if re.match(r"\| \d", line)]
    assert rows
    for row in rows:
        file, functions = row.split("|")[2:4]
        module = importlib.import_module(re.search(r"\((.*)\.py\)", file)[1].replace("/", "."))
        for name in re.findall(r"`(.*?)`", functions):
            assert functools.reduce(getattr, name.split("."), module).__module__ == module.__name__


def test_the_listed_layers_are_those_of_the_contract():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    enforced = [re.findall(r"\w+", layer) for layer in contract["contracts"][0]["layers"]]
    section = CONTRIBUTING.read_text().split("## Layers")[1]
    listed = [re.findall(r"\w+", row) for row in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert [["__main__"], *listed] == enforced


def test_the_readmes_figures_are_those_of_the_stored_results():
    script = runpy.run_path(ROOT / "scripts" / "write_leaderboard.py")
    shown = script["README_TABLE"].search((ROOT / "README.md").read_text())[0]
    assert shown == script["readme_table"]()


def test_the_notebook_agrees_with_the_tutorial():
    script = runpy.run_path(ROOT / "scripts" / "write_tutorial.py")
    page, stored = TUTORIAL.read_text(), nbformat.read(TUTORIAL.with_suffix(".ipynb"), 4)
    assert [c.source for c in stored.cells] == [c.source for c in script["notebook"](page).cells]
    assert script["with_outputs"](page, stored) == page


@pytest.mark.slow
def test_the_tutorial_runs_and_meta_training_gains(tmp_path, monkeypatch):
    for name in ("JAX_NUM_CPU_DEVICES", "JAX_DISABLE_MOST_OPTIMIZATIONS"):  # as a user runs it
        monkeypatch.delenv(name)
    notebook = nbformat.read(TUTORIAL.with_suffix(".ipynb"), 4)
    check = """
        for split in ("valid", "test"):
            before, after = (curves[name][split][:, -1] for name in ("shipped", "meta-trained"))
            assert after.mean() < before.mean(), (split, before, after)
        assert result.verdict.outcome == "better"
    """
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    plots = [output for output in outputs if "image/png" in output.get("data", {})]
    assert len(plots) == TUTORIAL.read_text().count(".png)")


@pytest.mark.slow
def test_the_site_builds_without_warnings_and_shows_linked_source(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    contributing = (tmp_path / "repository/CONTRIBUTING.md.html").read_text()
    assert 'href="metaopt/base.py.html"' in contributing
    assert "LearnedOptimizer" in (tmp_path / "repository/metaopt/base.py.html").read_text()
    assert 'id="metaopt.tasks.from_arrays"' in (tmp_path / "api/tasks.html").read_text()
    assert [page.name for page in tmp_path.glob("*.html") if "```" in page.read_text()] == []
