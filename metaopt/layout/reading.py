"""The one place that decides what a tensor is, and which axes are stack, inputs and outputs."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from metaopt._util.errors import MetaoptError
from metaopt.layout import paths
from metaopt.layout.conventions import Conventions
from metaopt.layout.view import Role, Shape, Source, View

if TYPE_CHECKING:
    from metaopt.layout.declaration import Layout


def views(layout: "Layout", own: Mapping[str, Shape], model: Mapping[str, Shape]) -> list[View]:
    """Reads the tensors in `own`. Their neighbours are the other tensors of `own` and `model`."""
    shapes = {**model, **own}
    stacked = {path: layout._stack_axes(path) for path in shapes}
    usual = Conventions(shapes, stacked)
    heads = {path for pattern in layout.heads for path in paths.outermost(pattern, shapes)}
    found = []
    for path, shape in own.items():
        role, axes, source = _role_and_axes(layout, usual, path, shape, path in heads)
        if stacked[path]:
            source = "declared"
        elif usual.members[path] != shape and source == "rank":
            source = "inferred"
        found.append(View(path, role, shape, axes.rjust(len(shape), "s"), source))
    return found


def _role_and_axes(
    layout: "Layout", usual: Conventions, path: str, stored: Shape, is_head: bool
) -> tuple[Role, str, Source]:
    """A declaration decides first, then the naming conventions, then the rank."""
    if len(stored) < layout._stack_axes(path):
        raise MetaoptError(
            f"{path} has the shape {stored}: too few axes to be stacked as declared."
        )
    role: Role | None = "head" if is_head else None
    if paths.named(layout.embeddings, path):  # even if it is tied to the head
        role = "embedding"
    for pattern, letters in layout._axes:
        axes = layout._fit(letters, path, stored)
        if axes is not None and paths.named([pattern], path):
            if not {"i", "w"} & set(axes):
                return "vector", axes, "declared"
            return "convolution" if "w" in axes else role or "matrix", axes, "declared"

    shape = usual.members[path]
    if paths.named(layout.vectors, path):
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
    ranked, axes = by_rank(shape, bool(order))
    is_guess = role is None and (order is None or len(shape) == 3)
    return role or ranked, axes, "rank" if is_guess else source


def by_rank(shape: Shape, outputs_first: bool = False) -> tuple[Role, str]:
    """Reads a shape alone. Rank 3 is cut where it is squarest: heads may be on either side."""
    if len(shape) < 2:
        return "vector", "o" * len(shape)
    if len(shape) > 3:
        window = "w" * (len(shape) - 2)
        return "convolution", f"oi{window}" if outputs_first else f"{window}io"
    cuts = (1, 2) if len(shape) == 3 and shape[0] > 1 else (len(shape) - 1,)
    cut = min(cuts, key=lambda cut: math.prod(shape[:cut]) + math.prod(shape[cut:]))
    first, second = "oi" if outputs_first else "io"
    return "matrix", first * cut + second * (len(shape) - cut)
