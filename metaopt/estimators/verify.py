"""Checks an estimator against the exact gradient."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from metaopt._util.errors import MetaoptError, check_count
from metaopt._util.trees import Tree
from metaopt.estimators.base import Estimator, StepOutput, Unroll

_STANDARD_ERRORS_ALLOWED = 4.5
_ROUNDING = 1e-3

_Carry = tuple[Tree, jax.Array]


class Check(NamedTuple):
    """Gradients of one episode's total loss, as flat vectors."""

    exact: np.ndarray
    mean: np.ndarray
    standard_error: np.ndarray
    variance: float
    """Of one particle's estimate for one episode, summed over theta."""

    @property
    def unbiased(self) -> bool:
        """Whether every entry of `mean` is within 4.5 standard errors of `exact`."""
        allowed = _STANDARD_ERRORS_ALLOWED * self.standard_error + _ROUNDING * np.abs(self.exact)
        return bool(np.all(np.abs(self.mean - self.exact) <= allowed))


def influence_balancing(horizon: int = 100, final_only: bool = False) -> Unroll:
    """The problem of Tallec and Ollivier (2017), on which short windows point the wrong way.

    Its loss is quadratic in the scalar theta, and least in the steady state at theta = -1/6.

    Args:
        horizon: The steps in an episode.
        final_only: Whether only the last step has a loss.

    Examples:
        >>> from metaopt import estimators
        >>> unroll = estimators.influence_balancing(horizon=100)
        >>> result = estimators.check(estimators.get("backprop", window=1), unroll, particles=1)
        >>> bool(result.mean[0] < 0 < result.exact[0])
        True

    References:
        Tallec and Ollivier, Unbiasing Truncated Backpropagation Through Time, 2017.
        https://arxiv.org/abs/1705.08209
    """
    signs = np.where(np.arange(23) < 10, 1, -1).astype(np.float32)

    def init(theta: Tree, key: jax.Array) -> Tree:
        return jnp.ones(23, jnp.float32), jnp.int32(0)

    def step(theta: Tree, state: Tree, key: jax.Array) -> tuple[Tree, StepOutput]:
        values, count = state
        values = 0.5 * (values + jnp.pad(values[1:], (0, 1))) + theta * signs
        loss, done = (values[0] - 1) ** 2 / 2, count + 1 >= horizon
        return (values, count + 1), (jnp.where(done, loss, 0.0) if final_only else loss, done, {})

    return Unroll(init, step)


def check(
    estimator: Estimator,
    unroll: Unroll | None = None,
    theta: Tree = 0.5,
    *,
    max_steps: int = 100,
    particles: int = 1024,
    episodes: int = 2,
    seed: int = 0,
) -> Check:
    """Compares the estimator's mean at a fixed theta with autodiff through whole episodes.

    Evolution strategies see the loss smoothed by sigma: keep that small, or the loss quadratic in
    theta.

    Args:
        estimator: The one to check.
        unroll: A differentiable problem. Default: `influence_balancing(max_steps)`.
        theta: Where the gradient is taken.
        max_steps: No episode may be longer.
        particles: The number of independent estimates.
        episodes: For each particle. More than one checks its restarts too.
        seed: Decides every sample.

    Returns:
        The `exact` gradient, the estimates' `mean`, `standard_error` and `variance`, and whether
        they look `unbiased`.

    Examples:
        >>> from metaopt import estimators
        >>> estimators.check(estimators.get("pes", window=10)).unbiased
        True
    """
    for name, count in (("max_steps", max_steps), ("particles", particles), ("episodes", episodes)):
        check_count(name, count)
    problem = unroll or influence_balancing(max_steps)
    theta = jax.tree.map(jnp.float32, theta)
    estimator = dataclasses.replace(estimator, stagger=0)
    calls = episodes * (1 if estimator.whole_episodes else -(-max_steps // estimator.window))

    def estimate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def call(carry: _Carry, call_key: jax.Array) -> tuple[_Carry, jax.Array]:
            particle, finished = carry
            particle, result = estimator.step(problem, theta, particle, call_key)
            gradient = jnp.where(finished < episodes, ravel_pytree(result.gradient)[0], 0.0)
            return (particle, finished + result.episodes), gradient

        keys = jax.random.split(key, calls + 1)
        start = estimator.init(problem, theta, keys[0]), jnp.int32(0)
        (_, finished), gradients = jax.lax.scan(call, start, keys[1:])
        return gradients.sum(0) / episodes, finished

    def episode_loss(theta: Tree, key: jax.Array) -> jax.Array:
        def advance(carry: _Carry, step_key: jax.Array) -> tuple[_Carry, jax.Array]:
            state, ended = carry
            state, (loss, done, _) = problem.step(theta, state, step_key)
            return (state, ended | done), jnp.where(ended, 0.0, loss)

        keys = jax.random.split(key, max_steps + 1)
        start = problem.init(theta, keys[0]), jnp.array(False)
        return jax.lax.scan(advance, start, keys[1:])[1].sum()

    def differentiate(key: jax.Array) -> jax.Array:
        return ravel_pytree(jax.grad(episode_loss)(theta, key))[0]

    keys = jax.random.split(jax.random.key(seed), (2, particles))
    samples, finished = jax.device_get(jax.jit(jax.vmap(estimate))(keys[0]))
    if finished.min() < episodes:
        raise MetaoptError(f"Some episodes did not end within max_steps={max_steps}.")
    exact = np.asarray(jax.jit(jax.vmap(differentiate))(keys[1]), np.float64)
    variance = samples.var(0, dtype=np.float64)
    error = np.sqrt((variance + exact.var(0)) / particles)
    mean = samples.mean(0, dtype=np.float64)
    return Check(exact.mean(0), mean, error, float(episodes * variance.sum()))
