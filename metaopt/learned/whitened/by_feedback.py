"""The controller of `closed_loop`, and so of version 3 of the shipped optimizer.

It closes four loops, and one network adjusts every hyperparameter for each tensor and step.

- `limit.py` finds the model's step size.
- A tensor whose own steps overshoot takes shorter ones.
- If successive gradients oppose each other, the momentum lengthens, up to an 80th of the run.
- `memorising.py` finds how much to regularise. Fresh weights then get a higher rate, more decay
  and a pull towards their average. Trained weights get only the pull, which forgets nothing.

The schedule falls in a straight line to 0 at the horizon. Past it, or without one, the rate is that
of a run six times as long as the steps so far, and the rule is schedule-free (Defazio et al.,
2024): the trained weights lie between the fast ones and their average, which is evaluated.
"""

import math
from typing import ClassVar, NamedTuple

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
from metaopt.learned.whitened.limit import Limit
from metaopt.learned.whitened.memorising import Memorising, Signs
from metaopt.learned.whitened.rule import Hyperparameters
from metaopt.learned.whitened.signals import (
    TINY,
    Feedback,
    Memory,
    Signals,
    Sums,
    Tensors,
    Time,
    ramp,
)

_AVERAGE_POWER = 6  # the average weighs step t by t^5, and trails a steady drift by a seventh
_USUAL_ALPHA, _LEAST_ALPHA_BY_HORIZON = 1 / (1 + math.e), 80  # of the momentum
_USUAL_SIZES = 0.04, 4.0  # of a model's matrices, as multiples of their `floor`
_OPEN_HORIZON, _LEAST_OPEN_HORIZON, _OPEN_PROGRESS = 6, 100, 1 / 3
_SHORT_HORIZON = 200
_WARM_UP, _REWARMING = 0.02, 0.2  # as shares of the declared steps
_INTERPOLATION = 0.55  # the beta of the schedule-free form


class Loops(NamedTuple):
    """The state of the loops."""

    unit: jax.Array
    """The `Tensors.unit` of this model."""
    limit: Limit
    """The limit on the rate."""
    last_decrease: jax.Array
    """The decrease in its own batch's loss that the last step predicted, to first order."""
    trends: jax.Array
    """The moving averages of the model's `Trends`, with the alpha of the lag."""
    memorising: Memorising
    """The evidence of memorising."""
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
    radial_slope: jax.Array
    """The mean radial slope. It is -2 if the loss always asks for larger weights."""


class Evidence(NamedTuple):
    """What the loops have found. These are the network's inputs besides the `Signals`."""

    overshoot: ArrayLike
    """The overshoot, squashed."""
    is_trained: ArrayLike
    """How surely the weights count as trained, from 0 to 1."""
    oscillation: ArrayLike
    """How much successive gradients oppose each other, from 0 to 1."""
    is_exact: ArrayLike
    """How nearly the gradients are free of noise, from 0 to 1."""
    regularisation: ArrayLike
    """How much to regularise, from 0 to 1."""


class ByFeedback(Controller):
    """The module's docstring describes the loops."""

    most_averaging: ClassVar[float] = 4

    def first_theta(self, key: jax.Array) -> Tree:
        if not self.has_network:
            return {"constants": jnp.zeros((len(signals.ROLES), UNITS.size), jnp.float32)}
        x = jnp.zeros((1, len(Signals._fields + Evidence._fields)), jnp.float32)
        return hk.transform(self._network).init(key, x)

    def start(self, tensors: Tensors, moments: jax.Array, facts: Facts) -> Memory:
        size, zero = moments[1], jnp.zeros((), jnp.float32)
        limit = Limit.start(tensors, jnp.float32(facts.fine_tuning))
        trends = jnp.zeros(len(Trends._fields), jnp.float32)
        loops = Loops(_unit(tensors, size), limit, zero, trends, Memorising.start(), zero)
        return Memory.start(size, facts, loops)

    def scaled(self, tensors: Tensors, memory: Memory) -> Tensors:
        return tensors._replace(unit=memory.regimes.unit)

    def plan(
        self, theta: Tree, tensors: Tensors, memory: Memory, sums: Sums, time: Time
    ) -> tuple[Plan, Memory]:
        is_open, (time, schedule) = time.step > time.horizon, _schedule(time)
        alpha = jnp.minimum(_AVERAGE_POWER / (time.step + _AVERAGE_POWER), 0.5)
        x = signals.measure(tensors, memory, time)
        loops, evidence = _followed(tensors, memory, sums, x, time, schedule, alpha)
        # Without noise there is nothing to average away, and an average only trails the fit.
        averaged = jnp.where(is_open, schedule, 0) * (1 - evidence.is_exact)

        o = _with_the_loops(self._outputs(theta, tensors, x, evidence), x, evidence, time, averaged)
        o = _by_length(o, evidence, jnp.where(is_open, 1, time.horizon))
        o = _by_shape(o, tensors, 1 - jnp.asarray(evidence.is_exact))
        log_limit = loops.limit.present + evidence.regularisation * (1 - evidence.is_trained)
        # The limit's growth is a warm-up. Weights that are stated to be fresh skip most of that.
        warm_up = -jnp.expm1(-time.step / (2 + (memory.fine_tuning == 0) * _WARM_UP * time.horizon))
        rate = warm_up * schedule * jax.lax.rsqrt(time.horizon + jnp.exp(-2 * log_limit))
        memory = memory._replace(regimes=loops._replace(averaged=averaged))
        return Plan(o, time, rate, schedule, alpha), memory

    def hyperparameters(
        self, plan: Plan, tensors: Tensors, memory: Memory, step_size: float, weight_decay: float
    ) -> Hyperparameters:
        """Takes the schedule-free step in terms of the trained weights y = (1 - beta) z + beta x.

        The fast weights z are never stored. The lag is y - x, so y takes a share of the step of z,
        and moves on away from the average x.
        """
        h = super().hyperparameters(plan, tensors, memory, step_size, weight_decay)
        beta = _INTERPOLATION * memory.regimes.averaged
        share = 1 - beta * (1 - h.lag_alpha)
        return h._replace(
            length=share * h.length,
            decay=share * h.decay,
            averaging=h.averaging - beta / (1 - beta) * h.lag_alpha,
            lag_alpha=h.lag_alpha / share,
        )

    def after_step(self, memory: Memory, feedback: Feedback) -> Memory:
        decrease = jnp.abs(feedback.predicted_decrease) @ jnp.sqrt(memory.power + TINY)
        return memory._replace(regimes=memory.regimes._replace(last_decrease=decrease))

    def _outputs(self, theta: Tree, tensors: Tensors, x: Signals, evidence: Evidence) -> Outputs:
        if not self.has_network:
            return Outputs(*(tensors.roles.T @ theta["constants"] * UNITS).T)
        # Once a model has memorised its data, its coherence has no bound.
        x = x._replace(coherence=jnp.tanh(x.coherence), model_coherence=jnp.tanh(x.model_coherence))
        inputs = jnp.stack(jnp.broadcast_arrays(*x, *evidence), 1)
        return Outputs(*(hk.transform(self._network).apply(theta, None, inputs) * UNITS).T)

    def _network(self, x: jax.Array) -> jax.Array:
        """A linear readout reads the inputs and one hidden layer."""
        hidden = jnp.tanh(hk.Linear(self.hidden_size, name="hidden")(x))
        readout = hk.Linear(UNITS.size, with_bias=False, w_init=jnp.zeros, name="readout")
        return NETWORK_SCALE * readout(jnp.concatenate([x, hidden], -1))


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
        jnp.where(is_open, _OPEN_PROGRESS, time.progress),
        jnp.where(is_open, _OPEN_HORIZON * time.step + _LEAST_OPEN_HORIZON, horizon),
    )
    return seen, jnp.where(is_open, rewarmed, 1 - time.progress)


def _followed(
    tensors: Tensors,
    memory: Memory,
    sums: Sums,
    x: Signals,
    time: Time,
    schedule: jax.Array,
    alpha: jax.Array,
) -> tuple[Loops, Evidence]:
    """Moves the loops by what the new gradient shows."""
    loops: Loops = memory.regimes
    shares = signals.shares(tensors, memory)
    now = Trends(
        slope=sums.gradient_by_lag.sum(),
        decrease=loops.last_decrease,
        coherence=jnp.clip(shares @ memory.coherence, -1, 1),
        radial_slope=jnp.asarray(x.model_radial_slope),
    )
    # Under `vmap`, XLA's GPU compiler fails if it may fuse these sums with their stack.
    averages = loops.trends + alpha * (jnp.stack(list(map(once, now))) - loops.trends)
    trends = Trends(*averages)

    overshoot = jnp.clip(4 * trends.slope / (trends.decrease + TINY**1.5), -1e3, 1e3)
    has_evidence = (trends.decrease > 0) & (sums.gradient_squared.sum() > 0)
    moved = loops.limit.moved(overshoot, time.step, schedule)
    limit = jax.tree.map(lambda new, old: jnp.where(has_evidence, new, old), moved, loops.limit)

    level = loops.memorising.level
    level_alpha = jnp.maximum(alpha, 1 / jnp.maximum(memory.gradients.max(), 1))
    level += level_alpha * (shares @ memory.log_power(tensors) / 2 - level)
    growth = shares @ jnp.asarray(x.growth)
    signs = Signs(trends.radial_slope, trends.coherence, growth, overshoot, limit.is_small)
    memorising = loops.memorising.after(level, signs, time)
    parameters = jnp.where(memory.gradients > 0, tensors.entries, 0).sum()

    return loops._replace(limit=limit, trends=averages, memorising=memorising), Evidence(
        overshoot=jnp.tanh(overshoot / 2),
        is_trained=limit.is_small,
        oscillation=ramp(-trends.coherence, 0.1, 0.35),
        is_exact=ramp(-trends.coherence, 0.4, 0.9),
        regularisation=memorising.regularisation(memory.epochs, parameters / time.horizon),
    )


def _with_the_loops(
    o: Outputs, x: Signals, evidence: Evidence, time: Time, averaged: jax.Array
) -> Outputs:
    """Adds to the network's outputs what the loops ask for."""
    _, is_trained, oscillation, is_exact, regularisation = map(jnp.asarray, evidence)
    longest = jnp.minimum(jnp.log(_LEAST_ALPHA_BY_HORIZON / time.horizon / _USUAL_ALPHA), 0)
    momentum_alpha = o.momentum_alpha + oscillation * longest
    # A longer momentum is a shorter vector, which the newest gradient would outweigh. And without
    # noise its steps agree for longer, so each must be shorter.
    shortened = jax.nn.sigmoid(momentum_alpha - 1) / jax.nn.sigmoid(o.momentum_alpha - 1)
    own_slope, model_slope = jnp.asarray(x.lag_slope), jnp.asarray(x.model_lag_slope)
    too_far = 0.4 * (own_slope - model_slope) + 0.25 * (1 - oscillation) * (model_slope - 1)
    of_fresh = regularisation * (1 - is_trained)
    # Where nothing calls for caution, it pays to look ahead.
    boldness = (1 - oscillation) * (1 - regularisation)
    usual_decay = jnp.clip(0.7 + 0.25 * jnp.log(time.horizon / 1000), 0, 0.8) - 0.7 * averaged
    pull = 2.5 * regularisation + 0.5 * of_fresh - 0.12 * boldness * (1 - averaged)
    return o._replace(
        log_rate=o.log_rate - too_far + 0.2 * is_exact * jnp.log(shortened) + 0.9 * of_fresh,
        decay=o.decay + usual_decay + 2.5 * of_fresh,
        momentum_alpha=momentum_alpha,
        nesterov=(1 + o.nesterov + 0.6 * boldness) * shortened - 1,
        averaging=o.averaging + pull,
        damping=o.damping + 1.5 * regularisation,
        post_whitening=o.post_whitening + 0.6 - 1.5 * of_fresh,
    )


def _by_length(o: Outputs, evidence: Evidence, horizon: jax.Array) -> Outputs:
    """Raises the rate of a long run from scratch. The best rate falls as horizon^-0.35, not ^-0.5.

    The exponent is that of the Marin project's fit. Regularisation has raised the rate already.
    """
    raised = jnp.clip(0.15 * jnp.log(horizon / _SHORT_HORIZON), 0, 0.5)
    applies = (1 - jnp.asarray(evidence.is_trained)) * (1 - jnp.asarray(evidence.regularisation))
    return o._replace(log_rate=o.log_rate + applies * raised)


def _by_shape(o: Outputs, tensors: Tensors, is_noisy: jax.Array) -> Outputs:
    """Whitens less in a head or a thin matrix, such as LoRA's. Their weak directions hold noise."""
    is_hidden, is_head = (tensors.roles[signals.ROLES.index(r)] for r in ("matrix", "head"))
    is_thin = is_hidden * (abs(np.log(tensors.inputs / tensors.outputs)) > math.log(12))
    return o._replace(
        damping=o.damping + 2 * is_noisy * is_head,
        post_whitening=o.post_whitening - 2 * is_noisy * is_thin,
    )
