"""The learned part of `whitened`: from each tensor's `Signals` to its `Hyperparameters`.

Every array has an entry for each tensor.
"""

import functools
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt._util.trees import Tree
from metaopt.learned.whitened import signals
from metaopt.learned.whitened.rule import Hyperparameters
from metaopt.learned.whitened.signals import TINY, Memory, Regimes, Signals, Tensors, Time

_NETWORK_SCALE = 0.5  # so that a perturbation of theta moves each output by about twice its size
_FINE_TUNING_LOG_RATE = -3.0
_MOST_DECAY = 0.5  # as a share of the rate
_MOST_AFTER_THE_END = 0.01  # as a share of the peak rate


class Outputs(NamedTuple):
    """The network's outputs. At 0 they give hand-set hyperparameters that suit plentiful data."""

    log_rate: jax.Array
    """The log of a factor on the learning rate, which acts at once."""
    log_gain: jax.Array
    """Half the value that `Memory.log_gain`, a slow factor on the rate, moves towards."""
    fall_exponent: jax.Array
    """The logit of the power, from 0 to 2, with which the rate follows a falling gradient."""
    decay: jax.Array
    """The log of a factor on the learned weight decay."""
    momentum_alpha: jax.Array
    """A shift in the logit of the momentum's alpha."""
    nesterov: jax.Array
    """The relative change in the weight of the newest gradient."""
    averaging: jax.Array
    """The pull towards the weights' moving average, in units of `lag_alpha`."""
    lag_alpha: jax.Array
    """The log of a factor on the alpha of the weights' moving average."""
    whitening_alpha: jax.Array
    """A shift in the logit of the whitening matrix's step size."""
    variance_alpha: jax.Array
    """A shift in the logit of the second moment's alpha."""
    damping: jax.Array
    """A shift in the logit of the damping."""
    centering: jax.Array
    """A shift in the logit of the centering."""
    post_whitening: jax.Array
    """The log of a factor on the weight of the second whitening."""
    orthogonality: jax.Array
    """A shift in the logit of the scale of Newton-Schulz's input."""


# The loss depends little on most outputs. Larger units let ES see them beside the rate.
_SMALL_UNITS = {"log_rate": 1, "log_gain": 1, "averaging": 0.7, "decay": 1.5, "momentum_alpha": 1.5}
_UNITS = np.array([[_SMALL_UNITS.get(name, 2) for name in Outputs._fields]], np.float32)


def _network(x: jax.Array, regimes: Regimes, hidden_size: int) -> jax.Array:
    """Mixes a linear readout for each regime, which reads the signals and one hidden layer."""
    hidden = jnp.tanh(hk.Linear(hidden_size, name="hidden")(x))
    features = jnp.concatenate([x, hidden], -1)
    readout = functools.partial(hk.Linear, len(Outputs._fields), with_bias=False, w_init=jnp.zeros)
    by_regime = jnp.stack([readout(name=regime)(features) for regime in Regimes._fields], 1)
    return _NETWORK_SCALE * jnp.stack(regimes) @ by_regime


def first_theta(key: jax.Array, hidden_size: int, has_network: bool) -> Tree:
    """Returns a theta whose outputs are all 0."""
    if not has_network:
        return {"constants": jnp.zeros((len(signals.ROLES), len(Outputs._fields)), jnp.float32)}
    x = jnp.zeros((1, len(Signals._fields)), jnp.float32)
    regimes = Regimes(*jnp.zeros(len(Regimes._fields), jnp.float32))
    return hk.transform(_network).init(key, x, regimes, hidden_size)


def theta_mask(theta: Tree, regimes: Regimes) -> Tree:
    """Marks all of theta but the readouts of the regimes that the run is not in."""
    mask = jax.tree.map(lambda x: jnp.ones(x.shape, bool), theta)
    for regime, share in regimes._asdict().items():
        mask[regime]["w"] &= share > 0
    return mask


def outputs(theta: Tree, tensors: Tensors, memory: Memory, time: Time) -> Outputs:
    """Applies the network to the signals. Without a network, each role has constant outputs."""
    if "constants" in theta:
        values = tensors.roles.T @ theta["constants"]
    else:
        x = jnp.stack(jnp.broadcast_arrays(*signals.measure(tensors, memory, time)), 1)
        hidden_size = len(theta["hidden"]["b"])
        values = hk.transform(_network).apply(theta, None, x, memory.regimes, hidden_size)
    return Outputs(*(values * _UNITS).T)


def next_log_gain(o: Outputs, memory: Memory, time: Time) -> jax.Array:
    """Moves the gain over a tenth of the run, so that feedback on the rate does not oscillate."""
    return memory.log_gain + (2 * o.log_gain - memory.log_gain) / (10 + time.horizon / 10)


def hyperparameters(
    o: Outputs, tensors: Tensors, memory: Memory, time: Time, step_size: float, weight_decay: float
) -> Hyperparameters:
    """Maps the outputs to the rule's hyperparameters, and applies the schedule."""
    is_matrix, is_over = 1 - tensors.is_vector, time.step > time.horizon
    remaining = jnp.minimum(1 - time.progress, jnp.where(is_over, _MOST_AFTER_THE_END, 1))
    warm_up = -jnp.expm1(-time.step / (3 + time.horizon / 100))
    schedule = warm_up * remaining * jax.lax.rsqrt(time.horizon)

    # Where the gradient falls, little is left to do, and the step may follow it down.
    fall = 2 * jax.nn.sigmoid(o.fall_exponent - 2) * jax.nn.relu(memory.gradient_fall(tensors))
    log_rate = o.log_rate + memory.log_gain - fall
    log_rate += _FINE_TUNING_LOG_RATE * memory.regimes.tuned
    # The rate is the step's RMS over that of the weights.
    rate = step_size * schedule * jnp.exp(jnp.minimum(log_rate, 3))
    rate *= 1 - 0.5 * tensors.is_vector
    size, first_size = memory.size + tensors.floor, memory.first_size + tensors.floor

    # Random steps grow the weights by rate^2, so this decay keeps pace with any rate. Without the
    # bound it can outweigh the step, and then the weights fall to zero whatever the gradient.
    decay = rate * jnp.minimum(3 * rate * jnp.exp(o.decay), _MOST_DECAY)
    lag_alpha = jnp.minimum(20 / time.horizon * jnp.exp(o.lag_alpha), 0.5)
    return Hyperparameters(
        gradient_factor=jax.lax.rsqrt(memory.power + TINY),
        length=rate * jnp.sqrt(tensors.entries * size**0.8 * first_size**0.2),
        decay=is_matrix * jnp.minimum(decay, 0.5),
        weight_decay=is_matrix * -jnp.expm1(-weight_decay * 2 * remaining / time.horizon),
        momentum_alpha=jax.nn.sigmoid(o.momentum_alpha - 1),
        nesterov=0.15 * (1 + o.nesterov),
        averaging=lag_alpha * jnp.clip(o.averaging, -0.5, 2),
        lag_alpha=lag_alpha,
        whitening_alpha=jnp.maximum(0.5 * jax.nn.sigmoid(o.whitening_alpha - 2.7), 0.5 / time.step),
        variance_alpha=jnp.maximum(jax.nn.sigmoid(o.variance_alpha - 3), 1 / time.step),
        damping=2 * jax.nn.sigmoid(o.damping - 2) + 0.002,
        centering=jax.nn.sigmoid(o.centering + 2),
        post_whitening=0.6 * jnp.exp(o.post_whitening),
        orthogonality=jax.nn.sigmoid(o.orthogonality + 1.5),
    )


def at_rest(h: Hyperparameters, where: jax.Array) -> Hyperparameters:
    """Stops the tensors without a gradient, which would take whole steps along an old momentum."""
    moves = "length", "decay", "averaging"
    return h._replace(**{name: jnp.where(where, 0, getattr(h, name)) for name in moves})
