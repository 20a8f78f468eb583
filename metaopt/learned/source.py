"""The source of a user's architecture, as a weight file carries it.

Weight files are shared, and a user's files may hold tasks, paths and secrets. So the source is
only the class and the top-level definitions that it uses, joined into one module without comments.
A number that the class reads, such as `RATE` or `config["rate"]`, is written as its value, so the
rest of `config` stays behind. So is a text, but only if the file spells it out: one that comes from
the environment or from another file may be a password.
"""

import ast
import contextlib
import graphlib
import hashlib
import importlib.util
import linecache
import math
import symtable
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer

_CARRIED = "__carried_source__"
# A top-level assignment runs again on loading, so it may use only libraries that just compute.
_COMPUTING = {"chex", "equinox", "flax", "haiku", "jax", "metaopt", "numpy", "optax", "scipy"}
_COMPUTING |= {"collections", "dataclasses", "functools", "itertools", "math", "operator", "typing"}


_sources: dict[tuple[type, str], str | None] = {}


def of(architecture: LearnedOptimizer, rebuild: Callable[[type], LearnedOptimizer]) -> str | None:
    """Returns the source, or None for a class that is not at the top level of a file.

    The source is kept only if its class, once `rebuild` has given it the stored options, takes the
    very same step. It is read at the first call, so later edits of the files do not reach it.
    """
    kind = type(architecture)
    key = kind, repr(vars(architecture))
    if key not in _sources:
        try:
            text = _extract(kind)
            if text and _program(rebuild(run(text, kind.__name__))) != _program(architecture):
                raise MetaoptError("Built from its definitions and fields, it takes other steps.")
            _sources[key] = text
        except Exception as error:  # the weights must be saved, whatever the user's code does
            _sources[key] = None
            cause = error if isinstance(error, MetaoptError) else f"Reading it raised {error!r}."
            warnings.warn(
                f"The weight file will not carry the source of {kind.__name__}, so whoever loads "
                f"it needs the class. {cause}",
                stacklevel=1,
            )
    return _sources[key]


def _extract(kind: type) -> str | None:
    module = sys.modules.get(kind.__module__)
    if module is None or vars(module).get(kind.__qualname__) is not kind:
        return None
    if _CARRIED in vars(module):
        return vars(module)[_CARRIED]
    if _is_library(module.__name__):
        return f"from {module.__name__} import {kind.__name__}\n"
    if not Path(getattr(module, "__file__", "")).is_file():
        return None
    extraction = _Extraction()
    extraction.add(kind.__name__, module)
    return extraction.text()


def run(text: str, name: str) -> type:
    """Runs a carried source, and returns its class of that name."""
    module_name = f"_metaopt_carried_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    module = sys.modules.setdefault(module_name, ModuleType(module_name))  # for dataclasses
    try:
        if _CARRIED not in vars(module):
            linecache.cache[module_name] = len(text), None, text.splitlines(True), module_name
            exec(compile(text, module_name, "exec", dont_inherit=True), vars(module))
            vars(module)[_CARRIED] = text
        return getattr(module, name)
    except (Exception, SystemExit) as error:
        raise MetaoptError(
            f"Running the source of {name} failed: {type(error).__name__}: {error}."
        ) from error


def _program(architecture: LearnedOptimizer) -> str:
    """Returns the program of one step on a small model, or the error that tracing it raises."""

    def step(theta: Tree, params: Tree, loss: jax.Array, key: jax.Array) -> Tree:
        optimizer = architecture.opt_fn(theta)
        state = optimizer.init(params, num_steps=100)
        state = optimizer.update(state, params, loss, key=key, grad_fn=lambda x: x)
        return state, optimizer.get_eval_params(state)

    shapes = {"b": (3,), "w": (4, 3), "embedding": (5, 4), "convolution": (3, 3, 2, 4)}
    params = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    key = jax.eval_shape(jax.random.key, 0)
    try:
        theta = jax.eval_shape(architecture.init, key)
        return jax.jit(step).lower(theta, params, np.float32(1), key).as_text()
    except Exception as error:  # an architecture may be made for one model alone
        return repr(error)


class _Extraction:
    """The statements that some global names need, gathered from the user's modules."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._statements: dict[ModuleType, set[tuple[int, str]]] = {}
        self._needs: dict[ModuleType, set[ModuleType]] = {}

    def text(self) -> str:
        """Returns the imports, and then the statements in the order in which they first ran."""
        modules = graphlib.TopologicalSorter(self._needs).static_order()
        statements = [text for module in modules for _, text in sorted(self._statements[module])]
        imports = sorted(self._imports, key=lambda line: ("__future__" not in line, line))
        return "\n\n".join(["\n".join(imports), *statements]).strip() + "\n"

    def add(self, name: str, module: ModuleType) -> None:
        """Adds a global name of the module, with all that it needs."""
        value, statements = vars(module)[name], self._statements.setdefault(module, set())
        self._needs.setdefault(module, set())
        known = self._values.setdefault(name, value)
        is_literal = _is_literal(value, module)
        if known is not value and not (is_literal and repr(known) == repr(value)):
            raise MetaoptError(f"Two of its files give the name {name} different meanings.")
        if is_literal:
            statements.add((0, f"{name} = {value!r}"))
            return
        body = list(_top_level(_parse(module)))
        self._imports |= {ast.unparse(x) for x in body if getattr(x, "module", "") == "__future__"}
        binders = [statement for statement in body if _binds(statement, name)]
        if not binders:
            raise MetaoptError(f"No import, definition or assignment gives {name} its value.")
        if isinstance(value, ModuleType):
            self._add_module(name, value, binders)
        elif isinstance(statement := binders[-1], ast.ImportFrom):
            self._add_import(name, module, statement)
        elif not any(line == statement.lineno for line, _ in statements):
            self._add_definition(module, statement)

    def _add_module(self, name: str, value: ModuleType, binders: list[ast.stmt]) -> None:
        if not _is_library(value.__name__):
            raise MetaoptError(f"It uses the whole module {name}, and not only names in it.")
        if name != value.__name__:
            self._imports.add(f"import {value.__name__} as {name}")
            return
        aliases = [alias for statement in binders for alias in getattr(statement, "names", [])]
        submodules = {alias.name for alias in aliases if alias.name.startswith(f"{name}.")}
        self._imports |= {f"import {path}" for path in {name, *submodules}}

    def _add_import(self, name: str, module: ModuleType, statement: ast.ImportFrom) -> None:
        path = "." * statement.level + (statement.module or "")
        path = importlib.util.resolve_name(path, module.__package__)
        theirs = next((alias.name for alias in statement.names if alias.asname == name), name)
        if _is_library(path):
            self._imports.add(f"from {path} import {theirs}" + f" as {name}" * (theirs != name))
            return
        self._add_from(theirs, sys.modules[path], module)
        if theirs != name:
            self._statements[module].add((0, f"{name} = {theirs}"))

    def _add_from(self, name: str, origin: ModuleType, module: ModuleType) -> None:
        self._needs[module].add(origin)
        self.add(name, origin)

    def _add_definition(self, module: ModuleType, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                if getattr(node, "level", 0) or not all(_is_library(str(p)) for p in paths):
                    raise MetaoptError(f"Move `{ast.unparse(node)}` to the top of its file.")
        shortener = _Shortener(module, statement)
        text = ast.unparse(shortener.visit(statement))
        self._statements[module].add((statement.lineno, text))
        for name, origin in shortener.borrowed.items():
            self._add_from(name, origin, module)
        for name in sorted(_names(text)[0] - shortener.borrowed.keys()):
            if isinstance(statement, ast.Assign | ast.AnnAssign) and _has_effects(name, module):
                raise MetaoptError(
                    f"It needs line {statement.lineno} of {module.__file__}, whose use of {name} "
                    "may give another result elsewhere."
                )
            if name in vars(module) and not name.startswith("__"):
                self.add(name, module)


class _Shortener(ast.NodeTransformer):
    """Replaces `config["rate"]` by its value, and `helpers.f` by `f` for a user's module."""

    def __init__(self, module: ModuleType, statement: ast.stmt) -> None:
        global_names, local_names = _names(ast.unparse(statement))
        self._globals = {k: v for k, v in vars(module).items() if k in global_names - local_names}
        self._module = module
        self.borrowed: dict[str, ModuleType] = {}
        """The names that the statement now takes from other modules of the user's."""

    def visit(self, node: ast.AST) -> Any:
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if is_read and isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
                if _is_literal(value := self._value(node), self._module):
                    return ast.parse(repr(value), mode="eval").body
                match node:
                    case ast.Attribute(owner, name) if isinstance(self._value(owner), ModuleType):
                        self.borrowed[name] = self._value(owner)
                        return ast.Name(name)
        return self.generic_visit(node)

    def _value(self, node: ast.AST) -> Any:
        """Follows attributes and constant keys from a global name, unless they enter a library."""
        match node:
            case ast.Name(id=name):
                value = self._globals[name]
            case ast.Attribute(value=owner, attr=name):
                value = getattr(self._value(owner), name)
            case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
                value = self._value(owner)[key]
            case ast.Call(ast.Attribute(value=owner, attr="get"), [ast.Constant(value=key), *rest]):
                value = dict.get(self._value(owner), key, *map(ast.literal_eval, rest))
            case _:
                raise LookupError
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            raise LookupError
        return value


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    """Yields a module's statements, with those under an `if`, a `try` or a `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _top_level(child)
        elif isinstance(child, ast.stmt):
            yield child


def _binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
        return hasattr(sys.modules.get(str(statement.module)), name)
    kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign
    if not isinstance(statement, kinds):
        return False
    symbols = symtable.symtable(ast.unparse(statement), "", "exec").get_symbols()
    return any(s.get_name() == name and (s.is_assigned() or s.is_imported()) for s in symbols)


def _names(text: str) -> tuple[set[str], set[str]]:
    """Returns the global names that a statement reads, and the names that are local within it."""
    tables, symbols = [symtable.symtable(text, "", "exec")], []
    for table in tables:
        tables += table.get_children()
        symbols += table.get_symbols()
    return (
        {s.get_name() for s in symbols if s.is_global() and s.is_referenced()},
        {s.get_name() for s in symbols if not s.is_global()},
    )


def _parse(module: ModuleType) -> ast.Module:
    return ast.parse(Path(str(module.__file__)).read_bytes())


def _is_literal(value: Any, module: ModuleType) -> bool:
    """Whether a value that the module reads may be written out in the source."""
    if type(value) in (tuple, list):
        return all(_is_literal(item, module) for item in value)
    if type(value) is str:
        return any(
            isinstance(x, ast.Constant) and x.value == value for x in ast.walk(_parse(module))
        )
    return value is None or (type(value) in (int, bool, float) and math.isfinite(value))


def _is_library(path: str) -> bool:
    """Whether the module of this dotted name is installed, and so not the user's own file."""
    top = path.partition(".")[0]
    if top == "metaopt" or top in sys.stdlib_module_names:
        return True
    module = sys.modules.get(top)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(top)
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def _has_effects(name: str, module: ModuleType) -> bool:
    """Whether a global name may reach beyond arithmetic, to files, flags or the network."""
    if name not in vars(module):
        return name in ("open", "input")
    value = vars(module)[name]
    if not (isinstance(value, ModuleType) or callable(value)):
        return False
    path = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return bool(path) and _is_library(str(path)) and str(path).partition(".")[0] not in _COMPUTING
