"""Version 3 of the shipped optimizer, on work for which nothing is stated."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, random_theta, random_tree, trajectory

import metaopt
from metaopt import Layout, MetaoptError, baselines, learned
from metaopt.learned.architecture import own_state
from metaopt.learned.whitened.controller import Controller
from metaopt.learned.whitened.limit import Limit
from metaopt.learned.whitened.memorising import Memorising, Signs
from metaopt.learned.whitened.signals import Tensors, Time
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
    assert np.exp(own_state(state).memory.regimes.limit.present) < 0.01


@pytest.mark.parametrize("scale", [0.01, 100.0])
def test_the_scale_at_which_weights_are_stored_hardly_matters(scale):
    stored = {name: w / scale for name, w in fresh(0).items()}
    assert (
        train(stored, fresh(1), 400, scale, np.nan)[0]
        < 1.5 * train(fresh(0), fresh(1), 400, 1.0, np.nan)[0]
    )


@pytest.mark.slow
def test_a_head_of_an_unusual_name_trains_as_well_as_a_declared_one():
    """One pair of runs may differ by a quarter."""
    declared, undeclared = (
        np.mean([train(fresh(s), fresh(s + 1), 400, layout=layout)[0] for s in range(0, 16, 2)])
        for layout in (Layout(heads="proj"), None)
    )
    assert undeclared < 1.15 * declared


@pytest.mark.slow
def test_without_num_steps_the_average_is_good_at_every_step():
    for steps in 100, 400, 1600:
        trained, averaged, _ = train(fresh(0), fresh(1), steps, num_steps=None)
        assert averaged < 1.3 * train(fresh(0), fresh(1), steps, 1.0, np.nan)[0]
    assert averaged < trained


@pytest.mark.slow
def test_the_open_ended_comparison_reads_the_average_of_a_run_that_was_told_nothing():
    opt = runpy.run_path(str(ROOT / "scripts/compare_open_ended.py"))["Stopped"](0.25)

    def step(index, state):
        grad = jax.grad(loss)(state.params, jax.random.fold_in(KEY, index), fresh(1))
        return opt.update(state, grad)

    first = opt.init(fresh(0), num_steps=80, facts=Facts(100, False))
    read = opt.get_eval_params(jax.lax.fori_loop(0, 80, step, first))
    *_, state = train(fresh(0), fresh(1), 20, num_steps=None)
    assert_close(read, metaopt.pretrained().get_eval_params(state), atol=1e-4)
    assert np.abs(read["first"] - state.params["first"]).max() > 1e-3


@pytest.mark.slow
def test_a_run_goes_on_learning_past_its_end_and_a_step_too_many_does_no_harm():
    def after(steps):
        return train(fresh(0), fresh(1), steps, num_steps=100)

    at_the_end, evaluated, _ = after(100)
    assert evaluated == at_the_end
    assert after(102)[0] < 1.02 * at_the_end
    (trained, averaged, _), planned = after(500), train(fresh(0), fresh(1), 500, 1.0, np.nan)[0]
    assert averaged < 1.3 * planned < at_the_end
    assert trained < at_the_end


def test_the_limit_grows_by_its_law_while_the_gradient_never_changes():
    architecture = learned.get("closed_loop", network=False)
    opt = architecture.opt_fn(architecture.init(KEY))
    grad = jnp.arange(1.0, 5.0)

    @jax.jit
    def log_limit():
        first = opt.init(jnp.ones(4), num_steps=10**6)
        state = jax.lax.fori_loop(0, 12, lambda _, state: opt.update(state, grad), first)
        return own_state(state).memory.regimes.limit.present

    # The first step has no evidence.
    assert_close(log_limit(), np.log(1e-3) + sum(2.2 / (t + 7) for t in range(2, 13)))


@pytest.mark.parametrize(
    ("hint", "limit", "warm_up"), [(np.nan, 1e-3, 2), (1.0, 1e-3, 2), (0.0, 1e-2, 2 + 1000 / 50)]
)
def test_only_weights_that_are_stated_fresh_warm_up_with_the_run(hint, limit, warm_up, monkeypatch):
    """A long warm-up would let the limit of trained weights grow until they counted as fresh."""
    plain, rates = Controller.hyperparameters, []

    def recorded(self, plan, *arguments):
        rates.append(plan.rate)
        return plain(self, plan, *arguments)

    monkeypatch.setattr(Controller, "hyperparameters", recorded)
    architecture = learned.get("closed_loop", network=False)
    opt = architecture.opt_fn(architecture.init(KEY))
    opt.update(opt.init(jnp.ones(1), num_steps=1000, facts=Facts(np.nan, hint)), jnp.ones(1))
    assert float(rates[-1]) == pytest.approx(
        -np.expm1(-1 / warm_up) / (1000 + limit**-2) ** 0.5, 1e-4
    )


def limit_of(width, hint=np.nan):
    sides, roles = np.full(1, width, "float32"), np.eye(4, 1, dtype="float32")
    return Limit.start(Tensors(sides, 4 * sides, roles), jnp.float32(hint))


def test_a_wide_model_starts_shorter_and_counts_as_fresh_sooner():
    assert_close(np.exp(limit_of(32)), np.array([1e-3, 1e-3, 9e-3]))
    assert_close(np.exp(limit_of(4096)) * 4, np.exp(limit_of(256)))
    assert limit_of(4096, hint=0).is_small == 0 and limit_of(4096, hint=1).is_small == 1


def test_overshooting_lowers_only_a_small_limit_and_only_by_a_factor_of_e():
    for limit, fall in (limit_of(64), 1), (limit_of(64, hint=0), 0):
        first = limit.present
        for step in range(1, 30):
            limit = limit.moved(jnp.float32(3), jnp.float32(step), jnp.float32(1))
        assert_close(first - limit.present, np.float32(fall))


def regularisation(levels, epochs, coherence=0.0, parameters=10**5):
    """Feeds the loop a run whose log gradient takes these values."""
    levels, horizon = np.float32(levels), jnp.float32(len(levels))

    def step(memorising, given):
        iteration, level = given
        signs = Signs(*jnp.float32([0, coherence, 0, 2, 0]))
        return memorising.after(level, signs, Time.of(iteration, horizon)), None

    given = np.arange(len(levels), dtype="float32"), levels
    found = jax.lax.scan(step, Memorising.start(), given)[0]
    return found.regularisation(jnp.float32(epochs), parameters / horizon)


PROGRESS = np.linspace(0, 1, 300)
RISING, SETTLING, FALLING = PROGRESS, 3 * np.exp(-20 * PROGRESS), -4 * PROGRESS


@pytest.mark.parametrize(
    ("levels", "epochs", "coherence", "expected"),
    [
        (FALLING, 0, 0, 0.8),
        (np.maximum(2 * FALLING, -3), 0, 0, 0),  # a fit that settles late is released
        (FALLING, 20, 0, 1),
        (FALLING, 1, 0, 0),  # one pass cannot memorise
        (FALLING, 20, -1, 0),  # this is a fit without noise
        (SETTLING, 0, 0, 0),  # any regression's gradient falls at first
        (3 * np.exp(-100 * PROGRESS), 20, 0, 0),  # and many epochs do not hold that against it
        (RISING, 20, 0, 0),  # many epochs alone prove nothing
    ],
)
def test_regularisation_needs_a_sign_and_fewer_epochs_need_a_stronger_one(
    levels, epochs, coherence, expected
):
    assert regularisation(levels, epochs, coherence) == pytest.approx(expected, abs=0.1)


def test_many_epochs_ask_for_no_more_regularisation_in_a_model_too_small_to_memorise():
    """An epoch has 15 batches."""
    slowly = -PROGRESS
    assert regularisation(slowly, 20, parameters=15 * 16) == 0
    assert regularisation(slowly, 20, parameters=15 * 64) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "rows", "noise", "steps", "most"),
    [(32, 640, 0.05, 400, 1.05), (32, 3200, 0.05, 2000, 1.05), (128, 300, 0.5, 600, 0.85)],
)
def test_the_true_epochs_spare_a_precise_fit_and_help_one_that_overfits(
    width, rows, noise, steps, most
):
    def network(w, x):
        return jnp.tanh(x @ w["first"]) @ w["proj"]

    @jax.jit
    def validation_loss(epochs, seed):
        keys, opt = jax.random.split(jax.random.key(seed), 4), metaopt.pretrained()
        x, error = jnp.split(jax.random.normal(keys[0], (rows + 4096, 12)), [8], 1)
        y = network(fresh(1), x) + noise * error

        def loss_on(w, chosen):
            return jnp.mean((network(w, x[chosen]) - y[chosen]) ** 2)

        def step(index, state):
            batch = jax.random.randint(jax.random.fold_in(keys[1], index), (32,), 0, rows)
            return opt.update(state, jax.grad(loss_on)(state.params, batch))

        params = {
            "first": jax.random.normal(keys[2], (8, width)) / 8**0.5,
            "proj": jax.random.normal(keys[3], (width, 4)) / width**0.5,
        }
        first = opt.init(params, num_steps=steps, facts=Facts(epochs, np.nan))
        return loss_on(jax.lax.fori_loop(0, steps, step, first).params, slice(rows, None))

    stated, unstated = (
        np.mean([validation_loss(epochs, seed) for seed in range(4)])
        for epochs in (32 * steps / rows, np.nan)
    )
    assert stated < most * unstated


def test_an_open_ended_run_is_schedule_free(monkeypatch):
    """Its weights are those of Defazio et al.'s recursion, for the same steps of z."""
    plain, beta, found = Controller.hyperparameters, 0.55, []

    def recorded(*arguments):
        h = plain(*arguments)
        found.append(h := h._replace(averaging=0 * h.averaging))
        return h

    monkeypatch.setattr(Controller, "hyperparameters", recorded)
    architecture = learned.get("closed_loop", network=False)
    opt = architecture.opt_fn(architecture.init(KEY))
    state = opt.update(opt.init(jnp.zeros(1)), jnp.ones(1))  # the first step counts as planned
    x, y = float((state.params - own_state(state).statistics[0].lag.ravel())[0]), state.params[0]
    z = (y - beta * x) / (1 - beta)
    for _ in range(4):
        state = opt.update(state, jnp.ones(1))
        z -= found[-1].length[0]
        x += found[-1].lag_alpha[0] * (z - x)
        assert_close(state.params[0], (1 - beta) * z + beta * x)
        assert_close(opt.get_eval_params(state)[0], x)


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
    ({}, [-0.1784, -7.8022, -2.1187, -3.6252, -0.2862, -13.5127, -4.7625, -7.2438]),
    (
        {"epochs": 20, "fine_tuning": False},
        [-1.5325, -29.2197, -6.7167, -9.6703, -1.6806, -33.7609, -8.3256, -11.714],
    ),
    (
        {"fine_tuning": True},
        [-0.1119, -5.2875, -1.3165, -2.5093, -0.195, -10.0112, -3.537, -5.3992],
    ),
]


@pytest.mark.parametrize(("hints", "expected"), PINNED)
def test_version_3_takes_its_pinned_steps(hints, expected):
    assert_close(np.array(pinned_path(**hints)), np.array(expected), rtol=1e-3, atol=1e-4)
