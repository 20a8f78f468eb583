"""The error that users see, and the checks that raise it."""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class MetaoptError(ValueError):
    """A problem that the user can fix. The command line prints it without a traceback.

    Examples:
        >>> import metaopt
        >>> try:
        ...     metaopt.pretrained(version=2).as_optax()
        ... except metaopt.MetaoptError as error:
        ...     print(str(error).split(": ")[-1])
        pass num_steps=...
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> MetaoptError:
    """Makes the error for a name that is not among `known`, with its near matches."""
    known = sorted(known)
    by_lower = {other.lower(): other for other in known}
    near = [by_lower[x] for x in difflib.get_close_matches(str(name).lower(), by_lower, n=4)]
    hint = f"Did you mean {' or '.join(near)}?" if near else ""
    if not near or len(known) <= 12:
        listed = ", ".join(known[:100]) + (", ..." if len(known) > 100 else "")
        hint += f" Choose from: {listed}." if known else " There are none."
    return MetaoptError(f"Unknown {kind} {name!r}. {hint.strip()}")


def lookup(kind: str, name: object, table: Mapping[str, T]) -> T:
    """Returns `table[name]`, for a name in any letter case."""
    key = str(name).strip().lower()
    if key not in table:
        raise unknown(kind, name, table)
    return table[key]


def construct(name: str, factory: Callable[..., T], options: Mapping[str, Any]) -> T:
    """Calls `factory(**options)`, after refusing any option that is unknown or missing."""
    parameters = inspect.signature(factory).parameters
    for option in options:
        if option not in parameters:
            raise unknown(f"option of {name}:", option, parameters)
    for option, parameter in parameters.items():
        if parameter.default is parameter.empty and option not in options:
            raise MetaoptError(f"{name} needs the option {option}.")
    return factory(**options)


def check_number(name: str, value: Any, allowed: str, test: Callable[[Any], bool]) -> None:
    """Checks a concrete number. A traced one has no value yet, and passes."""
    if hasattr(value, "dtype") and getattr(value, "shape", None) == ():
        try:
            value = value.item()
        except TypeError:  # JAX's ConcretizationTypeError
            return
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and test(value)):
        raise MetaoptError(f"{name} must be {allowed}; got {value!r}.")


def check_non_negative(name: str, value: Any) -> None:
    check_number(name, value, "a number that is 0 or more", lambda x: x >= 0)


def check_positive(name: str, value: Any) -> None:
    check_number(name, value, "a number above 0", lambda x: x > 0)


def check_decay(name: str, value: Any) -> None:
    check_number(name, value, "in [0, 1)", lambda x: 0 <= x < 1)


def check_fraction(name: str, value: Any) -> None:
    check_number(name, value, "in [0, 1]", lambda x: 0 <= x <= 1)


def check_count(name: str, value: Any, most: int = 2**31 - 1, least: int = 1) -> None:
    def test(x: Any) -> bool:
        return least <= x <= most and isinstance(x, numbers.Integral)

    check_number(name, value, f"a whole number from {least} to {most:,}", test)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise MetaoptError(f"{name} must be true or false; got {value!r}.")
