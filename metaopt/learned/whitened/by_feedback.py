"""The controller of `closed_loop`, and so of version 3 of the shipped optimizer.

It closes three loops, and one network adjusts every hyperparameter for each tensor and step.

The step size. With g the new gradient, t the step, and sums over the whole model:

    overshoot = 4 g.lag / (the decrease that the last step predicted for its own batch)
    log limit = log limit + 2.2 / (t + 7) clip(2 (0.2 - overshoot), 0, 1)
    rate      = schedule / sqrt(horizon + 1 / limit^2)

Four lags are about the whole way that the weights have come. While the new gradient still points
along that way, the steps have been too short, as in Prodigy (Mishchenko and Defazio, 2024). The
limit starts at a thousandth of the weights. A fresh model lets it grow until the horizon decides
the rate, and does best with steps that overshoot. A trained one stops it early, and a limit that
is still that small also falls again.

The momentum. If successive gradients oppose each other, it lengthens, up to an 80th of the run.

The regularisation. If the gradient falls, or the loss keeps asking for larger weights, the model
may be memorising. Then the rate, the decay and the averaging rise, the more so the more epochs
there are. A fit without noise shows the same, but its gradients also oppose each other.

The schedule falls in a straight line to 0 at the horizon. Past it, or without one, the rate is that
of a run three times as long as the steps so far, and the weights to evaluate are their average.
"""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metaopt._cpu.loops import once
from metaopt._rules.facts import Facts
from metaopt._util.trees import Tree
from metaopt.learned.whitened import signals
from metaopt.learned.whitened.controller import NETWORK_SCALE, UNITS, Controller, Outputs, Plan
from metaopt.learned.whitened.signals import TINY, Feedback, Memory, Signals, Sums, Tensors, Time

_FIRST_LIMIT, _FIRST_LIMIT_OF_FRESH_WEIGHTS, _SMALL_LIMIT = 1e-3, 1e-2, 0.014
_AVERAGE_POWER = 6  # the average weighs step t by t^5, and trails a steady drift by a seventh
_USUAL_ALPHA, _LEAST_ALPHA_BY_HORIZON = 1 / (1 + math.e), 80  # of the momentum
_USUAL_SIZES = 0.04, 4.0  # of a model's matrices, as multiples of their `floor`
_OPEN_HORIZON, _LEAST_OPEN_HORIZON = 3, 100
_REWARMING = 0.2  # as a share of the declared steps
_UNITS = np.hstack([UNITS, [[1, 1]]], dtype=np.float32)  # the last two adjust the limit's growth


class Loops(NamedTuple):
    """The state of the three loops. Each moving average has the alpha of the lag."""

    unit: jax.Array
    """The `Tensors.unit` of this model."""
    log_limit: jax.Array
    """The log of each tensor's limit on the rate."""
    last_decrease: jax.Array
    """The decrease in its own batch's loss that the last step predicted, to first order."""
    trends: jax.Array
    """The moving averages of the model's `Trends`."""
    memorising: jax.Array
    """The evidence of memorising so far, from 0 to 1. It stays when the regularisation hides it."""
    averaged: jax.Array
    """The share of the way to their average at which the weights are evaluated."""


class Trends(NamedTuple):
    """What the loops follow, for the whole model."""

    slope: jax.Array
    """The sum of g.lag."""
    decrease: jax.Array
    """The `last_decrease`."""
    coherence: jax.Array
    """The mean coherence, from -1 to 1. It is negative if successive gradients are opposed."""
    fall: jax.Array
    """The mean of the log of the gradient's usual RMS over its present one."""
    radial_slope: jax.Array
    """The mean radial slope. It is -2 if the loss always asks for larger weights."""


class Evidence(NamedTuple):
    """The network's inputs besides the `Signals`."""

    fine_tuning: ArrayLike
    """The hint: 1 for trained weights, -1 for fresh ones, and 0 if nothing is stated."""
    overshoot: ArrayLike
    """The overshoot, squashed."""
    is_limited: ArrayLike
    """How small the limit still is, from 0 to 1."""
    oscillation: ArrayLike
    """How much successive gradients oppose each other, from 0 to 1."""
    regularisation: ArrayLike
    """The evidence of memorising, weighted by the epochs, from 0 to 1."""


class ByFeedback(Controller):
    """The module's docstring has the equations."""

    def first_theta(self, key: jax.Array) -> Tree:
        if not self.has_network:
            return {"constants": jnp.zeros((len(signals.ROLES), _UNITS.size), jnp.float32)}
        x = jnp.zeros((1, len(Signals._fields + Evidence._fields)), jnp.float32)
        return hk.transform(self._network).init(key, x)

    def start(self, tensors: Tensors, moments: jax.Array, facts: Facts) -> Memory:
        size, zero = moments[1], jnp.zeros((), jnp.float32)
        is_fresh = jnp.float32(facts.fine_tuning) == 0
        limit = jnp.where(is_fresh, _FIRST_LIMIT_OF_FRESH_WEIGHTS, _FIRST_LIMIT)
        log_limit, trends = jnp.full_like(size, jnp.log(limit)), jnp.zeros(5, jnp.float32)
        loops = Loops(_unit(tensors, size), log_limit, zero, trends, zero, zero)
        return Memory.start(size, facts, loops)

    def scaled(self, tensors: Tensors, memory: Memory) -> Tensors:
        return tensors._replace(unit=memory.regimes.unit)

    def plan(
        self, theta: Tree, tensors: Tensors, memory: Memory, sums: Sums, time: Time
    ) -> tuple[Plan, Memory]:
        loops: Loops = memory.regimes
        is_open, (time, schedule) = time.step > time.horizon, _schedule(time)
        alpha = jnp.minimum(_AVERAGE_POWER / (time.step + _AVERAGE_POWER), 0.5)
        x, shares = signals.measure(tensors, memory, time), signals.shares(tensors, memory)
        now = Trends(
            slope=sums.gradient_by_lag.sum(),
            decrease=loops.last_decrease,
            coherence=jnp.clip(shares @ memory.coherence, -1, 1),
            fall=shares @ memory.gradient_fall(tensors),
            radial_slope=jnp.asarray(x.model_radial_slope),
        )
        # Under `vmap`, XLA's GPU compiler fails if it may fuse these sums with their stack.
        averages = loops.trends + alpha * (jnp.stack(list(map(once, now))) - loops.trends)
        trends = Trends(*averages)

        overshoot = jnp.clip(4 * trends.slope / (trends.decrease + TINY**1.5), -1e3, 1e3)
        memorising = _memorising(loops.memorising, trends, time)
        oscillation = _ramp(-trends.coherence, 0, 0.3)
        scarcity = _ramp(jnp.log(signals.epochs(memory)), math.log(2), math.log(8))
        evidence = Evidence(
            fine_tuning=2 * memory.fine_tuning - 1,
            overshoot=jnp.tanh(overshoot / 2),
            is_limited=_ramp(math.log(_SMALL_LIMIT) - loops.log_limit, 0, 0.4),
            oscillation=oscillation,
            regularisation=memorising * scarcity * (1 - oscillation),
        )
        *outputs, log_growth, threshold = self._outputs(theta, tensors, x, evidence)

        # A rate that the schedule has lowered says less about the limit.
        excess = overshoot - threshold
        rises = jnp.clip(2 * schedule * (0.2 - excess), 0, 1)
        falls = _ramp(excess, 0.6, 1.1) * evidence.is_limited * (memory.fine_tuning > 0)
        change = 2.2 / (time.step + 7) * jnp.exp(jnp.minimum(log_growth, 1)) * (rises - falls)
        has_evidence = (trends.decrease > 0) & (sums.gradient_squared > 0)
        log_limit = jnp.minimum(loops.log_limit + jnp.where(has_evidence, change, 0), 0)

        warm_up = -jnp.expm1(-time.step / 2)
        rate = warm_up * schedule * jax.lax.rsqrt(time.horizon + jnp.exp(-2 * log_limit))
        o = _with_the_loops(Outputs(*outputs), evidence, time)
        averaged = jnp.where(is_open, schedule, 0)
        loops = Loops(loops.unit, log_limit, loops.last_decrease, averages, memorising, averaged)
        return Plan(o, time, rate, schedule, alpha), memory._replace(regimes=loops)

    def after_step(self, memory: Memory, feedback: Feedback) -> Memory:
        decrease = jnp.abs(feedback.predicted_decrease) @ jnp.sqrt(memory.power + TINY)
        return memory._replace(regimes=memory.regimes._replace(last_decrease=decrease))

    def _outputs(self, theta: Tree, tensors: Tensors, x: Signals, evidence: Evidence) -> jax.Array:
        if not self.has_network:
            return (tensors.roles.T @ theta["constants"] * _UNITS).T
        # Once a model has memorised its data, its coherence has no bound.
        x = x._replace(coherence=jnp.tanh(x.coherence), model_coherence=jnp.tanh(x.model_coherence))
        inputs = jnp.stack(jnp.broadcast_arrays(*x, *evidence), 1)
        return (hk.transform(self._network).apply(theta, None, inputs) * _UNITS).T

    def _network(self, x: jax.Array) -> jax.Array:
        """A linear readout reads the inputs and one hidden layer."""
        hidden = jnp.tanh(hk.Linear(self.hidden_size, name="hidden")(x))
        readout = hk.Linear(_UNITS.size, with_bias=False, w_init=jnp.zeros, name="readout")
        return NETWORK_SCALE * readout(jnp.concatenate([x, hidden], -1))


def _ramp(x: jax.Array, low: float, high: float) -> jax.Array:
    """Rises in a straight line from 0 at `low` to 1 at `high`."""
    return jnp.clip((x - low) / (high - low), 0, 1)


def _unit(tensors: Tensors, size: jax.Array) -> jax.Array:
    """Returns the factor that brings the floors within the usual range of the matrices' sizes."""
    counts = (1 - tensors.is_vector - tensors.roles[signals.ROLES.index("embedding")]) * (size > 0)
    logs = jnp.log(jnp.where(size > 0, size / tensors.floor, 1))
    typical = jnp.exp(counts @ logs / jnp.maximum(counts.sum(), 1))
    return typical / jnp.clip(typical, *_USUAL_SIZES)


def _schedule(time: Time) -> tuple[Time, jax.Array]:
    """Returns the time as the controller sees it, and the schedule's factor on the rate.

    Past the horizon the rate returns slowly, so that a few steps too many do no harm.
    """
    is_open, horizon = time.step > time.horizon, time.horizon
    rewarmed = jnp.minimum((time.step - horizon) / (_REWARMING * horizon), 1)
    seen = Time(
        time.step,
        jnp.where(is_open, 1 / _OPEN_HORIZON, time.progress),
        jnp.where(is_open, _OPEN_HORIZON * time.step + _LEAST_OPEN_HORIZON, horizon),
    )
    return seen, jnp.where(is_open, rewarmed, 1 - time.progress)


def _memorising(so_far: jax.Array, trends: Trends, time: Time) -> jax.Array:
    """Raises the evidence over a thirtieth of the run. At first, every run's gradient falls."""
    signs = jnp.maximum(_ramp(trends.fall, 0, 0.1), _ramp(-trends.radial_slope, 1.5, 1.7))
    signs *= _ramp(trends.coherence, -0.15, -0.05) * (time.step > 5 + 0.03 * time.horizon)
    return so_far + jnp.minimum(30 / time.horizon, 0.2) * jax.nn.relu(signs - so_far)


def _with_the_loops(o: Outputs, evidence: Evidence, time: Time) -> Outputs:
    """Adds to the network's outputs what the loops ask for."""
    longest = jnp.minimum(jnp.log(_LEAST_ALPHA_BY_HORIZON / time.horizon / _USUAL_ALPHA), 0)
    momentum_alpha = o.momentum_alpha + evidence.oscillation * longest
    # A longer momentum is a shorter vector, which the newest gradient would outweigh. And its steps
    # agree for longer, so each must be shorter.
    over_usual = jax.nn.sigmoid(momentum_alpha - 1) / _USUAL_ALPHA
    # A small limit means trained weights, which larger steps would overwrite.
    strength = jnp.multiply(evidence.regularisation, 1 - evidence.is_limited)
    usual_decay = jnp.clip(0.7 + 0.25 * jnp.log(time.horizon / 1000), 0, 0.8)
    return o._replace(
        momentum_alpha=momentum_alpha,
        nesterov=(1 + o.nesterov) * over_usual - 1,
        log_rate=o.log_rate + 0.2 * jnp.log(over_usual) + 0.9 * strength,
        decay=o.decay + usual_decay + 2.5 * strength,
        averaging=o.averaging + 1.5 * strength,
        post_whitening=o.post_whitening + 0.4 - 1.5 * strength,
    )
