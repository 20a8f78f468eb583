"""Meta-gradients by differentiating through the unroll."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from metaopt._cpu import skip
from metaopt._util import trees
from metaopt._util.errors import check_flag
from metaopt._util.trees import Tree
from metaopt.estimators.base import Clock, Estimate, Estimator, Unroll, blank_state

_Carry = tuple[Tree, jax.Array]
"""A state, and whether its episode has ended."""


class Particle(NamedTuple):
    """A particle: one run, at theta itself."""

    state: Tree
    """The unroll's state."""
    clock: Clock
    """It says when the next episode starts."""


@dataclasses.dataclass(frozen=True)
class Backprop(Estimator):
    """Differentiates a window, rematerialising each step so that only states are kept.

    With `whole`, each call starts an episode, and `window` must cover the longest one.
    A diverged particle has no gradient to give: it is counted and restarted.
    """

    whole: bool = False

    runs_per_particle = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("whole", self.whole)

    @property
    def whole_episodes(self) -> bool:
        return self.whole

    @property
    def truncated(self) -> bool:
        return not self.whole

    def init(self, unroll: Unroll, theta: Tree, key: jax.Array) -> Particle:
        return Particle(blank_state(unroll, theta, key), Clock.start(self.stagger, key))

    def step(
        self, unroll: Unroll, theta: Tree, particle: Particle, key: jax.Array
    ) -> tuple[Particle, Estimate]:
        init_key, run_key = jax.random.split(key)
        step, end_loss = unroll.step_without_end_loss or unroll.step, unroll.end_loss

        def window_loss(theta: Tree) -> tuple[jax.Array, tuple[Tree, jax.Array, jax.Array]]:
            @jax.checkpoint
            def advance(
                carry: _Carry, step_key: jax.Array
            ) -> tuple[_Carry, tuple[jax.Array, jax.Array]]:
                state, ended = carry
                new_state, (loss, done, _) = step(theta, state, step_key)
                # Held at the end, so that steps past it cannot overflow and poison the gradient.
                state = trees.select(ended | done, state, new_state)
                return (state, ended | done), (jnp.where(ended, 0.0, loss), ~ended)

            state = jax.lax.cond(
                particle.clock.restart, lambda: unroll.init(theta, init_key), lambda: particle.state
            )
            keys = jax.random.split(run_key, self.window)
            (state, done), (losses, live) = jax.lax.scan(advance, (state, jnp.array(False)), keys)
            loss = losses.sum()
            if end_loss:
                loss = skip.unless(done, lambda x: x + end_loss(theta, state, run_key), loss)
            return loss, (state, done, live.sum())

        (loss, (state, done, steps)), gradient = jax.value_and_grad(window_loss, has_aux=True)(
            theta
        )
        diverged = ~(jnp.isfinite(loss) & jnp.isfinite(ravel_pytree(gradient)[0]).all())
        gradient = trees.select(diverged, trees.zeros(gradient), gradient)
        loss = jnp.where(diverged, self.penalty * steps, loss)
        ended = done | diverged | self.whole
        moved = Particle(state, particle.clock.tick(self.window, ended))
        return moved, Estimate(gradient, loss, steps, ended, diverged)
