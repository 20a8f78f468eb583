"""The versions of the shipped optimizer, and which one a name means."""

import re
from pathlib import Path

from metaopt._util.errors import MetaoptError

FILES = {
    1: Path(__file__).with_name("pretrained.safetensors"),
    2: Path(__file__).with_name("pretrained_2.safetensors"),
    3: Path(__file__).with_name("pretrained_3.safetensors"),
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
