"""Puts a loss of unknown size and sign on the common scale."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._run.inner import train_step
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState, Scalar
from metaopt.tasks.base import Task, TaskFamily

_PROBE_RATES = (1e-4, 1e-3, 1e-2, 1e-1)
_PROBE_STEPS = 40
_LOG_RANGE = 1e-6
_LEAST_DROP_FOR_LOG = 0.05


Scale = Callable[[jax.Array], jax.Array]
"""A rising function of the loss, which is finite for every finite loss."""


class _Probe(NamedTuple):
    """What a few short runs of Adam show of a loss."""

    start: float
    """The first loss."""
    drop: float
    """How far the loss fell in the best of the runs."""
    suits_log: bool
    """Whether the loss was never negative, and fell by a fair share of its size."""

    def in_units_of_the_drop(self, loss: jax.Array) -> jax.Array:
        return jnp.arcsinh((jnp.float32(loss) - self.start) / self.drop)


def calibrate(task: Task) -> Scale:
    """Finds a scale on which the loss starts at 0, whatever its units.

    A loss that falls towards zero gets its log. One that is ever negative, or that sits on a large
    offset, is measured in units of its fall.
    """
    probe = _probe(task, task.data)
    if not probe.suits_log:
        return probe.in_units_of_the_drop
    # asinh is the log down to a millionth of the start, and stays finite through zero.
    offset = float(np.arcsinh(1 / _LOG_RANGE))
    return lambda loss: jnp.arcsinh(jnp.float32(loss) / probe.start / _LOG_RANGE) - offset


def in_place_of_the_log(family: TaskFamily) -> Scale | None:
    """Finds a scale for a family whose `normalize` is a log that does not suit its loss."""
    task = family.representative()
    if np.isfinite(task.normalize(jnp.float32(-1))):
        return None
    probe = _probe(task, family.data)
    return None if probe.suits_log else probe.in_units_of_the_drop


def of_any_sign(normalize: Scale, loss: jax.Array) -> jax.Array:
    """Applies `normalize`. Where that is not defined below zero, it is mirrored about zero."""
    mirrored = jnp.isnan(normalize(jnp.float32(-1))) & (loss < 0)
    score = normalize(jnp.where(mirrored, -loss, loss))
    return jnp.where(mirrored, 2 * normalize(jnp.zeros_like(loss)) - score, score)


def _probe(task: Task, data: Tree) -> _Probe:
    losses = np.asarray(jax.jit(lambda data: _losses(task, data))(data), np.float64)
    start = float(losses[0, 0])
    late = losses[:, -_PROBE_STEPS // 4 :].mean(1)
    best = float(np.min(late, initial=start, where=np.isfinite(late)))
    drop = start - best or abs(start) or 1.0
    is_positive = start > 0 and not (losses < 0).any()
    return _Probe(start, drop, suits_log=is_positive and drop >= _LEAST_DROP_FOR_LOG * start)


@dataclasses.dataclass
class _Adam(Optimizer):
    rate: jax.Array

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        conjugate = optax.stateless(lambda grad, _: jax.tree.map(jnp.conj, grad))
        scale = optax.stateless(lambda steps, _: optax.tree.scale(-self.rate, steps))
        return optax.chain(conjugate, optax.scale_by_adam(eps=1e-20), scale)

    def as_optax(self, *_: object, **__: object) -> optax.GradientTransformationExtraArgs:
        """It keeps the parameters' dtype, since stored runs depend on the scale that it finds."""
        return optax.with_extra_args_support(self.rule(None))


def _losses(task: Task, data: Tree) -> jax.Array:
    """Returns the losses of the short runs, by rate and step."""
    keys = jax.random.split(jax.random.key(0), _PROBE_STEPS + 1)
    weights = task.init(keys[0])

    def run(rate: jax.Array) -> jax.Array:
        def step(state: OptState, key: jax.Array) -> tuple[OptState, jax.Array]:
            return train_step(task, _Adam(rate), state, data, jnp.stack([key] * 3))

        return jax.lax.scan(step, _Adam(rate).init(*weights), keys[1:])[1]

    return jax.lax.map(run, jnp.array(_PROBE_RATES, jnp.float32))
