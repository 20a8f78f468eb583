"""The syntax of a SPEC: `name`, `name:key=value,...` or `file.py:object`."""

import importlib.util
import re
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from metaopt._util.errors import MetaoptError, unknown

_OPTIONS_START = re.compile(r":\s*[A-Za-z_][\w.]*\s*=")
_PYTHON_OBJECT = re.compile(r"(.+\.py)(?::(\w+))?")
_WORDS = {"true": True, "false": False, "none": None}
_siblings: list[str] = []


class Spec(NamedTuple):
    target: str
    options: dict[str, Any]


def parse(spec: str) -> Spec:
    """Splits a SPEC into what it names and its options."""
    start = _OPTIONS_START.search(spec)
    target = (spec[: start.start()] if start else spec).strip()
    if not target:
        raise MetaoptError(f"{spec!r} names nothing. Write name or name:key=value,key=value.")
    options: dict[str, Any] = {}
    for item in _split(spec[start.start() + 1 :]) if start else []:
        key, _, value = (part.strip() for part in item.partition("="))
        if not key or not value:
            raise MetaoptError(f"In {spec!r}, {item.strip()!r} is not of the form key=value.")
        if key.lower() in options:
            raise MetaoptError(f"{spec!r} sets {key} twice.")
        options[key.lower()] = _value(value)
    return Spec(target, options)


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if not 0 <= depth <= 8:
            break
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    if depth != 0:
        raise MetaoptError(f"The brackets in {text!r} do not match.")
    return items


def _value(text: str) -> Any:
    if text[0] in "([" and text[-1] in ")]":
        return tuple(_value(item.strip()) for item in _split(text[1:-1]) if item.strip())
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    try:
        number = float(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def write_value(value: Any) -> str:
    """Text that `parse` reads back as `value`."""
    return (
        repr(value)
        if isinstance(value, str) and (not value or _value(value) != value)
        else str(value)
    )


def python_file(target: str) -> Path | None:
    """The file of a `file.py:object` target; None for any other target."""
    match = _PYTHON_OBJECT.fullmatch(target)
    return Path(match[1]).expanduser() if match else None


def load_object(target: str, default_name: str) -> Any:
    """Runs the user's file, as `python file.py` would find its imports, and returns the object."""
    match, path = _PYTHON_OBJECT.fullmatch(target), python_file(target)
    if match is None or path is None or not path.is_file():
        raise MetaoptError(f"There is no Python file {str(path or target)!r}.")
    stamp = zlib.crc32(bytes(path.resolve()) + path.read_bytes())
    module_name = f"_metaopt_user_{stamp:x}"
    if module_name not in sys.modules:
        _run_file(path, module_name)
    contents = {k: v for k, v in vars(sys.modules[module_name]).items() if not k.startswith("__")}
    name = match[2] or default_name
    if name not in contents:
        raise unknown(f"object in {path}:", name, contents)
    return contents[name]


def _run_file(path: Path, module_name: str) -> None:
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    folder = path.resolve().parent
    for name in _siblings:  # an earlier file's `model.py` must not stand in for this one's
        sys.modules.pop(name, None)
    sys.path.insert(0, str(folder))
    known = set(sys.modules)
    try:
        # Not through the loader: its bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except Exception as error:
        del sys.modules[module_name]
        cause = "" if isinstance(error, MetaoptError) else f"{type(error).__name__}: "
        raise MetaoptError(f"Running {path} failed: {cause}{error}") from error
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))  # for imports inside the file's functions
        _siblings[:] = [
            name for name in set(sys.modules) - known if (folder / f"{name}.py").exists()
        ]
