"""The built-in tasks, suites and augmentation."""

import dataclasses

import haiku as hk
import jax
import numpy as np
import pytest
from helpers import assert_close, slow_except

from metaopt import MetaoptError, baselines, tasks
from metaopt._run import inner
from metaopt._util import trees
from metaopt.tasks import catalog, datasets, layers
from metaopt.tasks.real import catalog as real
from metaopt.tasks.sampled.catalog import MORE_SCARCE

DOWNLOADED = {"mnist", "fashion_mnist", "cifar10", "shakespeare"}
KEY = jax.random.key(0)
REAL = real.TASKS  # see test_real_tasks.py
NAMES = [name for name in tasks.names() if name not in REAL]


def small(name):
    """Tasks on downloaded data are narrowed, and get made-up rows of the same shape."""
    family = tasks.get(name)
    if (
        name == "fashion8_mlp32"
        or getattr(family, "dataset", datasets.DIGITS).name not in DOWNLOADED
    ):
        return dataclasses.replace(family, batch_size=16) if hasattr(family, "dataset") else family
    shape, rng = family.dataset.shape, np.random.default_rng(0)
    if family.dataset.dtype == np.int32:
        splits = datasets.next_symbol_rows(np.arange(20_000) % 7, shape[0])
    else:
        splits = datasets.split(
            {"x": rng.random((40, *shape), "float32"), "y": rng.integers(2, size=40)}
        )
    dataset = dataclasses.replace(family.dataset, load=lambda: splits)
    return dataclasses.replace(family, dataset=dataset, width=1 / 32, batch_size=2)


SAMPLED = [*catalog.VERSIONS["meta_train@2"], *MORE_SCARCE]  # see test_sampled_tasks.py


@pytest.mark.parametrize(
    "name", slow_except([n for n in NAMES if n not in SAMPLED], "digits_mlp", "quadratic")
)
def test_every_task_trains(name):
    family, optimizer = small(name), baselines.RMSProp(0.005)
    if name == "fashion8_mlp32":
        try:
            assert family.data["train"]["x"].shape == (54_000, 8, 8, 1)
        except MetaoptError as error:
            pytest.skip(str(error))
    task = family.representative()
    steps = 20 if family.width < 1 else 200 if name in ("ratings_embedding", "spirals_mlp") else 60

    def losses(data):
        def step(state, key):
            return inner.train_step(task, optimizer, state, data, inner.step_keys(key))

        return jax.lax.scan(step, optimizer.init(*task.init(KEY)), jax.random.split(KEY, steps))[1]

    first, *_, last = np.split(np.asarray(jax.jit(losses)(family.data)), 4)
    assert last.mean() < first.mean()
    member = jax.eval_shape(lambda: family.task(family.sample(KEY)).init(KEY))
    assert member == jax.eval_shape(task.init, KEY)


def parameters(name, **options):
    return trees.size(jax.eval_shape(tasks.get(name, **options).representative().init, KEY)[0])


@pytest.mark.slow
def test_the_listed_sizes_are_true():
    assert [parameters(name) for name in NAMES] == [catalog.PARAMETERS[name] for name in NAMES]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("digits_mlp", "10 classes"),
        ("digits_autoencoder", "the input itself"),
        ("diabetes_mlp", "1 number"),
    ],
)
def test_the_description_names_the_target(name, target):
    assert f"; target {target};" in tasks.describe(tasks.get(name))


def test_a_model_needs_no_normal_initialiser():
    def forward():
        return hk.get_parameter("w", (2,), init=hk.initializers.Constant(3))

    assert layers.init_from_one_draw(forward, KEY, 1.0)[0]["~"]["w"].tolist() == [3, 3]


def test_sizes():
    assert parameters("fashion8_mlp32") == 65 * 32 + 33 * 10
    assert parameters("digits_mlp", width=2) == 65 * 64 + 65 * 10
    assert 9e6 < parameters("shakespeare_transformer") < 12e6


def test_held_out_shares_no_task_and_no_data_and_needs_no_download():
    def data(suite):
        return {f.dataset.name for f in tasks.suite(suite) if hasattr(f, "dataset")}

    suites = [set(catalog.SUITES[name]) for name in ("meta_train", "meta_valid", "held_out")]
    assert len(set.union(*suites)) == sum(map(len, suites)) and len(suites[2]) >= 12
    seen = data("meta_train") | data("meta_valid")
    assert not data("held_out@1") & seen and not (data("held_out") | seen) & DOWNLOADED


@pytest.mark.parametrize("name", ["digits_mlp", "china_pixels", "ratings_embedding", "shapes_mlp"])
def test_splits_are_disjoint(name):
    rows = [{row.tobytes() for row in arrays["x"]} for arrays in tasks.get(name).data.values()]
    assert len(rows) == 3 and len(set.union(*rows)) == sum(map(len, rows))


def test_members_differ_and_dropout_is_off_in_evaluation():
    family = tasks.get("digits_dropout_mlp")

    @jax.jit
    def loss(member, dropout):
        task = family.task(family.sample(jax.random.key(member)))
        weights, batch = task.init(KEY), task.batch(family.data, KEY)
        return [
            task.loss(*weights, batch, jax.random.key(dropout), mode)[0] for mode in (True, False)
        ]

    (training, evaluating), other_dropout = loss(0, 0), loss(0, 1)
    assert training != other_dropout[0] and evaluating == other_dropout[1]
    assert evaluating != loss(1, 0)[1]


def observe(**options):
    """Three gradients at the first weights."""
    family = tasks.get("linear_regression", **options)
    task = family.representative()

    def run(data):
        params, state = task.init(KEY)
        batch = task.batch(data, KEY)

        def step(state, _):
            loss, grad, state = task.gradient(params, state, batch, KEY)
            return state, (loss, task.normalize(loss), grad["linear"]["w"])

        return params["linear"]["w"], len(batch["x"]), *jax.lax.scan(step, state, length=3)[1]

    return dict(
        zip(
            ("w", "rows", "loss", "score", "grad"),
            jax.device_get(jax.jit(run)(family.data)),
            strict=True,
        )
    )


def test_augmentation():
    plain = observe()
    scaled = observe(weight_scale=10, loss_scale=1000)
    expected = plain | {
        "w": 10 * plain["w"],
        "loss": 1000 * plain["loss"],
        "grad": 100 * plain["grad"],
    }
    assert_close(scaled, expected, 1e-4, 1e-4)
    each = observe(tensor_scale=10)
    assert_close(each["w"] * each["grad"][0], plain["w"] * plain["grad"][0], 1e-3)
    assert not np.allclose(each["w"], plain["w"])
    delayed = observe(gradient_delay=2)["grad"]
    assert_close(delayed, plain["grad"] * np.array([0, 0, 1])[:, None, None])
    noise = observe(gradient_noise=0.5)["grad"] - plain["grad"]
    assert noise.std() == pytest.approx(0.5 * plain["grad"].std(), rel=0.15)
    sparse = observe(gradient_sparsity=0.75, batch_fraction=0.25)
    assert sparse["rows"] == 8 and (sparse["grad"] == 0).mean() == pytest.approx(0.75, abs=0.08)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("digit_mlp", "Did you mean digits_mlp"),
        ("held_out@2", "no version 2"),
        ("digits_mlp:widht=2", "Did you mean width"),
        ("digits_mlp:batch_size=0", "batch_size must be"),
        ("quadratic:gradient_sparsity=1", "gradient_sparsity must be"),
        ("digits_mlp:width=1e7", "width must be"),
        ("quick:width=1e300", "width must be"),
        ("source_transformer:width=1000", "parameters; a built-in model has at most"),
        ("quadratic:width=1000", "width must be at most 256"),
        ("absent.npz", "no task file"),
        ("absent.py:task", "no Python file"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(MetaoptError, match=message):
        tasks.from_spec(spec)
