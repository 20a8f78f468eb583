"""The accumulators and input features that the published architectures share."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._cpu import loops

__all__ = [
    "AdafactorEntries",
    "Decays",
    "Moments",
    "base_step",
    "moving_averages",
    "time_features",
]

TIMESCALES = np.array([1, 3, 10, 30, 100, 300, 1000, 3000, 10000, 30000, 100000], np.float32)
GRADIENT_LIMIT = 1000.0
_LARGEST_SQUARE = 1e30  # so that sums of squares fit a float32
_THREE_DECAYS = np.array([0.9, 0.99, 0.999], np.float32)


def time_features(iteration: ArrayLike) -> jax.Array:
    """Returns tanh(t / tau - 1), for eleven timescales tau from 1 to 100,000.

    Args:
        iteration: The number t of steps taken so far.

    Examples:
        >>> from metaopt.learned import features
        >>> float(features.time_features(10)[2])
        0.0
    """
    return jnp.tanh(iteration / TIMESCALES - 1)


def base_step(
    outputs: Sequence[jax.Array], step_mult: ArrayLike = 0.001, exp_mult: ArrayLike = 0.001
) -> jax.Array:
    """Returns step_mult o1 exp(exp_mult o2), where o1 is a direction and o2 a log size.

    Args:
        outputs: The network's outputs, of which the first two are o1 and o2.
        step_mult: The step's scale.
        exp_mult: The scale of its log size.

    Examples:
        >>> from metaopt.learned import features
        >>> float(features.base_step([2.0, 0.0], step_mult=0.5))
        1.0

    References:
        Metz et al., Understanding and correcting pathologies in the training of learned
        optimizers, 2019.
    """
    return step_mult * outputs[0] * jnp.exp(exp_mult * outputs[1])


def moving_averages(averages: jax.Array, sample: jax.Array, decays: ArrayLike) -> jax.Array:
    """Returns decay average + (1 - decay) sample, for each decay, without bias correction.

    Args:
        averages: An average for each decay, on the first axis.
        sample: The new value.
        decays: The decays, as a vector.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.learned import features
        >>> print(features.moving_averages(jnp.zeros(2), jnp.float32(4), jnp.array([0.5, 0.75])))
        [2. 1.]
    """
    decays = jnp.reshape(decays, (-1, *[1] * sample.ndim))
    return loops.once(decays * averages + (1 - decays) * sample[None])


def clipped_log(x: jax.Array) -> jax.Array:
    """Returns log |x|, kept between -5 and 5."""
    return jnp.clip(jnp.log(1e-8 + jnp.abs(x)), -5, 5)


def zeros(count: int, like: jax.Array) -> jax.Array:
    """Returns a stack of `count` arrays of zeros."""
    return jnp.zeros((count, *like.shape), like.dtype)


class Decays(NamedTuple):
    """The decays of `Moments`, at their published values.

    Attributes:
        momenta: The three decays for the gradient.
        second_moment: The one decay for its square.
        factored: The three decays for the square's row and column means.

    Examples:
        >>> from metaopt.learned import features
        >>> features.Decays(second_moment=0.95).momenta.shape
        (3,)
    """

    momenta: ArrayLike = _THREE_DECAYS
    second_moment: ArrayLike = np.array([0.999], np.float32)
    factored: ArrayLike = _THREE_DECAYS


class Moments(NamedTuple):
    """A tensor's moving averages, each with a first axis for its decays.

    Attributes:
        momenta: The averages of the gradient.
        second_moment: The average of its square.
        rows: The averages of the square's mean over the largest axis, or of a vector's square.
        columns: The averages of the square's mean over the second largest axis. A vector has None.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.learned import features
        >>> grad = jnp.ones((2, 5))
        >>> features.Moments.start(grad).updated(grad, features.Decays()).rows.shape
        (3, 2, 1)

    References:
        Shazeer and Stern, Adafactor: adaptive learning rates with sublinear memory cost, 2018.
    """

    momenta: jax.Array
    second_moment: jax.Array
    rows: jax.Array
    columns: jax.Array | None

    @staticmethod
    def start(param: jax.Array) -> "Moments":
        """Returns moments that are all zero."""
        rows, columns = _factored_means(param)
        columns = None if columns is None else zeros(3, columns)
        return Moments(zeros(3, param), zeros(1, param), zeros(3, rows), columns)

    def updated(self, grad: jax.Array, decays: Decays) -> "Moments":
        """Returns the moments after one more gradient."""
        square = jnp.minimum(grad * grad, _LARGEST_SQUARE)
        rows, columns = _factored_means(square + 1e-30)
        if self.columns is not None and columns is not None:
            columns = moving_averages(self.columns, columns, decays.factored)
        return Moments(
            moving_averages(self.momenta, grad, decays.momenta),
            moving_averages(self.second_moment, square, decays.second_moment),
            moving_averages(self.rows, rows, decays.factored),
            columns,
        )


def _factored_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the largest axis, and the second largest."""
    order = np.argsort(shape, kind="stable")
    return int(order[-1]), int(order[-2])


def _factored_means(x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    if x.ndim < 2:
        return x, None
    rows, columns = (x.mean(axis, keepdims=True) for axis in _factored_axes(x.shape))
    return rows, columns


def _safe_rsqrt(x: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.maximum(x, 1e-9))


class AdafactorEntries(NamedTuple):
    """Everything that the Adafactor features are entrywise functions of, for `EntrywiseMLP`.

    Attributes:
        param: The weights p.
        grad: Their gradient g.
        moments: The momenta m, second moment v, and its row and column means r and c.
        row_factor: The factor (r / mean r)^-1/2. A vector has None.
        column_factor: The factor c^-1/2. A vector has None.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metaopt.learned import features
        >>> x = jnp.ones((2, 5))
        >>> entries = features.AdafactorEntries.of(x, x, features.Moments.start(x))
        >>> sum(len(group) for group in entries.features())
        28

    References:
        Metz et al., Practical tradeoffs between memory, compute, and performance in learned
        optimizers, 2022.
    """

    param: jax.Array
    grad: jax.Array
    moments: Moments
    row_factor: jax.Array | None
    column_factor: jax.Array | None

    @staticmethod
    def of(param: jax.Array, grad: jax.Array, moments: Moments) -> "AdafactorEntries":
        """Builds the entries from moments that have already seen `grad`."""
        if moments.columns is None:
            return AdafactorEntries(param, grad, moments, None, None)
        mean = moments.rows.mean(1 + _factored_axes(param.shape)[1], keepdims=True)
        factors = _safe_rsqrt(moments.rows / (mean + 1e-9)), _safe_rsqrt(moments.columns)
        return AdafactorEntries(param, grad, moments, *factors)

    def features(
        self, extended: bool = False, rms_eps: float = 1e-6, vector_eps: float = 1e-6
    ) -> list[jax.Array]:
        """Returns the 28 published features: g, p, m, v, m u, u, g F, r, c, r^-1/2, c^-1/2, m F.

        Here u = (v + rms_eps)^-1/2, and F is the product of the two factors. A vector's m F is
        m (r + vector_eps)^-1/2. `extended` adds VeLO's two more: g clipped to 0.1, and g u.
        """
        g, (m, v, r, c) = self.grad[None], self.moments
        u = jax.lax.rsqrt(v + rms_eps)
        if c is None or self.row_factor is None or self.column_factor is None:
            c, factored_g = r, g * _safe_rsqrt(r + 1e-9)
            factored_m = m * jax.lax.rsqrt(r + vector_eps)
        else:
            # XLA would store one shared factor whole, so each product is written out.
            factored_g, factored_m = (x * self.row_factor * self.column_factor for x in (g, m))
        return [
            g,
            *([jnp.clip(g, -0.1, 0.1)] if extended else []),
            *(self.param[None], m, v, m * u, u, factored_g),
            *([g * u] if extended else []),
            *(r, c, jax.lax.rsqrt(r + 1e-8), jax.lax.rsqrt(c + 1e-8)),
            factored_m,
        ]


def example_entries() -> AdafactorEntries:
    """Returns tiny entries, from which `EntrywiseMLP.init` counts the features."""
    x = jnp.zeros(1, jnp.float32)
    return AdafactorEntries.of(x, x, Moments.start(x))
