"""Each CPU shortcut equals the plain form, and the route follows the device compiled for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_theta, random_tree, trajectory

import metaopt
from metaopt import learned
from metaopt._cpu import entrywise, linalg, loops, route, sums
from metaopt._rules import buckets
from metaopt._util import blocks

X, W = random_tree({"x": (6, 2, 5), "w": (5, 3)}).values()
LARGE = 300 * X.size


def large(x):
    return jnp.tile(x, (300, 1, 1)) / LARGE


OPERATIONS = {
    "sum_each": (
        lambda x: sums.sum_each([x, x * x]),
        lambda x: jnp.stack([x.sum(), (x * x).sum()]),
    ),
    "sum_each_by_rows": (
        lambda x: sums.sum_each_by_rows([large(x), large(x) ** 2]),
        lambda x: jnp.stack([x.mean(), (x * x).mean() / LARGE]),
    ),
    "stored": (lambda x: loops.stored(large(x)), lambda x: large(x)),
    "product": (lambda x: linalg.product(x, W * x[0, 0, 0]), lambda x: x @ (W * x[0, 0, 0])),
    "matmul": (lambda x: linalg.matmul(x[0], x[1].T), lambda x: x[0] @ x[1].T),
    "large matmul": (
        lambda x: linalg.matmul(large(x)[:, 0].T, large(x)[:, 1] * LARGE),
        lambda x: x[:, 0].T @ x[:, 1] / x.size,
    ),
    "split": (lambda x: loops.split(x, [1, 2, 1, 1, 1]), lambda x: jnp.split(x, [1, 3, 4, 5])),
    "stack": (lambda x: loops.stack(list(x.reshape(20, 3))), lambda x: x.reshape(20, 3)),
    "diagonal": (lambda x: linalg.diagonal(x[:5, 0]), lambda x: jnp.diagonal(x[:5, 0])),
    "map_instances": (
        lambda x: loops.map_instances(jnp.cumsum, x[:, 0]),
        lambda x: x[:, 0].cumsum(1),
    ),
    "update_tensors": (
        lambda x: loops.update_tensors(lambda s, y: (s[::-1] * y, s.sum()), LARGE, x, x + 1),
        lambda x: (x[:, ::-1] * (x + 1), x.sum((1, 2))),
    ),
    "once": (loops.once, lambda x: x),
    "unfused": (lambda x: loops.unfused(lambda: x * x), lambda x: x * x),
}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient(name, platform):
    def with_gradient(function):
        total = lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(x)))  # noqa: E731
        return jax.jit(lambda x: (function(x), jax.grad(total)(x)))(X)

    ours, known = OPERATIONS[name]
    assert_close(
        with_gradient(route.compiled_for(platform, ours)), with_gradient(known), 1e-4, 1e-4
    )


def test_decompositions_in_a_batch():
    matrices = X.mT @ X
    values = jax.jit(jax.vmap(lambda m: linalg.decompose(jnp.linalg.eigvalsh, m)))(matrices)
    assert_close(values, np.linalg.eigvalsh(matrices), atol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("width", [3, 12])
@pytest.mark.parametrize("size", ["small", "whole", "in blocks"])
def test_every_form_of_the_entrywise_mlp_and_its_gradient(size, width, platform, monkeypatch):
    if size != "small":
        monkeypatch.setattr(entrywise, "_SMALL", 4)
    if size == "in blocks":
        monkeypatch.setattr(blocks, "_ALWAYS_WHOLE", 45)
        for name in ("_PRODUCT_BLOCK", "_SUM_BLOCK", "_CPU_PRODUCT_BLOCK", "_CPU_SUM_BLOCK"):
            monkeypatch.setattr(entrywise, name, 45)
    shapes = [(2, 11, 7), (2, 2, 11, 1), (7,)]
    entries = list(random_tree(dict(enumerate(shapes))).values())
    sizes = [(4, width), (width, width), (width, 2)]
    layers = [
        tuple(random_tree({"w": s, "b": s[1:]}, seed).values()) for seed, s in enumerate(sizes)
    ]
    mlp = learned.EntrywiseMLP(features=list, head=lambda o, e: o[0] + o[1] * e[0])

    @jax.numpy_rank_promotion("allow")
    def known(layers, entries):
        x = jnp.stack(jnp.broadcast_arrays(entries[0], *entries[1], entries[2]), -1)
        x = x / jnp.sqrt((x**2).mean((0, 1, 2)) + 1e-5)
        for w, b in layers[:-1]:
            x = jnp.maximum(x @ w + b, 0)
        outputs = x @ layers[-1][0] + layers[-1][1]
        return outputs[..., 0] + outputs[..., 1] * entries[0], x.mean((0, 1, 2))

    def with_gradient(function):
        total = lambda *args: sum(y.mean() for y in function(*args))  # noqa: E731
        both = lambda *args: (function(*args), jax.grad(total, (0, 1))(*args))  # noqa: E731
        return jax.jit(both)(layers, entries)

    ours = route.compiled_for(platform, mlp.apply_layers)
    found, expected = with_gradient(ours), with_gradient(known)
    assert_close(found, expected, 1e-4, 1e-4)
    (_, hidden), (_, known_hidden) = found[0], expected[0]
    assert_close(hidden, known_hidden, 1e-4)


def test_a_state_that_is_overwritten_steps_as_a_mapped_one_does(monkeypatch):
    shapes = dict.fromkeys("abc", (6, 4)) | dict.fromkeys("de", (4,))
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(3,))
    mapped = trajectory(metaopt.pretrained(), params, grads, 20)
    monkeypatch.setattr(loops, "_FILLS_CACHE", 4)
    assert_close(trajectory(metaopt.pretrained(), params, grads, 20), mapped, 1e-5, 1e-6)


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
def test_large_weights_and_gradients_may_differ_in_precision(dtypes):
    shapes, tx = dict.fromkeys("ab", (128, 128)), metaopt.pretrained().as_optax(10)
    first_step = jax.jit(lambda params, grads: tx.update(grads, tx.init(params), params)[0])
    both = random_tree(shapes), random_tree(shapes, 1)
    with jax.enable_x64():
        mixed = [optax.tree.cast(tree, dtype) for tree, dtype in zip(both, dtypes, strict=True)]
        assert_close(first_step(*mixed), first_step(*both), 1e-3, 1e-5)


def test_large_tensors_step_as_small_ones_do(monkeypatch):
    architecture = learned.get("mlp", hidden_size=4)
    optimizer = architecture.opt_fn(random_theta(architecture))
    shapes = {"a": (3, 4), "b": (3, 4)} | dict.fromkeys("cdefg", (4,))
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(2,))
    together = trajectory(optimizer, params, grads)
    assert_close(trajectory(optimizer, params["f"], grads["f"]), together["f"], 1e-7, 1e-7)
    monkeypatch.setattr(buckets, "_LARGE", 12)
    monkeypatch.setattr(loops, "_FILLS_CACHE", 4)
    assert_close(trajectory(optimizer, params, grads), together, 1e-7, 1e-7)


def test_the_route_follows_the_target_and_not_the_machine(monkeypatch):
    def lowered_for(platform):
        function = lambda x: route.choose(lambda: jnp.sin(x), lambda: jnp.cos(x))  # noqa: E731
        text = jax.jit(function).trace(1.0).lower(lowering_platforms=(platform,)).as_text()
        return "stablehlo.sine" in text, "stablehlo.cosine" in text

    plain, shortcut = (True, False), (False, True)
    assert list(map(lowered_for, ("cpu", "cuda", "tpu"))) == [shortcut, plain, plain]
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    assert lowered_for("cpu") == plain
    monkeypatch.setenv("METAOPT_ROUTE", "gpu")
    with pytest.raises(metaopt.MetaoptError, match="METAOPT_ROUTE 'gpu'"):
        lowered_for("cpu")
