"""Settings files: TOML, checked by pydantic, with errors that name the key."""

import os
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

import pydantic
import tomli_w

from metaopt._util import files
from metaopt._util.errors import MetaoptError, unknown

Record = TypeVar("Record", bound=pydantic.BaseModel)

FORMAT_VERSION = 1
_MOST_BYTES = 1 << 20


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


AnyCase = pydantic.BeforeValidator(_lower)
OneOrMany = pydantic.BeforeValidator(_listed)
Metric = Annotated[str, AnyCase]
Specs = Annotated[tuple[str, ...], pydantic.Field(min_length=1), OneOrMany]


class Settings(pydantic.BaseModel):
    """Checked keys and values, which may come from flags, from Python or from a file."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    def __init__(self, /, **values: Any) -> None:
        for key in values:
            if key not in type(self).model_fields:
                raise unknown("setting", key, type(self).model_fields)
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
            if problem["loc"]:
                key = str(problem["loc"][0])
                reason = f"{key} (--{key.replace('_', '-')}): {reason}; got {values[key]!r}."
            raise MetaoptError(reason) from None

    @classmethod
    def read(cls, path: files.PathLike, **overrides: Any) -> Self:
        """Reads the settings in a TOML file, with `overrides` in place of its values."""
        try:
            table = tomllib.loads(files.read_text(path, "settings file", _MOST_BYTES))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise MetaoptError(f"{path} is not valid TOML: {error}.") from error
        if not table:
            warnings.warn(f"{path} holds no settings, so the defaults apply.", stacklevel=1)
        values = {key.lower().replace("-", "_"): value for key, value in table.items()}
        if len(values) < len(table):
            raise MetaoptError(f"{path} gives one setting twice, in different spellings.")
        files.check_version(path, values.pop("format_version", 1), FORMAT_VERSION)
        return cls(**cls._migrated(values) | overrides)

    @classmethod
    def _migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Replaces the keys of a file that are no longer settings."""
        return values

    @classmethod
    def of(cls, source: "Settings | files.PathLike | None", overrides: Mapping[str, Any]) -> Self:
        if source is None or isinstance(source, Settings):
            return cls(
                **(source.model_dump(exclude_unset=True) if source else {}) | dict(overrides)
            )
        return cls.read(source, **overrides)

    def to_toml(self) -> str:
        return tomli_w.dumps(
            {"format_version": FORMAT_VERSION} | self.model_dump(exclude_none=True)
        )


def read_record(
    schema: type[Record], path: files.PathLike, kind: str, most_bytes: int, newest: int
) -> Record:
    """Reads a JSON file that has a `format_version`, and refuses a damaged or newer one."""
    try:
        record = schema.model_validate_json(files.read_bytes(path, kind, most_bytes))
    except pydantic.ValidationError as error:
        raise MetaoptError(f"{path} is damaged, or is from a newer metaopt.") from error
    files.check_version(path, dict(record)["format_version"], newest)
    return record


def split_objects(
    overrides: dict[str, Any], single: set[str], listed: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values that may be objects in place of SPECs, and all values as recorded."""
    given, recorded = {}, dict(overrides)
    for key in single & overrides.keys():
        given[key], recorded[key] = overrides[key], _label(overrides[key])
    for key in listed & overrides.keys():
        value = overrides[key]
        is_many = isinstance(value, Iterable) and not isinstance(value, str)
        given[key] = list(value) if is_many else [value]
        recorded[key] = list(map(_label, given[key]))
    return given, recorded


def _label(source: Any) -> Any:
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    return getattr(source, "label", None) or getattr(source, "name", source)
