"""The files behind the real tasks: where each comes from, and its checksum."""

import contextlib
import gzip
import hashlib
import importlib
import importlib.metadata
import io
import tarfile
import zlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from metaopt._util.errors import MetaoptError
from metaopt.tasks import download

_INSTALL = "Install this project with its `real` extra."
_DEBIAN_ARCHIVE = "https://snapshot.debian.org/file"
_AR_HEADER_BYTES = 60


def _check(content: bytes, checksum: str, what: object) -> None:
    if hashlib.sha256(content).hexdigest() != checksum:
        raise MetaoptError(
            f"{what} fails its checksum (sha256:{checksum}): it is damaged, or another edition, "
            "on which results would not be comparable."
        )


def library(name: str) -> ModuleType:
    """A module of the `real` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MetaoptError(f"This task needs the package {name}. {_INSTALL}") from error


class DebianData(NamedTuple):
    """Data that Debian packages. Other systems download the package, and only unpack it."""

    archive: str
    """The package's file name, as `apt-get download` writes it."""
    sha1: str
    """The checksum by which Debian's permanent archive addresses that file."""
    folder: str
    """The folder in which the package installs the data."""

    @property
    def package(self) -> str:
        return self.archive.partition("_")[0]

    @property
    def remote(self) -> download.RemoteFile:
        url = f"{_DEBIAN_ARCHIVE}/{self.sha1}"
        return download.RemoteFile(url, f"sha1:{self.sha1}", "debian", saved_as=self.archive)

    def read(self, name: str, checksum: str) -> bytes:
        """The content of one file, gunzipped."""
        return self.read_all(name, checksum)[0]

    def read_all(self, pattern: str, checksum: str, without: str = "\0") -> list[bytes]:
        """The files that match `pattern` and lack `without` in their path, in order of path.

        The SHA-256 `checksum` covers all their contents. A copy in the data folder comes first,
        then the installed package if it is of the right edition, and then the archive.
        """

        def matching(names: Iterable[str]) -> list[str]:
            return sorted(n for n in names if fnmatchcase(n, pattern) and without not in n)

        def in_folder(folder: Path) -> list[bytes]:
            names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
            return [_content(folder / name) for name in matching(names)]

        copy = download.data_folder() / self.package
        if contents := in_folder(copy):
            _check(b"".join(contents), checksum, copy / pattern)
            return contents
        with contextlib.suppress(MetaoptError):
            contents = in_folder(Path(self.folder))
            _check(b"".join(contents), checksum, self.folder)
            return contents
        packed = self._unpack()
        contents = [_gunzipped(packed[name], name) for name in matching(packed)]
        _check(b"".join(contents), checksum, f"{pattern} in {self.archive}")
        return contents

    def _unpack(self) -> dict[str, bytes]:
        """The package's files under `folder`. Its last member, in `ar` format, is their tarball."""
        package, prefix = download.read(self.remote), f".{self.folder}/"
        tarball = package[package.index(b"data.tar.xz") + _AR_HEADER_BYTES :]
        with tarfile.open(fileobj=io.BytesIO(tarball), mode="r|xz") as members:
            return {
                member.name.removeprefix(prefix): file.read()
                for member in members
                if member.isfile() and member.name.startswith(prefix)
                if (file := members.extractfile(member))
            }


class PackageFile(NamedTuple):
    """A data file inside a Python package, which is never imported."""

    package: str
    """The name under which pip installs the package."""
    path: str
    """The file's path in the installed package."""
    checksum: str
    """The SHA-256 of its content."""

    def read(self) -> bytes:
        try:
            path = importlib.metadata.distribution(self.package).locate_file(self.path)
        except importlib.metadata.PackageNotFoundError as error:
            raise MetaoptError(f"This task's data is in {self.package}. {_INSTALL}") from error
        return _read(Path(str(path)), self.checksum)


class HubFile(NamedTuple):
    """A file on Hugging Face."""

    repository: str
    """The model's name there."""
    revision: str
    """The commit from which the file is taken."""
    name: str
    """The file's name."""
    checksum: str
    """The SHA-256 of its content."""

    def read(self) -> bytes:
        hub = library("huggingface_hub")
        try:
            path = hub.hf_hub_download(self.repository, self.name, revision=self.revision)
        except Exception as error:  # the hub's client passes on its HTTP library's errors
            reason = str(error).partition("\n")[0]
            raise MetaoptError(
                f"Cannot get {self.name} of {self.repository} from Hugging Face: {reason}"
            ) from error
        return _read(Path(path), self.checksum)


def _gunzipped(stored: bytes, name: str) -> bytes:
    """The checksum of a gzipped file covers its content, since packagers compress it anew."""
    return gzip.decompress(stored) if name.endswith((".gz", ".dz")) else stored


def _content(path: Path) -> bytes:
    try:
        return _gunzipped(path.read_bytes(), path.name)
    except (OSError, EOFError, zlib.error) as error:
        raise MetaoptError(f"Cannot read {path}: {error}.") from error


def _read(path: Path, checksum: str) -> bytes:
    _check(content := _content(path), checksum, path)
    return content
