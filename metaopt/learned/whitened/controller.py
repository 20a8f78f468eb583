"""The learned part of `whitened`: from each tensor's `Signals` to the `Controls` of its step."""

import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.trees import Tree
from metaopt.learned.whitened import signals
from metaopt.learned.whitened.signals import TINY, Memory, Regimes, Signals, Tensors, Time

_NETWORK_SCALE = 0.5  # so that a perturbation of theta moves each output by about twice its size
_FINE_TUNING_LOG_RATE = -3.0
_MOST_DECAY = 0.5  # of the rate
_MOST_AFTER_THE_END = 0.01  # of the peak rate


class Outputs(NamedTuple):
    """With all at 0, the rule has hand-set values that suit plentiful data."""

    rate: jax.Array
    log_gain: jax.Array
    shrink: jax.Array
    decay: jax.Array
    alpha: jax.Array
    gradient_share: jax.Array
    pull: jax.Array
    lag_alpha: jax.Array
    whitening_alpha: jax.Array
    variance_alpha: jax.Array
    damping: jax.Array
    centering: jax.Array
    again: jax.Array
    sharpness: jax.Array


# The loss depends little on most settings. Larger units let ES see them beside the rate.
_SMALL_UNITS = {"rate": 1.0, "log_gain": 1.0, "pull": 0.7, "decay": 1.5, "alpha": 1.5}
_UNITS = np.array([_SMALL_UNITS.get(name, 2.0) for name in Outputs._fields], np.float32)


class Controls(NamedTuple):
    """The names in the rule's equations. Each alpha is one minus the decay of an average."""

    gradient_factor: jax.Array
    length: jax.Array
    decay: jax.Array
    asked_decay: jax.Array
    alpha: jax.Array
    gradient_share: jax.Array
    pull: jax.Array
    lag_alpha: jax.Array
    whitening_alpha: jax.Array
    variance_alpha: jax.Array
    damping: jax.Array
    centering: jax.Array
    again: jax.Array
    sharpness: jax.Array

    def resting(self, is_idle: jax.Array) -> "Controls":
        """Or a tensor without a gradient would take whole steps along its old momentum."""
        moves = "length", "decay", "pull"
        return self._replace(**{name: jnp.where(is_idle, 0, getattr(self, name)) for name in moves})


def _network(x: jax.Array, regimes: Regimes, hidden_size: int) -> jax.Array:
    """A readout for each regime, of the signals and one hidden layer. It starts at zero."""
    hidden = jnp.tanh(hk.Linear(hidden_size, name="hidden")(x))
    features = jnp.concatenate([x, hidden], -1)
    readout = functools.partial(hk.Linear, len(Outputs._fields), with_bias=False, w_init=jnp.zeros)
    by_regime = jnp.stack([readout(name=regime)(features) for regime in Regimes._fields], 1)
    return _NETWORK_SCALE * jnp.stack(regimes) @ by_regime


def first_theta(key: jax.Array, hidden_size: int, has_network: bool) -> Tree:
    if not has_network:
        return {"constants": jnp.zeros((len(signals.ROLES), len(Outputs._fields)), jnp.float32)}
    x = jnp.zeros((1, len(Signals._fields)), jnp.float32)
    regimes = Regimes(*jnp.zeros(len(Regimes._fields), jnp.float32))
    return hk.transform(_network).init(key, x, regimes, hidden_size)


def outputs(theta: Tree, tensors: Tensors, memory: Memory, time: Time) -> Outputs:
    """What the network makes of the signals. Without it, a constant for each role."""
    if "constants" in theta:
        values = tensors.roles.T @ theta["constants"]
    else:
        x = jnp.stack(jnp.broadcast_arrays(*signals.measure(tensors, memory, time)), 1)
        hidden_size = len(theta["hidden"]["b"])
        values = hk.transform(_network).apply(theta, None, x, memory.regimes, hidden_size)
    return Outputs(*(values * _UNITS).T)


def in_use(theta: Tree, regimes: Regimes) -> Tree:
    """A mask of theta, without the readouts of the regimes that the run is not in."""
    mask = jax.tree.map(lambda x: jnp.ones(x.shape, bool), theta)
    for regime, share in regimes._asdict().items():
        mask[regime]["w"] &= share > 0
    return mask


def next_log_gain(o: Outputs, memory: Memory, time: Time) -> jax.Array:
    """It follows its output over a tenth of the run, so that feedback on the rate is steady."""
    return memory.log_gain + (2 * o.log_gain - memory.log_gain) / (10 + time.horizon / 10)


def control(
    o: Outputs, tensors: Tensors, memory: Memory, time: Time, step_size: float, weight_decay: float
) -> Controls:
    is_matrix, is_over = 1 - tensors.is_vector, time.step > time.horizon
    remaining = jnp.minimum(1 - time.progress, jnp.where(is_over, _MOST_AFTER_THE_END, 1))
    warm_up = -jnp.expm1(-time.step / (3 + time.horizon / 100))
    schedule = warm_up * remaining * jax.lax.rsqrt(time.horizon)
    # Where the gradient falls, little is left to do, and the step may follow it down.
    shrink = 2 * jax.nn.sigmoid(o.shrink - 2) * jax.nn.relu(memory.gradient_fall(tensors))
    log_rate = o.rate + memory.log_gain - shrink
    log_rate += _FINE_TUNING_LOG_RATE * memory.regimes.tuned
    # The step's RMS, over that of the weights.
    rate = step_size * schedule * jnp.exp(jnp.minimum(log_rate, 3))
    rate *= 1 - 0.5 * tensors.is_vector
    # Random steps grow the weights by rate^2, so this decay keeps pace with any rate. Without the
    # bound it can outweigh the step, and then the weights fall to zero whatever the gradient.
    decay = rate * jnp.minimum(3 * rate * jnp.exp(o.decay), _MOST_DECAY)
    size, first_size = memory.size + tensors.floor, memory.first_size + tensors.floor
    lag_alpha = jnp.minimum(20 / time.horizon * jnp.exp(o.lag_alpha), 0.5)
    return Controls(
        gradient_factor=jax.lax.rsqrt(memory.power + TINY),
        length=rate * jnp.sqrt(tensors.entries * size**0.8 * first_size**0.2),
        decay=is_matrix * jnp.minimum(decay, 0.5),
        asked_decay=is_matrix * -jnp.expm1(-weight_decay * 2 * remaining / time.horizon),
        alpha=jax.nn.sigmoid(o.alpha - 1),
        gradient_share=0.15 * (1 + o.gradient_share),
        pull=lag_alpha * jnp.clip(o.pull, -0.5, 2),
        lag_alpha=lag_alpha,
        whitening_alpha=jnp.maximum(0.5 * jax.nn.sigmoid(o.whitening_alpha - 2.7), 0.5 / time.step),
        variance_alpha=jnp.maximum(jax.nn.sigmoid(o.variance_alpha - 3), 1 / time.step),
        damping=2 * jax.nn.sigmoid(o.damping - 2) + 0.002,
        centering=jax.nn.sigmoid(o.centering + 2),
        again=0.6 * jnp.exp(o.again),
        sharpness=jax.nn.sigmoid(o.sharpness + 1.5),
    )
