"""Hand-designed rules against optax, NumPy, or values worked by hand."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_tree, trajectory

from metaopt import MetaoptError, baselines
from metaopt.baselines import schedules

SHAPES = {"w": (4, 4), "b": (3,)}
PARAMS, GRADS = random_tree(SHAPES), random_tree(SHAPES, 1, steps=(8,))
RATE = 0.01
IN_OPTAX = {
    "sgd": optax.sgd(RATE),
    "sgdm": optax.sgd(RATE, 0.9),
    "adam": optax.adam(RATE, eps_root=1e-8),
    "sm3": optax.sm3(RATE),
    "muon": optax.contrib.muon(RATE, consistent_rms=0.2),
    "schedule_free_adamw": optax.contrib.schedule_free_adamw(RATE),
    "prodigy": optax.contrib.prodigy(RATE),
    "ademamix": optax.contrib.ademamix(RATE),
    **{
        name: getattr(optax, name)(RATE)
        for name in (
            *("rmsprop", "adabelief", "adamw", "fromage", "lars", "lamb", "radam", "yogi"),
            *("adafactor", "adagrad", "nadamw", "lion", "adamax"),
        )
    },
}


def optax_trajectory(transformation, **extra):
    def step(carry, grad):
        steps, state = transformation.update(grad, carry[1], carry[0], **extra)
        params = optax.apply_updates(carry[0], steps)
        return (params, state), params

    return jax.jit(lambda p: jax.lax.scan(step, (p, transformation.init(p)), GRADS)[1])(PARAMS)


@pytest.mark.parametrize("name", IN_OPTAX)
def test_equals_optax_step_for_step(name):
    ours = trajectory(baselines.get(name, learning_rate=RATE), PARAMS, GRADS)
    assert_close(ours, optax_trajectory(IN_OPTAX[name]), rtol=1e-6, atol=2e-7)


def test_fixed_names():
    assert [
        kind().name for kind in (baselines.SGD, baselines.SGDM, baselines.Adam, baselines.RMSProp)
    ] == [
        "SGD_lr0.01",
        "SGDM_lr0.01_m0.9",
        "Adam_lr0.01_b10.9_b20.999_eps1e-08_epsroot1e-08",
        "RMSProp_lr0.01_d0.9_eps1e-08_m0.0_nesterovFalse",
    ]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("AdamW", "b1 b2 eps eps_root mu_dtype weight_decay mask outer_rate_factor"),
        ("Lamb", "b1 b2 eps eps_root weight_decay mask"),
        ("SM3", "momentum b2"),
        (
            "Lars",
            "weight_decay weight_decay_mask trust_coefficient eps "
            "trust_ratio_mask momentum nesterov min_norm",
        ),
    ],
)
def test_argument_order(kind, arguments):
    assert list(inspect.signature(getattr(baselines, kind)).parameters) == [
        "learning_rate",
        *arguments.split(),
    ]


def test_adafactor_rates_under_vmap_equal_separate_runs():
    weight = random_tree({"w": (200, 200)})

    def run(rate):
        optimizer = baselines.Adafactor(rate)
        return optimizer.update(optimizer.update(optimizer.init(weight), weight), weight).params[
            "w"
        ]

    rates, alone = np.float32([1e-3, 1e-2, 1e-1]), jax.jit(run)
    assert_close(jax.jit(jax.vmap(run))(rates), np.stack([alone(rate) for rate in rates]))


def test_beta2_is_not_rounded_for_bfloat16():
    optimizer, ones = baselines.Adam(), jnp.ones(2, jnp.bfloat16)
    state = optimizer.update(optimizer.init(ones), ones)
    assert_close(optax.tree.get(state.rule_state, "nu"), np.full(2, 1e-3), rtol=1e-4)


@pytest.mark.parametrize("name", ["sm3", "adafactor", "lamb", "muon", "soap"])
def test_a_scalar_acts_like_a_vector_of_one(name):
    grads = GRADS["b"][:, 0]
    params = {"scalar": np.float32(0.5), "vector": np.float32([0.5])}
    path = trajectory(
        baselines.get(name, learning_rate=RATE), params, {"scalar": grads, "vector": grads[:, None]}
    )
    assert_close(path["scalar"], path["vector"][:, 0])


def adam_direction(m, v, count, b2=0.99):
    return m / (1 - 0.9**count) / (np.sqrt(v / (1 - b2**count)) + 1e-8)


def test_complex_adamw():
    grads = (GRADS["w"][:, 0] + 1j * GRADS["w"][:, 1]).astype("complex64")
    p, m, v = grads[0].astype(complex), 0, 0
    for count, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g.conj(), 0.99 * v + 0.01 * abs(g) ** 2
        p = p - RATE * (adam_direction(m, v, count) + 0.1 * p)
    assert_close(
        trajectory(baselines.AdamW(RATE, b2=0.99, weight_decay=0.1), grads[0], grads)[-1], p
    )


def is_refresh(count):
    return count <= 3 or count % 3 == 0


def numpy_shampoo(p, grads):
    def root(statistic):
        values, vectors = np.linalg.eigh(statistic / np.trace(statistic))
        return vectors @ np.diag((values + 1e-6) ** -0.25) @ vectors.T

    m = v = left = right = 0
    for count, g in enumerate(grads.astype(float), 1):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if is_refresh(count):
            roots = root(left), root(right)
        direction = roots[0] @ m @ roots[1]
        p = p - RATE * direction * np.linalg.norm(adam_direction(m, v, count)) / np.linalg.norm(
            direction
        )
    return p


def numpy_soap(p, grads):
    first, *rest = grads.astype(float)
    statistics = [0.05 * first @ first.T, 0.05 * first.T @ first]
    bases = [np.linalg.eigh(side)[1][:, ::-1] for side in statistics]
    m = v = 0
    for count, g in enumerate(rest, 1):
        left, right = bases
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * (left.T @ g @ right) ** 2
        p = p - RATE * left @ adam_direction(left.T @ m @ right, v, count) @ right.T
        statistics = [0.95 * statistics[0] + 0.05 * g @ g.T, 0.95 * statistics[1] + 0.05 * g.T @ g]
        for axis in (0, 1) if is_refresh(count + 1) else ():
            order = np.argsort(-np.diag(bases[axis].T @ statistics[axis] @ bases[axis]))
            v = v.take(order, axis)
            bases[axis] = np.linalg.qr(statistics[axis] @ bases[axis][:, order])[0]
    return p


@pytest.mark.parametrize(
    ("kind", "maths"), [(baselines.Shampoo, numpy_shampoo), (baselines.SOAP, numpy_soap)]
)
def test_kronecker_rules_on_a_kernel_of_two_blocks(kind, maths):
    start, grads = random_tree({"k": (2, 1, 4, 4)}), random_tree({"k": (2, 1, 4, 4)}, 2, steps=(8,))
    ours = trajectory(kind(RATE, update_every=3, block_size=4), start, grads)["k"][-1]
    for block in (0, 1):
        assert_close(
            ours[block, 0], maths(start["k"][block, 0], grads["k"][:, block, 0]), atol=2e-5
        )


def test_muon_treats_a_kernel_as_a_matrix():
    kernel = trajectory(
        baselines.Muon(RATE), PARAMS["w"].reshape(2, 1, 2, 4), GRADS["w"].reshape(8, 2, 1, 2, 4)
    )
    assert_close(kernel.reshape(8, 4, 4), optax_trajectory(IN_OPTAX["muon"])["w"])


def test_sam_steps_with_the_gradient_from_uphill():
    optimizer, start, seen = baselines.SAM(0.1, rho=0.5, weight_decay=0), jnp.array([3.0, 4.0]), []
    state = optimizer.update(optimizer.init(start), start, grad_fn=lambda p: seen.append(p) or -p)
    assert_close(seen, [np.array([3.3, 4.4])])
    assert_close(state.params, np.array([3.1, 4.1]))
    with pytest.raises(MetaoptError, match="grad_fn="):
        optimizer.update(state, start)


@pytest.mark.parametrize("name", ["heavy_ball", "nesterov"])
def test_algoperf_sgd(name):
    optimizer = baselines.get(
        name, learning_rate=1.0, weight_decay=0.1, warmup_steps=2, end_factor=0.2
    )
    p, m = PARAMS["b"], 0
    for rate, g in zip([0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2], GRADS["b"], strict=True):
        g = g + 0.1 * p
        m = 0.9 * m + g
        p = p - rate * (g + 0.9 * m if name == "nesterov" else m)
    assert_close(trajectory(optimizer, PARAMS["b"], GRADS["b"], num_steps=8)[-1], p)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.Constant(2.0, 1 / 3), {0: 0.5, 2: 1.5, 3: 2, 50: 2}),
        (schedules.Linear(1.0, 0.5), {0: 0.95, 4: 0.75, 9: 0.5, 50: 0.5}),
        (schedules.Exponential(1.0, 0.01, 1 / 9), {0: 0.01**0.1 / 2, 4: 0.1, 50: 0.01}),
        (schedules.WarmupLinear(1.0, 2, 0.1, 0.5), {0: 0, 1: 0.5, 2: 1, 3: 0.7, 5: 0.1, 50: 0.1}),
        (schedules.WarmupCosine(1.0, 3), {0: 0, 3: 1, 5: 0.75, 6: 0.5, 9: 0, 50: 0}),
        (schedules.PiecewiseLinear((2, 4), (1.0, 3.0)), {0: 1, 3: 2, 50: 3}),
        (schedules.PiecewiseLinear((2,), (5.0,)), {0: 5, 50: 5}),
        (schedules.CyclicCosine(1.0, 2, 2), {0: 1, 2: 0.5, 4: 0.9, 10: 0.405}),
    ],
)
def test_schedules_with_a_traced_horizon_of_nine(schedule, rates):
    computed = jax.jit(jax.vmap(schedule, (0, None)))(np.array(list(rates)), 9)
    assert_close(computed, np.array(list(rates.values())))


def test_piecewise_linear_adam_starts_at_step_zero():
    optimizer = baselines.PiecewiseLinearAdam((0, 2), (1.0, 3.0))
    assert_close(
        trajectory(optimizer, np.float32(0), np.ones(4, "float32")), -np.cumsum([1, 2, 3, 3]), 1e-4
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adam", {"learning_rate": -1}, "learning_rate must be a number that is 0 or more"),
        ("adam", {"learning_rate": "fast"}, "learning_rate must be"),
        ("adam", {"learning_rate": jnp.float32(-1)}, "learning_rate must be"),
        ("adam", {"beta2": 1.0}, r"beta2 must be in \[0, 1\)"),
        ("adamax", {"learning_rate": 1, "b1": 2}, r"b1 must be in \[0, 1\)"),
        ("adamw", {}, "needs the option learning_rate"),
        ("adam", {"betta1": 0.5}, "Did you mean beta1"),
        ("adan_w", {}, "Did you mean adan"),
        ("adam", {"schedule": "cosine"}, "Unknown schedule.*warmup_cosine"),
        ("adam", {"schedule": "linear", "schedule.final": 0}, "final_rate"),
        ("adam", {"ema": 1}, "option ema: decay must be"),
        ("piecewise_linear_adam", {"times": (2, 1)}, "times must be strictly increasing"),
        ("piecewise_linear_adam", {"times": (1,)}, "equally long; got 1 and 2"),
        ("sophia", {"learning_rate": 1}, "Hessian"),
    ],
)
def test_bad_input(name, options, message):
    with pytest.raises(MetaoptError, match=message):
        baselines.get(name, **options)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            baselines.Adafactor(RATE, 2, momentum=0.5, weight_decay_rate=0.1),
            optax.adafactor(RATE, 2, momentum=0.5, weight_decay_rate=0.1),
        ),
        (
            baselines.SM3(RATE, b2=0.9),
            optax.chain(optax.scale_by_sm3(0.9, 0.9), optax.scale(-RATE)),
        ),
    ],
)
def test_factored_rules_equal_optax_on_any_rank(ours, theirs):
    shapes = {"tall": (5, 3), "wide": (3, 5), "kernel": (4, 2, 6), "b": (3,)}
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=(5,))
    expected = trajectory(baselines.OptaxOptimizer(theirs), params, grads)
    assert_close(trajectory(ours, params, grads), expected)


def test_schedule_free_weights_each_step_by_its_own_rate():
    optimizer = baselines.ScheduleFreeAdamW(schedules.Constant(0.1, warmup_fraction=0.05))
    state, update = optimizer.init(np.float32(1), num_steps=200), jax.jit(optimizer.update)
    x, z, v, total = 1.0, 1.0, 0.0, 0.0
    for t in range(1, 31):  # the loss is p^2 / 2
        state = update(state, state.params)
        rate, y = 0.1 * min(t / 11, 1), 0.9 * x + 0.1 * z
        v = 0.999 * v + 0.001 * y * y
        z -= rate * y / np.sqrt(v / (1 - 0.999**t))
        total += rate**2
        x += rate**2 / total * (z - x)
    assert float(optimizer.get_eval_params(state)) == pytest.approx(x, abs=1e-4)


@pytest.mark.parametrize("name", baselines.registry.all_names())
def test_every_edge_of_the_full_search_can_be_built_and_the_start_lies_inside(name):
    space = baselines.registry.full_space(name)
    start = {k: x.start if hasattr(x, "start") else x.values[0] for k, x in space.items()}
    for key, span in space.items():
        if is_range := hasattr(span, "start"):
            assert span.low < span.start < span.high, key
        for value in (span.low, span.high) if is_range else span.values:
            baselines.registry.scheduled(name, 100, **start | {key: value})


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("soap", {"b1": 0.95, "b2": 0.95, "shampoo_beta": 0.95}),
        ("kl_shampoo", {"b1": 0.9, "shampoo_beta": 0.98, "initial_eigenvalue": 0.1}),
        ("muon", {"momentum": 0.95}),
    ],
)
def test_the_full_search_starts_at_the_authors_settings(name, published):
    space = baselines.registry.full_space(name)
    assert {key: space[key].start for key in published} == published


def test_names_that_get_refuses_are_not_listed():
    assert not {"dpsgd", "sophia"} & set(baselines.registry.all_names())
