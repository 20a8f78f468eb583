"""Antithetic evolution strategies. They differ only in when they draw noise and how they use it.

A pair runs theta + eps and theta - eps on the same keys. With D the difference of the two sides'
losses over a window, the estimate is D w / (2 sigma^2).
"""

import abc
import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from metaopt._cpu import loops, repeat, skip
from metaopt._util import trees
from metaopt._util.control import anywhere
from metaopt._util.errors import check_count, check_flag, check_positive
from metaopt._util.packed import Packed
from metaopt._util.trees import Tree
from metaopt.estimators.base import Clock, Estimate, Estimator, Unroll


class Pair(NamedTuple):
    """A particle: two runs, at theta + eps and at theta - eps."""

    sides: Packed
    """The states of both runs."""
    weight: jax.Array
    """The w of the estimate, as one vector."""
    clock: Clock
    """It says when the next episode starts."""


class _Side(NamedTuple):
    """One run, part of the way through a window."""

    state: Tree
    """The unroll's state."""
    tally: "_Tally"
    """What the window has added up so far."""


class _Tally(NamedTuple):
    """A window so far, up to the step at which the episode was done or diverged."""

    loss: jax.Array
    """The sum of the losses."""
    steps: jax.Array
    """The number of steps that count."""
    done: jax.Array
    """Whether the episode has reached its end."""
    diverged: jax.Array
    """Whether a loss was not finite."""


@dataclasses.dataclass(frozen=True)
class _Antithetic(Estimator):
    sigma: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("sigma", self.sigma)

    @property
    def _most_steps(self) -> int | None:
        return self.window

    @abc.abstractmethod
    def _noise(self, fresh: jax.Array, pair: Pair) -> tuple[jax.Array, jax.Array]:
        """Returns this window's eps and w, given a fresh draw."""

    def _carry_over(self, sides: Packed) -> Packed:
        return sides

    def _signal(self, difference: jax.Array) -> jax.Array:
        return difference

    def init(self, unroll: Unroll, theta: Tree, key: jax.Array) -> Pair:
        shapes = jax.eval_shape(lambda: Packed.of(unroll.init(theta, key)))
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
        mask = unroll.theta_mask

        def run_side(flat_theta: jax.Array, packed: Packed) -> tuple[Packed, _Tally, Tree]:
            theta = unravel(flat_theta)
            shapes = init.eval_shape(theta, init_key)
            # Restarts happen between windows: inside the loop, vmap would run `init` at every step.
            state = jax.lax.cond(
                particle.clock.restart,
                lambda: init(theta, init_key),
                lambda: packed.unpack(shapes),
            )
            state, tally = self._run(unroll, theta, state, run_key)
            return Packed.of(state), tally, mask and ravel_pytree(mask(theta, state))[0]

        sides, tally, is_read = loops.map_instances(
            run_side, thetas, particle.sides, at_once=unroll.runs_at_once
        )
        steps, diverged = tally.steps.max(), tally.diverged.any()
        sound = jnp.where(tally.diverged, 0.0, tally.loss)
        losses = jnp.where(tally.diverged, sound[::-1] + self.penalty * steps, sound)
        used = jnp.where(is_read.any(0), weight, 0) if mask else weight
        gradient = unravel(used * (self._signal(losses[0] - losses[1]) / (2 * self.sigma**2)))
        ended = tally.done.any() | diverged
        pair = Pair(self._carry_over(sides), weight, particle.clock.tick(self.window, ended))
        return pair, Estimate(gradient, losses.mean(), steps, ended, diverged)

    def _run(self, unroll: Unroll, theta: Tree, state: Tree, key: jax.Array) -> _Side:
        """Runs one side through a window."""
        step, end_loss = unroll.step_without_end_loss or unroll.step, unroll.end_loss

        def is_live(side: _Side) -> jax.Array:
            return ~side.tally.done & ~side.tally.diverged

        def advance(index: repeat.Count, side: _Side) -> _Side:
            state, (loss, done, _) = step(theta, side.state, jax.random.fold_in(key, index))
            if end_loss:
                state = trees.select(is_live(side) & ~done, state, side.state)
            tally = side.tally
            counted = _Tally(tally.loss + loss, tally.steps + 1, done, ~jnp.isfinite(loss))
            # The loop may go on past the episode's end, and those steps count for nothing.
            return _Side(state, trees.select(is_live(side), trees.cast_like(counted, tally), tally))

        start = _Side(state, _Tally(jnp.zeros(()), jnp.int32(0), jnp.bool(False), jnp.bool(False)))
        end = repeat.up_to(self._most_steps, advance, start, lambda side: anywhere(is_live(side)))
        if not end_loss:
            return end
        state, tally = end
        loss = skip.unless(tally.done, lambda x: x + end_loss(theta, state, key), tally.loss)
        return _Side(state, tally._replace(loss=loss, diverged=~jnp.isfinite(loss)))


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

    @property
    def truncated(self) -> bool:
        return True

    def _noise(self, fresh: jax.Array, pair: Pair) -> tuple[jax.Array, jax.Array]:
        return fresh, fresh

    def _carry_over(self, sides: Packed) -> Packed:
        return jax.tree.map(lambda x: jnp.stack([x[0], x[0]]), sides)


@dataclasses.dataclass(frozen=True)
class FullES(NRES):
    """A whole episode in each call. With `sign`, only which side won counts."""

    sign: bool = False
    # Not in the repr, by which a recipe records an estimator.
    max_steps: int | None = dataclasses.field(default=None, repr=False)
    """No episode is longer. Without it, a GPU asks the host at every step whether to go on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("sign", self.sign)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    def for_episodes_up_to(self, steps: int) -> Self:
        return dataclasses.replace(self, window=steps, max_steps=steps)

    @property
    def _most_steps(self) -> int | None:
        return self.max_steps

    @property
    def whole_episodes(self) -> bool:
        return True

    def _signal(self, difference: jax.Array) -> jax.Array:
        return jnp.sign(difference) if self.sign else difference
