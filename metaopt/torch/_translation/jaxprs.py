"""Reads a jaxpr into a flat graph: calls are inlined, scans unrolled, and shapes made explicit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import Literal

from metaopt.torch._translation import graph, operations
from metaopt.torch._translation.graph import Node, Shape

# The name of the parameter that holds the body of each primitive that only calls it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "stop_gradient"}
_IDENTITIES |= {"reshard", "sharding_constraint"}


def variable(aval: Any, op: str = "input", inputs: Sequence[Node] = (), **params: Any) -> Node:
    """Returns a node of the shape and dtype of `aval`. A random key is held as its integers."""
    if _is_key(aval):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return Node(op, inputs, tuple(aval.shape), getattr(torch, aval.dtype.name), params)


def read(closed: Any, arguments: Sequence[Node]) -> list[Node]:
    """Returns the results of a jaxpr, as nodes that are computed from `arguments`."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for name, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[name] = _constant(value, name.aval)

    def node_of(atom: Any) -> Node:
        return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _equation(equation, list(map(node_of, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(node_of, jaxpr.outvars))


def _is_key(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _constant(value: Any, aval: Any) -> Node:
    array = np.array(jax.random.key_data(value)) if _is_key(aval) else np.array(value, aval.dtype)
    return variable(array, "constant", value=array)


def _equation(equation: Any, xs: list[Node]) -> list[Node]:
    name, params = equation.primitive.name, equation.params
    given = [atom.aval for atom in equation.invars]
    wanted = [atom.aval for atom in equation.outvars]

    def several(op: str, **own: Any) -> list[Node]:
        whole = Node(op, xs, (), torch.bool, own)
        return [variable(aval, "item", [whole], index=i) for i, aval in enumerate(wanted)]

    draws = any(map(_is_key, given)) and all(_is_key(x) or not x.shape for x in given)
    if name in _CALLS and not (draws and name == "jit"):
        return read(params[_CALLS[name]], xs)
    if name in _IDENTITIES:
        return xs
    if name == "platform_index":  # the last branch is the one for any platform
        return [_constant(len(params["platforms"]) - 1, wanted[0])]
    if name == "cond" and xs[0].op == "constant":
        return read(params["branches"][int(xs[0].params["value"])], xs[1:])
    if name == "scan":
        return _unrolled(params, xs, given, wanted)
    if name in ("cond", "while"):
        return several(name, **params)
    # PyTorch has no arithmetic on keys or on wide unsigned integers.
    if not any(_is_key(x) or x.dtype in ("uint16", "uint32", "uint64") for x in given + wanted):
        if name in ("split", "unstack"):
            return _pieces(xs[0], params["axis"], params.get("sizes"), wanted)
        if operations.has_several(name, params):
            return several(name, **params)
        if len(wanted) == 1 and (node := _single(variable(wanted[0], name, xs, **params))):
            return [node]
    return several("host", function=_in_jax(equation))


def _single(node: Node) -> Node | None:
    """States a primitive with one result in the graph's few operations, if it can."""
    name, xs, params, shape = node.op, list(node.inputs), node.params, node.shape
    if name in ("reshape", "squeeze"):
        order = params.get("dimensions") if name == "reshape" else None
        return graph.reshape(xs[0] if order is None else graph.transpose(xs[0], order), shape)
    if name == "transpose":
        return graph.transpose(xs[0], params["permutation"])
    if name == "broadcast_in_dim":
        return _broadcast(xs[0], params["broadcast_dimensions"], shape)
    if name == "iota":
        axis = params["dimension"]
        return _broadcast(
            _constant(np.arange(shape[axis]), np.empty(0, params["dtype"])), [axis], shape
        )
    if name == "tile":
        pairs = [n for pair in zip(params["reps"], xs[0].shape, strict=True) for n in pair]
        return graph.reshape(_broadcast(xs[0], range(1, len(pairs), 2), tuple(pairs)), shape)
    if name == "concatenate":
        return graph.concatenate(xs, int(params["dimension"]))
    if name == "stack":
        one = graph.resized(shape, params["axis"], 1)
        return graph.concatenate([graph.reshape(x, one) for x in xs], params["axis"])
    if name == "slice":
        steps = params["strides"] or [1] * len(shape)
        limits = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
        for axis, limit in enumerate(limits):
            xs[0] = graph.cut(xs[0], axis, *limit)
        return xs[0]
    if name == "rev":
        for axis in params["dimensions"]:
            xs[0] = node.but(op="flip", inputs=[xs[0]], params={"axis": int(axis)})
        return xs[0]
    if name == "pad" and not any(inner for _, _, inner in params["padding_config"]):
        return _padded(xs[0], xs[1], params["padding_config"])
    if name == "dot_general":
        return _product(node)
    if name in operations.REDUCTIONS:
        return _reduce(xs[0], name, params["axes"])
    if name in operations.CUMULATIVE:
        return node.but(op="cumulative", params=params | {"kind": name})
    if name == "gather":
        return node.but(params=params | {"whole": _whole_axes(node)})
    if name == "convert_element_type":
        return _convert(xs[0], node.dtype)
    if name == "eq" and _is_zero(xs[1]) and xs[0].dtype.is_floating_point:
        # On a CPU, a cast and a negation take a fifth of the time of PyTorch's comparison.
        flags = graph.expand(_convert(xs[0], torch.bool), shape)
        return _elementwise(node.but(op="not", inputs=[flags]))
    if operations.is_elementwise(node):
        return _elementwise(node)
    return node if operations.has_one(node) else None


def _elementwise(node: Node) -> Node:
    """Computes before broadcasting, since PyTorch's operations broadcast by themselves."""
    xs = [x.inputs[0] if x.op == "expand" else x for x in node.inputs]
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    return graph.expand(node.but(inputs=xs, shape=shape, is_elementwise=True), node.shape)


def _is_zero(x: Node) -> bool:
    return x.op == "constant" and not x.params["value"].any()


def _convert(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else _elementwise(Node("convert", [x], x.shape, dtype))


def _broadcast(x: Node, axes: Sequence[int], shape: Shape) -> Node:
    lengths = dict(zip(axes, x.shape, strict=True))
    return graph.expand(graph.reshape(x, [lengths.get(a, 1) for a in range(len(shape))]), shape)


def _reduce(x: Node, kind: str, axes: Sequence[int]) -> Node:
    shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    params = {"kind": kind, "axes": sorted(map(int, axes))}
    return Node("reduce", [x], shape, x.dtype, params) if len(axes) else x


def _pieces(x: Node, axis: int, sizes: Sequence[int] | None, wanted: Sequence[Any]) -> list[Node]:
    ends = np.cumsum([0, *(sizes or [1] * len(wanted))]).tolist()
    parts = [graph.cut(x, axis, *ends[i : i + 2]) for i in range(len(wanted))]
    return [graph.reshape(part, aval.shape) for part, aval in zip(parts, wanted, strict=True)]


def _padded(x: Node, value: Node, widths: Sequence[tuple[int, int, int]]) -> Node:
    for axis, (low, high, _) in enumerate(widths):
        sides = [graph.resized(x.shape, axis, max(int(n), 0)) for n in (low, high)]
        before, after = (graph.expand(value, side) for side in sides)
        x = graph.concatenate([before, x, after], axis)
        x = graph.cut(x, axis, max(-low, 0), x.shape[axis] + min(high, 0))
    return x


def _product(node: Node) -> Node:
    """States `dot_general` as a batched matrix product, or as a sum if it is an inner product."""
    inner, batch = node.params["dimension_numbers"]

    def matrices(side: int) -> Node:
        x = node.inputs[side]
        free = [a for a in range(len(x.shape)) if a not in (*inner[side], *batch[side])]
        groups = [inner[side], free] if side else [free, inner[side]]
        lengths = [math.prod(x.shape[a] for a in axes) for axes in [*zip(batch[side]), *groups]]
        x = graph.transpose(_convert(x, node.dtype), [*batch[side], *groups[0], *groups[1]])
        return graph.reshape(x, lengths)

    if all(len(x.shape) == len(inner[0]) + len(batch[0]) for x in node.inputs):
        xs = [_convert(x, node.dtype) for x in node.inputs]
        a, b = (graph.transpose(x, [*batch[i], *inner[i]]) for i, x in enumerate(xs))
        terms = _elementwise(Node("mul", [a, b], a.shape, node.dtype))
        return _reduce(terms, "reduce_sum", range(len(node.shape), len(a.shape)))
    a, b = matrices(0), matrices(1)
    params = {"is_exact": "HIGH" in str(node.params["precision"])}
    product = Node("product", [a, b], (*a.shape[:-1], b.shape[-1]), node.dtype, params)
    return graph.reshape(product, node.shape)


def _whole_axes(gather: Node) -> dict[int, int]:
    """Maps each axis of a gather's result that is a whole axis of its operand to that axis."""
    numbers, shape = gather.params["dimension_numbers"], gather.inputs[0].shape
    pairs = zip(numbers.offset_dims, operations.window_axes(numbers, len(shape)), strict=True)
    return {
        new: old
        for new, old in pairs
        if gather.shape[new] == shape[old] and old not in numbers.start_index_map
    }


def _unrolled(
    params: dict[str, Any], xs: list[Node], given: Sequence[Any], wanted: Sequence[Any]
) -> list[Node]:
    """Unrolls a scan. What is scanned over, or stacked, has one axis more than in the body."""
    body, length = params["jaxpr"], params["length"]
    jaxpr = getattr(body, "jaxpr", body)
    fixed = sum(x.ndim == own.aval.ndim for x, own in zip(given, jaxpr.invars, strict=True))
    carried = sum(x.ndim == own.aval.ndim for x, own in zip(wanted, jaxpr.outvars, strict=True))
    constants, carry, rows = xs[: fixed - carried], xs[fixed - carried : fixed], {}
    for turn in range(length)[:: -1 if params["reverse"] else 1]:
        sliced = [graph.reshape(graph.cut(x, 0, turn, turn + 1), x.shape[1:]) for x in xs[fixed:]]
        results = read(body, constants + carry + sliced)
        carry, rows[turn] = results[:carried], results[carried:]
    stacked = [
        graph.concatenate([graph.reshape(row, (1, *row.shape)) for row in column], 0)
        for column in zip(*(rows[turn] for turn in range(length)), strict=True)
    ]
    return carry + (stacked or [_constant(np.zeros(x.shape), x) for x in wanted[carried:]])


def _in_jax(equation: Any) -> Callable[..., list[np.ndarray]]:
    """Returns a function that has JAX run one primitive, from arrays to arrays."""
    given = [atom.aval for atom in equation.invars]
    is_double = jax.dtypes.canonicalize_dtype(float) == np.float64

    @jax.jit
    def compute(*arrays: jax.Array) -> list[jax.Array]:
        arguments = [
            jax.random.wrap_key_data(array, dtype=aval.dtype) if _is_key(aval) else array
            for array, aval in zip(arrays, given, strict=True)
        ]
        results = jax.tree.leaves(equation.primitive.bind(*arguments, **equation.params))
        return [jax.random.key_data(x) if _is_key(x) else x for x in results]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(is_double):
            return list(map(np.array, compute(*arrays)))

    return run
