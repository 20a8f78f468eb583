"""Finds a data file on this machine, or downloads it."""

import dataclasses
import gzip
import hashlib
import http.client
import os
import tempfile
import urllib.request
import zlib
from pathlib import Path

import rich.console
import rich.progress

from metaopt._util import files
from metaopt._util.errors import MetaoptError

_TIMEOUT_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    url: str
    checksum: str
    """`algorithm:hex digest`."""
    folder: str
    """Its place under the data folder."""
    checksum_unpacked: bool = False
    system_folder: str | None = None
    system_package: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def data_folder() -> Path:
    return Path(os.environ.get("METAOPT_DATA") or files.cache_folder() / "data").expanduser()


def read(remote: RemoteFile) -> bytes:
    """Checked and gunzipped: from the data folder, else its system package, else downloaded."""
    target = data_folder() / remote.folder / remote.name
    places = [target, data_folder() / remote.name]
    if remote.system_folder:
        places.append(Path(remote.system_folder) / remote.name)
    for path in places:
        if path.is_file():
            if (content := _checked_content(path, remote)) is None:
                raise MetaoptError(
                    f"{path} fails its checksum ({remote.checksum}): it is damaged, or other "
                    "data. Replace it, or remove it to have it downloaded."
                )
            return content
    try:
        if os.environ.get("METAOPT_OFFLINE", "0") not in ("", "0"):
            raise OSError("METAOPT_OFFLINE is set")
        return _download(remote, target)
    except (OSError, http.client.HTTPException) as error:
        package = f", or run `apt install {remote.system_package}`" if remote.system_package else ""
        raise MetaoptError(
            f"The data set {remote.folder} is missing, and downloading it failed ({error}). "
            f"Save {remote.url} in {target.parent} (METAOPT_DATA sets the data folder){package}."
        ) from error


def _checked_content(path: Path, remote: RemoteFile) -> bytes | None:
    stored = path.read_bytes()
    try:
        content = gzip.decompress(stored) if remote.name.endswith(".gz") else stored
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    algorithm, expected = remote.checksum.split(":")
    covered = content if remote.checksum_unpacked else stored
    digest = hashlib.new(algorithm, covered, usedforsecurity=False).hexdigest()
    return content if digest == expected else None


def _download(remote: RemoteFile, target: Path) -> bytes:
    target.parent.mkdir(parents=True, exist_ok=True)
    console = rich.console.Console(stderr=True)
    with (
        urllib.request.urlopen(remote.url, timeout=_TIMEOUT_SECONDS) as reply,
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
        rich.progress.Progress(console=console, transient=True) as progress,
    ):
        promised = int(reply.headers.get("Content-Length", 0))
        bar = progress.add_task(f"Downloading {remote.name}", total=promised or None)
        partial = Path(scratch) / remote.name
        with partial.open("wb") as file:
            while block := reply.read(1 << 16):
                progress.advance(bar, file.write(block))
            if file.tell() < promised:
                raise OSError(f"the reply was cut at {file.tell():,} of {promised:,} bytes")
        if (content := _checked_content(partial, remote)) is None:
            raise OSError(f"the reply fails its checksum, {remote.checksum}")
        partial.replace(target)
    return content
