"""Version 3 of the shipped optimizer, on work for which nothing is stated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_theta, random_tree, trajectory

import metaopt
from metaopt import Layout, MetaoptError, baselines, learned
from metaopt.learned.architecture import own_state
from metaopt.tasks import Facts

KEY = jax.random.key(0)
SHAPES = {"first": (8, 32), "proj": (32, 4)}


def fresh(seed):
    return {name: w / len(w) ** 0.5 for name, w in random_tree(SHAPES, seed).items()}


def loss(params, key, teacher, scale=1.0, rows=32, noise=0.05):
    """The model multiplies its stored weights by `scale`."""
    x, error = jnp.split(jax.random.normal(key, (rows, 12)), [8], 1)

    def network(w, scale):
        return jnp.tanh(scale * x @ w["first"]) @ (scale * w["proj"])

    return jnp.mean((network(params, scale) - network(teacher, 1.0) - noise * error) ** 2)


@functools.partial(jax.jit, static_argnames=("num_steps", "layout"))
def train(params, teacher, steps, scale=1.0, fine_tuning=np.nan, num_steps=True, layout=None):
    """Returns the losses of the trained weights and of those to evaluate, and the state."""
    opt, declared = metaopt.pretrained(), steps if num_steps is True else num_steps

    def step(index, state):
        grad = jax.grad(loss)(state.params, jax.random.fold_in(KEY, index), teacher, scale)
        return opt.update(state, grad)

    first = opt.init(params, num_steps=declared, layout=layout, facts=Facts(np.nan, fine_tuning))
    state = jax.lax.fori_loop(0, steps, step, first)
    weights = state.params, opt.get_eval_params(state)
    return *(loss(w, KEY, teacher, scale, rows=4096) for w in weights), state


def test_fresh_weights_train_as_well_as_if_that_were_stated():
    found, stated = (train(fresh(0), fresh(1), 400, 1.0, hint)[0] for hint in (np.nan, 0.0))
    assert found < 1.15 * stated < 0.01  # the noise alone gives 0.0025


@pytest.mark.parametrize("steps", [5, 20, 400])
@pytest.mark.parametrize("hint", [np.nan, 1.0])
def test_trained_weights_are_not_overwritten(steps, hint):
    """The teacher is a hundredth of the weights away, so a usual step is far too long."""
    start = {name: w + 0.01 * fresh(2)[name] for name, w in fresh(1).items()}
    before = loss(start, KEY, fresh(1), rows=4096)
    after, _, state = train(start, fresh(1), steps, 1.0, hint)
    assert after < before
    assert np.exp(own_state(state).memory.regimes.log_limit).max() < 0.01


@pytest.mark.parametrize("scale", [0.01, 100.0])
def test_the_scale_at_which_weights_are_stored_hardly_matters(scale):
    stored = {name: w / scale for name, w in fresh(0).items()}
    assert (
        train(stored, fresh(1), 400, scale, np.nan)[0]
        < 1.5 * train(fresh(0), fresh(1), 400, 1.0, np.nan)[0]
    )


@pytest.mark.slow
def test_a_head_of_an_unusual_name_trains_as_well_as_a_declared_one():
    declared = train(fresh(0), fresh(1), 400, layout=Layout(heads="proj"))[0]
    assert train(fresh(0), fresh(1), 400, 1.0, np.nan)[0] < 1.15 * declared


@pytest.mark.slow
def test_without_num_steps_the_average_is_good_at_every_step():
    for steps in 100, 400, 1600:
        trained, averaged, _ = train(fresh(0), fresh(1), steps, num_steps=None)
        assert averaged < 1.3 * train(fresh(0), fresh(1), steps, 1.0, np.nan)[0]
    assert averaged < trained


@pytest.mark.slow
def test_a_run_goes_on_learning_past_its_end_and_a_step_too_many_does_no_harm():
    def after(steps):
        return train(fresh(0), fresh(1), steps, num_steps=100)

    at_the_end, evaluated, _ = after(100)
    assert evaluated == at_the_end
    assert after(102)[0] < 1.02 * at_the_end
    assert after(500)[1] < 1.3 * train(fresh(0), fresh(1), 500, 1.0, np.nan)[0] < at_the_end


def test_the_limit_grows_by_its_law_while_the_gradient_never_changes():
    architecture = learned.get("closed_loop", network=False)
    opt = architecture.opt_fn(architecture.init(KEY))
    grad = jnp.arange(1.0, 5.0)

    @jax.jit
    def log_limit():
        first = opt.init(jnp.ones(4), num_steps=10**6)
        state = jax.lax.fori_loop(0, 30, lambda _, state: opt.update(state, grad), first)
        return own_state(state).memory.regimes.log_limit

    # The first step has no evidence.
    assert_close(log_limit(), np.log(1e-3) + sum(2.2 / (t + 7) for t in range(2, 31)))


def test_the_scale_of_the_loss_changes_no_step():
    architecture, shapes = learned.get("closed_loop"), {"b": (3,), "w": (4, 3)}
    optimizer = architecture.opt_fn(random_theta(architecture))
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(8,))
    paths = [
        trajectory(optimizer, params, jax.tree.map(lambda g, s=s: s * (g + 1), grads))
        for s in (1e-6, 1e6)
    ]
    assert_close(*paths, rtol=1e-4, atol=1e-6)


def test_without_hints_it_ignores_the_task_but_not_the_user():
    def memory(**options):
        opt = metaopt.load("pretrained@3", **options)
        return own_state(opt.init(jnp.ones(3), facts=Facts(7.0, 1.0))).memory

    assert (memory().epochs, memory().fine_tuning) == (7, 1)
    assert (memory(hints=False).epochs, memory(hints=False).fine_tuning) == (0, 0.5)
    assert memory(hints=False, epochs=2).epochs == 2


def test_a_wrapper_that_would_falsify_the_average_needs_num_steps():
    with pytest.raises(MetaoptError, match="needs the length of the run"):
        baselines.ByRole(metaopt.pretrained(), 0.1, outer_rate_factor=2.0).as_optax()


def pinned_path(**hints):
    """Each tensor's projection on a fixed direction, at the end of a run and ten steps later."""
    shapes = {"bias": (5,), "embed": (9, 4), "head": (6, 3), "hidden": (4, 6)}
    start, drift, noise = (random_tree(shapes, n, (50,) * (n == 2)) for n in range(3))
    fading = np.geomspace(1, 0.1, 50, dtype="float32")
    grads = {name: (fading * (0.3 * drift[name] + noise[name]).T).T for name in shapes}
    path = trajectory(metaopt.pretrained(version=3, **hints), start, grads, num_steps=40)
    return [float(np.sum((path[k][t] - start[k]) * drift[k])) for t in (39, 49) for k in shapes]


PINNED = [
    ({}, [-0.1747, -6.8396, -1.4246, -3.7574, -0.3463, -11.1224, -3.3258, -6.5157]),
    (
        {"epochs": 20, "fine_tuning": False},
        [-0.8566, -18.2527, -4.5844, -7.669, -1.1855, -20.3574, -6.4327, -9.1133],
    ),
    (
        {"fine_tuning": True},
        [-0.1893, -7.3947, -1.5637, -3.9526, -0.3754, -11.8176, -3.5678, -6.8255],
    ),
]


@pytest.mark.parametrize(("hints", "expected"), PINNED)
def test_version_3_takes_its_pinned_steps(hints, expected):
    assert_close(np.array(pinned_path(**hints)), np.array(expected), rtol=1e-3, atol=1e-4)
