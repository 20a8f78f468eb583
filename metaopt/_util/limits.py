"""Limits that a dataclass or a class of settings declares on its fields, as in `b1: Decay = 0.9`.

A limit is a function of a name and a value, in an `Annotated` type, that raises `MetaoptError`.
A traced number has no value yet, and passes.
"""

import contextlib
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


@dataclasses.dataclass(frozen=True)
class _Numeric:
    """A limit on a number. In pydantic's settings, it also reads the number from text."""

    limit: Limit
    kind: type = float

    def __call__(self, name: str, value: Any) -> None:
        self.limit(name, value)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self._read, handler(self.kind))

    def _read(self, value: Any) -> Any:
        """Lets `"1e3"` and `1000.0` stand for 1000, but not `true` for 1."""
        with contextlib.suppress(ValueError):
            value = float(value) if isinstance(value, str) else value
        if self.kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            self.limit("", value)
        except errors.MetaoptError as error:
            raise ValueError(str(error).strip().partition("; got")[0]) from None
        return value


_DECAY = _Numeric(_check_decay)

# The continuous ones may be traced, which no static type expresses.
NonNegative = Annotated[Any, _Numeric(errors.check_non_negative)]
Positive = Annotated[Any, _Numeric(errors.check_positive)]
Decay = Annotated[Any, _DECAY]
"""A number in [0, 1)."""
Fraction = Annotated[Any, _Numeric(errors.check_fraction)]
"""A number in [0, 1]."""
Count = Annotated[int, _Numeric(errors.check_count, int)]
"""A whole number from 1."""
Whole = Annotated[int, _Numeric(functools.partial(errors.check_count, least=0), int)]
"""A whole number from 0."""
Flag = Annotated[bool, errors.check_flag]


def count_up_to(most: int) -> Limit:
    """Makes a limit, as in `Annotated[int, count_up_to(32)]`."""
    return functools.partial(errors.check_count, most=most)


def number(allowed: str, test: Callable[[Any], bool]) -> Limit:
    """Makes a limit, as in `Annotated[float, number("above 1", lambda x: x > 1)]`."""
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
    return annotation is _DECAY or any(map(is_decay, typing.get_args(annotation)))


def check_fields(instance: Any) -> None:
    """Applies the limits of each field of a dataclass. Call it from `__post_init__`."""
    for name, annotation in annotations(type(instance)).items():
        check(name, getattr(instance, name), annotation)


def annotations(cls: type) -> dict[str, Any]:
    """Finds the type of each field, also under `from __future__ import annotations`."""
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
