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

from metaopt._cpu import loops
from metaopt._util import trees
from metaopt._util.control import anywhere
from metaopt._util.errors import check_flag, check_positive
from metaopt._util.trees import Tree
from metaopt.estimators.base import Clock, Estimate, Estimator, Unroll


class Pair(NamedTuple):
    sides: Tree
    """Both states, packed: each leaf would add kernels to compile to every loop around it."""
    weight: jax.Array
    clock: Clock


class _Tally(NamedTuple):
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
        shapes = jax.eval_shape(lambda: trees.pack(unroll.init(theta, key)))
        sides = jax.tree.map(lambda x: jnp.zeros((2, *x.shape), x.dtype), shapes)
        return Pair(sides, jnp.zeros_like(ravel_pytree(theta)[0]), Clock.start(self.stagger, key))

    def step(
        self, unroll: Unroll, theta: Tree, particle: Pair, key: jax.Array
    ) -> tuple[Pair, Estimate]:
        noise_key, init_key, run_key = jax.random.split(key, 3)
        flat, unravel = ravel_pytree(theta)
        fresh = self.sigma * jax.random.normal(noise_key, flat.shape, flat.dtype)
        noise, weight = self._noise(fresh, particle)
        thetas = jnp.stack([flat + noise, flat - noise])
        init = jax.jit(unroll.init)  # so that it is traced once

        def run_side(flat_theta: jax.Array, packed: Tree) -> tuple[Tree, _Tally]:
            theta = unravel(flat_theta)
            shapes = init.eval_shape(theta, init_key)
            # Restarts happen between windows: inside the loop, vmap would run `init` at every step.
            state = jax.lax.cond(
                particle.clock.restart,
                lambda: init(theta, init_key),
                lambda: trees.unpack(packed, shapes),
            )
            state, tally = self._run(unroll, theta, state, run_key)
            return trees.pack(state), tally

        sides, tally = loops.map_instances(run_side, thetas, particle.sides)
        steps, diverged = tally.steps.max(), tally.diverged.any()
        sound = jnp.where(tally.diverged, 0.0, tally.loss)
        losses = jnp.where(tally.diverged, sound[::-1] + self.penalty * steps, sound)
        gradient = unravel(weight * (self._signal(losses[0] - losses[1]) / (2 * self.sigma**2)))
        ended = tally.done.any() | diverged
        pair = Pair(self._carry_over(sides), weight, particle.clock.tick(self.window, ended))
        return pair, Estimate(gradient, losses.mean(), steps, ended, diverged)

    def _run(self, unroll: Unroll, theta: Tree, state: Tree, key: jax.Array) -> tuple[Tree, _Tally]:
        def unfinished(carry: tuple[jax.Array, Tree, _Tally]) -> jax.Array:
            index, _, tally = carry
            is_live = anywhere(~tally.done & ~tally.diverged)
            return is_live if self.whole_episodes else is_live & (index < self.window)

        def advance(carry: tuple[jax.Array, Tree, _Tally]) -> tuple[jax.Array, Tree, _Tally]:
            index, state, tally = carry
            state, (loss, done, _) = unroll.step(theta, state, jax.random.fold_in(key, index))
            counted = _Tally(tally.loss + loss, tally.steps + 1, done, ~jnp.isfinite(loss))
            # Under vmap the loop goes on for the others, and those steps count for nothing.
            is_over = tally.done | tally.diverged
            return index + 1, state, trees.select(is_over, tally, trees.cast_like(counted, tally))

        start = _Tally(jnp.zeros(()), jnp.int32(0), jnp.array(False), jnp.array(False))
        return jax.lax.while_loop(unfinished, advance, (jnp.int32(0), state, start))[1:]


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
