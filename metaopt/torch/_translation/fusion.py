"""Finds runs of operations that PyTorch can do in fewer passes over memory."""

import collections
from collections.abc import Mapping, Sequence

import torch

from metaopt.torch._translation import graph, ordering
from metaopt.torch._translation.graph import Node


def fused(outputs: Sequence[Node]) -> list[Node]:
    """Makes one operation of `a + b * c`, and one of setting huge entries to zero."""
    uses = collections.Counter([*outputs, *(x for n in graph.ordered(outputs) for x in n.inputs)])

    def fuse(node: Node, xs: list[Node]) -> Node:
        if node.op == "add" and node.dtype.is_floating_point:
            for side in 1, 0:
                term = xs[side]
                if term.op == "mul" and term.shape == node.shape and uses[node.inputs[side]] == 1:
                    return node.but(op="addcmul", inputs=[xs[1 - side], *term.inputs])
        return _without_huge(node.but(inputs=xs))

    return graph.rewritten(outputs, fuse)


def _without_huge(node: Node) -> Node:
    """Finds `where((abs(x) > bound) & isfinite(x), 0, x)`, since a CPU compares slowly."""
    match node:
        case Node(
            "select_n",
            [
                Node("and", [Node("gt", [Node("abs", [a]), limit]), Node("is_finite", [b])]),
                x,
                other,
            ],
        ) if a is b is x and _scalar(other) == 0 and (bound := _scalar(limit) or 0) > 0:
            return node.but(op="without_huge", inputs=[x], params={"bound": bound})
    return node


def _scalar(node: Node) -> float | None:
    """Returns the value of a constant that has one entry."""
    while node.op in graph.VIEWS or (node.op == "convert" and node.dtype.is_floating_point):
        node = node.inputs[0]
    return float(node.params["value"].item()) if node.op == "constant" and node.size == 1 else None


def inner_products(order: Sequence[Node], uses: Mapping[Node, int]) -> dict[Node, Node]:
    """Maps each large product to the sum of all its entries, if nothing else reads it."""
    found = {}
    for node in order:
        if node.op == "reduce" and node.params["kind"] == "reduce_sum" and node.size == 1:
            (terms,) = node.inputs
            is_plain = terms.op == "mul" and terms.inputs[0].shape == terms.inputs[1].shape
            is_square = terms.op == "integer_pow" and terms.params["y"] == 2
            is_worth_it = terms.size >= ordering.LARGE and terms.dtype == torch.float32
            if (is_plain or is_square) and is_worth_it and uses[terms] == 1:
                found[terms] = node
    return found
