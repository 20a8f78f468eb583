"""Shares a graph's work among processes, as Dion does (Ahn et al., 2025).

Elementwise work stays on the shards, and a sum over shards is a sum of their sums. A parameter's
matrix products run on one process, its owner. Parameters are taken in rounds of one for each
process, and a round's transfers share one all-to-all, so that all owners compute at the same time.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from metaopt.torch._translation import graph
from metaopt.torch._translation.graph import EVERYWHERE, Node, Place, Shape

Box = list[range]
"""The indices that a process holds along each axis."""

_HEAVY = frozenset({"product", "cond", "while", "eigh", "qr", "svd"})


class Team(NamedTuple):
    """The processes that share a step."""

    group: "dist.ProcessGroup"
    """They communicate in this group."""
    rank: int
    """The rank of this process in the group."""
    size: int
    """The number of processes."""

    def box(self, place: Place, shape: Shape, rank: int) -> Box | None:
        """Returns what that process holds of a value, or None if another one owns the value."""
        if place.rank not in (None, rank):
            return None
        box = list(map(range, shape))
        if place.axis is not None:
            chunk = math.ceil(shape[place.axis] / self.size)
            box[place.axis] = box[place.axis][rank * chunk : (rank + 1) * chunk]
        return box


def place(writes: Sequence[Node], size: int) -> tuple[list[Node], dict[int, int]]:
    """Gives each node a place, and returns the new writes with each parameter's round.

    A `move` node sends a value to other processes. A `share` node is a process's part of a value
    that it holds already.
    """
    nodes = graph.ordered(writes)
    tensor_of = {node: origin.tensor for node, origin in graph.origins(nodes).items()}
    owners, rounds = _owners(nodes, tensor_of, size)
    before_heavy, before_write = set(), set(writes)
    for node in reversed(nodes):
        own = [x for x in node.inputs if tensor_of[x] == tensor_of[node]]
        if node.op in _HEAVY or node in before_heavy:
            before_heavy.update(own)
        if node in before_write:
            before_write.update(x for x in own if x.size == node.size)
    moves: dict[tuple[Node, Place], Node] = {}

    def moved(x: Node, to: Place) -> Node:
        if x.place != to and (x, to) not in moves:
            op = "share" if x.place == EVERYWHERE else "move"
            moves[x, to] = Node(op, [x], x.shape, x.dtype, place=to)
        return x if x.place == to else moves[x, to]

    def at(node: Node, xs: list[Node], where: Place) -> Node:
        axes = [None] * len(xs) if where.axis is None else graph.sources(node, where.axis)
        pairs = zip(xs, axes or (), strict=True)
        return node.but(inputs=[moved(x, Place(a, where.rank)) for x, a in pairs], place=where)

    def placed(node: Node, xs: list[Node]) -> Node:
        if node.op in graph.BUFFERS or not xs:
            return node.but(inputs=xs)
        if node.op in ("write", "item"):
            return at(node, xs, xs[0].place)
        tensor = tensor_of[node]
        owner = EVERYWHERE if tensor is None else Place(rank=owners[tensor])
        # A result leaves its owner where it meets the weights or the state on its way into them.
        leaves = node in before_write and node not in before_heavy
        leaves &= any(x.place.rank is None and x.size == node.size for x in xs)
        if node.op in _HEAVY or (any(x.place.rank is not None for x in xs) and not leaves):
            return at(node, xs, owner)
        if node.op == "reduce" and xs[0].place.axis in node.params["axes"]:
            each = node.but(inputs=xs, shape=(size, *node.shape), place=Place(axis=0))
            return node.but(inputs=[moved(each, EVERYWHERE)], params=node.params | {"axes": [0]})
        for axis in range(len(node.shape)):
            pairs = zip(xs, graph.sources(node, axis) or (), strict=False)
            if any(own is not None and x.place.axis == own for x, own in pairs):
                return at(node, xs, Place(axis=axis))
        is_split = any(x.place.axis is not None for x in xs)
        return at(node, xs, owner if is_split else EVERYWHERE)

    return graph.rewritten(writes, placed), rounds


def _owners(
    nodes: Sequence[Node], tensor_of: dict[Node, int | None], size: int
) -> tuple[dict[int, int], dict[int, int]]:
    """Deals the parameters out by the size of their work, so that a round's are alike."""
    work: dict[int, int] = collections.defaultdict(int)
    for node in nodes:
        if (tensor := tensor_of[node]) is not None:
            work[tensor] += sum(x.size for x in node.inputs) if node.op in _HEAVY else 0
    turns = list(enumerate(sorted(work, key=lambda tensor: (-work[tensor], tensor))))
    rounds = {tensor: turn // size if work[tensor] else -1 for turn, tensor in turns}
    return {tensor: turn % size for turn, tensor in turns}, rounds


def own_part(order: Sequence[Node], team: Team) -> list[Node]:
    """Returns this process's operations, on its shards. Adjacent moves become one exchange."""
    local: dict[Node, Node] = {}
    steps: list[Node] = []
    waiting: list[Node] = []

    def add(node: Node, **changes: object) -> None:
        if (box := team.box(node.place, node.shape, team.rank)) is not None:
            local[node] = node.but(shape=tuple(map(len, box)), **changes)
            steps.append(local[node])

    def exchange() -> None:
        held = [local[move.inputs[0]] for move in waiting if move.inputs[0] in local]
        steps.append(Node("exchange", held, (), torch.bool, {"function": _exchange(waiting, team)}))
        whole = steps[-1]
        for index, move in enumerate(waiting):
            add(move, op="item", inputs=[whole], params={"index": index})
        waiting.clear()

    for node in order:
        if waiting and (node.op != "move" or node.inputs[0] in waiting):
            exchange()
        if node.op == "move":
            waiting.append(node)
        elif (box := team.box(node.place, node.shape, team.rank)) is not None:
            params = {"index": _within(box, box, 0)} if node.op == "share" else node.params
            add(node, inputs=[local[x] for x in node.inputs], params=params)
    return steps


def _within(part: Box, whole: Box, origin: int | None = None) -> tuple[slice, ...]:
    """Returns the index of `part` in a tensor that holds `whole`, or that starts at `origin`."""
    starts = [span.start if origin is None else origin for span in whole]
    return tuple(
        slice(p.start - s, p.start - s + len(p)) for p, s in zip(part, starts, strict=True)
    )


def _overlap(a: Box | None, b: Box | None) -> Box | None:
    if a is None or b is None:
        return None
    box = [range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]
    return box if all(box) else None


def _exchange(moves: Sequence[Node], team: Team) -> Callable[..., list[torch.Tensor | None]]:
    """Plans the moves. Each process sends to each other one what it has and the other wants."""
    had = [[team.box(m.inputs[0].place, m.shape, r) for r in range(team.size)] for m in moves]
    wanted = [[team.box(m.place, m.shape, r) for r in range(team.size)] for m in moves]
    held = [index for index, boxes in enumerate(had) if boxes[team.rank] is not None]
    dtypes = [move.dtype for move in moves]

    def plan(
        mine: list[list[Box | None]], theirs: list[list[Box | None]], dtype: torch.dtype
    ) -> list[list[tuple[int, tuple[slice, ...]]]]:
        return [
            [
                (index, _within(part, own))
                for index, boxes in enumerate(mine)
                if dtypes[index] == dtype
                and (own := boxes[team.rank]) is not None
                and (part := _overlap(own, theirs[index][rank])) is not None
            ]
            for rank in range(team.size)
        ]

    plans = {dtype: (plan(had, wanted, dtype), plan(wanted, had, dtype)) for dtype in dtypes}
    boxes = [own[team.rank] for own in wanted]

    def exchange(device: torch.device, *tensors: torch.Tensor) -> list[torch.Tensor | None]:
        given = dict(zip(held, tensors, strict=True))
        results = {
            index: torch.empty(list(map(len, box)), dtype=dtypes[index], device=device)
            for index, box in enumerate(boxes)
            if box is not None
        }
        for dtype, (sends, receives) in plans.items():
            sources = [[given[index][part] for index, part in row] for row in sends]
            targets = [[results[index][part] for index, part in row] for row in receives]
            _all_to_all(sources, targets, torch.empty(0, dtype=dtype, device=device), team.group)
        return [results.get(index) for index in range(len(boxes))]

    return exchange


def _all_to_all(
    sources: list[list[torch.Tensor]],
    targets: list[list[torch.Tensor]],
    empty: torch.Tensor,
    group: "dist.ProcessGroup",
) -> None:
    """Sends `sources[rank]` to each rank, and fills `targets[rank]` from it."""
    sent = torch.cat([empty, *(x.reshape(-1) for row in sources for x in row)])
    flat = [x for row in targets for x in row]
    received = empty.new_empty(sum(x.numel() for x in flat))
    incoming, outgoing = ([sum(x.nbytes for x in row) for row in xs] for xs in (targets, sources))
    dist.all_to_all_single(
        received.view(torch.uint8), sent.view(torch.uint8), incoming, outgoing, group
    )
    for target, values in zip(
        flat, received.split([x.numel() for x in flat]) if flat else (), strict=True
    ):
        target.copy_(values.view(target.shape))
