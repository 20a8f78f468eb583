"""Each primitive in PyTorch's operations, none of which reads a value on the host.

The functions here are called once, on `torch.fx` proxies, so what they decide from a node costs
nothing at a step. A primitive that is missing here still works: JAX runs it on the CPU.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from metaopt.torch._translation import kernels
from metaopt.torch._translation.graph import Node, Shape

Value = Any
"""A proxy for a tensor."""


class Recorder(Protocol):
    """What an operation may ask of the program that is being written."""

    device: torch.device

    def constant(self, value: Any, dtype: torch.dtype = torch.int64) -> Value:
        """Returns a tensor that is made once."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Value:
        """Records a call of a Python function."""


_SAME_NAME = """abs acos acosh add addcmul asin asinh atan atan2 atanh ceil cos cosh digamma erf
erfc exp exp2 expm1 floor lgamma log log1p mul neg nextafter pow rsqrt sin sinh sqrt square sub
tan tanh eq ge gt le lt ne"""
METHODS = {name: name for name in _SAME_NAME.split()} | {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "not": "bitwise_not",
    "erf_inv": "erfinv",
    "logistic": "sigmoid",
    "rem": "fmod",
}
"""The elementwise primitives that are one method of a tensor, which has a form in place too."""

_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "max": lambda node, x, y: torch.maximum(x, y),
    "min": lambda node, x, y: torch.minimum(x, y),
    "clamp": lambda node, low, x, high: torch.minimum(torch.maximum(x, low), high),
    "div": lambda node, x, y: x / y if _is_inexact(node) else x.div(y, rounding_mode="trunc"),
    "integer_pow": lambda node, x: x ** int(node.params["y"]),
    "cbrt": lambda node, x: x.sign() * x.abs() ** (1 / 3),
    "sign": lambda node, x: torch.where(x.isnan(), x, x.sgn()),
    "is_finite": lambda node, x: x.abs() < math.inf,
    "round": lambda node, x: x.round() if node.params["rounding_method"] else _round_away(x),
    "copy": lambda node, x: x.clone(),
    "conj": lambda node, x: x.to(node.dtype).conj_physical(),
    "real": lambda node, x: torch.real(x).clone(),
    "imag": lambda node, x: torch.imag(x).clone(),
    "complex": lambda node, x, y: torch.complex(x, y),
    "convert": lambda node, x: _convert(node, x),
    "select_n": lambda node, which, *cases: _select(node, which, cases),
    "without_huge": lambda node, x: _without_huge(x, node.params["bound"]),
    "reduce_precision": lambda node, x: _reduce_precision(node, x),
}
REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_max": "amax",
    "reduce_min": "amin",
    "reduce_and": "all",
    "reduce_or": "any",
}
CUMULATIVE = ("cumsum", "cumprod")


def is_elementwise(node: Node) -> bool:
    if node.op == "reduce_precision":
        return node.dtype == torch.float32 and node.params["exponent_bits"] == 8
    is_mixed = node.op == "mul" and node.dtype != node.inputs[0].dtype
    return (node.op in METHODS or node.op in _ELEMENTWISE) and not is_mixed


def has_one(node: Node) -> bool:
    """Says whether another primitive with one result is stated here."""
    return node.op in _INDEXING


def has_several(name: str, params: dict[str, Any]) -> bool:
    """Says whether a primitive with a list of results is stated here."""
    if name == "sort":
        return params["num_keys"] == 1
    is_plain = not (params.get("pivoting") or params.get("subset_by_index"))
    return name in ("eigh", "qr", "svd") and is_plain


def record(recorder: Recorder, node: Node, xs: Sequence[Value]) -> Value:
    """Records the node's operation on the values of its inputs."""
    if node.op in METHODS:
        return getattr(xs[0], METHODS[node.op])(*xs[1:])
    if node.is_elementwise:
        return _ELEMENTWISE[node.op](node, *xs)
    if node.op in _INDEXING:
        return _INDEXING[node.op](recorder, node, *xs)
    params = node.params
    match node.op:
        case "reshape":
            return xs[0].reshape(node.shape)
        case "transpose":
            return xs[0].permute(params["order"])
        case "expand":
            return xs[0].expand(node.shape)
        case "slice" | "part":
            axis, start, step = params["axis"], params["start"], params["step"]
            span = slice(start, start + step * node.shape[axis], step)
            return xs[0][(*[slice(None)] * axis, span)]
        case "share" | "item":
            return xs[0][params["index"]]
        case "concatenate":
            return torch.cat(list(xs), params["axis"])
        case "flip":
            return xs[0].flip(params["axis"])
        case "reduce":
            return _reduce(recorder, node, xs[0])
        case "cumulative":
            axes = [params["axis"]] if params["reverse"] else []
            total = getattr(xs[0].flip(axes), params["kind"])(params["axis"], dtype=node.dtype)
            return total.flip(axes)
        case "product":
            is_rounded = params["is_exact"] and kernels.rounds_products(recorder.device, node.dtype)
            return recorder.call(kernels.exact_product if is_rounded else kernels.product, *xs)
        case "sort":
            order = xs[0].argsort(dim=params["dimension"], stable=True)
            return [x.gather(params["dimension"], order) for x in xs]
        case "eigh":
            return recorder.call(kernels.eigh, xs[0], "L" if params["lower"] else "U")
        case "qr":
            return recorder.call(kernels.qr, xs[0], params["full_matrices"])
        case "svd":
            return recorder.call(kernels.svd, xs[0], params["full_matrices"])
        case "host":
            return recorder.call(kernels.on_host(params["function"]), recorder.device, *xs)
        case "exchange":
            return recorder.call(params["function"], recorder.device, *xs)
    raise NotImplementedError(node.op)


def _is_inexact(node: Node) -> bool:
    return node.dtype.is_floating_point or node.dtype.is_complex


def _round_away(x: Value) -> Value:
    return x.trunc() + torch.where(x.frac().abs() >= 0.5, x.sign(), 0)


def _without_huge(x: Value, bound: float) -> Value:
    return x.hardshrink(bound).nan_to_num_(0, 0, 0).neg_().add_(x)


def _convert(node: Node, x: Value) -> Value:
    drops_imaginary = node.inputs[0].dtype.is_complex and not node.dtype.is_complex
    return (torch.real(x) if drops_imaginary else x).to(node.dtype, copy=True)


def _select(node: Node, which: Value, cases: Sequence[Value]) -> Value:
    result, is_flag = cases[0], node.inputs[0].dtype == torch.bool
    for index, case in enumerate(cases[1:], 1):
        result = torch.where(which if is_flag else which == index, case, result)
    return result


def _reduce_precision(node: Node, x: Value) -> Value:
    """Rounds a float32 to fewer digits, with ties to even."""
    dropped = 23 - node.params["mantissa_bits"]
    if dropped == 16:
        return x.bfloat16().float()
    if dropped <= 0:
        return x.clone()
    bits = x.view(torch.int32)
    bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped)
    return torch.where(x.isnan(), x, bits.view(torch.float32))


def _reduce(recorder: Recorder, node: Node, x: Value) -> Value:
    method, axes, shape = REDUCTIONS[node.params["kind"]], node.params["axes"], node.inputs[0].shape
    if method in ("amax", "amin") and not math.prod(shape):  # such as an empty shard
        limits = (-math.inf, math.inf) if node.dtype.is_floating_point else _limits(node.dtype)
        return recorder.constant(np.full(node.shape, limits[method == "amin"]), node.dtype).clone()
    result = x.sum(axes, dtype=node.dtype) if method == "sum" else getattr(x, method)(axes)
    return result if len(node.shape) == len(shape) - len(axes) else result.reshape(node.shape)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (
        (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )


def _along(recorder: Recorder, axis: int, shape: Shape) -> Value:
    """Returns the indices along one axis, in a form that broadcasts to the shape."""
    return recorder.constant(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)))


def _block(
    recorder: Recorder, whole: Shape, part: Shape, starts: Sequence[Value]
) -> tuple[Value, ...]:
    """Returns the index of a block that starts at `starts`, or as near as fits."""
    partial = [axis for axis in range(len(whole)) if part[axis] < whole[axis]]
    axes = range(partial[0], partial[-1] + 1) if partial else range(0)
    spans = part[axes.start : axes.stop]
    grid = [
        starts[a].long().clamp(0, whole[a] - part[a]) + _along(recorder, a - axes.start, spans)
        for a in axes
    ]
    return (*[slice(None)] * axes.start, *grid)


def _dynamic_slice(recorder: Recorder, node: Node, x: Value, *starts: Value) -> Value:
    index = _block(recorder, node.inputs[0].shape, node.shape, starts)
    return x[index] if index else x.clone()


def _dynamic_update_slice(
    recorder: Recorder, node: Node, x: Value, new: Value, *starts: Value
) -> Value:
    index = _block(recorder, node.shape, node.inputs[1].shape, starts)
    return recorder.call(kernels.with_entries, x, index, new)


def window_axes(numbers: Any, rank: int) -> list[int]:
    """Returns the axes of a gather's or a scatter's operand along which its windows extend."""
    _, collapsed, _, batch, _ = numbers
    return [axis for axis in range(rank) if axis not in (*collapsed, *batch)]


def _windows(recorder: Recorder, node: Node, starts: Value, shape: Shape) -> tuple[Value, Value]:
    """Locates the entries that a gather reads or a scatter writes, which form an array of `shape`.

    It returns their indices in the flattened operand, and whether their window lay inside it.
    """
    operand, numbers = node.inputs[0].shape, node.params["dimension_numbers"]
    windows, _, indexed, operand_batch, starts_batch = numbers
    batch = [axis for axis in range(len(shape)) if axis not in windows]
    extents = dict(zip(window_axes(numbers, len(operand)), windows, strict=True))
    runs_along = extents | {a: batch[b] for a, b in zip(operand_batch, starts_batch, strict=True)}
    one_each = [1 if axis in windows else length for axis, length in enumerate(shape)]
    flat, is_inside = recorder.constant(0), recorder.constant(True, torch.bool)
    for axis, length in enumerate(operand):
        flat = flat * length
        if axis in runs_along:
            flat = flat + _along(recorder, runs_along[axis], shape)
        if axis in indexed:
            start = starts.select(-1, indexed.index(axis)).long().reshape(one_each)
            fitted = start.clamp(0, length - (shape[extents[axis]] if axis in extents else 1))
            flat, is_inside = flat + fitted, is_inside & (fitted == start)
    return flat.expand(shape), is_inside


def _gather(recorder: Recorder, node: Node, x: Value, starts: Value) -> Value:
    flat, is_inside = _windows(recorder, node, starts, node.shape)
    found = x.reshape(-1).index_select(0, flat.reshape(-1)).reshape(node.shape)
    if node.params["mode"].name != "FILL_OR_DROP":
        return found
    return torch.where(is_inside, found, recorder.constant(node.params["fill_value"], node.dtype))


def _scatter(recorder: Recorder, node: Node, x: Value, starts: Value, new: Value) -> Value:
    flat, is_inside = _windows(recorder, node, starts, node.inputs[2].shape)
    if node.params["mode"].name != "CLIP":  # what is dropped goes to a spare entry at the end
        flat = torch.where(is_inside, flat, node.size)
    entries = torch.cat([x.reshape(-1), x.new_zeros(1)])
    write = entries.index_copy_ if node.op == "scatter" else entries.index_add_
    return write(0, flat.reshape(-1), new.reshape(-1))[:-1].reshape(node.shape)


def _position(recorder: Recorder, node: Node, x: Value) -> Value:
    x = x.byte() if node.inputs[0].dtype == torch.bool else x
    return getattr(x, node.op)(int(node.params["axes"][0])).to(node.dtype)


_INDEXING: dict[str, Callable[..., Value]] = {
    "argmax": _position,
    "argmin": _position,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "scatter_add": _scatter,
}
