"""The output of `metaopt list`."""

import functools
import inspect
from collections.abc import Mapping

import metaopt
from metaopt import baselines, estimators, learned
from metaopt._util.errors import MetaoptError
from metaopt.baselines import from_optax, registry, schedules
from metaopt.tasks import catalog

_SUITES = {
    "quick": "For trying things",
    "meta_train": "For meta-training",
    "meta_train@2": "For meta-training by validation loss, in three regimes",
    "meta_valid": "For choosing designs and checkpoints",
    "held_out": "For final figures only",
    "large": "Published data sets, for accelerators",
    "real_valid": "Real work, for choosing designs",
    "real_test": "Real work, for final figures only",
}


def show() -> None:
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
    for name, members in catalog.VERSIONS.items():
        print(f"  {name:<25}{_SUITES.get(name.removesuffix('@1'), name)}: {len(members)} tasks.")
    print(f"\n{'Tasks':<27}{'parameters':>11}  {'data':<16}{'suites':<18}model")
    for name, family in catalog.TASKS.items():
        if isinstance(family, catalog.Supervised):
            data, model = family.dataset.name, family.model_name
        elif isinstance(family, catalog.FineTuning):
            data, model = family.data_name, family.model_name
        else:
            data, model = "none", f"the {family.function.__name__} function"
        suites = " ".join(
            s.removesuffix("@1") for s, own in catalog.VERSIONS.items() if name in own
        )
        print(f"  {name:<25}{catalog.PARAMETERS[name]:>11,}  {data:<16}{suites:<18}{model}")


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
