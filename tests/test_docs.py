"""Runs the code in the docs, a page at a time, in an empty folder."""

import re
import shlex

import pytest
from helpers import ROOT

from metaopt import cli
from metaopt.benchmark import Settings
from metaopt.cli import flags
from metaopt.outer_train import Recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)(?: title=(\S+))?\n(.*?)^```", page.read_text(), re.M | re.S)


def check_long_command(words):
    """A `console` block is too slow to run here, so its settings are only checked."""
    if words[:1] in (["train"], ["benchmark"]):
        kind = Recipe if words[0] == "train" else Settings
        file, _, _, given = flags.parse(words[0], kind, words[1:])
        kind.of(file and ROOT / file, given)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, title, code in blocks(page):
        lines = code.replace("\\\n", "").splitlines()
        if title:
            (tmp_path / title).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sh":
            for program, *words in (shlex.split(line, comments=True) for line in lines):
                assert program == "metaopt" and cli.main(words) == 0
        elif language == "console":
            for line in lines:
                if command := re.match(r"\$ (?:scripts/)?metaopt (.*)", line):
                    check_long_command(shlex.split(command[1], comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
