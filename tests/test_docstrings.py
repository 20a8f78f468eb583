"""Every public name is documented, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import re

import pytest
from helpers import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): text
    for path in sorted((ROOT / "metaopt").rglob("*.py"))
    if (text := path.read_text())
}
PUBLIC = [name for name, text in SOURCES.items() if re.search(r"^__all__ = ", text, re.M)]


def imported(name):
    if name.startswith("metaopt.torch"):
        pytest.importorskip("torch")
    return importlib.import_module(name)


def faults(value):
    text = inspect.cleandoc(value.__doc__ or "")  # its own, and not one that it inherits
    if not re.search(r"^Examples:\n(.*\n)*? +>>> ", text, re.M):
        yield "has no example"
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    section = re.search(r"^Args:\n((?: .*\n|\n)*)", text + "\n", re.M)
    described = set(re.findall(r"^    \**(\w+):", section[1], re.M)) if section else set()
    for kind in getattr(value, "__mro__", ()):
        if kind.__module__.startswith("metaopt"):  # a field may be explained where it is declared
            source = inspect.getsource(kind)
            described |= set(re.findall(r'^    (\w+): .*\n    """', source, re.M))
            described |= set(re.findall(r"^ {8}(\w+): ", kind.__doc__ or "", re.M))
    if missing := [name for name in inspect.signature(value).parameters if name not in described]:
        yield f"does not explain {', '.join(missing)}"


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_have_an_example_and_explain_their_arguments(name):
    module = imported(name)
    values = {key: getattr(module, key) for key in module.__all__}
    assert module.__doc__
    assert [f"{k} {fault}" for k, v in values.items() if callable(v) for fault in faults(v)] == []


def test_every_public_module_is_in_the_api_pages():
    pages = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    assert set(PUBLIC) - set(re.findall(r"^::: (\S+)", pages, re.M)) == {"metaopt"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, text in SOURCES.items() if ">>> " in text])
def test_examples_run(name, tmp_path, monkeypatch):
    module = imported(name)
    monkeypatch.chdir(tmp_path)
    # With empty globals, an example must import what it uses.
    tests = doctest.DocTestFinder().find(module, globs={"__name__": "__main__"})
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    failed = sum(runner.run(test, out=report.append).failed for test in tests)
    assert not failed, "".join(report)
    assert sum(len(test.examples) for test in tests) == SOURCES[name].count(">>> ")
