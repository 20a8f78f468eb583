"""Limits that a dataclass declares on its fields, as in `b1: Decay = 0.9`.

A limit is a function of a name and a value, in an `Annotated` type, that raises `MetaoptError`.
A traced number has no value yet, and passes.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from metaopt._util import errors

Limit = Callable[[str, Any], None]

# 1 - 1e-9 is 1 in float32, where a bias correction would then divide by zero.
_LARGEST_DECAY = 1 - 2**-24


def _check_decay(name: str, value: Any) -> None:
    errors.check_decay(name, value)
    errors.check_number(name, value, "below 1 in float32 too", lambda x: x <= _LARGEST_DECAY)


# The continuous ones may be traced, which no static type expresses.
NonNegative = Annotated[Any, errors.check_non_negative]
Positive = Annotated[Any, errors.check_positive]
Decay = Annotated[Any, _check_decay]
"""In [0, 1)."""
Fraction = Annotated[Any, errors.check_fraction]
"""In [0, 1]."""
Count = Annotated[int, errors.check_count]
"""A whole number from 1."""
Flag = Annotated[bool, errors.check_flag]


def count_up_to(most: int) -> Limit:
    """For `Annotated[int, count_up_to(32)]`."""
    return functools.partial(errors.check_count, most=most)


def number(allowed: str, test: Callable[[Any], bool]) -> Limit:
    """For `Annotated[float, number("above 1", lambda x: x > 1)]`."""
    return functools.partial(errors.check_number, allowed=allowed, test=test)


def check(name: str, value: Any, annotation: Any) -> None:
    """Applies the limits of one annotation. `Decay | None` also lets None pass."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        for limit in filter(callable, parts[1:]):
            limit(name, value)
    elif len(parts) == 2 and parts[1] is type(None) and value is not None:
        check(name, value, parts[0])


def is_decay(annotation: Any) -> bool:
    return annotation is _check_decay or any(map(is_decay, typing.get_args(annotation)))


def check_fields(instance: Any) -> None:
    """Applies the limits of each field of a dataclass. Call it from `__post_init__`."""
    for name, annotation in annotations(type(instance)).items():
        check(name, getattr(instance, name), annotation)


def annotations(cls: type) -> dict[str, Any]:
    """The type of each field of a dataclass, also under `from __future__ import annotations`."""
    return {field.name: _resolve(field, cls) for field in dataclasses.fields(cls)}


def _resolve(field: dataclasses.Field[Any], cls: type) -> Any:
    """A type that is imported for the type checker alone declares no limit."""
    if not isinstance(field.type, str):
        return field.type
    owner = next(c for c in cls.__mro__ if field.name in inspect.get_annotations(c))
    alone = type(
        "Alone", (), {"__annotations__": {"x": field.type}, "__module__": owner.__module__}
    )
    try:
        return typing.get_type_hints(alone, include_extras=True)["x"]
    except NameError:
        return Any
