"""The format of a weight file: safetensors, with a JSON header and a checksum in the metadata."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from metaopt._util import files
from metaopt._util.errors import MetaoptError

FORMAT_VERSION = 1
FILE_NAME = "optimizer.safetensors"
MOST_BYTES = 1 << 30

Header = dict[str, Any]
Tensors = dict[str, np.ndarray]

_REQUIRED = {
    "format_version": int,
    "architecture": str,
    "built_in": bool,
    "options": dict,
    "provenance": dict,
}
_OPTIONAL = {"source": str, "writer": str, "sha256": str}


def pack(header: Header, tensors: Tensors) -> bytes:
    """Returns the content of a weight file."""
    header = {"format_version": FORMAT_VERSION} | header
    try:
        header = json.loads(json.dumps(header, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MetaoptError(f"provenance must hold plain JSON values: {error}.") from error
    header["sha256"] = _checksum(header, tensors)
    return safetensors.numpy.save(tensors, {"metaopt": json.dumps(header)})


def unpack(path: Path) -> tuple[Header, Tensors]:
    """Reads a weight file, or that of a run's folder, and refuses one that is damaged."""
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise MetaoptError(f"There is no weight file {path}.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise MetaoptError(f"{path} has {size:,} bytes; a weight file has at most {MOST_BYTES:,}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(path, file.metadata())
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise MetaoptError(
            f"{path} is cut, or is not a safetensors file ({error}). "
            "For published Flax weights, use `metaopt import`."
        ) from error
    if "sha256" in header and header.pop("sha256") != _checksum(header, tensors):
        raise MetaoptError(f"{path} is damaged: its content does not match its checksum.")
    return header, tensors


def _header(path: Path, metadata: dict[str, str] | None) -> Header:
    try:
        header = dict(json.loads((metadata or {})["metaopt"]))
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        raise MetaoptError(f"{path} is a safetensors file, but not a metaopt optimizer.") from error
    files.check_version(path, header.get("format_version"), FORMAT_VERSION)
    # An unknown key is refused too, since it may be what damage has left of the checksum's name.
    for key in [*_REQUIRED, *header]:
        if type(header.get(key)) is not (_REQUIRED | _OPTIONAL).get(key):
            raise MetaoptError(f"{path} is damaged: its metadata has no valid {key!r}.")
    # A control character could hide a line from the user who prints the source.
    if not all(c.isprintable() or c in "\n\t" for c in header.get("source", "")):
        raise MetaoptError(f"{path} is damaged: its source holds control characters.")
    return header


def _checksum(header: Header, tensors: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def replaceable(path: files.PathLike, writer: str) -> tuple[Header, Tensors] | None:
    """Returns the file that `writer` left at a destination, if any, and refuses any other file."""
    place = files.destination(path)
    is_plain_file = place.is_file() and not place.is_symlink()
    if not os.path.lexists(place) or (is_plain_file and place.stat().st_size == 0):
        return None
    refusal = MetaoptError(
        f"{path} exists, and it is not a weight file that `{writer}` wrote, so it is not replaced. "
        "Choose another name, or move it."
    )
    if not is_plain_file:
        raise refusal
    try:
        header, tensors = unpack(place)
    except MetaoptError:
        raise refusal from None
    if _writer(header) != writer:
        raise refusal
    return header, tensors


def _writer(header: Header) -> str:
    """Returns who wrote a file. Where the header does not say, the provenance shows it."""
    by_provenance = {"recipe": "train", "imported_from": "import"}
    found = (writer for key, writer in by_provenance.items() if key in header["provenance"])
    return header.get("writer") or next(found, "save")
