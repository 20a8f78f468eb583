"""A computation as a graph of JAX's primitives, and what the passes need to know about one."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]


class Place(NamedTuple):
    """Which processes hold a value. With neither field set, each holds all of it."""

    axis: int | None = None
    """Each process holds its `torch.chunk` of this axis."""
    rank: int | None = None
    """Only this process holds the value."""


EVERYWHERE = Place()


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One value, and the operation that computes it.

    Besides primitives, `op` may be `input`, `part` (a slice of an input that counts as an input),
    `constant`, `write` (copies its second input into its first), or `item` (one result of many).
    """

    op: str
    inputs: Sequence["Node"]
    shape: Shape
    dtype: torch.dtype
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_elementwise: bool = False
    place: Place = EVERYWHERE

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def but(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)


VIEWS = frozenset({"reshape", "transpose", "expand", "slice", "share"})
BUFFERS = frozenset({"input", "part"})


def storage(node: Node) -> Node:
    """Returns the node whose memory this one may share."""
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def ordered(
    outputs: Iterable[Node],
    needs: Callable[[Node], Iterable[Node]] = lambda node: node.inputs,
    done: Container[Node] = (),
) -> list[Node]:
    """Lists the outputs and all that they need, depth first, each after what it needs."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[tuple[Node | None, Any]] = [(None, iter(outputs))]
    while path:
        node = next((x for x in path[-1][1] if x not in seen and x not in done), None)
        if node is not None:
            seen.add(node)
            path.append((node, iter(needs(node))))
        elif (finished := path.pop()[0]) is not None:
            order.append(finished)
    return order


def rewritten(outputs: Sequence[Node], change: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Replaces each node with `change(node, its new inputs)`."""
    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        new[node] = change(node, [new[x] for x in node.inputs])
    return [new[node] for node in outputs]


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def reshape(x: Node, shape: Iterable[int]) -> Node:
    x, shape = x.inputs[0] if x.op == "reshape" else x, tuple(map(int, shape))
    return x if x.shape == shape else Node("reshape", [x], shape, x.dtype)


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = list(map(int, order))
    if x.op == "transpose":
        x, order = x.inputs[0], [x.params["order"][axis] for axis in order]
    if order == sorted(order):
        return x
    return Node("transpose", [x], tuple(x.shape[a] for a in order), x.dtype, {"order": order})


def expand(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(map(int, shape))
    return x if x.shape == shape else Node("expand", [x], shape, x.dtype)


def cut(x: Node, axis: int, start: int, stop: int, step: int = 1) -> Node:
    length = len(range(start, stop, step))
    if length == x.shape[axis]:
        return x
    params = {"axis": int(axis), "start": int(start), "step": int(step)}
    return Node("slice", [x], resized(x.shape, axis, length), x.dtype, params)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("concatenate", parts, shape, parts[0].dtype, {"axis": axis})


def sources(node: Node, axis: int) -> list[int | None] | None:
    """Says how to compute a slice of `node` along `axis` from slices of its inputs.

    The list has the axis along which to slice each input, or None for an input that is used whole.
    There is no list if the operation mixes the entries along that axis.
    """
    op, params, length = node.op, node.params, node.shape[axis]
    if node.is_elementwise or op in ("expand", "write"):
        axes = [axis - len(node.shape) + len(x.shape) for x in node.inputs]
        pairs = zip(axes, node.inputs, strict=True)
        return [a if a >= 0 and x.shape[a] == length else None for a, x in pairs]
    if op == "transpose":
        return [params["order"][axis]]
    if op == "reshape":
        old, before = node.inputs[0].shape, math.prod(node.shape[:axis])
        same = [a for a, n in enumerate(old) if n == length and math.prod(old[:a]) == before]
        return [same[0]] if same else None
    if op == "reduce":
        return [[a for a in range(len(node.inputs[0].shape)) if a not in params["axes"]][axis]]
    if op == "product":  # (*batch, rows, inner) times (*batch, inner, columns)
        rows, columns = len(node.shape) - 2, len(node.shape) - 1
        return [None if axis == columns else axis, None if axis == rows else axis]
    if op in ("slice", "concatenate", "flip", "cumulative") and axis != params["axis"]:
        return [axis] * len(node.inputs)
    if op == "gather" and axis in params["whole"]:
        return [params["whole"][axis], None]
    return None


class Origin(NamedTuple):
    """What a value was computed from."""

    tensor: int | None
    """The parameter whose work it is. It is None for work on no parameter, or on several."""
    stage: int
    """How many times the results of several parameters were combined on the way to it."""


def origins(nodes: Sequence[Node]) -> dict[Node, Origin]:
    """Traces ordered nodes back to the inputs that have a `tensor` among their `params`."""
    found: dict[Node, Origin] = {}
    for node in nodes:
        given = [(x, found[x]) for x in node.inputs]
        own = [(x, origin) for x, origin in given if origin.tensor is not None]
        stage = max((origin.stage for _, origin in given), default=0)
        # What has combined several parameters outweighs a smaller share of one parameter's work.
        combined = [x for x, origin in given if origin.tensor is None and origin.stage]
        least = max([2, *((x.inputs[0] if x.op == "expand" else x).size for x in combined)])
        goes_on = any(origin.stage == stage or x.size >= least for x, origin in own)
        if not own:
            found[node] = Origin(node.params.get("tensor"), stage)
        elif goes_on and len({origin.tensor for _, origin in own}) == 1:
            found[node] = Origin(own[0][1].tensor, stage)
        else:
            found[node] = Origin(None, max(stage, *(origin.stage + 1 for _, origin in own)))
    return found
