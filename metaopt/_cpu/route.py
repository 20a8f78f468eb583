"""Chooses between plain code and its CPU shortcut, by the device that a program is compiled for.

With `METAOPT_ROUTE=accelerator` a CPU runs the plain code too, as a GPU or TPU would.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from metaopt._util.errors import lookup

P = ParamSpec("P")
T = TypeVar("T")

# This is None where the device is not known before lowering. It is part of every jit cache's key.
_takes_shortcuts: Any = jax.make_user_context(None)


def is_cpu(platform: str) -> bool:
    """Tells whether programs for this platform take the CPU's route."""
    asked = os.environ.get("METAOPT_ROUTE") or "auto"
    return lookup("METAOPT_ROUTE", asked, {"auto": platform == "cpu", "accelerator": False})


def compiled_for(platform: str, function: Callable[P, T]) -> Callable[P, T]:
    """Tells `function` its platform, so that only that platform's route is traced."""

    @functools.wraps(function)
    def routed(*arguments: P.args, **options: P.kwargs) -> T:
        with _takes_shortcuts(is_cpu(platform)):
            return function(*arguments, **options)

    return routed


def choose(plain: Callable[[], T], shortcut: Callable[[], T]) -> T:
    """Runs `shortcut()` on a CPU, and `plain()` elsewhere. They agree up to rounding."""
    if (known := _takes_shortcuts.value) is not None:
        return shortcut() if known else plain()
    if not is_cpu("cpu"):
        return plain()
    return jax.lax.platform_dependent(
        cpu=compiled_for("cpu", shortcut), default=compiled_for("accelerator", plain)
    )
