"""The models that only the real tasks train from scratch."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt.tasks import layers
from metaopt.tasks.base import Metrics, log_uniform
from metaopt.tasks.layers import Context, Linear, table

_FRAME, _HOP = 128, 64  # samples
_COMPRESSION = 0.3  # the power of a magnitude that speech enhancement compares
_NOISE_RMS = 0.003, 0.1  # of full scale. Speech has about 0.1


def reduced_rank(x: jax.Array, c: Context, rank: int) -> jax.Array:
    """Linear regression whose matrix is the product of two thin ones."""
    return Linear(c.outputs)(Linear(c.scaled(rank), with_bias=False)(x))


def recommender(x: jax.Array, c: Context, users: int, items: int, size: int) -> jax.Array:
    """Matrix factorisation with biases (Koren et al., 2009)."""
    user, item = x.T
    factors = table("user_embedding", users, c.scaled(size), 0.05)[user]
    factors *= table("item_embedding", items, c.scaled(size), 0.05)[item]
    bias = hk.get_parameter("mean", (1,), init=hk.initializers.Constant(3.5))
    bias += hk.get_parameter("user_bias", (users,), init=jnp.zeros)[user]
    bias += hk.get_parameter("item_bias", (items,), init=jnp.zeros)[item]
    return (factors.sum(-1) + bias)[:, None]


def _spectrum(samples: jax.Array) -> jax.Array:
    """Compressed magnitudes, as (frames, clips, frequencies)."""
    hops = samples.reshape(len(samples), -1, _HOP).swapaxes(0, 1)
    frames = jnp.concatenate([hops[:-1], hops[1:]], -1)
    basis = np.fft.rfft(np.diag(np.hanning(_FRAME))).astype(np.complex64)
    power = (frames @ basis.real) ** 2 + (frames @ basis.imag) ** 2
    return (power + 1e-8) ** (_COMPRESSION / 2)


def denoiser(x: jax.Array, c: Context, size: int) -> tuple[jax.Array, jax.Array]:
    """A GRU that sets a gain for each frequency, as RNNoise does (Valin, 2018).

    Returns its estimate of the clean spectrum, and the true one.
    """
    clean, size = x.astype(jnp.float32) / 2**15, c.scaled(size)
    level, tilt = jax.random.uniform(hk.next_rng_key(), (2, len(x), 1))
    white = 12**0.5 * (jax.random.uniform(hk.next_rng_key(), x.shape) - 0.5)
    noise = white + (2 * tilt - 1) * jnp.roll(white, 1, -1)  # from a hiss to a rumble
    noisy = _spectrum(clean + log_uniform(level, *_NOISE_RMS) * noise)
    core = hk.GRU(size, layers.normal(size), layers.normal(size))
    states, _ = hk.dynamic_unroll(core, jnp.tanh(Linear(size)(noisy)), core.initial_state(len(x)))
    return jax.nn.sigmoid(Linear(noisy.shape[-1])(states)) * noisy, _spectrum(clean)


def spectral_error(output: tuple[jax.Array, jax.Array], _: object) -> tuple[jax.Array, Metrics]:
    return jnp.mean((output[0] - output[1]) ** 2), {}


def token_loss(logits: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    """Cross-entropy without accuracy, whose argmax is slow over a large vocabulary."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), {}
