import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_theta, random_tree, trajectory

from metaopt import MetaoptError, base, baselines, learned
from metaopt.baselines import SGD, Accumulate, Groups

START = np.float32([1, 2])


def after(optimizer, *grads):
    return trajectory(optimizer, START, np.float32(grads))[-1]


@pytest.mark.parametrize(
    ("options", "grads", "expected"),
    [
        ({"clip_value": 1}, [[3, -0.5]], [0, 2.5]),
        ({"clip_norm": 1}, [[3, 4]], [0.4, 1.2]),
        ({"zero_nans": True}, [[np.nan, 1], [1, 1]], [0, 0]),
        ({"decay_weights": 0.1}, [[1, 1]], [-0.1, 0.8]),
        ({"accumulate": 2}, [[1, 1]], [1, 2]),
        ({"accumulate": 2}, [[1, 1], [3, 0], [9, 9]], [-1, 1.5]),
        ({"graft": "sign_sgd"}, [[3, 4]], [1 - 0.6 * 2**0.5, 2 - 0.8 * 2**0.5]),
    ],
)
def test_by_hand(options, grads, expected):
    assert_close(
        after(baselines.get("sgd", learning_rate=1.0, **options), *grads), np.array(expected)
    )


def test_ema_is_what_is_evaluated_even_inside_other_wrappers():
    optimizer = baselines.ClipByValue(baselines.EMA(SGD(1.0), 0.75), 10.0)
    state = optimizer.update(optimizer.init(START), np.float32([4, 4]))
    assert_close(optimizer.get_params(state), START - 4)
    assert_close(optimizer.get_eval_params(state), START - 1)


class Revealing(base.Optimizer):
    """Steps by the loss and the horizon that it is given."""

    needs_loss = needs_num_steps = True

    def rule(self, num_steps):
        def update(grad, state, params, value, **_):
            return jnp.stack([value, jnp.float32(num_steps)]), state

        return optax.GradientTransformationExtraArgs(lambda _: (), update)


def test_accumulation_averages_the_loss_and_counts_real_updates():
    losses = np.float32([1, 3, 10, 20])
    path = trajectory(
        Accumulate(Revealing(), 2), 0 * START, np.zeros((4, 2), "float32"), 20, losses
    )
    assert path.tolist() == [[0, 0], [2, 10], [2, 10], [17, 20]]


def test_groups_and_freezing():
    ones = np.ones(2, "float32")
    params = {
        "embed": {"w": np.float32([-0.0, 1e-40])},
        "body": {"w": ones, "b": ones},
        "head": {"w": ones, "g": ones},
    }
    optimizer = Groups(SGD(0.1), {"b": 0.5, "g": 0, "head": SGD(2.0)}, frozen=["emb"])
    moved = jax.jit(optimizer.update)(
        optimizer.init(params), jax.tree.map(np.ones_like, params)
    ).params
    assert np.asarray(moved.pop("embed")["w"]).tobytes() == params["embed"]["w"].tobytes()
    assert_close(
        moved, {"body": {"w": 0.9 * ones, "b": 0.5 * ones}, "head": {"w": -ones, "g": ones}}
    )
    with pytest.raises(MetaoptError, match="'bias' matches no parameter"):
        Groups(SGD(), {"bias": 1.0}).init(params)


def test_all_wrappers_around_a_learned_optimizer():
    architecture = learned.get("nn_adam", lstm_size=2)
    inner, params = (
        architecture.opt_fn(random_theta(architecture)),
        random_tree({"w": (2,), "fixed": (2,)}),
    )
    options = {"decay_weights": 0.0, "clip_value": 99, "clip_norm": 99, "freeze": "fixed"}
    wrapped = baselines.registry.wrap(
        inner, options | {"accumulate": 1, "zero_nans": True, "ema": 0.5}
    )
    grads = random_tree({"w": (2,), "fixed": (2,)}, 1, steps=(3,))
    path = trajectory(wrapped, params, grads)
    assert_close(path["w"], trajectory(inner, params["w"], grads["w"]))
    assert (path["fixed"] == params["fixed"]).all()


def test_the_shell_carries_model_state_and_takes_new_parameters():
    optimizer = baselines.OptaxOptimizer(optax.sgd(1.0))
    state = optimizer.set_params(optimizer.init(START, model_state=1), START + 10)
    state = optimizer.update(optimizer.update(state, START, model_state=2), START)
    assert (optimizer.get_params(state).tolist(), optimizer.get_state(state)) == ([9, 8], 2)


def test_a_nan_does_not_outlive_its_window():
    grads = [[np.nan, 1], [1, 1], [1, 1], [3, 3]]
    assert after(Accumulate(baselines.ZeroNans(SGD(1.0)), 2), *grads).tolist() == [-1, -1]


def test_accumulation_keeps_imaginary_parts():
    path = trajectory(Accumulate(SGD(1.0), 2), np.complex64(0), np.complex64([1j, 2 + 3j]))
    assert path.tolist() == [0, -1 + 2j]


def test_zero_nans_skips_a_step_that_would_spoil_the_state():
    optimizer = baselines.ZeroNans(baselines.Adam(1.0))
    assert_close(after(optimizer, [1, 1], [1e30, 1], [1, 1]), START - 2, atol=1e-4)
