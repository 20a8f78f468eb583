import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from metaopt import MetaoptError, estimators
from metaopt.estimators import Unroll, influence_balancing

UNBIASED = {
    "pes": {"window": 7},
    "nres": {"window": 7},
    "full_es": {},
    "backprop": {"window": 40, "whole": True},
}
TRUNCATED = {"truncated_es": {"window": 1}, "backprop": {"window": 1}}


def noisy_episodes():
    """Of random length, with noise, an end loss, and a start that depends on theta."""

    def init(theta, key):
        return theta["start"], jax.random.randint(key, (), 10, 40)

    def step(theta, state, key):
        x = 0.9 * state[0] + theta["push"] + 0.1 * jax.random.normal(key, (2,))
        return (x, state[1] - 1), (jnp.sum(x**2), state[1] == 1, {})

    unroll = Unroll(init, step).with_end_loss(lambda theta, state, key: 20 * state[0][0] ** 2)
    return unroll, {"start": np.array([9.0, -9.0]), "push": np.array([0.3, 0.1])}


PROBLEMS = {
    "final loss": (influence_balancing(20, final_only=True), 0.5),
    "random episodes": noisy_episodes(),
}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("name", UNBIASED)
def test_mean_is_the_exact_gradient(name, problem):
    estimator = estimators.get(name, **UNBIASED[name])
    result = estimators.check(estimator, *PROBLEMS[problem], max_steps=40, particles=2048)
    assert result.unbiased
    assert np.linalg.norm(result.standard_error) < 0.08 * np.linalg.norm(result.exact)


@pytest.mark.parametrize("name", TRUNCATED)
def test_truncation_points_the_wrong_way(name):
    result = estimators.check(
        estimators.get(name, **TRUNCATED[name]), max_steps=4000, particles=16, episodes=1
    )
    assert not result.unbiased
    assert result.exact[0] / 4000 == pytest.approx(24, rel=0.15)
    assert result.mean[0] / 4000 == pytest.approx(-4, rel=0.15)


def run(estimator, unroll, calls, particles=16, rate=0.0):
    """Theta after each call, and every particle's estimates."""
    adam = optax.adam(optax.linear_schedule(rate, 0, calls))

    def call(carry, key):
        theta, moments, states = carry
        step = jax.vmap(lambda state, key: estimator.step(unroll, theta, state, key))
        states, estimates = step(states, jax.random.split(key, particles))
        change, moments = adam.update(estimates.gradient.mean(), moments)
        return (theta + change, moments, states), (theta, estimates)

    def whole(theta):
        keys = jax.random.split(jax.random.key(1), particles)
        states = jax.vmap(lambda key: estimator.init(unroll, theta, key))(keys)
        keys = jax.random.split(jax.random.key(0), calls)
        return jax.lax.scan(call, (theta, adam.init(theta), states), keys)[1]

    return jax.device_get(jax.jit(whole)(jnp.float32(0.5)))


@pytest.mark.parametrize("name", UNBIASED)
def test_reaches_minus_one_sixth(name):
    options = (
        {"window": 100, "whole": True} if name == "backprop" else {"window": 25, "stagger": 100}
    )
    thetas, _ = run(
        estimators.get(name, **options),
        influence_balancing(100, final_only=True),
        300,
        particles=128,
        rate=0.03,
    )
    assert thetas[-1] == pytest.approx(-1 / 6, abs=0.01)


@pytest.mark.parametrize("name", estimators.names())
def test_divergence_is_counted_restarted_and_stays_out_of_the_gradient(name):
    def step(theta, state, key):
        doomed, count = state
        loss = jnp.where(doomed & (count == 1), jnp.nan, 1.0) * theta
        return (doomed, count + 1), (loss, count == 3, {})

    unroll = Unroll(lambda theta, key: (jax.random.bernoulli(key), 0), step)
    _, estimates = run(estimators.get(name, window=4), unroll, 2, particles=64)
    assert np.isfinite(estimates.gradient).all() and estimates.episodes.all()
    assert 16 < estimates.diverged[0].sum() < 48
    assert (estimates.diverged[0] & ~estimates.diverged[1]).any()
    assert estimates.loss[estimates.diverged].min() > estimates.loss[~estimates.diverged].max()
    assert estimates.gradient[~estimates.diverged].mean() == pytest.approx(4, rel=0.5)


def test_the_penalty_pushes_away_from_divergence():
    unroll = Unroll(
        lambda *_: (), lambda theta, *_: ((), (jnp.where(theta > 0.5, jnp.inf, 100.0), False, {}))
    )
    assert (run(estimators.get("pes"), unroll, 1)[1].gradient > 0).all()


def test_stagger_spreads_the_ends_of_episodes():
    _, estimates = run(
        estimators.get("nres", window=10, stagger=100), influence_balancing(100), 30, particles=200
    )
    assert estimates.episodes[20:].sum(1).min() > 5


def test_full_es_can_keep_only_the_sign():
    unroll = Unroll(lambda *_: (), lambda theta, *_: ((), (1e6 * theta, True, {})))
    gradient = run(estimators.get("full_es", sign=True, sigma=0.5), unroll, 1, particles=512)[
        1
    ].gradient
    assert gradient.mean() == pytest.approx(np.sqrt(2 / np.pi), rel=0.1)


def test_an_entry_that_an_episode_never_reads_gets_none_of_its_noise():
    """Each episode reads one of two entries, with slopes of 1 and 100."""
    slopes = jnp.array([1.0, 100.0])
    unroll = Unroll(
        lambda theta, key: jax.random.randint(key, (), 0, 2),
        lambda theta, which, key: (which, ((slopes * theta)[which], True, {})),
    )
    masked = unroll._replace(theta_mask=lambda theta, which: jnp.arange(2) == which)
    plain, exact = (
        estimators.check(estimators.get("full_es"), one, np.zeros(2), max_steps=1, particles=2048)
        for one in (unroll, masked)
    )
    assert exact.unbiased and exact.standard_error[0] < plain.standard_error[0] / 30


def test_resumed_episodes_reach_the_late_steps_sooner_and_keep_the_mask():
    """An episode has 10 windows, and only its last step has a loss."""

    def step(theta, count, key):
        return count + 1, (jnp.where(count == 9, theta[0], 0.0), count == 9, {})

    unroll = Unroll(lambda *_: jnp.int32(0), step, theta_mask=lambda *_: jnp.array([True, False]))

    def estimates(name):
        estimator, theta = estimators.get(name, window=1), jnp.zeros(2)

        def particle(key):
            first, keys = estimator.init(unroll, theta, key), jax.random.split(key, 200)
            return jax.lax.scan(lambda p, key: estimator.step(unroll, theta, p, key), first, keys)[
                1
            ]

        return jax.jit(jax.vmap(particle))(jax.random.split(jax.random.key(0), 64))

    plain, resumed = estimates("nres"), estimates("resumed_es")
    assert plain.episodes.sum() == 64 * 20 and resumed.episodes.sum() > 1.3 * 64 * 20
    slopes = resumed.gradient.sum((0, 1)) / resumed.episodes.sum()
    assert slopes[0] == pytest.approx(1, rel=0.1) and slopes[1] == 0


def test_check_refuses_episodes_that_do_not_end():
    with pytest.raises(MetaoptError, match="did not end"):
        estimators.check(
            estimators.get("nres", window=5), influence_balancing(50), max_steps=10, particles=2
        )
