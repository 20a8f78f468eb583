"""Names an object by its class and its settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax


def settings(instance: Any) -> dict[str, Any]:
    """Returns the fields of a dataclass, and an empty dict for any other object."""
    if not dataclasses.is_dataclass(instance):
        return {}
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def describe(instance: Any, short_names: Mapping[str, str] | None = None) -> str:
    """Returns the class's name followed by every setting, as in `SGDM_lr0.01_m0.9`."""
    parts = [type(instance).__name__]
    for key, value in settings(instance).items():
        if isinstance(value, jax.core.Tracer):
            value = "traced"
        elif hasattr(value, "name") or callable(value):
            label = getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)
            value = f"({label})"
        parts.append(f"{(short_names or {}).get(key, key.replace('_', ''))}{value}")
    return "_".join(parts)
