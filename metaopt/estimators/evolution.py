"""Antithetic evolution strategies. They differ only in when they draw noise and how they use it.

A pair runs theta + eps and theta - eps on the same keys. With D the difference of the two sides'
losses over a window, the estimate is D w / (2 sigma^2).
"""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from metaopt import trees
from metaopt.errors import check_flag, check_positive
from metaopt.estimators.base import Clock, Estimate, Estimator, Unroll, blank_state
from metaopt.trees import Tree


class Pair(NamedTuple):
    sides: Tree
    weight: jax.Array
    clock: Clock


class _Tally(NamedTuple):
    difference: jax.Array
    loss: jax.Array
    steps: jax.Array
    done: jax.Array
    diverged: jax.Array


@dataclasses.dataclass(frozen=True)
class _Antithetic(Estimator):
    sigma: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("sigma", self.sigma)

    @abc.abstractmethod
    def _noise(self, fresh: jax.Array, pair: Pair) -> tuple[jax.Array, jax.Array]:
        """This window's eps and w, given a fresh draw."""

    def _carry_over(self, sides: Tree) -> Tree:
        return sides

    def _signal(self, difference: jax.Array) -> jax.Array:
        return difference

    def init(self, unroll: Unroll, theta: Tree, key: jax.Array) -> Pair:
        sides = jax.tree.map(lambda x: jnp.stack([x, x]), blank_state(unroll, theta, key))
        return Pair(sides, jnp.zeros_like(ravel_pytree(theta)[0]), Clock.start(self.stagger, key))

    def step(
        self, unroll: Unroll, theta: Tree, particle: Pair, key: jax.Array
    ) -> tuple[Pair, Estimate]:
        noise_key, init_key, run_key = jax.random.split(key, 3)
        flat, unravel = ravel_pytree(theta)
        fresh = self.sigma * jax.random.normal(noise_key, flat.shape, flat.dtype)
        noise, weight = self._noise(fresh, particle)
        thetas = jax.vmap(unravel)(jnp.stack([flat + noise, flat - noise]))
        # Restarts happen between windows: inside the loop, vmap would run `init` at every step.
        sides = jax.lax.cond(
            particle.clock.restart,
            lambda: jax.vmap(unroll.init, (0, None))(thetas, init_key),
            lambda: particle.sides,
        )
        sides, tally = self._run(unroll, thetas, sides, run_key)
        diverged = tally.diverged.any()
        ended = tally.done | diverged
        gradient = unravel(weight * (self._signal(tally.difference) / (2 * self.sigma**2)))
        pair = Pair(self._carry_over(sides), weight, particle.clock.tick(self.window, ended))
        return pair, Estimate(gradient, tally.loss, tally.steps, ended, diverged)

    def _run(
        self, unroll: Unroll, thetas: Tree, sides: Tree, key: jax.Array
    ) -> tuple[Tree, _Tally]:
        def unfinished(carry: tuple[jax.Array, Tree, _Tally]) -> jax.Array:
            index, _, tally = carry
            if self.whole_episodes:
                return ~tally.done & ~tally.diverged.all()
            return index < self.window

        def advance(carry: tuple[jax.Array, Tree, _Tally]) -> tuple[jax.Array, Tree, _Tally]:
            index, sides, tally = carry
            step_key = jax.random.fold_in(key, index)
            sides, (losses, done, _) = jax.vmap(unroll.step, (0, 0, None))(thetas, sides, step_key)
            diverged = tally.diverged | ~jnp.isfinite(losses)
            sound = jnp.where(diverged, 0.0, losses)
            losses = jnp.where(diverged, sound[::-1] + self.penalty, sound)
            counted = _Tally(
                tally.difference + (losses[0] - losses[1]),
                tally.loss + losses.mean(),
                tally.steps + 1,
                done.any(),
                diverged,
            )
            # The rest of a window in which the episode ended counts for nothing.
            return (
                index + 1,
                sides,
                trees.select(tally.done, tally, trees.cast_like(counted, tally)),
            )

        zero, no = jnp.zeros(()), jnp.array(False)
        start = _Tally(zero, zero, jnp.int32(0), no, jnp.stack([no, no]))
        return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), sides, start))[1:]


@dataclasses.dataclass(frozen=True)
class PES(_Antithetic):
    """Persistent ES (Vicol et al., 2021): new noise each window, w the episode's sum so far."""

    def _noise(self, fresh: jax.Array, pair: Pair) -> tuple[jax.Array, jax.Array]:
        return fresh, jnp.where(pair.clock.restart, fresh, pair.weight + fresh)


@dataclasses.dataclass(frozen=True)
class NRES(_Antithetic):
    """Noise-reuse ES (Li et al., 2023): one draw for the whole episode."""

    def _noise(self, fresh: jax.Array, pair: Pair) -> tuple[jax.Array, jax.Array]:
        noise = jnp.where(pair.clock.restart, fresh, pair.weight)
        return noise, noise


@dataclasses.dataclass(frozen=True)
class TruncatedES(_Antithetic):
    """Both sides start each window from one state, so effects beyond a window go unseen."""

    def _noise(self, fresh: jax.Array, pair: Pair) -> tuple[jax.Array, jax.Array]:
        return fresh, fresh

    def _carry_over(self, sides: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.stack([x[0], x[0]]), sides)


@dataclasses.dataclass(frozen=True)
class FullES(NRES):
    """A whole episode in each call. With `sign`, only which side won counts."""

    sign: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("sign", self.sign)

    @property
    def whole_episodes(self) -> bool:
        return True

    def _signal(self, difference: jax.Array) -> jax.Array:
        return jnp.sign(difference) if self.sign else difference
