"""Prints the output of `metaopt list`."""

import functools
import inspect
from collections.abc import Mapping

import metaopt
from metaopt import baselines, estimators, learned
from metaopt._util import page
from metaopt._util.errors import MetaoptError
from metaopt.baselines import from_optax, registry, schedules
from metaopt.tasks import catalog


def show() -> None:
    """Prints every name that a SPEC can use."""
    others = {
        name: factory
        for name, factory in sorted(from_optax.factories().items())
        if name not in baselines.names() and _is_usable(name)
    }
    architectures = {name: type(learned.get(name)) for name in learned.names()}
    sections: dict[str, Mapping[str, object]] = {
        "Hand-designed optimizers": registry.REGISTRY,
        "From optax": others,
        "Schedules": schedules.REGISTRY,
        "Learned optimizers": {"pretrained": metaopt.pretrained, **architectures},
        "Estimators": estimators.REGISTRY,
    }
    for title, entries in sections.items():
        print(title)
        for name, entry in entries.items():
            print(f"  {name:<24} {_first_line(entry)}".rstrip())
        print()
    print("Suites")
    for name, purpose in catalog.PURPOSES.items():
        print(f"  {name:<25}{purpose}: {len(catalog.VERSIONS[name])} tasks.")
    rows = [["Tasks", "parameters", "data", "suites", "model"]]
    for name, parameters, data, model in catalog.listing():
        suites = (s.removesuffix("@1") for s, own in catalog.VERSIONS.items() if name in own)
        rows.append([f"  {name}", f"{parameters:>10,}", data, " ".join(suites), model])
    print(f"\n{page.plain_table(rows)}")


def _is_usable(name: str) -> bool:
    try:
        baselines.get(name, learning_rate=0.01)
    except MetaoptError:
        return False
    return True


def _first_line(entry: object) -> str:
    if isinstance(entry, functools.partial):  # as optax makes nadam from adam
        fixed = ", ".join(f"{key}={value}" for key, value in entry.keywords.items())
        return f"{_first_line(entry.func).removesuffix('.')}, with {fixed}."
    return (inspect.getdoc(entry) or "").partition("\n")[0]
