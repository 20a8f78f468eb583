"""The accumulators and input features that the published architectures share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metaopt.learned.entrywise_layers import Channels

TIMESCALES = np.array([1, 3, 10, 30, 100, 300, 1000, 3000, 10000, 30000, 100000], np.float32)
THREE_DECAYS = np.array([0.9, 0.99, 0.999], np.float32)
GRADIENT_LIMIT = 1000.0


def time_features(iteration: jax.Array) -> jax.Array:
    return jnp.tanh(iteration / TIMESCALES - 1)


def base_step(outputs: Channels, step_mult: float = 0.001, exp_mult: float = 0.001) -> jax.Array:
    return step_mult * outputs[0] * jnp.exp(exp_mult * outputs[1])


def clipped_log(x: jax.Array) -> jax.Array:
    return jnp.clip(jnp.log(1e-8 + jnp.abs(x)), -5, 5)


def average(averages: jax.Array, sample: jax.Array, decays: Any) -> jax.Array:
    """Moving averages without bias correction, one for each decay, on the leading axis."""
    decays = jnp.reshape(decays, (-1, *[1] * sample.ndim))
    return decays * averages + (1 - decays) * sample


def zeros(count: int, like: jax.Array) -> jax.Array:
    return jnp.zeros((count, *like.shape), like.dtype)


class Decays(NamedTuple):
    momenta: Any = THREE_DECAYS
    second_moment: Any = np.array([0.999], np.float32)
    factored: Any = THREE_DECAYS


def _factored_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The largest axis, and the second largest."""
    order = np.argsort(shape, kind="stable")
    return int(order[-1]), int(order[-2])


class Moments(NamedTuple):
    """Adafactor's moments are means over the two largest axes. A vector keeps a full one."""

    momenta: jax.Array
    second_moment: jax.Array
    rows: jax.Array
    columns: jax.Array | None

    @staticmethod
    def start(param: jax.Array) -> "Moments":
        rows, columns = _factored_means(param)
        columns = None if columns is None else zeros(3, columns)
        return Moments(zeros(3, param), zeros(1, param), zeros(3, rows), columns)

    def updated(self, grad: jax.Array, decays: Decays) -> "Moments":
        rows, columns = _factored_means(grad * grad + 1e-30)
        return Moments(
            average(self.momenta, grad, decays.momenta),
            average(self.second_moment, grad * grad, decays.second_moment),
            average(self.rows, rows, decays.factored),
            None if self.columns is None else average(self.columns, columns, decays.factored),
        )


def _factored_means(x: jax.Array) -> tuple[jax.Array, Any]:
    if x.ndim < 2:
        return x, None
    rows, columns = (x.mean(axis, keepdims=True) for axis in _factored_axes(x.shape))
    return rows, columns


def _safe_rsqrt(x: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.maximum(x, 1e-9))


class AdafactorInputs(NamedTuple):
    """Everything that the F28 and F30 channels are entrywise functions of."""

    param: jax.Array
    grad: jax.Array
    moments: Moments
    row_factor: jax.Array | None
    column_factor: jax.Array | None

    @staticmethod
    def of(param: jax.Array, grad: jax.Array, moments: Moments) -> "AdafactorInputs":
        if moments.columns is None:
            return AdafactorInputs(param, grad, moments, None, None)
        mean = moments.rows.mean(1 + _factored_axes(param.shape)[1], keepdims=True)
        factors = _safe_rsqrt(moments.rows / (mean + 1e-9)), _safe_rsqrt(moments.columns)
        return AdafactorInputs(param, grad, moments, *factors)

    def channels(self, extended: bool, rms_eps: float = 1e-6, vector_eps: float = 1e-6) -> Channels:
        """F28, or with `extended` F30, in their published order."""
        g, (m, v, rows, columns) = self.grad[None], self.moments
        u = jax.lax.rsqrt(v + rms_eps)
        if columns is None or self.row_factor is None or self.column_factor is None:
            columns = rows
            factored_g = g * _safe_rsqrt(rows + 1e-9)
            factored_m = m * jax.lax.rsqrt(rows + vector_eps)
        else:
            # Not one shared factor, which XLA would store whole.
            factored_g, factored_m = (x * self.row_factor * self.column_factor for x in (g, m))
        return [
            g,
            *([jnp.clip(g, -0.1, 0.1)] if extended else []),
            *(self.param[None], m, v, m * u, u, factored_g),
            *([g * u] if extended else []),
            *(rows, columns, jax.lax.rsqrt(rows + 1e-8), jax.lax.rsqrt(columns + 1e-8)),
            factored_m,
        ]
