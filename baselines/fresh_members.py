"""Members of the families of `quick` that no meta-training run has drawn."""

import jax

import metaopt


def tasks(count: int = 4) -> list[metaopt.tasks.Task]:
    members = []
    for place, family in enumerate(metaopt.tasks.suite("quick")):
        for index, key in enumerate(jax.random.split(jax.random.key(1000 + place), count)):
            members.append(member := family.task(family.sample(key)))
            member.name = f"{family.name}_{index}"
    return members
