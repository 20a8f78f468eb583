"""The versions of the shipped optimizer, and which one a name means."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from metaopt._util.errors import MetaoptError

T = TypeVar("T")

FILES = {
    1: Path(__file__).with_name("pretrained.safetensors"),
    2: Path(__file__).with_name("pretrained_2.safetensors"),
}
"""The weight file of each version. A version's steps never change."""
NEWEST = max(FILES)


def checked(version: int | str) -> int:
    """Returns the version as a number, if there is such a version."""
    by_name = {str(number): number for number in FILES}
    if str(version) not in by_name:
        raise MetaoptError(f"pretrained has no version {version!r}; it has {', '.join(by_name)}.")
    return by_name[str(version)]


def file_named(name: str) -> Path | None:
    """Returns the weight file of `pretrained` or `pretrained@VERSION`, or else None."""
    match = re.fullmatch(r"pretrained(?:@(\w*|[\d.]+))?", name.lower())
    return match and FILES[NEWEST if match[1] is None else checked(match[1])]


def is_open(name: str) -> bool:
    """Whether the name leaves the version open, as `pretrained` and `learned.PRETRAINED` do."""
    return name.lower() == "pretrained" or name == str(FILES[NEWEST])


def newest_that_fits(attempt: Callable[[int], T]) -> T:
    """The result of the newest version that `attempt` accepts, or else the newest one's error.

    So a program that was written for an older version's options or theta keeps that version.
    """
    errors = []
    for version in sorted(FILES, reverse=True):
        try:
            return attempt(version)
        except MetaoptError as error:
            errors.append(error)
    raise errors[0]
