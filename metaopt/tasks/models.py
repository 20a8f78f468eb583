"""The built-in architectures: haiku functions of an input batch and a `Context`."""

from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.tasks import layers
from metaopt.tasks.layers import Context, Conv, Linear, layer_norm, table


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)


def _hidden_layers(x: jax.Array, c: Context, hidden: Sequence[int], dropout: float) -> jax.Array:
    for size in hidden:
        x = c.dropout(c.activation(Linear(c.scaled(size))(x)), dropout)
    return x


def mlp(x: jax.Array, c: Context, hidden: Sequence[int] = (), dropout: float = 0.0) -> jax.Array:
    return Linear(c.outputs)(_hidden_layers(_flat(x), c, hidden, dropout))


def residual_mlp(x: jax.Array, c: Context, size: int, blocks: int) -> jax.Array:
    """This MLP has layer norm throughout. Each branch and the head start at zero."""
    x = Linear(c.scaled(size))(_flat(x))
    for _ in range(blocks):
        hidden = c.activation(Linear(2 * c.scaled(size))(layer_norm(x)))
        x = x + Linear(c.scaled(size), w_init=jnp.zeros)(hidden)
    return Linear(c.outputs, w_init=jnp.zeros)(layer_norm(x))


def wired_mlp(x: jax.Array, c: Context, size: int, depth: int) -> jax.Array:
    """The context decides whether this MLP's layers are normalised, and whether residual."""
    x = c.activation(Linear(c.scaled(size))(_flat(x)))
    for _ in range(depth - 1):
        inputs = jnp.where(c.normalized, jax.nn.standardize(x), x)
        x = jnp.where(c.residual, x, 0) + c.activation(Linear(c.scaled(size))(inputs))
    return Linear(c.outputs)(x)


def low_rank(x: jax.Array, c: Context, rank: int) -> jax.Array:
    return Linear(c.outputs)(Linear(c.scaled(rank), with_bias=False)(x))


def fourier_mlp(x: jax.Array, c: Context, hidden: Sequence[int]) -> jax.Array:
    frequencies = np.random.RandomState(0).randn(x.shape[-1], 16) * np.geomspace(2, 24, 16)
    phases = x @ frequencies.astype(np.float32)
    return mlp(jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1), c, hidden)


def autoencoder(x: jax.Array, c: Context, hidden: Sequence[int], code: int) -> jax.Array:
    encoded = Linear(code)(_hidden_layers(_flat(x), c, hidden, 0.0))
    return Linear(x[0].size)(_hidden_layers(encoded, c, hidden[::-1], 0.0))


def vae(x: jax.Array, c: Context, hidden: int, code: int) -> tuple[jax.Array, jax.Array]:
    """Returns the reconstruction, and each row's divergence from the prior."""
    encoded = Linear(2 * code)(_hidden_layers(_flat(x), c, [hidden], 0.0))
    mean, log_std = jnp.split(encoded, 2, -1)
    latent = mean + jnp.exp(log_std) * jax.random.normal(hk.next_rng_key(), mean.shape, mean.dtype)
    divergence = 0.5 * jnp.sum(mean**2 + jnp.expm1(2 * log_std) - 2 * log_std, -1)
    return Linear(x[0].size)(_hidden_layers(latent, c, [hidden], 0.0)), divergence


def convnet(
    x: jax.Array, c: Context, channels: Sequence[int], head: Sequence[int] = ()
) -> jax.Array:
    for size in channels:
        x = c.activation(Conv(c.scaled(size), stride=2)(x))
    return mlp(x, c, head)


def resnet(
    x: jax.Array, c: Context, channels: Sequence[int], blocks: int = 1, norm: str = "batch"
) -> jax.Array:
    """Each stage halves the picture. The first stage is the stem, and has no residual block."""

    def conv_norm(x: jax.Array, size: int, stride: int = 1) -> jax.Array:
        x = Conv(c.scaled(size), stride, with_bias=False)(x)
        if norm == "layer":
            return layer_norm(x)
        return hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.9)(x, c.training)

    for stage, size in enumerate(channels):
        x = c.activation(conv_norm(x, size, stride=2))
        for _ in range(blocks if stage else 0):
            x = c.activation(x + conv_norm(c.activation(conv_norm(x, size)), size))
    return Linear(c.outputs)(x.mean((1, 2)))


def _patch_tokens(x: jax.Array, side: int, size: int) -> jax.Array:
    batch, height, width, channels = x.shape
    grid = x.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)
    return Linear(size)(grid.reshape(batch, -1, side * side * channels))


def vit(x: jax.Array, c: Context, patch: int, size: int, blocks: int, heads: int) -> jax.Array:
    x = _patch_tokens(x, patch, c.scaled(size))
    x = x + table("positions", x.shape[1], x.shape[2], stddev=0.2)[None]
    for _ in range(blocks):
        x = layers.transformer_block(x, c, heads, causal=False)
    return Linear(c.outputs)(c.dropout(layer_norm(x).mean(1), 0.05))


def mixer(x: jax.Array, c: Context, patch: int, size: int, blocks: int) -> jax.Array:
    x = _patch_tokens(x, patch, c.scaled(size))
    for _ in range(blocks):
        x = x + layers.feed_forward(layer_norm(x).swapaxes(1, 2), c, x.shape[2]).swapaxes(1, 2)
        x = x + layers.feed_forward(layer_norm(x), c, 2 * x.shape[2])
    return Linear(c.outputs)(layer_norm(x).mean(1))


def transformer(
    x: jax.Array,
    c: Context,
    size: int,
    blocks: int,
    heads: int,
    causal: bool = True,
    embedding_stddev: float = 1.0,
) -> jax.Array:
    size = c.scaled(size)
    positions = table("positions", x.shape[1], size, embedding_stddev)
    x = table("symbols", c.outputs, size, embedding_stddev)[x] + positions[None]
    for _ in range(blocks):
        x = layers.transformer_block(x, c, heads, causal)
    return Linear(c.outputs)(layer_norm(x))


def gru(x: jax.Array, c: Context, size: int) -> jax.Array:
    size = c.scaled(size)
    return _recurrent(x, c, hk.GRU(size, layers.normal(size), layers.normal(size)), size)


def lstm(x: jax.Array, c: Context, size: int) -> jax.Array:
    return _recurrent(x, c, hk.LSTM(c.scaled(size)), c.scaled(size))


def _recurrent(x: jax.Array, c: Context, core: hk.RNNCore, size: int) -> jax.Array:
    inputs = table("symbols", c.outputs, max(size // 2, 1))[x.T]
    start = jax.tree.map(lambda leaf: leaf.astype(inputs.dtype), core.initial_state(len(x)))
    return Linear(c.outputs)(hk.dynamic_unroll(core, inputs, start)[0].swapaxes(0, 1))


def window_mlp(x: jax.Array, c: Context, size: int, hidden: Sequence[int]) -> jax.Array:
    """Predicts only the symbol that follows the whole window."""
    return mlp(table("symbols", c.outputs, c.scaled(size))[x], c, hidden)[:, None]


def factorization(x: jax.Array, c: Context, rows: int, size: int) -> jax.Array:
    """Multiplies two embeddings, so most rows have no gradient on any one step."""
    left, right = (table(name, rows, c.scaled(size), 0.1) for name in ("left", "right"))
    return jnp.sum(left[x[:, 0]] * right[x[:, 1]], -1, keepdims=True)
