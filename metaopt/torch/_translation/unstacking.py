"""Undoes `vmap` over a stack of parameters.

Rules stack the tensors of one shape, so that XLA compiles one kernel for them all. PyTorch fuses
nothing, so every intermediate value would be a copy of the whole stack. This pass gives each member
its own operations, and reads and writes stacked state through views.
"""

import itertools
from collections.abc import Sequence

from metaopt.torch._translation import graph
from metaopt.torch._translation.graph import Node

Axis = tuple[Node, int]
Lengths = tuple[int, ...]


def unstack(writes: Sequence[Node], least_entries: int) -> list[Node]:
    """Splits each stack whose members are matrices of at least that many entries."""
    nodes = graph.ordered(writes)
    origins = graph.origins(nodes)

    def is_stack(node: Node) -> bool:
        if node.op != "concatenate" or node.params["axis"] or len(node.shape) < 3:
            return False
        tensors = {origins[x].tensor for x in node.inputs} - {None}
        return len(tensors) == len(node.inputs) and node.size >= least_entries * len(tensors)

    stacks = {node: tuple(x.shape[0] for x in node.inputs) for node in nodes if is_stack(node)}
    members = _members_along_axes(nodes, stacks)
    whole: dict[Node, Node] = {}
    parts: dict[Axis, list[Node]] = {}
    split_along: dict[Node, int] = {}

    def joined(node: Node) -> Node:
        if node not in whole:
            whole[node] = graph.concatenate(parts[node, split_along[node]], split_along[node])
        return whole[node]

    def apart(node: Node, axis: int | None, lengths: Lengths) -> list[Node]:
        if axis is None:
            return [joined(node)] * len(lengths)
        if (node, axis) not in parts:
            parts[node, axis] = [graph.cut(joined(node), axis, *span) for span in _spans(lengths)]
        return parts[node, axis]

    def split(node: Node, axis: int, lengths: Lengths) -> list[Node] | None:
        if axis == 0 and stacks.get(node) == lengths:
            return list(map(joined, node.inputs))
        if node.op == "input" and axis != node.place.axis:
            views = [graph.cut(node, axis, *span) for span in _spans(lengths)]
            return [view.but(op="part", place=node.place) for view in views]
        if (axes := graph.sources(node, axis)) is None:
            return None
        pairs = list(zip(node.inputs, axes, strict=True))
        follows = [a is not None and split_along.get(x) == a for x, a in pairs]
        if not (follows[0] if node.op == "write" else any(follows) or node.size >= least_entries):
            return None
        rows = zip(lengths, *(apart(x, a, lengths) for x, a in pairs), strict=True)
        return [node.but(inputs=xs, shape=graph.resized(node.shape, axis, n)) for n, *xs in rows]

    def member(node: Node) -> Node | None:
        """Finds the slice that `node` takes of a stack among the stack's members."""
        if node.op != "slice" or split_along.get(node.inputs[0]) != node.params["axis"]:
            return None
        key, start = (node.inputs[0], node.params["axis"]), node.params["start"]
        by_span = dict(zip(_spans(members[key]), parts[key], strict=True))
        return (
            by_span.get((start, start + node.shape[key[1]])) if node.params["step"] == 1 else None
        )

    for node in nodes:
        for axis in range(len(node.shape)):
            if (node, axis) in members and (found := split(node, axis, members[node, axis])):
                parts[node, axis], split_along[node] = found, axis
                break
        else:
            whole[node] = member(node) or node.but(inputs=list(map(joined, node.inputs)))
    return [
        x for w in writes for x in (parts[w, split_along[w]] if w in split_along else [whole[w]])
    ]


def _spans(lengths: Lengths) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def _members_along_axes(nodes: Sequence[Node], stacks: dict[Node, Lengths]) -> dict[Axis, Lengths]:
    """Finds every axis that runs over the members of a stack, before or after the stacking."""
    linked: dict[Axis, list[Axis]] = {}
    for node in nodes:
        for axis in range(len(node.shape)):
            for x, own in zip(node.inputs, graph.sources(node, axis) or (), strict=False):
                if own is not None:
                    linked.setdefault((node, axis), []).append((x, own))
                    linked.setdefault((x, own), []).append((node, axis))
    members: dict[Axis, Lengths] = {}
    for stack, lengths in stacks.items():
        pending = [(stack, 0)]
        while pending:
            if (found := pending.pop()) not in members:
                members[found] = lengths
                pending += linked.get(found, [])
    return members
