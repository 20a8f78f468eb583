"""Runs a function with its matrix products rounded as an accelerator rounds them by default."""

import jax
import jax.numpy as jnp
from jax.extend import core

from metaopt._cpu import route

MANTISSA_BITS = {"bfloat16": 7, "tf32": 10}
"""A TPU rounds the operands of a product to bfloat16, and a recent GPU rounds them to TF32."""


def with_rounded_products(function, kind):
    """The function on the accelerator's route, where only `Precision.HIGHEST` is spared."""

    def rounded(*arguments):
        plain = route.compiled_for("accelerator", function)
        closed, shapes = jax.make_jaxpr(plain, return_shape=True)(*arguments)
        results = _run(closed, MANTISSA_BITS[kind], *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rounded


def _run(closed, bits, *arguments):
    def read(atom):
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    def rewritten(inner):
        if isinstance(inner, tuple) and any(isinstance(x, core.ClosedJaxpr) for x in inner):
            return tuple(map(rewritten, inner))
        if not isinstance(inner, core.ClosedJaxpr):
            return inner
        return jax.make_jaxpr(lambda *x: _run(inner, bits, *x))(*inner.in_avals)

    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        inputs = list(map(read, equation.invars))
        if primitive.name == "dot_general" and "HIGHEST" not in str(params["precision"]):
            inputs = [
                jax.lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x
                for x in inputs
            ]
        if primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call"):
            results = _run(params.get("jaxpr") or params["call_jaxpr"], bits, *inputs)
        else:
            results = primitive.bind(*inputs, **{k: rewritten(v) for k, v in params.items()})
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
