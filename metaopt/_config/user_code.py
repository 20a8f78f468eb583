"""Runs users' Python files, each with the modules of its own folder.

Two folders may both hold a `src/model.py`, and `sys.modules` has room for one. So only the
current folder's modules are in it, and every `import` statement in a user's code, even one that
runs later inside a function, first makes its own folder the current one.
"""

import builtins
import contextlib
import importlib.util
import inspect
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from metaopt._config import specs
from metaopt._util.errors import MetaoptError, construct, unknown


def load_object(target: str, default_name: str) -> Any:
    """The object of `file.py:object`. The file finds its imports as `python file.py` would."""
    path = specs.python_file(target)
    if path is None or not path.is_file():
        raise MetaoptError(f"There is no Python file {str(path or target)!r}.")
    place = path.resolve().parent
    if place not in _folders or _folders[place].is_edited():
        _folders[place] = _Folder(place)
    module = _folders[place].run(path)
    contents = {k: v for k, v in vars(module).items() if not k.startswith("__")}
    name = target.rpartition(".py")[2].removeprefix(":") if target[-3:] != ".py" else default_name
    if name not in contents:
        raise unknown(f"object in {path}:", name, contents)
    return contents[name]


class _Folder:
    """A folder of user's code. It is also the import system's finder and loader for that code."""

    current: "_Folder | None" = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sources: dict[Path, bytes] = {}
        self._files: dict[Path, ModuleType] = {}
        self._names: set[str] = set()
        self._set_aside: dict[str, ModuleType] = {}

    def is_edited(self) -> bool:
        return any(not p.is_file() or p.read_bytes() != old for p, old in self._sources.items())

    def run(self, path: Path) -> ModuleType:
        if (file := path.resolve()) not in self._files:
            name = f"_metaopt_user_{zlib.crc32(bytes(file) + file.read_bytes()):x}"
            module = importlib.util.module_from_spec(ModuleSpec(name, None))
            sys.modules[name], module.__file__ = module, str(path.absolute())
            try:
                with self._first_on_path():
                    self.exec_module(module)
            except (Exception, SystemExit) as error:
                cause = "" if isinstance(error, MetaoptError) else f"{type(error).__name__}: "
                raise MetaoptError(f"Running {path} failed: {cause}{error}") from error
            self._files[file] = module
        return self._files[file]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top != name and top not in self._names:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or (top == name and not self._holds(spec)):
            return None
        self._names.add(top)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(spec.loader.name, spec.loader.path, self)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        # From the source: the bytecode cache misses an edit made within the same second.
        file = Path(str(module.__file__))
        self._sources[file] = file.read_bytes()
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(self._sources[file], file, "exec", dont_inherit=True), vars(module))

    def _holds(self, spec: ModuleSpec) -> bool:
        places = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(place).parent.resolve() == self._path for place in places)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        with self._first_on_path():
            if level == 0:
                self._check_not_taken(name.partition(".")[0])
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _check_not_taken(self, name: str) -> None:
        other = getattr(sys.modules.get(name), "__spec__", None)
        if other is None or name in (*self._names, "metaopt", *sys.stdlib_module_names):
            return
        own = PathFinder.find_spec(name, [str(self._path)])
        if own and own.origin and own.origin != os.path.realpath(other.origin or ""):
            raise MetaoptError(
                f"{own.origin} cannot be imported: this program has already imported another "
                f"{name}, from {other.origin}. Rename one of them."
            )

    @contextlib.contextmanager
    def _first_on_path(self) -> Iterator[None]:
        if _Folder.current is not self:
            if _Folder.current:
                _Folder.current._leave()
            _Folder.current = self
            sys.modules.update(self._set_aside)
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            sys.path.append(str(self._path))  # for importlib and pickle
        sys.path.insert(0, str(self._path))
        try:
            yield
        finally:
            sys.path.remove(str(self._path))

    def _leave(self) -> None:
        names = [name for name in sys.modules if name.partition(".")[0] in self._names]
        self._set_aside = {name: sys.modules.pop(name) for name in names}
        sys.meta_path.remove(self)
        if places := [i for i, place in enumerate(sys.path) if place == str(self._path)]:
            del sys.path[places[-1]]


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: _Folder) -> None:
        super().__init__(name, path)
        self._folder = folder

    def exec_module(self, module: ModuleType) -> None:
        self._folder.exec_module(module)


_folders: dict[Path, _Folder] = {}


def user_object(spec: specs.Spec, default_name: str, kinds: tuple[type, ...]) -> Any:
    """The user's instance, or their class or factory called with the SPEC's options."""
    found = load_object(spec.target, default_name)
    if inspect.isclass(found) or inspect.isfunction(found):
        found = construct(spec.target, found, spec.options)
    elif spec.options:
        raise MetaoptError(f"{spec.target} is an instance, so it takes no options.")
    if not isinstance(found, kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise MetaoptError(f"{spec.target} is a {type(found).__name__}; expected a {expected}.")
    return found
