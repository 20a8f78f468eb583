"""The one place that decides what a tensor is, and which axes are stack, inputs and outputs."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util import errors
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.layout import paths
from metaopt.layout.conventions import Conventions, Shape

__all__ = ["Layout", "View", "read"]

Role = Literal["vector", "matrix", "convolution", "embedding", "head"]
Source = Literal["declared", "inferred", "rank"]

_CANONICAL_ORDER = "swio"


@dataclasses.dataclass(frozen=True)
class View:
    """One tensor as a rule sees it: a stack of vectors, matrices or convolution kernels.

    Args:
        path: Where it is in the tree.
        role: `vector`, `matrix`, `convolution`, `embedding` or `head`.
        shape: The shape in which it is stored.
        axes: A letter for each stored axis: `s` stack, `w` window, `i` inputs, `o` outputs.
        source: `declared`, `inferred` from names and shapes, or decided by the `rank` alone.

    Examples:
        >>> import numpy as np
        >>> from metaopt.layout import Layout, read
        >>> kernel = np.zeros((16, 8, 3, 3))
        >>> (view,) = read(Layout(outputs_first=True), {"conv": kernel})
        >>> view.to_canonical(kernel).shape, view.to_matrices(kernel).shape
        ((1, 3, 3, 8, 16), (1, 72, 16))
    """

    path: str
    role: Role
    shape: Shape
    axes: str
    source: Source

    def _lengths(self, letters: str) -> list[int]:
        return [n for n, letter in zip(self.shape, self.axes, strict=True) if letter in letters]

    @property
    def recognised(self) -> bool:
        """Whether more than the rank decided."""
        return self.source != "rank"

    @property
    def stack(self) -> int:
        """How many separate layers or experts it holds."""
        return math.prod(self._lengths("s"))

    @property
    def inputs(self) -> int:
        """A member's fan-in, window included. It is 1 for a vector."""
        return math.prod(self._lengths("wi"))

    @property
    def outputs(self) -> int:
        """A member's fan-out, or a vector's length."""
        return math.prod(self._lengths("o"))

    @property
    def canonical_shape(self) -> Shape:
        """A member's: (n,), (inputs, outputs), or (*window, in channels, out channels)."""
        if self.role == "vector":
            return (self.outputs,)
        return (*self._lengths("w"), math.prod(self._lengths("i")), self.outputs)

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.axes)), key=lambda n: _CANONICAL_ORDER.index(self.axes[n]))

    def to_canonical(self, tensor: jax.Array) -> jax.Array:
        """The stored tensor as (stack, *canonical_shape)."""
        chex.assert_shape(tensor, self.shape)
        return jnp.transpose(tensor, self._order).reshape(self.stack, *self.canonical_shape)

    def from_canonical(self, members: jax.Array) -> jax.Array:
        """The inverse of `to_canonical`."""
        chex.assert_shape(members, (self.stack, *self.canonical_shape))
        ordered = members.reshape([self.shape[axis] for axis in self._order])
        return jnp.transpose(ordered, np.argsort(self._order).tolist())

    def to_matrices(self, tensor: jax.Array) -> jax.Array:
        """The stored tensor as (stack, inputs, outputs)."""
        return self.to_canonical(tensor).reshape(self.stack, self.inputs, self.outputs)

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `to_matrices`."""
        chex.assert_shape(matrices, (self.stack, self.inputs, self.outputs))
        return self.from_canonical(matrices.reshape(self.stack, *self.canonical_shape))


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a model stores its weights. What is not declared is inferred from names and shapes.

    A pattern is a leaf's name, a part of a path such as `mlp/linear_0`, or a glob over paths, as in
    `baselines.Groups`. Dots separate names as slashes do.

    Args:
        outputs_first: True for PyTorch's and Equinox's order, (outputs, inputs, *window); False
            for Flax's and haiku's, (*window, inputs, outputs). None infers it for each tensor.
        stacked: Patterns of tensors whose leading axis holds separate layers or experts. A mapping
            gives the number of such axes, and its first match decides:
            `{"experts": 2, "blocks": 1}`.
        embeddings: Patterns of lookup tables. These are (rows, width) in either order.
        heads: Patterns of output layers.
        vectors: Patterns of tensors that are gains or biases, whatever their rank.
        axes: For anything else, a mapping from a pattern to a letter for each axis: `s` stack,
            `w` window, `i` inputs, `o` outputs. PyTorch's transposed convolution is `ioww`. It
            applies to the tensors of that rank, with or without their `stacked` axes.

    Examples:
        >>> import numpy as np
        >>> import metaopt
        >>> params = {"blocks": {"up": np.zeros((6, 32, 8))}, "table": np.zeros((100, 8))}
        >>> layout = metaopt.Layout(outputs_first=True, stacked=["blocks"], embeddings=["table"])
        >>> print(layout.describe(params))
        tensor     stored      axes  role       read as      from
        blocks/up  (6, 32, 8)  soi   matrix     6 x (8, 32)  declared
        table      (100, 8)    io    embedding  (100, 8)     declared
    """

    outputs_first: bool | None = None
    stacked: Sequence[str] | Mapping[str, int] = ()
    embeddings: Sequence[str] = ()
    heads: Sequence[str] = ()
    vectors: Sequence[str] = ()
    axes: Mapping[str, str] | Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        if self.outputs_first is not None:
            errors.check_flag("outputs_first", self.outputs_first)
        # As tuples, so that a layout can be hashed.
        for name in ("stacked", "embeddings", "heads", "vectors", "axes"):
            object.__setattr__(self, name, _entries(name, getattr(self, name)))
        for pattern, count in self._stacks:
            errors.check_count(f"The number of stacked axes of {pattern!r}", count)
        for pattern, letters in self._axes:
            if not isinstance(letters, str) or set(letters) - set(_CANONICAL_ORDER):
                raise MetaoptError(
                    f"The axes of {pattern!r} must be a letter for each axis: s (stack), "
                    f"w (window), i (inputs) or o (outputs); got {letters!r}."
                )

    @property
    def _stacks(self) -> list[tuple[str, int]]:
        return [(entry, 1) if isinstance(entry, str) else entry for entry in self.stacked]

    @property
    def _axes(self) -> Sequence[tuple[str, str]]:
        return cast(Sequence[tuple[str, str]], self.axes)

    def _stack_axes(self, path: str) -> int:
        return next((count for pattern, count in self._stacks if _matches([pattern], path)), 0)

    def _fit(self, letters: str, path: str, shape: Shape) -> str | None:
        """Declared letters with the tensor's stack axes, or None if it has another rank."""
        missing = len(shape) - len(letters)
        return "s" * missing + letters if missing in (0, self._stack_axes(path)) else None

    def check(self, params: Tree) -> None:
        """Raises `MetaoptError` for a pattern that matches nothing, or that cannot be true."""
        shapes = _shapes(params)
        known = paths.of(paths.with_hidden(params))
        for pattern in *dict(self._stacks), *self.embeddings, *self.heads, *self.vectors:
            if not any(_matches([pattern], path) for path in known):
                raise paths.no_match(pattern, known)
        for pattern, letters in self._axes:
            matched = [path for path in known if _matches([pattern], path)]
            if all(p in shapes and self._fit(letters, p, shapes[p]) is None for p in matched):
                raise paths.no_match(pattern, known, f"parameter with the axes {letters!r}")
        read(self, params)

    def describe(self, params: Tree) -> str:
        """A table with a row for each tensor: its role, its matrix, and how that was decided."""
        self.check(params)
        rows = [("tensor", "stored", "axes", "role", "read as", "from")]
        for view in read(self, params):
            member = (view.outputs,) if view.role == "vector" else (view.inputs, view.outputs)
            stack = f"{view.stack} x " if "s" in view.axes else ""
            cells = view.path, str(view.shape), view.axes, view.role, f"{stack}{member}"
            rows.append((*cells, view.source))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _entries(name: str, given: Any) -> tuple[Any, ...]:
    """Patterns, or for `stacked` and `axes` pairs of a pattern and a value."""
    if isinstance(given, Mapping):
        given = list(given.items())
    entries = given if isinstance(given, list | tuple) else [given]
    for entry in entries:
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)
        if not (
            name in ("stacked", "axes") if is_pair else isinstance(entry, str) and name != "axes"
        ):
            wanted = (
                "a mapping from patterns to letters" if name == "axes" else "a list of patterns"
            )
            raise MetaoptError(f"{name} must be {wanted}; got {given!r}.")
    return tuple(entry if isinstance(entry, str) else tuple(entry) for entry in entries)


def _matches(patterns: Sequence[str], path: str) -> bool:
    return any(paths.matches(p.replace(".", "/"), path.replace(".", "/")) for p in patterns)


def _shapes(params: Tree) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for path, leaf in zip(paths.of(params), jax.tree.leaves(params), strict=True):
        while path in shapes:  # such as {"a/b": x, "a": {"b": y}}
            path += "/"
        shapes[path] = np.shape(leaf)
    return shapes


_MODEL: contextvars.ContextVar[Tree] = contextvars.ContextVar("model", default=None)


@contextlib.contextmanager
def whole_model(params: Tree) -> Iterator[bool]:
    """Lets `read` see a tensor's neighbours, though a wrapper hands on only a part of the tree.

    Only the outermost use counts. It yields whether this is that one.
    """
    is_outermost = _MODEL.get() is None
    token = _MODEL.set(params if is_outermost else _MODEL.get())
    try:
        yield is_outermost
    finally:
        _MODEL.reset(token)


def read(layout: Layout | None, params: Tree) -> list[View]:
    """A `View` of each leaf, in the order of `jax.tree.leaves`, from paths and shapes alone.

    Args:
        layout: What the user declared. None infers only attention kernels, gains and biases of
            rank 2 or more, and evident stacks and outputs-first convolutions. It finds no
            embedding or head, and the last axis of a matrix is always its outputs.
        params: Arrays, or anything else with a `shape`.

    Examples:
        >>> import numpy as np
        >>> from metaopt.layout import read
        >>> (view,) = read(None, {"query": {"kernel": np.zeros((32, 4, 8))}})
        >>> view.role, view.stack, view.inputs, view.outputs
        ('matrix', 1, 32, 32)
    """
    own = _shapes(params)
    shapes = _shapes(_MODEL.get()) | own
    stacked = {path: layout._stack_axes(path) for path in shapes} if layout else {}
    usual = Conventions(shapes, stacked)
    views = []
    for path, shape in own.items():
        if layout is None:
            role, axes, source = _without_layout(usual, path)
        else:
            role, axes, source = _with_layout(layout, usual, path, shape)
        if stacked.get(path):
            source = "declared"
        elif usual.members[path] != shape and source == "rank":
            source = "inferred"
        views.append(View(path, role, shape, axes.rjust(len(shape), "s"), source))
    return views


def _by_rank(shape: Shape, outputs_first: bool = False) -> tuple[Role, str]:
    """Rank 3 is cut where it is squarest, since heads may be on either side."""
    if len(shape) < 2:
        return "vector", "o" * len(shape)
    if len(shape) > 3:
        window = "w" * (len(shape) - 2)
        return "convolution", f"oi{window}" if outputs_first else f"{window}io"
    cuts = (1, 2) if len(shape) == 3 and shape[0] > 1 else (len(shape) - 1,)
    cut = min(cuts, key=lambda cut: math.prod(shape[:cut]) + math.prod(shape[cut:]))
    first, second = "oi" if outputs_first else "io"
    return "matrix", first * cut + second * (len(shape) - cut)


def _without_layout(usual: Conventions, path: str) -> tuple[Role, str, Source]:
    shape = usual.members[path]
    if math.prod(shape[:-1]) > 1:
        if usual.is_vector(path):
            return "vector", "o" * len(shape), "inferred"
        if axes := usual.attention_axes(path, outputs_first=False):
            return "matrix", axes, "inferred"
        if len(shape) > 2 and usual.is_convolution(path) and usual.outputs_first(path):
            return "convolution", usual.convolution_axes(path, outputs_first=True), "inferred"
    return *_by_rank(shape), "rank"


def _with_layout(
    layout: Layout, usual: Conventions, path: str, stored: Shape
) -> tuple[Role, str, Source]:
    if len(stored) < layout._stack_axes(path):
        raise MetaoptError(
            f"{path} has the shape {stored}: too few axes to be stacked as declared."
        )
    declared: dict[Role, Sequence[str]] = {"embedding": layout.embeddings, "head": layout.heads}
    # A table that is tied to the head is stored as a table.
    role = next((role for role, patterns in declared.items() if _matches(patterns, path)), None)
    for pattern, letters in layout._axes:
        if _matches([pattern], path) and (axes := layout._fit(letters, path, stored)) is not None:
            if not {"i", "w"} & set(axes):
                return "vector", axes, "declared"
            return "convolution" if "w" in axes else role or "matrix", axes, "declared"

    shape = usual.members[path]
    if _matches(layout.vectors, path):
        return "vector", "o" * len(shape), "declared"
    if len(shape) < 2:
        return "vector", "o" * len(shape), "rank"
    if usual.is_vector(path):
        return "vector", "o" * len(shape), "inferred"

    source: Source = "inferred" if role is None and layout.outputs_first is None else "declared"
    role = role or cast(Role | None, usual.role(path))
    if role == "embedding":
        return role, "i" * (len(shape) - 1) + "o", source
    order = usual.outputs_first(path) if layout.outputs_first is None else layout.outputs_first
    if axes := usual.attention_axes(path, outputs_first=bool(layout.outputs_first)):
        return role or "matrix", axes, source
    if len(shape) > 2 and usual.is_convolution(path) and (order is not None or len(shape) == 3):
        return role or "convolution", usual.convolution_axes(path, bool(order)), source
    by_rank, axes = _by_rank(shape, bool(order))
    is_guess = role is None and (order is None or len(shape) == 3)
    return role or by_rank, axes, "rank" if is_guess else source
