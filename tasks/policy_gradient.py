"""Reinforcement learning as a task:  metaopt benchmark --tasks tasks/policy_gradient.py:task

A motor must bring a pendulum upright. The reward is the cosine of its angle, less a cost of spin.
So the return, and with it the loss, changes sign as the policy learns.
"""

from types import MappingProxyType

import jax
import jax.numpy as jnp

import metaopt

PENDULUMS, ROLLOUT, EPISODE, NOISE = 128, 20, 60, 0.5


def observe(state):
    angle, spin = state.T
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin / 4], -1)


def policy(params, seen):
    """The mean action, to which `play` adds noise."""
    return jnp.tanh(seen @ params["hidden"]) @ params["head"][:, 0]


def play(params, state, key, steps):
    """The last state, and each step's observations, actions and rewards."""

    def step(state, noise):
        seen, (angle, spin) = observe(state), state.T
        action = policy(params, seen) + NOISE * noise
        spin += 0.1 * (10 * jnp.sin(angle) + 15 * jnp.tanh(action) - spin / 2)
        angle += 0.1 * spin
        return jnp.stack([angle, spin], -1), (seen, action, jnp.cos(angle) - (spin / 8) ** 2)

    return jax.lax.scan(step, state, jax.random.normal(key, (steps, len(state))))


class Pendulum(metaopt.tasks.Task):
    num_steps = 100
    metric = "max:return"
    higher_is_better = MappingProxyType({"return": True})

    def init(self, key):
        """The model state carries the environments from one step of training to the next."""
        first, second = jax.random.split(key)
        params = {"hidden": jax.random.normal(first, (3, 32)), "head": jnp.zeros((32, 1))}
        return params, self.batch(None, second)

    def batch(self, data, key, split="train"):
        """A batch is the states in which new episodes start."""
        return jax.random.uniform(key, (PENDULUMS, 2), minval=-jnp.pi, maxval=jnp.pi)

    def loss(self, params, model_state, batch, key, training=True):
        if not training:  # Evaluation plays whole episodes, and leaves the model state alone.
            mean_return = play(params, batch, key, EPISODE)[1][2].sum(0).mean()
            return -mean_return, (model_state, {"return": mean_return})

        key, restart_key = jax.random.split(key)
        restarts = jax.random.bernoulli(restart_key, ROLLOUT / EPISODE, (PENDULUMS, 1))
        state = jnp.where(restarts, batch, model_state)
        state, (seen, actions, rewards) = play(jax.lax.stop_gradient(params), state, key, ROLLOUT)

        # REINFORCE weights each action's log chance by how much better than usual the rest went.
        to_go = jax.lax.cumsum(rewards, reverse=True)
        advantages = to_go - to_go.mean(1, keepdims=True)
        log_chances = -(((actions - policy(params, seen)) / NOISE) ** 2) / 2
        surrogate = -jnp.mean(advantages * log_chances)

        # The surrogate's value means nothing. So the loss takes only its gradient, and has the
        # value of minus the return, by which meta-training can judge a run.
        mean_return = EPISODE * rewards.mean()
        loss = surrogate - jax.lax.stop_gradient(surrogate) - mean_return
        return loss, (state, {"return": mean_return})

    def normalize(self, loss):
        """The default takes a log, which a negative loss does not have."""
        return loss / EPISODE

    def facts(self, num_steps):
        return metaopt.tasks.Facts(epochs=1.0, fine_tuning=0.0)


task = Pendulum()
