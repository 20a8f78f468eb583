"""The options that say how a data file is to be read."""

import codecs
import dataclasses
from typing import Any

from metaopt._util.errors import MetaoptError, check_flag, check_number, lookup

# Words for the characters that a shell or a SPEC would take for its own.
_CHARACTERS = {"comma": ",", "point": ".", "semicolon": ";", "tab": "\t", "space": " ", "pipe": "|"}
_CHARACTERS |= {character: character for character in _CHARACTERS.values()}
_CHARACTERS |= {"apostrophe": "'"}

_OF_COLUMNS = ("kind", "target", "drop", "categorical", "date_format")
_OF_CSV = ("sep", "decimal", "thousands", "encoding", "missing", "header", "skip", "footer")


@dataclasses.dataclass
class Options:
    kind: str | None = None
    """Whether the target is `classes` or `numbers`. Default: as its values suggest."""
    target: tuple[str, ...] = ()
    """The columns to predict. Default: the last."""
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    """Columns that are categories, whatever they look like."""
    date_format: str | None = None
    """For dates that are not ISO 8601, as `strptime` writes it."""
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8-sig"
    missing: tuple[str, ...] = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
    """What stands for an empty cell."""
    header: bool | None = None
    """Whether the first row names the columns. Default: yes, unless that is in doubt."""
    skip: int = 0
    """Lines above the header."""
    footer: int = 0
    """Rows below the data."""

    @staticmethod
    def of_format(form: str) -> tuple[str, ...]:
        others = {"text": (), "npz": ("kind",), "parquet": _OF_COLUMNS, "jsonl": _OF_COLUMNS}
        return others.get(form, _OF_COLUMNS + _OF_CSV)

    def __post_init__(self) -> None:
        for name in ("target", "drop", "categorical", "missing"):
            value: Any = getattr(self, name)
            listed = value if isinstance(value, tuple) else [value]
            setattr(self, name, tuple(dict.fromkeys(map(str, listed))))
        for name in ("sep", "decimal", "thousands"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, lookup(f"value of {name}:", value, _CHARACTERS))
        if self.thousands == (self.decimal or "."):
            raise MetaoptError(
                "decimal and thousands must differ, as in decimal=comma,thousands=point."
            )
        for name in ("skip", "footer"):
            allowed = "a whole number from 0 to 10,000"
            check_number(name, getattr(self, name), allowed, lambda x: x in range(10_001))
        if self.kind is not None:
            self.kind = lookup("kind", self.kind, {"classes": "classes", "numbers": "numbers"})
        if self.header is not None:
            check_flag("header", self.header)
        try:
            self.encoding = codecs.lookup(str(self.encoding)).name
        except LookupError:
            raise MetaoptError(
                f"Unknown encoding {self.encoding!r}. Try cp1252 or utf-16."
            ) from None
