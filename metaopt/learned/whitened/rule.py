"""One tensor's update. For an (inputs, outputs) matrix W whose gradient G has an RMS of about 1:

    v    = v + variance_alpha (column means of G^2 - v)
    A    = P G / sqrt(v + damping^2)
    P    = E P E        E = 1 + whitening_alpha (1 - B B' - damping P)
                        B = (A - centering M) / sqrt(outputs)
    M    = M + momentum_alpha (A - M)
    D    = (1 + post_whitening P) orthogonalize(M + nesterov A, orthogonality)
    step = length D / |D| + decay W + averaging lag
    W    = W - step - weight_decay W
    lag  = (1 - lag_alpha) (lag - step)

P tends to the inverse root of the covariance of G's rows, without any decomposition. Centering
keeps it from suppressing a direction in which the gradient persists, which would stall a low-rank
problem. With a low `orthogonality` the singular values keep their ratios, and a high `damping`
turns the whitening off, so the rule spans momentum SGD, Muon and one-sided SOAP.

Vectors and embeddings have no P and are not orthogonalised. An embedding has a v for each row.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from metaopt._rules.buckets import is_vector
from metaopt._rules.newton_schulz import orthogonalize_whitened
from metaopt.learned.whitened import whitening
from metaopt.learned.whitened.signals import TINY


class Hyperparameters(NamedTuple):
    """The names in the equations. The controller sets them anew for each tensor and step.

    An alpha is the weight of the newest value in a moving average, or 1 - beta.
    """

    gradient_factor: jax.Array
    """The factor that brings the gradient's recent RMS to 1, and so gives G."""
    length: jax.Array
    """The Frobenius norm of the step along D."""
    decay: jax.Array
    """The share of the weights that the learned weight decay removes."""
    weight_decay: jax.Array
    """The share of the weights that the user's own weight decay removes."""
    momentum_alpha: jax.Array
    """The alpha of the momentum M."""
    nesterov: jax.Array
    """The weight of the newest whitened gradient beside the momentum."""
    averaging: jax.Array
    """The share of the way to their moving average that the weights go. It may be negative."""
    lag_alpha: jax.Array
    """The alpha of the weights' moving average."""
    whitening_alpha: jax.Array
    """The step size of the whitening matrix P."""
    variance_alpha: jax.Array
    """The alpha of the second moment v."""
    damping: jax.Array
    """The regulariser that limits how much v and P can amplify a weak direction."""
    centering: jax.Array
    """The share of the momentum that is subtracted from the gradient before P learns from it."""
    post_whitening: jax.Array
    """The weight of a second whitening, which follows the orthogonalisation."""
    orthogonality: jax.Array
    """The scale of Newton-Schulz's input, from 0 to 1. At 1 it levels the singular values."""


class Statistics(NamedTuple):
    """The state that the rule keeps for one tensor."""

    momentum: jax.Array
    """M, the moving average of the whitened gradient, as a matrix."""
    lag: jax.Array
    """The weights minus their moving average, in the tensor's shape."""
    variance: jax.Array
    """v, the moving average of G^2 in each column, or in each row of an embedding."""
    whitening: jax.Array | None
    """P, the whitening matrix. A vector or an embedding has None."""


class Direction(NamedTuple):
    """The matrices on the way from the gradient to the step."""

    g: jax.Array
    """G, the normalised gradient."""
    a: jax.Array
    """A, the whitened gradient."""
    d: jax.Array
    """D, the direction of the step."""


def start(w: jax.Array, is_embedding: bool) -> Statistics:
    """Returns a tensor's first state."""
    rows, columns = math.prod(w.shape[:-1]), w.shape[-1]
    is_whitened = not (is_embedding or is_vector(w.shape))
    return Statistics(
        momentum=jnp.zeros_like(w).reshape(rows, columns),
        lag=jnp.zeros_like(w),
        variance=jnp.zeros((rows, 1) if is_embedding else (1, columns), w.dtype),
        whitening=whitening.start(rows, columns, w.dtype) if is_whitened else None,
    )


def direction(
    grad: jax.Array, old: Statistics, h: Hyperparameters, is_embedding: bool, ns_steps: int
) -> tuple[Direction, Statistics]:
    """Returns the direction, and the statistics with their new v, P and M."""
    m, lag, v, p = old
    g = h.gradient_factor * grad.reshape(m.shape)
    v = v + h.variance_alpha * (jnp.mean(g * g, 1 if is_embedding else 0, keepdims=True) - v)
    a = g * jax.lax.rsqrt(v + h.damping**2)
    if p is not None:
        a = whitening.apply(p, a)
        p = whitening.update(p, a - h.centering * m, h.whitening_alpha, h.damping)
    m = m + h.momentum_alpha * (a - m)
    d = m + h.nesterov * a
    if p is not None:
        d = orthogonalize_whitened(d, ns_steps, h.orthogonality)
        d += h.post_whitening * whitening.apply(p, d)
    return Direction(g, a, d), Statistics(m, lag, v, p)


def scale(d_squared: jax.Array, h: Hyperparameters) -> jax.Array:
    """Returns length / |D|, from the sum of the squares of D."""
    return h.length * jax.lax.rsqrt(d_squared + TINY)


def step(
    w: jax.Array, grad: jax.Array, scaled_d: jax.Array, lag: jax.Array, h: Hyperparameters
) -> jax.Array:
    """Returns the step. It is zero for an entry that has never had a gradient."""
    whole = scaled_d.reshape(w.shape) + h.decay * w + h.averaging * lag
    return jnp.where((grad == 0) & (lag == 0), 0, whole)


def finish(
    w: jax.Array, step: jax.Array, statistics: Statistics, h: Hyperparameters
) -> tuple[Statistics, jax.Array]:
    """Returns the statistics with their new lag, and all that is subtracted from the weights."""
    lag = (1 - h.lag_alpha) * (statistics.lag - step)
    return statistics._replace(lag=lag), step + h.weight_decay * w
