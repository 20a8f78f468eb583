"""The files behind the real tasks: where each comes from, and its checksum."""

import gzip
import hashlib
import importlib
import importlib.metadata
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from metaopt._util.errors import MetaoptError
from metaopt.tasks.download import data_folder

_INSTALL = "Install this project with its `real` extra."


def checked(content: bytes, checksum: str, what: object) -> bytes:
    if hashlib.sha256(content).hexdigest() != checksum:
        raise MetaoptError(
            f"{what} fails its checksum (sha256:{checksum}): it is damaged, or another edition, "
            "on which results would not be comparable."
        )
    return content


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MetaoptError(f"This task needs the package {name}. {_INSTALL}") from error


class DebianData(NamedTuple):
    package: str
    folder: str
    """Where the package puts it. A folder of its name in the data folder comes first."""

    def find(self, name: str) -> Path:
        copy = data_folder() / self.package
        for folder in (copy, Path(self.folder)):
            if (folder / name).exists():
                return folder / name
        raise MetaoptError(
            f"The data of {self.package} is missing. Run `apt install {self.package}`, or copy "
            f"that package's {self.folder}/{name} into {copy} (METAOPT_DATA sets the data folder)."
        )

    def read(self, name: str, checksum: str) -> bytes:
        return _read(self.find(name), checksum)


class PackageFile(NamedTuple):
    """A data file inside a Python package, which is never imported."""

    package: str
    path: str
    checksum: str

    def read(self) -> bytes:
        try:
            path = importlib.metadata.distribution(self.package).locate_file(self.path)
        except importlib.metadata.PackageNotFoundError as error:
            raise MetaoptError(f"This task's data is in {self.package}. {_INSTALL}") from error
        return _read(Path(str(path)), self.checksum)


class HubFile(NamedTuple):
    repository: str
    revision: str
    name: str
    checksum: str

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


def _read(path: Path, checksum: str) -> bytes:
    """The checksum of a gzipped file is that of its content, since packagers compress anew."""
    opener = gzip.open if path.suffix in (".gz", ".dz") else open
    try:
        with opener(path, "rb") as file:
            return checked(file.read(), checksum, path)
    except (OSError, EOFError) as error:
        raise MetaoptError(f"Cannot read {path}: {error}.") from error
