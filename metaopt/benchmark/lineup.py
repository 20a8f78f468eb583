"""What a benchmark compares: its tasks with their variants, and its optimizers."""

import dataclasses
from typing import Any

from metaopt._config import specs
from metaopt._util.errors import MetaoptError
from metaopt.benchmark import candidates
from metaopt.benchmark.candidates import Candidate
from metaopt.benchmark.settings import USUAL_STEPS, Settings
from metaopt.tasks import TaskFamily
from metaopt.tasks.checks import check_objective
from metaopt.tasks.resolve import families_of


@dataclasses.dataclass(frozen=True)
class Entry:
    family: TaskFamily
    settings: Settings
    name: str
    variant: str = ""


def tasks(families: list[TaskFamily], sources: Any, settings: Settings) -> list[Entry]:
    for family in families:
        check_objective(family, settings.split, settings.metric)
    entries = [Entry(family, settings, family.name) for family in families]
    for steps in dict.fromkeys(settings.horizons):
        other = settings.model_copy(update={"steps": steps})
        entries += [
            Entry(f, other, f"{f.name} ({steps} steps)", f"{steps} steps") for f in families
        ]
    for width in dict.fromkeys(settings.widths):
        if not all(isinstance(source, str) for source in sources):
            raise MetaoptError("widths applies only to built-in tasks that are given by name.")
        wide = [f"{s}{',' if specs.parse(s).options else ':'}width={width:g}" for s in sources]
        for family, wider in zip(families, families_of(wide), strict=True):
            variant = f"{width:g}x width"
            entries.append(Entry(wider, settings, f"{family.name} ({variant})", variant))
    return entries


def optimizers(
    sources: Any, references: Any, settings: Settings
) -> tuple[list[Candidate], list[str]]:
    """Everyone who runs, references included, and the references' labels."""
    everyone: dict[str | int, Candidate] = {}
    labels = []
    for source in (*sources, *references):
        candidate = candidates.from_source(source, settings.search)
        labels.append(label := candidate.label)
        identity = specs.canonical(source) if isinstance(source, str) else id(source)
        if identity in everyone:
            continue
        candidate.check(settings.steps or USUAL_STEPS)
        if settings.tune_learned:
            candidate = candidate.with_tuned_multiplier(settings.search)
        members = [other for other in everyone.values() if other.label == label]
        if not all(_can_pool(candidate, other) for other in members):
            raise MetaoptError(
                f"Two optimizers are both named {label!r}. Give a SPEC the option label=NAME, or "
                "an object another name. Only different weights of one architecture share a label."
            )
        everyone[identity] = dataclasses.replace(candidate, member=len(members))
    compared = list(dict.fromkeys(labels[len(sources) :]))
    if pooled := [one.label for one in everyone.values() if one.member and one.label in compared]:
        raise MetaoptError(f"The reference {pooled[0]!r} must be one optimizer, and names several.")
    return list(everyone.values()), compared


def _can_pool(one: Candidate, other: Candidate) -> bool:
    return one.definition() == other.definition() and one.weights_digest() != other.weights_digest()
