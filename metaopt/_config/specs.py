"""The syntax of a SPEC: `name`, `name:key=value,...` or `file.py:object`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from metaopt._util import files
from metaopt._util.errors import MetaoptError

_OPTIONS_START = re.compile(r":\s*[A-Za-z_][\w.]*\s*=")
_PYTHON_OBJECT = re.compile(r"(.+\.py)(?::(\w+))?")
# A quote counts only around a whole value, so an apostrophe inside one is a plain character.
_TOKEN = re.compile(r"""(?:^|(?<=[=,(\[]))\s*(['"]).*?\1(?=\s*(?:[,)\]]|$))|.""", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None}
_DEEPEST_BRACKETS = 8

# The values of these options are names, so `007` and `1.10` are not numbers there.
_TEXT_OPTIONS = {"label", "freeze"}
_TEXT_OPTIONS_OF_FILES = {"target", "drop", "categorical", "numeric", "missing"}


class Spec(NamedTuple):
    """A SPEC, taken apart."""

    target: str
    """The name or the file."""
    options: dict[str, Any]
    """The values that follow it, by key."""


def parse(spec: str) -> Spec:
    """Splits a SPEC into what it names and its options."""
    end = _end_of_target(spec)
    target = spec[:end].strip()
    if not target:
        raise MetaoptError(f"{spec!r} names nothing. Write name or name:key=value,key=value.")
    options: dict[str, Any] = {}
    for item in _split(spec[end + 1 :]) if end < len(spec) else []:
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise MetaoptError(
                f"In {spec!r}, {item.strip()!r} is not of the form key=value. Write several "
                "values as key=(a,b), and text with a comma as \"name:key='a, b'\"."
            )
        if key.lower() in options:
            raise MetaoptError(f"{spec!r} sets {key} twice.")
        options[key.lower()] = _value(target, key.lower(), value)
    return Spec(target, options)


def write(target: str, options: Mapping[str, Any]) -> str:
    """Writes the SPEC that `parse` reads back as this target and these options."""

    def written(key: str, value: Any) -> str:
        try:
            is_plain = parse(f"{target}:{key}={value}").options == {key: value}
        except MetaoptError:
            is_plain = False
        if is_plain or not isinstance(value, str):
            return f"{key}={value}"
        return f'{key}="{value}"' if "'" in value else f"{key}='{value}'"

    listed = ",".join(written(key, value) for key, value in sorted(options.items()))
    return f"{target}:{listed}" if listed else target


def _end_of_target(spec: str) -> int:
    """Finds where the options start. A path that exists may itself hold `:key=value`."""
    ends = [match.start() for match in _OPTIONS_START.finditer(spec)] + [len(spec)]
    for end in reversed(ends[1:]):
        target = spec[:end].strip()
        path = python_file(target) or files.expand(target)
        if os.path.isfile(path) or ("/" in target and os.path.isdir(path)):
            return end
    return ends[0]


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in (match[0] for match in _TOKEN.finditer(text)):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if not 0 <= depth <= _DEEPEST_BRACKETS:
            break
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    if depth != 0:
        raise MetaoptError(f"The brackets in {text!r} do not match.")
    return items


def _value(target: str, key: str, text: str) -> Any:
    if text[0] in "([" and text[-1] in ")]" and key != "label":
        return tuple(_value(target, key, x.strip()) for x in _split(text[1:-1]) if x.strip())
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if key in _TEXT_OPTIONS or (key in _TEXT_OPTIONS_OF_FILES and _is_data_file(target)):
        return text
    try:
        number = float(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _is_data_file(target: str) -> bool:
    return not python_file(target) and os.path.isfile(files.expand(target))


def python_file(target: str) -> Path | None:
    """Returns the file of a `file.py:object` target, and None for any other target."""
    match = _PYTHON_OBJECT.fullmatch(target)
    return files.expand(match[1]) if match else None


def canonical(spec: str) -> str:
    """Gives one spelling to SPECs that mean the same. A path keeps its letter case."""
    target, options = parse(spec)
    if target.replace("_", "").replace("@", "").isalnum() and not os.path.exists(target):
        target = target.lower()
    return write(target, options)


def label_of(spec: str) -> str:
    return str(parse(spec).options.get("label") or canonical(spec))
