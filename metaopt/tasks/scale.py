"""Puts a loss of unknown size and sign on the common scale."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._run.inner import train_step
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState, Scalar
from metaopt.tasks.base import Task

_PROBE_RATES = (1e-4, 1e-3, 1e-2, 1e-1)
_PROBE_STEPS = 40
_LOG_RANGE = 1e-6
_LEAST_DROP_FOR_LOG = 0.05


def calibrate(task: Task) -> Callable[[jax.Array], jax.Array]:
    """A rising function of the loss that is 0 at the start, whatever the loss's units.

    A few short Adam runs show how the loss moves. One that falls towards zero gets its log.
    One that is negative, or sits on a large offset, is measured in units of the fall.
    """
    losses = np.asarray(jax.jit(lambda data: _probe(task, data))(task.data), np.float64)
    start = float(losses[0, 0])
    late = losses[:, -_PROBE_STEPS // 4 :].mean(1)
    best = float(np.min(late, initial=start, where=np.isfinite(late)))
    drop = start - best or abs(start) or 1.0
    if best >= 0 and start > 0 and drop >= _LEAST_DROP_FOR_LOG * start:
        # asinh is the log down to a millionth of the start, and stays finite through zero.
        offset = float(np.arcsinh(1 / _LOG_RANGE))
        return lambda loss: jnp.arcsinh(jnp.float32(loss) / start / _LOG_RANGE) - offset
    return lambda loss: jnp.arcsinh((jnp.float32(loss) - start) / drop)


@dataclasses.dataclass
class _Adam(Optimizer):
    rate: jax.Array

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        conjugate = optax.stateless(lambda grad, _: jax.tree.map(jnp.conj, grad))
        scale = optax.stateless(lambda steps, _: optax.tree.scale(-self.rate, steps))
        return optax.chain(conjugate, optax.scale_by_adam(eps=1e-20), scale)

    def as_optax(self, *_: object, **__: object) -> optax.GradientTransformationExtraArgs:
        """In the parameters' own dtype, since stored runs depend on the scale that this finds."""
        return optax.with_extra_args_support(self.rule(None))


def _probe(task: Task, data: Tree) -> jax.Array:
    """The losses, by rate and step."""
    keys = jax.random.split(jax.random.key(0), _PROBE_STEPS + 1)
    weights = task.init(keys[0])

    def run(rate: jax.Array) -> jax.Array:
        def step(state: OptState, key: jax.Array) -> tuple[OptState, jax.Array]:
            return train_step(task, _Adam(rate), state, data, jnp.stack([key] * 3))

        return jax.lax.scan(step, _Adam(rate).init(*weights), keys[1:])[1]

    return jax.lax.map(run, jnp.array(_PROBE_RATES, jnp.float32))
