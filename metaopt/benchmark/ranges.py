"""A user's own search space: `low..high`, `low..start..high` and `a|b|c` as an option's value."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from metaopt._config import specs
from metaopt._util import limits
from metaopt._util.errors import MetaoptError
from metaopt.baselines.full_spaces import TOTAL_DECAY
from metaopt.baselines.spaces import Choice, Interval, Setting
from metaopt.benchmark.tuning import RATE

_NUMBER = r"\s*[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?\s*"
_RANGE = re.compile(rf"{_NUMBER}(?:\.\.{_NUMBER}){{1,2}}", re.IGNORECASE)
_NEVER_SEARCHED = {"label", "freeze", "architecture"}


def in_options(options: Mapping[str, Any]) -> dict[str, Interval | Choice]:
    """The options that ask for a search."""
    found: dict[str, Interval | Choice] = {}
    for key, value in options.items():
        if not isinstance(value, str) or key in _NEVER_SEARCHED:
            continue
        if "|" in value:
            found[key] = _choice(key, value)
        elif _RANGE.fullmatch(value):
            found[key] = _interval(key, value)
    if options.get("weight_decay") == "full":
        if RATE not in found:
            raise MetaoptError("weight_decay=full needs a range for learning_rate beside it.")
        found["weight_decay"] = TOTAL_DECAY
    return found


def _choice(key: str, text: str) -> Choice:
    values = [specs.parse(f"choice:{key}={part}").options[key] for part in text.split("|")]
    if not all(isinstance(value, Setting) for value in values):
        raise MetaoptError(f"In {key}={text}, each choice must be one number or word.")
    return Choice(tuple(dict.fromkeys(values)))


def _interval(key: str, text: str) -> Interval:
    low, *start, high = numbers = [float(part) for part in text.split("..")]
    if not (0 <= low < high < math.inf and numbers == sorted(numbers)):
        raise MetaoptError(
            f"The range {key}={text} must rise from 0 or more: low..high, or low..start..high."
        )
    return Interval(low, high, start=start[0] if start else None)


def as_declared(
    space: Mapping[str, Interval | Choice], owner: type | None
) -> dict[str, Interval | Choice]:
    """A field that `owner` declares a decay, such as a momentum, is searched in one minus it."""
    fields = limits.annotations(owner) if owner and dataclasses.is_dataclass(owner) else {}
    return {
        key: dataclasses.replace(span, is_decay=True)
        if isinstance(span, Interval) and limits.is_decay(fields.get(key))
        else span
        for key, span in space.items()
    }
