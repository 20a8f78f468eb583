"""Reading text, and writing files so that a crash loses nothing."""

import contextlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from metaopt._util.errors import MetaoptError

PathLike = str | os.PathLike[str]


def expand(path: PathLike) -> Path:
    """`~` is the home folder. `~name` is a plain file name, unless there is such a user."""
    expanded = Path(os.path.expanduser(path))
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def destination(path: PathLike) -> Path:
    """Expands a path to write to. A URL is refused, since it would become a local folder."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):  # a `Path` keeps only one slash
        raise MetaoptError(
            f"Cannot write to {path}: it is a URL, and metaopt writes only to the file system. "
            "Mount the bucket, for example with gcsfuse, and give the path of the mount."
        )
    return expand(path)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metaopt"


def read_bytes(path: PathLike, kind: str, most_bytes: int) -> bytes:
    try:
        if (size := expand(path).stat().st_size) > most_bytes:
            raise MetaoptError(f"{path} has {size:,} bytes; a {kind} has at most {most_bytes:,}.")
        return expand(path).read_bytes()
    except OSError as error:
        raise MetaoptError(f"Cannot read the {kind} {path}: {error.strerror}.") from error


def read_text(path: PathLike, kind: str, most_bytes: int) -> str:
    """Reads Unicode text, with `\\n` for every line ending."""
    raw = read_bytes(path, kind, most_bytes)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise MetaoptError(
            f"The {kind} {path} is not {error.encoding.upper()} (see byte {error.start}). "
            "If its encoding is Windows-1252 or another, save it as UTF-8."
        ) from error
    if "\0" in text:
        raise MetaoptError(f"The {kind} {path} is binary. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: PathLike, content: bytes | str) -> None:
    """Afterwards `path` holds the whole new content or the whole old one."""
    path = destination(path)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise MetaoptError(f"Cannot write {path}: {error.strerror}.") from error


def check_version(path: PathLike, found: Any, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise MetaoptError(f"{path} has no valid format_version; metaopt did not write it.")
    if found > newest:
        raise MetaoptError(
            f"{path} has format version {found}, and this metaopt reads up to {newest}. "
            "Upgrade metaopt."
        )
