"""The options that say how a data file is to be read."""

import codecs
import dataclasses
from typing import Any

from metaopt._util.errors import MetaoptError, check_flag, check_number, lookup

# Words for the characters that a shell or a SPEC would take for its own.
_CHARACTERS = {"comma": ",", "point": ".", "semicolon": ";", "tab": "\t", "space": " ", "pipe": "|"}
_CHARACTERS |= {character: character for character in _CHARACTERS.values()}
_CHARACTERS |= {"apostrophe": "'"}

_LISTS = ("target", "drop", "categorical", "numeric", "missing")
_OF_TABLES = (*_LISTS, "kind", "date_format", "decimal", "thousands")
_OF_CSV = ("sep", "quotes", "encoding", "header", "skip", "footer")


@dataclasses.dataclass
class Options:
    """What the user says about a data file. None leaves a choice to the file's contents."""

    kind: str | None = None
    """The target is `classes` or `numbers`."""
    target: tuple[str, ...] = ()
    """The columns to predict. The default is the last."""
    drop: tuple[str, ...] = ()
    """The columns to leave out."""
    categorical: tuple[str, ...] = ()
    """The columns that are categories, whatever they look like."""
    numeric: tuple[str, ...] = ()
    """The columns that are features, although they look like row counters or identifiers."""
    missing: tuple[str, ...] = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
    """The texts that stand for an empty cell."""
    date_format: str | None = None
    """The form of dates that are not ISO 8601, as `strptime` writes it."""
    decimal: str | None = None
    """The decimal mark."""
    thousands: str | None = None
    """The mark between thousands. A point or a comma makes the other one the decimal mark."""
    sep: str | None = None
    """The character between cells."""
    quotes: bool | None = None
    """Whether quotes enclose cells, or are plain characters."""
    encoding: str = "utf-8-sig"
    """The encoding of the file."""
    header: bool | None = None
    """Whether the first row names the columns."""
    skip: int = 0
    """The number of lines above the header."""
    footer: int = 0
    """The number of rows below the data."""

    @property
    def named_columns(self) -> tuple[str, ...]:
        """The columns that the options name, apart from the target."""
        return *self.drop, *self.categorical, *self.numeric

    @staticmethod
    def of_format(form: str) -> tuple[str, ...]:
        """Returns the names of the options that apply to a format."""
        others = {"text": (), "npz": ("kind",), "parquet": _OF_TABLES, "jsonl": _OF_TABLES}
        return others.get(form, _OF_TABLES + _OF_CSV)

    def __post_init__(self) -> None:
        for name in _LISTS:
            value: Any = getattr(self, name)
            listed = value if isinstance(value, tuple) else [value]
            setattr(self, name, tuple(dict.fromkeys(map(str, listed))))
        for name in ("sep", "decimal", "thousands"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, lookup(f"value of {name}:", value, _CHARACTERS))
        self.decimal = self.decimal or {".": ",", ",": "."}.get(self.thousands or "")
        if self.decimal and (self.decimal not in ".," or self.decimal == self.thousands):
            raise MetaoptError("decimal must be point or comma, and differ from thousands.")
        for name in ("skip", "footer"):
            allowed = "a whole number from 0 to 10,000"
            check_number(name, getattr(self, name), allowed, lambda x: x in range(10_001))
        if self.kind is not None:
            self.kind = lookup("kind", self.kind, {"classes": "classes", "numbers": "numbers"})
        for name in ("header", "quotes"):
            if getattr(self, name) is not None:
                check_flag(name, getattr(self, name))
        try:
            name = codecs.lookup(str(self.encoding)).name
            self.encoding = "utf-8-sig" if name == "utf-8" else name
        except LookupError:
            raise MetaoptError(
                f"Unknown encoding {self.encoding!r}. Try cp1252 or utf-16."
            ) from None
