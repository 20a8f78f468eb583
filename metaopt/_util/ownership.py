"""The one rule for every command that writes: it changes only the files that it wrote.

A command first claims its folder, and names what it may write there. If one of those names is
taken by a file that the command did not write, the claim is refused before any work is done.

The folder `.metaopt` holds a lock, and a record for each command with a digest of each file that
it wrote. A file that has been edited since no longer matches its digest, so it is the user's.
"""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import filelock

from metaopt._util import files
from metaopt._util.errors import MetaoptError

FORMAT_VERSION = 1
_RECORDS = ".metaopt"
_MOST_BYTES = 64 << 20

Recognise = Callable[[Path], Iterable[str]]
"""Lists the files that a command wrote in a folder with no record, judging by their content."""


class OutputFolder:
    """A folder as one command may change it. Names and glob patterns are relative to `path`."""

    def __init__(self, path: Path, command: str, recognise: Recognise) -> None:
        self.path, self._record = path, path / _RECORDS / f"{command}.json"
        self._digests: dict[str, list[str]] = {}
        self._reserved: list[str] = []
        if self._record.exists():
            self._load()
        elif path.is_dir():
            self._digests = {name: [_digest(path / name)] for name in recognise(path)}

    def is_foreign(self, name: str) -> bool:
        """Whether something has this name, and the command did not write it as it is now."""
        place = self.path / name
        if not os.path.lexists(place) or any(_matches(name, p) for p in self._reserved):
            return False
        return name not in self._digests or _digest(place) not in self._digests[name]

    def check(self, patterns: Iterable[str]) -> None:
        """Raises `MetaoptError` if a foreign file matches a pattern, or is in its way."""
        clashes = set()
        for pattern in patterns:
            clashes |= set(filter(self.is_foreign, self._matching(pattern)))
            for parent in map(str, PurePosixPath(pattern).parents[:-1]):
                if (self.path / parent).is_file():
                    clashes.add(parent)
        if clashes:
            listed = ", ".join(sorted(clashes)[:10]) + (", ..." if len(clashes) > 10 else "")
            raise MetaoptError(
                f"This command would replace {listed} in {self.path}, which it did not write, or "
                "which has been edited since. Move what you want to keep, or choose another --out."
            )

    def write(self, name: str, content: bytes | str) -> None:
        """Writes a file atomically."""
        if self.is_foreign(name):
            raise MetaoptError(
                f"{self.path / name} appeared or changed while this command ran, so it was not "
                "replaced. Move it, and run the same command again."
            )
        content = content.encode() if isinstance(content, str) else content
        # Both digests count, so that the file stays ours if we are killed between the two writes.
        old = [_digest(self.path / name)] if name in self._digests else []
        self._digests[name] = [*old, hashlib.sha256(content).hexdigest()]
        self._save()
        files.write_atomically(self.path / name, content)

    def record(self, paths: Iterable[Path]) -> None:
        """Counts as ours the files that a library has just written for the command."""
        self._digests |= {p.relative_to(self.path).as_posix(): [_digest(p)] for p in paths}
        self._save()

    def reserve(self, pattern: str) -> None:
        """Counts as ours whatever a library will write under a pattern that was claimed."""
        if pattern not in self._reserved:
            self._reserved.append(pattern)
            self._save()

    def remove(self, pattern: str) -> None:
        """Deletes those matching files that the command wrote, and leaves all others."""
        for name in self._matching(pattern):
            if name in self._digests and not self.is_foreign(name):
                (self.path / name).unlink()
                del self._digests[name]
        self._save()

    def _matching(self, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=self.path, include_hidden=True)

    def _load(self) -> None:
        try:
            stored = json.loads(files.read_bytes(self._record, "record", _MOST_BYTES))
            version, self._digests, self._reserved = (
                stored[key] for key in ("format_version", "files", "reserved")
            )
        except (ValueError, KeyError, TypeError) as error:
            raise MetaoptError(
                f"{self._record} is damaged. Delete it, and run the same command again."
            ) from error
        files.check_version(self._record, version, FORMAT_VERSION)

    def _save(self) -> None:
        stored = {"files": self._digests, "reserved": self._reserved}
        files.write_atomically(
            self._record, json.dumps({"format_version": FORMAT_VERSION} | stored, indent=1)
        )


def check(
    out: files.PathLike, command: str, patterns: Sequence[str], recognise: Recognise = lambda _: ()
) -> None:
    """Refuses what `claim` would refuse, and writes nothing."""
    OutputFolder(files.destination(out), command, recognise).check(patterns)


@contextlib.contextmanager
def claim(
    out: files.PathLike, command: str, patterns: Sequence[str], recognise: Recognise = lambda _: ()
) -> Iterator[OutputFolder]:
    """Creates the folder if need be, and keeps other runs out of it until the block ends.

    Args:
        out: The folder, as the user named it.
        command: The writer, such as `train`. Each command has its own record.
        patterns: Glob patterns that cover every file that the command may write.
        recognise: Finds the command's files in a folder that has no record.
    """
    check(out, command, patterns, recognise)
    path = files.destination(out)
    lock = filelock.FileLock(path / _RECORDS / "lock")  # the system drops it if we are killed
    try:
        (path / _RECORDS).mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise MetaoptError(f"Another run is writing to {path}. Choose another --out.") from error
    except OSError as error:
        raise MetaoptError(f"Cannot write to the folder {path}: {error.strerror}.") from error
    try:
        yield OutputFolder(path, command, recognise)
    finally:
        lock.release()


def _matches(name: str, pattern: str) -> bool:
    return PurePosixPath("/", name).match(f"/{pattern}")


def _digest(path: Path) -> str:
    """The digest of a file's content. It is empty for a folder, a link or a missing file."""
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
