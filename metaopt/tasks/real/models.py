"""The models of tables, speech and text that only the real tasks train."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt.tasks import layers
from metaopt.tasks.base import Metrics, log_uniform
from metaopt.tasks.layers import Context, Linear, layer_norm, table
from metaopt.tasks.real.data import FLIGHT_CATEGORIES
from metaopt.tasks.real.text import LETTERS
from metaopt.tasks.real.transformers import attend, rotate

_FRAME, _HOP = 128, 64  # samples
_COMPRESSION = 0.3  # the power of a magnitude that speech enhancement compares
_NOISE_RMS = 0.003, 0.1  # of full scale. Speech has about 0.1


def reduced_rank(x: jax.Array, c: Context, rank: int) -> jax.Array:
    """A linear regression whose matrix is the product of two thin ones."""
    return Linear(c.outputs)(Linear(c.scaled(rank), with_bias=False)(x))


def recommender(x: jax.Array, c: Context, users: int, items: int, size: int) -> jax.Array:
    """A matrix factorisation with biases (Koren et al., 2009)."""
    user, item = x.T
    factors = table("user_embedding", users, c.scaled(size), 0.05)[user]
    factors *= table("item_embedding", items, c.scaled(size), 0.05)[item]
    bias = hk.get_parameter("mean", (1,), init=hk.initializers.Constant(3.5))
    bias += hk.get_parameter("user_bias", (users,), init=jnp.zeros)[user]
    bias += hk.get_parameter("item_bias", (items,), init=jnp.zeros)[item]
    return (factors.sum(-1) + bias)[:, None]


def _spectrum(samples: jax.Array) -> jax.Array:
    """The compressed magnitudes, as (frames, clips, frequencies)."""
    hops = samples.reshape(len(samples), -1, _HOP).swapaxes(0, 1)
    frames = jnp.concatenate([hops[:-1], hops[1:]], -1)
    basis = np.fft.rfft(np.diag(np.hanning(_FRAME))).astype(np.complex64)
    power = (frames @ basis.real) ** 2 + (frames @ basis.imag) ** 2
    return (power + 1e-8) ** (_COMPRESSION / 2)


def denoiser(x: jax.Array, c: Context, size: int) -> tuple[jax.Array, jax.Array]:
    """A GRU that sets a gain for each frequency, as RNNoise does (Valin, 2018).

    It returns its estimate of the clean spectrum, and the true one.
    """
    clean, size = x.astype(jnp.float32) / 2**15, c.scaled(size)
    level, tilt = jax.random.uniform(hk.next_rng_key(), (2, len(x), 1))
    white = 12**0.5 * (jax.random.uniform(hk.next_rng_key(), x.shape) - 0.5)
    noise = white + (2 * tilt - 1) * jnp.roll(white, 1, -1)  # from a hiss to a rumble
    noisy = _spectrum(clean + log_uniform(level, *_NOISE_RMS) * noise)
    core = hk.GRU(size, layers.normal(size), layers.normal(size))
    states, _ = hk.dynamic_unroll(core, jnp.tanh(Linear(size)(noisy)), core.initial_state(len(x)))
    return jax.nn.sigmoid(Linear(noisy.shape[-1])(states)) * noisy, _spectrum(clean)


def pair_error(output: tuple[jax.Array, jax.Array], _: object) -> tuple[jax.Array, Metrics]:
    """The mean squared error of a model that returns its estimate and its own target."""
    return jnp.mean((output[0] - output[1]) ** 2), {}


def token_loss(logits: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    """The cross-entropy without the accuracy, whose argmax is slow over a large vocabulary."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), {}


def padded_token_loss(logits: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    """The cross-entropy of the targets that are not 0, which is padding."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return jnp.sum(losses, where=batch["y"] > 0) / jnp.maximum(jnp.sum(batch["y"] > 0), 1), {}


def embedding_mlp(x: jax.Array, c: Context, size: int, hidden: int) -> jax.Array:
    """An MLP on an embedding of each of a flight's categories (Guo and Berkhahn, 2016)."""
    tables = [table(f"{name}_embedding", n, size, 0.3) for name, n in FLIGHT_CATEGORIES.items()]
    x = jnp.concatenate([rows[column] for rows, column in zip(tables, x.T, strict=True)], -1)
    for _ in range(2):
        x = jax.nn.silu(Linear(c.scaled(hidden))(x))
    return Linear(c.outputs, name="head")(x)


def character_convnet(x: jax.Array, c: Context, size: int, blocks: int) -> jax.Array:
    """Convolutions of width 3 over bytes, with dropout, pooled by their maximum (Kim, 2014)."""
    size = c.scaled(size)
    x = table("symbols", 256, size // 2)[x] + table("positions", x.shape[1], size // 2)[None]
    for _ in range(blocks):
        wider = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        x = c.activation(Linear(size)(jnp.concatenate([wider[:, :-2], x, wider[:, 2:]], -1)))
    return Linear(c.outputs, name="head")(c.dropout(x.max(1), 0.2))


def attention(
    x: jax.Array, source: jax.Array, heads: int, seen: jax.Array, rotary: bool = False
) -> jax.Array:
    """The attention of `x` to the places of `source` that are `seen`, without biases."""
    query, key, value = (
        Linear(x.shape[-1], with_bias=False, name=name)(y).reshape(*y.shape[:2], heads, -1)
        for name, y in (("query", x), ("key", source), ("value", source))
    )
    if rotary:
        query, key = rotate(query, share=1), rotate(key, share=1)
    return Linear(x.shape[-1], with_bias=False, name="mix")(attend(query, key, value, seen))


def llama(x: jax.Array, c: Context, size: int, blocks: int, heads: int) -> jax.Array:
    """A decoder with RMS norm, rotary positions and SwiGLU (Touvron et al., 2023)."""
    size, seen = c.scaled(size), jnp.tri(x.shape[1], dtype=bool)
    x = table("symbols", c.outputs, size)[x]
    for _ in range(blocks):
        normed = hk.RMSNorm(-1)(x)
        x += attention(normed, normed, heads, seen, rotary=True)
        normed = hk.RMSNorm(-1)(x)
        gate, up = (Linear(size * 5 // 2, with_bias=False, name=n)(normed) for n in ("gate", "up"))
        x += Linear(size, with_bias=False, name="down")(jax.nn.silu(gate) * up)
    return Linear(c.outputs, with_bias=False, name="head")(hk.RMSNorm(-1)(x))


def encoder_decoder(x: jax.Array, c: Context, size: int, blocks: int, heads: int) -> jax.Array:
    """The transformer of Vaswani et al. (2017), with its norms after each residual sum."""
    size, (letters, so_far), length = c.scaled(size), x.swapaxes(0, 1), x.shape[-1]
    is_letter, is_past = (letters > 0)[:, None, None], jnp.tri(length, dtype=bool)
    positions = table("positions", length, size)[None]
    source = table("letters", LETTERS, size)[letters] + positions
    for _ in range(blocks):
        source = layer_norm(source + attention(source, source, heads, is_letter))
        source = layer_norm(source + layers.feed_forward(source, c, 2 * size))
    x = table("symbols", c.outputs, size)[so_far] + positions
    for _ in range(blocks):
        x = layer_norm(x + attention(x, x, heads, is_past))
        x = layer_norm(x + attention(x, source, heads, is_letter))
        x = layer_norm(x + layers.feed_forward(x, c, 2 * size))
    return Linear(c.outputs, name="head")(x)
