"""The output of `metaopt list`."""

import textwrap

import jax

from metaopt import baselines, estimators, learned, tasks
from metaopt._util import trees
from metaopt.baselines import registry, schedules
from metaopt.tasks import catalog


def show() -> None:
    from_optax = sorted(set(registry.all_names()) - set(baselines.names()))
    sections = {
        "Hand-designed optimizers": baselines.names(),
        "From optax": from_optax,
        "Schedules": list(schedules.REGISTRY),
        "Learned optimizers": ["pretrained", *learned.names()],
        "Estimators": estimators.names(),
        "Suites": [f"{name}@{catalog.SUITE_VERSION}" for name in tasks.suite_names()],
    }
    for title, names in sections.items():
        print(f"{title}\n{textwrap.indent(textwrap.fill(' '.join(names), 96), '  ')}\n")
    print(f"{'Tasks':<27}{'parameters':>11}  {'data':<16}suites")
    key = jax.eval_shape(jax.random.key, 0)
    for name, family in catalog.TASKS.items():
        size = trees.size(jax.eval_shape(family.representative().init, key)[0])
        data = family.dataset.name if isinstance(family, catalog.Supervised) else "none"
        suites = " ".join(suite for suite, members in catalog.SUITES.items() if name in members)
        print(f"  {name:<25}{size:>11,}  {data:<16}{suites}".rstrip())
