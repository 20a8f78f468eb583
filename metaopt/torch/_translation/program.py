"""Turns a JAX function into a `torch.fx` module that overwrites some of its arguments."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, fx

from metaopt._cpu import route
from metaopt.torch._translation import graph, jaxprs, kernels, operations, ordering, ranks
from metaopt.torch._translation.fusion import fused, inner_products
from metaopt.torch._translation.graph import Node, Place
from metaopt.torch._translation.operations import Value
from metaopt.torch._translation.unstacking import unstack

# Smaller matrices stay stacked, since launching an operation would cost more than running it.
_WORTH_UNSTACKING, _WORTH_UNSTACKING_ON_GPU = 1 << 15, 1 << 22
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


class Argument(NamedTuple):
    """One tensor that a program is given."""

    like: Any
    """It has the `shape` and the `dtype` of the whole tensor, as JAX names them."""
    axis: int | None = None
    """The processes split it along this axis. With None, each has all of it."""
    tensor: int | None = None
    """It is the weights or the gradient of the parameter with this number."""


def translate(
    function: Callable[..., Mapping[int, jax.Array]],
    arguments: Sequence[Argument],
    device: torch.device,
    team: ranks.Team | None = None,
) -> fx.GraphModule:
    """Returns a module that takes a list of tensors, and does in place what `function` says.

    Args:
        function: It takes the arguments, and returns the new values of some, by their position.
        arguments: What the tensors are.
        device: Where the tensors are.
        team: The processes that share the work. Each passes its own shards.
    """
    likes = [jax.ShapeDtypeStruct(x.like.shape, x.like.dtype) for x in arguments]
    trace = jax.make_jaxpr(route.compiled_for("accelerator", function), return_shape=True)
    jaxpr, results = trace(*likes)
    inputs = [
        jaxprs.variable(x.like, index=index, tensor=x.tensor).but(place=Place(x.axis))
        for index, x in enumerate(arguments)
    ]
    writes = [
        Node("write", [inputs[index], value], value.shape, value.dtype)
        for index, value in zip(sorted(results), jaxprs.read(jaxpr, inputs), strict=True)
        if value is not inputs[index] and value.size
    ]
    least = _WORTH_UNSTACKING if device.type == "cpu" else _WORTH_UNSTACKING_ON_GPU
    writes = ordering.recompute(unstack(fused(writes), 0 if team else least))
    writes = [x.but(inputs=[x.inputs[0], _own(x.inputs[1])]) for x in _deduplicated(writes)]
    if team is None:
        return _Writer(ordering.order(writes, None), device).module([])
    return _Writer(
        ranks.own_part(ordering.order(*ranks.place(writes, team.size)), team), device
    ).module([])


def _own(node: Node) -> Node:
    """Copies a view of an argument, since the argument may be overwritten."""
    if graph.storage(node).op not in graph.BUFFERS:
        return node
    return Node("copy", [node], node.shape, node.dtype, is_elementwise=True)


def _deduplicated(outputs: Sequence[Node]) -> list[Node]:
    """Computes each small or constant value once. Keeping other large ones would cost memory."""
    known: dict[Any, Node] = {}
    constants: set[Node] = set()

    def merge(node: Node, xs: list[Node]) -> Node:
        is_constant = node.op == "constant" or (bool(xs) and constants.issuperset(xs))
        is_simple = node.is_elementwise or node.op in (*graph.VIEWS, "constant")
        if not is_simple or not (is_constant or node.size < ordering.LARGE):
            return node.but(inputs=xs)
        params = node.params["value"].tobytes() if node.op == "constant" else str(node.params)
        key = node.op, tuple(xs), node.shape, node.dtype, params
        found = known.setdefault(key, node.but(inputs=xs))
        constants.update([found] if is_constant else [])
        return found

    return graph.rewritten(outputs, merge)


def _subprogram(jaxpr: Any, device: torch.device) -> fx.GraphModule:
    """Translates a branch, or the body of a loop, into a module that returns its results."""
    variables = getattr(jaxpr, "jaxpr", jaxpr).invars
    inputs = [jaxprs.variable(x.aval, index=index) for index, x in enumerate(variables)]
    results = list(map(_own, fused(jaxprs.read(jaxpr, inputs))))
    return _Writer(graph.ordered(results), device).module(results)


def _control_flow(node: Node, device: torch.device) -> Callable[..., Sequence[Tensor]]:
    """The host decides a branch or the end of a loop, so each waits for the device."""
    params = node.params
    if node.op == "cond":
        branches = [_subprogram(branch, device) for branch in params["branches"]]

        def cond(index: Tensor, *operands: Tensor) -> Sequence[Tensor]:
            return branches[min(max(int(index), 0), len(branches) - 1)](operands)

        return cond
    test, body = (_subprogram(params[name], device) for name in ("cond_jaxpr", "body_jaxpr"))
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def loop(*operands: Tensor) -> Sequence[Tensor]:
        carry = [x.clone() for x in operands[start:]]
        # Under `vmap` each instance has a flag, and those that have ended keep their value.
        while (flags := test([*operands[:middle], *carry])[0]).any():
            pairs = zip(body([*operands[middle:start], *carry]), carry, strict=True)
            carry = [
                torch.where(flags[(..., *[None] * (new.ndim - flags.ndim))], new, old)
                if flags.ndim
                else new
                for new, old in pairs
            ]
        return carry

    return loop


class _Writer:
    """Records ordered nodes, and computes in place wherever an operand is not needed again."""

    def __init__(self, order: Sequence[Node], device: torch.device) -> None:
        self.device, self._order = device, order
        self._graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self._tensors: dict[str, Tensor] = {}
        self._constants: dict[Any, Value] = {}
        self._last_reader: dict[Node, Node | None] = {}
        self._uses: collections.Counter[Node] = collections.Counter()
        for node in order:
            for x in node.inputs[node.op == "write" :]:
                self._last_reader[graph.storage(x)] = node
                self._uses[x] += 1
        self._bound_for: dict[Node, Node] = {}  # the argument that each of these nodes ends up in
        self._held_in: dict[Node, Node] = {}  # the argument in whose memory each was computed

    def constant(self, value: Any, dtype: torch.dtype = torch.int64) -> Value:
        array = np.asarray(value)
        key = array.shape, array.dtype, array.tobytes(), dtype
        if key not in self._constants:
            name = f"constant_{len(self._tensors)}"
            self._tensors[name] = kernels.from_numpy(array).to(dtype).to(self.device)
            self._constants[key] = self._tracer.proxy(self._graph.get_attr(name))
        return self._constants[key]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Value:
        return self._tracer.create_proxy("call_function", function, arguments, {})

    def module(self, results: Sequence[Node]) -> fx.GraphModule:
        self._last_reader |= dict.fromkeys(map(graph.storage, results))
        for write in self._order:
            if write.op == "write":
                argument, value = write.inputs
                self._bound_for |= dict.fromkeys(self._chain(argument, value), argument)
        tensors: Value = self._tracer.proxy(self._graph.placeholder("tensors"))
        values: dict[Node, Value] = {}
        sums = inner_products(self._order, self._uses)
        for node in self._order:
            xs = [values[x] for x in node.inputs]
            if node in sums:  # its factors may be overwritten before the sum's turn
                values[node] = self.call(kernels.inner_product, xs[0], xs[-1])
            elif node.op == "reduce" and node.inputs[0] in sums:
                values[node] = xs[0].reshape(node.shape)
            elif node.op == "input":
                values[node] = tensors[node.params["index"]]
            elif node.op == "constant":
                values[node] = self.constant(node.params["value"], node.dtype)
            elif node.op in ("cond", "while"):
                values[node] = self.call(_control_flow(node, self.device), *xs)
            elif node.op == "write":
                if self._held_in.get(node.inputs[1]) is not node.inputs[0]:
                    xs[0].copy_(xs[1])
            elif (side := self._spare_operand(node)) is not None:
                spare = xs.pop(side)
                values[node] = getattr(spare, f"{operations.METHODS[node.op]}_")(*xs)
            else:
                values[node] = operations.record(self, node, xs)
        self._graph.output([values[node].node for node in results])
        return fx.GraphModule(self._tensors, self._graph)

    def _sides(self, node: Node) -> list[int]:
        """Lists the operands that the node's operation could overwrite with its result."""
        if node.op not in operations.METHODS:
            return []
        sides = range(2 if node.op in _COMMUTATIVE else 1)
        return [
            i
            for i in sides
            if (node.inputs[i].shape, node.inputs[i].dtype) == (node.shape, node.dtype)
        ]

    def _chain(self, argument: Node, value: Node, reach: int = 4) -> list[Node]:
        """Finds operations that lead from an argument to its new value, and feed nothing else."""
        for x in (value.inputs[side] for side in self._sides(value) if reach):
            if x is argument:
                return [value]
            if self._uses[x] == 1 and (before := self._chain(argument, x, reach - 1)):
                return [*before, value]
        return []

    def _spare_operand(self, node: Node) -> int | None:
        """Chooses an operand whose memory nothing reads later, if possible the result's home."""
        home, spare = self._bound_for.get(node), None
        for side in self._sides(node):
            x = base = node.inputs[side]
            while base.op in ("reshape", "transpose"):
                base = base.inputs[0]
            is_aliased = any(y is not x and graph.storage(y) is base for y in node.inputs)
            if self._last_reader.get(base) is not node or is_aliased:
                continue
            if home is not None and self._held_in.get(x, x) is home:
                self._held_in[node] = home
                return side
            is_fresh = base.is_elementwise or base.op in ("product", "reduce", "concatenate")
            if is_fresh and base not in self._held_in and spare is None:
                spare = side
        return spare
