"""A user's own search space: `low..high`, `low..start..high` and `a|b|c` as an option's value."""

import dataclasses
import math
import re
import typing
from collections.abc import Mapping
from typing import Any

from metaopt._config import specs
from metaopt._util import limits
from metaopt._util.errors import MetaoptError
from metaopt.baselines.spaces import TOTAL_DECAY, Choice, Interval, Setting
from metaopt.benchmark.records import Point
from metaopt.benchmark.search import RATE

_NUMBER = r"\s*[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?\s*"
_RANGE = re.compile(rf"{_NUMBER}(?:\.\.{_NUMBER}){{1,2}}", re.IGNORECASE)
_NEVER_SEARCHED = {"label", "freeze", "architecture"}

Own = dict[str, Interval | Choice]


def in_options(options: Mapping[str, Any]) -> Own:
    """Finds the options that ask for a search."""
    found: Own = {}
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


def lowest(space: Own) -> Point:
    """Returns the lowest point of the space, with whole numbers as a SPEC gives them."""

    def low(span: Interval) -> float:
        return int(span.low) if span.low.is_integer() else span.low

    return {k: s.values[0] if isinstance(s, Choice) else low(s) for k, s in space.items()}


def as_declared(space: Own, owner: type | None) -> Own:
    """Checks the ranges against `owner`'s fields. A decay rate is searched as one minus it."""
    fields = limits.annotations(owner) if owner and dataclasses.is_dataclass(owner) else {}
    declared = dict(space)
    for key, span in space.items():
        if isinstance(span, Interval) and key in fields:
            if {fields[key], *typing.get_args(fields[key])[:1]} & {int, bool, str}:
                raise MetaoptError(f"{key} is not continuous: list its values, as in {key}=2|4|8.")
            limits.check(key, span.high, fields[key])
            declared[key] = dataclasses.replace(span, is_decay=limits.is_decay(fields[key]))
    return declared
