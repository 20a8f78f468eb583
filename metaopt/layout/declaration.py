"""What a user declares about how a model stores its weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from metaopt._util import errors
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.layout import paths, reading
from metaopt.layout.view import AXIS_LETTERS, Shape, View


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
        heads: Patterns of output layers. One that names a layer at the top of the model, such as
            `Dense_0`, leaves out the layers of that name inside other modules.
        vectors: Patterns of tensors that are gains or biases, whatever their rank.
        axes: A mapping from a pattern to a letter for each axis, for any other case: `s` stack,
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
        # Tuples make a layout hashable.
        for name in ("stacked", "embeddings", "heads", "vectors", "axes"):
            object.__setattr__(self, name, _entries(name, getattr(self, name)))
        for pattern, count in self._stacks:
            errors.check_count(f"The number of stacked axes of {pattern!r}", count)
        for pattern, letters in self._axes:
            if not isinstance(letters, str) or set(letters) - set(AXIS_LETTERS):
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
        return next((count for pattern, count in self._stacks if paths.named([pattern], path)), 0)

    def _fit(self, letters: str, path: str, shape: Shape) -> str | None:
        """Adds the tensor's stack axes to declared letters. Returns None for another rank."""
        missing = len(shape) - len(letters)
        return "s" * missing + letters if missing in (0, self._stack_axes(path)) else None

    def check(self, params: Tree) -> None:
        """Raises `MetaoptError` for a pattern that matches nothing, or that cannot be true."""
        shapes = paths.shapes(params)
        known = paths.of(paths.with_hidden(params))
        for pattern in *dict(self._stacks), *self.embeddings, *self.heads, *self.vectors:
            if not any(paths.named([pattern], path) for path in known):
                raise paths.no_match(pattern, known)
        for pattern, letters in self._axes:
            matched = [path for path in known if paths.named([pattern], path)]
            if all(p in shapes and self._fit(letters, p, shapes[p]) is None for p in matched):
                raise paths.no_match(pattern, known, f"parameter with the axes {letters!r}")
        read(self, params)

    def describe(self, params: Tree) -> str:
        """Returns a table of each tensor's role, its matrix, and how they were decided."""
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
    """Returns patterns, or for `stacked` and `axes` pairs of a pattern and a value."""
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


@dataclasses.dataclass(frozen=True)
class BoundLayout(Layout):
    """The layout that a rule is given. It also knows the whole model.

    A tensor is read with the help of its neighbours, such as its bias. A wrapper may hand an
    optimizer only a part of the model, and each tensor must still be read in the same way.
    """

    model: Mapping[str, Shape] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    """The shape of each of the model's tensors, by path."""
    is_declared: bool = True
    """Whether the user gave a layout at all."""


def bind(layout: Layout | None, model: Mapping[str, Shape]) -> BoundLayout:
    """Returns the layout, or the default one, together with the shapes of the whole model."""
    given = {f.name: getattr(layout or Layout(), f.name) for f in dataclasses.fields(Layout)}
    return BoundLayout(**given, model=model, is_declared=is_declared(layout))


def is_declared(layout: Layout | None) -> bool:
    """Tells whether the user gave a layout. Without one, weight decay shrinks vectors too.

    Args:
        layout: The `self.layout` of a rule.

    Examples:
        >>> from metaopt.layout import Layout, is_declared
        >>> is_declared(Layout()), is_declared(None)
        (True, False)
    """
    return layout.is_declared if isinstance(layout, BoundLayout) else layout is not None


def read(layout: Layout | None, params: Tree) -> list[View]:
    """Returns a `View` of each leaf, in the order of `jax.tree.leaves`.

    Args:
        layout: What the user declared. None is the same as `Layout()`, which infers everything.
        params: Arrays, or anything else with a `shape`. Only their paths and shapes are read.

    Examples:
        >>> import numpy as np
        >>> from metaopt.layout import read
        >>> (view,) = read(None, {"query": {"kernel": np.zeros((32, 4, 8))}})
        >>> view.role, view.stack, view.inputs, view.outputs
        ('matrix', 1, 32, 32)
    """
    model = layout.model if isinstance(layout, BoundLayout) else {}
    return reading.views(layout or Layout(), paths.shapes(params), model)
