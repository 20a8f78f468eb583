"""The building blocks of the built-in models."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._cpu.linalg import product
from metaopt._util.trees import Tree


@dataclasses.dataclass(frozen=True)
class Context:
    """What a model is told besides its input."""

    outputs: int
    """The number of the model's outputs: classes, symbols or regression targets."""
    activation: Callable[[jax.Array], jax.Array]
    """The activation function of the hidden layers."""
    training: bool
    """Whether dropout is on, and batch norm uses the batch."""
    width: float
    """The factor on hidden sizes."""
    normalized: Any = False
    """Whether `models.wired_mlp` normalises its layers. It may be traced."""
    residual: Any = False
    """Whether the layers of `models.wired_mlp` are residual. It may be traced."""

    def scaled(self, size: int) -> int:
        return max(round(size * self.width), 1)

    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        return hk.dropout(hk.next_rng_key(), rate, x) if self.training and rate else x


def activation(index: Any) -> Callable[[jax.Array], jax.Array]:
    """Returns ReLU, tanh or SiLU, for an index that may be traced."""
    if isinstance(index, int):
        return (jax.nn.relu, jnp.tanh, jax.nn.silu)[index]

    def traced(x: jax.Array) -> jax.Array:
        tanh = jnp.tanh(x * jnp.where(index == 1, 1.0, 0.5))  # SiLU is x (1 + tanh(x / 2)) / 2
        smooth = jnp.where(index == 1, tanh, 0.5 * x * (1 + tanh))
        return jnp.where(index == 0, jax.nn.relu(x), smooth)

    return traced


def normal(fan_in: int, gain: float = 1.0) -> hk.initializers.Initializer:
    return hk.initializers.RandomNormal(gain / math.sqrt(fan_in))


def layer_norm(x: jax.Array) -> jax.Array:
    return hk.LayerNorm(-1, create_scale=True, create_offset=True, param_axis=-1)(x)


def table(name: str, rows: int, size: int, stddev: float = 1.0) -> jax.Array:
    return hk.get_parameter(name, (rows, size), init=hk.initializers.RandomNormal(stddev))


def _add_bias(y: jax.Array) -> jax.Array:
    bias = hk.get_parameter("b", y.shape[-1:], init=jnp.zeros)
    return y + jax.lax.broadcast_to_rank(bias, y.ndim)


class Linear(hk.Linear):
    """A dense layer whose product has a shortcut on a CPU."""

    def __call__(self, x: jax.Array, *, precision: Any = None) -> jax.Array:
        shape = x.shape[-1], self.output_size
        y = product(x, hk.get_parameter("w", shape, init=self.w_init or normal(x.shape[-1])))
        return _add_bias(y) if self.with_bias else y


class Conv(hk.Module):
    """A 3x3 convolution, computed as a matrix product with patches.

    Under `vmap` a native convolution becomes a grouped one, which is very slow on a CPU.
    """

    def __init__(self, channels: int, stride: int = 1, with_bias: bool = True) -> None:
        super().__init__()
        self.channels, self.stride, self.with_bias = channels, stride, with_bias

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, inputs = x.shape
        kernel = hk.get_parameter("w", (3, 3, inputs, self.channels), init=normal(9 * inputs, 1.4))
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        strides = (1, self.stride, self.stride, 1)
        shifted = [
            jax.lax.slice(padded, (0, i, j, 0), (batch, i + height, j + width, inputs), strides)
            for i, j in np.ndindex(3, 3)
        ]
        y = product(jnp.concatenate(shifted, -1), kernel.reshape(-1, self.channels))
        return _add_bias(y) if self.with_bias else y


def transformer_block(x: jax.Array, context: Context, heads: int, causal: bool) -> jax.Array:
    batch, length, size = x.shape
    head_size = max(size // heads, 1)
    normed = layer_norm(x)
    query, key, value = (
        Linear(heads * head_size, with_bias=False, name=name)(normed).reshape(
            batch, length, heads, head_size
        )
        for name in ("query", "key", "value")
    )
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(head_size)
    if causal:
        logits = jnp.where(np.tri(length, dtype=bool), logits, -1e30)
    attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), value)
    x = x + Linear(size)(attended.reshape(batch, length, -1))
    return x + feed_forward(layer_norm(x), context, 4 * size if size >= 64 else 2 * size)


def feed_forward(x: jax.Array, context: Context, hidden: int) -> jax.Array:
    return Linear(x.shape[-1])(context.activation(Linear(hidden)(x)))


def init_from_one_draw(
    forward: Callable[..., Any], key: jax.Array, scale: Any, *inputs: Any
) -> tuple[Tree, Tree]:
    """Initialises a haiku function, with every normal initialiser multiplied by `scale`.

    They all share one flat draw: compiling one for each tensor would take about a second apiece.
    """
    stddevs: dict[str, Any] = {}

    def defer(create: Any, shape: Any, dtype: Any, init: Any, context: Any) -> jax.Array:
        if isinstance(init, hk.initializers.RandomNormal | hk.initializers.TruncatedNormal):
            stddevs[context.full_name] = float(init.stddev)
            init = jnp.zeros
        return create(shape, dtype, init)

    def deferring(*arguments: Any) -> Any:
        with hk.custom_creator(defer):
            return forward(*arguments)

    params: Any
    params, state = hk.transform_with_state(deferring).init(key, *inputs)
    if not stddevs:
        return params, state
    places = [full_name.rpartition("/")[::2] for full_name in stddevs]
    sizes = [params[module][name].size for module, name in places]
    draws = jnp.split(jax.random.normal(key, (sum(sizes),), jnp.float32), np.cumsum(sizes)[:-1])
    for (module, name), stddev, draw in zip(places, stddevs.values(), draws, strict=True):
        params[module][name] = (scale * stddev * draw).reshape(params[module][name].shape)
    return params, state
