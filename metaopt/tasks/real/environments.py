"""The environments of the reinforcement-learning tasks. Each function handles one episode."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np


class Environment(Protocol):
    """What `PolicyGradient` needs of an environment."""

    name: str
    """The name under which it is listed."""
    about: str
    """The goal, in words."""
    actions: int
    """The number of choices, or of the components of a continuous action."""
    is_continuous: bool
    """Whether an action is a vector of real numbers."""
    horizon: int
    """The number of steps after which an episode ends."""
    good_return: float
    """Roughly the return of a well-trained policy."""

    def reset(self, key: jax.Array) -> Any:
        """The state in which an episode starts."""

    def observe(self, state: Any) -> jax.Array:
        """The vector that the policy sees."""

    def step(
        self, state: Any, action: jax.Array, key: jax.Array
    ) -> tuple[Any, jax.Array, jax.Array]:
        """The next state, the reward, and whether the episode has ended early."""


class SwingUp:
    """A force on a cart must swing a pole up and balance it, without leaving the track.

    The state is the cart's position, the pole's angle from upright, and their two rates. The cart
    and pole are those of Barto et al. (1983), without friction. The reward is 1 for a still,
    upright pole in the middle of the track, and falls with its angle, spin and distance.
    """

    name, about = "cart_pole", "swing up and balance a pole on a cart"
    actions, is_continuous, horizon, good_return = 1, True, 100, 80.0
    gravity, cart_mass, pole_mass, half_length = 9.8, 1.0, 0.1, 0.5
    most_force, half_track, seconds, substeps = 10.0, 2.4, 0.05, 2

    def reset(self, key: jax.Array) -> jax.Array:
        limits = np.array([1.5, np.pi, 1.0, 1.0], np.float32)
        return jax.random.uniform(key, (4,), jnp.float32, -1, 1) * limits

    def observe(self, state: jax.Array) -> jax.Array:
        position, angle, speed, spin = state
        return jnp.stack([position, jnp.cos(angle), jnp.sin(angle), speed / 2, spin / 4])

    def accelerations(self, state: jax.Array, force: jax.Array) -> jax.Array:
        """The second derivatives of the position and the angle."""
        sin, cos, mass = jnp.sin(state[1]), jnp.cos(state[1]), self.cart_mass + self.pole_mass
        moment = self.pole_mass * self.half_length
        push = (force + moment * state[3] ** 2 * sin) / mass
        inertia = self.half_length * 4 / 3 - moment * cos**2 / mass
        angular = (self.gravity * sin - cos * push) / inertia
        return jnp.stack([push - moment * angular * cos / mass, angular])

    def step(
        self, state: jax.Array, action: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        force, dt = self.most_force * jnp.clip(action[0], -1, 1), self.seconds / self.substeps
        for _ in range(self.substeps):  # by the semi-implicit Euler method
            rates = state[2:] + dt * self.accelerations(state, force)
            state = jnp.concatenate([state[:2] + dt * rates, rates])
        offset, slowness = state[0] / self.half_track, 1 / (1 + (state[3] / 4) ** 2)
        reward = (1 + jnp.cos(state[1])) / 2 * jnp.maximum(1 - offset**2, 0) * slowness
        return state, reward, jnp.abs(offset) > 1


class Board(NamedTuple):
    """The state of `Snake`, which moves with the head, so that the head is always in the middle."""

    body: jax.Array
    """For each cell, the number of steps for which the snake will still cover it."""
    fruit: jax.Array
    """For each cell, whether the fruit is there."""


class Snake:
    """A snake on a torus earns 1 for each fruit, which makes it longer. It must not bite itself.

    The actions move it up, down, left and right.
    """

    name, about = "snake", "eat fruit in the game of Snake"
    actions, is_continuous, horizon, good_return = 4, False, 256, 30.0
    side = 7
    head = side // 2, side // 2

    def _with_fruit(self, body: jax.Array, key: jax.Array) -> Board:
        free = body == 0
        number = jnp.ceil(free.sum() * (1 - jax.random.uniform(key, (), jnp.float32)))
        return Board(body, free & (jnp.cumsum(free).reshape(free.shape) == number))

    def reset(self, key: jax.Array) -> Board:
        body = jnp.zeros((self.side, self.side), jnp.int32).at[self.head].set(1)
        return self._with_fruit(body, key)

    def observe(self, state: Board) -> jax.Array:
        planes = [state.body > 0, state.body / jnp.float32(10), state.fruit]
        return jnp.stack(planes, dtype=jnp.float32).ravel()

    def step(
        self, state: Board, action: jax.Array, key: jax.Array
    ) -> tuple[Board, jax.Array, jax.Array]:
        def moved(grid: jax.Array) -> jax.Array:
            grids = (jnp.roll(grid, shift, axis) for axis in (0, 1) for shift in (1, -1))
            return jax.lax.select_n(action, *grids)

        length, (body, fruit) = state.body[self.head], map(moved, state)
        eats = fruit[self.head]
        body = jnp.where(eats, body, jnp.maximum(body - 1, 0))
        bites = body[self.head] > 0
        body = body.at[self.head].set(length + eats)
        fruit = jnp.where(eats, self._with_fruit(body, key).fruit, fruit)
        return Board(body, fruit), eats.astype(jnp.float32), bites
