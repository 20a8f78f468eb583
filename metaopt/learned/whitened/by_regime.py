"""The controller of `whitened`, and so of version 2 of the shipped optimizer.

It sorts a run into regimes by what is stated, or guessed, and has a readout for each regime.
"""

import functools
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from metaopt._rules.facts import Facts
from metaopt._util.trees import Tree
from metaopt.learned.whitened import signals
from metaopt.learned.whitened.controller import NETWORK_SCALE, UNITS, Controller, Outputs, Plan
from metaopt.learned.whitened.signals import Memory, Signals, Sums, Tensors, Time

_FINE_TUNING_LOG_RATE = -3.0
_MOST_AFTER_THE_END = 0.01  # as a share of the peak rate
_SCARCE_EPOCHS = 4
_LEAST_ZERO_SHARE = 0.4  # Half of LoRA's matrices start at zero.
_UNIFORM_KURTOSIS = 2.1  # A uniform distribution has 1.8, and a normal one has 3.


class Regimes(NamedTuple):
    """The weights, summing to 1, with which the run belongs to each regime."""

    plentiful: jax.Array
    """The weight of training from scratch for at most one epoch."""
    scarce: jax.Array
    """The weight of training from scratch for four epochs or more."""
    unknown: jax.Array
    """The weight of training from scratch when the epochs are not stated."""
    tuned: jax.Array
    """The weight of fine-tuning a model's own weights."""
    adapted: jax.Array
    """The weight of fine-tuning adapters, such as LoRA's, which start at zero."""


class ByRegime(Controller):
    """The rate warms up to 1 / sqrt(horizon), and falls in a straight line to 0."""

    def first_theta(self, key: jax.Array) -> Tree:
        if not self.has_network:
            return {"constants": jnp.zeros((len(signals.ROLES), len(Outputs._fields)), jnp.float32)}
        x = jnp.zeros((1, len(Signals._fields)), jnp.float32)
        return hk.transform(self._network).init(key, x, _no_regime())

    def start(self, tensors: Tensors, moments: jax.Array, facts: Facts) -> Memory:
        mean, size, fourth = moments
        only_adapters = _are_adapters(1 - tensors.is_vector, size) & ~tensors.is_vector.any()
        guess = _looks_trained(tensors, mean, size, fourth) | only_adapters
        stated = jnp.float32(facts.fine_tuning)
        facts = facts._replace(fine_tuning=jnp.where(jnp.isnan(stated), guess, stated))
        return Memory.start(size, facts, _no_regime())

    def plan(
        self, theta: Tree, tensors: Tensors, memory: Memory, sums: Sums, time: Time
    ) -> tuple[Plan, Memory]:
        regimes = _regimes(memory, (1 - tensors.is_vector) * (memory.gradients > 0))
        if self.has_network:
            x = jnp.stack(jnp.broadcast_arrays(*signals.measure(tensors, memory, time)), 1)
            values = hk.transform(self._network).apply(theta, None, x, regimes)
        else:
            values = tensors.roles.T @ theta["constants"]
        o = Outputs(*(values * UNITS).T)
        o = o._replace(log_rate=o.log_rate + _FINE_TUNING_LOG_RATE * regimes.tuned)

        is_over = time.step > time.horizon
        remaining = jnp.minimum(1 - time.progress, jnp.where(is_over, _MOST_AFTER_THE_END, 1))
        warm_up = -jnp.expm1(-time.step / (3 + time.horizon / 100))
        rate = warm_up * remaining * jax.lax.rsqrt(time.horizon)
        return Plan(o, time, rate, remaining, 20 / time.horizon), memory._replace(regimes=regimes)

    def _network(self, x: jax.Array, regimes: Regimes) -> jax.Array:
        """Mixes a linear readout for each regime, which reads the signals and one hidden layer."""
        hidden = jnp.tanh(hk.Linear(self.hidden_size, name="hidden")(x))
        features = jnp.concatenate([x, hidden], -1)
        readout = functools.partial(
            hk.Linear, len(Outputs._fields), with_bias=False, w_init=jnp.zeros
        )
        by_regime = jnp.stack([readout(name=regime)(features) for regime in Regimes._fields], 1)
        return NETWORK_SCALE * jnp.stack(regimes) @ by_regime


def theta_mask(theta: Tree, regimes: Regimes) -> Tree:
    """Marks all of theta but the readouts of the regimes that the run is not in."""
    mask = jax.tree.map(lambda x: jnp.ones(x.shape, bool), theta)
    for regime, share in regimes._asdict().items():
        mask[regime]["w"] &= share > 0
    return mask


def _no_regime() -> Regimes:
    return Regimes(*jnp.zeros(len(Regimes._fields), jnp.float32))


def _regimes(memory: Memory, is_trained_matrix: jax.Array) -> Regimes:
    adapts = jnp.float32(_are_adapters(is_trained_matrix, memory.first_size))
    from_scratch, is_known = 1 - memory.fine_tuning, jnp.float32(memory.epochs > 0)
    scarcity = jnp.log(jnp.clip(memory.epochs, 1, _SCARCE_EPOCHS)) / math.log(_SCARCE_EPOCHS)
    return Regimes(
        plentiful=from_scratch * is_known * (1 - scarcity),
        scarce=from_scratch * is_known * scarcity,
        unknown=from_scratch * (1 - is_known),
        tuned=memory.fine_tuning * (1 - adapts),
        adapted=memory.fine_tuning * adapts,
    )


def _are_adapters(is_counted: ArrayLike, first_size: jax.Array) -> jax.Array:
    """Whether about half of the counted matrices started at zero, or more."""
    return jnp.sum(is_counted, where=first_size == 0) > _LEAST_ZERO_SHARE * jnp.sum(is_counted)


def _looks_trained(
    tensors: Tensors, mean: jax.Array, size: jax.Array, fourth: jax.Array
) -> jax.Array:
    """Whether most vectors vary and most matrices are not uniformly distributed.

    Fresh vectors are constant, except in PyTorch and Equinox, whose fresh matrices are uniform.
    """
    vectors, matrices = tensors.is_vector * (tensors.entries > 1), 1 - tensors.is_vector
    varying = jnp.sum(vectors, where=mean**2 < 0.9999 * size)
    uniform = jnp.sum(matrices, where=fourth < _UNIFORM_KURTOSIS * size**2)
    return (varying > vectors.sum() / 2) & (uniform < matrices.sum() / 2)
