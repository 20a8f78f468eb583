"""This module finds a data file on the user's machine, or downloads it."""

import dataclasses
import gzip
import hashlib
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from metaopt._util import files
from metaopt._util.errors import MetaoptError

_TIMEOUT_SECONDS = 20
_RETRIES = 2


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    """A published file."""

    url: str
    """The address from which it is downloaded."""
    checksum: str
    """Its checksum, as `algorithm:hex digest`."""
    folder: str
    """Its place under the data folder."""
    checksum_unpacked: bool = False
    """Whether the checksum covers the gunzipped content, and not the stored bytes."""
    system_folder: str | None = None
    """The folder in which a Debian package installs it."""
    system_package: str | None = None
    """The name of that package."""
    saved_as: str | None = None
    """The file's name, if the address does not end in it."""

    @property
    def name(self) -> str:
        return self.saved_as or self.url.rpartition("/")[2]


def data_folder() -> Path:
    return files.expand(os.environ.get("METAOPT_DATA") or files.cache_folder() / "data")


def read(remote: RemoteFile) -> bytes:
    """The file's checked and gunzipped content. It is downloaded only if no copy is found."""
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
    except (OSError, ValueError) as error:
        package = f", or run `apt install {remote.system_package}`" if remote.system_package else ""
        raise MetaoptError(
            f"The data set {remote.folder} is missing, and downloading it failed ({error}). "
            f"Save {remote.url} as {target} (METAOPT_DATA sets the data folder){package}."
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
    import pooch  # slow to import

    get = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), chunk_size=1 << 16, timeout=_TIMEOUT_SECONDS
    )

    def get_checked(url: str, partial: str, store: Any) -> None:
        # pooch's registry cannot do this, since a checksum may cover the unpacked content.
        get(url, partial, store)
        if _checked_content(Path(partial), remote) is None:
            raise ValueError(f"the reply fails its checksum, {remote.checksum}")

    urls = {remote.name: remote.url}
    store = pooch.Pooch(target.parent, "", dict.fromkeys(urls), urls, retry_if_failed=_RETRIES)
    store.fetch(remote.name, downloader=get_checked)
    return read(remote)
